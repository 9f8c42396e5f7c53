"""Writes tests/recorded_bits.json: a hash of all that each of these runs leaves behind, on each x86-64 vector width.

python tools/record_bits.py 'state/int8/*'

Only the cases that match a pattern are recorded again, so name just those whose bits are meant to change. The runs use
only public names, so any release can record the rules that it has. It needs a CPU with AVX-512.
"""

import fnmatch
import hashlib
import json
import math
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np

import fusedopt as fo
from fusedopt import rules

RECORD = Path(__file__).parents[1] / "tests" / "recorded_bits.json"
# The order of a sum follows the vector width, so each run pins the features.
FEATURES = ("sse2", "avx2,f16c", "avx512f,avx512bw,avx512dq,avx512vl")
SHAPES = {"weight": (9, 37), "other": (40, 5), "bias": (131,)}
LONG_SHAPES = {"weight": (64, 128), "other": (41, 101), "bias": (131,)}  # a small tensor's state is never int8
ODD_SHAPES = {"scalar": (), "stack": (2, 3, 5), "empty": (0, 3), "tiles": (300, 701), "bias": (70_001,)}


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
    shapes: dict = field(default_factory=lambda: SHAPES)
    sparse: bool = False
    order: str = "C"  # of the parameters alone
    once: dict = field(default_factory=dict)  # arguments of every third step
    steps: int = 12

    def gradient(self, name, step):
        """Each tensor misses other steps, so that their counts diverge."""
        shape, place = self.shapes[name], list(self.shapes).index(name)
        if place and (step + place) % (place + 3) == 1:
            return None
        if self.sparse and len(shape) == 2:
            indices = (_words(1 + 7 * step % 23, name, step, "rows") % shape[0]).astype(np.int64)
            return fo.Rows(indices, numbers((len(indices), shape[1]), self.dtype, name, step))
        grad = numbers(shape, self.dtype, name, step)
        if self.options.get("skip_nonfinite") and step == 4 and not place:
            grad.flat[-1] = np.inf
        return grad

    def digest(self, features):
        params = {name: np.array(numbers(s, self.dtype, name), order=self.order) for name, s in self.shapes.items()}
        total = hashlib.sha256()

        def add(tree):
            for name in sorted(tree):
                total.update(name.encode() + np.asarray(tree[name]).tobytes())

        with mock.patch.dict(os.environ, FUSEDOPT_CPU_FEATURES=features):
            opt = fo.Optimizer(params, self.rule, backend="llvm", **self.options)
            for step in range(self.steps):
                grads = {name: self.gradient(name, step) for name in params}
                report = opt.step(grads, **(self.once if step % 3 == 2 else {}))
                add({name: float(value) for name, value in report.items()})
            add(params)
            for name in params:
                add({slot: int(value) if slot.endswith("step") else value for slot, value in opt.state[name].items()})
            with opt.evaluating():
                add(params)
        return total.hexdigest()[:12]


