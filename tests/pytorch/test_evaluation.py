"""`evaluating()`, its halves `eval()` and `train()`, and checkpoints that are made in between."""

import copy
import pickle

import pytest
import torch
from pytorch.twins import (
    assert_alike,
    assert_unchanged,
    give_grads,
    make_params,
    params_of,
    run,
    snapshot,
    through_a_file,
)

import fusedopt as fo
import fusedopt.torch as ft

RULES = {"ema": fo.rules.ema(fo.rules.sgd(lr=0.1), decay=0.75), "schedule_free": fo.rules.schedule_free_adamw(lr=0.1)}


def averaging(rule="ema", dtype=torch.float32, **options):
    return ft.Optimizer(make_params(dtype=dtype), RULES[rule], **options)


def weights_of(optimizer):
    return [param.detach().clone() for param in params_of(optimizer)]


@torch.no_grad()
def load_weights(optimizer, weights):
    for param, value in zip(params_of(optimizer), weights, strict=True):
        param.copy_(value)


def assert_holds(optimizer, weights):
    torch.testing.assert_close(params_of(optimizer), weights, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_evaluating_shows_the_average_and_restores_the_weights(dtype):
    (param,) = make_params([(6,)], dtype)
    start = param.detach().clone()
    optimizer = run(ft.Optimizer([param], fo.rules.ema(fo.rules.sgd(lr=1.0), decay=0.75)), 1)
    trained = param.detach().clone()
    with optimizer.evaluating():
        torch.testing.assert_close(param, 0.75 * start + 0.25 * trained)
        param.data = param.data.clone()
        with pytest.raises(RuntimeError, match="cannot step inside"):
            optimizer.step()
    assert torch.equal(param, trained)


def test_eval_and_train_may_repeat_and_give_the_weights_of_the_schedulefree_package():
    import schedulefree  # the other tests also run on the oldest torch, where it is not installed

    ours, theirs = averaging("schedule_free"), schedulefree.AdamWScheduleFree(make_params(), lr=0.1)
    theirs.train()
    for first in (0, 3):
        trained = weights_of(run(ours, 3, first))
        run(theirs, 3, first)
        for method in ("eval", "eval", "train", "train"):
            for optimizer in (ours, theirs):
                getattr(optimizer, method)()
            assert_alike(ours, theirs, 1e-5)
        assert_holds(ours, trained)


def test_a_step_after_eval_is_refused_and_a_block_leaves_the_mode_as_it_was():
    optimizer = run(averaging(), 2)
    with torch.inference_mode():
        optimizer.eval()
    before = snapshot(optimizer)
    with optimizer.evaluating():
        pass
    with pytest.raises(RuntimeError, match=r"call opt\.train\(\)"):
        optimizer.step()
    assert_unchanged(optimizer, before)
    optimizer.train()
    assert_holds(run(optimizer, 1, 2), weights_of(run(averaging(), 3)))


@pytest.mark.parametrize(
    "make",
    [ft.AdamW, ft.as_class(fo.rules.lion), lambda params: ft.ASGD(params, t0=0)],
    ids=["torch's name", "no evaluation weights", "torch's name and an average"],
)
def test_where_they_do_nothing(make):
    optimizer = run(make(make_params()), 2)
    before = snapshot(optimizer)
    optimizer.eval()
    assert_unchanged(optimizer, before)
    run(optimizer, 1, 2).train()
    assert_holds(optimizer, weights_of(run(make(make_params()), 3)))


def test_a_groups_own_rule_is_evaluated_on_a_class_of_torchs():
    named, plain = run(ft.SGD([{"params": make_params(), "rule": RULES["ema"]}]), 2), run(averaging(), 2)
    for method in ("eval", "train"):
        for optimizer in (named, plain):
            getattr(optimizer, method)()
        assert_holds(named, weights_of(plain))


@pytest.mark.parametrize("taken", [0, 2])
@pytest.mark.parametrize("then", ["train", "step", "eval", "save"])
@pytest.mark.parametrize(
    "settings",
    [{"rule": "schedule_free"}, {"dtype": torch.complex64}, {"dtype": torch.bfloat16, "rounding": "kahan"}],
    ids=["schedule-free", "complex", "bfloat16"],
)
def test_a_checkpoint_made_while_evaluating_resumes_exactly(settings, then, taken):
    whole = run(averaging(**settings), taken)
    with whole.evaluating():
        shown, saved = weights_of(whole), through_a_file(whole.state_dict())
    resumed = averaging(**settings)
    resumed.load_state_dict(saved)
    load_weights(resumed, shown)
    if then == "save":
        resumed.load_state_dict(through_a_file(resumed.state_dict()))
    if then == "eval":
        resumed.eval()
        assert_holds(resumed, shown)
    if then == "step" and taken:  # its gradients would come from the evaluation weights
        with pytest.raises(RuntimeError, match=r"call opt\.train\(\)"):
            run(resumed, 1, taken)
    if then != "step" or taken:
        resumed.train()
        assert_holds(resumed, weights_of(whole))
    assert_holds(run(resumed, 2, taken), weights_of(run(whole, 2, taken)))
    assert_unchanged(resumed, snapshot(whole))


@pytest.mark.parametrize("order", ["model first", "optimizer first"])
@pytest.mark.parametrize("saved_in", ["train", "eval"])
def test_a_checkpoint_can_be_loaded_after_eval(saved_in, order):
    optimizer = run(averaging(), 2)
    getattr(optimizer, saved_in)()
    weights, saved = weights_of(optimizer), through_a_file(optimizer.state_dict())
    optimizer.train()
    run(optimizer, 3, 7).eval()
    loads = [lambda: load_weights(optimizer, weights), lambda: optimizer.load_state_dict(saved)]
    for load in loads if order == "model first" else loads[::-1]:
        load()
    optimizer.train()
    assert_holds(run(optimizer, 2, 2), weights_of(run(averaging(), 4)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_weights_that_are_loaded_through_data_after_eval_stay(dtype):
    optimizer = run(averaging(dtype=dtype), 2)
    weights, saved = weights_of(optimizer), through_a_file(optimizer.state_dict())
    run(optimizer, 2, first=2).eval()
    for param, value in zip(params_of(optimizer), weights, strict=True):
        param.data.copy_(value)
    optimizer.load_state_dict(saved)
    optimizer.train()
    assert_holds(optimizer, weights)


def test_loading_only_the_optimizer_after_eval_keeps_the_training_weights():
    optimizer = run(averaging(), 2)
    trained, saved = weights_of(optimizer), through_a_file(optimizer.state_dict())
    optimizer.eval()
    optimizer.load_state_dict(saved)
    optimizer.train()
    assert_holds(optimizer, trained)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_made_after_eval_goes_on_from_the_training_weights(clone):
    optimizer = run(averaging(), 2)
    optimizer.eval()
    other = clone(optimizer)
    other.step(lambda: give_grads(other, 2))  # a closure runs on the training weights
    assert_holds(run(other, 1, 3), weights_of(run(averaging(), 4)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("how", ["copy", "data", "assign", "one"])
def test_weights_that_are_loaded_after_eval_stay_through_train(how, dtype):
    optimizer = run(averaging(dtype=dtype), 2)
    expected = weights_of(optimizer)
    optimizer.eval()
    for i, param in enumerate(params_of(optimizer)[: 1 if how == "one" else None]):
        expected[i] = torch.full_like(param, 3.0)
        if how == "assign":
            param.data = expected[i].clone()
        else:
            (param.data if how == "data" else param.detach()).copy_(expected[i])
    resumed = averaging(dtype=dtype)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    for each in (optimizer, resumed):
        each.train()
        assert_holds(each, expected)


@pytest.mark.parametrize("use", [lambda m: m.half().float(), lambda m: m.load_state_dict(m.state_dict())])
def test_a_cast_or_a_write_that_brings_no_other_weights_does_not_cost_the_training_weights(use):
    optimizer = run(averaging(), 2)
    trained = weights_of(optimizer)
    optimizer.eval()
    use(torch.nn.ParameterList(params_of(optimizer)))
    optimizer.train()
    assert_holds(optimizer, trained)


@pytest.mark.parametrize("spoiled", [torch.zeros(1), "text", torch.zeros(5, 7, device="meta"), None])
def test_training_weights_that_are_damaged_or_lost_are_refused(spoiled):
    optimizer = run(averaging(), 2)
    optimizer.eval()
    before = snapshot(optimizer)
    saved = copy.deepcopy(before[1])
    saved["state"][0]["weights:training"] = spoiled
    for own in saved["state"].values() if spoiled is None else ():
        del own["weights:training"]
    with pytest.raises(ValueError, match="weights:training"):
        optimizer.load_state_dict(saved)
    assert_unchanged(optimizer, before)


def test_in_backward_asks_for_train_after_such_a_load():
    optimizer = run(averaging(), 2)
    trained = weights_of(optimizer)
    optimizer.eval()
    resumed = averaging(in_backward=True)
    resumed.load_state_dict(optimizer.state_dict())
    with pytest.raises(RuntimeError, match=r"call opt\.train\(\)"):
        run(resumed, 1)
    resumed.train()
    assert_holds(resumed, trained)
