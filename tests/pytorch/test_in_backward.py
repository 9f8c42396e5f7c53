"""`in_backward=True` gives the weights of an ordinary step, holds few gradients, and refuses what it cannot do."""

import copy
import functools
import gc
import warnings
import weakref

import pytest
import torch
from pytorch.twins import noise, through_a_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedopt as fo
import fusedopt.torch as ft
from fusedopt.torch.backward import hooks as backward

WIDTH = 64


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(backward, "BUCKET_BYTES", 2 * WIDTH * WIDTH * 2)


@pytest.fixture(autouse=True, scope="module")
def few_objects():
    """Each optimizer here looks through all objects for other optimizers. This hides those of the test run."""
    gc.freeze()
    yield
    gc.unfreeze()


class Net(nn.Module):
    """Its first and last layers are tied, and one layer is never used."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.layers[-1].weight = self.layers[0].weight
        self.unused, self.reentrant = nn.Linear(2, 2), reentrant

    def forward(self, x):
        for layer in self.layers:

            def block(x, layer=layer):
                return layer(x).tanh()

            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x.float().square().mean()


def run_backward(model, seed=0):
    model(noise((4, WIDTH), seed, model.unused.weight.dtype).requires_grad_()).backward()


def train(model, optimizer, steps=3, batches=1, first=0, scheduler=None):
    for step in range(first, first + steps):
        optimizer.zero_grad()
        for batch in range(1, batches):
            with optimizer.accumulating():
                run_backward(model, 100 * batch + step)
        run_backward(model, step)
        optimizer.step()
        if scheduler:
            scheduler.step()


def assert_equal(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def muon_and_adamw(params, **options):
    params = list(params)
    matrices = {"params": [p for p in params if p.ndim == 2], "rule": fo.rules.muon()}
    return ft.Optimizer([matrices, {"params": [p for p in params if p.ndim < 2]}], fo.rules.adamw(), **options)


MAKERS = {
    "AdamW": ft.AdamW,
    "narrow": lambda p, **more: ft.AdamW(p, lr=0.01, rounding="stochastic", state_dtype="int8", **more),
    "Adafactor": ft.Adafactor,
    "scheduled": lambda p, **more: ft.Optimizer(p, fo.rules.ema(fo.rules.lion(lr=lambda t: 0.01 / (1 + t))), **more),
    "Muon": muon_and_adamw,
}


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize(("batches", "reentrant"), [(1, None), (3, False)])
def test_the_bits_are_those_of_an_ordinary_step(name, batches, reentrant):
    outcomes = []
    for in_backward in (False, True):
        model = Net(reentrant).to(torch.bfloat16 if name == "narrow" else torch.float32)
        optimizer = MAKERS[name](model.parameters(), in_backward=in_backward)
        scheduler = None if name == "scheduled" else torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        train(model, optimizer, 4, batches, scheduler=scheduler)
        outcomes.append((model.state_dict(), optimizer.state_dict()["state"]))
    assert_equal(*outcomes)
    assert all(param.grad is None for param in model.parameters())


def test_no_more_than_a_bucket_and_one_gradient_are_alive_at_once():
    model, alive, peak = Net(), [], []
    model.layers[-1].weight = nn.Parameter(model.layers[0].weight.detach().clone())

    def count(param):
        alive.append(weakref.ref(param.grad.untyped_storage()))
        peak.append(sum(storage.nbytes() for storage in (ref() for ref in alive) if storage is not None))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(count)
    train(model, ft.AdamW(model.parameters(), in_backward=True), 2)
    assert WIDTH * WIDTH * 4 <= max(peak) <= backward.BUCKET_BYTES + WIDTH * WIDTH * 4


def test_explain_shows_all_tensors_and_not_the_last_bucket(monkeypatch):
    monkeypatch.setattr(backward, "BUCKET_BYTES", 1)
    model = Net()
    train(model, optimizer := ft.AdamW(model.layers[1].named_parameters(), in_backward=True), 1)
    assert 'adamw for "weight", "bias"' in optimizer.explain() and optimizer.kernels()


def test_reports_cover_the_whole_step():
    @fo.rule
    def telling(p, g, s, *, lr=0.5):
        s.report("values", g * 0 + 1)
        s.report("lr", lr)
        return p - lr * g

    model = Net()
    train(model, optimizer := ft.Optimizer(model.parameters(), telling, in_backward=True), 2)
    assert dict(optimizer.report) == {"values": sum(p.numel() for p in model.layers.parameters()), "lr": 0.5}


@fo.rule
def remembering(p, g, s, *, lr=0.1, decay=0.5):
    """Each kind of total, for the next step. The count and a hyperparameter go into the model's state too."""
    s.init(scale=1.0, per="model")
    p = p - lr * g / s.scale
    s.scale = decay * s.scale + fo.norm(g, per="model") + fo.amax(g, per="model") + fo.mean(p**2, per="model") / s.t
    s.report("scale", s.scale)
    return p


