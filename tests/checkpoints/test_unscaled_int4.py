"""int4 state from the first release, which had no scales for columns, loads whole.

Its files hold three steps of AdamW with `state_dtype="int4"`, on a matrix whose rows are whole blocks and one whose
rows are not.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import fusedopt as fo
import fusedopt.torch as ft

STORED = Path(__file__).with_name("format-2-int4.safetensors")
SHAPES, SLOTS = {"even": (64, 64), "odd": (65, 67)}, ("exp_avg", "exp_avg_sq")
LEVELS = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, np.inf])
AS_RELEASED = {f"*/{slot}": "int4_unscaled" for slot in SLOTS}
each_option = pytest.mark.parametrize("state_dtype", [None, "int4", "int8", "float32", AS_RELEASED], ids=str)


def documented_values(arrays, key, shape):
    """As docs/checkpoints.md gives them."""
    pairs, headers = (np.asarray(arrays[f"{key}:{part}"]).astype(int) for part in ("int4", "scales"))
    codes = np.stack([pairs & 15, pairs >> 4], -1).ravel()[: np.prod(shape)]
    headers = headers.repeat(16)[: codes.size]
    signed = np.where(codes > 8, -1, 1) * LEVELS[codes % 8] * 2.0 ** (headers // 2 - 64)
    return np.where(headers & 1, signed, LEVELS[codes] * 2.0 ** (headers - 127)).reshape(shape)


@each_option
def test_a_file_loads_whole_and_goes_on(state_dtype):
    params, arrays = {name: np.ones(shape, "f") for name, shape in SHAPES.items()}, load_file(STORED)
    opt = fo.Optimizer(params, fo.rules.adamw(), state_dtype=state_dtype)
    opt.load(STORED)
    for name, shape in SHAPES.items():
        for slot in SLOTS:
            np.testing.assert_array_equal(opt.state[name][slot], documented_values(arrays, f"{name}/{slot}", shape))
    opt.step({name: np.zeros(shape, "f") for name, shape in SHAPES.items()})
    before = documented_values(arrays, "even/exp_avg_sq", SHAPES["even"])
    assert opt.state["even"]["exp_avg_sq"].sum() == pytest.approx(0.999 * before.sum(), rel=0.02)
    assert ("exp_avg:columns" in opt.state_dict()["state"]["even"]) == (state_dtype in (None, "int4"))


def assert_holds(optimizer, saved):
    wide = ft.AdamW([torch.ones(shape, requires_grad=True) for shape in SHAPES.values()], state_dtype="float32")
    wide.load_state_dict(optimizer.state_dict())
    for i, shape in enumerate(SHAPES.values()):
        for slot in SLOTS:
            expected = documented_values(saved["state"][i], slot, shape)
            np.testing.assert_array_equal(wide.state_dict()["state"][i][slot], expected)


@each_option
def test_a_torch_state_dict_loads_whole(state_dtype):
    saved = torch.load(STORED.with_suffix(".pt"), weights_only=False)["state_dict"]
    params = [torch.ones(shape, dtype=torch.bfloat16, requires_grad=True) for shape in SHAPES.values()]
    optimizer = ft.AdamW(params, state_dtype=state_dtype)
    optimizer.load_state_dict(saved)
    assert_holds(optimizer, saved)
    if state_dtype == AS_RELEASED:  # the very tensors, which is what a distributed checkpoint needs
        torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)


def test_a_pickled_optimizer_opens_whole_and_goes_on():
    stored = torch.load(STORED.with_suffix(".pt"), weights_only=False)
    optimizer = stored["optimizer"]
    assert_holds(optimizer, torch.load(STORED.with_suffix(".pt"), weights_only=False)["state_dict"])
    for param in optimizer.param_groups[0]["params"]:
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert [own["step"] for own in optimizer.state_dict()["state"].values()] == [4, 4]
