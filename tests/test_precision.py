"""16-bit weights and narrow state, through the optimizer, on every back end."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16, finfo
from support import BACKENDS, Backend

import fusedopt as fo

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered in cast")

NARROW = [np.float16, bfloat16]
WIDE_ENOUGH = 4096  # the fewest elements whose state is int8
each_narrow_state = pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])


@fo.rule
def descend(p, g, s, *, lr=1.0):
    return p - lr * g


@fo.rule
def assign(p, g, s):
    return g


@fo.rule
def delay(p, g, s):
    """Shows in the weights what the state made of the previous gradient."""
    previous, s.kept = s.kept, g
    return previous


@fo.rule
def belief(p, g, s, *, lr=0.01):
    """A rule that the library has not seen, with a signed, a positive and a negative slot."""
    s.fast = 0.8 * s.fast + 0.2 * g
    s.surprise = 0.995 * s.surprise + 0.005 * (g - s.fast) ** 2
    s.low = fo.minimum(0.99 * s.low, -abs(g))
    return p - lr * s.fast / (fo.sqrt(s.surprise) - 0.1 * s.low + 1e-12)


@fo.rule
def balanced(p, g, s):
    s.init(rows=0.0, per="row")
    s.m = 0.5 * s.m + g
    s.rows = s.rows + fo.amax(abs(s.m), per="row")
    return p - s.m / (s.rows + fo.amax(abs(s.m), per="column"))


def run(backend, params, rule, gradients, **options):
    """The parameters after a step with each of `gradients`, and the optimizer."""
    params = backend.put(params)
    opt = backend.optimizer(params, rule, **options)
    placed = {}
    for grads in gradients:
        if id(grads) not in placed:
            placed[id(grads)] = backend.put(grads)
        opt.step(placed[id(grads)])
    return backend.get(params), opt


def slot(backend, opt, name):
    value = opt.state["0"][name]
    return np.array(value if isinstance(value, np.ndarray) else backend.get(value), np.float32)


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.view(f"u{actual.itemsize}"), expected.view(f"u{actual.itemsize}"))


def test_dtypes_mix_in_a_tree_and_in_a_pair_with_math_in_float32(backend):
    pairs = [(np.float16, bfloat16), (bfloat16, np.float32), (np.float32, np.float16)]
    params = [normal(37, p, seed=1) for p, _ in pairs]
    grads = [normal(37, g, seed=2) for _, g in pairs]
    stepped, _ = run(backend, params, descend(lr=0.3), [grads], rounding="nearest")
    for p, g, actual in zip(params, grads, stepped, strict=True):
        assert_same_bits(actual, (p.astype(np.float32) - np.float32(0.3) * g.astype(np.float32)).astype(p.dtype))


@pytest.mark.parametrize("dtype", NARROW)
def test_conversions_match_numpy_at_ties_limits_and_special_values(backend, dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    ties = np.arange(1 << 20, dtype=np.uint32) << 12
    for source, target in [(every, np.float32), (np.append(ties, ties[::8] - 1).view(np.float32), dtype)]:
        actual, _ = run(backend, np.zeros(source.shape, target), assign(), [source], rounding="nearest")
        expected = source.astype(target)
        nan = np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(actual), nan)
        assert_same_bits(actual[~nan], expected[~nan])


@pytest.mark.parametrize(("name", "dtype"), [*((name, "bfloat16") for name in BACKENDS), ("llvm", "float16")])
@pytest.mark.parametrize(
    ("rounding", "spread"), [("stochastic", 0.025), ("kahan", 0.003), ("master", 0), ("residual", 0.003)]
)
def test_small_updates_add_up(name, dtype, rounding, spread):
    gradients = [np.ones(2000, dtype)] * 1000
    p, _ = run(Backend(name), np.ones(2000, dtype), descend(lr=1e-4), gradients, rounding=rounding)
    assert p.astype(np.float64).mean() == pytest.approx(0.9, abs=0.002)
    assert p.astype(np.float64).std() <= spread


def test_nearest_rounding_loses_small_updates(backend):
    p, _ = run(backend, np.ones(20, bfloat16), descend(lr=1e-4), [np.ones(20, bfloat16)] * 50, rounding="nearest")
    assert (p == 1).all()


@pytest.mark.parametrize("rounding", ["stochastic", "kahan", "master", "residual"])
def test_a_rounding_keeps_special_values_and_leaves_float32_alone(backend, rounding):
    special = np.array([np.inf, -np.inf, np.nan, 0, 1.5, finfo(bfloat16).max] * 20, bfloat16)
    params = [special, normal(120)]
    grads = [np.zeros(120, bfloat16), normal(120, seed=1)]
    (narrow, wide), _ = run(backend, params, descend(), [grads] * 2, rounding=rounding)
    np.testing.assert_array_equal(narrow.astype(np.float32), special.astype(np.float32))
    assert_same_bits(wide, params[1] - grads[1] - grads[1])


@pytest.mark.parametrize("rounding", ["kahan", "master", "residual"])
def test_a_write_to_the_weights_between_steps_is_honoured(backend, rounding):
    p = backend.put(np.full(40, 100, bfloat16))
    opt = backend.optimizer(p, descend(), rounding=rounding)
    opt.step(backend.put(np.full(40, 0.2, bfloat16)))
    written = np.linspace(-1, 1, 40).astype(bfloat16)
    p.view(np.uint16)[:] = backend.put(written).view(np.uint16)
    opt.step(backend.put(np.zeros(40, bfloat16)))
    assert_same_bits(backend.get(p), written)


def test_master_weights_follow_float32_exactly(backend):
    start, gradients = normal(100, bfloat16), [normal(100, bfloat16, seed) for seed in range(20)]
    narrow, _ = run(backend, start, fo.rules.adamw(), gradients, rounding="master")
    wide, _ = run(Backend("numpy"), start.astype(np.float32), fo.rules.adamw(), gradients)
    assert_same_bits(narrow, wide.astype(bfloat16))


@pytest.mark.parametrize("dtype", NARROW)
def test_hyperparameters_and_state_never_take_the_weights_precision(backend, dtype):
    """In 16 bits beta2 would be 1, and in float16 eps and the second moment would be 0."""
    gradients = [np.array([0, 0.001, 1], dtype)] + [np.zeros(3, dtype)] * 30
    p, opt = run(backend, np.zeros(3, dtype), fo.rules.adamw(), gradients, rounding="master")
    peer = torch.zeros(3, dtype=torch.float64)
    reference = torch.optim.AdamW([peer])
    for g in gradients:
        peer.grad = torch.from_numpy(g.astype(np.float64))
        reference.step()
    np.testing.assert_allclose(p.astype(np.float64), peer, rtol=float(finfo(dtype).eps))
    np.testing.assert_allclose(slot(backend, opt, "exp_avg_sq"), reference.state[peer]["exp_avg_sq"], rtol=1e-5)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_small_and_zero_float16_gradients_give_neither_nan_nor_a_huge_step(state_dtype):
    g = np.resize(np.float16([0, 0.001, 1]), WIDE_ENOUGH)
    gradients, rule = [g] + [np.zeros_like(g)] * 5, fo.rules.adam(lr=0.01)
    p, _ = run(Backend("llvm"), np.zeros_like(g), rule, gradients, state_dtype=state_dtype)
    t = np.arange(1, 7)
    moved = (0.01 * (0.1 * 0.9 ** (t - 1) / (1 - 0.9**t)) / np.sqrt(0.001 * 0.999 ** (t - 1) / (1 - 0.999**t))).sum()
    np.testing.assert_allclose(p.astype(np.float64), -moved * (g > 0), rtol=0.25 if state_dtype == "int8" else 0.02)


def test_the_count_of_a_16_bit_weight_passes_what_16_bits_can_count(backend):
    @fo.rule
    def count(p, g, s):
        s.seen = s.t
        return p

    _, opt = run(backend, np.zeros(2, bfloat16), count(), [np.zeros(2, bfloat16)] * 2051)
    assert opt.state["0"]["step"] == 2051
    assert (slot(backend, opt, "seen") == 2051).all()


@each_narrow_state
def test_narrow_state_keeps_wild_magnitudes_and_special_values(backend, state_dtype):
    rng = np.random.default_rng(0)
    g = np.float32(10 ** rng.uniform(-6, 0, WIDE_ENOUGH + 5))
    g[2048:] *= rng.choice([-1, 1], g.size - 2048)
    g[[3, 40, 77, 99, -1]] = np.nan, np.inf, -np.inf, 0, np.nan
    p, _ = run(backend, np.zeros_like(g), delay(), [g, g], state_dtype=state_dtype)
    np.testing.assert_allclose(p, g, rtol=0.25 if state_dtype == "int8" else 2**-7)
    finite = np.isfinite(g) & (g != 0)
    assert (p != g)[finite].mean() > 0.99
    assert (p[finite] / g[finite]).mean() == pytest.approx(1, abs=0.004)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8", "int4"])
def test_state_shows_decoded_values(backend, state_dtype):
    g = normal((65, 67))
    p = backend.put(np.zeros_like(g))
    opt = backend.optimizer(p, delay(), state_dtype=state_dtype)
    opt.step(backend.put(g))
    shown = slot(backend, opt, "kept")
    opt.step(backend.put(g))
    assert_same_bits(shown, backend.get(p))


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8", "int4"])
def test_a_slow_decay_does_not_stall(backend, state_dtype):
    @fo.rule
    def decay(p, g, s):
        s.init(v=1.0)
        s.v = 0.999 * s.v
        return p

    zeros = np.zeros((64, 64), np.float32)
    _, opt = run(backend, zeros, decay(), [zeros] * 500, state_dtype={"*/v": state_dtype})
    v = slot(backend, opt, "v")
    assert v.mean() == pytest.approx(0.999**500, rel=0.02 if state_dtype == "int4" else 0.01)
    assert v.std() > 0, "the state was not narrowed"


def test_a_small_second_moment_beside_a_huge_one_does_not_blow_up_the_step(backend):
    g = np.float32(10 ** np.random.default_rng(0).uniform(-12, 6, (64, 64)))
    gradients = [g] + [np.zeros_like(g)] * 5
    rule = fo.rules.adamw(lr=1.0, eps=1e-30)
    exact, _ = run(Backend("numpy"), np.zeros_like(g), rule, gradients)
    p, _ = run(backend, np.zeros_like(g), rule, gradients, state_dtype="int8")
    assert (abs(p) < 2 * abs(exact)).all()
    p, opt = run(backend, np.zeros_like(g), rule, gradients, state_dtype="int4")
    assert (abs(p) < 4 * abs(exact)).all()
    assert (slot(backend, opt, "exp_avg_sq") > 0).all()


@pytest.mark.parametrize("state_dtype", ["int8", "int4"])
@pytest.mark.parametrize("outlier", [1e20, -1e20, 1e30])
@pytest.mark.parametrize(
    "rule",
    [
        fo.rules.sgd(momentum=0.9),
        fo.rules.adamw(),
        fo.rules.rmsprop(momentum=0.9),
        fo.rules.adamax(),
        fo.rules.adagrad(),
    ],
    ids=lambda rule: repr(rule).partition("(")[0],
)
def test_an_outlier_makes_no_neighbours_step_grow(rule, outlier, state_dtype):
    ordinary = np.ones((64, 64), np.float32)
    first = np.where(np.arange(ordinary.size).reshape(64, 64) % 17 == 3, np.float32(outlier), ordinary)
    exact, narrow = (
        run(Backend("numpy"), 0 * ordinary, rule, [first] + [ordinary] * 3, state_dtype=each)[0][first == 1]
        for each in (None, state_dtype)
    )
    # Rounding alone moves a state by up to half, and an infinite neighbour is no outlier.
    assert (abs(narrow) <= 1.5 * abs(exact)).all() and abs(narrow).mean() <= 1.02 * abs(exact).mean()


def test_small_tensors_and_copies_of_the_weights_stay_wide(backend):
    @fo.rule
    def anchored(p, g, s):
        s.init(start=p)
        return s.start

    small, large = normal(WIDE_ENOUGH - 1), normal(WIDE_ENOUGH)
    assert_same_bits(run(backend, small * 0, delay(), [small] * 2, state_dtype="int8")[0], small)
    assert_same_bits(run(backend, large, anchored(), [large] * 2, state_dtype="int8")[0], large)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"state_dtype": "int4", "rounding": "stochastic"}, 1.125 + 2 / 128),
        ({"state_dtype": "int8", "rounding": "residual"}, 3.125),
    ],
)
def test_adamws_state_for_each_weight(options, expected):
    p = normal((128, 128), bfloat16)
    _, opt = run(Backend("numpy"), p, fo.rules.adamw(), [p], **options)
    assert (
        sum(np.size(a) * a.itemsize for a in opt.state_dict()["state"]["0"].values() if np.ndim(a)) == expected * 2**14
    )


def test_two_int8_slots_move_under_2_2_bytes_each_way(backend):
    _, opt = run(backend, normal(1 << 14), fo.rules.adamw(), [normal(1 << 14)], state_dtype="int8")
    [kernel] = opt.kernels()
    assert 2 <= (kernel.bytes_per_element - 12) / 2 < 2.2


@pytest.mark.parametrize("rule", [fo.rules.adamw(lr=0.01, weight_decay=0), belief()], ids=["adam", "own rule"])
def test_int8_state_solves_a_noisy_quadratic_nearly_as_well_as_float32(rule):
    """On one back end, as all give the same bits."""
    curvature = np.random.default_rng(0).permutation(np.geomspace(0.01, 10, WIDE_ENOUGH, dtype=np.float32))

    def error(state_dtype):
        p = np.ones_like(curvature)
        opt = fo.Optimizer(p, rule, state_dtype=state_dtype)
        for step in range(500):
            opt.step(curvature * p + 0.1 * normal(WIDE_ENOUGH, seed=step))
        return (curvature * p**2).mean()

    exact = error("float32")
    assert exact < 0.002 * curvature.mean()
    assert error("int8") < 1.2 * exact


@pytest.mark.parametrize(
    ("shape", "state_dtype"),
    [((67, 63), "int8"), ((5, 283, 3), "int8"), ((3, 1500), "bfloat16"), ((67, 63), "int4")],
    ids=str,
)
def test_narrow_state_meets_row_and_column_reductions(backend, shape, state_dtype):
    gradients = [normal(shape, seed=seed) for seed in range(3)]
    p, _ = run(backend, np.zeros(shape, np.float32), balanced(), gradients, state_dtype=state_dtype)
    expected, m, rows = 0, 0, 0
    for g in gradients:
        m = 0.5 * m + g.astype(np.float64)
        rows = rows + abs(m).max(axis=-1, keepdims=True)
        expected = expected - m / (rows + abs(m).max(axis=-2, keepdims=True))
    assert np.linalg.norm(p - expected) < (0.2 if state_dtype == "int4" else 0.04) * np.linalg.norm(expected)
    oracle, _ = run(Backend("numpy"), np.zeros(shape, np.float32), balanced(), gradients, state_dtype=state_dtype)
    assert_same_bits(p, oracle)


EVERYTHING_NARROW = [
    (bfloat16, {"rounding": "stochastic", "state_dtype": "bfloat16"}),
    (bfloat16, {"rounding": "kahan", "state_dtype": "int8"}),
    (bfloat16, {"rounding": "residual", "state_dtype": "int4"}),
    (np.float16, {"rounding": "stochastic", "state_dtype": "int8"}),
    (np.float16, {"rounding": "residual", "state_dtype": "int4"}),
    (np.float64, {"state_dtype": "int8"}),
]


@pytest.mark.parametrize(("dtype", "options"), EVERYTHING_NARROW, ids=str)
def test_the_seed_alone_decides_the_bits(dtype, options):
    sizes = [WIDE_ENOUGH + 1, WIDE_ENOUGH + 15, 150_001, (301, 61)]
    gradients = [[normal(size, dtype, seed) for size in sizes] for seed in range(3)]

    def result(backend, **more):
        return np.concatenate(run(Backend(backend), gradients[0], belief(), gradients, **options, **more)[0], None)

    expected = result("numpy")
    for actual in (result("llvm", threads=1), result("llvm", threads=3), result("opencl"), result("cuda")):
        assert_same_bits(actual, expected)
    assert (result("llvm", seed=1) != expected).any()


@pytest.mark.parametrize("name", ["numpy", "llvm"])
@pytest.mark.parametrize(("dtype", "options"), EVERYTHING_NARROW[:3], ids=str)
@pytest.mark.parametrize("rule", [belief, balanced], ids=["elementwise", "reducing"])
def test_layout_changes_no_bit_and_no_gap_is_written(name, rule, dtype, options):
    shape = (71, 61)
    gradients = [normal(shape, dtype, seed) for seed in range(3)]
    expected, _ = run(Backend("numpy"), normal(shape, dtype), rule(), gradients, **options)
    buffer = np.full((71, 122), 7, dtype)
    for p in (np.empty(shape, dtype, order="F"), buffer[::-1, ::2]):
        p[...] = normal(shape, dtype)
        opt = fo.Optimizer(p, rule(), backend=name, **options)
        for g, order in zip(gradients, "CFC", strict=True):
            opt.step(np.asarray(g, order=order))
        assert_same_bits(p, expected)
    assert (buffer[:, 1::2] == 7).all()