WITH_TOTALS = {
    "prodigy_plus": fo.rules.prodigy_plus(d0=1e-3),
    "element-wise prodigy_plus": fo.rules.prodigy_plus(d0=1e-3, slice_p=1),
    "running norm": fo.rules.clip_by_running_norm(fo.rules.sgd(lr=0.1), warmup_steps=2, max_norm=0.01),
    "own": remembering(),
}


def assert_close_but_for_sums(a, b):
    """The buckets' totals are added in another order."""
    torch.testing.assert_close(a, b, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("name", WITH_TOTALS)
def test_a_total_for_a_later_step_is_that_of_an_ordinary_step(name):
    outcomes = []
    for in_backward in (False, True):
        model = Net()
        optimizer = ft.Optimizer(model.parameters(), WITH_TOTALS[name], in_backward=in_backward)
        for step in range(6):
            train(model, optimizer, 1)  # the same batch, so that d grows
            if step == 3:
                optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        outcomes.append((model.state_dict(), optimizer.state_dict()["state"], dict(optimizer.report)))
    assert_close_but_for_sums(*outcomes)
    assert "prodigy" not in name or outcomes[1][1][0]["d"] > 1.3e-3


@pytest.mark.parametrize("bucket", [1, 2**30])
def test_the_oldest_tensor_writes_the_models_state_whichever_bucket_it_is_in(bucket, monkeypatch):
    """The first group joins late, and the last bucket has another rule."""
    monkeypatch.setattr(backward, "BUCKET_BYTES", bucket)
    outcomes = []
    for in_backward in (False, True):
        model = Net()
        own = [{"decay": 0.1}, {"decay": 0.2}, {"decay": 0.3}, {"rule": fo.rules.sgd(lr=0.1)}]
        groups = [{"params": model.layers[i].parameters()} | more for i, more in zip((2, 3, 4, 1), own, strict=True)]
        optimizer = ft.Optimizer(groups, remembering(), in_backward=in_backward)
        for is_trained in (False, True):
            model.layers[2].requires_grad_(is_trained)
            train(model, optimizer, 2)
        outcomes.append((model.state_dict(), optimizer.state_dict()["state"], dict(optimizer.report)))
    assert_close_but_for_sums(*outcomes)


def test_after_an_error_the_models_state_has_the_totals_of_what_was_stepped(monkeypatch):
    monkeypatch.setattr(backward, "BUCKET_BYTES", 1)
    params = [nn.Parameter(torch.ones(2)) for _ in range(2)]
    optimizer = ft.Optimizer(params, remembering(lr=0.0), in_backward=True)
    (params[0] @ torch.tensor([3.0, 4.0])).backward()
    with pytest.raises(RuntimeError, match="second gradient"):
        params[0].sum().backward()
    assert optimizer.state[params[0]]["scale"] == 0.5 + 5 + 4 + 1


@fo.rule
def too_soon(p, g, s, *, use="state"):
    total = fo.norm(g, per="model")
    if use == "state":
        s.init(last=0.0, per="tensor")
        s.last = total
    elif use == "start":
        s.init(first=total, per="model")
    else:
        s.report("share", g / total if use == "report" else fo.amax(g / total, per="model"))
    return p - g


@pytest.mark.parametrize("use", ["state", "start", "report", "total"])
def test_a_total_that_each_tensor_would_need_is_refused(use):
    with pytest.raises(ValueError, match=r"in_backward cannot be used with too_soon.*test_in_backward.py"):
        ft.Optimizer(Net().parameters(), too_soon(use=use), in_backward=True)


@pytest.mark.parametrize("how", ["closure", "copy", "resume", "unfreeze", "new group", "newer optimizer"])
def test_what_scripts_do_between_steps(how):
    outcomes = []
    for in_backward in (False, True):
        model = Net()
        model.layers[2].requires_grad_(how != "unfreeze")
        extra = list(model.layers[3].parameters()) if how == "new group" else []
        listed = [p for p in model.parameters() if all(p is not other for other in extra)]
        old = optimizer = ft.AdamW(listed, in_backward=in_backward)
        train(model, optimizer, 2)
        model.requires_grad_()
        if how == "copy":
            model, optimizer = copy.deepcopy((model, optimizer))
        elif how in ("resume", "newer optimizer"):
            optimizer = ft.AdamW(model.parameters(), in_backward=in_backward)
            if how == "resume":
                optimizer.load_state_dict(through_a_file(old.state_dict()))
        elif extra:
            optimizer.add_param_group({"params": extra})
        optimizer.zero_grad()
        optimizer.step(lambda model=model: run_backward(model, 7))
        optimizer.zero_grad()
        run_backward(model, 8)
        assert (model.layers[2].weight.grad is None) == (model.layers[3].weight.grad is None) == in_backward
        optimizer.step()
        outcomes.append(model.state_dict())
    assert_equal(*outcomes)


def closure_after_a_load_of_training_weights(model, optimizer):
    train(model, optimizer, 2)
    optimizer.eval()
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    optimizer.zero_grad()
    optimizer.step(lambda: run_backward(model))


def new_group_within_the_first_step(model, optimizer):
    run_backward(model)
    optimizer.add_param_group({"params": model.unused.parameters()})
    optimizer.step()


def rollback_within_a_step(model, optimizer):
    train(model, optimizer, 1)
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    run_backward(model)
    model.load_state_dict(weights), optimizer.load_state_dict(state)


def handing_a_parameter_to_another_optimizer(model, optimizer):
    other = torch.optim.SGD([optimizer.param_groups[0]["params"].pop(2)], lr=1.0)
    run_backward(model)
    optimizer.step(), other.step()


@pytest.mark.parametrize(
    "script",
    [
        closure_after_a_load_of_training_weights,
        new_group_within_the_first_step,
        rollback_within_a_step,
        handing_a_parameter_to_another_optimizer,
    ],
)
def test_rarer_scripts_get_the_bits_of_ordinary_steps(script):
    outcomes = []
    for in_backward in (False, True):
        model = Net()
        optimizer = MAKERS["scheduled"](model.layers.parameters(), in_backward=in_backward)
        script(model, optimizer)
        train(model, optimizer, 2, first=5)
        outcomes.append(model.state_dict())
    assert_equal(*outcomes)


def test_an_optimizer_takes_the_gradients_back_from_a_newer_one_that_was_dropped():
    model = Net()
    optimizer = ft.AdamW(model.parameters(), in_backward=True)
    ft.AdamW(model.parameters(), in_backward=True)
    train(model, optimizer, 1)
    run_backward(model)
    assert model.layers[3].weight.grad is None


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_load_frees_the_old_state(in_backward):
    model = Net()
    train(model, optimizer := ft.AdamW(model.parameters(), in_backward=in_backward), 1)
    old = weakref.ref(next(iter(optimizer.state.values()))["exp_avg"])
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert old() is None


def test_any_error_says_that_earlier_buckets_were_applied():
    table, model = nn.Embedding(4097, 1, sparse=True), Net()
    optimizer = ft.Adagrad([table.weight, *model.parameters()], state_dtype="int8", in_backward=True)
    with pytest.raises(ValueError, match=r"(?s)whole blocks.*With in_backward, earlier gradients"):
        model(table(torch.arange(WIDTH)).mT).backward()
    assert [optimizer.state[p]["step"] for p in (table.weight, model.layers[3].weight)] == [0, 1]


def test_a_dropped_optimizer_leaves_the_gradients_alone():
    model = Net()
    train(model, ft.AdamW(model.parameters(), in_backward=True), 1)
    gc.collect()
    before = copy.deepcopy(model.state_dict())
    run_backward(model)
    assert_equal(model.state_dict(), before)
    assert all(param.grad is not None for param in model.layers.parameters())
    assert not torch.nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize(
    "options",
    [
        {"rule": fo.rules.sgd(), "max_grad_norm": 1.0},
        {"rule": fo.rules.sgd(), "skip_nonfinite": True},
        {"rule": fo.rules.prodigy()},
        {"rule": fo.rules.accumulate(fo.rules.clip_by_global_norm(fo.rules.sgd()), k=4)},
    ],
    ids=["max_grad_norm", "skip_nonfinite", "prodigy", "held back"],
)
def test_what_needs_all_gradients_is_refused_at_construction(options):
    model = Net()
    with pytest.raises(ValueError, match=r"in_backward cannot be used with.*clip_by_running_norm"):
        ft.Optimizer(model.parameters(), in_backward=True, **options)
    optimizer = ft.Optimizer(model.layers.parameters(), fo.rules.sgd(), in_backward=True)
    if len(options) == 1:
        with pytest.raises(ValueError, match="in_backward cannot be used with"):
            optimizer.add_param_group({"params": model.unused.parameters()} | options)
        assert len(optimizer.param_groups) == 1


def twice(model, optimizer):
    run_backward(model), run_backward(model)


def reentrant(model, optimizer):
    model.reentrant = True
    run_backward(model)


def by_hand(model, optimizer):
    run_backward(model)
    model.layers[4].weight.grad = torch.ones(WIDTH, WIDTH)
    optimizer.step()


def scheduled_early(model, optimizer):
    run_backward(model)
    optimizer.param_groups[0]["lr"] /= 2
    optimizer.step()


def for_one_step(model, optimizer):
    run_backward(model)
    optimizer.step(lr=0.3)


def scaled(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(noise((4, WIDTH), 0))).backward()
    scaler.step(optimizer)


@pytest.mark.parametrize("bucket", [1, 2**30])
@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (twice, "in_backward.*second gradient"),
        (reentrant, "in_backward.*second gradient"),
        (scheduled_early, "in_backward, lr cannot change"),
        (for_one_step, "in_backward, lr cannot change"),
        (scaled, "in_backward cannot be used with GradScaler"),
    ],
)
def test_misuse_is_refused_whatever_the_bucket_and_training_can_go_on(misuse, message, bucket, monkeypatch):
    monkeypatch.setattr(backward, "BUCKET_BYTES", bucket)
    model = Net()
    optimizer = ft.AdamW(model.parameters(), in_backward=True)
    with pytest.raises(RuntimeError, match=message):
        misuse(model, optimizer)
    assert all(own["step"] <= 1 for own in optimizer.state.values())
    before, model.reentrant = model.layers[1].weight.clone(), None
    train(model, optimizer, 1)
    assert not torch.equal(model.layers[1].weight, before)


