"""Writes storage.pt. Run it with the release at commit 78dc1be installed, and never with a later one."""

import copy
import io
import zipfile
from pathlib import Path

import numpy as np
import torch
from pytorch.released.record import BLOCKS, SMALL, params, params_of, run
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import fusedopt as fo
import fusedopt.torch as ft

PATH = Path(__file__).with_name("storage.pt")
BF16 = torch.bfloat16


def with_group_rule(params, **options):
    return ft.Muon([{"params": params[:1]}, {"params": params[1:], "rule": fo.rules.adamw()}], **options)


def any_rule(params, **options):
    return ft.Optimizer(params, fo.rules.adamw(), **options)


def centered(params, **options):
    return ft.RMSprop(params, centered=True, **options)


# What makes the optimizer, its parameters' shapes and dtype, and the options that it was recorded with.
RUNS = {
    "float32": (ft.AdamW, SMALL, torch.float32, {}),
    "float64 state": (ft.AdamW, SMALL, torch.float32, {"state_dtype": "float64"}),
    "bfloat16": (ft.AdamW, SMALL, BF16, {}),
    "bfloat16 state": (ft.AdamW, SMALL, torch.float32, {"state_dtype": "bfloat16"}),
    "master": (ft.AdamW, SMALL, BF16, {"rounding": "master"}),
    "residual": (ft.AdamW, SMALL, BF16, {"rounding": "residual"}),
    "int8": (ft.AdamW, BLOCKS, BF16, {"rounding": "residual", "state_dtype": "int8"}),
    "int4": (ft.AdamW, [(64, 64)], BF16, {"rounding": "stochastic", "state_dtype": "int4"}),
    "any rule": (any_rule, SMALL, BF16, {"rounding": "master"}),
    "a group's rule": (with_group_rule, SMALL, torch.float32, {}),
    "centered": (centered, SMALL, torch.float32, {"state_dtype": "bfloat16"}),
}


def make(name, **options):
    maker, shapes, dtype, _ = RUNS[name]
    return maker(params(shapes, dtype), **options)


def model_of(optimizer):
    return torch.nn.ParameterList(params_of(optimizer))


if __name__ == "__main__":
    runs = {}
    for name, (*_, options) in RUNS.items():
        weights, pickled = run(optimizer := make(name, **options), range(3)), io.BytesIO()
        torch.save(optimizer, pickled)
        saved, distributed = optimizer.state_dict(), get_optimizer_state_dict(model_of(optimizer), optimizer)
        runs[name] = copy.deepcopy({"weights": weights, "state_dict": saved, "distributed": distributed})
        runs[name] |= {"pickle": pickled.getvalue(), "next": run(optimizer, [3])}
    scheduled = ft.Optimizer(params(), fo.rules.sgd(momentum=lambda step: 0.5))
    arrays = fo.Optimizer(np.ones(3), fo.rules.sgd(lr=lambda step: 0.5))
    run(scheduled, [0])
    arrays.step(np.ones(3))
    schedules = {"torch": copy.deepcopy(scheduled.state_dict()), "arrays": arrays.state_dict()}
    torch.save({"runs": runs, "schedules": schedules}, whole := io.BytesIO())
    with zipfile.ZipFile(whole) as plain, zipfile.ZipFile(PATH, "w", zipfile.ZIP_DEFLATED) as packed:
        for entry in plain.namelist():
            packed.writestr(entry, plain.read(entry))
