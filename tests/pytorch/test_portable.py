"""The torch back end, against the kernels, torch's optimizers and the kernels' NumPy interpreter."""

import copy
import logging
import re

import numpy as np
import pytest
import torch
from pytorch.twins import lazy
from rules.trial import bound
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import fusedopt as fo
import fusedopt.torch as ft
from fusedopt.language.rule import Definition
from fusedopt.torch.backward import hooks
from fusedopt.torch.devices.cpu import as_array
from fusedopt.torch.portable import evaluation, operations

RULES = [name for name in fo.rules.__all__ if isinstance(getattr(fo.rules, name), Definition)]
SHAPES = [(6, 5), (6, 5), (7,), ()]
aten = torch.ops.aten


def drawn(shapes, seed, dtype=torch.float32):
    random = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=random).to(dtype) for shape in shapes]


def params_on(devices, shapes=SHAPES, dtype=torch.float32):
    devices = [devices] * len(shapes) if isinstance(devices, str) else devices
    return [own.to(device).requires_grad_() for own, device in zip(drawn(shapes, 0, dtype), devices, strict=True)]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_gradients(optimizer, seed):
    params = params_of(optimizer)
    for param, grad in zip(params, drawn([param.shape for param in params], seed), strict=True):
        param.grad = grad.to(param.dtype).to(param.device)


def run(optimizer, steps=3, first=1):
    for seed in range(first, first + steps):
        give_gradients(optimizer, seed)
        optimizer.step()
    return optimizer


def interpreted(rule, shapes, dtype=torch.float32, steps=3, **options):
    params = [as_array(own) for own in drawn(shapes, 0, dtype)]
    optimizer = fo.Optimizer(params, rule, backend="numpy", **options)
    for seed in range(1, steps + 1):
        report = optimizer.step([as_array(own) for own in drawn(shapes, seed, dtype)])
    return params, report


def assert_close(optimizer, expected, tolerance=1e-5):
    expected = params_of(expected) if isinstance(expected, torch.optim.Optimizer) else expected
    for own, other in zip(params_of(optimizer), expected, strict=True):
        own, other = (np.float64(as_array(x.cpu()) if torch.is_tensor(x) else x) for x in (own, other))
        np.testing.assert_allclose(own, other, rtol=tolerance, atol=tolerance)


class LikeMps(TorchFunctionMode):
    """Refuses float64 on the lazy device, and whatever would make the host wait for it."""

    READS = frozenset(["item", "tolist", "numpy", "nonzero", "equal", "__bool__", "__float__", "__int__", "__index__"])

    def __init__(self, may_read=False):
        super().__init__()
        self.may_read = may_read

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [own for own in tree_leaves([args, result]) if torch.is_tensor(own)]
        there = [own for own in tensors if own.device.type == "lazy"]
        assert torch.float64 not in {own.dtype for own in there}, function
        assert self.may_read or not (there and (function.__name__ in self.READS or len(there) < len(tensors))), function
        is_bitwise = re.search("shift|^_*(bitwise_)?[ri]?(and|or|xor)_*$", function.__name__)
        assert not (is_bitwise and any(own.ndim == 0 for own in there)), function  # MPS reads it, or swaps a shift
        return result


def like_mps(optimizer, may_read=False):
    for seed in range(1, 4):
        give_gradients(optimizer, seed)
        with LikeMps(may_read):
            optimizer.step()
    return optimizer


@pytest.mark.parametrize("name", RULES)
def test_every_rule_and_wrapper_agrees_with_the_kernels(name):
    try:
        rule, shapes = bound(name), [(5, 5), (5, 5), (7,)]
        expected, report = interpreted(rule, shapes, torch.float64)
    except (ValueError, fo.RuleError):  # it takes only matrices, or needs an array
        needs = {"masked": {"mask": True}, "qk_clip": {"max_logits": 200.0}}.get(name, {})
        rule, shapes = bound(name, **needs), [(5, 5), (5, 5)]
        expected, report = interpreted(rule, shapes, torch.float64)
    ours = run(ft.Optimizer(params_on("cpu", shapes, torch.float64), rule, backend="torch"))
    assert_close(ours, expected, 1e-7)
    assert {key: ours.report[key] for key in report} == {key: pytest.approx(report[key]) for key in report}


