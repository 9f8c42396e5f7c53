"""Run every built-in rule, and a few others, in each narrow format on hard problems, and compare with float32.

    python tools/narrow_state.py            # all of them, in about three minutes of one core
    python tools/narrow_state.py 'ada*'     # the rules that match

Each problem is a noisy quadratic. A cell is one rule, format and problem. It is past the bound if its final error is
over 2 times float32's (5 times for int4), or its largest single move over 5 times. The exit status is 1 if any is.
"""

import argparse
import sys
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

import numpy as np

import fusedopt as fo
from fusedopt import rules

SHAPE, STEPS, RATE, NOISE = (64, 64), 1000, 0.01, 0.3
ERROR_BOUNDS, MOVE_BOUND = {"bfloat16": 2, "int8": 2, "int4": 5}, 5
PROBLEMS = ("heavy tails", "rare rows", "uneven columns", "shrinking gradients")


@fo.rule
def belief(p, g, s, *, lr):
    """A signed, a positive and a negative slot."""
    s.fast = 0.8 * s.fast + 0.2 * g
    s.surprise = 0.995 * s.surprise + 0.005 * (g - s.fast) ** 2
    s.low = fo.minimum(0.99 * s.low, -abs(g))
    return p - lr * s.fast / (fo.sqrt(s.surprise) - 0.1 * s.low + 1e-12)


@fo.rule
def deviation(p, g, s, *, lr):
    """Divides by a standard deviation, from a mean and a mean square."""
    s.a = 0.98 * s.a + 0.02 * g
    s.b = 0.98 * s.b + 0.02 * g * g
    return p - lr * g * (abs(s.b + -(s.a * s.a)) + 1e-20) ** -0.5


@fo.rule
def mean_size(p, g, s, *, lr):
    """Adam with a mean magnitude in place of the root mean square."""
    s.top = fo.lerp(s.top, g, 0.1)
    s.bottom = fo.lerp(s.bottom, abs(g), fo.maximum(0.01, 1 / s.t))
    return p - lr * s.top / (s.bottom + 1e-12)


@fo.rule
def dual_average(p, g, s, *, lr):
    """Dual averaging: the weights are a function of the sum of all gradients."""
    s.init(start=p)
    s.total += g
    s.squares += g**2
    return s.start - 30 * lr * s.total / (fo.sqrt(s.squares) + 1e-12)


def _rules():
    rates = {"adadelta": 1.0, "adagrad": 0.1, "rowwise_adagrad": 0.1, "lars": 3.0, "novograd": 0.05, "prodigy": 1.0}
    rates |= {"lion": 0.003, "sophia": 0.003, "muon": 0.05, "normuon": 0.05, "schedule_free_sgd": 0.1}
    rates |= {"dion2": 0.1, "scion": 0.05, "splus": 0.3, "prodigy_plus": 1.0}
    for name in rules.__all__:
        definition = getattr(rules, name)
        yield name, definition(rules.adam(lr=RATE)) if definition.wraps else definition(lr=rates.get(name, RATE))
    yield "adam, amsgrad", rules.adam(lr=RATE, amsgrad=True)
    yield "adam, beta1 = 0.99", rules.adam(lr=RATE, betas=(0.99, 0.999))
    yield "rmsprop, centered", rules.rmsprop(lr=RATE, centered=True)
    yield "rmsprop, momentum", rules.rmsprop(lr=RATE / 10, momentum=0.9)
    yield "sgd, momentum", rules.sgd(lr=RATE, momentum=0.9)
    yield "powerball, momentum", rules.powerball(lr=RATE / 3, momentum=0.9)
    for own in (belief, deviation, mean_size, dual_average):
        yield own.name, own(lr=RATE)


RULES = dict(_rules())


@cache
def problem(name, seed):
    """The first weights, the curvatures, and each step's noise and factor on the gradient. The minimum is at zero."""
    rng = np.random.default_rng(seed)
    start, curvature = rng.normal(size=SHAPE), rng.uniform(0.3, 3, SHAPE)
    noise = rng.standard_t(2, (STEPS, *SHAPE)) if name == "heavy tails" else rng.normal(size=(STEPS, *SHAPE))
    factors = np.ones((STEPS, 1, 1))
    if name == "rare rows":
        factors = rng.random((STEPS, SHAPE[0], 1)) < 1 / np.geomspace(20, 500, SHAPE[0])[:, None]
    elif name == "uneven columns":
        factors = factors * rng.permutation(np.geomspace(1e-6, 1, SHAPE[1]))
    elif name == "shrinking gradients":
        factors[STEPS // 2 :] = 1e-3
    return tuple(np.float32(each) for each in (start, curvature, NOISE * noise, factors))


class Outcome(NamedTuple):
    error: float  # the mean square of the weights over the last tenth of the steps
    move: float  # the largest of any weight in one step


@cache
def run(rule, name, state_dtype, seed=0):
    start, curvature, noises, factors = problem(name, seed)
    p, errors, moves = start.copy(), [], []
    opt = fo.Optimizer(p, RULES[rule], state_dtype=state_dtype, seed=seed, threads=1)
    for step, (noise, factor) in enumerate(zip(noises, factors, strict=True)):
        before = p.copy()
        opt.step(factor * (curvature * p + noise))
        moves.append(abs(p - before).max())
        if step >= STEPS * 0.9:
            errors.append(np.mean(p**2, dtype=np.float64))
    return Outcome(np.mean(errors), np.max(moves))


def ratios(rule, name, state_dtype, seed=0):
    """Of the error and of the largest move, to float32's."""
    narrow, wide = (run(rule, name, each, seed) for each in (state_dtype, "float32"))
    return Outcome(*np.divide(narrow, wide))


def is_within(found, state_dtype):
    return found.error <= ERROR_BOUNDS[state_dtype] and found.move <= MOVE_BOUND


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", default=["*"], help="run only the rules that match")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    chosen = [rule for rule in RULES if any(fnmatchcase(rule, pattern) for pattern in args.patterns)]
    if not chosen:
        parser.error(f"no rule matches. There are: {'; '.join(RULES)}.")
    print(f"Error and largest move, as multiples of float32's, for: {', '.join(PROBLEMS)}. ! is past the bound.")
    past = 0
    for rule in chosen:
        for state_dtype in ERROR_BOUNDS:
            row = [ratios(rule, name, state_dtype, args.seed) for name in PROBLEMS]
            marks = [" " if is_within(found, state_dtype) else "!" for found in row]
            cells = (f"{found.error:8.2f} {found.move:6.2f}{mark}" for found, mark in zip(row, marks, strict=True))
            print(f"{rule:22}{state_dtype:9}", *cells, flush=True)
            past += marks.count("!")
    print(f"{past} of {len(chosen) * len(ERROR_BOUNDS) * len(PROBLEMS)} cells are past the bound.")
    return int(past > 0)


if __name__ == "__main__":
    sys.exit(main())
