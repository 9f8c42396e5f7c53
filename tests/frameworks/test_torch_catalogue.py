"""The settings, bad inputs and schedulers that torch keeps for testing its own optimizers, tried on our classes."""

import copy
import pickle
import warnings

import pytest
import torch
from pytorch.twins import make_params as parameters
from pytorch.twins import params_of, run, through_a_file
from torch.optim import optimizer as torch_optimizer
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

import fusedopt.torch as ft

INFOS = {info.name: info for info in optim_db if hasattr(ft, info.name)}
MATRICES = [(5, 7), (9, 4)]  # which Muon takes too. On a small square one, torch's own is 6% from float64

each_class = pytest.mark.parametrize("info", INFOS.values(), ids=INFOS)


def twins(info, kwargs=None, dtype=torch.float32, arrange=list):
    """Ours and torch's."""
    classes = getattr(ft, info.name), info.optim_cls
    return [make(arrange(parameters(MATRICES, dtype)), **copy.deepcopy(kwargs or {})) for make in classes]


def assert_alike(info, ours, theirs, what=""):
    """The weights, to a part of how far they have moved. Muon's products are in bfloat16."""
    part = 0.05 if info.name == "Muon" else 1e-4
    for own, other, start in zip(params_of(ours), params_of(theirs), parameters(MATRICES), strict=True):
        moved = float((other - start).detach().abs().max()) if not other.is_complex() else 0.01
        assert moved > 0
        torch.testing.assert_close(own, other, rtol=1e-6, atol=part * moved, msg=lambda text: f"{what}: {text}")


def test_every_class_of_ours_that_torch_has_is_tried():
    assert set(INFOS) == set(ft.__all__) & set(torch.optim.__all__) - {"Optimizer"} > {"AdamW", "SGD"}


@each_class
def test_each_setting_steps_as_in_torch_and_passes_its_state_dict_both_ways(info):
    for setting in info.optim_inputs_func("cpu", torch.float32):
        ours, theirs = (run(optimizer, 3) for optimizer in twins(info, setting.kwargs))
        assert_alike(info, ours, theirs, setting.desc)
        own, other = (through_a_file(optimizer.state_dict()) for optimizer in (ours, theirs))
        assert own["param_groups"] == other["param_groups"], setting.desc
        for key, state in other["state"].items():
            assert set(state) - {"step"} == set(own["state"][key]) - {"step"}, setting.desc

        # The checkpoint brings the setting to optimizers that were made with the defaults.
        heirs = twins(info)
        for heir, saved, source in zip(heirs, (other, own), (theirs, ours), strict=True):
            for param, value in zip(params_of(heir), params_of(source), strict=True):
                param.data.copy_(value)
            heir.load_state_dict(saved)
        run(theirs, 3, first=3)
        for heir in heirs:
            assert_alike(info, run(heir, 3, first=3), theirs, setting.desc)


@each_class
def test_each_bad_input_gets_torchs_error(info):
    for bad in info.optim_error_inputs_func("cpu", torch.float32):
        given = bad.optimizer_error_input
        params = parameters(MATRICES) if given.params is None else given.params
        if issubclass(bad.error_type, Warning):
            expectation = pytest.warns(bad.error_type, match=bad.error_regex)
        else:
            # A rate may be an array here, so torch's two rates are wrong only for their shape.
            words = bad.error_regex.replace("Tensor lr must be 1-element", r"lr for .* has shape \(2,\)")
            expectation = pytest.raises(bad.error_type, match=words)
        if bad.error_on == OptimizerErrorEnum.CONSTRUCTION_ERROR:
            with expectation:
                getattr(ft, info.name)(params, **given.kwargs)
        else:
            optimizer = getattr(ft, info.name)(params, **given.kwargs)
            with expectation:
                optimizer.step()