@pytest.mark.parametrize(
    ("piece", "shapes"),
    [
        (2**17, [(67, 63), (67, 63), (4099,)]),
        (4000, [(67, 63), (4099,)]),
        (1500, [(1, 67, 63), (2, 2064), (2, 33, 64), (2, 2051)]),
    ],
)
@pytest.mark.parametrize(
    ("dtype", "state_dtype", "rounding"),
    [
        (torch.bfloat16, "bfloat16", "stochastic"),
        (torch.bfloat16, "int8", "kahan"),
        (torch.float16, "int4", "residual"),
        (torch.float16, {"*/m": "int4_unscaled"}, "master"),
    ],
)
def test_formats_and_noise_give_the_kernels_bits_in_stacks_and_in_pieces(
    dtype, state_dtype, rounding, piece, shapes, monkeypatch
):
    @fo.rule
    def rootless(p, g, s):
        s.m = 0.5 * s.m + g
        s.v = 0.75 * s.v + g * g
        return p - 0.125 * s.m / (s.v + 1) + 0.01 * fo.uniform()

    monkeypatch.setattr(evaluation, "PIECE", piece)
    options = {"state_dtype": state_dtype, "rounding": rounding, "seed": 5}
    ours = run(ft.Optimizer(params_on("cpu", shapes, dtype), rootless, backend="torch", **options))
    assert_close(ours, interpreted(rootless, shapes, dtype, **options)[0], 0)


@pytest.mark.parametrize(
    ("rule", "dtype", "options"),
    [
        (fo.rules.adamw, torch.float32, {"max_grad_norm": 0.5}),
        (fo.rules.adamw, torch.bfloat16, {"state_dtype": "int4"}),
        (fo.rules.sgd(lr=0.1, momentum=0.5), torch.float32, {"state_dtype": "int8"}),
        (fo.rules.prodigy, torch.float32, {}),
        (fo.rules.adafactor, torch.float32, {}),
        (fo.rules.muon(precision=None), torch.float32, {}),
        (fo.rules.galore(rank=2), torch.float32, {}),
    ],
)
def test_another_device_gets_it_unasked_and_needs_no_float64_and_no_reads(rule, dtype, options, caplog):
    shapes = [(64, 64), (64, 64), (3, 4)]
    with caplog.at_level(logging.INFO, "fusedopt"):
        ours = like_mps(ft.Optimizer(params_on(lazy(), shapes, dtype), rule, **options))
    assert caplog.text.count("The torch back end steps") == 1
    assert "with the torch back end on lazy" in ours.explain()
    theirs = run(ft.Optimizer(params_on("cpu", shapes, dtype), rule, backend="torch", **options))
    assert_close(ours, theirs, 1e-5 if dtype == torch.float32 else 2**-7)


def test_a_decomposition_is_taken_once_and_on_the_cpu_if_the_device_lacks_it(monkeypatch):
    def eigh(x, original=torch.linalg.eigh):
        devices.append(x.device.type)
        if not x.is_cpu:
            raise NotImplementedError
        return original(x)

    @fo.rule
    def squared(p, g, s):
        values, vectors = fo.eigh(g + g.T)
        return (vectors * values**2) @ vectors.T

    devices, (grad,) = [], drawn([(4, 4)], 1)
    monkeypatch.setattr(torch.linalg, "eigh", eigh)
    assert_close(run(ft.Optimizer(params_on(lazy(), [(4, 4)]), squared), 1), [(grad + grad.T) @ (grad + grad.T)])
    assert devices == ["lazy", "cpu"]


def test_the_mode_does_refuse():
    x = torch.ones(2, device=lazy())
    for refused in (x.double, x.cpu, x.sum().item, lambda: x.int().sum() << x.int()):
        with pytest.raises(AssertionError), LikeMps():
            refused()


