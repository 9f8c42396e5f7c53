"""Each spelling of a rule over matrices gives what NumPy gives."""

import numpy as np
import pytest
from matrices.eager import assert_like_numpy, randoms
from runtime.common import HOST, Run

import fusedopt as fo

SQUARE, WIDE, STACK = (5, 5), (4, 6), (3, 6, 4)

# Each gives an update of the parameter's shape, or one that broadcasts to it.
SPELLINGS = {
    "product": (WIDE, lambda f, p, g: g @ p.mT @ g),
    "stack of products": (STACK, lambda f, p, g: g @ (p.mT @ g)),
    "broadcast batch": (STACK, lambda f, p, g: g @ (p[0].mT @ g[1])),
    "vectors": (WIDE, lambda f, p, g: (g @ p[0])[:, None] * (p[:, 0] @ g) + g[0] @ p[1]),
    "sum with a product": (SQUARE, lambda f, p, g: (0.5 * g - 2 * g @ p / 3) @ (-(p @ p) - g)),
    "two products": (SQUARE, lambda f, p, g: g @ p - 3 * (p @ g)),
    "a product read twice": (SQUARE, lambda f, p, g: (lambda a: (a + g) @ a + a)(g @ p)),
    "a product plus a number": (SQUARE, lambda f, p, g: g @ p - 1 + p[0]),
    "symmetric": (WIDE, lambda f, p, g: (lambda a: (2 * a + a @ a + a[::-1] @ a) @ g)(g @ g.mT)),
    "transpose": (SQUARE, lambda f, p, g: g.mT + p.mT * p),
    "reshape of a transpose": (WIDE, lambda f, p, g: g.mT.reshape(4, 6)),
    "transpose of a reshape": (WIDE, lambda f, p, g: (g * p).reshape(6, 4).mT),
    "reshapes that do not nest": (WIDE, lambda f, p, g: (g.reshape(6, 4) * p[:, 0]).reshape(4, 6) * p[:, :1]),
    "slices": (STACK, lambda f, p, g: g[::-1, :, ::-1] + p[1, 2:3, :] + g[..., 1::2][:, None, 4, :1]),
    "a product of slices": (WIDE, lambda f, p, g: p[:, ::-2] @ g[::-1][:3]),
    "outer product": (WIDE, lambda f, p, g: f.sum(g[:, :, None] * p[:, None, :], per=(0, 2))[:, 0]),
    "eye": (WIDE, lambda f, p, g: (f.eye(4) * 3 - g @ g.mT + 0.5 * np.eye(4)) @ p),
    "diagonal": (STACK, lambda f, p, g: f.diagonal(g)[:, None] * f.diagonal(g @ p.mT)[..., None]),
    "sort": (WIDE, lambda f, p, g: f.take(p, f.argsort(g), -1)),
    "reorder columns": (STACK, lambda f, p, g: f.take(p, f.argsort(g[:, 0])[:, ::-1], -1)),
    "reorder rows": (WIDE, lambda f, p, g: f.take(p, f.argsort(f.sum(g, per="row")[:, 0]), 0)),
    "the largest": (WIDE, lambda f, p, g: f.mean(f.take(p, f.argsort(-g[0])[:2], 1), per="row")),
    "qr": (STACK, lambda f, p, g: f.qr(g)[0] + p @ f.qr(g)[1]),
    "wide qr": (WIDE, lambda f, p, g: f.qr(g)[0] @ p + f.qr(g)[1]),
    "eigh": (STACK, lambda f, p, g: (lambda w, q: p @ q * w[:, None])(*f.eigh(g.mT @ g))),
    "svd": (WIDE, lambda f, p, g: (lambda u, s, vh: u @ p * s[:, None] + vh)(*f.svd(g))),
    "orthogonalize": (STACK, lambda f, p, g: f.orthogonalize(g) + f.orthogonalize(p.mT, 2, [(2, -1, 0)] * 2).mT),
    "blocks": (WIDE, lambda f, p, g: (lambda x: (x / f.norm(x, per="row")).reshape(4, 6))(g.reshape(2, -1))),
    "several axes": (STACK, lambda f, p, g: f.mean(g, per=(0, 1)) + f.amax(g.mT, per=(0, -2)).mT),
    "sums of sums": (STACK, lambda f, p, g: f.sum(f.norm(g.reshape(9, 8), per="row").reshape(3, 3, 1), per=0)),
    "whole tensors": (WIDE, lambda f, p, g: g.mT.mT / f.norm(g @ p.mT) * f.mean(g[:2]) + f.amax(g)),
    "conditions": (SQUARE, lambda f, p, g: np.where((g > 0).mT, p, g) + (1.0 * (p < 0)) @ g),
    "numpy's views": (
        STACK,
        lambda f, p, g: (
            np.moveaxis(np.transpose(g, (2, 0, 1)), 0, -1) * np.flip(np.swapaxes(p.T, 0, 2), 1)
            + np.expand_dims(np.ravel(p)[:6], 1) * np.reshape(np.matrix_transpose(g), (3, 6, 4))
        ),
    ),
    "numpy's algebra": (
        SQUARE,
        lambda f, p, g: (
            np.dot(g, np.diag(np.linalg.eigvalsh(p))) * np.trace(g)
            + np.outer(np.linalg.svdvals(g), np.diag(p))
            + np.matmul(np.take(g, np.argsort(p[0]), 0), np.take_along_axis(g, np.argsort(p, 0), 0))
            + abs(np.linalg.qr(g).R) * abs(np.linalg.eigh(p).eigenvectors) * abs(np.linalg.svd(g).Vh)
        ),
    ),
    "arange": (WIDE, lambda f, p, g: g * f.arange(6) + (f.arange(24) % 5).reshape(4, 6) * f.arange(4)[:, None]),
    "triangles": (STACK, lambda f, p, g: f.triu(g) + f.tril(p, -1) * f.triu(g @ p.mT, 2)[..., 2:] + f.tril(g > 0, 1)),
    "joined rows": (WIDE, lambda f, p, g: f.concatenate([g[3:], g[:0], (p @ g.mT @ g)[:2], f.mean(p, per="column")])),
    "joined columns": (STACK, lambda f, p, g: f.concatenate([p, g * 2, p], -1) @ f.concatenate([g, g > 0], 1)[:, ::-1]),
    "joined and transposed": (WIDE, lambda f, p, g: f.concatenate([p.mT, g.mT]).mT @ f.concatenate([g.mT, p.mT]) @ g),
    "joined twice": (WIDE, lambda f, p, g: f.concatenate([f.concatenate([g[0], p[1]]), g[2], g[2]]).reshape(4, 6)),
    "put rows": (WIDE, lambda f, p, g: f.put(p, f.argsort(g[:, 0])[1:3], g[:2] * 2, 0)),
    "put in each row": (STACK, lambda f, p, g: f.put(p, f.argsort(g)[..., ::-2], 0.5, -1)),
    "put in each matrix": (STACK, lambda f, p, g: f.put(np.zeros_like(p), f.argsort(g[..., 0])[:, :2], g[0, 0], 1)),
    "put at one index": (WIDE, lambda f, p, g: f.put(p, f.argsort(g[0])[0], g[:, 1], 1)),
    "cholesky": (STACK, lambda f, p, g: p @ f.cholesky(f.tril(g.mT @ g) + f.eye(4))),
    "solves": (
        STACK,
        lambda f, p, g: (
            f.solve_triangular(np.tanh(g @ p.mT) + 4 * f.eye(6), p)
            + f.solve_triangular(np.tanh(g[0] @ p[0].mT) + 4 * f.eye(6), g, lower=True)
            + f.solve_triangular(np.tanh(p[:, :4]) + 3 * f.eye(4), g[0, 0])[:, None]
        ),
    ),
    "numpy's joins and triangles": (
        SQUARE,
        lambda f, p, g: (
            np.concatenate([np.triu(g, 1)[:2], np.tril(p)[2:]]) * np.stack([g[0], p[1], g[2], p[3], p[0]], -1)
            + np.concatenate([g[:1, :2], p[0, :3]], None) * np.arange(1, 6)[:, None]
            + np.linalg.cholesky(g @ g.mT + np.eye(5)) @ np.linalg.cholesky(p @ p.mT + np.eye(5), upper=True)
        ),
    ),
    "waves": (WIDE, lambda f, p, g: np.sin(g * 1e9) + np.cos(g)),
}
ON_EVERY_BACK_END = ["slices", "reorder columns", "svd", "orthogonalize", "blocks"]
ON_EVERY_BACK_END += ["arange", "joined rows", "put rows", "cholesky", "solves"]


