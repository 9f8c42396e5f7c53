"""`optimizer.state` belongs to the user: it can be moved, replaced, written and read at any time, in every format."""

import contextlib
import copy
import gc
import itertools
import pickle
import signal
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from pytorch.gpus import assert_alike, on
from pytorch.twins import give_grads, make_params, noise, params_of, run, through_a_file
from simulator import machine

import fusedopt as fo
import fusedopt.torch as ft

SHAPE = (64, 256)
MOMENTS = ("exp_avg", "exp_avg_sq")
# The most that storing a value may move it, over the largest value. int4 may round 4 up to 6. A lost write is off by 1.
ERRORS = {"float32": 1e-6, "bfloat16": 0.01, "int8": 0.2, "int4": 0.5}

every_format = pytest.mark.parametrize("format", ERRORS)
coded_formats = pytest.mark.parametrize("format", ["int8", "int4"])


def adamw(format, device="cpu", steps=2, **options):
    """Returns the optimizer, after some steps, and its only parameter."""
    (param,) = on(device, [SHAPE])
    return run(ft.AdamW([param], lr=0.1, state_dtype=format, **options), steps), param


def values_of(entry):
    """A plain float32 copy on the CPU."""
    values = torch.zeros(entry.shape) + entry.cpu()
    assert type(values) is torch.Tensor
    return values.float()


def assert_near(entry, expected, format):
    torch.testing.assert_close(values_of(entry), expected, rtol=0, atol=ERRORS[format] * float(expected.abs().max()))


def assert_same_run(one, other):
    """Weights and stored state have the same bits."""
    assert_alike(one, other, 0)
    torch.testing.assert_close(*(own.state_dict()["state"] for own in (one, other)), rtol=0, atol=0, check_device=False)


def assert_next_step_starts_from(optimizer, moment, format):
    """With no gradient to add, Adam's first moment only decays."""
    (param,) = params_of(optimizer)
    param.grad = torch.zeros(param.shape, device=param.device)
    optimizer.step()
    assert_near(optimizer.state[param]["exp_avg"], 0.9 * moment, format)


def move_state(optimizer, device, **options):
    for own in optimizer.state.values():
        for key in own:
            if key != "step":
                own[key] = own[key].to(device, **options)


def saved_bytes(optimizer):
    return sum(value.nbytes for own in optimizer.state_dict()["state"].values() for value in own.values())


class Usage:
    """The bytes that are allocated on the simulated GPUs."""

    def __init__(self):
        self.blocks, self.peak = weakref.WeakKeyDictionary(), 0

    def note(self, block):
        if machine.owner_of(block.ptr, 1) >= 0:
            self.blocks[block] = block.bytes.size
            self.peak = max(self.peak, sum(self.blocks.values()))

    def now(self):
        """Also starts a new peak."""
        machine.finish()
        self.peak = sum(self.blocks.values())
        return self.peak