class FaultsOfMps(TorchDispatchMode):
    """Computes on the CPU as MPS does in torch 2.6, refuses strides that it misreads, and notes each fill value."""

    def __init__(self):
        super().__init__()
        self.filled = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        faulty = {"maximum": torch.fmax, "minimum": torch.fmin, "expm1": lambda x: x.exp() - 1}
        result = (faulty | {"log1p": lambda x: (1 + x).log()}).get(name, function)(*args, **kwargs or {})
        if re.search("shift|bitwise|where|sort|stack|triangular", name):
            assert all(own.is_contiguous() for own in tree_leaves(result if "triangular" not in name else args)), name
        if name in ("full", "fill_"):
            self.filled.add(args[1])
        return result


def test_strided_weights_and_new_numbers_avoid_the_faults_of_mps(monkeypatch):
    def make(layout):
        params = [
            own.to(memory_format=layout) for own in drawn([(16, 16, 4, 4)] * 2 + [(8, 8, 2, 2)], 0, torch.bfloat16)
        ]
        return ft.AdamW([own.requires_grad_() for own in params], backend="torch", state_dtype="int8", seed=1)

    monkeypatch.setattr(operations, "_MATURE", ())
    ours, theirs = make(torch.channels_last), run(make(torch.contiguous_format))
    with FaultsOfMps() as mode:
        run(ours, 2)
        filled = set(mode.filled)
        run(ours, 1, 3)
    assert mode.filled == filled
    assert_close(ours, theirs, 0)


@pytest.mark.parametrize("name", ["maximum", "minimum", "expm1", "log1p"])
def test_functions_that_mps_gets_wrong_are_right(name, monkeypatch):
    @fo.rule
    def applied(p, g, s):
        s.found = getattr(fo, name)(*[g, p][: 2 if name.endswith("mum") else 1])
        return p

    monkeypatch.setattr(operations, "_MATURE", ())
    grad = torch.tensor([1e-8, -3e-5, 0, 0.3, -1, -2, 80, -200, torch.inf, -torch.inf, torch.nan])
    param = grad.flip(0).requires_grad_()
    param.grad, optimizer = grad, ft.Optimizer([param], applied, backend="torch")
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*np.float64([grad.tolist(), param.tolist()])[: 2 if name.endswith("mum") else 1])
    with FaultsOfMps():
        optimizer.step()
    np.testing.assert_allclose(optimizer.state[param]["found"], expected, rtol=4e-7)


@pytest.mark.parametrize("differentiable", [False, True])
def test_a_default_device_gets_none_of_the_hosts_numbers_or_of_the_state(differentiable):
    def stepped():
        optimizer = ft.Optimizer([weight.clone()], fo.rules.soap(lr=lr), differentiable=differentiable)
        for _ in range(2):
            params_of(optimizer)[0].grad = grad
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        return optimizer

    (weight, grad), lr = drawn([(3, 3)] * 2, 0), torch.tensor(0.1, requires_grad=differentiable)
    with torch.device("meta"):
        ours = stepped()
    assert_close(ours, stepped(), 0)


@pytest.mark.parametrize("which", [0, 1])
def test_in_backward_needs_no_float64_on_another_device(which, monkeypatch):
    monkeypatch.setattr(hooks, "BUCKET_BYTES", 1)
    rule = fo.rules.clip_by_running_norm(fo.rules.sgd(lr=0.1), warmup_steps=1)
    devices = [lazy() if i == which else "cpu" for i in range(2)]
    ours, theirs = (ft.Optimizer(params_on(own, [(3,), (4,)]), rule, in_backward=True) for own in (devices, "cpu"))
    for optimizer in (ours, theirs):
        losses = tuple(param.sin().sum() for param in params_of(optimizer))
        with LikeMps(may_read=True):  # which `backward()` would turn off for its hooks
            ones = tuple(map(torch.ones_like, losses))
            torch.autograd.graph._engine_run_backward(losses, ones, False, False, (), True, True)
            optimizer.step()
    assert_close(ours, theirs)


