"""Every element-wise rule and wrapper on GPT-2 small's shapes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import fusedopt as fo

from .dense import GPT2, NOISE
from .entrants import COMPILED, DEFAULT, FUSED, OPTAX, bytes_per_element, optax_jit, ours, torch_like, torch_optim
from .models import count
from .movers import MOVER, host_mover
from .race import OURS, Entrant, Figure, race

SEVERAL_PASSES = (
    "adafactor", "adam_mini", "adaptive_clip", "came", "cautious", "clip_by_global_norm", "lamb", "lars", "mars",
    "novograd", "prodigy", "rowwise_adagrad", "stable_adamw", "clip_by_running_norm", "hyperball", "prodigy_plus",
)  # fmt: skip
# Bound by products, not by the bytes that they move.
MATRIX_RULES = [name for name in fo.rules.__all__ if ".matrix_" in getattr(fo.rules, name).__module__]


def one_pass() -> Iterator[Figure]:
    """A wrapper goes around AdamW. Rules of several passes are listed too, with no goal."""
    rules = {name: _built_in(name) for name in fo.rules.__all__ if name not in MATRIX_RULES}
    rules["powerball(gamma=0.7)"] = fo.rules.powerball(gamma=0.7)  # the default is a square root
    for name, rule in rules.items():
        makers = {OURS: partial(ours, GPT2, rule), MOVER: partial(host_mover, count(GPT2), bytes_per_element(rule))}
        if name in ("accumulate", "lookahead"):  # their steps differ, so time whole cycles
            makers = {label: partial(_cycles, make, 2 if name == "accumulate" else 5) for label, make in makers.items()}
        yield race(f"{name}, GPT-2 small", makers, 1.5).figure(MOVER, None if name in SEVERAL_PASSES else 0.9)


def _built_in(name: str) -> Any:
    definition = getattr(fo.rules, name)
    hyper = {"hold": {"steps": 0}, "project": {"low": -1.0, "high": 1.0}}.get(name, {})
    return definition(*[fo.rules.adamw()] * definition.wraps, **hyper)


def _cycles(make: Any, steps: int) -> Entrant:
    entrant = make()
    return Entrant(lambda: [entrant.step() for _ in range(steps)], traffic=entrant.traffic * steps)


def against_torch() -> Iterator[Figure]:
    import torch

    clipped = "clip_grad_norm_, then torch fused"
    makers = {
        OURS: partial(ours, GPT2, fo.rules.clip_by_global_norm(fo.rules.adamw())),
        clipped: partial(torch_like, GPT2, partial(torch.optim.AdamW, fused=True), clip=1.0),
    }
    yield race("clip_by_global_norm(adamw), GPT-2 small", makers, 5).figure(clipped, 1.5)

    for name in ("RMSprop", "NAdam", "RAdam", "Adamax", "Adadelta"):
        rule = _built_in(name.lower())
        makers = {
            OURS: partial(ours, GPT2, rule),
            DEFAULT: partial(torch_optim, GPT2, name),
            COMPILED: partial(torch_optim, GPT2, name, compiled=True),
            MOVER: partial(host_mover, count(GPT2), bytes_per_element(rule)),
        }
        outcome = race(f"{name}, GPT-2 small", makers)
        yield outcome.figure(DEFAULT, min(3, outcome.milliseconds[DEFAULT] / outcome.milliseconds[MOVER]))
        yield outcome.figure(COMPILED, 1.1)

    for name, hyper, peer, goal in [
        ("Adafactor", {}, DEFAULT, 4),
        ("ASGD", {}, DEFAULT, NOISE),
        ("Rprop", {}, DEFAULT, NOISE),
        ("SGD", {"momentum": 0.9}, FUSED, NOISE),
        ("Adagrad", {}, FUSED, NOISE),
        ("Adam", {}, FUSED, NOISE),
    ]:
        makers = {
            OURS: partial(ours, GPT2, getattr(fo.rules, name.lower())(**hyper)),
            peer: partial(torch_optim, GPT2, name, **hyper, **({"fused": True} if peer == FUSED else {})),
        }
        yield race(f"{name}, GPT-2 small", makers, 2).figure(peer, goal)


def against_others() -> Iterator[Figure]:
    def schedulefree() -> Entrant:
        from schedulefree import AdamWScheduleFree

        return torch_like(GPT2, AdamWScheduleFree, overwrites=True)

    def prodigyopt() -> Entrant:
        from prodigyopt import Prodigy

        return torch_like(GPT2, Prodigy)

    for name, peer, make in [
        ("lamb", OPTAX, partial(optax_jit, GPT2, "lamb", learning_rate=1e-3)),
        ("lion", OPTAX, partial(optax_jit, GPT2, "lion", learning_rate=1e-4, weight_decay=0.0)),
        ("schedule_free_adamw", "schedulefree", schedulefree),
        ("prodigy", "prodigyopt", prodigyopt),
    ]:
        makers = {OURS: partial(ours, GPT2, _built_in(name)), peer: make}
        yield race(f"{name}, GPT-2 small", makers, tolerance=0.02).figure(peer, 1)