@pytest.fixture
def no_collector():
    """What only the cycle collector frees is not freed at once."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def usage(simulated, monkeypatch, no_collector):
    usage, allocate = Usage(), machine.Memory.__init__

    def noting(block, *arguments, **options):
        allocate(block, *arguments, **options)
        usage.note(block)

    monkeypatch.setattr(machine.Memory, "__init__", noting)
    return usage


class TestMovedState:
    @every_format
    def test_the_gpus_memory_is_freed_and_later_used_once(self, usage, format):
        (optimizer, _), (unmoved, _) = adamw(format, "cuda:0"), adamw(format, "cuda:0", steps=3)
        size = saved_bytes(optimizer)
        give_grads(optimizer, 2)
        before = usage.now()
        move_state(optimizer, "cpu")
        assert usage.now() <= before - 0.95 * size
        move_state(optimizer, "cuda:0")
        usage.now()
        optimizer.step()
        assert usage.peak <= before + 0.25 * size
        assert_same_run(optimizer, unmoved)

    @every_format
    def test_state_that_was_left_on_the_cpu_is_fetched_by_the_step(self, simulated, format):
        optimizer, _ = adamw(format, "cuda:0")
        move_state(optimizer, "cpu")
        assert_same_run(run(optimizer, 1, 2), adamw(format, "cuda:0", steps=3)[0])

    @pytest.mark.parametrize("format", ["float32", "int8"])
    @pytest.mark.parametrize(
        "drop", [lambda state, p: state.clear(), lambda state, p: state.pop(p), lambda state, p: state[p].clear()]
    )
    def test_deleted_state_is_freed_at_once(self, usage, format, drop):
        optimizer, param = adamw(format, "cuda:0")
        size, before = saved_bytes(optimizer), usage.now()
        drop(optimizer.state, param)
        assert usage.now() <= before - 0.95 * size

    @pytest.mark.parametrize("format", ["float32", "int8"])
    def test_offloaded_state_stays_on_the_host_when_lightning_resumes(self, usage, format):
        """After a load, Lightning sends every entry but the count to the model's device."""
        unbroken, param = adamw(format, "cuda:0", offload=True)
        resumed = ft.AdamW([torch.nn.Parameter(param.detach().clone())], state_dtype=format, offload=True)
        resumed.load_state_dict(through_a_file(unbroken.state_dict()))
        size, before = saved_bytes(resumed), usage.now()
        move_state(resumed, torch.device("cuda:0"), non_blocking=True)
        assert usage.now() <= before + 0.1 * size
        assert_same_run(run(resumed, 2, 2), run(unbroken, 2, 2))

    @pytest.mark.parametrize("device", ["cpu", "cuda:0"])
    @pytest.mark.parametrize("format", ["float32", "bfloat16", "int8"])
    @pytest.mark.parametrize("counts", [False, True], ids=["moments", "counts"])
    def test_each_tensor_has_storage_of_its_own(self, request, device, format, counts):
        """`torch.multiprocessing` and `record_stream` refuse a pointer into the middle of an allocation."""
        if device != "cpu":
            request.getfixturevalue("simulated")
        optimizer = run(ft.AdamW(on(device, [SHAPE, (300,), (5, 7)]), state_dtype=format), 2)
        state = optimizer.state_dict()["state"] if format == "int8" else optimizer.state
        tensors = [value for own in state.values() for key, value in own.items() if (key == "step") == counts]
        assert len({tensor.data_ptr() for tensor in tensors}) == len(tensors) >= 3
        for tensor in tensors:
            storage = tensor.untyped_storage()
            assert (storage.data_ptr(), storage.nbytes()) == (tensor.data_ptr(), tensor.nbytes)
            if tensor.is_cuda:  # the next byte is not in the same allocation
                with pytest.raises(machine.Fault):
                    machine.owner_of(tensor.data_ptr(), tensor.nbytes + 1)
            else:
                assert storage.resizable()  # as only memory from torch's allocator is


def with_zero_rows(value):
    return torch.cat([value, torch.zeros((16, *value.shape[1:]), device=value.device)])


RESIZES = {
    "grown": with_zero_rows,
    "duplicated": lambda value: torch.cat([value, value[torch.arange(0, 64, 4)]]),
    "pruned": lambda value: value[torch.arange(64) % 4 > 0],
}


def resize(optimizer, change):
    """Replace the parameter and its state, as Gaussian splatting does."""
    (old,) = params_of(optimizer)
    new, own = torch.nn.Parameter(change(old.detach())), optimizer.state.pop(old)
    for key in own:
        if key != "step":
            own[key] = change(own[key])
    optimizer.param_groups[0]["params"], optimizer.state[new] = [new], own
    return new


