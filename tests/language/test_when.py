"""`fo.when` and `masked`: what is off keeps its bits, and what is on steps as it would have."""

import numpy as np
import pytest
from support import Backend

import fusedopt as fo
from fusedopt import rules
from fusedopt.backends.opencl import devices
from fusedopt.compiler.kernel import Target


@fo.rule
def decaying(p, g, s, *, lr=0.25):
    """It would change every weight and all its state, even without a gradient."""
    s.init(m=1.0, v=2.0)
    s.m, s.v = 0.5 * s.m + g, 0.75 * s.v + g * g
    return 0.875 * p - lr * s.m / fo.sqrt(s.v)


@fo.rule
def gated(p, g, s, inner, *, per=0):
    """Off where the gradient is not finite."""
    return fo.when(fo.isfinite(fo.sum(g, per=per)), inner, p, g)


def normal(shape, seed, dtype="float32"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def chance(shape, seed):
    return np.random.default_rng(seed).random(shape) < 0.4


def along_first_axes(mask, shape):
    return np.broadcast_to(mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim)), shape)


def expected(p, steps):
    """`decaying` in float64, for pairs of a gradient and where it applies."""
    p, m, v = p.astype(float), 1.0, 2.0
    for g, on in steps:
        m, v = np.where(on, 0.5 * m + g, m), np.where(on, 0.75 * v + g * g, v)
        p = np.where(on, 0.875 * p - 0.25 * m / np.sqrt(v), p)
    return p, m, v


def poisoned(g, on):
    return np.where(on, g, np.nan).astype(g.dtype)


def test_one_mask_serves_tensors_with_rows_of_any_length(backend):
    shapes = [(1100,), (1100, 3), (1100, 15, 3)]
    start = [normal(shape, 0) for shape in shapes]
    params = backend.put(start)
    opt = backend.optimizer(params, rules.masked(decaying()))
    masks = [chance(1100, 1), np.zeros(1100, bool), chance(1100, 2)]
    steps = [[(normal(s, seed), along_first_axes(mask, s)) for seed, mask in enumerate(masks)] for s in shapes]
    for i, mask in enumerate(masks):
        opt.step(backend.put([poisoned(*own[i]) for own in steps]), mask=backend.put(mask))
    for p, state, first, own in zip(backend.get(params), opt.state.values(), start, steps, strict=True):
        np.testing.assert_allclose((p, *backend.get([state["m"], state["v"]])), expected(first, own), 1e-5, 1e-6)
        assert state["step"] == 3


@pytest.mark.parametrize("name", ["numpy", "llvm", "cuda"])
@pytest.mark.parametrize(
    ("shape", "mask_shape", "order"),
    [
        ((5, 600), (5,), "C"),
        ((9, 7, 5), (9, 7), "C"),
        ((40, 7), (40,), "F"),
        ((6, 5), (1, 5), "C"),
        ((0, 3), (0,), "C"),
    ],
    ids=str,
)
def test_any_layout_and_any_mask_that_broadcasts(name, shape, mask_shape, order):
    backend, start, mask = Backend(name), np.asarray(normal(shape, 0), order=order), chance(mask_shape, 3)
    p, step = backend.put(start), (normal(shape, 1), along_first_axes(mask, shape))
    backend.optimizer(p, rules.masked(decaying(), mask=backend.put(mask))).step(backend.put(poisoned(*step)))
    np.testing.assert_allclose(backend.get(p), expected(start, [step])[0], 1e-5, 1e-6)


@pytest.mark.parametrize("form", ["strided", "reversed", "bytes", "floats"])
def test_a_cpu_lists_the_rows_of_any_mask_across_tiles(form):
    start, on = normal((2500, 3), 0), chance(2500, 1) | (np.arange(2500) % 1024 < 200)
    masks = {"strided": on.repeat(2)[::2], "reversed": on[::-1].copy()[::-1], "bytes": on * np.uint8(128)}
    p, step = start.copy(), (normal(start.shape, 1), on[:, None])
    fo.Optimizer(p, rules.masked(decaying(), mask=masks.get(form, on * -0.5))).step(poisoned(*step))
    np.testing.assert_allclose(p, expected(start, [step])[0], 1e-5, 1e-6)