def stepping(update):
    return lambda f, p, g, s: p - 0.125 * update(f, p, g)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_means_what_it_does_in_numpy(name, order):
    shape, update = SPELLINGS[name]
    backend = HOST if order == "C" else type(HOST)("numpy")
    assert_like_numpy(backend, stepping(update), [shape] * 2, arrange=lambda p: np.array(p, order=order))


@pytest.mark.parametrize("name", ON_EVERY_BACK_END)
def test_every_back_end_runs_it_in_float32(backend, name):
    shape, update = SPELLINGS[name]
    assert_like_numpy(backend, stepping(update), [shape] * 2, dtype=np.float32)


def preconditioned(f, p, g, s):
    m, n = p.shape
    s.init(left=0.5, basis=f.eye(m), shape=(m, m))
    s.init(heads=0.0, shape=(2, 1))
    s.init(one=2.0, shape=())
    s.init(rows=0.0, per="row")
    s.init(size=0.0, per="tensor")
    rotated = s.basis.mT @ g
    s.left = 0.5 * s.left + 0.25 * g @ g.mT
    s.basis = f.qr(s.left @ s.basis + f.eye(m))[0]
    s.v = s.v + rotated**2
    s.rows = s.rows + f.mean(rotated, per="row")
    s.heads = s.heads + f.mean(g.reshape(2, -1) ** 2, per="row")
    s.size, s.one = s.one + rotated[0, 0], s.size + f.norm(rotated)
    return p - ((rotated / np.sqrt(s.v) * s.rows).reshape(2, -1) / s.heads).reshape(m, n) * s.one