def test_a_norm_and_a_skip_span_the_back_ends():
    ours = ft.AdamW(params_on([lazy(), "cpu", lazy(), "cpu"]), max_grad_norm=0.1, eps=0.1, skip_nonfinite=True)
    theirs = torch.optim.AdamW(params_on("cpu"), eps=0.1)
    theirs.register_step_pre_hook(lambda own, *_: torch.nn.utils.clip_grad_norm_(params_of(own), 0.1) and None)
    assert_close(like_mps(ours, may_read=True), run(theirs), 1e-6)
    assert "the llvm back end" in ours.explain() and "the torch back end" in ours.explain()
    for spoiled in params_of(ours)[:2]:
        give_gradients(ours, 9)
        spoiled.grad = spoiled.grad * torch.inf
        ours.step()
        assert ours.report.skipped and {own["step"].item() for own in ours.state.values()} == {3}
        assert_close(ours, theirs, 1e-6)


def test_the_models_state_is_one_across_back_ends():
    ours = run(ft.Optimizer(params_on([lazy(), "cpu", lazy(), "cpu"]), fo.rules.prodigy(d0=0.01)), 6)
    assert_close(ours, interpreted(fo.rules.prodigy(d0=0.01), SHAPES, steps=6)[0])


@pytest.mark.parametrize("state_dtype", [None, "int4"])
def test_a_checkpoint_moves_between_back_ends(state_dtype):
    def make(device):
        return ft.AdamW(params_on(device, [(64, 64), (3,)]), state_dtype=state_dtype)

    current = run(make("cpu"), 1)
    for first, device in [(2, lazy()), (3, "cpu")]:
        before, current = current, make(device)
        with torch.no_grad():
            torch._foreach_copy_(params_of(current), [own.to(device) for own in params_of(before)])
        current.load_state_dict(before.state_dict())
        run(current, 1, first)
    assert_close(current, run(make("cpu")))


def test_sparse_complex_and_evaluation_weights():
    ours, theirs = (torch.nn.Embedding.from_pretrained(*drawn([(9, 4)], 0), False, sparse=True) for _ in range(2))
    pairs = (
        (ours, ft.SparseAdam(ours.parameters(), backend="torch")),
        (theirs, torch.optim.SparseAdam(theirs.parameters())),
    )
    for table, optimizer in pairs:
        table(torch.tensor([7, 2, 7])).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(ours.weight, theirs.weight)

    ours, theirs = (params_on("cpu", dtype=torch.complex64) for _ in range(2))
    run(ft.Adam(ours, backend="torch")), run(torch.optim.Adam(theirs))
    torch.testing.assert_close(ours, theirs)

    ours = run(ft.Optimizer(params_on("cpu"), fo.rules.ema(fo.rules.sgd(lr=1.0), decay=0.5), backend="torch"))
    with ours.evaluating():
        assert_close(ours, [ours.state[param]["ema.average"] for param in params_of(ours)], 0)


def test_the_option_is_checked_is_kept_by_a_copy_and_yields_to_a_rules_own():
    @fo.rule
    def either(p, g, s, *, backend="up"):
        return p + g if backend == "up" else p - g

    assert "torch back end" in copy.deepcopy(ft.SGD(params_on("cpu"), backend="torch")).explain()
    own = ft.Optimizer(params_on("cpu"), either, backend="down")
    assert own.param_groups[0]["backend"] == "down" and "torch back end" not in own.explain()


def test_on_a_gpu_it_does_not_wait_and_refuses_a_capture(gpu):
    ours = run(ft.AdamW(params_on("cuda:0"), backend="torch", capturable=True, max_grad_norm=1.0), 1)
    give_gradients(ours, 2)
    with gpu.without_waiting():
        ours.step()
    with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
        gpu.captured(ours.step)
    assert_close(run(ours, 1, 3), run(ft.AdamW(params_on("cpu"), max_grad_norm=1.0)))


def test_offload_is_refused():
    params = params_on(lazy())
    with pytest.raises(ValueError, match="Leave out offload=True"):
        run(ft.AdamW(params, offload=True))
    torch.testing.assert_close([param.cpu() for param in params], drawn(SHAPES, 0))


