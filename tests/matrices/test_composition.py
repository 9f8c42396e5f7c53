"""Rules over matrices with everything else: wrappers, options, checkpoints, inspection and torch."""

import copy

import numpy as np
import pytest
import torch
from matrices.eager import PLAIN, assert_like_numpy, randoms, traced
from matrices.test_plan import newton_schulz
from matrices.test_spellings import preconditioned
from runtime.common import HOST, Run, assert_same

import fusedopt as fo
import fusedopt.torch as ft

SHAPES = [(4, 6), (6, 4)]


@fo.rule
def whitened(p, g, s, *, lr=0.125, rank=2):
    m, n = p.shape
    s.init(left=0.0, basis=fo.eye(m), shape=(m, m))
    s.init(low=1.0, shape=(rank, n))
    s.left = 0.5 * s.left + g @ g.mT
    s.m = 0.5 * s.m + g
    if s.t % 2 == 0:
        s.basis = fo.eigh(s.left).eigenvectors[:, ::-1]
    s.low = 0.5 * s.low + s.basis[:, :rank].mT @ s.m
    return p - lr * s.basis[:, :rank] @ s.low


orthogonal = fo.rule(lambda p, g, s, *, lr=0.125: p - lr * fo.orthogonalize(g))


def test_wrappers_fuse_around_the_calls_and_span_element_wise_groups(backend):
    def wrapped(inner):
        return fo.rules.ema(fo.rules.accumulate(fo.rules.clip_by_global_norm(inner, max_norm=0.5), k=2), decay=0.5)

    shapes = [*SHAPES, (5,)]
    rules = {"2": wrapped(fo.rules.sgd(lr=0.125)), "*": wrapped(orthogonal())}
    run, first, second = Run(backend, [np.zeros(shape) for shape in shapes], rules), randoms(shapes), randoms(shapes, 1)
    run.step(first)
    assert not any(p.any() for p in run.params)
    report = run.step(second)
    means = [(a + b) / 2 for a, b in zip(first, second, strict=True)]
    norm = np.linalg.norm(np.concatenate(means, None))
    expected = [-0.125 * (PLAIN.orthogonalize(g) if g.ndim > 1 else g * 0.5 / (norm + 1e-6)) for g in means]
    np.testing.assert_allclose(np.concatenate(run.params, None), np.concatenate(expected, None), rtol=1e-8)
    np.testing.assert_allclose(report["grad_norm"], norm)
    with run.opt.evaluating():
        np.testing.assert_allclose(run.params[0], expected[0] / 2, rtol=1e-8)


def test_evaluation_weights_may_take_a_product():
    @fo.rule
    def factored(p, g, s):
        s.init(left=2.0, shape=(4, 4))
        return s.left @ p if s.evaluating else p - g

    run = Run(HOST, np.ones((4, 6)), factored())
    with run.opt.evaluating():
        assert (run.params == 8).all()
    assert (run.params == 1).all()


def test_updates_zero_grads_a_gradient_scale_and_an_absent_gradient():
    grads, params = randoms(SHAPES), [np.zeros(shape) for shape in SHAPES]
    opt = fo.Optimizer(params, fo.rule(lambda p, g, s: p - g @ g.mT @ g)(), zero_grads=True)
    given = [grads[0].copy(), None]
    np.testing.assert_allclose(opt.updates(given)[0], -grads[0] @ grads[0].T @ grads[0])
    assert not given[0].any() and not params[0].any()
    opt.step([None, grads[1] * 4], grad_scale=4.0)
    np.testing.assert_allclose(params[1], -grads[1] @ grads[1].T @ grads[1])


