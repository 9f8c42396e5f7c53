"""Figures as Markdown tables and as a chart."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import sweep
from .race import OURS

Figures = Sequence[Mapping[str, Any]]


def table(figures: Figures) -> str:
    lines = ["| Work | Against | Ours | Theirs | Ratio | GB/s | Goal |", "|---|---|--:|--:|--:|--:|---|"]
    for figure in figures:
        ours, theirs = (_amount(figure[side], figure["unit"]) for side in ("ours", "theirs"))
        ratio, speed = _amount(figure["ratio"], ""), _amount(figure["gigabytes_per_second"], "")
        goal = f"{figure['goal']:.3g}: " if figure["goal"] and figure["ratio"] else ""
        verdict = f"{goal}{figure['verdict']} {figure['note']}".strip()
        lines.append(f"| {' | '.join([figure['work'], figure['against'], ours, theirs, ratio, speed, verdict])} |")
    return "\n".join(lines)


def _amount(value: float | None, unit: str) -> str:
    return "" if value is None else f"{value:{',.0f' if value >= 100 else '.3g'}} {unit}".strip()


def chart(figures: Figures, path: Path) -> None:
    """Of the sweep's figures."""
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "fusedopt", "font.size": 9}
    picture, panels = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained", sharey=True)
    names = [OURS, *dict.fromkeys(figure["against"] for figure in figures if figure["ratio"])]
    for panel, label, points, work in [
        (panels[0], "values in one tensor", sweep.SIZES, sweep.sized),
        (panels[1], f"tensors of {sweep.EACH:,} values", sweep.COUNTS, sweep.counted),
    ]:
        for name in names:
            line = {
                x: figure["ours" if name == OURS else "theirs"]
                for x in points
                for figure in figures
                if figure["work"] == work(x) and name in (OURS, figure["against"]) and figure["ratio"]
            }
            if len(line) == 1:  # a lone dot shows no trend; the empty line keeps the colours in step
                line = {}
            style = {"color": "black", "linewidth": 2.2} if name == OURS else {"linewidth": 1.2}
            panel.loglog(list(line), list(line.values()), marker="o", markersize=3, label=name, **style)
        panel.set_xlabel(label)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("milliseconds for an AdamW step")
    panels[0].legend(frameon=False)
    picture.savefig(path, metadata={"Date": None})