@each_class
def test_each_list_of_schedulers_and_each_implementation(info):
    flags = [flag for flag in info.supported_impls if flag == "foreach" or "cpu" in info.supports_fused_on]
    cases = [(makers, {}) for makers in info.scheduler_inputs]
    cases += [([], {flag: True}) for flag in flags if flag != "differentiable"]
    for makers, kwargs in cases:
        pair = twins(info, kwargs, arrange=lambda params: [{"params": params[:1], "lr": 0.02}, {"params": params[1:]}])
        for optimizer in pair:
            schedulers = [make(optimizer) for make in makers]
            for step in range(12):
                run(optimizer, 1, first=step)
                for scheduler in schedulers:
                    scheduler.step(*[1.0] * isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau))
        assert_alike(info, *pair, kwargs)


@pytest.mark.parametrize("info", [info for info in INFOS.values() if info.supports_complex], ids=lambda info: info.name)
def test_complex_parameters(info):
    assert_alike(info, *(run(optimizer, 3) for optimizer in twins(info, dtype=torch.complex64)))


@each_class
def test_hooks_run_in_torchs_order_and_may_replace_what_they_are_given(info):
    def calls_of(optimizer):
        calls = []

        def note(name, result=lambda *_: None):
            return lambda owner, *given: calls.append((name, owner is optimizer, len(given))) or result(*given)

        handles = [
            torch_optimizer.register_optimizer_step_pre_hook(note("before any step")),
            torch_optimizer.register_optimizer_step_post_hook(note("after any step")),
        ]
        try:
            closure = {"closure": lambda: calls.append("closure") or 7}
            handles += [
                optimizer.register_step_pre_hook(note("before", lambda args, _: (args, closure))),
                optimizer.register_step_post_hook(note("after")),
                optimizer.register_state_dict_pre_hook(note("before saving")),
                optimizer.register_state_dict_post_hook(note("saved", lambda saved: {"inner": saved})),
                optimizer.register_state_dict_post_hook(note("saved, first"), prepend=True),
                optimizer.register_load_state_dict_pre_hook(note("before loading", lambda saved: saved["inner"])),
                optimizer.register_load_state_dict_pre_hook(note("before loading, first"), prepend=True),
                optimizer.register_load_state_dict_post_hook(note("loaded")),
            ]
            saved = run(optimizer, 2).state_dict()
            optimizer.load_state_dict(saved)
            calls.append((list(saved), optimizer.step()))
        finally:
            for handle in handles:
                handle.remove()
        optimizer.load_state_dict(run(optimizer, 1).state_dict())
        return calls

    ours, theirs = twins(info)
    assert calls_of(ours) == calls_of(theirs) != []
    assert_alike(info, ours, theirs)


@each_class
def test_an_older_checkpoint_loads_with_names_and_a_users_own_entries(info):
    ours, theirs = twins(info, arrange=lambda params: list(zip("ab", params, strict=True)))
    saved = run(theirs, 2).state_dict()
    saved = copy.deepcopy(saved)
    for flag in info.not_og_supported_flags:
        saved["param_groups"][0].pop(flag, None)
    for state in saved["state"].values():
        state |= {"step": int(state["step"])} if "step" in state else {}
    saved["state"]["epochs"] = 3
    untouched = copy.deepcopy(saved)
    run(ours, 2).load_state_dict(saved)
    torch.testing.assert_close(saved["state"], untouched["state"], rtol=0, atol=0)
    assert saved["param_groups"] == untouched["param_groups"]
    assert_alike(info, run(ours, 2, first=2), run(theirs, 2, first=2))
    assert ours.state_dict()["state"]["epochs"] == 3
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]


@each_class
def test_copies_go_on_alike_and_print_as_torchs(info):
    ours, theirs = (run(optimizer, 2) for optimizer in twins(info))
    copies = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    run(theirs, 2, first=2)
    for optimizer in (*copies, ours):
        assert_alike(info, run(optimizer, 2, first=2), theirs)
        assert repr(optimizer) == repr(theirs)


@each_class
def test_a_step_without_gradients_changes_nothing_and_an_empty_group_is_kept(info):
    ours, theirs = twins(info, arrange=lambda params: [{"params": params}, {"params": []}])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert ours.step() is theirs.step() is None
    torch.testing.assert_close(params_of(ours), parameters(MATRICES), rtol=0, atol=0)
    assert len(ours.state) == len(theirs.state)
    assert_alike(info, run(ours, 2), run(theirs, 2))
