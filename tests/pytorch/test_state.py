"""`optimizer.state` and `state_dict`: what they hold, and what edits and loads do."""

import collections
import copy

import pytest
import torch
from pytorch.twins import (
    NAMES,
    assert_alike,
    assert_unchanged,
    make_params,
    params_of,
    run,
    snapshot,
    through_a_file,
    twins,
)

import fusedopt as fo
import fusedopt.torch as ft
from fusedopt import rules


@pytest.mark.parametrize(
    ("options", "key", "dtype"),
    [
        ({}, "exp_avg", torch.bfloat16),
        ({"state_dtype": torch.float64}, "exp_avg", torch.float64),
        ({"state_dtype": "bfloat16", "rounding": "kahan"}, "exp_avg", torch.bfloat16),
        ({"state_dtype": "int8", "rounding": "stochastic"}, "exp_avg:codes", torch.uint8),
        ({"state_dtype": "int4", "rounding": "residual"}, "exp_avg:pairs", torch.uint8),
        ({"rounding": "residual"}, "rounding.residual", torch.int8),
        ({"rounding": "master"}, "rounding.master", torch.float32),
    ],
)
def test_wide_narrow_and_master_state_survives_a_file(options, key, dtype):
    def make(params):
        return ft.AdamW(params, lr=0.01, **options)

    first = run(make(make_params([(64, 80), (0,)], torch.bfloat16)), 3)
    second = make(copy.deepcopy(params_of(first)))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert second.state_dict()["state"][0][key].dtype == dtype
    assert_unchanged(second, snapshot(first))
    assert_unchanged(run(second, 3, 3), snapshot(run(first, 3, 3)))


def test_muons_int8_momentum_survives_a_file():
    first = run(ft.Muon(make_params([(64, 80)]), ns_steps=1, state_dtype={"*/momentum_buffer": "int8"}), 2)
    second = ft.Muon(copy.deepcopy(params_of(first)), ns_steps=1, state_dtype={"*/momentum_buffer": "int8"})
    second.load_state_dict(through_a_file(first.state_dict()))
    assert "momentum_buffer:multiples" in second.state_dict()["state"][0]
    assert_unchanged(run(second, 2, 2), snapshot(run(first, 2, 2)))


def test_int8_state_reaches_torch_only_through_a_wider_optimizer():
    narrow = run(ft.AdamW(make_params([(64, 80)]), state_dtype="int8"), 3)
    wide, theirs = ft.AdamW(make_params([(64, 80)]), state_dtype="float32"), torch.optim.AdamW(make_params([(64, 80)]))
    with pytest.raises(KeyError):
        theirs.load_state_dict(through_a_file(narrow.state_dict()))
        run(theirs, 1)
    wide.load_state_dict(narrow.state_dict())
    exact = run(torch.optim.AdamW(make_params([(64, 80)])), 3).state_dict()["state"][0]
    assert wide.state_dict()["state"][0].keys() == exact.keys()
    error = wide.state_dict()["state"][0]["exp_avg"] - exact["exp_avg"]
    assert 0 < error.norm() < 0.1 * exact["exp_avg"].norm()


@pytest.mark.parametrize(
    "rule",
    [
        rules.accumulate(rules.adafactor(), k=3),  # its factors rest on the next step, and (3, 1) hides their extent
        rules.lookahead(rules.prodigy(), k=2),
        rules.sgd(lr=lambda step: 0.1 / (1 + step), momentum=0.9),
    ],
    ids=lambda rule: str(rule).partition("(")[0],
)
@pytest.mark.parametrize("steps", [2, 3])
def test_any_rule_resumes_bit_for_bit(rule, steps):
    first = run(ft.Optimizer(make_params([(3, 1), (4,)]), rule), steps)
    second = ft.Optimizer(copy.deepcopy(params_of(first)), rule)
    for _ in range(2):
        saved = through_a_file((second if second.state else first).state_dict())
        second.load_state_dict(saved)
    for value in (value for own in saved["state"].values() for value in own.values() if value is not None):
        value.fill_(7)  # a load copies
    assert_unchanged(run(second, 4, steps), snapshot(run(first, 4, steps)))


