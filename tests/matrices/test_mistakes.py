"""A wrong shape is refused with the user's line and both shapes."""

import numpy as np
import pytest
from runtime.common import HOST, Run, momentum, ones

import fusedopt as fo

# For a parameter of shape (4, 6). One rule a line, so that the line of the lambda is the line of the fault.
BAD = [
    (lambda p, g, s: p @ g, r"\(4, 6\) and \(4, 6\).*6 columns meet 4 rows"),
    (lambda p, g, s: g.reshape(2, 3, 4) @ g.reshape(3, 4, 2), r"\(2, 3, 4\) and \(3, 4, 2\).*leading axes"),
    (lambda p, g, s: g @ 2, r"\(4, 6\) and \(\).*Write \*"),
    (lambda p, g, s: p + g.mT, r"\(4, 6\) and \(6, 4\) do not broadcast"),
    (lambda p, g, s: fo.where(g.mT > 0, p, 0), r"\(6, 4\) and \(4, 6\) do not broadcast"),
    (lambda p, g, s: g.mT, r"the new p has shape \(4, 6\), but is given a value of shape \(6, 4\)"),
    (lambda p, g, s: g[:, None] + p, r"the new p has shape \(4, 6\).*\(4, 4, 6\)"),
    (lambda p, g, s: g.reshape(5, -1), r"\(4, 6\) cannot be reshaped to \(5, -1\)"),
    (lambda p, g, s: g.reshape(0, -1), r"\(4, 6\) cannot be reshaped"),
    (lambda p, g, s: g.reshape(-1, -1), "one may be -1"),
    (lambda p, g, s: fo.orthogonalize(g, 10**9), "cannot take 1,000,000,000 steps.*at most 5,000 operations"),
    (lambda p, g, s: fo.orthogonalize(g, -1), "cannot take -1 steps"),
    (lambda p, g, s: fo.orthogonalize(g, 4000), "more than 5,000 operations"),
    (lambda p, g, s: s.init(a=0.0, shape=(10**10, 10**10)), "more elements than any memory holds"),
    (lambda p, g, s: [g] * 10**18, "Python ran out of memory while it traced this line"),
    (lambda p, g, s: next(iter([])), "this line raised StopIteration"),
    (lambda p, g, s: g.reshape(4.0, 6), "whole numbers"),
    (lambda p, g, s: setattr(s, "left", g @ g.mT), r"s.left has shape \(4, 6\).*s.init\(left=0.0, shape=\(4, 4\)\)"),
    (lambda p, g, s: s.init(left=g, shape=(4, 4)), r"s.left has shape \(4, 4\).*shape \(4, 6\)"),
    (lambda p, g, s: s.init(r=g.mT[0], per="row"), r"s.r has shape \(4, 1\).*shape \(4,\)"),
    (lambda p, g, s: s.init(r=g[0, 0], per="model"), "one value for each model"),
    (lambda p, g, s: s.init(r=0.0, per="row", shape=(4, 1)), "per or shape, not both"),
    (lambda p, g, s: s.init(r=0.0, shape=(-1, 2)), "not negative"),
    (lambda p, g, s: fo.normal(shape=(2.5,)), "whole numbers"),
    (lambda p, g, s: fo.eye(-1), "not negative"),
    (lambda p, g, s: g[4], r"4 is out of range for axis 0 of a value of shape \(4, 6\)"),
    (lambda p, g, s: g[0, 0, 0], r"\(4, 6\) cannot take the index"),
    (lambda p, g, s: g[::0], "out of range"),
    (lambda p, g, s: g[[0, 1]], "fo.take"),
    (lambda p, g, s: g[g > 0], "plain integer"),
    (lambda p, g, s: g[:, : s.t], "changes by itself"),
    (lambda p, g, s: g.__setitem__(0, 1), "never changes"),
    (lambda p, g, s: g[0].mT, r"\.mT needs 2 or more axes.*\(6,\)"),
    (lambda p, g, s: fo.eigh(g), r"square matrix.*\(4, 6\)"),
    (lambda p, g, s: fo.qr(g[0]), r"fo.qr needs 2 or more axes.*\(6,\)"),
    (lambda p, g, s: np.linalg.svd(g), "full_matrices=False"),
    (lambda p, g, s: np.linalg.qr(g, mode="complete"), "only with mode='reduced'"),
    (lambda p, g, s: np.linalg.inv(g), "fo.eigh"),
    (lambda p, g, s: np.diagonal(g, 1), "main diagonal"),
    (lambda p, g, s: fo.matmul(g, g.mT, "float16"), "precision must be"),
    (lambda p, g, s: p + fo.argsort(g), "only for fo.take"),
    (lambda p, g, s: fo.take(p, g[0], 1), "come from fo.argsort"),
    (lambda p, g, s: fo.take(p, fo.argsort(g[0])[:2], 0), r"order 6 values, but axis 0 .* \(4, 6\) is shorter"),
    (lambda p, g, s: fo.take(p, fo.argsort(g[:3]), 1), r"\(3, 6\) cannot index axis 1 .* \(4, 6\)"),
    (lambda p, g, s: fo.take(p, fo.argsort(g), 2), "no axis 2"),
    (lambda p, g, s: fo.put(p, fo.arange(2), 0, 1), "fo.put needs indices that come from fo.argsort"),
    (lambda p, g, s: fo.put(p, fo.argsort(g[0])[:2], 0, 0), r"order 6 values, but axis 0 .* is shorter"),
    (lambda p, g, s: fo.put(p, fo.argsort(g)[:, 0], 0, 1), "cannot repeat"),
    (lambda p, g, s: fo.put(p, fo.argsort(g[0])[:2], g, 1), r"fills has shape \(4, 2\).*\(4, 6\)"),
    (lambda p, g, s: fo.concatenate([p, g.mT], 1), r"\(4, 6\) and \(6, 4\) cannot be joined along axis 1"),
    (lambda p, g, s: fo.concatenate([p, g[0]]), r"\(4, 6\) and \(6,\) cannot be joined"),
    (lambda p, g, s: fo.concatenate([p, g], 2), "no axis 2"),
    (lambda p, g, s: fo.concatenate(p), "a list of one or more"),
    (lambda p, g, s: fo.concatenate([]), "a list of one or more"),
    (lambda p, g, s: fo.concatenate([fo.argsort(g)] * 2), "only for fo.take"),
    (lambda p, g, s: fo.arange(2.5), "whole numbers"),
    (lambda p, g, s: fo.arange(2**33), r"at most 2\*\*32"),
    (lambda p, g, s: fo.triu(g[0]), r"fo.triu needs 2 or more axes.*\(6,\)"),
    (lambda p, g, s: fo.tril(g, 0.5), "used as an integer"),
    (lambda p, g, s: fo.cholesky(g), r"fo.cholesky needs a square matrix.*\(4, 6\)"),
    (lambda p, g, s: fo.solve_triangular(g, p), r"\(4, 6\) and \(4, 6\): the first must be square"),
    (lambda p, g, s: fo.solve_triangular(g.mT @ g, p), r"\(6, 6\) and \(4, 6\).*as many rows"),
    (lambda p, g, s: fo.solve_triangular(g.reshape(6, 2, 2), p.reshape(4, 2, 3)), "leading axes"),
    (lambda p, g, s: fo.orthogonalize(g, 3, "abc"), 'must be "polar_express", a triple'),
    (lambda p, g, s: fo.sum(g[0], per="row"), r"this value has shape \(6,\)"),
    (lambda p, g, s: fo.sum(g, per=(0, -2)), "an axis twice"),
    (lambda p, g, s: fo.orthogonalize(g[0]), r"2 or more axes.*\(6,\)"),
    (lambda p, g, s: fo.orthogonalize(g, 3, [(1, 2, 3)] * 2), "each of the 3 steps"),
    (lambda p, g, s, inner: inner(p, g.mT), r"\(4, 6\).*\(6, 4\)"),
]


