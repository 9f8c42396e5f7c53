"""Twin sets of parameters, one for us and one for a peer, and equal gradients for both."""

import copy
import functools
import importlib
import io

import torch

import fusedopt.torch as ft

# torch's classes that take vectors
NAMES = [name for name in ft.__all__ if name in torch.optim.__all__ and name not in ("Optimizer", "Muon")]
SHAPES = [(5, 7), (9,), ()]


def noise(shape, seed, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def make_params(shapes=SHAPES, dtype=torch.float32):
    return [torch.nn.Parameter(noise(shape, i, dtype)) for i, shape in enumerate(shapes)]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_grads(optimizer, step):
    """They depend only on the step, and on each parameter's place and shape."""
    for i, param in enumerate(params_of(optimizer)):
        grad = noise(param.shape, 1000 * (step + 1) + i, torch.complex64 if param.is_complex() else torch.float32)
        grad = grad.to(param.device, param.dtype)
        param.grad = grad.to_sparse() if isinstance(optimizer, torch.optim.SparseAdam) else grad


def run(optimizer, steps, first=0):
    for step in range(first, first + steps):
        give_grads(optimizer, step)
        optimizer.step()
    return optimizer


def twins(name="AdamW", shapes=SHAPES, dtype=torch.float32, **kwargs):
    """Ours and torch's."""
    return [getattr(m, name)(make_params(shapes, dtype), **copy.deepcopy(kwargs)) for m in (ft, torch.optim)]


def assert_alike(ours, theirs, tolerance=2e-6):
    torch.testing.assert_close(params_of(ours), params_of(theirs), rtol=tolerance, atol=tolerance)


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def snapshot(optimizer):
    return copy.deepcopy((params_of(optimizer), optimizer.state_dict()))


def assert_unchanged(optimizer, before):
    params, saved = snapshot(optimizer)
    torch.testing.assert_close((params, saved["state"]), (before[0], before[1]["state"]), rtol=0, atol=0)
    assert saved["param_groups"] == before[1]["param_groups"]


@functools.cache
def lazy():
    """The name of a device that no kernel can reach."""
    importlib.import_module("torch._lazy.ts_backend").init()
    return "lazy"