def test_torchs_checkpoint_loads_under_clipping_and_wrappers():
    theirs = run(torch.optim.AdamW(make_params(), lr=0.1), 3)
    ours = ft.Optimizer(copy.deepcopy(params_of(theirs)), rules.ema(rules.adamw()), max_grad_norm=1e9)
    ours.load_state_dict(theirs.state_dict())
    assert_alike(run(ours, 2, 3), run(theirs, 2, 3))
    assert [ours.state_dict()["state"][0][name] for name in ("step", "ema.step")] == [5, 2]


def reloaded(optimizer):
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    return optimizer


@pytest.mark.parametrize("between", [lambda o: o, copy.deepcopy, reloaded, lambda o: reloaded(copy.deepcopy(o))])
@pytest.mark.parametrize("dampening", [0.0, 0.5])
def test_a_momentum_buffer_that_starts_in_mid_run_takes_its_first_gradient_undamped(between, dampening):
    both = []
    for optimizer in twins("SGD", lr=0.1, dampening=dampening):
        for step, momentum in enumerate([0.0, 0.0, 0.9, 0.9, 0.0, 0.9, 0.9, 0.9]):
            optimizer.param_groups[0]["momentum"] = momentum
            if step == 6:
                del optimizer.state[params_of(optimizer)[0]]["momentum_buffer"]
            optimizer = run(between(optimizer), 1, step)
        both.append(optimizer)
    assert_alike(*both)


def test_state_that_a_wrapper_has_added_is_saved_and_loaded():
    ours, theirs = (run(optimizer, 2) for optimizer in twins())
    for optimizer in (theirs, ours):
        optimizer.state[params_of(optimizer)[1]]["slow_weights"] = torch.arange(9.0)
        ours.load_state_dict(through_a_file(optimizer.state_dict()))
        assert run(ours, 1).state[params_of(ours)[1]]["slow_weights"].tolist() == list(range(9))


def test_a_checkpoint_right_after_a_reset_goes_to_torch():
    both = []
    for optimizer in twins(lr=0.1):
        run(optimizer, 2).state[params_of(optimizer)[0]].clear()
        both.append(torch.optim.AdamW(params_of(optimizer)))
        both[-1].load_state_dict(through_a_file(optimizer.state_dict()))
    assert_alike(*(run(optimizer, 2, 2) for optimizer in both))


@pytest.mark.parametrize("name", [name for name in NAMES if name != "SGD"])
def test_plain_sgd_refuses_each_of_the_other_classes_state(name):
    saved = run(getattr(torch.optim, name)(make_params([(3, 2), (2,)])), 1).state_dict()
    for key, own in saved["state"].items():
        for kept in own.keys() - {"step"}:
            with pytest.raises(ValueError, match=f"{kept!r}, which this rule does not keep"):
                ft.SGD(make_params([(3, 2), (2,)])).load_state_dict(saved | {"state": {key: {kept: own[kept]}}})


def test_the_count_goes_on_past_what_float32_holds():
    optimizer = run(ft.AdamW(make_params([(2,)])), 1)
    saved = through_a_file(optimizer.state_dict())
    saved["state"][0]["step"] = 2**24
    optimizer.load_state_dict(saved)
    assert run(optimizer, 3).state_dict()["state"][0]["step"].item() == 2**24 + 3


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s["state"][1].update(exp_avg=torch.zeros(8)), """'exp_avg' of "1" has shape"""),
        (lambda s: s["state"][1].update(exp_avg=torch.zeros(9, dtype=torch.int32)), "must be floating point"),
        (lambda s: s["state"][1].update(exp_avg="text"), "must be a tensor"),
        (lambda s: s["state"][1].pop("exp_avg_sq"), """"1" has no state 'exp_avg_sq'"""),
        (lambda s: s["state"][1].pop("step"), """"1" has state but no 'step'"""),
        (lambda s: s["state"][1].update(step=-1), "whole number"),
        (lambda s: s["state"][1].update(step=torch.tensor(float("nan"))), "whole number"),
        (lambda s: s["state"][1].update(exp_inf=torch.zeros(9)), "does not keep"),
        (lambda s: s["state"].update({1: 3}), "not a dict"),
        (lambda s: s["param_groups"][0].update(lr=-1.0), "lr must be"),
        (lambda s: s["param_groups"][0]["params"].pop(), "size of optimizer's group"),
        (lambda s: s.update(run(torch.optim.SGD(make_params(), momentum=0.9), 1).state_dict()), "does not keep"),
        (lambda s: s.update(run(ft.Optimizer(make_params(), rules.lion), 1).state_dict()), "no state 'exp_avg_sq'"),
    ],
)
def test_a_bad_load_changes_nothing(spoil, message):
    ours, theirs = (run(optimizer, 2) for optimizer in twins())
    before, saved = snapshot(ours), run(torch.optim.AdamW(make_params(), lr=0.5), 1).state_dict()
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        ours.load_state_dict(saved)
    assert_unchanged(ours, before)
    assert_alike(run(ours, 1, 2), run(theirs, 1, 2))