def test_a_nonfinite_gradient_skips_every_tensor(backend):
    run = Run(backend, randoms(SHAPES), whitened(), skip_nonfinite=True)
    unskipped = Run(backend, randoms(SHAPES), whitened())
    for step in range(2):
        grads = randoms(SHAPES, step)
        with run.changes_nothing():
            assert run.step([grads[0], grads[1] * np.inf]).skipped
        for each in (run, unskipped):
            each.step(grads)
    assert_same((run.params, run.state), (unskipped.params, unskipped.state))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_weights_are_stepped_in_float32(backend, dtype):
    params = randoms(SHAPES, dtype=dtype)
    narrow = Run(backend, params, traced(newton_schulz), rounding="master")
    wide = Run(backend, [p.astype("f") for p in params], traced(newton_schulz))
    for step in range(3):
        narrow.step(grads := randoms(SHAPES, step, dtype))
        wide.step([g.astype("f") for g in grads])
    assert_same(narrow.params, [p.astype(dtype) for p in wide.params])
    assert_same(narrow.state["0"]["m"], wide.state["0"]["m"])


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_narrow_state_leaves_state_of_its_own_shape_wide(state_dtype, order):
    shapes = [(64, 72)]
    params = [np.zeros(shapes[0], "f", order)]
    narrow, wide = Run(HOST, params, whitened(), state_dtype=state_dtype), Run(HOST, params, whitened())
    for step in range(3):
        for run in (narrow, wide):
            run.step(randoms(shapes, step, "f"))
    assert_same(narrow.state["0"]["left"], wide.state["0"]["left"])
    assert narrow.opt.state_dict()["state"]["0"]["m"].itemsize == 2
    assert 0 < np.linalg.norm(narrow.params[0] - wide.params[0]) < 0.05 * np.linalg.norm(wide.params[0])


def test_float64_state_makes_the_calls_float64():
    run = Run(HOST, np.zeros((4, 6), "f"), whitened(), state_dtype="float64")
    run.step(g := randoms(SHAPES, dtype="f")[0])
    np.testing.assert_allclose(run.state["0"]["left"], g.astype("d") @ g.astype("d").T, rtol=1e-14)


@pytest.mark.parametrize("through", ["file", "dict"])
def test_a_checkpoint_resumes_bit_for_bit(backend, through, tmp_path):
    run = Run(backend, randoms(SHAPES, dtype="f"), whitened())
    run.step(randoms(SHAPES, 1, "f"), times=2)
    resumed = Run(backend, run.params, whitened(rank=3))
    if through == "file":
        run.opt.save(tmp_path / "state")
        resumed.opt.load(tmp_path / "state")
    else:
        resumed.opt.load_state_dict(run.opt.state_dict())
    for each in (run, resumed):
        each.step(randoms(SHAPES, 2, "f"), times=3)
    assert_same((resumed.params, resumed.state), (run.params, run.state))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda saved: saved["groups"]["*"]["hyper"].update(rank=3),
            r"'low' of \"0\" had the shape \(2, 6\).*\(3, 6\)",
        ),
        (lambda saved: saved["tensors"]["0"]["slots"]["low"].update(shape=[6, 2]), r"has shape \(2, 6\), but must"),
        (lambda saved: saved["tensors"]["0"]["slots"]["low"].update(shape=["2", 6]), "damaged 'shape'"),
        (lambda saved: saved["tensors"]["0"]["slots"]["low"].update(per="model"), "damaged 'shape'"),
        (lambda saved: saved["tensors"]["0"]["slots"]["low"].pop("shape"), r"must have \(4, 6\)"),
    ],
)
def test_saved_state_of_another_shape_is_refused(damage, message):
    run = Run(HOST, randoms(SHAPES), whitened())
    run.step(randoms(SHAPES))
    damage(saved := run.opt.state_dict())
    with run.refuses(ValueError, message):
        run.opt.load_state_dict(saved)


def test_torch_steps_saves_and_resumes_state_of_any_shape():
    def make(values, **hyper):
        params = [torch.nn.Parameter(torch.tensor(np.array(value))) for value in values]
        return params, ft.Optimizer(params, whitened(**hyper))

    def step(params, optimizer, seed):
        for param, grad in zip(params, randoms(SHAPES, seed, "f"), strict=True):
            param.grad = torch.tensor(grad)
        optimizer.step()

    run, (params, optimizer) = Run(HOST, randoms(SHAPES, dtype="f"), whitened()), make(randoms(SHAPES, dtype="f"))
    for seed in range(3):
        run.step(randoms(SHAPES, seed, "f"))
        step(params, optimizer, seed)
    np.testing.assert_allclose(params[1].detach(), run.params[1], atol=1e-4)
    assert optimizer.state[params[1]]["low"].shape == (2, 4)
    others, resumed = make([param.detach().numpy() for param in params])
    resumed.load_state_dict(saved := copy.deepcopy(optimizer.state_dict()))
    for seed in range(3, 6):
        step(params, optimizer, seed)
        step(others, resumed, seed)
    assert all(map(torch.equal, params, others))
    saved["state"][0]["low"] = torch.zeros(3, 6)
    with pytest.raises(ValueError, match=r"'low'.*\(3, 6\).*\(2, 6\)"):
        resumed.load_state_dict(saved)


