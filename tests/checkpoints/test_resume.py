"""A resumed run equals an unbroken one, bit for bit."""

import inspect
import math
import pickle

import numpy as np
import pytest
from checkpoints.common import NUMPY, SHAPES, Run, assert_same_bits, assert_same_run, every_extent, noisy, normal
from ml_dtypes import bfloat16
from support import Backend

import fusedopt as fo

R = fo.rules
ROUNDINGS = ("nearest", "stochastic", "kahan", "master", "residual")
WEIGHTS = [
    ("float64", "nearest"),
    ("float32", "nearest"),
    *((d, r) for d in ("float16", "bfloat16") for r in ROUNDINGS),
]
SMALL = {"matrix": (3, 4), "cube": (2, 3, 2)}


def resumed(run, path, backend, rule, **options):
    run.opt.save(path)
    successor = Run(backend, run.params, rule, **options)
    successor.opt.load(path)
    return successor


def assert_resumes(path, params, rule, *, before=(0, 1), after=(2, 3), **options):
    """The successor starts with another seed, so the file must bring that too."""
    broken = Run(NUMPY, params, rule, seed=5, **options).steps(*before)
    successor = resumed(broken, path, NUMPY, rule, **options).steps(*after)
    assert_same_run(successor, Run(NUMPY, params, rule, seed=5, **options).steps(*before, *after))


@pytest.mark.parametrize("state_dtype", [None, "float64", "bfloat16", "int8", "int4"])
@pytest.mark.parametrize(("dtype", "rounding"), WEIGHTS)
def test_every_format_resumes_with_its_noise(path, dtype, rounding, state_dtype):
    params = normal({"weight": SHAPES["weight"]}, dtype)
    assert_resumes(path, params, noisy(), before=[0], after=[1], rounding=rounding, state_dtype=state_dtype)


@pytest.mark.parametrize(
    ("rule", "shapes", "dtype", "options"),
    [
        (noisy, SHAPES, "float16", {"rounding": "master"}),
        (noisy, SHAPES, "bfloat16", {"rounding": "stochastic", "state_dtype": "bfloat16"}),
        (noisy, {"weight": SHAPES["weight"]}, "bfloat16", {"rounding": "kahan", "state_dtype": "int8"}),
        (noisy, {"weight": SHAPES["weight"]}, "bfloat16", {"rounding": "residual", "state_dtype": "int4"}),
        (every_extent, {"a": (3, 20), "b": (3, 20)}, "float64", {}),
    ],
    ids=["master", "bfloat16", "int8", "int4", "every extent"],
)
def test_a_run_is_handed_from_each_back_end_to_each(path, rule, shapes, dtype, options):
    relay = ["numpy", "llvm", "llvm", "opencl", "opencl", "numpy", "opencl", "llvm", "numpy"]
    run = Run(NUMPY, normal(shapes, dtype), rule(), seed=2**70, **options)
    for number, name in enumerate(relay):
        run = resumed(run, path, Backend(name), rule(), **options).steps(number)
    assert_same_run(run, Run(NUMPY, normal(shapes, dtype), rule(), seed=2**70, **options).steps(*range(len(relay))))


@pytest.mark.parametrize("name", R.__all__)
def test_every_built_in_rule_resumes(path, name):
    definition = getattr(R, name)
    rule = definition(R.adam()) if "inner" in inspect.signature(definition).parameters else definition()
    assert_resumes(path, normal({"matrix": (3, 4)}), rule, before=[0], after=[1, 2])


@pytest.mark.parametrize("at", range(5))
def test_wrappers_resume_at_any_point_of_their_cycles(path, at):
    rule = R.accumulate(R.lookahead(R.ema(R.adagrad(initial_accumulator_value=0.1)), k=2), k=2)
    assert_resumes(path, normal(SMALL), rule, before=range(at), after=range(at, 6))


def test_a_tensor_that_has_not_stepped_starts_after_the_load(path):
    def start():
        return Run(NUMPY, normal(SMALL), every_extent()).steps(0, 1, without=["matrix"])

    successor = resumed(start(), path, NUMPY, every_extent())
    assert dict(successor.opt.state["matrix"]) == {"step": 0}
    assert_same_run(successor.steps(2, 3), start().steps(2, 3))


def test_a_schedule_goes_on_from_the_unskipped_steps(path):
    asked = []
    rule = noisy(lr=lambda step: asked.append(step) or 0.1)
    run = Run(NUMPY, normal(SMALL), rule, skip_nonfinite=True).steps(0, 1, 2)
    assert run.opt.step({name: p * np.inf for name, p in run.params.items()}).skipped
    resumed(run, path, NUMPY, rule).steps(3)
    assert asked[-1] == 3


def test_a_schedule_that_has_run_out_does_not_cost_the_checkpoint(path):
    rule = noisy(lr=[0.1, 0.2].__getitem__)
    run = Run(NUMPY, normal(SMALL), rule).steps(0, 1)
    assert_same_run(resumed(run, path, NUMPY, rule), run)


def test_hyperparameters_come_from_the_file(path):
    def rules():
        return {"cube": R.adamw(), "*": R.clip_by_global_norm(noisy())}

    run = Run(NUMPY, normal(SMALL), rules()).steps(0)
    run.opt.groups["cube"].update(amsgrad=True, lr=np.float32(0.3))
    run.opt.groups["*"].update({"betas": [0.5, 1 / 3], "lr": {"m*": 0.25}, "clip_by_global_norm.max_norm": math.inf})
    successor = resumed(run, path, NUMPY, rules())
    assert successor.opt.groups["*"]["betas"] == (0.5, 1 / 3)
    assert_same_run(successor.steps(1, 2), run.steps(1, 2))