def test_a_gradient_that_is_set_by_hand_after_its_step_is_refused():
    model = Net()
    with pytest.raises(RuntimeError, match=r'in_backward, "layers.4.weight" got a second gradient'):
        by_hand(model, ft.AdamW(model.named_parameters(), in_backward=True))


def norm_after_backward(model):
    run_backward(model)
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).double().norm().item()


@pytest.mark.parametrize("bucket", [1, 20_000, 2**30])
def test_the_norm_is_true_and_a_limit_above_it_changes_nothing(bucket, monkeypatch):
    monkeypatch.setattr(backward, "BUCKET_BYTES", bucket)
    model, twin = Net(), Net()
    ours, theirs = ft.SGD(model.parameters(), lr=1.0, in_backward=True), torch.optim.SGD(twin.parameters(), lr=1.0)
    for room in (float("inf"), 1.01):
        expected = norm_after_backward(twin)
        run_backward(model)
        assert nn.utils.clip_grad_norm_(model.parameters(), room * expected) == pytest.approx(expected, rel=1e-5)
        ours.step(), theirs.step(), theirs.zero_grad()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    "edit",
    [
        lambda params, norm: nn.utils.clip_grad_norm_(params, 0.99 * norm),
        lambda params, norm: nn.utils.clip_grad_value_(params, 1e-4),
        lambda params, norm: [p.grad.data.mul_(0.5) for p in params],
        lambda params, norm: [setattr(p, "grad", p.grad / 2) for p in params],
        lambda params, norm: [setattr(p, "grad", None) for p in params],
    ],
    ids=["norm", "value", "through .data", "replaced", "cleared"],
)
def test_a_change_of_applied_gradients_is_refused_and_training_can_go_on(edit):
    model, norm = Net(), norm_after_backward(Net())
    optimizer = ft.SGD(model.parameters(), in_backward=True)
    run_backward(model)
    edit([p for p in model.parameters() if p.grad is not None], norm)
    with pytest.raises(RuntimeError, match=r"one step went unclipped.*clip_by_running_norm"):
        optimizer.step()
    train(model, optimizer, 1)


