"""Draws each layer's update-to-weight ratio over a run, at two learning rates.

python examples/update_ratios.py [ratios.svg]

`monitor` finds the sizes in AdamW's own pass. A layer whose ratio is far above the others' is the first to be upset by
a high rate, and one far below them hardly learns.
"""

import math
import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits

import fusedopt as fo
import fusedopt.torch as ft

COLORS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7"]


def network():
    torch.manual_seed(0)
    layers = {"input": (64, 128), "hidden_1": (128, 512), "hidden_2": (512, 128), "output": (128, 10)}
    model = torch.nn.Sequential()
    for name, sizes in layers.items():
        model.add_module(name, torch.nn.Linear(*sizes))
        if name != "output":
            model.add_module(f"after_{name}", torch.nn.GELU())
    return model


def train(model, lr, steps):
    """Gives each weight matrix's ratio on every step."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    optimizer = ft.Optimizer(model.named_parameters(), fo.rules.monitor(fo.rules.adamw(lr=lr)))
    reports = []
    for _ in range(steps):
        batch = torch.randint(len(labels), (64,))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[batch].float() / 16), labels[batch]).backward()
        optimizer.step()
        reports.append(optimizer.report)  # a GPU is waited for only when a report is read
    sizes = [(report["update_rms"], report["weight_rms"]) for report in reports]
    names = [name for name, param in model.named_parameters() if param.ndim == 2]
    return {name: [update[name] / weight[name] for update, weight in sizes] for name in names}


def chart(runs):
    """An SVG picture with a panel for each learning rate. The panels share a logarithmic axis."""
    every = [math.log10(ratio) for run in runs.values() for ratios in run.values() for ratio in ratios]
    low, high = math.floor(min(every)), math.ceil(max(every))

    def height(power):
        return 300 - 260 * (power - low) / (high - low)

    def text(x, y, words, style=""):
        return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{words}</text>'

    parts = [text(-170, 18, "RMS of update / RMS of weights", 'transform="rotate(-90)"')]
    parts += [text(55, height(power), f"1e{power}") for power in range(low, high + 1)]
    for left, (lr, run) in zip((80, 500), runs.items(), strict=True):
        parts += [text(left + 190, 20, f"AdamW, lr = {lr:g}", 'font-size="16"'), text(left + 190, 336, "step")]
        parts += [f'<path d="M{left},{height(power):.1f}h380" stroke="#ddd"/>' for power in range(low, high + 1)]
        for color, ratios in zip(COLORS, run.values(), strict=True):
            xs = [left + 380 * step / len(ratios) for step in range(len(ratios) + 1)]
            points = [f"{x:.1f},{height(math.log10(ratio)):.1f}" for x, ratio in zip(xs[1:], ratios, strict=True)]
            parts += [f'<polyline points="{" ".join(points)}" stroke="{color}" fill="none"/>']
        parts += [text(xs[step], 316, step) for step in range(0, len(xs), math.ceil(len(ratios) / 6))]
    parts += [text(240 + 160 * i, 364, f"— {name}", f'fill="{COLORS[i]}"') for i, name in enumerate(run)]
    head = 'xmlns="http://www.w3.org/2000/svg" width="900" height="385" font-family="sans-serif" font-size="14"'
    start = f'<svg {head} text-anchor="middle" dominant-baseline="middle">'
    return "\n".join([start, '<rect width="900" height="385" fill="white"/>', *parts, "</svg>\n"])


def main(path="ratios.svg", steps=300):
    Path(path).write_text(chart({lr: train(network(), lr, steps) for lr in (1e-4, 1e-3)}), encoding="utf-8")
    print(f"Wrote {path}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
