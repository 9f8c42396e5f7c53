"""Measure what narrow storage costs in loss, and how well the rules over matrices train.

    python tools/quality.py --json runs.json --charts docs    # makes the runs that the file lacks
    python tools/quality.py --json runs.json "Lion*int4*"     # makes only those runs, anew
    python tools/quality.py --json runs.json --charts docs --ranking    # each rule over matrices at its best rate

A run is named "RULE: STORAGE: seed N". The language model's text is Python's own language reference. A seed fixes the
start and the gradients' noise, so two runs with one seed differ only by their optimizers.
"""

import argparse
import itertools
import json
import math
import sys
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import matplotlib
import numpy as np
import pytorch_optimizer
import torch
from bench import ranking
from bench.language_model import BATCH, HIDDEN, first_weights, loss, rate, windows
from bench.storage import STORAGE
from matplotlib.figure import Figure
from narrow_state import belief

import fusedopt as fo
import fusedopt.torch as ft

STEPS, EVALUATIONS = 1200, 10

BASELINE, REFERENCE = "float32", "reference"
DROP_IN = "bfloat16, no options"  # torch's class with only the import changed
GOALS = {"bfloat16, residual, int8 state": 0.002, "bfloat16, stochastic, int4 state": 0.01}  # above float32's loss
MUON = {"lr": 2e-3, "adjust_lr_fn": "match_rms_adamw"}
VARIANTS = {
    "AdamW": [*STORAGE, DROP_IN],
    "Lion": [BASELINE, *GOALS],
    "Muon": [BASELINE, *GOALS, REFERENCE],
    "SOAP": [BASELINE, REFERENCE],
}

QUADRATIC_SHAPE, QUADRATIC_STEPS, QUADRATIC_RATE = (128, 64), 2000, 0.01
NOISES = (1.0, 0.1, 0.01)
NARROW_STATE = ("bfloat16", "int8", "int4")
QUADRATIC_RULES = {
    "Adam": fo.rules.adam(lr=QUADRATIC_RATE),
    "Adam, beta1 = 0.99": fo.rules.adam(lr=QUADRATIC_RATE, betas=(0.99, 0.999)),
    "own rule": belief(lr=QUADRATIC_RATE),
}


