"""The factors around a product act where they are written, so overflows and NaNs are those of NumPy."""

import numpy as np
import pytest
import torch
from runtime.common import HOST, Run
from support import Backend

import fusedopt as fo
import fusedopt.torch as ft

# The new weight, the value of the hyperparameter `c`, and the scales of the weight and of the gradient.
CASES = {
    "large operands": (lambda p, g, c: (c * g) @ (c * g) + g @ p, 1e-20, 0, 1e20),
    "small operands": (lambda p, g, c: (c * g) @ (c * g) + g @ p, 1e25, 0, 1e-25),
    "divided operands": (lambda p, g, c: (g / c) @ (g / c) + g @ p, 1e20, 0, 1e20),
    "small literals": (lambda p, g, c: (1e-20 * g) @ (g * 1e-20) + g @ p, 1.0, 0, 1e20),
    "large literals": (lambda p, g, c: (1e25 * g) @ (g * 1e25) + g @ p, 1.0, 0, 1e-25),
    "two factors of a product": (lambda p, g, c: c * (c * (g @ g)) + p, 1e-25, 0, 1e15),
    "two factors of an addend": (lambda p, g, c: c * (c * p) + g @ p, 1e25, 1e-30, 1),
    "a tiny divisor": (lambda p, g, c: (g @ p) / c + p, 2.0**-130, 1e-10, 1e-10),
    "a large factor of a product": (lambda p, g, c: c * (g @ p) + p, 1e30, 1e-20, 1e20),
    "a factor past float32": (lambda p, g, c: c * (g @ p) + p, 1e40, 1, 1),
    "no addend": (lambda p, g, c: c * (p @ p) + g @ g, 0.0, np.nan, 1),
    "no product": (lambda p, g, c: c * (g @ p) + p, 0.0, 1, np.nan),
    "none of infinity": (lambda p, g, c: 0 * (p @ p) - g @ g, 1.0, np.inf, 1),
}


def stepped(where, rule, p, g):
    if where != "torch":
        run = Run(Backend(where), p, rule)
        run.step(g)
        return run.params
    param = torch.nn.Parameter(torch.tensor(p))
    param.grad = torch.tensor(g)
    ft.Optimizer([param], rule).step()
    return param.detach().numpy()


@pytest.mark.parametrize(
    ("where", "case"),
    [(where, case) for where in (HOST.name, "torch") for case in CASES]
    + [("opencl", case) for case in ("no product", "a factor past float32")],
)
def test_extreme_factors_give_what_numpy_gives(where, case):
    formula, value, *scales = CASES[case]
    p, g = (np.random.default_rng(0).uniform(1, 2, (2, 16, 16)) * np.reshape(scales, (2, 1, 1))).astype(np.float32)
    with np.errstate(all="ignore"):
        expected = formula(p, g, value)
    rule = fo.rule(lambda p, g, s, *, c: formula(p, g, c))(c=value)
    np.testing.assert_allclose(stepped(where, rule, p, g), expected, rtol=1e-5)
