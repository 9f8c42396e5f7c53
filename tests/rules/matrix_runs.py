"""Runs a rule over matrices and its peer on the same problem."""

import numpy as np
import pytest
from rules.peers import TorchRun
from rules.trial import assert_close
from support import Backend

STEPS = 50
# The interpreter is slow to run and OpenCL to build, so they take only each rule's first case. OpenCL takes
# only its first tensor.
FIRST = [("llvm", "float64"), ("llvm", "float32"), ("numpy", "float64"), ("opencl", "float32")]


def runs(*cases, opencl=True):
    every = [(cases[0], *where) for where in FIRST[: 3 + opencl]] + [(case, *FIRST[0]) for case in cases[1:]]
    return pytest.mark.parametrize(("hyper", "backend", "dtype"), every, ids=str)


def problem(shapes, steps=STEPS):
    """Weights and gradients that float32 holds exactly. The weights are small, so that they show the updates."""
    random = np.random.default_rng(1)

    def draw(scale):
        return {str(shape): (scale * random.normal(size=shape)).astype("f").astype("d") for shape in shapes}

    return draw(0.01), [draw(1) for _ in range(steps)]


def ours(rule, params, grads, backend="llvm", dtype="float64"):
    backend, keys = Backend(backend), list(params)[: 1 if backend == "opencl" else None]
    params = backend.put({key: params[key].astype(dtype) for key in keys})
    opt = backend.optimizer(params, rule)
    for tree in grads:
        opt.step(backend.put({key: tree[key].astype(dtype) for key in keys}))
    return backend.get(params), opt


def theirs(make, params, grads):
    run = TorchRun(make, params)
    for tree in grads:
        run.set_grads(tree)
        run.step()
    return run


def assert_matches(weights, expected, dtype, float32=1e-5):
    assert_close(weights, {key: expected[key] for key in weights}, float32 if dtype == "float32" else 1e-10)
