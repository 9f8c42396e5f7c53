"""The torch back end leaves a device's numbers and indices where they are, and the device refuses bad ones."""

import copy
import gc
import weakref

import pytest
import torch
from pytorch.test_portable import LikeMps, assert_close, drawn, give_gradients, like_mps, params_of, params_on, run
from pytorch.twins import lazy

import fusedopt as fo
import fusedopt.torch as ft
from fusedopt.runtime.runtime import MOST_LAG
from fusedopt.torch.portable import operations


def scheduled(optimizer, steps=4):
    """A scheduler writes a rate that is a tensor in place."""
    for seed in range(1, steps + 1):
        give_gradients(optimizer, seed)
        group = optimizer.param_groups[0]
        group["lr"] = group["lr"].mul_(0.5) if torch.is_tensor(group["lr"]) else group["lr"] * 0.5
        with LikeMps():
            optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("name", "hyper"),
    [
        ("AdamW", lambda held: {"betas": (held(0.75), held(0.875)), "weight_decay": held(0.5)}),
        ("SGD", lambda held: {"momentum": 0.5, "weight_decay": held(0.25)}),
        ("NAdam", lambda held: {"eps": held(0.125)}),
        ("Adafactor", lambda held: {}),
    ],
)
def test_hyperparameters_in_a_devices_tensors_are_not_read(name, hyper):
    def held(value):
        return torch.tensor(value).to(lazy())

    ours = getattr(ft, name)(params_on(lazy()), lr=held(0.5), **hyper(held))
    theirs = getattr(torch.optim, name)(params_on("cpu"), lr=0.5, **hyper(float))
    assert_close(scheduled(ours), scheduled(theirs))


def test_a_branch_on_a_devices_number_follows_its_true_value():
    ours = ft.SGD(params_on(lazy()), lr=0.1, momentum=torch.zeros((), device=lazy()))
    theirs = torch.optim.SGD(params_on("cpu"), lr=0.1)
    run(ours, 2), run(theirs, 2)
    ours.param_groups[0]["momentum"].fill_(0.5)
    theirs.param_groups[0]["momentum"] = 0.5
    assert_close(run(ours, 3, 3), run(theirs, 3, 3))


@pytest.mark.parametrize("bad", [-1.0, torch.nan])
@pytest.mark.parametrize(
    ("rule", "dtype", "options"),
    [(fo.rules.prodigy, torch.float32, {}), (fo.rules.adamw, torch.bfloat16, {"state_dtype": "int4"})],
)
def test_a_bad_number_changes_nothing_until_it_is_raised(rule, dtype, options, bad):
    def make():
        lr = torch.tensor(0.5).to(lazy())
        return run(ft.Optimizer(params_on(lazy(), [(64, 64), (3,)], dtype), rule(lr=lr), **options), 2)

    ours, theirs = make(), make()
    ours.param_groups[0]["lr"].fill_(bad)
    run(ours, 1, 8).param_groups[0]["lr"].fill_(0.5)
    assert run(ours, 1, 9).report.skipped
    torch.testing.assert_close(*(own.state_dict()["state"] for own in (ours, theirs)), rtol=0, atol=0)
    with pytest.raises(ValueError, match="skipped an earlier step, as lr failed"):
        ours.step()
    assert_close(run(ours, 2, 3), run(theirs, 2, 3), 0)


def test_a_loop_that_reads_nothing_is_told_of_a_bad_number_too():
    ours = ft.Adam(params_on(lazy(), [(3,)]), lr=torch.tensor(0.5).to(lazy()))
    ours.param_groups[0]["lr"].fill_(-1)
    with pytest.raises(ValueError, match="lr failed"):
        run(ours, MOST_LAG + 1)
    assert_close(ours, drawn([(3,)], 0), 0)
    assert not any(own.get("exp_avg") is not None or own.get("step") for own in ours.state.values())


@pytest.mark.parametrize("reads", [False, True])
def test_a_run_that_ends_before_the_error_is_warned(reads):
    ours = ft.Adam(params_on(lazy(), [(3,)]), lr=torch.tensor(0.5).to(lazy()))
    ours.param_groups[0]["lr"].fill_(-1)
    run(ours, 2)
    if reads:
        ours.state_dict()
    with pytest.warns(RuntimeWarning, match="skipped the last steps of this optimizer, as lr failed"):
        del ours
        gc.collect()


def test_a_load_is_not_the_end_of_a_run(recwarn):
    ours = run(ft.Adam(params_on(lazy(), [(3,)]), lr=torch.tensor(0.5).to(lazy())), 1)
    saved = copy.deepcopy(ours.state_dict())
    ours.param_groups[0]["lr"].fill_(-1)
    run(ours, 1).load_state_dict(saved)
    gc.collect()
    with pytest.raises(ValueError, match="skipped an earlier step"):
        run(ours, 1)
    del ours
    gc.collect()
    assert not [own for own in recwarn if "skipped the last steps" in str(own.message)]


