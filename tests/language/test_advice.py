"""What an error tells a user to write in place of NumPy's or torch's spelling has the same values."""

import re

import numpy as np
import pytest
import torch
from torch.nn import functional

import fusedopt as fo
from fusedopt.language.advice import FORMULAS

X = np.random.default_rng(0).normal(size=(5, 5))
NUMBERS = {"k": 2, "low": -0.5, "high": 0.5, "value": 3.0}
# Calls of torch's where the formula's names are not simply its arguments, and what `x` must be if not any matrix.
CALLS = {
    "pow": lambda x, y: x**y,
    "clamp": lambda x, y: x.clamp(-0.5, 0.5),
    "clamp_min": lambda x, y: x.clamp_min(-0.5),
    "clamp_max": lambda x, y: x.clamp_max(0.5),
    "masked_fill": lambda x, y: x.masked_fill(x > 0, 3.0),
    "var": lambda x, y: np.var(x.numpy()),
    "std": lambda x, y: np.std(x.numpy()),
    "sort": lambda x, y: x.sort().values,
    "argmax": lambda x, y: x.gather(-1, x.argmax(-1, keepdim=True)),
    "argmin": lambda x, y: x.gather(-1, x.argmin(-1, keepdim=True)),
    "topk": lambda x, y: x.topk(2).values,
    "kthvalue": lambda x, y: x.kthvalue(2).values,
    "median": lambda x, y: x.median(-1).values,
    "cumsum": lambda x, y: x.cumsum(-1),
    "flip": lambda x, y: x.flip(-1),
    "roll": lambda x, y: x.roll(2, -1),
    "dim": lambda x, y: x.dim(),
}
INPUTS = dict.fromkeys(["pow", "log2", "log10"], abs(X)) | dict.fromkeys(["dot", "outer"], X[0])
INPUTS |= dict.fromkeys(["any", "all", "count_nonzero"], X * (X > 0))
INPUTS |= {"eigvalsh": X + X.T, "nan_to_num": np.where(X > 1, np.nan, X), "median": X[:, :4].copy()}


def refusal(function, x):
    with pytest.raises(fo.RuleError) as caught:
        fo.Optimizer(np.zeros_like(x), fo.rule(lambda p, g, s: function(g)))
    return str(caught.value).partition("\n")[0]


def evaluated(advice, x):
    """The values of the expression in `Write EXPRESSION, words, after STATEMENT.`, with `y` as the square of `x`."""
    formula = re.search(r"Write (.*?)(, (for|if|as|along|after) |\.( |$))", advice)[1]
    before = re.search(r"after (.*?\(x\))", advice)

    @fo.rule
    def kept(p, g, s):
        names = {"fo": fo, "np": np, "x": g, "y": g * g, "mask": g > 0, **NUMBERS}
        exec(before[1] if before else "", names)
        value = eval(formula, names)
        value = 1.0 * (fo.take(g, value, -1) if "as an index" in advice else value)
        s.init(value=0.0, shape=fo.shape(value))
        s.value = value
        return p

    opt = fo.Optimizer(np.zeros_like(x), kept, backend="numpy")
    opt.step(x)
    return np.squeeze(opt.state["0"]["value"])


@pytest.mark.parametrize("names", FORMULAS)
def test_a_formula_has_the_values_of_torchs_function(names):
    name = names.split()[0]
    x = INPUTS.get(name, X)
    if name in CALLS:
        expected = CALLS[name](torch.tensor(x), torch.tensor(x * x))
    else:
        function = next(getattr(own, name) for own in (functional, torch.linalg, torch) if hasattr(own, name))
        expected = function(*map(torch.tensor, [x, x * x][: 1 + bool(re.search(r"\by\b", FORMULAS[names][0]))]))
    advice = refusal(lambda g: getattr(g, name), x)
    np.testing.assert_allclose(evaluated(advice, x), np.squeeze(np.asarray(expected, float)), 1e-11, 1e-14)


CUBE = np.random.default_rng(1).normal(size=(2, 3, 4))
ORDERS = (1, -1, 2, -2, np.inf, -np.inf)


@pytest.mark.parametrize(
    ("function", "x", "args", "options"),
    [
        *((np.linalg.norm, CUBE[0], [order], {}) for order in (*ORDERS, "fro", "nuc")),
        *((np.linalg.norm, CUBE[0, 0], [order], {}) for order in (*ORDERS, 0, 3)),
        *((np.linalg.norm, CUBE, [], {"ord": order, "axis": (-2, -1)}) for order in (2, "nuc", 1)),
        (np.linalg.norm, CUBE, [np.inf, (2, 0)], {}),
        (np.linalg.norm, CUBE[0], [2, 0], {}),
        (np.linalg.norm, CUBE, [], {"axis": 1}),
        (np.sum, CUBE[0], [0], {}),
        (np.sum, CUBE, [], {"keepdims": True}),
        (np.mean, CUBE, [], {"axis": (0, -1)}),
        (np.max, CUBE, [-1], {}),
    ],
)
def test_the_advice_for_a_reduction_with_options_has_numpys_values(function, x, args, options):
    advice = refusal(lambda g: function(g, *args, **options), x)
    np.testing.assert_allclose(evaluated(advice, x), np.squeeze(function(x, *args, **options)), 1e-12)


@pytest.mark.parametrize(
    ("habit", "words"),
    [
        (np.argmax, "fo.argsort(-x)[..., :1]"),
        (lambda g: fo.topk(g, 2), "fo.argsort(-x)[..., :k]"),
        (lambda g: g.bfloat16(), 'precision="bfloat16"'),
        (lambda g: torch.linalg.norm(g, 2), "The spectral norm is fo.svd(x).S[..., 0]"),
        (lambda g: fo.norm(g, ord=2), "The spectral norm is fo.svd(x).S[..., 0]"),
        (lambda g: g.sum(0), 'per="column" the one before'),
        (lambda g: np.sum(g, where=g > 0), "fo.where to leave values out"),
        (lambda g: np.linalg.norm(g, 7), "not an order"),
        (np.fft.fft, "No function of the language does that"),
    ],
)
def test_each_way_to_spell_a_habit_gets_its_advice(habit, words):
    assert words in refusal(habit, X)