class TestResizedParameters:
    def test_plans_for_old_shapes_are_dropped_and_the_steps_stay_right(self, monkeypatch):
        from fusedopt.compiler.pipeline import Plan

        monkeypatch.setattr("fusedopt.runtime.planner.MAX_LAYOUTS", 0)
        monkeypatch.setattr("fusedopt.runtime.selection.MAX_PROGRAMS", 1)
        optimizers = [make([torch.nn.Parameter(torch.ones(n)) for n in (2, 3)]) for make in (ft.Adam, torch.optim.Adam)]
        gc.collect()
        before = sum(type(each) is Plan for each in gc.get_objects())
        for _, optimizer in itertools.product(range(40), optimizers):
            params = optimizer.param_groups[0]["params"]
            state = optimizer.state.pop(params[0], {})
            params[0] = torch.nn.Parameter(torch.cat([params[0].detach(), torch.ones(1)]))
            optimizer.state[params[0]] = {k: torch.cat([v, v[:1]]) if v.ndim else v for k, v in state.items()}
            run(optimizer, 1)
        torch.testing.assert_close(*map(params_of, optimizers))
        gc.collect()
        assert sum(type(each) is Plan for each in gc.get_objects()) - before < 15

    @every_format
    @pytest.mark.parametrize("how", RESIZES)
    def test_training_goes_on_from_the_resized_state(self, format, how):
        optimizer, old = adamw(format)
        size, moment = saved_bytes(optimizer), values_of(optimizer.state[old]["exp_avg"])
        new = resize(optimizer, RESIZES[how])
        assert_next_step_starts_from(optimizer, RESIZES[how](moment), format)
        assert optimizer.state[new]["step"] == 3 and new.isfinite().all()
        if format in ("int8", "int4"):
            assert saved_bytes(optimizer) == pytest.approx(size * len(new) / len(old), rel=0.1)

    @pytest.mark.parametrize("how", RESIZES)
    def test_the_new_state_is_stepped_where_it_is(self, how):
        ours, theirs = adamw("float32")[0], run(torch.optim.AdamW(make_params([SHAPE]), lr=0.1), 2)
        (new, other) = (resize(optimizer, RESIZES[how]) for optimizer in (ours, theirs))
        given = {key: ours.state[new][key].detach() for key in MOMENTS}
        assert_alike(run(ours, 2, 2), run(theirs, 2, 2))
        torch.testing.assert_close(given, {key: theirs.state[other][key] for key in MOMENTS})

    @every_format
    def test_the_old_objects_are_freed_at_once(self, no_collector, format):
        optimizer, old = adamw(format)
        references = list(map(weakref.ref, [old, old.grad, *(optimizer.state[old][key] for key in MOMENTS)]))
        del old
        resize(optimizer, with_zero_rows)
        assert [reference() is None for reference in references] == [True] * 4

    def test_the_gpu_holds_only_the_new_ones(self, usage):
        optimizer = adamw("float32", "cuda:0")[0]
        new = resize(optimizer, with_zero_rows)
        give_grads(optimizer, 2)
        assert usage.now() < 4.5 * new.nbytes  # the weights, the gradient and two moments
        optimizer.step()
        assert usage.peak < 4.5 * new.nbytes


MASK = noise(SHAPE, 7) > 0
WRITES = {
    "zero_": lambda x: x.zero_(),
    "mul_": lambda x: x.mul_(-2),
    "copy_": lambda x: x.copy_(noise(SHAPE, 5)),
    "out=": lambda x: torch.neg(x, out=x),
    "foreach": lambda x: torch._foreach_mul_([x], -2),
    ".data": lambda x: x.data.neg_(),
    "detach": lambda x: x.detach().neg_(),
    "rows": lambda x: x.__setitem__(slice(8, 40), 0),
    "columns": lambda x: x[:, 3::2].zero_(),
    "one value": lambda x: x.__setitem__((3, 5), 1.0),
    "indices": lambda x: x.__setitem__(torch.arange(0, 64, 2), 0),
    "a mask": lambda x: x.__setitem__(MASK, 0),
    "masked_fill_": lambda x: x.masked_fill_(MASK, 0),
    "a flat view": lambda x: x.view(-1)[100:9000].neg_(),
    "a view of a view": lambda x: x.t()[10:200][:, :50].neg_(),
    "chunks": lambda x: x.chunk(2)[1].neg_(),
}
COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda optimizer: pickle.loads(pickle.dumps(optimizer))}


def reloaded(optimizer):
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    return optimizer


