"""What training loops, schedulers and scalers ask of a `torch.optim.Optimizer`."""

import copy
import pickle
import threading
from collections import defaultdict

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
    twins,
)
from torch.optim import lr_scheduler as schedulers

import fusedopt as fo
import fusedopt.torch as ft

SCHEDULERS = {
    "LambdaLR": lambda o: schedulers.LambdaLR(o, lambda step: step / 3),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.7),
    "StepLR": lambda o: schedulers.StepLR(o, 2),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [1, 3]),
    "ConstantLR": lambda o: schedulers.ConstantLR(o, total_iters=2),
    "LinearLR": schedulers.LinearLR,
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.5),
    "SequentialLR": lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.StepLR(o, 1)], [2]),
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 4),
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler([schedulers.LinearLR(o), schedulers.StepLR(o, 2)]),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=0),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 2),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=8),
    "PolynomialLR": schedulers.PolynomialLR,
}


@pytest.mark.parametrize("name", sorted(set(schedulers.__all__) - {"LRScheduler"}))
@pytest.mark.parametrize("as_tensor", [False, True])
def test_every_scheduler(name, as_tensor):
    wrapped = ft.Optimizer(make_params(), fo.rules.ema(fo.rules.adamw(lr=torch.tensor(0.1) if as_tensor else 0.1)))
    ours, theirs = twins(lr=torch.tensor(0.1) if as_tensor else 0.1)
    for optimizer in (ours, wrapped, theirs):
        scheduler = SCHEDULERS[name](optimizer)
        for step in range(5):
            run(optimizer, 1, step)
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
    assert_alike(ours, theirs)
    assert_alike(wrapped, theirs)


def test_betas_written_in_place_are_followed():
    betas = torch.tensor(0.9, dtype=torch.float64), torch.tensor([0.99], dtype=torch.float64)
    ours, (listed, theirs) = ft.AdamW(make_params(), lr=0.1, betas=betas), twins(lr=0.1)
    run(ours, 2).param_groups[0]["betas"][0].fill_(0.5)
    for optimizer in (listed, theirs):  # torch 2.6 cannot step with tensors there
        optimizer.param_groups[0]["betas"] = [0.9, 0.99]
        run(optimizer, 2).param_groups[0]["betas"][0] = 0.5
    run(theirs, 2, 2)
    assert_alike(run(ours, 2, 2), theirs)
    assert_alike(run(listed, 2, 2), theirs)


def test_groups_added_in_mid_run_count_on_their_own_and_keep_the_old_state_where_it_is():
    both = []
    for module in (ft, torch.optim):
        first, second, third = make_params()
        optimizer = run(module.AdamW([{"params": [first]}, {"params": []}, {"params": second, "lr": 0.1}]), 3)
        held = optimizer.state[first]["exp_avg"]
        optimizer.add_param_group({"params": third, "weight_decay": 0.5, "maximize": True})
        both.append(run(optimizer, 2, 3))
        assert [int(optimizer.state[p]["step"]) for p in (first, second, third)] == [5, 5, 2]
        assert torch.equal(held, optimizer.state[first]["exp_avg"])
    assert_alike(*both)


def test_a_parameter_without_a_gradient_has_no_state_and_frozen_integers_are_let_through():
    both = []
    for module in (ft, torch.optim):
        used, idle, _ = make_params()
        optimizer = module.SGD([used, idle, torch.arange(3)], lr=0.1, momentum=0.9, dampening=0.5)
        optimizer.step()
        used.grad = torch.ones_like(used)
        optimizer.step()
        assert [p is used for p in optimizer.state] == [True]
        idle.grad, used.grad = torch.ones_like(idle), None
        optimizer.step()
        both.append(optimizer)
    assert_alike(*both)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": -1.0}, "lr must be at least 0"),
        ({"betas": (0.9, 1.0)}, r"betas\[1\]"),
        ({"differentiable": True}, "a group cannot set it"),
        ({"state_dtype": "int8"}, "a group cannot set it"),
    ],
)
def test_a_bad_group_changes_nothing(settings, message):
    ours, theirs = (run(optimizer, 2) for optimizer in twins())
    before = snapshot(ours)
    with pytest.raises(ValueError, match=message):
        ours.add_param_group({"params": make_params([(3,)])} | settings)
    assert_unchanged(ours, before)
    assert_alike(run(ours, 1, 2), run(theirs, 1, 2))


