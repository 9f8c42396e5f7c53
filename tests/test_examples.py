"""The examples learn from their real data."""

import inspect
import re
import runpy
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import fusedopt as fo


def load(name):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py")))


def number_before(words, printed):
    return float(re.search(rf"([\d.]+){words}", printed)[1])


def test_a_rule_of_under_ten_lines_learns_the_digits_as_plain_numpy_does(capsys):
    example = load("train_digits")
    example.main()
    printed, progress = capsys.readouterr()
    assert len(inspect.getsourcelines(example.belief)[0]) < 10
    assert number_before("% of 450 held-out", printed) >= 95
    assert min(number_before(" us fused", printed), number_before(" us in plain NumPy", printed)) > 0
    assert float(re.search(r"differ by at most (\S+)", printed)[1]) < 1e-5
    assert "; belief" in printed
    assert "100%" in progress


def test_autograds_gradient_tree_trains_a_classifier(capsys):
    load("train_autograd").main()
    assert number_before("% of 45 held-out", capsys.readouterr().out) >= 95


@pytest.mark.parametrize("name", ["nanochat_optimizer", "sharpness_aware"])
def test_an_optimizer_in_several_parts_learns_the_digits(name, capsys):
    load(name).main()
    assert number_before("% of 450 held-out", capsys.readouterr().out) >= 95


@pytest.fixture(scope="module")
def embeddings():
    return load("hogwild_embeddings")


def test_two_hogwild_threads_learn_word_embeddings_as_well_as_one(embeddings):
    serial, hogwild = (embeddings.train(threads, batches=200) for threads in (1, 2))
    # The loss of the best score that ignores the words, for one true pair to five false ones.
    guessing = np.log(6) + 5 * np.log(6 / 5)
    assert serial.loss < 0.97 * guessing
    assert hogwild.loss == pytest.approx(serial.loss, rel=0.05)
    assert {"raised", "handled", "handler"} & {*embeddings.neighbours(hogwild, "exception", count=10)}


def test_the_embeddings_gradient_is_that_of_their_loss(embeddings):
    random = np.random.default_rng(0)
    tables, direction = ({name: random.normal(size=(6, 4)) for name in ("words", "contexts")} for _ in range(2))
    batch = random.integers(6, size=(9, 2)), random.integers(6, size=7)
    moved = [{name: tables[name] + h * direction[name] for name in tables} for h in (1e-6, -1e-6)]
    slope = (embeddings.loss(moved[0], *batch) - embeddings.loss(moved[1], *batch)) / 2e-6
    grads = embeddings.gradient(tables, *batch)
    assert sum(np.vdot(g.values, direction[name][g.indices]) for name, g in grads.items()) == pytest.approx(9 * slope)


def test_the_chart_shows_that_adams_first_ratio_is_the_rate_over_the_weights(tmp_path):
    example = load("update_ratios")
    example.main(tmp_path / "ratios.svg", steps=3)
    chart = ElementTree.parse(tmp_path / "ratios.svg")
    ticks = [(float(own.get("y")), int(own.text[2:])) for own in chart.findall("{*}text") if own.text.startswith("1e")]
    lines = [[float(at.split(",")[1]) for at in own.get("points").split()] for own in chart.findall("{*}polyline")]
    ratios = 10 ** np.interp(lines, *zip(*sorted(ticks), strict=True))
    size = example.network().output.weight.square().mean().sqrt().item()
    assert ratios.shape == (8, 3)
    assert ratios[[3, 7], 0] == pytest.approx([1e-4 / size, 1e-3 / size], rel=0.01)


def test_the_sweep_trains_each_model_as_if_alone_and_plots_all(tmp_path, capsys):
    example = load("stacked_sweep")
    stack = example.sweep(steps=10)
    for row, column in [(0, 2), (5, 3)]:
        alone = example.train(1, fo.rules.adamw(lr=example.RATES[column], betas=example.BETAS[row]), steps=10)
        for name, (weights,) in alone.items():
            np.testing.assert_allclose(stack[name][8 * row + column], weights, atol=1e-4)
    example.main(tmp_path / "sweep.svg")
    best = number_before("% of 450 held-out", capsys.readouterr().out)
    cells = [float(cell.text) for cell in ElementTree.parse(tmp_path / "sweep.svg").findall("{*}text[@fill]")]
    assert len(cells) == 64 and max(cells) == best >= 95 and min(cells) < 50


def test_unrolling_learns_a_better_rate_and_decay():
    losses = load("learn_hyperparameters").main(rounds=10)
    assert losses[-1] < 0.6 * losses[0]
