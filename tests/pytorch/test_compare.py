"""`ft.compare` passes a rule that equals its peer, and otherwise names the step, the tensor and the cause."""

import functools

import prodigyopt
import pytest
import schedulefree
import torch

import fusedopt as fo
import fusedopt.torch as ft
from fusedopt.cli import main

ADAMW = functools.partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)
CAUSES = ("constant factor", "where eps sits", "off by one", "weight decay:", "ratio of", "peer's values", "none of")


@fo.rule
def adamw(p, g, s, *, lr=0.01, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.1, slip=""):
    b1, b2 = betas
    t = s.t + {"ahead": 1, "behind": -1}.get(slip, 0)
    if slip == "coupled":
        g, weight_decay = g + weight_decay * p, 0
    s.m = b1 * s.m + (1 - b1) * g
    s.v = b2 * s.v + (1 - b2) * g**2
    m, v = (s.m, s.v) if slip == "biased" else (s.m / (1 - b1**t), s.v / (1 - b2**t))
    root = fo.sqrt(v + eps) if slip == "inside" else fo.sqrt(v) + eps
    root = (fo.sqrt(s.v) + eps) / fo.sqrt(1 - b2**t) if slip == "before" else root
    m = g if slip == "late" and s.t > 7 and p.ndim == 1 else m
    return p - lr * ({"half": 0.5, "climbs": -1}.get(slip, 1) * m / root + weight_decay * p)


@pytest.mark.parametrize(
    ("rule", "make"),
    [
        (adamw, ADAMW),
        (fo.rules.sgd(lr=1e-12), functools.partial(torch.optim.SGD, lr=1e-12)),
        (fo.rules.nadam, torch.optim.NAdam),
        (fo.rules.prodigy, prodigyopt.Prodigy),
        (fo.rules.schedule_free_adamw, schedulefree.AdamWScheduleFree),
    ],
)
def test_a_rule_that_equals_its_peer_passes_and_leaves_torch_as_it_was(rule, make):
    random = torch.get_rng_state()
    assert 0 <= ft.compare(rule, make) < 1e-9
    assert torch.get_default_dtype() == torch.float32 and torch.equal(torch.get_rng_state(), random)


def test_returns_the_largest_relative_difference():
    worst = ft.compare(fo.rules.sgd(lr=0.101), functools.partial(torch.optim.SGD, lr=0.1), tolerance=0.02)
    assert worst == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("hyper", "cause", "detail"),
    [
        ({"slip": "half"}, "constant factor", "factor, 0.5."),
        ({"slip": "climbs"}, "constant factor", "Check the sign"),
        ({"lr": 0.03}, "constant factor", "lr is 0.03 here and 0.01 in the peer"),
        ({"slip": "inside"}, "where eps sits", "on step 1, in tensor 0 of shape (16, 24)"),
        ({"slip": "before"}, "where eps sits", "on step 1,"),
        ({"slip": "ahead"}, "off by one", "s.t - 1 in place"),
        ({"slip": "behind"}, "off by one", "s.t + 1 in place"),
        ({"slip": "coupled"}, "weight decay:", "on step 1,"),
        ({"slip": "biased"}, "ratio of", "bias correction"),
        ({"betas": (0.8, 0.999)}, "peer's values", "betas is (0.8, 0.999) here"),
        ({"slip": "late"}, "none of", "on step 8, in tensor 2 of shape (33,)"),
    ],
)
def test_tells_the_usual_causes_apart(hyper, cause, detail):
    with pytest.raises(AssertionError) as caught:
        ft.compare(adamw(**hyper), ADAMW, steps=12)
    assert [known for known in CAUSES if known in str(caught.value)] == [cause] and detail in str(caught.value)


def test_nan_is_a_difference():
    with pytest.raises(AssertionError, match="The rule gives NaN"):
        ft.compare(fo.rule(lambda p, g, s: p - fo.sqrt(g)), torch.optim.SGD, steps=2, shapes=[(9,), ()])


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
    ],
)
def test_refuses(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ft.compare(adamw, make, **options)


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("adamw AdamW --set lr=0.1 --steps 5", 0, "peer: AdamW(params, lr=0.1,"),
        ("sgd torch.optim.SGD --shape 3x4 --shape 5", 0, "They agree for 50 steps"),
        ("sgd peers.py:halved --steps 3", 1, "constant factor, 2."),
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