@pytest.mark.parametrize(("function", "advice"), BAD)
def test_a_bad_shape_is_refused_at_its_line(function, advice):
    inner = [momentum()] * ("inner" in function.__code__.co_varnames)
    with pytest.raises(fo.RuleError, match=advice) as caught:
        fo.Optimizer(ones(4, 6), fo.rule(function)(*inner))
    assert str(caught.value).startswith(f"{__file__}:{function.__code__.co_firstlineno}: ")


@fo.rule
def low_rank(p, g, s, *, rank=2):
    s.init(kept=0.0, shape=(p.shape[0], rank))
    s.kept += g[:, :rank]
    return p - g


def test_rows_and_hogwild_are_refused():
    run = Run(HOST, ones(4, 6), low_rank())
    with run.refuses(ValueError, r"whole matrices \(.*test_mistakes.py:\d+\).*Rows"):
        run.step(fo.Rows([0], ones(1, 6)))
    with pytest.raises(ValueError, match=r"whole matrices.*hogwild"):
        fo.Optimizer(ones(4, 6), low_rank(), hogwild=True)


def test_state_keeps_its_shape():
    run = Run(HOST, ones(4, 6), low_rank())
    run.step(ones(4, 6))
    with run.refuses(ValueError, r"'kept' of \"0\" is \(4, 2\), but the rule now wants \(4, 3\)"):
        run.step(ones(4, 6), rank=3)
    run.step(ones(4, 6))
    assert (run.state["0"]["kept"] == 2).all()
