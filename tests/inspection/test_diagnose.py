"""`opt.diagnose` finds the line, the tensor and the element, and changes nothing."""

import ml_dtypes  # noqa: F401
import numpy as np
import pytest

import fusedopt as fo


@fo.rule
def no_eps(p, g, s, *, lr=0.1):
    s.v = 0.9 * s.v + g * g
    scaled = g / fo.sqrt(s.v)
    return p - lr * scaled


def ones(*shape, dtype="float32", at=(), value=1):
    array = np.ones(shape, dtype)
    array[at] = value
    return array


def diagnosis(rule, params, grads, **options):
    return fo.Optimizer(params, rule, **options).diagnose(grads)


def test_names_the_line_the_tensor_the_index_and_the_operands(backend):
    params = backend.put({"fine": ones(3), "head": ones(4, 5).T})
    opt = backend.optimizer(params, no_eps())
    found = opt.diagnose(backend.put({"fine": ones(3), "head": ones(5, 4, at=(3, 1), value=0)}))
    assert not found.ok
    assert f"{__file__}:{no_eps.origin.line + 3}   scaled = g / fo.sqrt(s.v)" in found
    assert 'is nan for "head" at [3, 1]' in found
    assert "g = 0.0, sqrt(v_new) = 0.0" in found
    assert "1 value of p" in found
    assert "fine" not in found and "return p" not in found


def test_changes_nothing(backend):
    rule = fo.rules.gradient_noise(fo.rules.adamw(lr=lambda step: 0.1 / (step + 1)))
    runs = []
    for looks in (False, True):
        params = backend.put([ones(40)])
        opt = backend.optimizer(params, rule, zero_grads=True)
        for _ in range(3):
            grads = backend.put([ones(40)])
            if looks:
                before, compiles = repr(opt.state_dict()), fo.cache_info().compiles
                assert opt.diagnose(grads).ok
                assert (repr(opt.state_dict()), fo.cache_info().compiles) == (before, compiles)
            opt.step(grads)
        runs.append(backend.get(params)[0])
    np.testing.assert_array_equal(*runs)


def test_reads_the_state_and_the_count_of_a_run(backend):
    @fo.rule
    def drains(p, g, s):
        s.init(budget=2.5)
        s.budget -= g
        return p - fo.log(s.budget) if s.t > 1 else p

    params, grads = backend.put(ones(9)), backend.put(ones(9, at=slice(7), value=0.5))
    opt = backend.optimizer(params, drains())
    for _ in range(2):
        assert opt.diagnose(grads).ok
        opt.step(grads)
    assert "at [7]\n  with budget_new = -0.5, g = 1.0, s.budget = 0.5" in opt.diagnose(grads)
    opt.step(grads)
    assert np.isnan(backend.get(params)).nonzero()[0].tolist() == [7, 8]
    assert 'p of "0": 2 of 9 values, first nan at [7]' in opt.diagnose(grads)


def test_a_discarded_nan_is_not_blamed():
    @fo.rule
    def guarded(p, g, s):
        return p - fo.where(g != 0, fo.log(g), 0)

    assert diagnosis(guarded, ones(3), np.float32([0, 2, 3])).ok
    assert 'log(g) is nan for "0" at [2]' in diagnosis(guarded, ones(3), np.float32([0, 2, -3]))


def test_infinite_bounds_are_no_fault():
    for rule in (fo.rules.project(fo.rules.sgd(lr=0.1)), fo.rules.prodigy(d0=0.1)):
        assert diagnosis(rule, ones(3), ones(3)).ok
        assert "makes a NaN" not in diagnosis(rule, ones(3), ones(3, value=np.nan))


def test_overflow_is_judged_in_the_kernels_precision():
    found = diagnosis(no_eps, ones(3), ones(3, at=1, value=1e20))
    assert 'g * g is inf for "0" at [1]' in found and "1 value of s.v" in found
    assert diagnosis(no_eps, ones(3, dtype="float64"), ones(3, dtype="float64", at=1, value=1e20)).ok


def test_follows_a_total_of_the_model_into_another_tensor(backend):
    @fo.rule
    def by_roots(p, g, s, inner):
        roots = fo.sqrt(g)
        return inner(p, g / fo.sum(roots, per="model"))

    opt = backend.optimizer(
        backend.put({"a": ones(3), "b": ones(2, 2)}), {"a": by_roots(no_eps()), "b": by_roots(fo.rules.sgd())}
    )
    found = opt.diagnose(backend.put({"a": ones(3), "b": ones(2, 2, at=(1, 0), value=-4)}))
    assert "roots = fo.sqrt(g)" in found and 'nan for "b" at [1, 0]\n  with g = -4.0' in found
    assert 'The same line spoils "a"' in found and "scaled" not in found


