"""Measure what narrow storage costs in loss, and whether Muon and SOAP train as their references do.

    python tools/quality.py --json runs.json --charts docs    # makes the runs that the file lacks
    python tools/quality.py --json runs.json "Lion*int4*"     # makes only those runs, anew

A run is named "RULE: STORAGE: seed N". The language model's text is Python's own language reference. A seed fixes the
start and the gradients' noise, so two runs with one seed differ only by their optimizers.
"""

import argparse
import itertools
import json
import math
import sys
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib
import numpy as np
import pytorch_optimizer
import torch
from bench.storage import STORAGE
from matplotlib.figure import Figure
from torch.nn import functional

import fusedopt as fo
import fusedopt.torch as ft

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 64, 4, 2, 32, 16
VOCABULARY = 128
HIDDEN = ("qkv", "mix", "up", "down")
STEPS, EVALUATIONS, EVALUATION_WINDOWS = 1200, 10, 512

BASELINE, REFERENCE = "float32", "reference"
DROP_IN = "bfloat16, no options"  # torch's class with only the import changed
GOALS = {"bfloat16, residual, int8 state": 0.002, "bfloat16, stochastic, int4 state": 0.01}  # above float32's loss
REFERENCES = {"Muon": "torch.optim.Muon", "SOAP": "pytorch_optimizer.SOAP"}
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


@fo.rule
def belief(p, g, s, *, lr):
    """Stands for a user's rule, with a signed, a positive and a negative slot."""
    s.fast = 0.8 * s.fast + 0.2 * g
    s.surprise = 0.995 * s.surprise + 0.005 * (g - s.fast) ** 2
    s.low = fo.minimum(0.99 * s.low, -abs(g))
    return p - lr * s.fast / (fo.sqrt(s.surprise) - 0.1 * s.low + 1e-12)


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


