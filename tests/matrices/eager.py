"""Runs a rule's function on float64 NumPy arrays, with no tracing: the expected values of these tests."""

from types import SimpleNamespace

import numpy as np
import scipy.linalg
from runtime.common import Run

import fusedopt as fo


def _reduction(function):
    def reduce(x, per="tensor"):
        if per in ("tensor", "model"):
            return function(x, None)
        if per in ("row", "column"):
            return function(x, -1 if per == "row" else -2, keepdims=True)
        kept = [axis % x.ndim for axis in np.atleast_1d(per)]
        return function(x, tuple(axis for axis in range(x.ndim) if axis not in kept), keepdims=True)

    return reduce


def _signs(columns):
    return np.sign(np.take_along_axis(columns, abs(columns).argmax(-2)[..., None, :], -2))


def _qr(x):
    q, r = np.linalg.qr(x)
    signs = np.sign(r.diagonal(0, -2, -1))
    return q * signs[..., None, :], r * signs[..., None]


def _eigh(x):
    values, vectors = np.linalg.eigh(x)
    return values, vectors * _signs(vectors)


def _svd(x):
    u, s, vh = np.linalg.svd(x, full_matrices=False)
    return u * _signs(u), s, vh * _signs(u).mT


def _take(x, indices, axis):
    if indices.ndim == 1:
        return np.take(x, indices, axis)
    return np.stack([_take(*pair, axis % x.ndim - 1) for pair in zip(x, indices, strict=True)])


def _put(x, indices, values, axis):
    x, axis = np.array(x, float), axis % np.ndim(x)
    if indices.ndim < 2:
        x[(slice(None),) * axis + (indices,)] = values
        return x
    values = np.broadcast_to(values, _take(x, indices, axis).shape)
    return np.stack([_put(*own, axis - 1) for own in zip(x, indices, values, strict=True)])


def _solve_triangular(a, b, lower=False):
    signature = "(n,n),(n)->(n)" if b.ndim == 1 else "(n,n),(n,k)->(n,k)"
    return np.vectorize(lambda a, b: scipy.linalg.solve_triangular(a, b, lower=lower), signature=signature)(a, b)


def _orthogonalize(x, steps=5, coefficients=(3.4445, -4.775, 2.0315), precision=None):
    """By what the iteration does to each singular value."""
    u, s, vh = np.linalg.svd(x, full_matrices=False)
    s = s / np.maximum(np.linalg.norm(s, axis=-1, keepdims=True), 1e-7)
    for a, b, c in np.broadcast_to(coefficients, (steps, 3)):
        s = a * s + b * s**3 + c * s**5
    return u * s[..., None, :] @ vh


PLAIN = SimpleNamespace(
    sum=_reduction(np.sum),
    mean=_reduction(np.mean),
    amax=_reduction(np.amax),
    norm=_reduction(lambda x, *axes, **how: np.sqrt(np.sum(x * x, *axes, **how))),
    matmul=lambda a, b, precision=None: a @ b,
    eye=np.eye,
    shape=np.shape,
    diagonal=np.linalg.diagonal,
    argsort=lambda x: np.argsort(x, kind="stable"),
    take=_take,
    put=_put,
    arange=np.arange,
    triu=np.triu,
    tril=np.tril,
    concatenate=np.concatenate,
    cholesky=np.linalg.cholesky,
    solve_triangular=_solve_triangular,
    qr=_qr,
    eigh=_eigh,
    svd=_svd,
    orthogonalize=_orthogonalize,
)


class PlainState:
    def __init__(self, shape):
        self.__dict__.update(t=0, shapes={}, parameter=shape)

    def init(self, per=None, shape=None, **starts):
        own = self.parameter if shape is None else shape
        own = own if per is None else np.shape(PLAIN.sum(np.zeros(own), per))
        for name in starts.keys() - self.shapes.keys():
            self.shapes[name] = own
            setattr(self, name, starts[name])

    def __getattr__(self, name):
        return np.zeros(self.parameter)

    def __setattr__(self, name, value):
        array = np.empty(self.shapes.setdefault(name, self.parameter))
        array[...] = value
        self.__dict__[name] = array


def traced(function):
    """`function(f, p, g, s)` as a rule, with fusedopt as its `f`."""
    return fo.rule(lambda p, g, s: function(fo, p, g, s))()


def randoms(shapes, seed=0, dtype=np.float64):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def assert_like_numpy(backend, function, shapes, steps=2, dtype=np.float64, arrange=np.asarray, **options):
    """Steps `function(f, p, g, s)` on a back end and eagerly. Returns the run."""
    params = randoms(shapes, dtype=dtype)
    run = Run(backend, [arrange(p) for p in params], traced(function), **options)
    params, states = [p.astype(np.float64) for p in params], [PlainState(shape) for shape in shapes]
    for step in range(1, steps + 1):
        grads = randoms(shapes, step, dtype)
        run.step(grads)
        for i, (g, s) in enumerate(zip(grads, states, strict=True)):
            s.__dict__["t"] = step
            params[i] = np.broadcast_to(function(PLAIN, params[i], g.astype(np.float64), s), shapes[i])
    close = {"rtol": 1e-9, "atol": 1e-10} if dtype == np.float64 else {"rtol": 1e-4, "atol": 1e-4}
    for actual, expected, slots, s in zip(run.params, params, run.state.values(), states, strict=True):
        np.testing.assert_allclose(actual, expected, **close)
        assert slots.keys() == {"step", *s.shapes}
        for name, shape in s.shapes.items():
            assert slots[name].shape == shape
            np.testing.assert_allclose(slots[name], getattr(s, name), **close, err_msg=name)
    return run
