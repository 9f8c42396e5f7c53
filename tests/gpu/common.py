"""An optimizer on the simulated driver beside one on the CPU."""

import dataclasses

import numpy as np
from support import Backend

import fusedopt as fo
from fusedopt.runtime.standalone import Standalone

SHAPES = {"a": (5, 7), "b": (9,)}


def noise(shape, seed):
    return np.array(np.random.default_rng(seed).standard_normal(shape), np.float32)


def number(value, dtype=np.float32):
    return Backend("cuda").put(np.array(value, dtype))


class Pair:
    def __init__(self, rule, shapes=SHAPES, dtype="float32", capturable=False, **options):
        self.put = Backend("cuda").put
        self.expected = {name: noise(shape, 99).astype(dtype) for name, shape in shapes.items()}
        self.params = self.put(self.expected)
        self.host, self.opt = (fo.Optimizer(params, rule, **options) for params in (self.expected, self.params))
        if capturable:  # only the classes for torch take it
            options = dataclasses.replace(self.opt._runtime.options, capturable=True)
            self.opt._runtime = Standalone(self.params, rule, options)

    def grads(self, seed, names=None):
        return {n: noise(p.shape, seed) if n in (names or [n]) else None for n, p in self.expected.items()}

    def step(self, grads, *more):
        return self.opt._runtime.step(list(grads.values()), *more)

    def both(self, seed, names=None, **hosts):
        self.step(self.put(self.grads(seed, names)))
        self.host.step(self.grads(seed, names), **hosts)

    def assert_same(self, tolerance=0):
        def same(found, expected):
            found, expected = (np.array(fo.to_host(x) if hasattr(x, "shape") else x, float) for x in (found, expected))
            np.testing.assert_allclose(found, expected, tolerance, tolerance)

        for name, expected in self.expected.items():
            same(self.params[name], expected)
            assert list(self.opt.state[name]) == list(self.host.state[name])
            for slot, value in self.host.state[name].items():
                same(self.opt.state[name][slot], value)
        assert self.opt.state_dict()["steps"] == self.host.state_dict()["steps"]