@cache
def windows():
    """Runs of characters to train on, and others held out. Topics quote each other, so repeated paragraphs go."""
    paragraphs = dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    held_out = [text for n, text in enumerate(paragraphs) if n % 10 == 0]
    training = [text for n, text in enumerate(paragraphs) if n % 10]
    training, held_out = (
        torch.tensor(list("\n".join(part).encode("ascii", "ignore"))).unfold(0, CONTEXT + 1, 1)
        for part in (training, held_out)
    )
    return training, held_out[:: len(held_out) // EVALUATION_WINDOWS][:EVALUATION_WINDOWS]


def first_weights(rng):
    shapes = {"tokens": (VOCABULARY, WIDTH), "positions": (CONTEXT, WIDTH), "head": (WIDTH, VOCABULARY)}
    block = {"qkv": (WIDTH, 3 * WIDTH), "mix": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    shapes |= {f"{name}{layer}": shape for layer in range(LAYERS) for name, shape in block.items()}
    gains = {f"gain{n}": np.ones(WIDTH) for n in range(2 * LAYERS + 1)}
    return gains | {name: rng.normal(0, 0.05, shape) for name, shape in shapes.items()}


def loss(w, batch):
    """A transformer's cross entropy on each next character, in nats."""

    def norm(x, n):
        return functional.layer_norm(x, (WIDTH,), w[f"gain{n}"])

    x = functional.embedding(batch[:, :-1], w["tokens"]) + w["positions"]
    for n in range(LAYERS):
        q, k, v = (norm(x, 2 * n) @ w[f"qkv{n}"]).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2) @ w[f"mix{n}"]
        x = x + functional.gelu(norm(x, 2 * n + 1) @ w[f"up{n}"]) @ w[f"down{n}"]
    return functional.cross_entropy((norm(x, 2 * LAYERS) @ w["head"]).flatten(0, 1), batch[:, 1:].flatten())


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


def rate(step):
    """As a share of the peak."""
    return min(1, 20 * (step + 1) / STEPS) * (0.55 + 0.45 * math.cos(math.pi * step / STEPS))


def train(rule, variant, seed):
    """The held-out loss at even intervals. Gradients are computed in float32, and rounded to the weights' dtype."""
    rng, (training, held_out) = np.random.default_rng(seed), windows()
    dtype = torch.bfloat16 if variant.startswith("bfloat16") else torch.float32
    params = {name: torch.tensor(w, dtype=dtype, requires_grad=True) for name, w in first_weights(rng).items()}
    schedulers = [torch.optim.lr_scheduler.LambdaLR(opt, rate) for opt in optimizers(rule, variant, params, seed)]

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


def draw(results, lines, against, path):
    """`lines` has the label and look of each experiment, by its rule and variant."""
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    absolute, relative = figure.subplots(1, 2)
    at = np.arange(1, EVALUATIONS + 1) * (STEPS // EVALUATIONS)
    for (rule, variant), look in lines.items():
        curves, color = results[f"{rule}: {variant}"], f"C{list(VARIANTS).index(rule)}"
        absolute.plot(at, curves.mean(axis=0), color=color, **look)
        if variant != BASELINE:
            excess = 100 * (curves / results[f"{rule}: {BASELINE}"] - 1)
            relative.plot(at, excess.mean(axis=0), color=color, **look | {"label": None})
            relative.fill_between(at, excess.min(axis=0), excess.max(axis=0), color=color, alpha=0.1, linewidth=0)
    relative.axhline(0, color="black", linewidth=0.8)
    absolute.set(title="Held-out loss", xlabel="step", ylabel="nats a character")
    relative.set(title=f"{against}: mean and range of the seeds", xlabel="step", ylabel="%")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    # The same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fusedopt"}):
        figure.savefig(path, metadata={"Date": None})


def draw_charts(results, folder):
    narrow = {
        (rule, variant): {"label": f"{rule}, {variant}", "linestyle": style}
        for rule in ("AdamW", "Lion", "Muon")
        for variant, style in zip((BASELINE, *GOALS), ("-", "--", ":"), strict=True)
    }
    draw(results, narrow, "Against float32", folder / "quality.svg")
    matrices = {(rule, BASELINE): {"label": f"fusedopt's {rule}"} for rule in ("AdamW", *REFERENCES)}
    matrices |= {
        (rule, REFERENCE): {"label": name, "marker": "o", "linestyle": ":"} for rule, name in REFERENCES.items()
    }
    draw(results, matrices, "Reference against fusedopt", folder / "matrices.svg")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="make only the runs that match, anew")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="the file that keeps finished runs")
    parser.add_argument("--charts", type=Path, help="the folder to draw quality.svg and matrices.svg in")
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("it takes at least one seed")
    runs = {f"{name}: seed {n}": partial(run, n) for name, run in experiments() for n in range(args.seeds)}
    done = json.loads(args.json.read_bytes()) if args.json and args.json.exists() else {}
    matches = {pattern: [name for name in runs if fnmatchcase(name, pattern)] for pattern in args.patterns}
    for pattern in (pattern for pattern, names in matches.items() if not names):
        parser.error(f"no run matches {pattern!r}. One is called {list(runs)[-1]!r}.")

    torch.set_num_threads(1)
    for name in dict.fromkeys(itertools.chain(*matches.values())) or [name for name in runs if name not in done]:
        done[name] = runs[name]()
        print(f"{name}: {np.ravel(done[name])[-1]:.5g}", file=sys.stderr)
        if args.json:
            args.json.write_text(json.dumps(done, indent=1) + "\n")

    if missing := runs.keys() - done.keys():
        print(f"The tables need {len(missing)} more runs.")
        return
    results = {name: np.array([done[f"{name}: seed {n}"] for n in range(args.seeds)]) for name, _ in experiments()}
    print_quadratic(results)
    print()
    print_language_model(results)
    if args.charts:
        draw_charts(results, args.charts)


if __name__ == "__main__":
    main()
