"""How 16-bit weights and state are stored by default, and after a load that was not told how."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from pytorch.released import record, record_storage
from pytorch.released.record_storage import RUNS, make, model_of
from pytorch.test_released import EXACT, dither_as_released
from pytorch.twins import NAMES, assert_unchanged, make_params, params_of, run, snapshot, through_a_file
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import fusedopt as fo
import fusedopt.torch as ft

BF16 = torch.bfloat16
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def dtypes_of(optimizer, index=0):
    return {key: value.dtype for key, value in optimizer.state_dict()["state"][index].items() if value.ndim}


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("make", [ft.AdamW, ft.as_class(fo.rules.adamw)])
def test_16_bit_weights_learn_at_a_small_rate_with_no_options(make, dtype):
    param = torch.nn.Parameter(torch.ones(4096, dtype=dtype))
    optimizer, param.grad = make([param], lr=1e-5), torch.ones_like(param)
    for _ in range(1000):
        optimizer.step()
    assert 1 - param.double().mean().item() == pytest.approx(1000 * 1e-5 * 1.01, rel=0.05)


def test_only_a_bfloat16_parameter_of_a_class_of_torchs_has_bfloat16_state():
    def state_dtypes(make, **options):
        params = [make_params([(6,)], dtype)[0] for dtype in (BF16, torch.float16, torch.float32)]
        optimizer = run(make(params, **options), 1)
        return [set(dtypes_of(optimizer, i).values()) for i in range(3)]

    wide = [{torch.float32}] * 3
    assert state_dtypes(ft.AdamW) == [{BF16}, *wide[1:]]
    assert state_dtypes(ft.AdamW, state_dtype="float32") == wide
    assert state_dtypes(ft.as_class(fo.rules.adamw)) == wide


@pytest.mark.parametrize("name", [name for name in NAMES if name in ("Adam", "AdamW", "SGD")])
def test_state_takes_no_more_memory_than_torchs(name):
    settings = {"momentum": 0.9} if name == "SGD" else {}
    ours, theirs = (run(getattr(m, name)(make_params([(9, 7)], BF16), **settings), 2) for m in (ft, torch.optim))
    assert dtypes_of(ours) == dtypes_of(theirs)


@pytest.mark.parametrize("through", [through_a_file, copy.deepcopy])
@pytest.mark.parametrize(
    "options",
    [
        {"rounding": "nearest", "state_dtype": "float32"},
        {"rounding": "master"},
        {"rounding": "kahan", "state_dtype": "float64"},
        {"rounding": "residual", "state_dtype": "int8"},
        {"state_dtype": {"0/*": "float32", "*": "int4"}},
    ],
    ids=str,
)
def test_a_run_that_is_resumed_without_its_options_is_the_unbroken_one(options, through):
    """The last parameter's state starts only after the load."""
    whole = ft.AdamW(make_params([(5,), (64, 64), (64, 64)], BF16), lr=0.01, **options)
    for param in params_of(whole)[:2]:
        param.grad = torch.ones_like(param)
    whole.step()
    resumed = run(ft.AdamW(copy.deepcopy(params_of(whole)), lr=0.0), 1)
    resumed.load_state_dict(through(whole.state_dict()))
    for param, other in zip(params_of(resumed), params_of(whole), strict=True):
        param.data.copy_(other)
    resumed = copy.deepcopy(run(resumed, 1, 1))
    assert_unchanged(run(resumed, 2, 2), snapshot(run(whole, 3, 1)))


def test_an_option_that_is_given_wins_and_a_later_load_starts_afresh():
    def saved(**options):
        return run(ft.AdamW(make_params([(64, 64)], BF16), **options), 1).state_dict()

    narrow = saved(rounding="master", state_dtype="int8")
    told = ft.AdamW(make_params([(64, 64)], BF16), rounding="stochastic", state_dtype="float32")
    told.load_state_dict(narrow)
    assert dtypes_of(run(told, 1)) == {"exp_avg": torch.float32, "exp_avg_sq": torch.float32}

    untold = ft.AdamW(make_params([(64, 64)], BF16))
    for each in (narrow, saved()):
        untold.load_state_dict(each)
    assert dtypes_of(run(untold, 1)) == {"exp_avg": BF16, "exp_avg_sq": BF16}
    narrow["state"][0]["step"] = -1
    with pytest.raises(ValueError, match="as it was"):
        untold.load_state_dict(narrow)
    untold.state.clear()
    assert dtypes_of(run(untold, 1)) == {"exp_avg": BF16, "exp_avg_sq": BF16}


@pytest.mark.parametrize(
    ("saved", "model", "expected"),
    [
        (torch.float16, torch.float16, torch.float32),
        (torch.float16, BF16, torch.float32),
        (BF16, BF16, BF16),
        (torch.float32, BF16, torch.float32),
        (torch.float32, torch.float64, torch.float64),
    ],
)
def test_torchs_state_is_not_narrowed(saved, model, expected):
    theirs, ours = run(torch.optim.AdamW(make_params(dtype=saved), eps=1e-3), 1), ft.AdamW(make_params(dtype=model))
    ours.load_state_dict(theirs.state_dict())
    assert set(dtypes_of(ours).values()) == {expected}
    assert ours.state_dict()["state"][0]["exp_avg"].tolist() == theirs.state_dict()["state"][0]["exp_avg"].tolist()