def test_an_unread_verdict_does_not_keep_an_optimizer_alive():
    (param,) = params_on(lazy(), [(3,)])
    param.optimizer = run(ft.Adam([param], lr=torch.tensor(0.5).to(lazy())), 1)
    optimizer = weakref.ref(param.optimizer)
    del param
    gc.collect()
    assert optimizer() is None


@pytest.mark.parametrize("amsgrad", [False, True])
def test_a_parameter_with_no_axes_may_have_narrow_state(amsgrad):
    def stepped(device):
        optimizer = ft.AdamW(params := params_on(device, [()]), lr=0.1, amsgrad=amsgrad, state_dtype="bfloat16")
        run(optimizer, 3)
        return params[0].detach().cpu()

    torch.testing.assert_close(stepped(lazy()), stepped("cpu"))


def test_a_narrow_format_is_chosen_by_the_true_decay():
    def formats(device):
        beta = torch.tensor(0.9).to(device)
        optimizer = ft.AdamW(params_on(device, [(64, 64)]), betas=(beta, beta), state_dtype="int8")
        beta.fill_(0.99999)
        return {key: value.dtype for key, value in run(optimizer, 1).state_dict()["state"][0].items()}

    assert formats(lazy()) == formats("cpu")
    assert formats("cpu")["exp_avg"] == torch.float32


def test_parameters_that_leave_the_device_do_not_escape_its_fault():
    ours = run(ft.Adam(params_on("cpu", [(3,)]), lr=0.5), 1)
    theirs = copy.deepcopy(ours)
    ours.param_groups[0].update(params=[params_of(ours)[0].detach().to(lazy())], lr=torch.tensor(0.5).to(lazy()))
    run(ours, 1).param_groups[0]["lr"].fill_(-1)
    run(ours, 1).param_groups[0].update(params=params_of(theirs), lr=0.5)
    with pytest.raises(ValueError, match="lr failed"):
        run(ours, 1)


@pytest.mark.parametrize("backend", ["torch", None])
def test_a_rate_that_parameters_leave_on_the_device_is_the_true_one(gpu, backend):
    lr = torch.tensor(0.5).cuda()
    ours, theirs = run(ft.SGD(params_on("cuda:0"), lr, backend=backend)), run(torch.optim.SGD(params_on("cpu"), 0.5))
    lr.fill_(0.25)
    theirs.param_groups[0]["lr"] = 0.25
    for param in params_of(ours):
        param.data, param.grad = param.data.cpu(), None
    assert_close(run(ours, 1), run(theirs, 1))


@pytest.mark.parametrize("found_inf", [0.0, 1.0])
def test_a_scalers_numbers_count_in_the_step_in_which_parameters_leave_the_gpu(gpu, found_inf):
    ours, theirs = run(ft.SGD(params_on("cuda:0"), 0.5, fused=True)), run(torch.optim.SGD(params_on("cpu"), 0.5))
    for param in params_of(ours):
        param.data, param.grad = param.data.cpu(), None
    ours.grad_scale, ours.found_inf = torch.tensor(8.0).cuda(), torch.tensor(found_inf).cuda()
    theirs.param_groups[0]["lr"] = 0 if found_inf else 0.5 / 8
    assert_close(run(ours, 1), run(theirs, 1))


@pytest.mark.parametrize("backend", ["torch", None])
def test_a_checkpoint_loads_after_a_schedules_bad_value(gpu, backend):
    base = torch.tensor(0.5).cuda()
    ours = run(ft.Optimizer(params_on("cuda:0"), fo.rules.adam(lr=lambda t: base / (t + 1)), backend=backend), 2)
    saved = ours.state_dict()
    base.fill_(-1)
    with pytest.raises(ValueError, match="lr failed"):
        run(ours, MOST_LAG)
    base.fill_(0.5)
    ours.load_state_dict(saved)
    assert_close(run(ours, 1, 3), run(ft.Optimizer(params_on("cpu"), fo.rules.adam(lr=lambda t: 0.5 / (t + 1)))))


def test_a_device_without_float64_does_not_dispute_the_hosts_branch(gpu, monkeypatch):
    monkeypatch.setattr(operations, "_MATURE", ("cpu",))
    beta = torch.tensor(0.9997)
    ours = ft.RAdam(params_on("cuda:0", [(3,)]), 0.1, (torch.tensor(0.5).cuda(), beta.cuda()), backend="torch")
    theirs = torch.optim.RAdam(params_on("cpu", [(3,)]), 0.1, (0.5, beta.item()))
    assert_close(run(ours, 7), run(theirs, 7))


