"""Ranks the rules over matrices by the loss that each reaches on the small language model, at its best rate."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

import fusedopt as fo
import fusedopt.torch as ft

from .language_model import BATCH, HEADS, HIDDEN, first_weights, loss, rate, windows

STEPS, EVALUATIONS = 500, 10
TIMED = 200  # the last steps, by which every branch of a rule has been compiled
RATES = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
OTHER_RATE = 0.01  # AdamW's, for the tensors that are not hidden matrices
RANK = 16

Run = dict[str, Any]  # "loss" at even intervals, and the CPU seconds of one step in the "model" and the "optimizer"

# Each rule, and the rate at which its search starts.
RULES: dict[str, tuple[Callable[..., Any], float]] = {
    "adamw": (fo.rules.adamw, 3e-3),
    "muon": (fo.rules.muon, 0.03),
    "muon, Polar Express": (partial(fo.rules.muon, ns_coefficients="polar_express"), 0.03),
    "muon, split by head": (partial(fo.rules.muon, split={"qkv*": 3 * HEADS, "*": None}), 0.01),
    "hyperball(muon)": (lambda **options: fo.rules.hyperball(fo.rules.muon(**options)), 0.03),
    "normuon": (fo.rules.normuon, 0.03),
    "dion2": (fo.rules.dion2, 0.03),
    "scion": (fo.rules.scion, 0.03),
    "shampoo": (fo.rules.shampoo, 3e-3),
    "soap": (fo.rules.soap, 0.01),
    "kl_soap": (fo.rules.kl_soap, 0.01),
    "splus": (fo.rules.splus, 0.1),
    "psgd_kron": (fo.rules.psgd_kron, 3e-3),
    "galore": (partial(fo.rules.galore, rank=RANK), 0.03),
    "apollo(adamw)": (lambda **options: fo.rules.apollo(fo.rules.adamw(**options), rank=RANK), 0.03),
}

# The rules that share a row of the chart, beside AdamW and Muon.
FAMILIES = {
    "Options of Muon": ("muon, Polar Express", "muon, split by head", "hyperball(muon)"),
    "Muon's relatives": ("normuon", "scion", "dion2"),
    "Shampoo and SOAP": ("shampoo", "soap", "kl_soap"),
    "Other preconditioners, and low rank": ("splus", "psgd_kron", "galore", "apollo(adamw)"),
}


class Result(NamedTuple):
    finals: dict[float, float]  # the first seed's loss at each of three rates, of which the middle one is the best
    curve: np.ndarray  # at that rate, as a mean of the seeds
    optimizer: float  # the CPU seconds of its step
    model: float  # and those of the forward and backward passes, which are the same for all rules


def train(rule: str, lr: float, seed: int) -> Run:
    """The rule steps the hidden matrices, which have a row for each output, as `torch.nn.Linear`'s do."""
    rng, (training, held_out) = np.random.default_rng(seed), windows()
    weights = {name: torch.tensor(w, dtype=torch.float32) for name, w in first_weights(rng).items()}
    hidden = {name: w.T.contiguous().requires_grad_() for name, w in weights.items() if name.startswith(HIDDEN)}
    rest = {name: w.requires_grad_() for name, w in weights.items() if name not in hidden}
    groups = [
        {"params": list(hidden.items()), "rule": RULES[rule][0](lr=lr, weight_decay=0.0)},
        {"params": list(rest.items())},
    ]
    optimizer = ft.Optimizer(groups, fo.rules.adamw(lr=OTHER_RATE, weight_decay=0.0), seed=seed)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(rate, steps=STEPS))

    def loss_on(batch: torch.Tensor) -> torch.Tensor:
        return loss(rest | {name: w.T for name, w in hidden.items()}, batch)

    curve, times = [], []
    for step in range(1, STEPS + 1):
        start = time.thread_time()
        loss_on(training[rng.integers(len(training), size=BATCH)]).backward()
        middle = time.thread_time()
        optimizer.step()
        times.append((middle - start, time.thread_time() - middle))
        optimizer.zero_grad()
        scheduler.step()
        if step % (STEPS // EVALUATIONS) == 0:
            with torch.no_grad():
                curve.append(loss_on(held_out).item())
    in_model, in_optimizer = np.mean(times[-TIMED:], axis=0)
    return {"loss": curve, "model": in_model, "optimizer": in_optimizer}


def three_rates(rule: str, run: Callable[[str, float, int], Run]) -> tuple[float, ...]:
    """Neighbouring rates, of which the middle one is the best on the first seed. They move until it is."""
    at = RATES.index(RULES[rule][1])
    while 0 < at < len(RATES) - 1:
        finals = np.nan_to_num([run(rule, lr, 0)["loss"][-1] for lr in RATES[at - 1 : at + 2]], nan=np.inf)
        if finals[1] == finals.min():
            return RATES[at - 1 : at + 2]
        at += int(finals.argmin()) - 1
    raise ValueError(f"the best rate of {rule} may lie beyond {RATES[at]}. Add to RATES.")


def results(run: Callable[[str, float, int], Run], seeds: int) -> dict[str, Result]:
    """A busy machine slows the model and the optimizer alike, so a rule's time is taken as a share of the model's."""
    rates = {rule: three_rates(rule, run) for rule in RULES}
    searches = {rule: {lr: run(rule, lr, 0) for lr in own} for rule, own in rates.items()}
    model = float(np.median([each["model"] for own in searches.values() for each in own.values()]))
    return {
        rule: Result(
            {lr: each["loss"][-1] for lr, each in own.items()},
            np.mean([run(rule, rates[rule][1], seed)["loss"] for seed in range(seeds)], axis=0),
            model * float(np.median([each["optimizer"] / each["model"] for each in own.values()])),
            model,
        )
        for rule, own in searches.items()
    }


def table(found: dict[str, Result]) -> str:
    lines = ["| Rule | Best rate | Final loss | At the next lower rate | At the next higher | Step, ms |"]
    lines.append("|---|--:|--:|--:|--:|--:|")
    for rule, result in sorted(found.items(), key=lambda item: item[1].curve[-1]):
        (_, lower), (best, _), (_, higher) = result.finals.items()
        losses = " | ".join(f"{x:.3f}" for x in (result.curve[-1], lower, higher))
        name, comma, option = rule.partition(",")
        lines.append(f"| `{name}`{comma}{option} | {best:g} | {losses} | {1e3 * result.optimizer:.1f} |")
    return "\n".join([*lines, f"\nThe forward and backward passes take {1e3 * found['adamw'].model:.1f} ms."])


def chart(found: dict[str, Result]) -> Figure:
    figure = Figure(figsize=(9, 2.7 * len(FAMILIES)), layout="constrained")
    figure.get_layout_engine().set(rect=(0, 0, 0.97, 1))  # a browser's font may make the legends wider
    steps = np.arange(1, EVALUATIONS + 1) * (STEPS // EVALUATIONS)
    rows = figure.subplots(len(FAMILIES), 2, sharey=True)
    for (by_steps, by_time), (title, rules) in zip(rows, FAMILIES.items(), strict=True):
        looks = {"adamw": {"color": "gray", "linestyle": ":"}, "muon": {"color": "black", "linestyle": "--"}}
        for rule, look in (looks | {rule: {"color": f"C{n}"} for n, rule in enumerate(rules)}).items():
            result = found[rule]
            by_steps.plot(steps, result.curve, label=rule, **look)
            by_time.plot(steps * (result.model + result.optimizer), result.curve, **look)
        by_steps.set_title(title, loc="left")
        by_steps.set(xlabel="step", ylabel="held-out loss, nats")
        by_time.set(xlabel="CPU seconds of one thread", xlim=(0, None))
        by_time.legend(handles=by_steps.lines[:], frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return figure
