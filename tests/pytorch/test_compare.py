"""`ft.compare` passes a rule that equals its peer, and otherwise names the step, the tensor and the cause."""

import json
import pickle
import random
import re
from functools import partial

import numpy as np
import pytest
import torch
from pytorch import ports
from pytorch.ports import ADAMW, SGD, adamw, peer

import fusedopt as fo
import fusedopt.torch as ft
from fusedopt.cli import main

# tools/verdicts.py runs every case in full. These are one of each kind, and the correct ones run for fewer steps.
PAIRS = ("galore", "muon", "nadam", "prodigy", "soap")
MISTAKES = (
    "half the step", "other betas", "a tiny eps as a bound", "eps outside AdaMax's maximum", "a count from 0",
    "coupled decay", "no bias correction", "a high clip", "a minimum from step 201", "an inner rule's step 90",
    "a restart that only the peer has", "damped momentum", "a scale by shape", "a normalized step", "a hidden decay",
    "a root of a negative", "a flag that the peer lacks", "evaluation at z", "no noise", "too little noise",
    "noise that the peer lacks",
)  # fmt: skip
QUICK = {"steps": 12, "scales": [1]}


def named(cases, names):
    by_name = {case.name: case for case in cases}
    return [by_name[name] for name in names]


@pytest.mark.parametrize("case", [*named(ports.catalogue(), PAIRS), *ports.PORTS], ids=lambda case: case.name)
def test_a_correct_port_passes(case):
    shapes = {"shapes": [(4, 6)]} if case.name in ("galore", "muon", "soap") else {}
    verdict, said = ports.judge(case._replace(options=case.options | shapes | QUICK))
    assert verdict == "agreed", said


@pytest.mark.parametrize("case", named(ports.MISTAKES, MISTAKES), ids=lambda case: case.name)
def test_a_mistake_is_found_and_only_a_true_cause_is_named(case):
    is_late = re.search(r"step \d{3}", case.detail)
    verdict, said = ports.judge(case._replace(options={"shapes": [(5,)]}) if is_late else case)
    assert verdict == ("explained" if case.causes else "unexplained"), said


@pytest.mark.parametrize("name", ["adafactor", "radam"])
def test_a_scale_is_named_though_it_feeds_back_through_the_weights_or_huge_weights_would_hide_it(name):
    rule = fo.rule(lambda p, g, s, inner: p + fo.where(s.t > 7, 0.999, 1) * fo.update(inner, p, g))
    (pair,) = named(ports.catalogue(), [name])
    with pytest.raises(AssertionError, match=r"times a constant factor, 0.999.$"):
        ft.compare(rule(pair.rule), pair.make, shapes=[(5,)], **QUICK)


def test_noise_that_changes_only_the_peers_rounding_is_no_cause():
    with pytest.raises(AssertionError, match=r"constant factor, 2.$"):
        ft.compare(fo.rules.sgd(lr=0.2), peer(lambda p, g, state: (0.1 + 1e-13 * random.random()) * g), **QUICK)


def test_leaves_the_default_dtype_and_the_generators_as_they_were():
    def drawn():
        return torch.rand(()).item(), np.random.random(), random.random()

    def seeded():
        torch.manual_seed(5), np.random.seed(5), random.seed(5)

    expected, _ = (seeded(), drawn())[1], seeded()
    with pytest.raises(AssertionError, match="changes with its random seed"):
        ft.compare(fo.rules.sgd(lr=0.1), peer(lambda p, g, state: np.random.random() * g), **QUICK)
    assert drawn() == expected and torch.get_default_dtype() == torch.float32


def test_returns_the_largest_relative_difference_as_a_float():
    worst = ft.compare(fo.rules.sgd(lr=0.101), partial(torch.optim.SGD, lr=0.1), tolerance=0.02, steps=3)
    assert worst == pytest.approx(0.01) and f"{worst:.2f}" == "0.01"
    assert json.loads(json.dumps(worst)) == pickle.loads(pickle.dumps(worst)) == worst


def test_an_update_near_the_rounding_of_the_weights_is_still_judged():
    assert ft.compare(fo.rules.sgd(lr=1e-12), partial(torch.optim.SGD, lr=1e-12), **QUICK) == 0
    with pytest.raises(AssertionError, match="lr is 2e-12 here"):
        ft.compare(fo.rules.sgd(lr=2e-12), partial(torch.optim.SGD, lr=1e-12), **QUICK)


def test_says_what_it_did_and_what_it_left_untried():
    said = ft.compare(fo.rules.ema(adamw(slip="late where", weight_decay=0.0)), partial(ADAMW, weight_decay=0), steps=5)
    assert "5 steps of gradients near 1e-08" in str(said) and "Not tried:" in str(said)
    for words in ("from step 400.", "the peer has no eval()", "weight_decay=0.0", "(33,)"):
        assert any(words in line for line in said.untried)
    said = str(
        ft.compare(
            ports.subspace, named(ports.PORTS, ["eigenvectors for singular vectors"])[0].make, steps=2, **ports.MATRICES
        )
    )
    assert "casts to float32 were widened" in said and "the rule's decompositions" in said


def test_warns_of_a_branch_that_is_too_late_to_reach():
    with pytest.warns(UserWarning, match="from step 1,000,002"):
        said = ft.compare(fo.rules.asgd, torch.optim.ASGD, scales=[1])
    assert "What the peer does from step 1,000,000, its t0." in said.untried


