"""The formats of docs/checkpoints.md. The files beside this were saved from `trained`: never write them again."""

import json
import math
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints.common import NUMPY, Run, assert_same_bits
from ml_dtypes import bfloat16

import fusedopt as fo
import fusedopt.torch as ft

FROZEN = Path(__file__).with_name("format-1.safetensors")
GRADS = {
    "table": (np.linspace(-1, 2, 4097) ** 3).reshape(17, 241).astype(bfloat16),
    "head/w": np.float32([[1, 2, 3], [6, 5, 4]]),
    "unused": None,
}


@fo.rule
def tally(p, g, s, *, limit=1.0):
    s.init(rows=0.0, per="row")
    s.init(own=0.0, per="tensor")
    s.init(shared=0.5, per="model")
    s.rows += fo.sum(g, per="row")
    s.own += fo.amax(g)
    s.shared *= 2
    return p - fo.minimum(g, limit)


FIRST = {"state_dtype": "int8", "rounding": "kahan"}
SECOND = {"state_dtype": "int4", "rounding": "residual"}


def fresh(backend, seed=0, lr=1.0, limit=1.0, options=FIRST):
    params = {"table": np.ones((17, 241), bfloat16), "head/w": np.zeros((2, 3), np.float32), "unused": np.zeros(2)}
    rules = {"head/*": fo.rules.ema(tally(limit=limit), decay=0.5), "*": fo.rules.adamw(lr=lr, betas=(0.5, 0.75))}
    return Run(backend, params, rules, seed=seed, **options)


def trained(options=FIRST):
    run = fresh(NUMPY, seed=11, lr=0.001, limit=math.inf, options=options)
    for _ in range(2):
        run.opt.step(GRADS)
    return run


def parsed(path):
    """The metadata and the arrays, read without fusedopt or safetensors. The checksums must hold."""
    content = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", content)[0]
    header = json.loads(content[8:start])
    texts = header.pop("__metadata__")
    checksums = json.loads(texts.pop("fusedopt.checksums"))
    data = {key: content[start:][slice(*about["data_offsets"])] for key, about in header.items()}
    assert checksums == {key: zlib.crc32(part) for key, part in (data | {k: texts[k].encode() for k in texts}).items()}

    dtypes = {"F64": "<f8", "F32": "<f4", "BF16": bfloat16, "U8": "u1", "I8": "i1"}
    arrays = {key: np.frombuffer(data[key], dtypes[it["dtype"]]).reshape(it["shape"]) for key, it in header.items()}
    strict = json.JSONDecoder(parse_constant={}.__getitem__)  # no NaN or Infinity
    return {key: strict.decode(text) for key, text in texts.items()}, arrays


def test_the_first_format_still_loads(backend):
    run = fresh(backend)
    run.opt.load(FROZEN)
    saved, state = run.opt.state_dict(), run.state
    assert (saved["seed"], saved["steps"]) == (11, 2)
    assert (run.opt.groups["*"]["lr"], run.opt.hyper["limit"]) == (0.001, math.inf)

    g = GRADS["table"].astype(np.float64)
    np.testing.assert_allclose(state["table"]["exp_avg"], (1 - 0.5**2) * g, rtol=0.25)
    np.testing.assert_allclose(state["table"]["exp_avg_sq"], (1 - 0.75**2) * g**2, rtol=0.25)
    # Each step took 0.001 and a little decay from 1, which was too little to show after the first.
    np.testing.assert_allclose(state["table"]["rounding.compensation"][-1].astype(float), 2**-8 - 0.002, atol=1e-4)
    assert_same_bits(
        state["head/w"],
        {
            "ema.step": np.array(2),
            "step": np.array(2),
            "ema.average": -1.25 * GRADS["head/w"],
            "rows": np.float32([[12], [30]]),
            "own": np.array(12.0),
            "shared": np.array(2.0),
        },
    )
    assert state["unused"] == {"step": 0}
    for key, array in parsed(FROZEN)[1].items():
        name, _, slot = key.rpartition("/")
        assert_same_bits(saved["state"][name][slot], array)