def test_an_opencl_gpus_teams_take_short_rows_as_one_run_and_skip_long_ones(monkeypatch):
    monkeypatch.setattr(devices, "target_of", lambda device: Target(16, team=64))
    backend, mask, start = Backend("opencl"), chance(70, 0), [normal((70, 3), 0), normal((70, 130), 0)]
    params, steps = backend.put(start), [(normal(p.shape, 1), mask[:, None]) for p in start]
    opt = backend.optimizer(params, rules.masked(decaying(), mask=backend.put(mask)))
    opt.step(backend.put([poisoned(*step) for step in steps]))
    assert ["!any(" in kernel.source for kernel in opt.kernels()] == [True, False]
    for p, first, step in zip(backend.get(params), start, steps, strict=True):
        np.testing.assert_allclose(p, expected(first, [step])[0], 1e-5, 1e-6)


def test_a_tensor_is_off_by_its_own_gradient_and_its_count_still_advances(backend):
    start = [normal(70, 0), normal(70, 1)]
    params, grads = backend.put(start), [normal(70, 2), np.full(70, np.inf, "f")]
    opt = backend.optimizer(params, gated(decaying(), per="tensor"))
    opt.step(backend.put(grads))
    np.testing.assert_allclose(backend.get(params[0]), expected(start[0], [(grads[0], True)])[0], 1e-5, 1e-6)
    np.testing.assert_array_equal(backend.get(params[1]), start[1])
    assert [state["step"] for state in opt.state.values()] == [1, 1]


def stored_bytes(backend, p, opt, rows):
    """Each array that has the weight's rows, as bytes."""
    arrays = {"p": backend.get(p)} | {
        key: np.array(a) for key, a in opt.state_dict()["state"]["0"].items() if np.ndim(a)
    }
    return {key: np.ascontiguousarray(a).view(np.uint8).reshape(rows, -1) for key, a in arrays.items()}


@pytest.mark.parametrize(
    ("name", "dtype", "order", "options", "kept_in"),
    [
        *((name, "bfloat16", "C", {"state_dtype": "int4"}, "int8") for name in ("numpy", "llvm", "opencl", "cuda")),
        *((name, "float32", "F", {"state_dtype": "int8"}, "int8") for name in ("numpy", "llvm", "cuda")),
        ("numpy", "float32", "C", {"state_dtype": {"*/[mv]": "int4"}}, "int4_unscaled"),
        ("numpy", "float32", "F", {"state_dtype": {"*/[mv]": "int4"}}, "int4_unscaled"),
        *(("numpy", "float16", "C", {"rounding": way}, "float32") for way in ("kahan", "master", "residual")),
    ],
    ids=str,
)
@pytest.mark.parametrize("zero_grads", [False, True], ids=["skipping", "visiting all"])
def test_narrow_weights_and_state_keep_their_bits(name, dtype, order, options, kept_in, zero_grads):
    backend, shape, mask = Backend(name), (130, 32), chance(130, 0)
    p = backend.put(np.asarray(normal(shape, 0, dtype), order=order))
    opt = backend.optimizer(p, rules.masked(decaying()), zero_grads=zero_grads, **options)
    opt.step(backend.put(normal(shape, 1, dtype)), mask=backend.put(np.ones(130, bool)))
    before = stored_bytes(backend, p, opt, 130)
    g = backend.put(poisoned(normal(shape, 2, dtype), mask[:, None]))
    opt.step(g, mask=backend.put(mask))
    assert f"m, {kept_in}" in opt.explain() and len(before) >= 3
    for key, after in stored_bytes(backend, p, opt, 130).items():
        np.testing.assert_array_equal(after[~mask], before[key][~mask], key)
        assert (after[mask] != before[key][mask]).any() or key.startswith("v:"), key  # its range may stay
    right = expected(normal(shape, 0, dtype), [(normal(shape, 1), True), (normal(shape, 2), mask[:, None])])[0]
    assert np.abs(backend.get(p).astype(float) - right).mean() < 0.02
    assert backend.get(g).any() != zero_grads