class Wrapper(torch.Tensor):
    """Its values are those of the tensor in it, times a number."""

    def __new__(cls, inner, scale):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, scale):
        self.inner, self.scale = inner, scale

    def __tensor_flatten__(self):
        return ["inner"], self.scale

    @staticmethod
    def __tensor_unflatten__(inner, scale, *_):
        return Wrapper(inner["inner"], scale)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is aten.copy_.default and isinstance(args[0], cls):
            args[0].inner.copy_(args[1] / args[0].scale)
            return args[0]
        return function(*tree_map_only(cls, lambda own: own.inner * own.scale, args), **kwargs or {})


@pytest.mark.parametrize(("scale", "backend"), [(1.0, "llvm"), (4.0, "torch")])
def test_only_a_subclass_that_keeps_its_values_as_they_are_is_unwrapped(scale, backend):
    params = [Wrapper(own / scale, scale) for own in drawn(SHAPES, 0)]
    ours = run(ft.AdamW(params, lr=0.1))
    assert f"with the {backend} back end" in ours.explain()
    torch.testing.assert_close(
        [own.inner * scale for own in params], params_of(run(torch.optim.AdamW(params_on("cpu"), lr=0.1)))
    )


def test_a_wrapper_that_gains_a_scale_goes_to_the_torch_back_end():
    ours = run(ft.AdamW([Wrapper(own, 1.0) for own in drawn(SHAPES, 0)], lr=0.1), 2)
    for param in params_of(ours):
        param.inner, param.scale = param.inner / 4, 4.0
    assert "with the torch back end" in run(ours, 1, 3).explain()
    expected = params_of(run(torch.optim.AdamW(params_on("cpu"), lr=0.1)))
    torch.testing.assert_close([own.inner * 4 for own in params_of(ours)], expected)


class Scaled(Wrapper):
    """Its scale is a tensor."""

    def __tensor_flatten__(self):
        return ["inner", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Scaled(**parts)


def test_a_scale_in_a_tensor_counts_though_it_is_one():
    assert "with the torch back end" in ft.AdamW([Scaled(torch.ones(3), torch.ones(()))]).explain()


def test_a_scaler_unscales_all_gradients_that_have_no_address():
    optimizer = ft.SGD(params_on(lazy()), fused=True)
    for param in params_of(optimizer):
        param.grad = torch.full_like(param, 8.0)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(8.0), torch.tensor(0.0)
    optimizer.step()
    assert all(param.grad.cpu().eq(1).all() for param in params_of(optimizer))


def test_a_rate_may_be_a_numpy_array():
    rates = np.linspace(0.1, 1, 30, dtype="float32").reshape(5, 6).T[::-1]
    ours, theirs = (ft.SGD(params_on("cpu", [(6, 5)]), lr=rates, backend=own) for own in ("torch", None))
    assert_close(run(ours), run(theirs))


def test_torchaos_float8_weights_get_the_kernel():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
    plain = torch.nn.Sequential(torch.nn.Linear(16, 16))
    model = convert_to_float8_training(copy.deepcopy(plain), config=config)
    ours, theirs = ft.AdamW(model.parameters(), lr=0.1), torch.optim.AdamW(plain.parameters(), lr=0.1)
    for x in drawn([(16, 16)] * 2, 0):
        ours.zero_grad()
        model(x).square().sum().backward()
        for own, other in zip(model.parameters(), plain.parameters(), strict=True):
            other.grad = torch.empty_like(other).copy_(own.grad)
        ours.step(), theirs.step()
        model[0].weight._precomputed_scale = torch.tensor(2.0)  # as precompute_float8_dynamic_scale_for_fsdp leaves it
    assert type(model[0].weight).__name__ == "WeightWithDynamicFloat8CastTensor"
    assert "torch back end" not in ours.explain()
    torch.testing.assert_close(model[0].weight._tensor, plain[0].weight.detach())


class Allocations(TorchDispatchMode):
    """Counts operations and the bytes that are held at once, and runs out of memory from one operation on."""

    def __init__(self, fails_at=None):
        super().__init__()
        self.count, self.peak, self._fails_at, self._held = 0, 0, fails_at, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        allocates = not (function.is_view or function._schema.is_mutable)
        self.count += allocates
        if allocates and self._fails_at is not None and self.count > self._fails_at:
            raise torch.OutOfMemoryError("no room.")
        result = function(*args, **kwargs or {})
        if allocates and torch.is_tensor(result):
            self._held[torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage())] = result.nbytes
            self._held = {storage: size for storage, size in self._held.items() if not storage.expired()}
            self.peak = max(self.peak, sum(self._held.values()))
        return result