def _rules():
    """Each rule as it comes, and then on its other branches."""
    for name in (*RELEASED, *LATER):
        if definition := getattr(rules, name, None):
            yield name, definition(*[rules.adam(lr=0.01)] * definition.wraps)
    decay = {"weight_decay": 0.1, "maximize": True}
    variants = [
        ("adadelta", decay),
        ("adafactor", {"eps": (1e-3, 0.5), "d": 1.5, **decay}),
        ("adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3, **decay}),
        ("adam", {"amsgrad": True, **decay}),
        ("adam", {"decoupled_weight_decay": True, **decay}),
        ("adamax", decay),
        ("adamw", {"amsgrad": True, "betas": (0.8, 0.5), **decay}),
        ("asgd", {"t0": 3, **decay}),
        ("keras_adam", {"amsgrad": True, "betas": (0.8, 0.5)}),
        ("lars", {"nesterov": True, "weight_decay": 0.1}),
        ("classical_momentum", {"nesterov": True}),
        ("nadam", decay),
        ("nadam", {"decoupled_weight_decay": True, **decay}),
        ("powerball", {"gamma": 0.7, "momentum": 0.9}),
        ("prodigy", {"use_bias_correction": True, "safeguard_warmup": True, "decouple": False, "weight_decay": 0.1}),
        ("prodigy", {"betas": (0.0, 0.99), "weight_decay": 0.1, "growth_rate": 1.2}),
        ("radam", decay),
        ("radam", {"decoupled_weight_decay": True, **decay}),
        ("rmsprop", {"centered": True, "momentum": 0.9, **decay}),
        ("rprop", {"maximize": True}),
        ("schedule_free_adamw", {"warmup_steps": 5, "r": 1.0, "weight_decay": 0.1}),
        ("sgd", {"momentum": 0.9, "dampening": 0.1, **decay}),
        ("sgd", {"nesterov": True, "momentum": 0.9}),
        ("sparse_adam", {"maximize": True}),
    ]
    variants += [(name, {"weight_decay": 0.1}) for name in DECAYING]
    for name, hyper in variants:
        yield f"{name}-{next(iter(hyper))}", getattr(rules, name)(**hyper)
    yield "penalize-l1", rules.penalize(rules.sgd(), l1=0.01, l2=0.1)
    yield "project-low", rules.project(rules.sgd(lr=0.1), low=-0.5, high=0.25)


RELEASED = """
    accumulate adabelief adadelta adafactor adagrad adam adamax adamw adan addsign ademamix asgd classical_momentum
    clip_by_global_norm clip_by_value decoupled_decay ema gradient_noise hold keras_adam lamb lars lion lookahead nadam
    novograd penalize powerball powersign prodigy project radam rmsprop rowwise_adagrad rprop schedule_free_adamw sgd
    sparse_adam windowgrad yogi
""".split()  # noqa: SIM905
LATER = (
    "adam_mini", "adaptive_clip", "adopt", "came", "cautious", "grokfast", "mars", "schedule_free_sgd", "sophia",
    "stable_adamw",
)  # fmt: skip
DECAYING = ("adabelief", "adan", "ademamix", "lamb", "lion", "novograd", "yogi")


def _cases():
    for name, rule in _rules():
        yield f"{'noise' if name == 'gradient_noise' else 'rule'}/{name}", Case(rule)
        if name in RELEASED and name != "gradient_noise":
            yield f"float64/{name}", Case(rule, "float64", shapes={"weight": (9, 37)})

    adamw, clipped = rules.adamw(), rules.clip_by_global_norm(rules.adamw())
    groups = {"bias": rules.sgd(lr=0.1, momentum=0.9), "other": rules.adamw(lr=lambda t: 0.1 / (1 + t)), "*": adamw}
    nest = rules.ema(rules.accumulate(rules.clip_by_global_norm(rules.lookahead(adamw, k=2), max_norm=3.0), k=3))
    yield "step/groups", Case(groups)
    yield "step/clipped-groups", Case({pattern: rules.clip_by_global_norm(rule) for pattern, rule in groups.items()})
    yield "step/nest", Case(nest, steps=20)
    yield "step/rate-by-name", Case(rules.adamw(lr={"bias": 0.1, "*": 0.01}))
    yield "step/scaled", Case(clipped, options={"skip_nonfinite": True}, once={"grad_scale": 3.0, "lr": 0.1})
    yield "step/zero-rate", Case(adamw, options={"zero_grads": True}, once={"lr": 0.0})
    for name, rule in {"clipped": clipped, "adafactor": rules.adafactor(), "lamb": rules.lamb()}.items():
        yield f"step/odd-shapes-{name}", Case(rule, shapes=ODD_SHAPES, steps=3)
        yield f"step/fortran-{name}", Case(rule, order="F")
    for name in ("sgd", "adagrad", "sparse_adam", "rowwise_adagrad"):
        yield f"sparse/{name}", Case(getattr(rules, name)(), sparse=True)
    yield "sparse/clipped", Case(clipped, sparse=True)

    for dtype in ("bfloat16", "float16"):
        for rounding in ("nearest", "kahan", "master", "stochastic", "residual"):
            yield f"rounding/{rounding}/{dtype}", Case(adamw, dtype, {"rounding": rounding, "seed": 7})
    yield "rounding/kahan/float32", Case(adamw, options={"rounding": "kahan"})
    yield "rounding/stochastic/sparse", Case(rules.adagrad(), "bfloat16", {"rounding": "stochastic"}, sparse=True)
    yield "state/float64/adamw", Case(adamw, options={"state_dtype": "float64"})
    yield "state/float32/adamw", Case(adamw, "float64", {"state_dtype": "float32"})
    for state in ("bfloat16", "int8", "int4"):
        for name, rule in {"adamw": adamw, "lion": rules.lion(), "ema": rules.ema(rules.sgd(momentum=0.9))}.items():
            yield f"state/{state}/{name}", Case(rule, options={"state_dtype": state}, shapes=LONG_SHAPES)
        both = {"state_dtype": state, "rounding": "stochastic"}
        yield f"state/{state}/stochastic", Case(adamw, "bfloat16", both, LONG_SHAPES)


CASES = dict(_cases())


def main(patterns):
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    chosen = [name for name in CASES if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]
    if not chosen:
        sys.exit(f"No case matches. {__doc__}")
    for name in chosen:
        digests = [CASES[name].digest(features) for features in FEATURES]
        if digests != record.get(name):
            print("changed" if name in record else "new", name)
        record[name] = digests
    lines = [f"  {json.dumps(name)}: {json.dumps(digests)}" for name, digests in record.items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