class TestEntries:
    @every_format
    def test_they_have_torchs_keys_shapes_and_values(self, format):
        (optimizer, param), theirs = adamw(format, steps=1), run(torch.optim.AdamW(make_params([SHAPE])), 1)
        own, (expected,) = optimizer.state[param], theirs.state.values()
        assert own.keys() == expected.keys()
        for key in MOMENTS:
            assert isinstance(own[key], torch.Tensor) and own[key].is_floating_point()
            assert (own[key].shape, own[key].device) == (param.shape, param.device)
            assert_near(own[key], expected[key], format)

    @coded_formats
    def test_every_way_of_reading_decodes_and_changes_nothing(self, format):
        optimizer, param = adamw(format)
        entry = optimizer.state[param]["exp_avg"]
        values = values_of(entry)
        for read in (
            lambda x: x.norm(),
            lambda x: x[3],
            lambda x: x[MASK],
            lambda x: x.t()[5:9] * 2,
            lambda x: x.double(),
            lambda x: x.clone().mul_(1),
            lambda x: torch.tensor(x[3, 5].item()),
            lambda x: torch.tensor(x.tolist()),
            lambda x: torch.zeros_like(x),
        ):
            assert_near(read(entry), read(values).float(), format)
        entry.clone().zero_()
        assert repr(entry)
        assert_same_run(run(optimizer, 1, 2), adamw(format, steps=3)[0])

    @every_format
    @pytest.mark.parametrize("how", WRITES)
    def test_a_write_in_place_holds(self, format, how):
        optimizer, param = adamw(format)
        expected = values_of(entry := optimizer.state[param]["exp_avg"])
        WRITES[how](expected)
        WRITES[how](entry)
        assert_near(optimizer.state[param]["exp_avg"], expected, format)
        assert_next_step_starts_from(optimizer, values_of(entry), format)

    @every_format
    def test_a_view_follows_later_steps_and_can_be_written_after_them(self, format):
        optimizer, param = adamw(format)
        view = optimizer.state[param]["exp_avg"][8:40]
        expected = values_of(run(optimizer, 1, 2).state[param]["exp_avg"])
        assert torch.equal(values_of(view), expected[8:40])
        view.zero_()
        expected[8:40] = 0
        assert_next_step_starts_from(optimizer, expected, format)

    @every_format
    @pytest.mark.parametrize("make", [torch.zeros_like, lambda p: noise(SHAPE, 5), lambda p: noise(SHAPE[::-1], 5).t()])
    @pytest.mark.parametrize("whole_dict", [False, True])
    def test_a_plain_tensor_can_take_an_entrys_place(self, format, make, whole_dict):
        optimizer, param = adamw(format)
        size = saved_bytes(optimizer)
        if whole_dict:
            optimizer.state[param] = optimizer.state[param] | {"exp_avg": make(param)}
        else:
            optimizer.state[param]["exp_avg"] = make(param)
        assert_next_step_starts_from(optimizer, make(param), format)
        if format in ("int8", "int4"):
            assert saved_bytes(optimizer) == size

    @every_format
    def test_a_replacement_reaches_a_checkpoint_that_is_made_before_the_next_step(self, format):
        optimizer, param = adamw(format)
        optimizer.state[param]["exp_avg"] = noise(SHAPE, 5)
        resumed, other = adamw(format, steps=0)
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
        assert_near(resumed.state[other]["exp_avg"], noise(SHAPE, 5), format)

    @every_format
    @pytest.mark.parametrize("renew", [*COPIES.values(), reloaded], ids=[*COPIES, "load"])
    def test_entries_that_were_taken_from_a_copy_stay_live(self, format, renew):
        optimizer = renew(adamw(format)[0])
        (param,) = params_of(optimizer)
        moment, count = (optimizer.state[param][key] for key in ("exp_avg", "step"))
        run(optimizer, 1, 2)
        assert count == 3
        moment.copy_(noise(SHAPE, 5))
        count.fill_(10)
        assert_next_step_starts_from(optimizer, values_of(moment), format)
        assert_near(moment, 0.9 * noise(SHAPE, 5), format)
        assert optimizer.state[param]["step"] == 11

    @pytest.mark.parametrize("move", [torch.Tensor.share_memory_, lambda x: setattr(x, "data", x.clone())])
    def test_a_count_that_is_given_other_memory_goes_on(self, move):
        optimizer, param = adamw("float32")
        move(count := optimizer.state[param]["step"])
        assert run(optimizer, 2, 2).state[param]["step"] == count == 4

    @coded_formats
    @pytest.mark.parametrize("how", COPIES)
    def test_a_copy_of_the_optimizer_loses_nothing(self, format, how):
        optimizer, _ = adamw(format)
        other = COPIES[how](optimizer)
        assert_same_run(run(optimizer, 2, 2), run(other, 2, 2))

    @coded_formats
    def test_a_state_dict_holds_plain_narrow_tensors(self, format):
        optimizer, param = adamw(format)
        optimizer.state[param]["exp_avg"].neg_()
        saved = optimizer.state_dict()
        assert {type(value) for value in saved["state"][0].values()} == {torch.Tensor}
        assert saved_bytes(optimizer) < 0.6 * param.nbytes
        resumed = ft.AdamW([torch.nn.Parameter(param.detach().clone())], state_dtype=format)
        resumed.load_state_dict(through_a_file(saved))
        assert_same_run(run(resumed, 2, 2), run(optimizer, 2, 2))