UNREAD = {  # their updates do not read all of the gradient
    "accumulating": fo.rules.accumulate(fo.rules.sgd(), k=2),
    "masked": fo.rules.masked(fo.rules.adamw(), mask=torch.arange(WIDTH) < 5),
}


@pytest.mark.parametrize("name", [*MAKERS, *UNREAD])
def test_the_norm_is_true_for_any_rule(name):
    make = MAKERS.get(name) or ft.as_class(UNREAD[name])
    model = Net().to(torch.bfloat16 if name == "narrow" else torch.float32)
    expected, optimizer = norm_after_backward(copy.deepcopy(model)), make(model.layers.parameters(), in_backward=True)
    assert norm_after_backward(model) == pytest.approx(expected, rel=4e-3 if name == "narrow" else 1e-5)
    assert model.layers[3].weight.grad is None
    optimizer.step()


def test_the_norm_counts_a_sparse_gradient_with_its_repeated_rows_added(monkeypatch):
    monkeypatch.setattr(backward, "BUCKET_BYTES", 1)
    table, bias = nn.Embedding(5, 1, sparse=True), nn.Parameter(torch.zeros(1))
    optimizer = ft.SGD([table.weight, bias], in_backward=True)
    (table(torch.tensor([1, 1, 1])).sum() + 4 * bias).backward()
    assert table.weight.grad is None and bias.grad == 5
    optimizer.step()