def test_state_of_any_shape_beside_state_of_each_extent(backend):
    assert_like_numpy(backend, preconditioned, [(4, 6), (4, 6)], steps=3)


@pytest.mark.parametrize("shape", [(6, 6), (2, 1), (1, 2), (70, 300)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_state_of_any_shape_on_thin_square_and_large_tensors(shape, order):
    assert_like_numpy(HOST, preconditioned, [shape], steps=3, arrange=lambda p: np.array(p, order=order))


@pytest.mark.parametrize("order", ["C", "F"])
def test_every_write_reads_the_old_state(order):
    def swapping(f, p, g, s):
        s.init(a=p.reshape(6, 4), shape=(6, 4))
        s.init(b=g.mT.reshape(3, 8), shape=(3, 8))
        s.init(c=1.0, shape=(4, 1))
        new = s.a.reshape(4, 6) * s.c + s.m.mT.reshape(4, 6)
        s.a, s.b, s.m, s.c = s.b.reshape(6, 4) * p[0, :4], p.reshape(3, 8), new, s.m[:, :1] + 1
        return new[::-1] + p[:, ::-1] + s.a.reshape(4, 6)

    assert_like_numpy(HOST, swapping, [(4, 6)], steps=3, arrange=lambda p: np.array(p, order=order))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1), (0, 2, 3)])
def test_empty_and_single_values_pass_through(shape):
    def rule(f, p, g, s):
        s.init(gram=1.0, shape=(*p.shape[:-1], p.shape[-2]))
        s.gram = s.gram + g @ g.mT + f.sum(g.mT, per="column").mT
        return p - s.gram @ g / (1 + f.norm(g.mT))

    assert_like_numpy(HOST, rule, [shape, shape])


def test_a_hyperparameter_is_an_integer_where_one_is_needed():
    traces = []  # being empty when the optimizer is made, it is not copied

    @fo.rule
    def powered(p, g, s, *, lr=1.0, steps=2, rank=1, part=0.5):
        traces.append(None)
        low = g[:, :rank] @ g[:, : min(rank, 9)].mT
        for _ in range(steps):
            g = low @ g
        return lr * g * int(part * 5) * len([0] * steps) * round(part)

    (g,), run = randoms([(3, 4)]), Run(HOST, np.zeros((3, 4)), powered(part=1.5))
    for steps, rank, lr in [(2, 1, 1.0), (3, 1, 2.0), (3, 2, 3.0), (2, 1, 4.0)]:
        run.step(g, steps=steps, rank=rank, lr=lr)
        low = g[:, :rank] @ g[:, :rank].T
        np.testing.assert_allclose(run.params, lr * np.linalg.matrix_power(low, steps) @ g * 7 * steps * 2)
    assert len(traces) == 3


