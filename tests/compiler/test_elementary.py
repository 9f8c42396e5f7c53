"""The elementary functions against NumPy: in a wider type for accuracy, in the same type for special values."""

from statistics import NormalDist

import numpy as np
import pytest

from fusedopt.compiler import elementary, trigonometry
from fusedopt.language.graph import Graph, live
from fusedopt.language.primitives import interpret
from fusedopt.language.values import leaf

pytestmark = [
    pytest.mark.parametrize("dtype", ["float32", "float64"]),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

# The largest error, in units of the last place.
ULPS = {"exp": 1.1, "expm1": 2, "log": 1, "log1p": 1, "tanh": 2.6, "atan2": 2.2, "power": 1.5}
WAVES = {"sin": 3, "cos": 3}
EXACT = ["floor", "copysign", "sign", "minimum", "maximum", "isfinite", "remainder", "floor_divide"]
WIDER = {"float32": np.float64, "float64": np.longdouble}
SAMPLES = 100_000


def evaluate(name, *arrays):
    """The value of every node, the result's last."""
    graph = Graph()
    function = getattr(trigonometry if name in WAVES else elementary, name)
    result = function(*(leaf(graph, "input", a.dtype.name, i) for i, a in enumerate(arrays)))
    return interpret(live([result.node]), lambda node: arrays[node.attr])


def run(name, *arrays):
    return list(evaluate(name, *arrays).values())[-1]


def any_floats(rng, dtype):
    """Every bit pattern is as likely, so every binade is."""
    return np.frombuffer(rng.bytes(SAMPLES * np.dtype(dtype).itemsize), dtype)


def mixed_floats(rng, dtype):
    reach = -1.02 * np.log(np.finfo(dtype).smallest_subnormal)
    scaled = rng.normal(size=SAMPLES) * 2 ** rng.uniform(-60, 6, SAMPLES)
    uniform = [rng.uniform(-size, size, SAMPLES) for size in (1, 4, reach)]
    return np.concatenate([any_floats(rng, dtype), scaled, 1 + scaled, scaled - 1, *uniform], dtype=dtype)


def arguments(name, dtype, seed=0):
    rng = np.random.default_rng(seed)
    x = mixed_floats(rng, dtype)
    if getattr(np, name).nin == 1:
        return (x,)
    y = mixed_floats(rng, dtype)
    pairs = [(x, y), (x, rng.permutation(y))]
    if name == "power":
        # Results from underflow to overflow, which magnify any error of the logarithm the most.
        wide = rng.uniform(-1.02, 1.02, x.size) * np.log(np.finfo(dtype).smallest_subnormal) / np.log(abs(x))
        pairs += [(abs(x), wide), (x, np.rint(wide))]
    return tuple(np.concatenate(side, dtype=dtype) for side in zip(*pairs, strict=True))


def special_arguments(name, dtype):
    info = np.finfo(dtype)
    whole = 1 / info.eps
    edges = [info.tiny, info.eps, 0.5, 1, 2, whole / 2, whole, 2 * whole, info.max]
    logarithms = abs(np.log([info.smallest_subnormal, info.tiny, info.max]))
    edges = np.array([*edges, *logarithms, 0, 0.1, 1.5, 2.5, 3, 1000], dtype)
    sizes = np.concatenate([edges, np.nextafter(edges, -1), np.nextafter(edges, np.inf), [np.nan]], dtype=dtype)
    values = np.concatenate([sizes, -sizes])
    return [grid.ravel() for grid in np.meshgrid(*[values] * getattr(np, name).nin)]


def ulps(name, *arrays):
    """Infinity counts as the number after the largest, and a NaN on one side alone is infinitely wrong."""
    dtype = arrays[0].dtype.name
    info, wide = np.finfo(dtype), WIDER[dtype]
    beyond = np.ldexp(wide(1), info.maxexp)
    actual = run(name, *arrays).astype(wide).clip(-beyond, beyond)
    exact = getattr(np, name)(*(a.astype(wide) for a in arrays)).clip(-beyond, beyond)
    exponent = np.frexp(abs(exact).clip(info.tiny, info.max))[1]
    error = abs(actual - exact) / np.ldexp(wide(info.eps), exponent - 1)
    return np.where(np.isnan(actual) & np.isnan(exact), 0, np.where(np.isnan(error), np.inf, error))


def assert_identical(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("name", WAVES)
def test_waves_are_accurate_at_any_size_and_beside_their_zeros(name, dtype):
    zeros = (np.arange(20_000) * np.longdouble(np.pi) / 2).astype(dtype)
    hardest = np.array([np.ldexp(6381956970095103, 797) if dtype == "float64" else np.ldexp(16367173, 72)], dtype)
    for x in (arguments(name, dtype)[0][::20], special_arguments(name, dtype)[0], zeros, hardest):
        assert ulps(name, x).max() <= WAVES[name]
    limits = np.array([0.0, -0.0, np.inf, -np.inf, np.nan], dtype)
    assert_identical(run(name, limits), getattr(np, name)(limits))


@pytest.mark.parametrize("name", ULPS)
def test_error_is_within_the_documented_ulps(name, dtype):
    assert ulps(name, *arguments(name, dtype)).max() <= ULPS[name]


@pytest.mark.parametrize("name", ULPS)
def test_special_values_are_numpys(name, dtype):
    arrays = special_arguments(name, dtype)
    assert ulps(name, *arrays).max() <= ULPS[name]
    actual = run(name, *arrays)
    expected = getattr(np, name)(*(a.astype(WIDER[dtype]) for a in arrays)).astype(dtype)
    special = np.any([(a == 0) | ~np.isfinite(a) for a in arrays], axis=0)
    limits = ~np.isfinite(expected) | (expected == 0) | (special & (abs(expected) == 1))
    assert_identical(actual[limits], expected[limits])


@pytest.mark.parametrize("name", EXACT)
def test_exact_functions_give_numpys_bits(name, dtype):
    for arrays in (special_arguments(name, dtype), [a[::7] for a in arguments(name, dtype)]):
        actual, expected = run(name, *arrays), getattr(np, name)(*arrays)
        if name in ("minimum", "maximum"):  # NumPy leaves the choice between 0.0 and -0.0 to the CPU
            expected = np.where(arrays[0] == arrays[1], arrays[1], expected)
        assert_identical(actual, expected)


def test_powers_of_two_are_exact(dtype):
    info = np.finfo(dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    twos = np.full(exponents.size, 2, dtype)
    assert_identical(run("power", twos, exponents.astype(dtype)), np.ldexp(twos, exponents - 1))


def test_standard_normal_is_the_quantile_to_the_ends_of_the_interval(dtype):
    info = np.finfo(dtype)
    lower = np.geomspace(float(info.tiny), 0.5, 20_000)
    upper = 1 - np.geomspace(float(info.epsneg), 0.5, 20_000)
    u = np.concatenate([lower, upper, np.linspace(0.001, 0.999, 50_001)], dtype=dtype)
    expected = np.array([NormalDist().inv_cdf(p) for p in u.tolist()])
    assert (abs(run("standard_normal", u) - expected) / np.maximum(1, abs(expected))).max() <= 1e-6


@pytest.mark.parametrize("name", [*ULPS, *EXACT, "standard_normal"])
def test_ordinary_arguments_meet_no_subnormal_and_no_other_width(name, dtype):
    rng = np.random.default_rng(0)
    sizes = (10 ** rng.uniform(-30, 0, 20_000)).astype(dtype)
    others = rng.uniform(0.1, 1, sizes.size).astype(dtype)
    count = 1 if name == "standard_normal" else getattr(np, name).nin
    for node, value in evaluate(name, *[sizes, others][:count]).items():
        assert node.dtype in (dtype, dtype.replace("float", "uint"), "bool")
        assert value.dtype == node.dtype
        if node.dtype == dtype:
            assert not np.any((value != 0) & (abs(value) < np.finfo(dtype).tiny)), node