def test_gradients_that_all_wait_for_step_are_clipped(monkeypatch):
    monkeypatch.setattr(backward, "BUCKET_BYTES", 2**30)
    optimizer = ft.SGD([param := nn.Parameter(torch.zeros(4))], lr=1.0, in_backward=True)
    param.sum().backward()
    nn.utils.clip_grad_norm_([param], 1.0)
    optimizer.step()
    torch.testing.assert_close(param.detach(), torch.full((4,), -0.5))


def test_a_nan_in_an_applied_gradient_shows():
    model = Net()
    optimizer = ft.SGD(model.parameters(), in_backward=True)
    model.layers[3].weight.register_hook(lambda grad: grad * torch.nan)
    run_backward(model)
    assert model.layers[3].weight.grad is None
    assert any(p.grad.isnan().any() for p in model.parameters() if p.grad is not None)
    optimizer.step()


def test_a_step_that_is_skipped_after_it_was_applied_is_refused():
    model = Net()
    optimizer = ft.SGD(model.parameters(), in_backward=True)
    run_backward(model)
    with pytest.raises(RuntimeError, match=r"do not skip step\(\)"):
        train(model, optimizer, 1)


@pytest.mark.parametrize("whole", [False, True])
def test_a_model_compiles_without_breaks_and_warns_if_that_saves_nothing(whole):
    model, twin = Net(), Net()
    optimizer = ft.SGD(model.parameters(), lr=1.0, in_backward=True)
    compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    if whole:
        model = compiled(model)
    else:
        model.layers = nn.ModuleList(map(compiled, model.layers))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(model, optimizer, 2)
    assert sum("in_backward saves little or nothing" in str(each.message) for each in caught) == whole
    train(twin, torch.optim.SGD(twin.parameters(), lr=1.0), 2)
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()))