def test_odd_bits_stay_where_a_condition_on_each_element_fails(backend):
    start = np.tile(np.array([0x7F81, 0xFFFF, 0x8000, 0x0001, 0x3F80], np.uint16), 20)
    on, p = start == 0x3F80, backend.put(start.view("bfloat16"))
    backend.optimizer(p, rules.masked(decaying(), mask=backend.put(on))).step(backend.put(np.ones(100, "bfloat16")))
    np.testing.assert_array_equal(backend.get(p).view(np.uint16) != start, on)


@pytest.mark.parametrize("state_dtype", ["int8", "int4", {"*/exp_avg*": "int8"}], ids=str)
def test_rows_that_are_not_whole_blocks_are_bfloat16_and_resume(state_dtype, tmp_path):
    def make():
        params = {"partial": normal((200, 45), 0), "whole": normal((200, 48), 0)}
        return params, fo.Optimizer(params, rules.masked(rules.adam()), state_dtype=state_dtype, backend="numpy")

    (params, opt), (resumed, other) = make(), make()
    grads = {name: normal(p.shape, 1) for name, p in params.items()}
    opt.step(grads, mask=chance(200, 0))
    assert "exp_avg, bfloat16" in opt.explain() and "not whole blocks" in opt.explain()
    assert "exp_avg, int8" in opt.explain()
    other.load_state_dict(opt.state_dict())
    for name, p in params.items():
        resumed[name][...] = p
    for each in (opt, other):
        each.step(grads, mask=chance(200, 1))
    np.testing.assert_equal(resumed, params)


def test_a_mask_that_cuts_the_blocks_of_existing_state_is_refused():
    p = normal((130, 32), 0)
    opt = fo.Optimizer(p, rules.masked(decaying()), state_dtype="int8", backend="numpy")
    opt.step(normal(p.shape, 1), mask=chance(130, 0))
    before = p.copy()
    with pytest.raises(ValueError, match="was made in int8, which cannot keep its values"):
        opt.step(normal(p.shape, 1), mask=chance(p.shape, 0))
    np.testing.assert_array_equal(p, before)


@pytest.mark.parametrize("name", ["adamw", "rowwise_adagrad", "schedule_free_adamw", "adabelief"])
def test_a_mask_steps_as_rows_do_and_chooses_the_same_formats(name):
    inner, (a, b) = getattr(rules, name)(lr=0.1), (normal((130, 32), 0) for _ in "ab")
    by_mask, by_rows = (fo.Optimizer(*pair, backend="numpy") for pair in [(a, rules.masked(inner)), (b, inner)])
    for seed in range(3):
        g, mask = normal(a.shape, seed + 1), chance(130, seed)
        by_mask.step(poisoned(g, mask[:, None]), mask=mask)
        by_rows.step(fo.Rows(mask.nonzero()[0], g[mask]))
    np.testing.assert_allclose(a, b, 1e-6)
    plans = [fo.Optimizer(a, rule, state_dtype="int8").explain() for rule in (inner, rules.masked(inner))]
    assert plans[0].count(", int8") == plans[1].count(", int8")


def test_sparse_rows_under_a_mask(backend):
    start, mask, listed = normal((50, 5), 0), chance(50, 0), np.array([*range(0, 50, 2), 4, 4])
    p, values, dense = backend.put(start), normal((len(listed), 5), 1), np.zeros((50, 5))
    np.add.at(dense, listed, values)
    opt = backend.optimizer(p, rules.masked(decaying(), mask=backend.put(mask)))
    opt.step(fo.Rows(listed, backend.put(values)))
    on = mask & np.isin(np.arange(50), listed)
    np.testing.assert_allclose(backend.get(p), expected(start, [(dense, on[:, None])])[0], 1e-5, 1e-6)


