"""The int8 format: its frozen bytes, its error, and what it does with blocks of wild magnitudes."""

import math

import ml_dtypes
import numpy as np
import pytest
from rewrites import evaluate

from fusedopt.formats import BLOCK, FORMATS
from fusedopt.formats.base import CHUNK

int8 = FORMATS["int8"]
LARGEST = np.finfo(np.float32).max


def round_trip(x, dither, floors=True):
    """The same with either size of word."""
    inputs = np.float32(x), np.asarray(dither, np.uint32)
    long, short = (
        evaluate(lambda x, dither, f=f: (f.decode(*(stored := f.encode(x, lambda: dither, floors))), *stored), *inputs)
        for f in (int8, int8.short)
    )
    assert [array.tobytes() for array in long] == [array.tobytes() for array in short]
    return long[0]


def random_blocks(binades, signed, blocks=4096):
    """Blocks at any scale, each with magnitudes exactly `binades` apart, and a dither for each element."""
    rng = np.random.default_rng(0)
    exponents = rng.uniform(0, binades, (blocks, 16))
    exponents[:, :2] = 0, binades
    x = 2 ** (rng.permuted(exponents, axis=1) + rng.uniform(-126, 127 - binades, (blocks, 1)))
    return np.float32(x * rng.choice([-1, 1], x.shape) if signed else x), rng.integers(0, 1 << 16, x.shape)


def documented_value(code, header):
    """The format as docs/checkpoints.md gives it."""
    top, width, signed = header >> 3, (header >> 1) & 3, header & 1
    sign, k = (-1, code - 128) if signed and code >= 128 else (1, code)
    if k < 3:
        return sign * (0.0, math.inf, math.nan)[k]
    binade, fraction = divmod(8 * (top + 1) - (k - 3) / 2 ** (5 - width - signed), 1)
    return sign * min(2 ** (binade - 127) * (1 + fraction), float(ml_dtypes.finfo("bfloat16").max))


def test_bytes_mean_what_the_docs_say():
    headers = np.arange(8 << 3, 256, dtype=np.uint8)  # the windows that lie within float32's range
    expected = [documented_value(code, int(header)) for header in headers for code in range(256)]
    codes = np.tile(np.arange(256, dtype=np.uint8), headers.size)
    decoded = int8.to_values([codes, headers.repeat(16)], codes.shape)
    np.testing.assert_array_equal(decoded, np.float32(expected))


def test_zero_bytes_are_zeros():
    codes, headers = int8.from_values(np.zeros(40, np.float32), floors=True)
    assert (codes.tobytes(), headers.tobytes()) == (bytes(40), bytes(3))
    assert int8.to_values([codes, headers], codes.shape).tobytes() == bytes(160)


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize(("binades", "mantissa"), [(7, 4), (23, 3), (54, 2)])
def test_the_error_is_under_one_step_however_far_apart_a_block_is(signed, binades, mantissa):
    x, dither = random_blocks(binades, signed)
    assert np.abs(round_trip(x, dither) / x - 1).max() < 2.0 ** (signed - mantissa)
    assert np.abs(round_trip(x, dither, floors=False) / x - 1).max() < 2.0 ** (1 - mantissa)


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("binades", [1, 12, 20, 50, 100])
def test_stored_values_are_not_rounded_again(signed, binades):
    stored = round_trip(*random_blocks(binades, signed))
    for dither in (0, 0xFFFF):
        np.testing.assert_array_equal(round_trip(stored, dither), stored)


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("binades", [1, 20, 50])
def test_rounding_has_no_bias(signed, binades):
    block = random_blocks(binades, signed, blocks=1)[0]
    outcomes = round_trip(block, np.arange(1 << 16)[:, None])
    mean = outcomes.mean(axis=0, dtype=np.float64)
    assert (abs(mean - block[0]) <= 2.0**-16 * np.ptp(outcomes, axis=0)).all()  # what 16 random bits can resolve


def test_a_second_moment_far_below_its_neighbours_never_shrinks_to_zero():
    x, dither = random_blocks(200, signed=False)
    assert (round_trip(x, dither) >= 0.8 * x).all()


def test_nor_does_a_divisor_that_has_signs():
    x, dither = random_blocks(200, signed=True)
    assert (round_trip(x, dither) / x >= 0.6).all()


@pytest.mark.parametrize("signed", [False, True])
def test_any_other_value_far_below_its_neighbours_never_grows(signed):
    x, dither = random_blocks(200, signed)
    stored = round_trip(x, dither, floors=False)
    assert (abs(stored) <= 1.5 * abs(x)).all()
    np.testing.assert_array_equal(np.signbit(stored), np.signbit(x))


def test_only_subnormals_become_zero():
    tiny = np.finfo(np.float32).tiny
    x = np.float32([tiny, 2 * tiny, tiny / 2, 1e-45] * 4)
    np.testing.assert_array_equal(round_trip(x, 0xFFFF), np.where(x < tiny, 0, x))


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf, 0.0])
@pytest.mark.parametrize("lane", [0, 5, 15])
def test_special_values_survive_and_leave_their_neighbours_alone(special, lane):
    x, dither = random_blocks(5, signed=special < 0, blocks=64)
    x[:, lane] = x[:, lane - 1] = -abs(x[:, lane - 1]) if special < 0 else x[:, lane - 1]
    expected = round_trip(x, dither)
    x[:, lane] = expected[:, lane] = special
    np.testing.assert_array_equal(round_trip(x, dither), expected)


@pytest.mark.parametrize("dither", [0, 0xFFFF])
def test_the_largest_numbers_stay_finite(dither):
    x = np.float32([LARGEST, -LARGEST, 3.3e38, -3e38] * 4)
    np.testing.assert_allclose(round_trip(x, dither), x, rtol=1 / 16)


@pytest.mark.parametrize("size", [0, 1, 16, 17, CHUNK * BLOCK + 21])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, ml_dtypes.bfloat16])
def test_arrays_of_any_length_round_to_the_nearest(size, dtype):
    x = np.random.default_rng(size).uniform(4, 8, size).astype(dtype)
    codes, headers = int8.from_values(x, floors=True)
    assert headers.size == math.ceil(size / 16)
    np.testing.assert_allclose(
        int8.to_values([codes, headers], codes.shape), x.astype(np.float64), rtol=0, atol=1 / 16 + 1e-5
    )
