"""The named classes against torch's, over the settings and errors that torch lists for its own tests."""

import inspect

import pytest
import torch
from pytorch.twins import NAMES, assert_alike, make_params, params_of, run, through_a_file, twins
from torch.testing._internal import common_optimizers as table

import fusedopt.torch as ft

LISTED = {info.optim_cls.__name__: info for info in table.optim_db}
every_class = pytest.mark.parametrize("name", NAMES)
MATRICES = [(5, 7), (9,)]


@every_class
def test_every_listed_setting_gives_torchs_parameters_and_state(name):
    settings = LISTED[name].optim_inputs_func(device="cpu", dtype=torch.float32)
    assert settings
    for setting in settings:
        ours, theirs = (run(optimizer, 7) for optimizer in twins(name, MATRICES, **setting.kwargs))
        assert_alike(ours, theirs)
        for own, other in zip(params_of(ours), params_of(theirs), strict=True):
            for key, value in theirs.state[other].items():
                expected = torch.as_tensor(value).double()
                torch.testing.assert_close(ours.state[own][key].double(), expected, rtol=1e-4, atol=1e-6)


@every_class
def test_every_listed_error_is_raised(name):
    for case in LISTED[name].optim_error_inputs_func(device="cpu", dtype=torch.float32):
        given = case.optimizer_error_input
        params = make_params() if given.params is None else given.params
        expect = pytest.warns if issubclass(case.error_type, Warning) else pytest.raises
        if case.error_on == table.OptimizerErrorEnum.CONSTRUCTION_ERROR:
            # A rate may be an array here, so torch's two rates are wrong only for their shape.
            words = case.error_regex.replace("Tensor lr must be 1-element", r"lr for .* has shape \(2,\)")
            with expect(case.error_type, match=words):
                getattr(ft, name)(params, **given.kwargs)
        else:
            optimizer = getattr(ft, name)(params, **given.kwargs)
            with expect(case.error_type, match=case.error_regex):
                optimizer.step()


@every_class
def test_arguments_and_groups_are_torchs(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (ft, torch.optim))
    assert list(ours.values())[: len(theirs)] == list(theirs.values())
    options = [name for name, p in inspect.signature(ft.Optimizer).parameters.items() if p.kind == p.KEYWORD_ONLY]
    assert list(ours)[len(theirs) :] == [name for name in options if name not in theirs]
    assert {"state_dtype", "rounding", "skip_nonfinite", "max_grad_norm", "seed"} < set(options)
    ours, theirs = (getattr(module, name)(make_params(), 0.125) for module in (ft, torch.optim))
    assert isinstance(ours, type(theirs))
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    assert ours.state_dict()["state"].keys() == theirs.state_dict()["state"].keys()


@pytest.mark.parametrize("flag", ["foreach", "fused", "capturable"])
def test_the_choice_of_implementation_is_accepted(flag):
    ours, theirs = ft.AdamW(make_params(), **{flag: True}), torch.optim.AdamW(make_params())
    assert_alike(run(ours, 2), run(theirs, 2))


@pytest.mark.parametrize("name", [name for name in NAMES if LISTED[name].supports_complex])
def test_complex_parameters_and_their_checkpoints(name):
    extra = {"momentum": 0.9} if name == "SGD" else {}
    ours, theirs = (run(optimizer, 2) for optimizer in twins(name, MATRICES, torch.complex64, **extra))
    saved = [through_a_file(optimizer.state_dict()) for optimizer in (theirs, ours)]
    for optimizer, other in zip((ours, theirs), saved, strict=True):
        optimizer.load_state_dict(other)
    assert_alike(run(ours, 2, 2), run(theirs, 2, 2))


@every_class
def test_a_checkpoint_goes_from_torch_to_us_and_back(name):
    settings = {"lr": 0.05} | ({"momentum": 0.9, "dampening": 0.5} if name == "SGD" else {})
    unbroken = run(getattr(torch.optim, name)(make_params(MATRICES), **settings), 9)
    params = make_params(MATRICES)
    optimizer = run(getattr(torch.optim, name)(params, **settings), 3)
    for first, module in [(3, ft), (6, torch.optim)]:
        saved, optimizer = through_a_file(optimizer.state_dict()), getattr(module, name)(params)
        optimizer.load_state_dict(saved)
        run(optimizer, 3, first)
    assert_alike(optimizer, unbroken)


@pytest.mark.parametrize(
    ("name", "settings"), [("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {}), ("SparseAdam", {})]
)
@pytest.mark.parametrize("sparse_axes", [1, 2])
def test_sparse_gradients_with_repeats(name, settings, sparse_axes):
    ours, theirs = twins(name, [(10, 4)], lr=0.1, **settings)
    for step, rows in enumerate([[1, 7, 1], [2], [], [7, 9, 0, 7]]):
        for optimizer in (ours, theirs):
            (weight,) = params_of(optimizer)
            optimizer.zero_grad()
            found = torch.nn.functional.embedding(torch.tensor(rows, dtype=torch.long), weight, sparse=True)
            found[:, step % 3 :].square().sum().backward()
            if sparse_axes == 2:
                weight.grad = weight.grad.to_dense().to_sparse()
            optimizer.step()
        assert_alike(ours, theirs)
        if step == 1:
            ours.load_state_dict(theirs.state_dict())


def test_the_small_kernels_of_a_capturable_step_also_run_on_the_cpu():
    """They read the rate and the counts, skip, and advance the counts, as they do on a GPU."""
    ours, theirs = ([torch.nn.Parameter(torch.linspace(-1, 1, 9))] for _ in range(2))
    lr = torch.tensor(0.1)
    optimizer, peer = ft.AdamW(ours, lr=lr, capturable=True, skip_nonfinite=True), torch.optim.AdamW(theirs, lr=lr)
    for value in (1.0, torch.inf, -2.0, 0.5):
        lr.mul_(0.5)
        ours[0].grad = theirs[0].grad = torch.arange(1.0, 10.0) * value
        optimizer.step()
        assert optimizer.report.skipped == (value == torch.inf)
        if value != torch.inf:
            peer.step()
    assert optimizer.state[ours[0]]["step"] == 3
    torch.testing.assert_close(ours, theirs)
    assert optimizer._runtime.replays.fetch()[1].tolist() == [3, 3]  # the copy that the kernels advance
