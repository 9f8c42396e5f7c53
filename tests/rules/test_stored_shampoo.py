"""A Shampoo run that the first release stored keeps its blocks, which divided a matrix's sides however short they were.

The files hold three steps of `RULE` on `problem(BLOCKS)`, by `fo.Optimizer.save`, and by `ft.Optimizer` as a
`state_dict` and as a pickle.
"""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from rules.test_matrix_rules import numpy_shampoo, problem
from rules.trial import assert_close

import fusedopt as fo
import fusedopt.torch as ft

STORED = Path(__file__).parent / "stored"
HYPER = {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.2, "precondition_frequency": 2, "matrix_eps": 0.1}
RULE = fo.rules.shampoo(block_size=4, **HYPER)
BLOCKS = {(7, 6): (1, 3), (4, 3): (4, 3)}
START, GRADS = problem(BLOCKS, 6)


def after(steps):
    return {
        key: numpy_shampoo(START[key], [tree[key] for tree in GRADS[:steps]], block=block, **HYPER)
        for key, block in zip(START, BLOCKS.values(), strict=True)
    }


def torch_params():
    return [torch.nn.Parameter(torch.tensor(weights)) for weights in after(3).values()]


def torch_steps(optimizer, grads):
    params = optimizer.param_groups[0]["params"]
    for tree in grads:
        for param, grad in zip(params, tree.values(), strict=True):
            param.grad = torch.tensor(grad)
        optimizer.step()
    return {key: param.detach().numpy() for key, param in zip(START, params, strict=True)}


def test_a_file_goes_on_in_its_blocks_and_so_does_the_next_checkpoint():
    weights = after(3)
    first, second = fo.Optimizer(weights, RULE), fo.Optimizer(weights, RULE)
    first.load(STORED / "shampoo.safetensors")
    first.step(GRADS[3])
    second.load_state_dict(first.state_dict())
    for tree in GRADS[4:]:
        second.step(tree)
    assert_close(weights, after(6), 1e-10)


@pytest.mark.parametrize("form", ["state_dict", "pickle"])
def test_a_torch_optimizer_goes_on_in_its_blocks(form):
    stored = torch.load(STORED / "shampoo.pt", weights_only=False)
    if form == "pickle":
        optimizer = torch.load(io.BytesIO(stored["pickle"]), weights_only=False)
    else:
        optimizer = ft.Optimizer(torch_params(), RULE)
        optimizer.load_state_dict(stored["state_dict"])
    assert_close(torch_steps(optimizer, GRADS[3:]), after(6), 1e-10)


@pytest.mark.parametrize("state_dtype", [None, {"*/left": "int8", "*/right": "int4"}], ids=str)
@pytest.mark.parametrize(("block_size", "height"), [(4, 4), ((4, "exact"), 1)], ids=str)
@pytest.mark.parametrize("stored_size", [4, {"0": 4, "*": 8}], ids=str)
def test_the_shapes_of_the_state_tell_the_blocks(stored_size, block_size, height, state_dtype):
    def make(size):
        params = [torch.nn.Parameter(torch.zeros(shape)) for shape in BLOCKS]
        for param in params:
            param.grad = torch.ones_like(param)
        return ft.Optimizer(params, fo.rules.clip_by_value(RULE), block_size=size, state_dtype=state_dtype)

    first, second = make(block_size), make(1024)
    first.step()
    saved = first.state_dict()
    saved["param_groups"][0]["block_size"] = stored_size
    second.load_state_dict(saved)
    second.step()
    state = second.state_dict()["state"][0]
    assert state["left_root"].shape[-1] == height and state["step"] == 2


def test_a_pair_must_say_exact():
    with pytest.raises(ValueError, match=r'block_size must be a number, or a pair such as \(1024, "exact"\)'):
        fo.Optimizer(np.ones((4, 4)), fo.rules.shampoo(block_size=(4, 2)))
