"""int4 over a scale for each column: its frozen bytes, its range, and the steps that find the scales."""

import numpy as np
import pytest
from support import Backend

import fusedopt as fo
from fusedopt.formats import FORMATS

int4, unscaled = FORMATS["int4"].in_rows(1), FORMATS["int4_unscaled"].in_rows(1)


def uneven(shape, seed=0, decades=12):
    """Normal values, whose rows and whose columns each differ by up to that many powers of ten."""
    rng = np.random.default_rng(0)
    rows, columns = (10 ** rng.uniform(-decades / 2, decades / 2, n) for n in shape[-2:])
    return np.float32(np.random.default_rng(seed).normal(size=shape) * rows[:, None] ** 0.25 * columns)


def test_a_columns_byte_is_a_signed_exponent():
    pairs, units = unscaled.from_values(np.float32(np.random.default_rng(0).normal(size=(3, 21))))
    exponents = np.arange(-100, 110, 10).reshape(1, 21)
    values = int4.to_values([pairs, units, exponents.astype(np.int8).view(np.uint8)], (3, 21))
    np.testing.assert_array_equal(values, unscaled.to_values([pairs, units], (3, 21)) * 2.0**exponents)


def test_the_error_is_alike_in_columns_of_any_size():
    x = np.float32(np.random.default_rng(0).normal(size=(64, 50)) * np.geomspace(1e-30, 1e30, 50))
    errors = np.float64(int4.to_values(int4.from_values(x), x.shape)) - x
    assert (np.linalg.norm(errors, axis=0) < 0.3 * np.linalg.norm(np.float64(x), axis=0)).all()


@pytest.mark.parametrize("floors", [False, True])
@pytest.mark.parametrize("column", [None, -126, 104], ids=["found", "least", "greatest"])
def test_zero_finite_and_not_finite_values_each_stay_so(floors, column):
    info, rng = np.finfo(np.float32), np.random.default_rng(0)
    x = rng.choice(np.float32([0, 1e-39, info.tiny, 1e-20, 1, 1e20, info.max, np.inf, np.nan]), (40, 32))
    x[:, :8] = np.where(x[:, :8] > 1e-30, 0, x[:, :8])
    given = [] if column is None else [np.full((1, 32), column, np.int8).view(np.uint8)]
    found = int4.to_values(int4.from_values(x, floors, *given), x.shape)
    np.testing.assert_array_equal(np.isfinite(found), np.isfinite(x))
    assert (found[x < info.tiny] == 0).all()
    assert not floors or (found[(x >= info.tiny) & np.isfinite(x)] > 0).all()


def stepped(backend, shape, rule=None, order="C", state_dtype="int4", **options):
    p = backend.put(np.zeros(shape, "f", order))
    opt = backend.optimizer(p, rule or fo.rules.adam(eps=1e-30), state_dtype=state_dtype, **options)
    for seed in range(3):
        opt.step(backend.put(uneven(shape, seed)))
    return backend.get(p), opt


@pytest.mark.parametrize("shape", [(64, 64), (300, 61), (3, 40, 48)], ids=str)
def test_every_column_steps_as_in_float32_with_the_same_bits_on_each_back_end(backend, shape):
    p, opt = stepped(backend, shape)
    assert "exp_avg, int4" in opt.explain() and "exp_avg_sq, int4" in opt.explain()
    np.testing.assert_array_equal(p, stepped(Backend("numpy"), shape, order="F")[0])
    exact = stepped(Backend("numpy"), shape, state_dtype=None)[0]
    assert (np.linalg.norm(p - exact, axis=-2) < 0.6 * np.linalg.norm(exact, axis=-2)).all()


TROUBLES = {
    "one spike": lambda g, step, rng: g * np.where((step == 20) & (np.arange(g.size) == 77), 1e6, 1).reshape(g.shape),
    "a row's spike": lambda g, step, rng: g * np.where((step == 20) & (np.arange(len(g)) == 3), 1e4, 1)[:, None],
    "columns that grow": lambda g, step, rng: g * np.where((step > 50) & (np.arange(64) % 16 == 0), 1e3, 1),
    "rare columns": lambda g, step, rng: (
        g * np.geomspace(1e-5, 1, len(g))[:, None] * (rng.random(64) < np.resize(np.geomspace(0.005, 1, 7), 64))
    ),
}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_the_scales_neither_freeze_a_column_nor_let_a_weight_jump(trouble):
    def outcome(state_dtype):
        rng, largest = np.random.default_rng(0), 0.0
        p = rng.standard_normal((256, 64), "f")
        opt = fo.Optimizer(p, fo.rules.adam(lr=0.02), state_dtype=state_dtype)
        for step in range(400):
            before = p.copy()
            opt.step(np.float32(TROUBLES[trouble](p + 0.3 * rng.standard_normal(p.shape, "f"), step, rng)))
            largest = max(largest, abs(p - before).max())
        return np.mean(p**2), largest

    assert (np.divide(outcome("int4"), outcome("float32")) < [2, 5]).all()


def test_a_skipped_step_changes_no_scale():
    _, opt = stepped(Backend("llvm"), (64, 64), skip_nonfinite=True)
    before, grad = opt.state_dict()["state"], 1e6 * uneven((64, 64))
    grad[3, 3] = np.inf
    assert opt.step(grad).skipped
    np.testing.assert_equal(opt.state_dict()["state"], before)


@pytest.mark.parametrize("rule", [fo.rules.adam(), fo.rules.adan()], ids=["int4", "int4 beside int8"])
@pytest.mark.parametrize("state_dtype", ["int4", None])
def test_a_run_with_padded_rows_resumes_bit_for_bit(rule, state_dtype, tmp_path):
    p, opt = stepped(Backend("llvm"), (70, 61), rule)
    opt.save(tmp_path / "state")
    resumed = fo.Optimizer(p.copy(), rule, state_dtype=state_dtype)
    resumed.load(tmp_path / "state")
    for each in (opt, resumed):
        each.step(uneven(p.shape, 3))
    np.testing.assert_equal(resumed.state_dict()["state"], opt.state_dict()["state"])


def test_a_table_that_gets_rows_is_int8_and_resumes_so():
    first, second = (fo.Optimizer(np.zeros((128, 32), "f"), fo.rules.adam(), state_dtype="int4") for _ in range(2))
    first.step(fo.Rows([1, 5], uneven((2, 32))))
    second.load_state_dict(first.state_dict())
    for opt in (first, second):
        opt.step(fo.Rows([5, 9], uneven((2, 32), 1)))
        assert 'exp_avg is int8 for "0": it gets sparse rows' in opt.explain()
    np.testing.assert_equal(second.state_dict()["state"], first.state_dict()["state"])


@fo.rule
def turning(p, g, s, *, how="plain"):
    s.m = 0.5 * s.m + g
    return p - (s.m if how == "plain" else (s.m.reshape(-1, 32) @ fo.eye(32)).reshape(p.shape))


def test_a_path_over_matrices_that_was_not_foreseen_reads_and_keeps_the_scales():
    p, opt = stepped(Backend("llvm"), (64, 64), turning())
    m, columns = opt.state["0"]["m"], opt.state_dict()["state"]["0"]["m:columns"]
    p[...] = 0
    resumed = fo.Optimizer(p, turning())
    resumed.load_state_dict(opt.state_dict())
    resumed.step(np.zeros_like(p), how="matrices")
    np.testing.assert_array_equal(p, -0.5 * m)
    np.testing.assert_array_equal(resumed.state["0"]["m"], 0.5 * m)
    np.testing.assert_array_equal(resumed.state_dict()["state"]["0"]["m:columns"], columns)