def test_stops_before_a_step_that_the_rule_refuses_and_meets_one_that_is_broken():
    @fo.rule
    def ending(p, g, s, *, last=7, is_broken=False):
        if s.t > last:
            if is_broken:
                return p - s.typo
            raise ValueError("the run is over")
        return p - 1e-3 * g

    assert "for 7 steps" in str(ft.compare(ending, torch.optim.SGD))
    with pytest.raises(fo.RuleError, match="typo"):
        ft.compare(ending(last=130, is_broken=True), torch.optim.SGD)


def test_rounding_that_the_peer_amplifies_is_no_difference_unless_it_hides_the_update():
    def both(size):
        rule = fo.rule(lambda p, g, s: p - ((g / 3 + size * g) - size * g))
        return rule, peer(lambda p, g, state: (size + 1 / 3) * g - size * g)

    said = ft.compare(*both(1e8), **QUICK)
    assert said < 1e-9 and "count as 0" in str(said)
    with pytest.raises(AssertionError, match="cannot be compared"):
        ft.compare(*both(1e14), **QUICK)


def test_a_peer_that_fails_on_tiny_gradients_or_insists_on_its_dtype_is_compared_as_far_as_it_can_be():
    def fragile(p, g, state):
        assert g.float().dtype == torch.float32
        return 1e-3 * g * (g.abs().max() - 1e-3).sqrt().sign().div((g.abs().max() - 1e-3).sqrt() >= 0)

    untried = ft.compare(fo.rules.sgd, peer(fragile), steps=2).untried
    assert "it fails if its casts are widened" in untried[0] and "1e-08, from step 1: the peer gives NaN" in untried[1]


def test_a_compiled_peer_is_widened_too():
    rounded = torch.compile(lambda g: 1e-3 * g.bfloat16(), backend="eager")
    assert ft.compare(fo.rules.sgd, peer(lambda p, g, state: rounded(g)), **QUICK) < 1e-9


def test_the_peer_may_be_one_of_our_own_optimizers():
    rule = fo.rules.ema(fo.rules.gradient_noise(fo.rules.soap()))
    said = ft.compare(rule, partial(ft.Optimizer, rule=rule), shapes=[(3, 4)], **QUICK)
    assert said < 1e-9 and "evaluation weights agree" in str(said) and "The peer" not in str(said)


def test_takes_schedules_and_arrays_as_hyperparameters():
    assert ft.compare(fo.rules.sgd(lr=lambda step: 0.1, momentum=0.9), SGD, shapes=[(), (3,)], scales=[1]) < 1e-9
    rates = torch.tensor([0.1, 0.2, 0.3], dtype=torch.float64)
    assert ft.compare(fo.rules.sgd(lr=rates), peer(lambda p, g, state: rates * g), shapes=[(3,)], scales=[1]) < 1e-9


def test_weights_that_do_not_move_are_no_agreement():
    with pytest.raises(ValueError, match="neither side moved"):
        ft.compare(fo.rules.sgd(lr=0.0), partial(torch.optim.SGD, lr=0), **QUICK)
    with pytest.raises(AssertionError, match="The peer does not move the weights"):
        ft.compare(fo.rules.sgd, lambda params: torch.optim.SGD([p.detach().clone() for p in params]), **QUICK)


def test_leaves_out_a_default_shape_that_the_rule_refuses():
    rule = fo.rule(lambda p, g, s: p - 1e-3 * g + 0 * fo.sum(g, per="row"))
    assert ft.compare(rule, torch.optim.SGD, steps=2) < 1e-9
    with pytest.raises(fo.RuleError, match="2 or more axes"):
        ft.compare(rule, torch.optim.SGD, shapes=[(3,)])


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (torch.optim.SGD([torch.ones(1)]), {}, "function of the parameters"),
        (lambda params: None, {}, "must return a torch optimizer"),
        (ADAMW, {"steps": 0}, "steps"),
        (ADAMW, {"shapes": []}, "list of shapes"),
        (ADAMW, {"shapes": (3, 4)}, "list of shapes"),
        (ADAMW, {"shapes": [(10**5, 10**5)]}, "smaller shapes"),
        (ADAMW, {"tolerance": float("nan")}, "tolerance"),
        (ADAMW, {"scales": 1.0}, "scales must be a list"),
        (ADAMW, {"scales": [1, 0]}, "above 0"),
    ],
)
def test_refuses(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ft.compare(adamw, make, **options)


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("adamw AdamW --set lr=0.1 --steps 5", 0, "peer: AdamW(params, lr=0.1,"),
        ("sgd torch.optim.SGD --shape 3x4 --shape 5", 0, "They agree for 120 steps"),
        ("muon Muon --steps 3 --shape 4x6 --scale 2", 0, "They agree for 3 steps of gradients near 2."),
        ("sgd peers.py:halved --steps 3", 1, "lr is 0.001 here and 0.0005 in the peer"),
        ("sgd torch.optim:SGD --peer-set lr=0.002 --tolerance 0.6", 0, "5.0e-01"),
        ("sgd peers.py:broken", 2, "peers.py:3: NameError"),
        ("sgd peers.py:picky", 2, "peers.py:4: AssertionError"),
        ("sgd peers.py:lacking", 2, "peers.py:5: ModuleNotFoundError"),
        ("sgd SDG", 2, "Did you mean 'SGD'"),
        ("sgd SGD --peer-set rate=1", 2, "the peer takes no 'rate'"),
        ("sgd peers.py", 2, "peers.py:name"),
    ],
)
def test_the_command(line, status, text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    source = "import torch\nhalved = lambda params, lr: torch.optim.SGD(params, lr / 2)\nbroken = lambda params: typo\n"
    source += "def picky(params): assert params[0].is_cuda\ndef lacking(params): import their_kernels\n"
    (tmp_path / "peers.py").write_text(source)
    assert main(["compare", *line.split()]) == status
    assert text in "".join(capsys.readouterr())