def test_small_tensors_are_stepped_together_and_temporaries_do_not_grow_with_the_model(monkeypatch):
    def measured(shapes, **options):
        optimizer = run(ft.AdamW(params_on("cpu", shapes), backend="torch", max_grad_norm=1.0, **options), 1)
        with Allocations() as mode:
            optimizer.step()
        return mode

    monkeypatch.setattr(evaluation, "PIECE", 4096)
    assert measured([(8,)] * 200).count == measured([(8,)] * 2).count
    assert measured([(n, 2) for n in range(1, 40)]).count == measured([(1, 2), (2, 2)]).count
    assert measured([(256, 256)] * 3 + [(1024,)] * 50).peak < 4 * 256 * 256 * 4
    monkeypatch.setattr(evaluation, "PIECE", 8192)
    for shape in [(1, 256, 256), (2, 2**15)]:
        assert measured([shape], state_dtype="int8").peak < 4 * 256 * 256 * 4


@pytest.mark.parametrize("device", ["cpu", "lazy"])
def test_tensors_of_many_shapes_are_joined(device):
    @fo.rule
    def scaled(p, g, s):
        s.m = 0.5 * s.m + g
        return p - s.m / fo.norm(g, per="model") + fo.amax(-1 - abs(g), per="model")

    def make(device, backend):
        params = [own.transpose(0, -1) for own in drawn([(3, 4), (), (5,), (0, 2), (2, 3, 4), (3, 4)], 0)]
        return ft.Optimizer([own.to(device).requires_grad_() for own in params], scaled, backend=backend)

    assert_close(run(make(lazy() if device == "lazy" else device, "torch")), run(make("cpu", None)))


def test_strided_vectors_of_many_lengths_are_joined():
    def make(backend):
        params = [own[::2].requires_grad_() for own in drawn([(6,), (0,), (1,), (9,), (6,)], 0)]
        return ft.AdamW(params, lr=0.1, backend=backend)

    assert_close(run(make("torch")), run(make(None)))


