"""Random rules over matrices. A seed and a shape give the same rule traced and on plain arrays."""

import math
import random

import numpy as np


def _shape_of_size(rng, size):
    lengths = []
    for _ in range(rng.randrange(3)):
        lengths.append(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
        size //= lengths[-1]
    return (*lengths, size)


def _fits(a, b):
    return all(m == n or 1 in (m, n) for m, n in zip(a[::-1], b[::-1], strict=False))


class _Program:
    """Each step makes a value of moderate size from earlier ones, or returns None if their shapes do not suit it."""

    def __init__(self, f, seed, values, numbers):
        self.f, self.rng, self.values, self.numbers = f, random.Random(seed), values, numbers

    def pick(self, suits=lambda shape: True):
        found = [x for x in self.values if suits(self.f.shape(x))]
        return self.rng.choice(found + found[-2:] * 3) if found else None

    def grow(self, count):
        steps = [self.combine] * 4 + [self.product, self.reshape] * 3 + [self.transpose, self.reduce] * 2
        steps += [self.join, self.scatter, self.triangle, self.ramp, self.solve]
        for _ in range(count):
            x = self.pick()
            new = self.rng.choice([*steps, self.slice, self.total, self.reorder])(x, self.f.shape(x))
            if new is not None and 0 < math.prod(self.f.shape(new)) < 600 and len(self.f.shape(new)) < 5:
                self.values.append(new)

    def combine(self, x, shape):
        y, c = self.pick(lambda other: _fits(shape, other)), self.rng.choice(self.numbers)
        return self.rng.choice([lambda: c * x - y, lambda: x * y / 2, lambda: x / (1 + y * y), lambda: x + 0.5 * y])()

    def product(self, x, shape):
        if len(shape) < 2:
            return None
        y = self.pick(lambda other: len(other) > 1 and other[-2] == shape[-1] and _fits(shape[:-2], other[:-2]))
        product = x @ (x.mT if y is None or self.rng.random() < 0.3 else y) / shape[-1]
        addend = self.pick(lambda other: other == self.f.shape(product))
        return product if addend is None else self.rng.choice([product, 0.25 * addend - product])

    def reshape(self, x, shape):
        alike = self.pick(lambda other: math.prod(other) == math.prod(shape))
        return x.reshape(self.rng.choice([self.f.shape(alike), _shape_of_size(self.rng, math.prod(shape))]))

    def transpose(self, x, shape):
        return np.transpose(x, self.rng.sample(range(len(shape)), len(shape)))

    def slice(self, x, shape):
        return x[tuple(slice(self.rng.choice([None, 0, -1]), None, self.rng.choice([1, 1, -1, 2])) for _ in shape)]

    def reduce(self, x, shape):
        kept = tuple(self.rng.sample(range(len(shape)), self.rng.randint(1, len(shape))))
        y = self.rng.choice([self.f.mean, self.f.amax])(x, per=kept)
        # One value for the whole tensor adds no axes when it broadcasts, where NumPy's would.
        return y.reshape(self.f.shape(y)) if math.prod(self.f.shape(y)) == 1 else y

    def total(self, x, shape):
        self.numbers.append(1 / (1 + self.rng.choice([self.f.norm, self.f.mean])(x * x)))

    def reorder(self, x, shape):
        keys = self.values[1].reshape(-1)[: shape[-1]]  # of the gradient, whose values are far from ties
        return self.f.take(x, self.f.argsort(keys), -1)

    def join(self, x, shape):
        axis = self.rng.randrange(len(shape))
        others = [self.pick(lambda own: own[:axis] + own[axis + 1 :] == shape[:axis] + shape[axis + 1 :]) for _ in "ab"]
        parts = [x, *(y for y in others[: self.rng.randint(1, 2)] if len(self.f.shape(y)) == len(shape))]
        return self.f.concatenate(parts, axis)

    def scatter(self, x, shape):
        axis = self.rng.randrange(len(shape))
        order = self.f.argsort(self.values[1].reshape(-1)[: shape[axis]])[:: self.rng.choice([1, -2])]
        taken = self.f.take(self.pick(lambda other: other == shape), order[::-1], axis)
        return self.f.put(x, order, self.rng.choice([taken, self.rng.choice(self.numbers)]), axis)

    def triangle(self, x, shape):
        return self.rng.choice([self.f.triu, self.f.tril])(x, self.rng.randint(-1, 1)) if len(shape) > 1 else None

    def ramp(self, x, shape):
        return x + self.f.arange(shape[-1]) / shape[-1]

    def solve(self, x, shape):
        if len(shape) < 2:
            return None
        factor = self.f.cholesky(x @ x.mT / shape[-1] + self.f.eye(shape[-2]))
        is_lower = self.rng.random() < 0.5
        return self.f.solve_triangular(factor if is_lower else factor.mT, x, lower=is_lower)

    def of_shape(self, shape):
        """One of the latest values, made to fit."""
        size, x = math.prod(shape), self.pick()
        own = self.f.shape(x)
        if len(own) <= len(shape) and _fits(own, shape) and np.broadcast_shapes(own, shape) == shape:
            return x
        if math.prod(own) >= size:
            return (x if math.prod(own) == size else x.reshape(-1)[:size]).reshape(shape)
        return self.f.mean(x)


def random_rule(seed):
    def function(f, p, g, s):
        rng = random.Random(seed)
        shapes = {"a": _shape_of_size(rng, p.size), "b": (p.shape[0],) * 2, "c": (p.shape[0], 1)}
        for name, shape in shapes.items():
            s.init(**{name: 0.5}, shape=shape)
        s.init(rows=0.25, per="row")
        s.init(size=0.5, per="tensor")
        s.init(m=0.0)
        values = [p, g, s.rows, s.m, *(getattr(s, name) for name in shapes), g * s.rows]
        program = _Program(f, seed, values, [0.5, 1 / (1 + s.t), s.size])
        shapes |= {"rows": (*p.shape[:-1], 1), "m": p.shape}
        for name in rng.sample(sorted(shapes), 4):
            program.grow(rng.randrange(6))
            value = program.of_shape(shapes[name])
            setattr(s, name, np.tanh(value.reshape(f.shape(value)) if name == "rows" else value))
        s.size = program.numbers[-1]
        program.grow(rng.randrange(8))
        return p - np.tanh(program.of_shape(p.shape))

    return function
