"""The weights that other projects' optimizers reach, for those that the tests cannot install.

To record them again, put these on the path and run `python -m rules.recorded_peers` in `tests`:
microsoft/dion at 0a059a4, karpathy/nanochat at 92d63d4, emerging-optimizers 0.3.0 and apollo-torch 1.0.3.
"""

import functools
import importlib
import importlib.util
import sys
import types
import typing
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from rules.matrix_runs import problem, theirs
from rules.peers import TorchRun, in_float64

import fusedopt as fo

FILE = Path(__file__).parent / "stored" / "peers.npz"
SHAPES = {
    "dion2": [(7, 12), (12, 5), (2, 6, 6)],
    "kl_soap": [(5, 5), (3, 3)],  # a covariance of any other has a null space at first
    "apollo": [(4, 9), (9, 4), (5, 5)],
    "nanochat": [(5, 8), (8, 5), (6,)],
}
CASES = {
    "dion2": [
        {"flatten": False},
        {"flatten": False, "fraction": 0.6, "ef_decay": 0.5, "weight_decay": 0.3, "adjust_lr_fn": "match_rms_adamw"},
    ],
    "kl_soap": [
        {"eps": 0.01, "max_update_rms": 0.3},
        {"eps": 0.001, "max_update_rms": np.inf, "betas": (0.8, 0.9), "shampoo_beta": 0.7, "weight_decay": 0.3},
    ],
    "apollo": [{"rank": 2, "update_proj_gap": 7}, {"rank": 1, "scale": 128.0, "scale_type": "tensor"}],
    "nanochat": [{"lr": 0.02, "weight_decay": 0.5}],
}


def recorded(name, hyper):
    with np.load(FILE) as stored:
        return {str(shape): stored[f"{name} {CASES[name].index(hyper)} {shape}"] for shape in SHAPES[name]}


def _module(name):
    """Without its package's `__init__`, which imports what needs a GPU."""
    package = name.partition(".")[0]
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(name)


def _dion2(params, grads, adjust_lr_fn=None, **hyper):
    """With the Polar Express of the paper's listing."""
    triples = [
        (8.28721201814563, -23.595886519098837, 17.300387312530933),
        (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
        (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
        (3.3184196573706015, -2.488488024314874, 0.51004894012372),
        (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    ]

    def polar_express(x, epsilon):
        x = x / (1.01 * x.norm(dim=(-2, -1), keepdim=True))
        for a, b, c in triples:
            gram = x @ x.mT / 1.01**2
            x = (a * x + (b * gram + c * gram @ gram) @ x) / 1.01
        return x

    hyper["adjust_lr"] = "rms_norm" if adjust_lr_fn else "spectral_norm"
    make = functools.partial(_module("dion.dion2").Dion2, newton_schulz_func=polar_express, **hyper)
    return theirs(make, params, grads).weights


def _kl_soap(params, grads, **hyper):
    with mock.patch.object(typing, "override", lambda method: method, create=True):  # Python 3.12 has it
        soap = _module("emerging_optimizers.soap.soap").SOAP
    return theirs(functools.partial(soap, lr=3e-3, use_kl_shampoo=True, **hyper), params, grads).weights


@fo.rule
def uncorrected_adam(p, g, s, *, lr=0.01, weight_decay=0.3):
    s.m, s.v = fo.lerp(s.m, g, 0.1), fo.lerp(s.v, g * g, 0.001)
    return p - lr * s.m / (fo.sqrt(s.v) + 1e-6)


def _apollo(params, grads, **hyper):
    """Without bias correction, and with our projections."""
    module = _module("apollo_torch.apollo")
    group = {
        "update_proj_gap": 200,
        "scale": 1.0,
        "scale_type": "channel",
        "proj": "random",
        "proj_type": "std",
    } | hyper
    run = TorchRun(
        lambda ps: module.AdamW([{"params": ps, **group}], 0.01, weight_decay=0.3, correct_bias=False), params
    )
    drawing = fo.Optimizer({key: 0 * p for key, p in params.items()}, fo.rules.apollo(uncorrected_adam, **hyper))

    def projection(projector, grad, rank, type, seed):
        drawn = torch.tensor(drawing.state[str(tuple(grad.shape))]["apollo.projection"])
        return drawn if type == "left" else drawn.T

    with mock.patch.object(module.GradientProjector, "get_orthogonal_matrix", projection):
        for tree in grads:
            drawing.step(tree)
            run.set_grads(tree)
            run.step()
    return run.weights


def _nanochat(params, grads, **hyper):
    def make(params):
        *matrices, vector = params
        muon = {"kind": "muon", "momentum": 0.95, "beta2": 0.9, "ns_steps": 5}
        adamw = {"params": [vector], "kind": "adamw", "betas": (0.8, 0.95), "eps": 1e-10}
        return _module("nanochat.optim").MuonAdamW([*({"params": [p]} | muon | hyper for p in matrices), adamw | hyper])

    sys.modules["nanochat.common"] = types.SimpleNamespace(COMPUTE_DTYPE=torch.float64)
    return theirs(make, params, grads).weights


if __name__ == "__main__":
    found = {}
    for name, cases in CASES.items():
        for number, hyper in enumerate(cases):
            with in_float64():
                weights = globals()[f"_{name}"](*problem(SHAPES[name]), **hyper)
            found |= {f"{name} {number} {key}": value for key, value in weights.items()}
    np.savez(FILE, **found)
