"""The blocks of int4: its frozen bytes, its error, and what it does with blocks of wild magnitudes."""

import math

import numpy as np
import pytest
from rewrites import evaluate

from fusedopt.formats import BLOCK, FORMATS
from fusedopt.formats.base import CHUNK

int4 = FORMATS["int4_unscaled"]
LEVELS = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]
each_kind = pytest.mark.parametrize(("signed", "floors"), [(True, False), (False, False), (False, True), (True, True)])


def round_trip(x, dither, floors):
    """The same with either size of word."""
    inputs = np.float32(x), np.asarray(dither, np.uint32)
    long, short = (
        evaluate(lambda x, dither, f=f: (f.decode(*(stored := f.encode(x, lambda: dither, floors))), *stored), *inputs)
        for f in (int4, int4.short)
    )
    assert [array.tobytes() for array in long] == [array.tobytes() for array in short]
    assert long[1].max() < 16
    return long[0]


def random_blocks(binades, signed, scales=(-60, 60), blocks=4096):
    rng = np.random.default_rng(0)
    x = 2 ** (rng.uniform(*scales, (blocks, 1)) - rng.uniform(0, binades, (blocks, 16)))
    return np.float32(x * rng.choice([-1, 1], x.shape) if signed else x), rng.integers(0, 1 << 16, x.shape)


def documented_value(code, header):
    """The format as docs/checkpoints.md gives it."""
    if header & 1:
        return math.nan if code == 8 else (-1 if code > 8 else 1) * LEVELS[code % 8] * 2.0 ** (header // 2 - 64)
    return math.inf if code == 15 else LEVELS[code] * 2.0 ** (header - 127)


def test_bytes_mean_what_the_docs_say():
    headers = np.uint8([header for header in range(1, 256) if header & 1 or header <= 248])
    pairs = np.tile(np.uint8([low | (low + 1) << 4 for low in range(0, 16, 2)]), headers.size)
    expected = [documented_value(code, int(header)) for header in headers for code in range(16)]
    np.testing.assert_array_equal(int4.to_values([pairs, headers], (len(expected),)), np.float32(expected))


def test_zero_bytes_are_zeros():
    assert int4.to_values([np.zeros(20, np.uint8), np.zeros(3, np.uint8)], (39,)).tobytes() == bytes(4 * 39)


@each_kind
def test_the_error_is_under_half_the_value_or_a_sixth_of_the_largest(signed, floors):
    x, dither = random_blocks(12, signed)
    largest = abs(x).max(axis=1, keepdims=True)
    assert (abs(round_trip(x, dither, floors) - x) <= np.maximum(abs(x) / 2, largest / 6)).all()


def test_a_second_moment_has_the_square_of_that_range_at_any_scale():
    x, dither = random_blocks(12, signed=False, scales=(-110, 127))
    largest = x.max(axis=1, keepdims=True)
    assert (abs(round_trip(x, dither, floors=True) - x) <= np.maximum(x / 2, largest / 32)).all()


@each_kind
def test_stored_values_are_not_rounded_again(signed, floors):
    stored = round_trip(*random_blocks(9, signed), floors)
    for dither in (0, 0xFFFF):
        np.testing.assert_array_equal(round_trip(stored, dither, floors), stored)


@pytest.mark.parametrize(("signed", "floors", "binades"), [(True, False, 12), (False, False, 12), (False, True, 5)])
def test_rounding_has_no_bias(signed, floors, binades):
    for block in random_blocks(binades, signed, blocks=3)[0]:
        mean = round_trip(block, np.arange(1 << 16)[:, None], floors).mean(axis=0, dtype=np.float64)
        np.testing.assert_allclose(mean, block, rtol=0, atol=abs(block).max() * 2.0**-16)


@pytest.mark.parametrize("signed", [False, True])
def test_a_second_moment_never_rounds_to_zero(signed):
    x, dither = random_blocks(120, signed, scales=(-5, 60))
    assert (round_trip(x, dither, floors=True) / x > 0.49).all()


def test_an_outlier_raises_no_other_state():
    x = np.float32([1e19, *[0.1] * 15])
    np.testing.assert_array_equal(round_trip(x, np.arange(1 << 16)[:, None], floors=False)[:, 1:], 0)


@pytest.mark.parametrize("floors", [False, True])
def test_zeros_and_subnormals_are_zero(floors):
    x = np.float32([0, -0.0, 1e-39, 1] * 4)
    assert round_trip(x, 0xFFFF, floors).tobytes() == np.float32([0, 0, 0, 1] * 4).tobytes()


@pytest.mark.parametrize(
    ("special", "floors", "expected"),
    [(np.inf, True, np.inf), (np.nan, True, np.nan), (-np.inf, True, np.nan), (np.inf, False, np.nan)],
)
def test_what_is_not_finite_stays_so_and_leaves_its_neighbours_alone(special, floors, expected):
    x = np.float32([special, 1, 1.5, 6] * 4)
    np.testing.assert_array_equal(round_trip(x, 0x1234, floors), [expected, 1, 1.5, 6] * 4)


@pytest.mark.parametrize(("floors", "largest"), [(False, 6 * 2.0**63), (True, 2.0**127)])
def test_a_finite_value_past_the_range_becomes_the_largest(floors, largest):
    np.testing.assert_array_equal(round_trip([np.finfo(np.float32).max] * 16, 0xFFFF, floors), largest)


@pytest.mark.parametrize("size", [0, 1, 16, 17, CHUNK * BLOCK + 21])
def test_arrays_of_any_length_round_to_the_nearest(size):
    x = np.random.default_rng(size).uniform(-6, 6, size)
    x[::16] = 6
    pairs, headers = int4.from_values(x)
    assert (pairs.size, headers.size) == (math.ceil(size / 2), math.ceil(size / 16))
    nearest = np.array(LEVELS)[abs(abs(x)[:, None] - LEVELS).argmin(axis=1)]
    np.testing.assert_array_equal(int4.to_values([pairs, headers], x.shape), np.sign(x) * nearest)