def test_names_a_row_and_a_step_wide_value():
    @fo.rule
    def by_rows(p, g, s, *, beta=0.5):
        correction = 1 / (1 - beta**s.t)
        return p - correction * (1 / fo.norm(g, per="row")) * g

    assert 'is inf for "0" at [2, :]' in diagnosis(by_rows, ones(4, 3), ones(4, 3, at=2, value=0))
    found = diagnosis(by_rows(beta=1), ones(4, 3), ones(4, 3))
    assert "correction = 1 / (1 - beta**s.t)" in found and "is inf on this step" in found
    assert "beta = 1.0" in found and ", t = 1.0" in found and "count" not in found


def test_sparse_rows_are_summed_and_keep_their_numbers(backend):
    opt = backend.optimizer(backend.put(ones(50, 3)), no_eps())
    values = np.float32([[1, 1, 2], [1, 1, 1], [1, 1, -2]])
    assert 'nan for "0" at [41, 2]' in opt.diagnose(fo.Rows([41, 7, 41], backend.put(values)))
    assert opt.diagnose(fo.Rows([41, 7, 40], backend.put(values))).ok
    assert opt.diagnose(fo.Rows([], [])).ok


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_decodes_narrow_state(backend, state_dtype):
    @fo.rule
    def lagged(p, g, s):
        root = fo.sqrt(s.last)
        s.last = g
        return p - root

    opt = backend.optimizer(backend.put(ones(4096)), lagged(), state_dtype=state_dtype)
    opt.step(backend.put(ones(4096, at=4000, value=-2)))
    assert "at [4000]\n  with s.last = -2.0" in opt.diagnose(backend.put(ones(4096)))


@pytest.mark.parametrize("sparse", [False, True])
def test_draws_the_noise_that_the_step_will(sparse):
    @fo.rule
    def risky(p, g, s):
        return p - g * fo.sqrt(fo.uniform() - 0.01)

    params = ones(60, 20)
    grads = fo.Rows(np.arange(30, 60), ones(30, 20)) if sparse else ones(60, 20)
    opt = fo.Optimizer(params, risky(), seed=5)
    found = opt.diagnose(grads)
    opt.step(grads)
    spoiled = np.argwhere(np.isnan(params)).tolist()
    assert f"at {spoiled[0]}" in found and f"{len(spoiled)} values of p" in found


def test_lists_gradients_that_are_not_finite_or_all_zero():
    params = {"nan": ones(4), "dead": ones(2), "frozen": ones(2), "empty": ones(0)}
    grads = {"nan": ones(4, at=2, value=np.nan), "dead": ones(2, value=0), "frozen": None, "empty": ones(0)}
    found = diagnosis(fo.rules.sgd(), params, grads)
    assert found.startswith('Gradients that arrive with NaN or infinity:\n  "nan": 1 of 4 values, first nan at [2]')
    assert found.endswith('Gradients that are all zero:\n  "dead"')
    assert "meets a NaN or infinity from its inputs" in found and "makes a NaN" not in found
    skipping = diagnosis(fo.rules.sgd(), params, grads, skip_nonfinite=True)
    assert "would skip this step" in skipping and "first line" not in skipping


def test_lists_updates_that_rounding_would_lose(backend):
    start = np.array([1, 1, 1, 2**-10], "bfloat16")
    params, grads = backend.put(start), backend.put(np.array([1, 1, 0, 1], "bfloat16"))
    opt = backend.optimizer(params, fo.rules.sgd(lr=1e-4), rounding="nearest")
    assert "2 of 3 updates (67%) would leave a bfloat16 weight as it is, such as -0.0001 on 1" in opt.diagnose(grads)
    opt.step(grads)
    assert (backend.get(params) == start).tolist() == [True, True, True, False]
    assert "float32 weight" in diagnosis(fo.rules.sgd(lr=1e-9), ones(3), ones(3))


@pytest.mark.parametrize("rounding", ["stochastic", "kahan", "master"])
def test_other_roundings_lose_nothing(rounding):
    grads = ones(3, dtype="bfloat16")
    opt = fo.Optimizer(grads.copy(), fo.rules.sgd(lr=1e-4), rounding=rounding)
    opt.step(grads)
    assert opt.diagnose(grads).ok


def test_a_result_that_float16_cannot_hold():
    found = diagnosis(fo.rules.sgd(lr=10), ones(3, dtype="float16"), ones(3, dtype="float16", at=1, value=-1e4))
    assert '"0" is float16, which cannot hold 1 of 3 values, first 100001.0 at [1]' in found


def test_an_array_hyperparameter_and_a_lone_number():
    found = diagnosis(no_eps(lr=np.float32([1, np.inf])), ones(2), ones(2))
    assert "at [1]\n  with lr = inf" in found
    assert 'nan for "0" at [()]' in diagnosis(no_eps, ones(), 0.0)


def test_refuses_what_a_step_would():
    with pytest.raises(ValueError, match=r'gradient of "0" has shape \(2,\)'):
        diagnosis(no_eps, ones(3), ones(2))
    with pytest.raises(ValueError, match="index 3 is out of range"):
        diagnosis(no_eps, ones(3), fo.Rows([3], [1.0]))
