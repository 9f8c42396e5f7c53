"""The hash behind noise and dithers: even, and independent along everything that it is keyed by."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16
from rewrites import evaluate

import fusedopt as fo
from fusedopt.compiler.noise import DITHER_GROUP, Noise

SIZE = 1 << 18
INDEX = np.arange(SIZE, dtype=np.uint32)
DRAWS = {
    "uniform": lambda noise: noise.uniform("a", "float32"),
    "first dither": lambda noise: noise.dither().to("float32") * 2.0**-16,
    "second dither": lambda noise: [noise.dither(), noise.dither()][1].to("float32") * 2.0**-16,
    "third dither": lambda noise: [noise.dither() for _ in range(3)][2].to("float32") * 2.0**-16,
}
each_draw = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)


def sample(draw, key=0, count=0, index=INDEX, high=None):
    arrays = [np.array(key, np.uint64, ndmin=1), np.array(count, np.uint64, ndmin=1), index]
    if high is None:
        return evaluate(lambda *values: draw(Noise(*values, None)), *arrays)
    return evaluate(lambda *values: draw(Noise(*values)), *arrays, np.uint32([high]))


@fo.rule
def by_rows(p, g, s, *, rates=1.0):
    return p - rates * g


def assert_independent(a, b):
    """Pearson's test that the pairs fill a 32 by 32 grid evenly, at five standard deviations."""
    counts = np.bincount((a * 32).astype(int) * 32 + (b * 32).astype(int), minlength=1024)
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert abs(statistic - 1023) < 5 * (2 * 1023) ** 0.5


@each_draw
@pytest.mark.parametrize("distance", [1, 2, 16, 768, 1 << 16, 1 << 24, 1 << 31])
def test_elements_are_independent(draw, distance):
    index = INDEX // distance * distance + INDEX  # no element is in two pairs
    assert_independent(sample(draw, index=index), sample(draw, index=index + distance))


@each_draw
@pytest.mark.parametrize("other", [{"key": 1}, {"key": 2**63}, {"count": 1}, {"count": 2**32}, {"high": 1}], ids=str)
def test_tensors_steps_and_far_elements_are_independent(draw, other):
    assert_independent(sample(draw), sample(draw, **other))


@each_draw
def test_one_element_is_independent_over_time(draw):
    series = sample(draw, count=np.arange(SIZE), index=np.uint32([7]))
    assert_independent(series[::2], series[1::2])


def test_streams_and_dithers_are_independent():
    def draws(noise):
        dithers = [noise.dither().to("float32") * 2.0**-16 for _ in range(4)]
        return [noise.uniform("a", "float32"), noise.uniform("b", "float32"), *dithers]

    samples = sample(draws)
    for n, a in enumerate(samples):
        for b in samples[:n]:
            assert_independent(a, b)


def test_the_dithers_that_share_a_hash_are_independent_by_twos_and_threes():
    """They are multiples of one number, so a dependence would be a sum of small multiples that is not random."""
    index = np.arange(1024 * DITHER_GROUP, dtype=np.uint32)
    turns = np.exp(2j * np.pi * sample(DRAWS["first dither"], index=index)).reshape(-1, DITHER_GROUP).T
    powers = np.stack([turns**k for k in (-3, -2, -1, 0, 1, 2, 3)], 1)
    for a, b in itertools.combinations(range(DITHER_GROUP - 1), 2):
        pairs = (powers[a, 4:, None] * powers[b]).reshape(-1, 1024)
        assert abs(pairs @ powers[b + 1 :].reshape(-1, 1024).T).max() < 5 * 1024**0.5


def test_another_step_is_not_the_same_sequence_moved():
    """Of 2**15 steps of 2**7 elements, some 30 pairs would overlap if a key only moved the index."""
    u = sample(DRAWS["uniform"], count=np.arange(1 << 15)[:, None], index=INDEX[: 1 << 7]).astype(np.float64)
    neighbours = np.sort((u[:, ::2] + u[:, 1::2] * 2.0**-24).ravel())
    assert (np.diff(neighbours) == 0).sum() <= 1


@each_draw
def test_a_high_word_of_zero_changes_nothing(draw):
    np.testing.assert_array_equal(sample(draw, high=0), sample(draw))


@pytest.mark.parametrize(("dtype", "digits"), [("float32", 24), ("float64", 53)])
def test_every_digit_of_a_uniform_is_random(dtype, digits):
    u = sample(lambda noise: noise.uniform("a", dtype))
    assert u.dtype == dtype and u.min() >= 0 and u.max() < 1
    whole = (u.astype(np.float64) * 2.0**digits).astype(np.uint64)
    for digit in range(digits):
        assert abs(((whole >> digit) & 1).mean() - 0.5) < 2.5 / SIZE**0.5


@pytest.mark.parametrize("columns", [40, 288, 301])
def test_rows_draw_the_dithers_of_their_indices_wherever_they_start(columns):
    """A kernel hashes once for a group where its vectors line up with the groups. In Fortran order they do not."""
    grad = np.random.default_rng(0).normal(size=(5, columns)).astype(bfloat16)
    weights = [np.ones(grad.shape, bfloat16, order) for order in "CF"]
    for p, backend in zip(weights, ("llvm", "numpy"), strict=True):
        fo.Optimizer({"w": p}, by_rows(rates={"w": np.full((5, 1), 0.1, "f")}), backend=backend).step({"w": grad})
    np.testing.assert_array_equal(*weights)


def test_dithers_take_every_value_of_16_bits_and_no_other():
    for dither in sample(lambda noise: [noise.dither() for _ in range(3)], index=np.arange(1 << 21, dtype=np.uint32)):
        np.testing.assert_array_equal(np.unique(dither), np.arange(1 << 16))
