"""Writes tests/recorded_bits.json: a hash of the weights and state that each format, rounding and kind of noise gives.

python tools/record_bits.py 'state/int8/*'

Checkpoints depend on these bits. Only the cases that match a pattern are recorded again, so name just those whose bits
are meant to change. The rules are this file's own, so a change to a built-in rule changes nothing here.
"""

import fnmatch
import hashlib
import json
import math
import sys
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np

import fusedopt as fo

RECORD = Path(__file__).parents[1] / "tests" / "recorded_bits.json"
SHAPES = {"weight": (64, 128), "other": (41, 101), "bias": (131,)}  # a small tensor's state is never int8
STEPS = 12


@fo.rule
def moments(p, g, s):
    """One slot with signs, and one that must not round to zero."""
    s.first = 0.9 * s.first + 0.1 * g
    s.second = 0.99 * s.second + 0.01 * g**2
    return p - 0.001 * s.first / (fo.sqrt(s.second) + 1e-8)


@fo.rule
def noisy(p, g, s):
    return p - 0.01 * (g + fo.normal()) * fo.uniform()


def numbers(shape, dtype, *key):
    """Values within 2 of zero, over eight binades. Each step of this is exact, or rounds as IEEE 754 says."""
    words = _words(math.prod(shape), *key)
    values = np.ldexp((words >> 11).astype(np.float64) - 2.0**52, -51 - (words & 7).astype(np.int32))
    return values.reshape(shape).astype("float64" if dtype == "float64" else "float32").astype(dtype)


def _words(count, *key):
    return np.frombuffer(hashlib.shake_128(repr(key).encode()).digest(8 * count), "<u8")


@dataclass
class Case:
    rule: object
    dtype: str = "float32"
    options: dict = field(default_factory=dict)
    sparse: bool = False

    def gradient(self, name, step):
        """Each tensor misses other steps, so that their counts diverge."""
        shape, place = SHAPES[name], list(SHAPES).index(name)
        if place and (step + place) % (place + 3) == 1:
            return None
        if self.sparse and len(shape) == 2:
            indices = (_words(1 + 7 * step % 23, name, step, "rows") % shape[0]).astype(np.int64)
            return fo.Rows(indices, numbers((len(indices), shape[1]), self.dtype, name, step))
        return numbers(shape, self.dtype, name, step)

    def digest(self):
        params = {name: numbers(shape, self.dtype, name) for name, shape in SHAPES.items()}
        opt = fo.Optimizer(params, self.rule(), backend="llvm", seed=7, **self.options)
        for step in range(STEPS):
            opt.step({name: self.gradient(name, step) for name in params})
        total = hashlib.sha256()
        for tree in (params, *(opt.state[name] for name in params)):
            for name in sorted(tree.keys() - {"step"}):
                total.update(name.encode() + np.asarray(tree[name]).tobytes())
        return total.hexdigest()[:12]


def _cases():
    for dtype in ("float32", "float64"):
        yield f"noise/{dtype}", Case(noisy, dtype)
    for dtype in ("bfloat16", "float16"):
        for rounding in ("nearest", "kahan", "master", "stochastic", "residual"):
            yield f"rounding/{rounding}/{dtype}", Case(moments, dtype, {"rounding": rounding})
    yield "rounding/stochastic/sparse", Case(moments, "bfloat16", {"rounding": "stochastic"}, sparse=True)
    yield "state/float64/float32", Case(moments, "float32", {"state_dtype": "float64"})
    yield "state/float32/float64", Case(moments, "float64", {"state_dtype": "float32"})
    for state in ("bfloat16", "int8", "int4", "int4_unscaled"):
        options = {"state_dtype": {"*/first": state, "*/second": state}, "rounding": "stochastic"}
        for dtype in ("float32", "bfloat16"):
            yield f"state/{state}/{dtype}", Case(moments, dtype, options)


CASES = dict(_cases())


def main(patterns):
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    chosen = [name for name in CASES if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]
    if not chosen:
        sys.exit(f"No case matches. {__doc__}")
    for name in chosen:
        if (digest := CASES[name].digest()) != record.get(name):
            print("changed" if name in record else "new", name)
        record[name] = digest
    RECORD.write_text(json.dumps({name: record[name] for name in CASES if name in record}, indent=2) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