def test_explain_lists_passes_calls_and_batches():
    text = fo.Optimizer(randoms(SHAPES), traced(newton_schulz)).explain()
    assert "Pass 2 reads g, m, x.1:" in text and "in scratch memory" in text and "writes p, m" in text
    assert "(4 x 6 by 6 x 4, symmetric)" in text and "= 2.0315 * a @ a.mT + -4.775 * a" in text
    assert "x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x" in text
    assert "Call matmul, a batch of 2 tensors" in text
    assert "larger than it needs" not in fo.Optimizer(randoms(SHAPES), whitened()).explain()


@pytest.mark.parametrize("target", ["llvm", "opencl", "ptx"])
def test_emit_gives_the_passes(target):
    source = fo.emit(whitened(), target, shape=(768, 3072))
    assert target == "ptx" or "s.left = 0.5 * s.left + g @ g.mT" in source
    assert len(source) > 1000


def test_emit_takes_a_matrix_if_the_rule_refuses_a_vector():
    rule = fo.rules.muon(ns_steps=1)
    assert fo.emit(rule, "opencl") == fo.emit(rule, "opencl", shape=(1024, 1024))


def test_a_complex_parameter_is_refused():
    """As pairs of reals it would be another matrix, with no word of that."""
    param = torch.nn.Parameter(torch.ones(3, 2, dtype=torch.complex64))
    param.grad = torch.ones_like(param)
    with pytest.raises(TypeError, match='real numbers, but "0" is complex'):
        ft.Optimizer([param], fo.rules.muon).step()
    assert (param == 1).all()


def test_diagnose_follows_a_nan_through_calls_and_views():
    @fo.rule
    def rooted(p, g, s):
        values, vectors = fo.eigh(g @ g.mT - 4 * fo.eye(4))
        roots = fo.sqrt(values)
        return p - ((vectors * roots) @ g).mT.mT

    opt, g = fo.Optimizer(np.zeros((4, 6), "f"), rooted()), np.eye(4, 6, dtype="f")
    assert opt.diagnose(3 * g).ok
    found = opt.diagnose(g)
    assert "roots = fo.sqrt(values)" in found and "at [0] of its shape (4,)" in found and "values = -3.0" in found
    assert "matmul(g, transpose(g, (1, 0))) is inf" in opt.diagnose(1e30 * g)


def test_check_passes_sound_rules_and_finds_unsound_ones():
    how = {"backends": ["llvm"], "dtypes": ["float32"]}
    assert fo.check(whitened(), **how).ok
    assert fo.check(orthogonal(), **how).ok
    cancelling = fo.rule(lambda p, g, s: p - ((g @ g.mT @ g + 1e6 * g) - 1e6 * g))
    assert not fo.check(cancelling(), **how).ok


@pytest.mark.parametrize("shape", [(6, 3, 2, 2), (6, 1, 1, 1), (1, 6)])
def test_channels_last_and_thin_tensors_step_as_contiguous_ones(shape):
    def last(p):
        return np.moveaxis(np.ascontiguousarray(np.moveaxis(p, 1, -1)), -1, 1)

    runs = [assert_like_numpy(HOST, newton_schulz, [shape], arrange=arrange) for arrange in (last, np.asarray)]
    np.testing.assert_allclose(*(run.params for run in runs), rtol=1e-13)


@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e30])
def test_a_gradient_of_rank_one_and_any_size_gives_a_bounded_direction(backend, scale):
    run = Run(backend, np.zeros((4, 6), "f"), orthogonal(lr=1.0))
    run.step(np.outer(*randoms([(4,), (6,)])).astype("f") * np.float32(scale))
    assert (0.6 if scale >= 1 else 0) <= np.linalg.norm(run.params, 2) < 1.3


def test_a_decomposition_that_fails_gives_nan_for_its_matrix_alone(backend):
    run = Run(backend, [np.zeros((2, 3, 3), "f")] * 2, fo.rule(lambda p, g, s: fo.qr(g).Q)())
    grads = [np.stack([np.eye(3, dtype="f")] * 2) for _ in range(2)]
    grads[1][0, 2, 2] = np.inf
    run.step(grads)
    assert np.isnan(run.params[1][0]).all()
    assert_same([*run.params[0], run.params[1][1]], [np.eye(3)] * 3)


def test_the_number_of_threads_changes_no_pass():
    runs = [assert_like_numpy(HOST, preconditioned, [(70, 300)] * 3, threads=threads) for threads in (1, 3)]
    assert_same(*(run.params for run in runs))
