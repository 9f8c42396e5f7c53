"""Draws each layer's update-to-weight ratio over a run, at two learning rates. It needs matplotlib.

python examples/update_ratios.py ratios.svg

`monitor` finds the sizes in AdamW's own pass. A layer whose ratio is far above the others' is the first to be upset by
a high rate, and one far below them hardly learns.
"""

import sys

import torch
from sklearn.datasets import load_digits

import fusedopt as fo
import fusedopt.torch as ft


def network():
    torch.manual_seed(0)
    layers = {"input": (64, 128), "hidden_1": (128, 512), "hidden_2": (512, 128), "output": (128, 10)}
    model = torch.nn.Sequential()
    for name, sizes in layers.items():
        model.add_module(name, torch.nn.Linear(*sizes))
        if name != "output":
            model.add_module(f"after_{name}", torch.nn.GELU())
    return model


def train(model, lr, steps=300):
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


def main(path="ratios.svg"):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, lr in zip(panels, (1e-4, 1e-3), strict=True):
        for name, ratios in train(network(), lr).items():
            panel.semilogy(range(1, len(ratios) + 1), ratios, linewidth=1, label=name)
        panel.set(title=f"AdamW, lr = {lr:g}", xlabel="step")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("RMS of update / RMS of weights")
    panels[0].legend(ncols=2, frameon=False)
    figure.savefig(path)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
