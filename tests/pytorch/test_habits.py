"""A torch function in a rule is refused at its line, with what to write."""

import re

import numpy as np
import pytest
import torch

import fusedopt as fo

HABITS = [
    (lambda p, g, s: torch.sign(g), r"fo\.sign"),
    (lambda p, g, s: torch.abs(g), r"abs\(x\)"),
    (lambda p, g, s: torch.where(g > 0, p, 0.0), r"fo\.where"),
    (lambda p, g, s: torch.clamp(g, min=0), r"fo\.clip"),
    (lambda p, g, s: torch.max(p, g), r"fo\.maximum"),
    (lambda p, g, s: torch.lerp(p, g, 0.5), r"fo\.lerp"),
    (lambda p, g, s: torch.addcmul(p, g, g, value=0.1), "operators"),
    (lambda p, g, s: torch.norm(g), r"fo\.norm"),
    (lambda p, g, s: torch.linalg.vector_norm(g), r"fo\.norm"),
    (lambda p, g, s: torch.nn.functional.softplus(g), r"fo\.log1p"),
    (lambda p, g, s: torch.zeros_like(p), "starts at zero"),
    (lambda p, g, s: torch.randn_like(p), r"fo\.normal"),
    (lambda p, g, s: torch.ones(3) * g, "as a hyperparameter"),
    (lambda p, g, s: g * torch.ones(3), "Use a number"),
    (lambda p, g, s: p - g / g.size(0), r"p\.shape\[0\]"),
    (lambda p, g, s: p.data - p.grad, "Write p for the weight"),
]


@pytest.mark.parametrize(("function", "advice"), HABITS)
def test_a_torch_spelling_says_what_to_write(function, advice):
    with pytest.raises(fo.RuleError) as caught:
        fo.Optimizer(np.ones(3), fo.rule(function)())
    assert re.search(advice, str(caught.value).splitlines()[0])  # the next line quotes this file
    assert str(caught.value).startswith(f"{__file__}:{function.__code__.co_firstlineno}: ")