def test_a_run_goes_on_from_the_first_format():
    run = fresh(NUMPY)
    run.opt.load(FROZEN)
    run.opt.step(GRADS)
    assert run.state["head/w"]["shared"] == 4
    np.testing.assert_array_equal(run.params["head/w"], -GRADS["head/w"])
    assert abs(np.mean(run.state["table"]["exp_avg"] / GRADS["table"]) - (1 - 0.5**3)) < 0.005


@pytest.mark.parametrize("state_dtype", ["int8", "int4", None])
def test_a_run_goes_on_from_the_first_releases_torch_state_dict(state_dtype):
    """It holds int8 state, after two steps of `ft.AdamW` with betas of 0.5 and 0.75."""
    saved = torch.load(FROZEN.with_suffix(".pt"), weights_only=True)
    param = torch.nn.Parameter(torch.ones(17, 241))
    opt, wide = ft.AdamW([param], state_dtype=state_dtype), ft.AdamW([param], state_dtype="float32")
    opt.load_state_dict(saved)
    if state_dtype != "int4":
        torch.testing.assert_close(opt.state_dict()["state"], saved["state"], rtol=0, atol=0)
    g = param.grad = torch.linspace(-1, 2, 4097).reshape(17, 241) ** 3
    opt.step()
    wide.load_state_dict(opt.state_dict())
    for name, expected in {"exp_avg": (1 - 0.5**3) * g, "exp_avg_sq": (1 - 0.75**3) * g**2}.items():
        assert abs((wide.state[param][name] / expected)[abs(g) > 0.01].mean() - 1) < 0.01


def test_the_second_format_still_loads(backend):
    run = fresh(backend, options=SECOND)
    run.opt.load(FROZEN.with_stem("format-2"))
    state, g = run.state["table"], GRADS["table"].astype(np.float64)
    large = abs(g) > 0.01  # smooth, so each block is about level
    for name, expected in {"exp_avg": (1 - 0.5**2) * g, "exp_avg_sq": (1 - 0.75**2) * g**2}.items():
        ratios = state[name][large] / expected[large]
        assert abs(ratios.mean() - 1) < 0.01 and abs(ratios - 1).max() < 0.75
    # Two steps took 0.001 each and a little decay from 1, which the weight 1 - 2**-8 overshoots by 125 units of 2**-16.
    assert abs(np.median(state["rounding.residual"][-1]) - 125) < 10


@pytest.mark.parametrize(("version", "options"), [(1, FIRST), (2, SECOND)])
def test_an_old_file_keeps_its_rounding_and_narrow_state_with_no_options(version, options):
    told, untold = fresh(NUMPY, options=options), fresh(NUMPY, options={})
    for run in (told, untold):
        run.opt.load(FROZEN.with_stem(f"format-{version}"))
    name = {"kahan": "rounding.compensation", "residual": "rounding.residual"}[options["rounding"]]
    assert_same_bits(untold.state["table"][name], told.state["table"][name])
    untold.opt.step(GRADS)
    saved = untold.opt.state_dict()
    assert saved["options"]["rounding"] == options["rounding"]
    assert sum(np.asarray(array).nbytes for array in saved["state"]["table"].values()) < 4.2 * 17 * 241


def test_a_save_writes_the_third_format_which_adds_to_the_first(path):
    trained().opt.save(path)
    (metadata, arrays), (frozen_metadata, frozen_arrays) = parsed(path), parsed(FROZEN)
    assert [group.pop("unsaved") for group in metadata["fusedopt.groups"].values()] == [[], []]
    options = {"rounding": "kahan", "state_dtype": {"*": "int8"}}
    assert metadata == frozen_metadata | {"fusedopt.format": 3, "fusedopt.options": options}
    assert {k: (v.dtype, v.shape) for k, v in arrays.items()} == {
        k: (v.dtype, v.shape) for k, v in frozen_arrays.items()
    }