@pytest.mark.parametrize("bad", [-1.0, float("nan")])
def test_a_bad_rate_in_the_last_group_stops_the_whole_step_and_costs_no_checkpoint(bad):
    ours, theirs = (run(m.AdamW([{"params": p} for p in make_params()]), 1) for m in (ft, torch.optim))
    ours.param_groups[-1]["lr"] = bad
    with pytest.raises(ValueError, match="lr"):
        run(ours, 1)
    assert [int(own["step"]) for own in ours.state_dict()["state"].values()] == [1, 1, 1]
    ours.param_groups[-1]["lr"] = 1e-3
    assert_alike(run(ours, 1, 1), run(theirs, 1, 1))


def test_names_reach_errors_checkpoints_and_patterns():
    model = torch.nn.Linear(3, 2)
    weight, bias = (p.detach().clone() for p in model.parameters())
    optimizer = ft.Optimizer(model.named_parameters(), fo.rules.sgd(lr={"bias": 0.0, "*": 0.5}))
    run(optimizer, 1)
    torch.testing.assert_close((model.weight, model.bias), (weight - 0.5 * model.weight.grad, bias))
    assert optimizer.state_dict()["param_groups"][0]["param_names"] == ["weight", "bias"]
    model.bias.grad = model.bias.detach()
    with pytest.raises(ValueError, match='the gradient of "bias" and the parameter "bias" share memory'):
        optimizer.step()


def test_a_group_may_have_its_own_rule():
    first, *rest = make_params()
    groups = [{"params": first, "rule": fo.rules.sgd(lr=0.3, momentum=0.5)}, {"params": rest}]
    ours = ft.Optimizer(groups, fo.rules.adamw)
    first, *rest = make_params()
    theirs = [torch.optim.SGD([first], 0.3, 0.5), torch.optim.AdamW(rest)]
    for step in range(3):
        ours.load_state_dict(ours.state_dict())
        run(ours, 1, step)
        for own, other in zip(params_of(ours), [first, *rest], strict=True):
            other.grad = own.grad
        for optimizer in theirs:
            optimizer.step()
    torch.testing.assert_close(params_of(ours), [first, *rest])


def test_a_closure_runs_with_gradients_on_and_hooks_run_once_in_order():
    (param,) = make_params([(4,)])
    start, calls = param.detach().clone(), []
    optimizer = ft.SGD([param], lr=0.25)
    for event in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            name = f"{event}_{when}"
            getattr(optimizer, f"register_{name}_hook")(lambda *_, name=name: calls.append(name))

    def closure():
        optimizer.zero_grad()
        loss = param.square().sum()
        loss.backward()
        calls.append("closure")
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == start.square().sum()
    optimizer.load_state_dict(optimizer.state_dict())
    assert torch.equal(param, start / 2)
    assert " ".join(calls) == (
        "step_pre closure step_post state_dict_pre state_dict_post load_state_dict_pre load_state_dict_post"
    )
    optimizer.zero_grad(set_to_none=False)
    assert not param.grad.any()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
@pytest.mark.parametrize(
    "make",
    [
        lambda params: ft.AdamW(params, lr=0.1, rounding="stochastic", seed=3, max_grad_norm=0.5),
        lambda params: ft.Optimizer(params, fo.rules.accumulate(fo.rules.lion(lr=0.1), k=3)),
    ],
)
def test_a_copy_goes_on_bit_for_bit_and_on_its_own(clone, make):
    original = run(make(make_params([(40,)], torch.bfloat16)), 4)
    before = snapshot(original)
    twin = run(clone(original), 4, 4)
    assert_unchanged(original, before)
    assert_alike(twin, run(original, 4, 4), tolerance=0)


def test_max_grad_norm_covers_all_groups_and_leaves_the_gradients():
    ours, theirs = (
        module.SGD([{"params": p} for p in make_params()], lr=0.1, **extra)
        for module, extra in [(ft, {"max_grad_norm": 0.5}), (torch.optim, {})]
    )
    for step in range(2):
        run(ours, 1, step)
        give_grads(theirs, step)
        assert torch.equal(params_of(ours)[0].grad, params_of(theirs)[0].grad)
        norm = torch.nn.utils.clip_grad_norm_(params_of(theirs), 0.5)
        theirs.step()
        assert ours.report["grad_norm"] == pytest.approx(norm.item())
    assert_alike(ours, theirs)


def test_skip_nonfinite_moves_nothing():
    optimizer = run(ft.AdamW(make_params(), skip_nonfinite=True), 1)
    before = snapshot(optimizer)
    params_of(optimizer)[-1].grad.fill_(float("inf"))
    optimizer.step()
    assert optimizer.report.skipped
    assert_unchanged(optimizer, before)