def test_a_schedule_does_not_count_the_steps_that_a_fault_has_skipped(gpu):
    asked, decay = [], torch.tensor(0.5).cuda()
    rule = fo.rules.adamw(lr=lambda t: asked.append(t) or 0.1, weight_decay=decay)
    ours = ft.Optimizer(params_on("cuda:0", [(3,)]), rule, in_backward=True, backend="torch")

    def step():
        torch.autograd.backward(params_of(ours), [torch.ones(3).cuda()])
        ours.step()

    step(), decay.fill_(-1), step(), decay.fill_(0.5), step()
    assert ours.state[params_of(ours)[0]]["step"] == 1
    with pytest.raises(ValueError, match="weight_decay failed"):
        step()
    ours.zero_grad(), step()
    assert asked[-1] == 1


def test_a_report_is_kept_in_inference_mode():
    give_gradients(ours := run(ft.Adam(params_on(lazy()), max_grad_norm=1.0), 1), 2)
    with torch.inference_mode():
        ours.step()
        report = dict(ours.report)
    assert report == pytest.approx(dict(run(ft.Adam(params_on("cpu"), max_grad_norm=1.0), 2).report))


def test_a_norm_spans_two_devices_without_the_host():
    lazy()
    ours = ft.AdamW(params_on(["lazy:0", "lazy:1"] * 2), max_grad_norm=0.1, eps=0.1)
    assert_close(like_mps(ours), run(ft.AdamW(params_on("cpu"), max_grad_norm=0.1, eps=0.1)))


@fo.rule
def by_rows(p, g, s, *, lr=0.1):
    s.m = 0.5 * s.m + g
    s.report("largest", fo.amax(g, per="model"))
    return p - lr * s.m / (
        fo.norm(g, per="model") + fo.mean(abs(p)) + fo.amax(g, per="column") ** 2 + fo.norm(g, per="row")
    )


def give_rows(optimizer, rows, seed):
    (param,) = params_of(optimizer)
    values = -drawn([(len(rows), param.shape[1])], seed)[0].abs()
    parts = torch.tensor([rows], dtype=torch.int64).to(param.device), values.to(param.device, param.dtype)
    param.grad = torch.sparse_coo_tensor(*parts, param.shape, check_invariants=False)


@pytest.mark.parametrize(("rule", "options"), [(by_rows, {}), (fo.rules.adam, {"state_dtype": "int8"})])
def test_sparse_indices_stay_on_the_device(gpu, rule, options):
    ours = ft.Optimizer(params_on("cuda:0", [(6, 1024)]), rule, backend="torch", **options)
    theirs = ft.Optimizer(params_on("cpu", [(6, 1024)]), rule, **options)
    for seed, rows in enumerate([[4, 1, 4, 4, 2], [5, 3] * 4, [0], [2, 2]]):
        give_rows(ours, rows, seed), give_rows(theirs, rows, seed)
        theirs.step()
        with gpu.without_waiting(seed > 0):
            ours.step()
        assert dict(ours.report) == pytest.approx(dict(theirs.report))
    assert_close(ours, theirs)


@pytest.mark.parametrize("backend", ["torch", None])
def test_a_late_table_starts_its_state_from_the_true_value(gpu, backend):
    @fo.rule
    def started(p, g, s, *, factor=1.0):
        s.init(z=p * factor)
        s.z = s.z + g
        return p

    factor, (first, late) = torch.tensor(1.0).cuda(), params_on("cuda:0", [(3, 2)] * 2)
    ours = ft.Optimizer([first, late], started(factor=factor), backend=backend)
    for param in (first, late):
        parts = torch.tensor([[1]]).cuda(), torch.zeros(1, 2).cuda()
        param.grad = torch.sparse_coo_tensor(*parts, (3, 2), check_invariants=False)
        factor.mul_(2)
        ours.step()
    torch.testing.assert_close(ours.state[late]["z"].cpu(), 4 * late.detach().cpu())


@pytest.mark.parametrize("bad", [6, -1])
def test_the_device_refuses_an_index_that_is_out_of_range(gpu, bad):
    ours = ft.SparseAdam(params_on("cuda:0", [(6, 2)]), backend="torch")
    theirs = torch.optim.SparseAdam(params_on("cpu", [(6, 2)]))
    for optimizer, rows in [(ours, []), (theirs, []), (ours, [1]), (theirs, [1]), (ours, [3, bad]), (ours, [2])]:
        give_rows(optimizer, rows, 0)
        optimizer.step()
    assert ours.state[params_of(ours)[0]]["step"] == 2
    with pytest.raises(ValueError, match='the index at place 1 for "0" was not from 0 to 5'):
        ours.step()
    assert_close(ours, theirs)


def test_in_backward_reads_nothing(gpu):
    lr = torch.tensor(0.5).cuda()
    ours = ft.Adam(params_on("cuda:0"), lr=lr, in_backward=True, backend="torch")
    theirs = torch.optim.Adam(params_on("cpu"), lr=0.5)
    for step in range(3):
        for optimizer in (ours, theirs):
            params = params_of(optimizer)
            grads = [grad.to(params[0].device) for grad in drawn([param.shape for param in params], step)]
            with gpu.without_waiting(step > 0):
                torch.autograd.backward(params, grads)
                optimizer.step()
            optimizer.zero_grad()
    assert_close(ours, theirs)
