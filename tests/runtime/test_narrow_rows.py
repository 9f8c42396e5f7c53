"""State in blocks, with sparse gradients."""

import numpy as np
import pytest
import torch
from support import Backend

import fusedopt as fo
import fusedopt.torch as ft

each_format = pytest.mark.parametrize("state_dtype", ["int8", "int4"])
# The formats that keep the rows apart, for each slot by its name.
each_named_format = pytest.mark.parametrize("state_dtype", [{"*/[mt]*": "int8"}, {"*/[mt]*": "int4_unscaled"}], ids=str)
LISTED = [[3, 99, 3, 0], [], [99, 7, 8], list(range(0, 100, 3))]


@fo.rule
def where_listed(p, g, s):
    """With no decay, so that a dense step from zeros leaves a row's state as a sparse step does."""
    s.init(total=0.5)
    s.m, s.total = s.m + g, s.total + g**2
    return p - abs(g) * s.m / fo.sqrt(s.total)


def gradients(shape):
    """Each as rows and as a dense array. Sums of these values are exact."""
    for seed, listed in enumerate(LISTED):
        indices, dense = np.array(listed, np.int64), np.zeros(shape, "f")
        values = np.random.default_rng(seed).integers(-500, 500, (len(listed), *shape[1:])).astype("f") / 256
        np.add.at(dense, indices, values)
        yield indices, values, dense


def dense_result(shape, state_dtype):
    p = np.ones(shape, "f")
    opt = fo.Optimizer(p, where_listed(), state_dtype=state_dtype, backend="numpy")
    for _, _, dense in gradients(shape):
        opt.step(dense)
    return p, opt.state["0"]


@each_named_format
def test_rows_of_whole_blocks_step_as_a_dense_gradient_does(backend, state_dtype):
    p = backend.put(np.ones((100, 48), "f"))
    opt = backend.optimizer(p, where_listed(), state_dtype=state_dtype)
    for indices, values, _ in gradients(p.shape):
        opt.step(fo.Rows(indices, backend.put(values)))
    expected, state = dense_result(p.shape, state_dtype)
    assert f"m, {state_dtype['*/[mt]*']}" in opt.explain()
    np.testing.assert_array_equal(backend.get(p), expected)
    for slot in ("m", "total"):
        np.testing.assert_array_equal(opt.state["0"][slot], state[slot])


@each_named_format
@pytest.mark.parametrize(("shape", "order"), [((100, 272), "C"), ((100, 48), "F"), ((100, 4, 12), "F")], ids=str)
def test_neither_layout_nor_length_of_the_rows_changes_a_bit(state_dtype, shape, order):
    p = np.ones(shape, "f", order)
    opt = fo.Optimizer(p, where_listed(), state_dtype=state_dtype)
    for indices, values, _ in gradients(shape):
        opt.step(fo.Rows(indices, values))
    np.testing.assert_array_equal(p, dense_result(shape, state_dtype)[0])


@each_format
def test_rows_that_are_not_listed_keep_their_bytes(state_dtype):
    opt = fo.Optimizer(np.ones((300, 16), "f"), fo.rules.adam(), state_dtype=state_dtype)
    opt.step(np.random.default_rng(0).normal(size=(300, 16)).astype("f"))
    before = opt.state_dict()["state"]["0"]
    opt.step(fo.Rows([5, 299], np.full((2, 16), 100, "f")))
    for key, now in opt.state_dict()["state"]["0"].items():
        if key.endswith(":columns"):
            np.testing.assert_array_equal(now, before[key])
        elif key != "step":
            assert np.flatnonzero((now != before[key]).reshape(300, -1).any(1)).tolist() == [5, 299]


@each_format
def test_rows_of_partial_blocks_are_refused_with_a_way_out(state_dtype):
    params = {"table": np.ones((300, 24), "f"), "small": np.ones((10, 3), "f")}
    grads = {name: fo.Rows([1], p[:1] * 2) for name, p in params.items()}
    with pytest.raises(ValueError, match=f'{state_dtype}.*Rows for "table".*rows of 24.*"table/\\*": "bfloat16"'):
        fo.Optimizer(params, fo.rules.adam(), state_dtype=state_dtype).step(grads)
    assert all((p == 1).all() for p in params.values())
    fo.Optimizer(params, fo.rules.adam(), state_dtype={"table/*": "bfloat16", "*": state_dtype}).step(grads)
    assert all((p[1] < 1).all() for p in params.values())


@each_format
def test_a_sparse_embedding_takes_narrow_state(state_dtype):
    table = torch.nn.Embedding(200, 32, sparse=True, _weight=torch.ones(200, 32))
    opt, p = ft.SparseAdam(table.parameters(), state_dtype=state_dtype), np.ones((200, 32), "f")
    plain = Backend("numpy").optimizer(p, fo.rules.sparse_adam(), state_dtype=state_dtype)
    for seed in range(3):
        indices, values = torch.tensor([4, 9 + seed, 199]), torch.randn(3, 32, generator=torch.manual_seed(seed))
        opt.zero_grad()
        table(indices).backward(values)
        opt.step()
        plain.step(fo.Rows(indices.numpy(), values.numpy()))
    np.testing.assert_array_equal(table.weight.detach(), p)
    assert {value.dtype for value in opt.state_dict()["state"][0].values() if value.ndim} == {torch.uint8}