def test_a_compiled_function_that_runs_backward_does_not_trace_the_hooks():
    outcomes = []
    for in_backward in (False, True):
        torch.compiler.reset()
        model, frames = Net(), torch._dynamo.utils.counters["frames"]
        optimizer, before = ft.SGD(model.parameters(), in_backward=in_backward), frames["total"]
        torch.compile(lambda loss: (2 * loss).backward(), backend="eager")(model(noise((4, WIDTH), 0)))
        optimizer.step()
        outcomes.append((model.state_dict(), frames["total"] - before))
    assert_equal(*outcomes)


def test_a_model_exports():
    layer, inputs = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
    optimizer = ft.SGD(layer.parameters(), in_backward=True)
    assert_equal(torch.export.export(layer, (inputs,), strict=True).module()(inputs), layer(inputs))
    assert optimizer.param_groups


@pytest.mark.parametrize("library", [ft, torch.optim])
def test_a_newer_ordinary_optimizer_gets_the_gradients(library):
    outcomes = []
    for in_backward in (False, True):
        model = Net()
        train(model, old := ft.SGD(model.parameters(), lr=1.0, in_backward=in_backward), 1)
        train(model, library.SGD(model.parameters(), lr=0.1), 2)
        train(model, old, 1)
        outcomes.append(model.state_dict())
    assert_equal(*outcomes)


def test_an_older_optimizer_or_one_of_other_parameters_takes_nothing():
    model = Net()
    optimizers = [torch.optim.SGD(model.parameters()), ft.SGD(model.parameters(), in_backward=True)]
    optimizers.append(torch.optim.SGD(model.layers[1].parameters()))
    run_backward(model)
    assert [model.layers[i].weight.grad is None for i in (1, 3)] == [False, True]


@pytest.mark.parametrize("cleared_by", ["optimizer", "model"])
def test_training_goes_on_after_an_error_in_the_middle_of_backward(cleared_by):
    model = Net()
    optimizer = ft.AdamW(model.parameters(), in_backward=True)
    failing = model.layers[2].weight.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError) as kept:  # as a handler keeps it
        run_backward(model)
    failing.remove()
    (optimizer if cleared_by == "optimizer" else model).zero_grad()
    run_backward(model)
    optimizer.step()
    assert kept and [optimizer.state[model.layers[i].weight]["step"] for i in (1, 3)] == [1, 2]


def test_weights_can_be_loaded_by_swapping(monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    outcomes = []
    for in_backward in (False, True):
        model = Net()
        model.layers[-1].weight = nn.Parameter(model.layers[0].weight.detach().clone())
        train(model, optimizer := ft.AdamW(model.parameters(), in_backward=in_backward), 1)
        model.load_state_dict(Net().state_dict())
        train(model, optimizer, 1)
        optimizer.zero_grad()
        run_backward(model)
        assert (model.layers[3].weight.grad is None) == in_backward
        optimizer.step()
        outcomes.append(model.state_dict())
    assert_equal(*outcomes)


def test_steady_steps_do_not_look_through_all_objects(monkeypatch):
    model = Net()
    train(model, optimizer := ft.AdamW(model.parameters(), in_backward=True), 2)
    gc.collect()
    train(model, optimizer, 1)
    monkeypatch.delattr(gc, "get_objects")
    train(model, optimizer, 3)


def test_only_in_backward_needs_autograds_callbacks(monkeypatch):
    monkeypatch.setattr(torch.autograd.Variable, "_execution_engine", object())
    optimizer = ft.SGD([param := nn.Parameter(torch.zeros(1))], lr=1.0)
    param.grad = torch.ones(1)
    optimizer.step()
    assert param.item() == -1
    with pytest.raises(RuntimeError, match=r"in_backward needs .*queue_callback, which torch .* lacks"):
        ft.SGD([param], in_backward=True)
