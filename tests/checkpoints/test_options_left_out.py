"""A load by an optimizer that was not given the saved run's options, schedules or arrays."""

import numpy as np
import pytest
from checkpoints.common import NUMPY, Run, assert_same_bits, assert_same_run, normal
from ml_dtypes import bfloat16

import fusedopt as fo

SHAPES = {"weight": (64, 64), "late": (64, 64), "bias": (5,)}
adamw = fo.rules.adamw


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (bfloat16, {}),
        (bfloat16, {"rounding": "nearest"}),
        (bfloat16, {"rounding": "master"}),
        (bfloat16, {"rounding": "residual", "state_dtype": "int8"}),
        (np.float16, {"rounding": "kahan", "state_dtype": "int4"}),
        (np.float32, {"state_dtype": {"weight/*": "float64", "*": "bfloat16"}}),
        (np.float64, {"state_dtype": "float32"}),
    ],
)
def test_the_run_is_the_unbroken_one(path, dtype, options):
    whole = Run(NUMPY, normal(SHAPES, dtype), adamw(lr=0.01), **options).steps(0, 1, without=["late"])
    whole.opt.save(path)
    resumed = Run(NUMPY, whole.params, adamw(lr=0, weight_decay=0)).steps(5)  # it has made its plans already
    resumed.opt.load(path)
    resumed.opt.load_state_dict(resumed.opt.state_dict())
    assert_same_run(resumed.steps(2, 3), whole.steps(2, 3))


def test_a_load_that_is_refused_leaves_the_storage_as_it_was():
    saved = (
        Run(NUMPY, normal(SHAPES, bfloat16), adamw(), rounding="master", state_dtype="int8").steps(0).opt.state_dict()
    )
    saved["groups"]["*"]["hyper"]["lr"] = -1.0
    run, twin = (Run(NUMPY, normal(SHAPES, bfloat16), adamw()) for _ in range(2))
    with pytest.raises(ValueError, match="lr must be"):
        run.opt.load_state_dict(saved)
    assert_same_run(run.steps(0), twin.steps(0))


@pytest.mark.parametrize(
    "options", [{"rounding": "up", "state_dtype": None}, {"rounding": "master", "state_dtype": {"*": 3}}, {}, None]
)
def test_damaged_options_are_refused(options):
    run = Run(NUMPY, normal(SHAPES), adamw())
    with pytest.raises(ValueError, match="its options are damaged"):
        run.opt.load_state_dict(run.opt.state_dict() | {"options": options})


def test_hogwild_widens_state_in_blocks():
    first = Run(NUMPY, normal(SHAPES), adamw(), state_dtype="int8").steps(0)
    second = Run(NUMPY, first.params, adamw(), hogwild=True)
    second.opt.load_state_dict(first.opt.state_dict())
    assert_same_bits(second.state, first.state)
    assert second.steps(1).opt.state_dict()["state"]["weight"]["exp_avg"].dtype == np.float32


@pytest.mark.parametrize(
    "hyper",
    [
        {"lr": lambda step: 0.1},
        {"eps": np.array(0.1)},
        {"betas": (lambda step: 0.5, 0.9)},
        {"weight_decay": {"bias": np.zeros(5, np.float32), "*": 0.1}},
    ],
    ids=["schedule", "0-d array", "in a tuple", "for one tensor"],
)
def test_a_schedule_or_an_array_must_be_given_again(path, hyper):
    Run(NUMPY, normal(SHAPES), adamw(**hyper)).steps(0).opt.save(path)
    run = Run(NUMPY, normal(SHAPES), adamw())
    with pytest.raises(ValueError, match=f"{next(iter(hyper))!r} in the group '.' was a schedule or an array"):
        run.opt.load(path)
    run.opt.hyper.update(hyper)
    run.opt.load(path)
    assert run.opt.state["bias"]["step"] == 1
