"""What the tests of the language and the runtime share. They share rules too, as each OpenCL build takes a while."""

import contextlib

import numpy as np
import pytest
from support import Backend, tree_map

import fusedopt as fo

HOST = Backend("llvm")


@fo.rule
def momentum(p, g, s, *, lr=0.5, beta=0.5):
    """With these defaults and small whole numbers, every result is exact."""
    if lr < 0:
        raise ValueError(f"lr must not be negative, but is {lr}.")
    s.m = beta * s.m + g
    return p - lr * s.m


@fo.rule
def normalized(p, g, s, *, lr=0.5):
    """Two passes, a report, and state that starts from a constant and from the weights."""
    s.init(m=1.0, start=p)
    s.report("total", g)
    s.m += g / fo.amax(abs(g), per="model")
    return s.start - lr * s.t * s.m


def floats(*values):
    return np.array(values, np.float32)


def ones(*shape):
    return np.ones(shape, np.float32)


def whole_numbers(shape, seed=0, dtype=np.float32):
    """From 1 to 8, of either sign."""
    rng = np.random.default_rng(seed)
    return np.array(rng.integers(1, 9, shape) * rng.choice([-1, 1], shape), dtype)


def assert_same(actual, expected):
    """Two trees of the same structure, with equal values."""
    np.testing.assert_equal(*(tree_map(lambda leaf: np.array(leaf, np.float64), tree) for tree in (actual, expected)))


def view(backend, buffer, cut):
    """`cut(buffer)` for a flat buffer on any back end. pyopencl cannot make all of NumPy's views by itself."""
    if backend.name == "cuda":
        return buffer.cut(cut)
    if backend.name != "opencl":
        return cut(buffer)
    model = np.empty(buffer.shape, buffer.dtype)
    part = cut(model)
    offset = buffer.offset + part.ctypes.data - model.ctypes.data
    return type(buffer)(
        buffer.queue, part.shape, part.dtype, data=buffer.base_data, offset=offset, strides=part.strides
    )


def overwrite(array, values):
    if isinstance(array, np.ndarray):
        array[...] = values
    else:
        array.set(np.full(array.shape, values, array.dtype))


class Run:
    """An optimizer on a copy of `params`, driven with host arrays."""

    def __init__(self, backend, params, rule, **options):
        self.backend = backend
        self.live = backend.put(params)
        self.opt = backend.optimizer(self.live, rule, **options)

    def put(self, tree):
        def move(leaf):
            if isinstance(leaf, fo.Rows):
                return fo.Rows(leaf.indices, self.backend.put(leaf.values))
            return self.backend.put(leaf)

        return tree_map(move, tree)

    def step(self, grads, times=1, **hyper):
        grads = self.put(grads)
        return [self.opt.step(grads, **hyper) for _ in range(times)][-1]

    @property
    def params(self):
        return self.backend.get(self.live)

    @property
    def state(self):
        return {name: self.backend.get(dict(slots)) for name, slots in self.opt.state.items()}

    @property
    def counts(self):
        return [int(slots["step"]) for slots in self.opt.state.values()]

    @contextlib.contextmanager
    def changes_nothing(self):
        before = self.params, self.state
        yield
        assert_same((self.params, self.state), before)

    @contextlib.contextmanager
    def refuses(self, error, match):
        with self.changes_nothing(), pytest.raises(error, match=match):
            yield