@pytest.fixture
def recorded(monkeypatch):
    dither_as_released(monkeypatch)
    return torch.load(record_storage.PATH, weights_only=False)


def assert_goes_on(optimizer, old):
    """It holds the recorded state bit for bit, and takes the step that the release took next."""
    torch.testing.assert_close(optimizer.state_dict()["state"], old["state_dict"]["state"], rtol=0, atol=0)
    for param, weights in zip(params_of(optimizer), old["weights"], strict=True):
        param.data.copy_(weights)
    is_muon = isinstance(optimizer, ft.Muon)  # whose products depend on the CPU
    torch.testing.assert_close(
        record.run(optimizer, [3]), old["next"], **{"rtol": 0, "atol": 1e-4} if is_muon else EXACT
    )


SOUND = [name for name in RUNS if name not in ("int4", "centered")]


@pytest.mark.parametrize("form", ["state_dict", "pickle"])
@pytest.mark.parametrize("name", SOUND)
def test_what_the_second_release_stored_goes_on_with_no_options(recorded, name, form):
    old = recorded["runs"][name]
    if form == "pickle":
        optimizer = torch.load(io.BytesIO(old["pickle"]), weights_only=False)
    else:
        optimizer = make(name, rounding="nearest" if name == "bfloat16" else None)  # which it does not record
        optimizer.load_state_dict(old["state_dict"])
    assert_goes_on(optimizer, old)


@pytest.mark.parametrize("form", ["state_dict", "pickle"])
@pytest.mark.parametrize("name", ["int4", "centered"])
def test_stored_state_that_a_load_may_widen_keeps_its_values(recorded, name, form):
    old, optimizer = recorded["runs"][name], make(name)
    if form == "pickle":
        optimizer = torch.load(io.BytesIO(old["pickle"]), weights_only=False)
    else:
        optimizer.load_state_dict(old["state_dict"])
    decoded = []
    for saved in (optimizer.state_dict(), old["state_dict"]):
        wide = make(name, state_dtype="float32")
        wide.load_state_dict(saved)
        decoded.append(wide.state_dict()["state"][0])
    for key, expected in decoded[1].items():
        assert (decoded[0][key] - expected).norm() <= (0.2 if name == "int4" else 0) * expected.norm()
    for param, weights in zip(params_of(optimizer), old["weights"], strict=True):
        param.data.copy_(weights)
    moved, expected = ((own[0] - old["weights"][0]).float() for own in (record.run(optimizer, [3]), old["next"]))
    assert (moved - expected).norm() < 0.5 * expected.norm()


def test_a_checkpoint_that_does_not_record_its_rounding_gets_the_default(recorded):
    weights = []
    for rounding in (None, "stochastic", "nearest"):
        optimizer = make("bfloat16", rounding=rounding)
        optimizer.load_state_dict(recorded["runs"]["bfloat16"]["state_dict"])
        weights.append(record.run(optimizer, range(3, 9))[0].tolist())
    assert weights[0] == weights[1] != weights[2]


def load_distributed(optimizer, saved, folder, **options):
    dcp.save({"optimizer": saved}, checkpoint_id=folder)
    model, options = model_of(optimizer), StateDictOptions(**options)
    filled = {"optimizer": get_optimizer_state_dict(model, optimizer, options=options)}
    dcp.load(filled, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, filled["optimizer"], options=options)
    return optimizer


@pytest.mark.parametrize("name", SOUND)
def test_a_distributed_checkpoint_of_the_second_release_resumes_whole_with_its_options(recorded, name, tmp_path):
    old, options = recorded["runs"][name], {"rounding": "nearest", "state_dtype": "float32"} | RUNS[name][-1]
    assert_goes_on(load_distributed(make(name, **options), old["distributed"], tmp_path), old)


def test_a_distributed_checkpoint_of_harmed_state_resumes_whole_with_patterns_that_name_it(recorded, tmp_path):
    old, patterns = recorded["runs"]["centered"], {"*/grad_avg": "bfloat16", "*/square_avg": "bfloat16"}
    assert_goes_on(load_distributed(make("centered", state_dtype=patterns), old["distributed"], tmp_path), old)


@pytest.mark.parametrize(
    ("name", "state_dtype"),
    [("int4", {"*/exp_avg*": "int4_unscaled"}), ("centered", {"*/square_avg": "bfloat16", "*/grad_avg": "bfloat16"})],
)
def test_one_whose_state_would_now_be_wider_resumes_whole_if_its_slots_are_named(recorded, name, state_dtype, tmp_path):
    old, options = recorded["runs"][name], RUNS[name][-1] | {"state_dtype": state_dtype}
    assert_goes_on(load_distributed(make(name, **options), old["distributed"], tmp_path), old)


