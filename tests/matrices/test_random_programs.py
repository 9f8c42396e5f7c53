"""Random mixes of products, views, reductions and state give what NumPy gives, in any memory order."""

import os

import numpy as np
import pytest
from matrices.eager import assert_like_numpy
from matrices.random_programs import random_rule
from support import Backend

SHAPES = [(4, 6), (6, 6), (2, 3, 4), (1, 5), (3, 1), (20, 18)]


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUSEDOPT_TEST_PROGRAMS", "48"))))
def test_a_random_rule_over_matrices(seed):
    backend, order = Backend("numpy" if seed % 7 else "llvm"), "CF"[seed // len(SHAPES) % 2]
    shapes = [SHAPES[seed % len(SHAPES)]] * 2
    assert_like_numpy(backend, random_rule(seed), shapes, arrange=lambda p: np.array(p, order=order))