def test_a_schedule_or_an_array_that_the_loader_was_given_stays(path):
    mask, schedule = normal(SMALL), lambda step: 0.5
    successor = resumed(Run(NUMPY, normal(SMALL), noisy()), path, NUMPY, noisy(lr=mask, betas=(schedule, 0.5)))
    assert successor.opt.hyper["lr"]["cube"] is mask["cube"]
    assert successor.opt.hyper["betas"] == (schedule, 0.5)


def test_a_group_without_tensors_need_not_be_in_the_file(path):
    run = Run(NUMPY, normal(SMALL), noisy()).steps(0)
    assert_same_run(resumed(run, path, NUMPY, {"*": noisy(), "cube": R.sgd()}).steps(1), run.steps(1))


def test_sparse_steps_resume(path):
    def step(run, rows):
        run.opt.step({"table": fo.Rows(np.array(rows), np.ones((len(rows), 4), np.float32))})
        return run

    rule, options = R.ema(R.sparse_adam(lr=0.1)), {"rounding": "kahan", "state_dtype": "bfloat16"}
    run = step(Run(NUMPY, normal({"table": (6, 4)}, bfloat16), rule, **options), [1, 4])
    assert_same_run(step(resumed(run, path, NUMPY, rule, **options), [0, 4]), step(run, [0, 4]))


def test_a_load_rewinds_an_optimizer_that_has_gone_on(backend, path):
    run = Run(backend, normal({"bias": (5,)}), noisy())
    grads = backend.put(normal({"bias": (5,)}, seed=1))
    step = run.opt.bind(grads)
    step()
    run.opt.save(path)
    step()
    expected = run.state
    step()
    run.opt.load(path)
    step()
    assert_same_bits(run.state, expected)


def test_a_save_while_evaluating_holds_the_training_state(path):
    rule = R.ema(noisy(), decay=0.5)
    run = Run(NUMPY, normal(SMALL, bfloat16), rule, rounding="master").steps(0, 1)
    successor = Run(NUMPY, run.params, rule, rounding="master")
    with run.opt.evaluating():
        run.opt.save(path)
    successor.opt.load(path)
    assert_same_run(successor.steps(2), run.steps(2))


def test_float32_state_of_a_bfloat16_parameter_stays_float32(backend, path):
    run = Run(NUMPY, normal(SMALL, bfloat16), R.adamw()).steps(0, 1)
    loaded = resumed(run, path, backend, R.adamw()).state
    assert loaded["cube"]["exp_avg"].dtype == np.float32
    assert_same_bits(loaded, run.state)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_state_stays_paired_by_index_in_another_layout(backend, path, orders, state_dtype):
    run = Run(NUMPY, {"w": np.ones(SHAPES["weight"], np.float32, orders[0])}, noisy(), state_dtype=state_dtype).steps(0)
    run.opt.save(path)
    successor = Run(backend, {"w": np.array(run.params["w"], order=orders[1])}, noisy(), state_dtype=state_dtype)
    successor.opt.load(path)
    successor.opt.save(path)
    assert_same_bits(successor.state, run.state)
    last = Run(NUMPY, run.params, noisy(), state_dtype=state_dtype)
    last.opt.load(path)
    assert_same_run(last.steps(1), run.steps(1))


def test_odd_names_and_shapes_resume_in_another_order(path):
    shapes = {"a/m": (2,), "a": (), "a/m:headers": (0, 3), "__metadata__": (1,), 'é "Infinity"\n': (2,), "": (1, 1)}
    run = Run(NUMPY, normal(shapes), noisy()).steps(0)
    run.opt.save(path)
    successor = Run(NUMPY, dict(reversed(run.params.items())), noisy())
    successor.opt.load(path)
    for each in (run, successor):
        each.opt.step(normal(shapes, seed=1))
    assert_same_run(successor, run)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_a_state_dict_can_be_pickled_and_resumed(state_dtype):
    run = Run(NUMPY, normal(SHAPES), noisy(lr=0.2), state_dtype=state_dtype, seed=3).steps(0)
    successor = Run(NUMPY, run.params, noisy(), state_dtype=state_dtype)
    successor.opt.load_state_dict(pickle.loads(pickle.dumps(run.opt.state_dict())))
    assert_same_run(successor.steps(1), run.steps(1))


def test_a_state_dict_is_a_copy_both_ways(backend):
    rates = {"*": 0.1}
    run = Run(backend, normal({"bias": (5,)}), noisy(lr=rates)).steps(0)
    saved, before = run.opt.state_dict(), run.state
    run.steps(1)
    rates["*"] = 0.2
    assert_same_bits(saved["state"]["bias"]["m"], before["bias"]["m"])

    run.opt.load_state_dict(saved)
    saved["state"]["bias"]["m"][:] = 7
    saved["groups"]["*"]["hyper"]["lr"]["*"] = 0.3
    assert_same_bits(run.state, before)
    assert run.opt.hyper["lr"] == {"*": 0.1}
    run.steps(1)
    assert (saved["state"]["bias"]["m"] == 7).all()


def test_a_string_that_numpy_picked_is_saved_as_a_string(tmp_path):
    rule = fo.rule(lambda p, g, s, *, mode="plain": p - g)
    fo.Optimizer(np.ones(1), rule(mode=np.array(["signed"])[0])).save(tmp_path / "file")
    resumed = fo.Optimizer(np.ones(1), rule())
    resumed.load(tmp_path / "file")
    assert resumed.hyper["mode"] == "signed"