def test_kernels_and_explain():
    optimizer = ft.AdamW(make_params([(8, 8)]))
    assert optimizer.kernels()[0].bytes_per_element == 28
    assert "adamw" in optimizer.explain()
    assert not optimizer.state


def test_a_compiled_function_may_step():
    ours, theirs = twins(lr=0.1)
    step = torch.compile(ours.step, backend="eager")
    for i in range(2):
        give_grads(ours, i)
        step()
    assert_alike(ours, run(theirs, 2))


def test_steps_from_two_threads_take_turns():
    param = torch.zeros(1000, requires_grad=True)
    param.grad = torch.ones(1000)
    optimizer = ft.SGD([param], lr=1.0)
    assert not optimizer.state
    threads = [threading.Thread(target=lambda: [optimizer.step() for _ in range(100)]) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (param == -200).all() and optimizer.state[param]["step"] == 200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "llvm"}, 'backend must be "torch"'),
        ({"max_grad_norm": -1}, "above 0"),
        ({"state_dtype": torch.float16}, "state_dtype='float16' is not known"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ft.AdamW(make_params(), **options)


def with_own_counters(make):
    class WarmUp(make):
        def __init__(self, params):
            super().__init__(params)
            self._step, self._steps, self._options = 0, 10, {"peak": 0.1}

        def step(self, closure=None):
            self._step += 1
            self.param_groups[0]["lr"] = self._options["peak"] * self._step / self._steps
            return super().step(closure)

    return WarmUp(make_params())


def reset(make):
    optimizer = run(make(make_params()), 2)
    optimizer.__setstate__({"state": defaultdict(dict)})
    return optimizer


def made_again(make):
    optimizer = run(make(make_params()), 2)
    optimizer.__init__(params_of(optimizer), lr=0.05)
    return optimizer


def with_groups_replaced(make):
    optimizer = make(make_params())
    optimizer.param_groups.clear()
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.add_param_group({"params": make_params([(4,)])})
    return optimizer


@pytest.mark.parametrize("script", [with_own_counters, reset, made_again, with_groups_replaced])
def test_what_scripts_do_to_an_optimizer_has_torchs_effect(script):
    assert_alike(*(run(script(make), 3) for make in (ft.AdamW, torch.optim.AdamW)))


def test_a_tensor_under_a_groups_own_key_is_saved_and_a_function_is_kept():
    source, heir = (ft.SGD([{"params": make_params(), "mask": torch.full((3,), n), "f": len}]) for n in (1.0, 2.0))
    saved = through_a_file(source.state_dict())
    heir.load_state_dict(saved)
    assert heir.param_groups[0]["mask"].tolist() == [1, 1, 1] and heir.param_groups[0]["f"] is len
    del saved["param_groups"][0]["mask"]  # as the first release saved it
    heir.load_state_dict(saved)
    assert "mask" in heir.param_groups[0]


def test_a_schedule_that_has_run_out_is_not_asked_by_a_load_or_an_evaluation():
    optimizer = run(ft.Optimizer(make_params(), fo.rules.ema(fo.rules.adam(lr=[0.1, 0.2].__getitem__))), 2)
    before = snapshot(optimizer)
    with optimizer.evaluating():
        optimizer.load_state_dict(optimizer.state_dict())
    assert_unchanged(optimizer, before)


def test_a_rate_that_has_rounded_to_below_zero_steps_and_loads():
    ours, theirs = twins(lr=0.1)
    for optimizer in (ours, theirs):
        run(optimizer, 1).param_groups[0]["lr"] = -3e-20
        optimizer.load_state_dict(through_a_file(run(optimizer, 1, 1).state_dict()))
        run(optimizer, 1, 2)
    assert_alike(ours, theirs)


def test_hooks_and_profilers_see_the_steps_that_are_taken_while_they_are_there():
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    param = torch.nn.Parameter(torch.ones(3))
    optimizer, param.grad = ft.AdamW([param]), torch.ones(3)
    own = optimizer.register_step_pre_hook, optimizer.register_step_post_hook
    for register in (*own, register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        seen = []
        optimizer.step()
        with register(lambda caller, *_, seen=seen: seen.append(caller)):
            optimizer.step()
        optimizer.step()
        assert seen == [optimizer]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert "Optimizer.step#AdamW.step" in [event.name for event in profile.events()]