PACKAGE = str(Path(fo.__file__).parent)


@contextlib.contextmanager
def profiled(function):
    before = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(before)


def is_ours(frame):
    return frame.f_code.co_filename.startswith(PACKAGE)


def step_until_ctrl_c(optimizer, place):
    """Send the signal at that one of the places where Python looks for signals. Returns whether the step has it."""
    places = itertools.count()

    def interrupt(frame, event, _):
        if event in ("call", "c_return") and is_ours(frame) and next(places) == place:
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt), torch.enable_grad(), profiled(interrupt):
            optimizer.step()
    finally:
        signal.signal(signal.SIGINT, before)
    return next(places) > place


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # a signal as a generator is closed
class TestInterruptions:
    @pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1e9, "skip_nonfinite": True}], ids=["plain", "clipped"])
    @pytest.mark.parametrize(
        "look", [lambda own: own.state_dict()["state"], lambda own: own.state], ids=["saved", "live"]
    )
    def test_counts_and_weights_agree_wherever_ctrl_c_comes(self, options, look):
        ours, theirs = (
            run(ft.AdamW(make_params(), lr=0.01, **options), 2),
            run(torch.optim.AdamW(make_params(), 0.01), 2),
        )
        taken = 2
        for place in itertools.count():
            give_grads(ours, taken)
            was_interrupted = step_until_ctrl_c(ours, place)
            (count,) = {int(own["step"]) for own in look(ours).values()}
            assert count - taken in (0, 1)
            assert_alike(ours, run(theirs, count - taken, taken), 1e-4)
            taken = count
            if not was_interrupted:
                break
        assert place > 5

    def test_ctrl_c_loses_no_state_that_is_being_converted(self):
        class Interrupting(dict):
            def __delitem__(self, key):
                super().__delitem__(key)
                signal.raise_signal(signal.SIGINT)

        optimizer, param = adamw("int8")
        before = copy.deepcopy(optimizer)
        optimizer.state[param] = Interrupting(optimizer.state_dict()["state"][0])
        step_until_ctrl_c(optimizer, -1)
        assert_same_run(optimizer, before)

    def test_ctrl_c_on_a_new_branch_of_the_rule_leaves_the_old_one_whole(self):
        param = with_gradient()
        optimizer = ft.SGD([param], momentum=0.5)
        for place in itertools.count():
            optimizer.state.clear()
            optimizer.param_groups[0]["nesterov"] = False
            optimizer.step(), optimizer.step()
            optimizer.param_groups[0]["nesterov"] = True
            was_interrupted = step_until_ctrl_c(optimizer, place - 1)  # the first traces the branch
            optimizer.param_groups[0]["nesterov"] = False
            optimizer.step()
            assert optimizer.state[param]["momentum_buffer"][0] == 2 - 0.5 ** (optimizer.state[param]["step"] - 1)
            if place and not was_interrupted:
                break
        assert place > 50

    @pytest.mark.parametrize("in_backward", [False, True])
    @pytest.mark.parametrize(
        "read", [lambda own: own.state, lambda own: own.state_dict()["state"], lambda own: copy.deepcopy(own).state]
    )
    def test_a_hook_on_autograds_thread_may_read_the_state_during_a_closure(self, in_backward, read):
        """A GPU's backward pass runs on another thread, which the caller waits for."""
        (param,), counts = make_params([(5,)]), []
        optimizer = run(ft.AdamW([param], in_backward=in_backward), 2)

        def closure():
            optimizer.zero_grad()
            doubled = 2 * param
            doubled.register_hook(lambda _: counts.extend(int(own["step"]) for own in read(optimizer).values()))
            (thread := threading.Thread(target=doubled.sum().backward, daemon=True)).start()
            thread.join(10)
            assert not thread.is_alive(), "a deadlock"

        optimizer.step(closure)
        assert counts == [2] and optimizer.state[param]["step"] == 3


def zero_2(optimizer, parts):
    """DeepSpeed shows the optimizer one group at a time."""
    groups = optimizer.param_groups
    for group in groups:
        optimizer.param_groups = [group]
        optimizer.step()
    optimizer.param_groups = groups


def zero_3(optimizer, parts):
    """DeepSpeed keeps the groups empty, and puts in one flat tensor at a time."""
    for group in optimizer.param_groups:
        group["params"] = []
    for group, params in zip(optimizer.param_groups, parts, strict=True):
        for param in params:
            group["params"] = [param]
            optimizer.step()
            group["params"] = []