def test_running_out_of_memory_leaves_each_tensor_stepped_or_untouched(monkeypatch):
    def make(steps):
        return run(ft.AdamW(params_on("cpu", [(32, 16), (3,), (3,), (48, 16)]), backend="torch"), steps)

    monkeypatch.setattr(evaluation, "PIECE", 256)
    twins, outcomes = {steps: make(steps) for steps in (2, 3)}, set()
    whole = make(2)
    with Allocations() as all_of_it:
        whole.step()
    for fails_at in range(0, all_of_it.count, 9):
        give_gradients(ours := make(2), 3)
        with (
            pytest.raises(torch.OutOfMemoryError, match=r"Nothing was updated|Untouched") as error,
            Allocations(fails_at),
        ):
            ours.step()
        counts = [int(ours.state[param]["step"]) for param in params_of(ours)]
        for i, (param, count) in enumerate(zip(params_of(ours), counts, strict=True)):
            twin = params_of(twins[count])[i]
            torch.testing.assert_close((param, ours.state[param]), (twin, twins[count].state[twin]), rtol=0, atol=0)
            assert 3 not in counts or (f'"{i}"' in str(error.value)) == (count == 2)
            param.grad = None if count == 3 else param.grad
        outcomes.add(tuple(counts))
        ours.step()
        assert_close(ours, twins[3], 0)
    assert outcomes == {(2, 2, 2, 2), (3, 2, 2, 2), (3, 3, 3, 2)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_compile_gets_the_step_as_one_graph_and_a_new_rate_compiles_nothing(dtype):
    graphs = []

    def counting(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    ours, theirs = (ft.SGD(params_on("cpu", [(6, 5)] * 4, dtype), 0.1, 0.9, backend="torch") for _ in range(2))
    step = torch.compile(lambda: ours.step(), backend=counting)
    for seed in range(3):
        for optimizer, take in ((ours, step), (theirs, theirs.step)):
            optimizer.param_groups[0]["lr"] = 0.1 / (seed + 1)
            give_gradients(optimizer, seed)
            take()
        assert len(graphs) == 1
    assert_close(ours, theirs, 0)


def test_torch_compile_keeps_the_writes_to_float64_numbers():
    torch.compiler.reset()
    ours, theirs = (ft.Prodigy(params_on("cpu", [()], torch.float64), d0=0.1, backend=own) for own in ("torch", None))
    step = torch.compile(ours.step, backend="aot_eager")
    for seed in range(1, 4):
        give_gradients(ours, seed)
        step()
    assert_close(ours, run(theirs), 1e-9)


def test_torch_compile_needs_few_graphs_when_gradients_come_and_go():
    torch.compiler.reset()
    graphs, optimizer = [], ft.SGD(params_on("cpu", [(3,)] * 7), backend="torch")
    step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    for param in params_of(optimizer):
        param.grad = torch.ones(3)
        optimizer.state.clear()  # only tensors with equal counts are stacked
        step()
    assert len(graphs) == 3


def test_torch_compile_leaves_the_lazy_device_alone():
    give_gradients(ours := ft.SGD(params_on(lazy())), 1)
    torch.compile(lambda: ours.step(), backend="eager")()
    assert_close(ours, run(torch.optim.SGD(params_on("cpu")), 1))


@pytest.mark.parametrize(
    "rule", [fo.rules.adamw, fo.rules.monitor(fo.rules.clip_by_running_norm(fo.rules.sgd(lr=0.1), warmup_steps=1))]
)
def test_in_backward_and_the_profile(rule):
    ours, theirs = (ft.Optimizer(params_on("cpu"), rule, backend="torch", in_backward=way) for way in (True, False))
    for optimizer in (ours, theirs):
        with optimizer.profile() as profile:
            for _ in range(4):
                optimizer.zero_grad()
                sum(param.sin().sum() for param in params_of(optimizer)).backward()
                optimizer.step()
        assert "in torch's operations" in str(profile)
    assert_close(ours, theirs, 1e-7)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_rows_that_are_off_keep_their_bits(state_dtype, monkeypatch):
    monkeypatch.setattr(evaluation, "PIECE", 1000)
    visible = torch.arange(130) % 3 == 0
    ours, theirs = (
        run(
            ft.Optimizer(
                params_on("cpu", [(130, 32)], torch.bfloat16),
                fo.rules.masked(fo.rules.adamw(lr=0.1), mask=torch.ones(130, dtype=bool)),
                state_dtype=state_dtype,
                backend=backend,
            ),
            1,
        )
        for backend in ("torch", None)
    )
    (param,) = params_of(ours)
    before = [own.clone()[~visible] for own in (param, ours.state[param]["exp_avg"])]
    for optimizer in (ours, theirs):
        optimizer.param_groups[0]["masked.mask"] = visible
        run(optimizer, 1, 2)
    assert all(map(torch.equal, before, [own.clone()[~visible] for own in (param, ours.state[param]["exp_avg"])]))
    assert_close(ours, theirs, 2**-7)


@pytest.mark.parametrize("name", [name for name in RULES if name not in ("masked", "qk_clip")])
def test_every_rule_gives_the_same_in_pieces(name, monkeypatch):
    def stepped():
        return run(ft.Optimizer(params_on("cpu", [(40, 8), (2, 160)]), bound(name), backend="torch"), 2)

    whole = stepped()
    monkeypatch.setattr(evaluation, "PIECE", 128)
    pieces = stepped()
    torch.testing.assert_close(*([params_of(own), *own.state.values(), dict(own.report)] for own in (pieces, whole)))