def quadratic_error(rule, noise, state_dtype, seed):
    """The mean loss over the last tenth of the steps. The curvatures are shuffled, so each block meets them all."""
    rng = np.random.default_rng(seed)
    curvature = rng.permutation(np.geomspace(0.01, 10, math.prod(QUADRATIC_SHAPE), dtype=np.float32))
    curvature = curvature.reshape(QUADRATIC_SHAPE)
    p = np.ones_like(curvature)
    opt = fo.Optimizer(p, rule, state_dtype=state_dtype, seed=seed, threads=1)
    losses = []
    for _ in range(QUADRATIC_STEPS):
        opt.step(curvature * p + noise * rng.standard_normal(p.shape, np.float32))
        losses.append((curvature * p**2).mean(dtype=np.float64) / 2)
    return float(np.mean(losses[-QUADRATIC_STEPS // 10 :]))


def optimizers(rule, variant, params, seed):
    """Muon takes the hidden matrices and AdamW the rest. SOAP's rate is its default, and the others' are usual ones."""
    hidden = [param for name, param in params.items() if name.startswith(HIDDEN)]
    rest = [param for name, param in params.items() if not name.startswith(HIDDEN)]
    if (rule, variant) == ("Muon", REFERENCE):
        return [torch.optim.Muon(hidden, **MUON), torch.optim.AdamW(rest)]
    if (rule, variant) == ("SOAP", REFERENCE):
        return [pytorch_optimizer.SOAP(hidden + rest)]
    if variant == DROP_IN:
        return [ft.AdamW(hidden + rest)]
    groups, main = {
        "AdamW": (hidden + rest, fo.rules.adamw()),
        "Lion": (hidden + rest, fo.rules.lion(lr=3e-4, weight_decay=0.03)),
        "Muon": ([{"params": hidden, "rule": fo.rules.muon(**MUON)}, {"params": rest}], fo.rules.adamw()),
        "SOAP": (hidden + rest, fo.rules.soap()),
    }[rule]
    return [ft.Optimizer(groups, main, seed=seed, **STORAGE[variant].options)]


def train(rule, variant, seed):
    """The held-out loss at even intervals. Gradients are computed in float32, and rounded to the weights' dtype."""
    rng, (training, held_out) = np.random.default_rng(seed), windows()
    dtype = torch.bfloat16 if variant.startswith("bfloat16") else torch.float32
    params = {name: torch.tensor(w, dtype=dtype, requires_grad=True) for name, w in first_weights(rng).items()}
    schedule = partial(rate, steps=STEPS)
    schedulers = [torch.optim.lr_scheduler.LambdaLR(opt, schedule) for opt in optimizers(rule, variant, params, seed)]

    def loss_on(batch):
        return loss({name: param.float() for name, param in params.items()}, batch)

    curve = []
    for _ in range(EVALUATIONS):
        for _ in range(STEPS // EVALUATIONS):
            loss_on(training[rng.integers(len(training), size=BATCH)]).backward()
            for scheduler in schedulers:
                scheduler.optimizer.step()
                scheduler.optimizer.zero_grad()
                scheduler.step()
        with torch.no_grad():
            curve.append(loss_on(held_out).item())
    return curve


def experiments():
    """Each one's name, and its function of a seed."""
    for (title, rule), noise in itertools.product(QUADRATIC_RULES.items(), NOISES):
        for state_dtype in (BASELINE, *NARROW_STATE):
            yield (
                f"quadratic, {title}, noise {noise:g}: {state_dtype}",
                partial(quadratic_error, rule, noise, state_dtype),
            )
    for rule, variants in VARIANTS.items():
        for variant in variants:
            yield f"{rule}: {variant}", partial(train, rule, variant)


def print_quadratic(results):
    print("| Rule | Noise | float32 error | bfloat16 state | int8 state | int4 state |\n|---|---|---|---|---|---|")
    for title, noise in itertools.product(QUADRATIC_RULES, NOISES):
        exact, *narrow = (
            results[f"quadratic, {title}, noise {noise:g}: {state_dtype}"].mean()
            for state_dtype in (BASELINE, *NARROW_STATE)
        )
        print(f"| {title} | {noise:g} | {exact:.2e} | {' | '.join(f'{error / exact:.2f}x' for error in narrow)} |")


def print_language_model(results):
    print("| Rule | Storage | Final loss | Against float32 | Seed by seed | Goal |\n|---|---|---|---|---|---|")
    for rule, variants in VARIANTS.items():
        for variant in variants:
            final, exact = (results[f"{rule}: {each}"][:, -1] for each in (variant, BASELINE))
            excess, goal = final.mean() / exact.mean() - 1, (GOALS | {DROP_IN: 0.002}).get(variant)
            seeds = [f"{x:.4f}" for x in final] if variant == BASELINE else [f"{x:+.2%}" for x in final / exact - 1]
            verdict = f"{goal:.1%}: {'met' if excess <= goal else 'missed'}" if goal else ""
            print(f"| {rule} | {variant} | {final.mean():.4f} | {excess:+.2%} | {', '.join(seeds)} | {verdict} |")


def draw_storage(results, path):
    """The loss in float32, and for each rule how far narrow storage is from that."""
    figure = Figure(figsize=(9, 6), layout="constrained")
    absolute, *panels = figure.subplots(2, 2).flat
    for panel in panels[1:]:
        panel.sharey(panels[0])
    at = np.arange(1, EVALUATIONS + 1) * (STEPS // EVALUATIONS)
    for panel, rule, style in zip(panels, ("AdamW", "Lion", "Muon"), ("-", "--", ":"), strict=True):
        exact = results[f"{rule}: {BASELINE}"]
        absolute.plot(at, exact.mean(axis=0), style, color="black", label=rule)
        for variant, color in zip(GOALS, ("C0", "C1"), strict=True):
            excess = 100 * (results[f"{rule}: {variant}"] / exact - 1)
            panel.plot(at, excess.mean(axis=0), color=color, label=variant)
            panel.fill_between(at, excess.min(axis=0), excess.max(axis=0), color=color, alpha=0.15, linewidth=0)
        panel.axhline(0, color="black", linewidth=0.8)
        panel.set(title=f"{rule}, against float32", xlabel="step", ylabel="% more loss")
    absolute.set(title="Held-out loss in float32", xlabel="step", ylabel="nats a character")
    absolute.legend(frameon=False)
    title = "The mean of the seeds, and their range"
    figure.legend(handles=panels[0].lines[:2], title=title, loc="outside lower center", ncols=2, frameon=False)
    save(figure, path)


def save(figure, path):
    """The same figures give the same file."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fusedopt"}):
        figure.savefig(path, metadata={"Date": None})


def rank(args, done):
    """The table and the chart of the rules over matrices. It makes the runs that `done` lacks."""

    def run(rule, lr, seed):
        if (name := f"{rule}: rate {lr:g}: seed {seed}") not in done:
            done[name] = ranking.train(rule, lr, seed)
            note(args, done, name, done[name]["loss"][-1])
        return done[name]

    results = ranking.results(run, args.seeds)
    print(ranking.table(results))
    if args.charts:
        save(ranking.chart(results), args.charts / "matrices.svg")


def note(args, done, name, final):
    print(f"{name}: {final:.5g}", file=sys.stderr)
    if args.json:
        args.json.write_text(json.dumps(done, indent=1) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="make only the runs that match, anew")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="the file that keeps finished runs")
    parser.add_argument("--charts", type=Path, help="the folder to draw quality.svg or matrices.svg in")
    parser.add_argument("--ranking", action="store_true", help="rank the rules over matrices, in place of the rest")
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("it takes at least one seed")
    if args.ranking and args.patterns:
        parser.error("--ranking takes no pattern. To make one of its runs anew, delete it from the --json file.")
    runs = {f"{name}: seed {n}": partial(run, n) for name, run in experiments() for n in range(args.seeds)}
    done = json.loads(args.json.read_bytes()) if args.json and args.json.exists() else {}
    matches = {pattern: [name for name in runs if fnmatchcase(name, pattern)] for pattern in args.patterns}
    for pattern in (pattern for pattern, names in matches.items() if not names):
        parser.error(f"no run matches {pattern!r}. One is called {list(runs)[-1]!r}.")

    torch.set_num_threads(1)
    if args.ranking:
        rank(args, done)
        return
    for name in dict.fromkeys(itertools.chain(*matches.values())) or [name for name in runs if name not in done]:
        done[name] = runs[name]()
        note(args, done, name, np.ravel(done[name])[-1])

    if missing := runs.keys() - done.keys():
        print(f"The tables need {len(missing)} more runs.")
        return
    results = {name: np.array([done[f"{name}: seed {n}"] for n in range(args.seeds)]) for name, _ in experiments()}
    print_quadratic(results)
    print()
    print_language_model(results)
    if args.charts:
        draw_storage(results, args.charts / "quality.svg")


if __name__ == "__main__":
    main()