def test_resting_state_that_a_checkpoint_has_lost_is_refused():
    optimizer = run(ft.Optimizer(make_params([(3,)]), rules.sgd(momentum=0.9)), 2)
    optimizer.param_groups[0]["momentum"] = 0.0
    saved = optimizer.state_dict()
    del saved["state"][0]["momentum_buffer"]
    with pytest.raises(ValueError, match="'momentum_buffer' of group 0 was saved, but is missing"):
        optimizer.load_state_dict(saved)


def prune(optimizer, param):
    """As point-cloud training does: a smaller parameter takes the old one's place, with part of its state."""
    state = optimizer.state.pop(param)
    smaller = optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(param.detach()[:2].clone())
    optimizer.state[smaller] = state | {name: state[name][:2] for name in ("exp_avg", "exp_avg_sq")}


EDITS = {
    "in place": lambda o, p: o.state[p]["exp_avg"].mul_(3),
    "count in place": lambda o, p: o.state[p]["step"].fill_(100),
    "new tensor": lambda o, p: o.state[p].update(exp_avg=torch.ones_like(p)),
    "new memory": lambda o, p: setattr(o.state[p]["exp_avg"], "data", torch.ones_like(p)),
    "shared memory": lambda o, p: o.state[p]["exp_avg"].share_memory_(),
    "a key of the user's": lambda o, p: o.state[p].update(note=torch.ones(2)),
    "forget one": lambda o, p: o.state.pop(p),
    "forget all": lambda o, p: o.state.clear(),
    "new dict": lambda o, p: setattr(o, "state", collections.defaultdict(dict)),
    "prune": prune,
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_of_the_state_have_the_effect_that_they_have_in_torch(edit):
    ours, theirs = twins(lr=0.1)
    for optimizer in (ours, theirs):
        EDITS[edit](run(optimizer, 3), params_of(optimizer)[0])
        run(optimizer, 2, 3)
    assert_alike(ours, theirs)
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], check_dtype=False)


def test_state_that_was_fetched_before_the_first_step_is_live():
    optimizer = ft.AdamW(make_params([(3,)]))
    own = optimizer.state[params_of(optimizer)[0]]
    count = run(optimizer, 1) and own["step"]
    run(optimizer, 2, 1)
    assert count == 3 and own.keys() == {"step", "exp_avg", "exp_avg_sq"}


def test_a_state_dict_is_live_and_sending_it_to_another_process_cuts_nothing_loose():
    ours, theirs = (run(optimizer, 2) for optimizer in twins(lr=0.1))
    live, sent = ours.state_dict(), ours.state_dict()
    for value in sent["state"][0].values():
        value.share_memory_()
    expected = run(theirs, 2, 2).state_dict()["state"]
    torch.testing.assert_close(run(ours, 2, 2) and live["state"], expected, check_dtype=False)
    torch.testing.assert_close(ours.state_dict()["state"], expected, check_dtype=False)


def test_a_captured_value_stays_fixed_through_a_new_group():
    rate = 1.0

    @fo.rule
    def descend(p, g, s):
        return p - rate * g

    param = torch.zeros(2)
    param.grad = torch.ones(2)
    optimizer = ft.Optimizer([param], descend)
    rate = 5.0
    optimizer.add_param_group({"params": make_params([(2,)])})
    optimizer.step()
    assert param.tolist() == [-1, -1]


def test_state_that_is_first_seen_in_inference_mode_can_be_written_afterwards():
    ours, theirs = twins("Adam")
    for optimizer in (ours, theirs):
        run(optimizer, 2)
        with torch.inference_mode():  # as when Lightning saves at the end of a validation
            optimizer.state_dict()
        for own in optimizer.state.values():
            for value in own.values():
                value.zero_()
        run(optimizer, 2)
    assert_alike(ours, theirs)
