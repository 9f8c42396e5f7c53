"""Writes optimizers.pt. Run it with the release at commit 62f3c61 installed, and never with a later one."""

import copy
import io
import zipfile
from pathlib import Path

import torch

import fusedopt as fo
import fusedopt.torch as ft

PATH = Path(__file__).with_name("optimizers.pt")
SMALL, BLOCKS = [(3, 4), (5,)], [(4100,)]
LATER = [3], [4, 5]  # int8 state has been dithered otherwise since, so only its next step is the same
CLASSES = ["Adam", "AdamW", "Adagrad", "RMSprop", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD", "Rprop", "Adafactor"]


def values(shape, number):
    """The same on every machine."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count) * 37 + number * 101) % 61 - 30.5).reshape(shape) / 32


def params(shapes=SMALL, dtype=torch.float32):
    return [torch.nn.Parameter(values(shape, i).to(dtype)) for i, shape in enumerate(shapes)]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def run(optimizer, steps):
    for step in steps:
        for i, param in enumerate(params_of(optimizer)):
            param.grad = values(param.shape, 7 * step + i + 3).to(param.dtype)
        optimizer.step()
        optimizer.zero_grad()
    return [param.detach().clone() for param in params_of(optimizer)]


def with_group_rules():
    matrix, vector = params()
    groups = [{"params": [("w", matrix)]}, {"params": [("b", vector)], "rule": fo.rules.lion(lr=0.01)}]
    return ft.Optimizer(groups, fo.rules.lamb(lr=0.1), skip_nonfinite=True)


MAKERS = {name: lambda name=name: getattr(ft, name)(params(), lr=0.1) for name in [*CLASSES, "SparseAdam"]} | {
    "SGD": lambda: ft.SGD(params(), lr=0.1, momentum=0.9, dampening=0.5, max_grad_norm=0.5),
    "fused": lambda: ft.AdamW(params(), lr=0.1, amsgrad=True, fused=True),
    "bfloat16 state": lambda: ft.AdamW(params(), lr=0.1, state_dtype="bfloat16"),
    "int8 state": lambda: ft.RMSprop(params(BLOCKS, torch.bfloat16), lr=0.1, state_dtype="int8"),
    "kahan": lambda: ft.AdamW(params(dtype=torch.bfloat16), rounding="kahan"),
    "master": lambda: ft.AdamW(params(dtype=torch.float16), rounding="master"),
    "stochastic": lambda: ft.AdamW(params(dtype=torch.bfloat16), rounding="stochastic", seed=5),
    "wrappers": lambda: ft.Optimizer(params(), fo.rules.ema(fo.rules.accumulate(fo.rules.adam(lr=0.1), k=2))),
    "schedule-free": lambda: ft.Optimizer(params(), fo.rules.schedule_free_adamw(lr=0.1)),
    "state of the model": lambda: ft.Optimizer(params(), fo.rules.prodigy(d0=0.01)),
    "a group's rule": with_group_rules,
}

if __name__ == "__main__":
    runs = {}
    for name, make in MAKERS.items():
        weights, pickled = run(optimizer := make(), range(3)), io.BytesIO()
        torch.save(optimizer, pickled)
        runs[name] = {"weights": weights, "state_dict": copy.deepcopy(optimizer.state_dict())}
        runs[name] |= {
            "pickle": pickled.getvalue(),
            "later": [run(optimizer, s) for s in LATER[: 1 if "int8" in name else 2]],
        }
    rules = {name: rule for name, rule in vars(fo.rules).items() if isinstance(rule, type(fo.rules.sgd))}
    torch.save({"runs": runs, "rules": rules}, whole := io.BytesIO())
    with zipfile.ZipFile(whole) as plain, zipfile.ZipFile(PATH, "w", zipfile.ZIP_DEFLATED) as packed:
        for entry in plain.namelist():
            packed.writestr(entry, plain.read(entry))