@pytest.mark.parametrize(
    ("name", "options", "error", "words"),
    [
        ("int8", {}, dcp.CheckpointException, "Missing key"),
        ("int4", {}, dcp.CheckpointException, "Missing key"),
        ("int4", {"state_dtype": "int4"}, dcp.CheckpointException, "Missing key"),
        ("int4", {"state_dtype": "int8"}, dcp.CheckpointException, "Missing key"),
        ("bfloat16", {"rounding": "master"}, dcp.CheckpointException, "Missing key"),
        ("any rule", {}, ValueError, 'give it rounding="master"'),
    ],
)
def test_a_distributed_load_into_other_storage_fails(recorded, name, options, error, words, tmp_path):
    with pytest.raises(error, match=words):
        load_distributed(make(name, **options), recorded["runs"][name]["distributed"], tmp_path)


def test_a_full_state_dict_that_is_merged_with_state_of_another_format_is_refused(recorded):
    """`set_optimizer_state_dict` adds a full state dict's keys to those that the optimizer has."""
    optimizer = make("int8")
    record.run(optimizer, [0])
    merged = optimizer.state_dict()
    merged["state"][0] |= recorded["runs"]["int8"]["state_dict"]["state"][0]
    with pytest.raises(ValueError, match="both as int8 and as plain values"):
        optimizer.load_state_dict(merged)


def test_groups_with_rules_schedules_and_inputs_resume_from_a_flattened_checkpoint(tmp_path):
    def mixed():
        matrix, vector, masked = make_params([(6, 4), (5,), (3,)])
        adamw = {"params": [vector], "rule": fo.rules.adamw(lr=lambda step: 0.1 / (1 + step))}
        sgd = {"params": [masked], "rule": fo.rules.sgd(momentum=0.5), "lr": torch.tensor([0.1, 0.0, 0.2])}
        return ft.Muon([{"params": [matrix]}, adamw, sgd], lr=0.02)

    whole, resumed, flat = run(mixed(), 2), mixed(), {"flatten_optimizer_state_dict": True}
    saved = get_optimizer_state_dict(model_of(whole), whole, options=StateDictOptions(**flat))
    load_distributed(resumed, saved, tmp_path, **flat)
    model_of(resumed).load_state_dict(model_of(whole).state_dict())
    assert_unchanged(run(resumed, 2, 2), snapshot(run(whole, 2, 2)))


@pytest.mark.parametrize(
    ("name", "value"), [("lr", lambda step: 0.1), ("dampening", lambda step: 0.1), ("lr", torch.full((3,), 0.1))]
)
def test_a_run_with_a_schedule_or_an_input_is_not_resumed_without_it(name, value):
    first, second = (
        ft.Optimizer(make_params([(3,)]), fo.rules.sgd(momentum=0.9, **own)) for own in ({name: value}, {})
    )
    before = snapshot(second)
    with pytest.raises(ValueError, match=f"{name!r} in the group 0 was a schedule or an array"):
        second.load_state_dict(through_a_file(run(first, 1).state_dict()))
    assert_unchanged(second, before)


def test_nor_is_one_that_the_second_release_stored(recorded):
    with pytest.raises(ValueError, match="'momentum' in the group 0 was a schedule"):
        ft.Optimizer(record.params(), fo.rules.sgd(momentum=0.9)).load_state_dict(recorded["schedules"]["torch"])
    with pytest.raises(ValueError, match=r"'lr' in the group '\*' was a schedule"):
        fo.Optimizer(torch.ones(3).double().numpy(), fo.rules.sgd()).load_state_dict(recorded["schedules"]["arrays"])
    again = ft.Optimizer(record.params(), fo.rules.sgd(momentum=lambda step: 0.5))
    again.load_state_dict(recorded["schedules"]["torch"])
    assert again.state_dict()["state"][0]["step"] == 1


class Delegating(torch.optim.Optimizer):
    """Wraps an optimizer in the way that accelerate does."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.load_state_dict = inner, inner.param_groups, inner.load_state_dict

    @property
    def state(self):
        return self.inner.state


@pytest.mark.parametrize(("state_dtype", "wrap"), [("int8", Delegating), ("int4", lambda optimizer: optimizer)])
def test_narrow_state_resumes_from_a_flattened_distributed_checkpoint(state_dtype, wrap, tmp_path):
    models = [torch.nn.Linear(128, 64) for _ in range(2)]
    first, second = (ft.AdamW(model.parameters(), state_dtype=state_dtype) for model in models)
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    dcp.save(get_optimizer_state_dict(models[0], run(first, 2), options=options), checkpoint_id=tmp_path)
    loaded = get_optimizer_state_dict(models[1], second, options=options)
    dcp.load(loaded, checkpoint_id=tmp_path)
    with mock.patch("fusedopt.torch.base.for_reader", lambda state, _: state), pytest.raises((KeyError, ValueError)):
        set_optimizer_state_dict(models[1], second, loaded, options=options)  # as if torch's code had moved
    set_optimizer_state_dict(models[1], wrap(second), loaded, options=options)
    models[1].load_state_dict(models[0].state_dict())
    assert torch.equal(*(params_of(run(optimizer, 2))[0] for optimizer in (first, second)))