def test_shared_state_changes_if_any_of_its_elements_is_on_and_sums_see_zeros():
    @fo.rule
    def summing(p, g, s):
        s.init(columns=1.0, per="column")
        s.init(whole=1.0, per="tensor")
        s.init(everything=1.0, per="model")
        s.columns = s.columns / 2 + fo.sum(g, per="column")
        s.whole = s.whole / 2 + fo.sum(g)
        s.everything = s.everything / 2 + fo.sum(g, per="model")
        return p - s.whole

    p, g = np.zeros((3, 2), "f"), np.array([[1, 2], [np.nan, 9], [3, 4]], "f")
    opt = fo.Optimizer(p, gated(summing()), backend="numpy")
    for grad in (g, g * np.nan):
        opt.step(grad)
        state = opt.state["0"]
        assert (state["columns"].tolist(), state["whole"], state["everything"]) == ([[4.5, 6.5]], 10.5, 10.5)
        assert p[:, 0].tolist() == [-10.5, 0, -10.5]


def test_conditions_nest_and_an_outer_wrapper_is_not_held():
    start, g, mask = normal((20, 3), 0), poisoned(normal((20, 3), 1), chance((20, 1), 1)), chance(20, 2)
    p = start.copy()
    opt = fo.Optimizer(p, rules.project(gated(rules.masked(decaying(), mask=mask)), high=0.5), backend="numpy")
    opt.step(g)
    right, m, _ = expected(start, [(g, np.isfinite(g) & mask[:, None])])
    np.testing.assert_allclose((p, opt.state["0"]["m"]), (np.minimum(right, 0.5), m), 1e-5, 1e-6)


def test_updates_are_zero_where_it_is_off():
    start, mask = normal((20, 3), 0), chance(20, 2)
    step = normal(start.shape, 1), mask[:, None]
    change = fo.Optimizer(start.copy(), rules.masked(decaying(), mask=mask), backend="numpy").updates(poisoned(*step))
    np.testing.assert_allclose(change, expected(start, [step])[0] - start, 1e-5, 1e-6)
    assert not change[~mask].any()


def test_a_stack_of_matrices_steps_only_the_models_that_are_on():
    @fo.rule
    def cubing(p, g, s):
        s.m = s.m / 2 + g
        return p / 2 - s.m @ s.m.mT @ s.m

    start, mask = normal((3, 8, 6), 0), np.array([True, False, True])
    p, g = start.copy(), normal(start.shape, 1)
    fo.Optimizer(p, rules.masked(cubing(), mask=mask), backend="numpy").step(poisoned(g, mask[:, None, None]))
    np.testing.assert_array_equal(p[1], start[1])
    np.testing.assert_allclose(p[mask], (start / 2 - g @ g.swapaxes(1, 2) @ g)[mask], 1e-4, 1e-4)


@pytest.mark.parametrize(("name", "skip"), [("llvm", "@is_on"), ("opencl", "continue;"), ("cuda", "%guard.off")])
def test_the_kernel_branches_around_rows_that_are_off(name, skip):
    backend = Backend(name)
    opt = backend.optimizer(backend.put(normal((50, 3), 0)), rules.masked(decaying(), mask=backend.put(chance(50, 0))))
    (kernel,) = opt.kernels()
    assert skip in kernel.source


@fo.rule
def from_first_gradient(p, g, s):
    s.init(v=g * g)
    return p - g / s.v


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (rules.masked(from_first_gradient(), mask=chance(8, 0)), fo.RuleError, "starts from the first gradient"),
        (rules.masked(rules.soap(), mask=chance(8, 0)), fo.RuleError, "cannot keep a part of it"),
        (rules.masked(decaying(), mask=chance(6, 0)), ValueError, r"mask .* has shape \(6,\)"),
        (fo.rule(lambda p, g, s, inner: fo.when(g > 0, inner(p, g), p, g))(decaying()), fo.RuleError, "inner rule:"),
    ],
)
def test_what_cannot_be_right_is_refused(rule, error, message):
    with pytest.raises(error, match=message):
        fo.Optimizer(normal((8, 6), 0), rule, backend="numpy").step(normal((8, 6), 1))