@pytest.mark.parametrize(
    ("step", "sizes"), [(zero_2, [1, 1]), (zero_2, [1, 1, 1]), (zero_3, [1, 1]), (zero_3, [3]), (zero_3, [2, 1])]
)
def test_a_schedule_advances_once_when_a_step_comes_in_parts(step, sizes):
    parts = [[torch.nn.Parameter(torch.zeros(4)) for _ in range(size)] for size in sizes]
    optimizer = ft.Optimizer([{"params": list(own)} for own in parts], fo.rules.sgd, lr=lambda count: count + 1.0)
    params = params_of(optimizer)
    for param in params:
        param.grad = torch.ones(4)
    for _ in range(10):
        step(optimizer, parts)
    assert [param.tolist() for param in params] == [[-55.0] * 4] * len(params)  # 1 + 2 + ... + 10


def with_a_schedule(*groups):
    """Under it, a weight falls by the number of each step that it takes part in."""
    return ft.Optimizer([{"params": list(own)} for own in groups], fo.rules.sgd, lr=lambda count: count + 1.0)


def with_gradient():
    param = torch.nn.Parameter(torch.zeros(4))
    param.grad = torch.ones(4)
    return param


@pytest.mark.parametrize(("before", "after"), [(1, 1), (2, 2), (3, 2), (2, 1)])
def test_a_schedule_goes_on_when_all_parameters_are_replaced_after_the_first_step(before, after):
    optimizer = with_a_schedule([with_gradient() for _ in range(before)])
    optimizer.step()
    new = optimizer.param_groups[0]["params"] = [with_gradient() for _ in range(after)]
    for _ in range(3):
        optimizer.step()
    assert new[0][0] == -(2 + 3 + 4)


@pytest.mark.parametrize(("first", "is_added"), [(1, False), (2, False), (2, True)])
def test_a_group_that_joins_late_is_in_step_with_the_others(first, is_added):
    params, late = [with_gradient() for _ in range(first)], torch.nn.Parameter(torch.zeros(4))
    optimizer = with_a_schedule(*([param] for param in params + [late] * (not is_added)))
    for step in range(1, 7):
        if step == 4:
            late.grad = torch.ones(4)
            if is_added:
                optimizer.add_param_group({"params": [late]})
        zero_2(optimizer, None)
    assert [param[0] for param in (*params, late)] == [-21] * first + [-(4 + 5 + 6)]


def test_a_schedule_goes_on_when_groups_are_trained_one_after_another():
    params = [with_gradient() for _ in range(3)]
    optimizer = with_a_schedule(*([param] for param in params))
    for group in list(optimizer.param_groups):
        optimizer.param_groups = [group]
        optimizer.step()
        optimizer.step()
    assert [param[0] for param in params] == [-(1 + 2), -(3 + 4), -(5 + 6)]


def test_a_schedule_goes_on_after_a_load_between_steps_that_come_in_parts():
    params = [with_gradient(), with_gradient()]
    optimizer = with_a_schedule(*([param] for param in params))
    for step in range(1, 7):
        if step == 4:
            optimizer.load_state_dict(optimizer.state_dict())
        zero_2(optimizer, None)
    assert [param[0] for param in params] == [-21, -21]


def test_a_schedule_may_reset_the_state():
    param, dropped = with_gradient(), []

    def rate(count):
        if count == 3:
            dropped.append(optimizer.state.pop(param)["momentum_buffer"])
        return 1.0

    optimizer = ft.Optimizer([param], fo.rules.sgd, lr=rate, momentum=0.5)
    for _ in range(4):
        optimizer.step()
    assert (dropped[0][0], optimizer.state[param]["momentum_buffer"][0]) == (1.75, 1)


def test_state_that_a_step_has_refused_is_never_written():
    param = with_gradient()
    optimizer = ft.SGD([param], momentum=0.5)
    for _ in range(3):
        optimizer.step()
    own = optimizer.state[param]
    good, bad = own["momentum_buffer"], param.grad
    own["momentum_buffer"] = bad
    with pytest.raises(ValueError, match="share memory"):
        optimizer.step()
    own["momentum_buffer"] = good
    optimizer.step()
    param.grad = torch.ones(4)
    optimizer.step()
    assert (good[0], bad[0]) == (1.9375, 1)


