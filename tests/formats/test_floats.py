"""16-bit conversions against NumPy and ml_dtypes, and the roundings of a weight."""

import ml_dtypes
import numpy as np
import pytest
from rewrites import evaluate

from fusedopt.formats import FLOATS, ROUNDINGS
from fusedopt.formats.floats import NATIVE_FLOAT16, flush

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EVERY_CODE = np.arange(1 << 16, dtype=np.uint16)
EVERY_DITHER = np.arange(1 << 16, dtype=np.uint32)
each_format = pytest.mark.parametrize("format", ["float16", "bfloat16"])


def widened(codes, format):
    return codes.view(format).astype(np.float32)


def stochastic(x, dither, format):
    return evaluate(FLOATS[format].round, x, dither)


def write(x, dither, format, rounding):
    return evaluate(lambda x, dither: ROUNDINGS[rounding].write(FLOATS[format], x, lambda: dither), x, dither)


def read(stored, companion, format, rounding):
    return evaluate(lambda stored, kept: ROUNDINGS[rounding].read(FLOATS[format], stored, kept), stored, companion)


def assert_same_floats(actual, expected):
    """Bit for bit, but for a NaN's payload, which depends on the CPU that NumPy runs on."""
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    np.testing.assert_array_equal(np.signbit(actual), np.signbit(expected))
    assert (actual == expected)[~np.isnan(expected)].all()


@each_format
def test_every_code_decodes_as_numpy_does(format):
    assert_same_floats(evaluate(FLOATS[format].decode, EVERY_CODE), widened(EVERY_CODE, format))


@each_format
def test_nearest_matches_numpy_around_every_tie_and_at_random(format):
    # float16's ties, its subnormals' included, are all at multiples of 2**12.
    ties = np.arange(1 << 20, dtype=np.uint32) << 12
    random = np.random.default_rng(0).integers(0, 1 << 32, 1 << 18, dtype=np.uint32)
    x = np.concatenate([ties - 1, ties, ties + 1, random]).view(np.float32)
    assert_same_floats(evaluate(FLOATS[format].round, x).view(format), x.astype(format))


@each_format
@pytest.mark.parametrize("dither", [0, 0x8000, 0xFFFF])
def test_stochastic_rounding_keeps_what_the_format_can_hold(format, dither):
    x = widened(EVERY_CODE, format)
    codes = stochastic(x, np.uint32([dither]), format)
    np.testing.assert_array_equal(np.isnan(widened(codes, format)), np.isnan(x))
    np.testing.assert_array_equal(codes[~np.isnan(x)], EVERY_CODE[~np.isnan(x)])


@each_format
@pytest.mark.parametrize("bits", [0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0xFF800001])
def test_no_dither_makes_a_number_of_nan(format, bits):
    assert np.isnan(widened(stochastic(np.uint32([bits]).view(np.float32), EVERY_DITHER, format), format)).all()


@each_format
@pytest.mark.parametrize("x", [0.9999, -1.0001, 3.14159, 60001.0, 6.1e-5, -3.3e-6, 1e-8])
def test_stochastic_rounding_picks_a_neighbour_without_bias(format, x):
    x = np.float32([x])
    rounded = widened(stochastic(x, EVERY_DITHER, format), format).astype(np.float64)
    below, above = np.unique(rounded)
    assert below < x[0] < above
    assert np.nextafter(np.array(below, format), np.array(np.inf, format)) == above
    assert abs(rounded.mean() - x[0]) <= (above - below) * 2.0**-14


def test_the_instructions_for_float16_round_at_random_to_the_same_codes():
    rng, exact = np.random.default_rng(0), widened(EVERY_CODE, "float16").view(np.uint32)
    x = np.concatenate([exact, exact - 1, exact + 1, rng.integers(0, 1 << 32, 1 << 18, np.uint32)]).view(np.float32)
    for dither in (np.uint32([0]), np.uint32([0xFFFF]), rng.integers(0, 1 << 16, x.size, np.uint32)):
        native = evaluate(NATIVE_FLOAT16.round, x, dither)
        assert_same_floats(native.view("float16"), stochastic(x, dither, "float16").view("float16"))


@pytest.mark.parametrize("format", [FLOATS["bfloat16"], FLOATS["bfloat16"].short], ids=["long", "short"])
def test_bfloat16_state_is_kept_but_for_subnormals(format):
    x = widened(EVERY_CODE, "bfloat16")
    (codes,) = evaluate(lambda x, dither: format.encode(x, lambda: dither), x, np.uint32([0xFFFF]))
    expected = np.where(abs(x) < np.finfo(np.float32).tiny, 0 * x, x)
    assert_same_floats(widened(codes, "bfloat16")[~np.isnan(x)], expected[~np.isnan(x)])
    assert np.isnan(widened(codes, "bfloat16")[np.isnan(x)]).all()


def test_stochastic_overflow_is_infinite():
    codes = stochastic(np.float32([[65536], [-1e30]]), EVERY_DITHER, "float16")
    assert (widened(codes, "float16") == [[np.inf], [-np.inf]]).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_flush_zeroes_subnormals_and_nothing_else(dtype):
    info = np.finfo(dtype)
    kept = np.array([0.0, -0.0, info.tiny, -info.tiny, 1.5, info.max, -np.inf, np.nan], dtype)
    assert evaluate(flush, kept).tobytes() == kept.tobytes()
    subnormal = np.array([info.smallest_subnormal, info.smallest_subnormal - info.tiny], dtype)
    assert evaluate(flush, subnormal).tobytes() == np.array([0.0, -0.0], dtype).tobytes()