def test_noise_has_any_shape_and_is_the_same_on_every_back_end(backend):
    @fo.rule
    def noisy(p, g, s):
        s.init(drawn=0.0, shape=(50, 40))
        s.drawn = fo.normal(shape=(50, 40))
        return p * 0 + fo.uniform(shape=())

    runs = [Run(own, [np.zeros(3, "f"), np.zeros(3, "f")], noisy(), seed=5) for own in (backend, HOST)]
    seen = []
    for _ in range(2):
        for run in runs:
            run.step([np.zeros(3, "f")] * 2)
        np.testing.assert_equal((runs[0].params, runs[0].state), (runs[1].params, runs[1].state))
        for p, slots in zip(run.params, run.state.values(), strict=True):
            assert 0 <= p[0] == p[2] < 1
            assert abs(slots["drawn"].mean()) < 0.1 and abs(slots["drawn"].std() - 1) < 0.1
            seen += [p[0], slots["drawn"][-1, -1]]
    assert len(set(seen)) == len(seen)


def test_a_values_shape_is_its_own():
    @fo.rule
    def asking(p, g, s):
        s.init(shape=1.0, eye=0.0)
        s.init(left=0.0, shape=(4, 4))
        rows, x = fo.sum(g, per="row"), g.reshape(4, 6)
        assert (rows.shape, rows.ndim, rows.size, fo.shape(rows)) == ((4, 2, 1), 3, 8, (4, 2, 1))
        assert (fo.shape(fo.norm(g)), fo.shape(s.t), fo.shape(2.0)) == ((1, 1, 1), (), ())
        assert (x.shape, x.ndim, x[0].size, s.left.shape, np.shape(x.mT)) == ((4, 6), 2, 6, (4, 4), (6, 4))
        assert (fo.sum(x, per="row").shape, fo.norm(x).shape, (x / fo.norm(g)).shape) == ((4, 1), (1, 1), (4, 6))
        assert fo.sum(g, per=(0, 2)).shape == (4, 1, 3)
        assert fo.sum(p + x.reshape(p.shape), per="row").shape == (4, 2, 1)
        return p + s.shape

    run = Run(HOST, np.zeros((4, 2, 3)), asking())
    run.step(np.ones((4, 2, 3)))
    assert (run.params == 1).all()


@pytest.mark.parametrize("per", ["row", "column", 0, (0, 2)], ids=str)
@pytest.mark.parametrize("has_unused_line", [False, True])
def test_a_sum_over_the_size_of_a_reduction_or_of_small_state_is_its_mean(per, has_unused_line):
    def by_size(f, p, g, s):
        if has_unused_line:
            f.norm(g, per=(0, 1))
        s.init(v=0.0, per=per)
        n = f.norm(g, per=per)
        before = s.v.size
        s.v = s.v + n
        return p - f.sum(n) / n.size - f.sum(s.v) / np.size(s.v) - before - f.norm(g).size

    assert_like_numpy(HOST, by_size, [(4, 2, 3), (2, 5, 3)])


def test_a_rule_that_only_counts_axes_is_traced_once_for_all_lengths():
    traced_for = []

    @fo.rule
    def counting(p, g, s):
        traced_for.append((p.ndim, fo.sum(g, per="row").ndim, fo.norm(g).ndim, s.t.ndim))
        return p - g

    fo.Optimizer([np.zeros((2, 3)), np.zeros((4, 5))], counting())
    assert traced_for == [(2, 2, 2, 0)]


def test_several_axes_and_waves_share_a_kernel_across_shapes_and_take_rows():
    rule = fo.rule(lambda p, g, s: p - fo.sin(g) * fo.cos(s.t) / fo.norm(g, per=(0, 1)))()
    shapes = [(3, 4, 5), (6, 2, 7)]
    grads, run = randoms(shapes), Run(HOST, [np.zeros(shape) for shape in shapes], rule)
    run.step(grads)
    alone = Run(HOST, [np.zeros(shapes[0])], rule)
    assert len(run.opt.kernels()) == len(alone.opt.kernels())
    alone.step([fo.Rows(np.arange(3), grads[0])])
    expected = -np.sin(grads[0]) * np.cos(1) / np.linalg.norm(grads[0], axis=2, keepdims=True)
    np.testing.assert_allclose([run.params[0], alone.params[0]], [expected] * 2)