@coded_formats
def test_saved_entries_can_be_put_back_one_by_one(format):
    optimizer, param = adamw(format, steps=3)
    before = copy.deepcopy(optimizer)
    run(optimizer, 2, 3)
    optimizer.state[param].update(copy.deepcopy(before.state_dict()["state"][0]))
    param.data.copy_(params_of(before)[0])
    assert_same_run(run(optimizer, 2, 3), run(before, 2, 3))


@pytest.mark.parametrize(("held", "pasted"), [(None, "int8"), ("int8", "int4")])
def test_codes_that_are_put_beside_state_of_another_form_are_refused(held, pasted):
    ours, other = (ft.AdamW([torch.nn.Parameter(torch.ones(64, 256))], state_dtype=own) for own in (held, pasted))
    (param,), saved = params_of(run(ours, 3)), run(other, 3).state_dict()["state"][0]
    ours.state[param]["note"] = "a key of the user's own is no fault"
    run(ours, 2, 3).state[param].update(saved)
    before = param.detach().clone()
    with pytest.raises(ValueError, match="'exp_avg' in two forms"):
        ours.step()
    assert torch.equal(param, before)


@pytest.mark.parametrize("late", [0, 1, 2])
def test_a_group_that_is_first_shown_late_is_in_step_wherever_it_stands(late):
    params = [with_gradient() for _ in range(3)]
    optimizer = with_a_schedule(*([param] for param in params))
    for step, (i, group) in itertools.product(range(1, 7), enumerate(optimizer.param_groups)):
        if step >= 4 or i != late:
            optimizer.param_groups = [group]
            optimizer.step()
    assert [param[0] for param in params] == [-(4 + 5 + 6) if i == late else -21 for i in range(3)]


def test_a_write_to_the_data_of_unused_state_outlives_a_new_starting_value():
    written, untouched = with_gradient(), with_gradient()
    optimizer = ft.Adagrad([written, untouched], initial_accumulator_value=1.0)
    optimizer.state[written]["sum"].data[1] = 7
    optimizer.param_groups[0]["initial_accumulator_value"] = 3.0
    optimizer.step()
    assert [optimizer.state[param]["sum"].tolist() for param in (written, untouched)] == [[2, 8, 2, 2], [4] * 4]


def calls_in_a_steady_step(optimizer, is_counted=is_ours, news=()):
    """The Python functions that a fourth step calls. `news` says what is new on each: the "rate", the "gradients"."""
    calls = []

    def note(frame, event, _):
        if event == "call" and is_counted(frame):
            calls.append(frame.f_code.co_name)

    for step in range(4):
        calls.clear()
        if "rate" in news:
            optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
        for param in params_of(optimizer) if "gradients" in news else ():
            param.grad = torch.ones_like(param)
        with profiled(note):
            optimizer.step()
    return calls


class TestPythonCalls:
    @pytest.mark.parametrize("tensors", [4, 100])
    @pytest.mark.parametrize("reads_state", [False, True])
    @pytest.mark.parametrize("news", [(), ("gradients",)], ids=["same gradients", "new gradients"])
    def test_a_steady_step_makes_at_most_15(self, tensors, reads_state, news):
        optimizer = run(ft.AdamW(make_params([(16,)] * tensors)), 1)
        if reads_state:
            assert len(optimizer.state) == tensors
        calls = calls_in_a_steady_step(optimizer, news=news)
        assert 0 < len(calls) <= 15, calls

    def test_none_is_made_for_each_dtensor(self, monkeypatch, no_collector):
        from torch.distributed.tensor import Shard, distribute_tensor

        def calls(tensors):
            params = [torch.nn.Parameter(distribute_tensor(torch.zeros(16), mesh, [Shard(0)])) for _ in range(tensors)]
            found = calls_in_a_steady_step(ft.AdamW(params, weight_decay=0), lambda frame: True, ("rate", "gradients"))
            found = [name for name in found if name != "__hash__"]  # torch's, called to look up a parameter's state
            moved = torch.full((16,), -0.1 * (1 + 1 / 2 + 1 / 3 + 1 / 4))  # by the rate, under a steady gradient
            torch.testing.assert_close([param.to_local() for param in params], [moved] * tensors)
            return len(found)

        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            mesh = dist.init_device_mesh("cpu", (1,))
            assert calls(40) - calls(4) < 36
        finally:
            dist.destroy_process_group()