@each_format
@pytest.mark.parametrize("rounding", ["kahan", "master"])
class TestCompanions:
    @pytest.fixture
    def x(self, format):
        rng = np.random.default_rng(1)
        ties = 1 + np.arange(1, 9, 2) * float(ml_dtypes.finfo(format).eps) / 2
        return np.append(rng.normal(size=4096) * 10 ** rng.uniform(-9, 3, 4096), ties).astype(np.float32)

    def test_the_weight_is_the_nearest_and_the_companion_keeps_the_rest(self, x, format, rounding):
        stored, companion = write(x, EVERY_DITHER[::15][: x.size], format, rounding)
        np.testing.assert_array_equal(stored.view(format), x.astype(format))
        allowed = abs(x - widened(stored, format)) * 2.0**-7 + np.spacing(abs(x)) if rounding == "kahan" else 0
        assert (abs(read(stored, companion, format, rounding) - x) <= allowed).all()

    def test_zeros_add_nothing(self, format, rounding):
        zeros = np.zeros(1, ROUNDINGS[rounding].companion.format.stored)
        np.testing.assert_array_equal(read(EVERY_CODE, zeros, format, rounding), widened(EVERY_CODE, format))

    @pytest.mark.parametrize("written", [0.0, 1e-3, -1.5, np.inf])
    def test_a_write_to_the_weight_is_honoured(self, x, format, rounding, written):
        _, companion = write(x, np.uint32([0]), format, rounding)
        stored = np.array([written], format)
        weight = read(stored.view(np.uint16), companion, format, rounding)
        np.testing.assert_allclose(weight, float(stored[0]), rtol=float(ml_dtypes.finfo(format).eps) / 2, atol=3e-8)

    def test_infinities_do_not_become_nan(self, format, rounding):
        x = np.float32([np.inf, -np.inf, np.nan, np.finfo(np.float32).max])
        stored, companion = write(x, np.uint32([0xFFFF]), format, rounding)
        np.testing.assert_array_equal(widened(stored, format), [np.inf, -np.inf, np.nan, np.inf])
        weight = read(stored, companion, format, rounding)
        np.testing.assert_array_equal(weight[:3], x[:3])
        assert weight[3] >= x[3]


@each_format
class TestResidual:
    @pytest.fixture
    def x(self):
        rng = np.random.default_rng(1)
        return (rng.normal(size=4096) * 10 ** rng.uniform(-9, 3, 4096)).astype(np.float32)

    def test_the_weight_and_the_byte_hold_eight_more_bits(self, x, format):
        stored, byte = write(x, EVERY_DITHER[::16], format, "residual")
        full, step = read(stored, byte, format, "residual"), np.spacing(abs(x).astype(format)).astype(np.float64)
        assert (abs(full - x) < step / 256).all()
        assert (abs(widened(stored, format) - full) <= step / 2).all()

    def test_what_the_pair_holds_is_not_rounded_again(self, format):
        codes = EVERY_CODE[np.isfinite(widened(EVERY_CODE, format))][::61, None]
        codes = codes[codes[:, 0] & 0x7FFF != 0]
        bytes_ = np.arange(256, dtype=np.uint8)
        full = read(codes, bytes_, format, "residual")
        if format == "bfloat16":
            np.testing.assert_array_equal(full.view(np.uint32) >> 8, codes * np.int64(256) + bytes_.view(np.int8))
        for dither in (0, 0xFFFF):
            stored, byte = write(full, np.uint32([dither]), format, "residual")
            assert (stored == codes).all() and (byte == bytes_).all()

    @pytest.mark.parametrize("x", [0.99999, 1.003905, -1.000488, 3.14159, 6.1e-5, -3.3e-6])
    def test_rounding_has_no_bias(self, format, x):
        x = np.float32([x])
        full = read(*write(x, EVERY_DITHER, format, "residual"), format, "residual")
        assert abs(full.mean(dtype=np.float64) - x[0]) <= np.spacing(np.float32(max(abs(x[0]), 2**-14)))

    def test_zeros_add_nothing(self, format):
        assert_same_floats(read(EVERY_CODE, np.uint8([0]), format, "residual"), widened(EVERY_CODE, format))

    @pytest.mark.parametrize("written", [0.0, -0.0, 1.0, 1e-3, -1.5, np.inf])
    def test_a_write_to_the_weight_is_honoured_whatever_the_byte(self, format, written):
        weight = np.array([written], format).view(np.uint16)
        full = read(weight, np.arange(256, dtype=np.uint8), format, "residual")
        assert (write(full, np.uint32([0xFFFF]), format, "residual")[0] == weight).all()

    def test_infinities_and_nan_stay(self, format):
        x = np.uint32([0x7F800000, 0xFF800000, 0x7F7FFFFF, 0x7F800001, 0xFFFFFFFF]).view(np.float32)
        full = read(*write(x, np.uint32([0xFFFF]), format, "residual"), format, "residual")
        np.testing.assert_array_equal(full, [np.inf, -np.inf, np.inf, np.nan, np.nan])
