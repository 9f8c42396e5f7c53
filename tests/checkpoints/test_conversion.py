"""Loading into other formats, and the memory and disk that a checkpoint takes."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from checkpoints.common import NUMPY, SHAPES, Run, assert_same_bits, assert_same_run, keep, noisy, normal
from ml_dtypes import bfloat16

import fusedopt as fo

STATE_DTYPES = ["float64", "float32", "bfloat16", "int8"]


@pytest.mark.parametrize("target", STATE_DTYPES)
@pytest.mark.parametrize("source", STATE_DTYPES)
def test_state_is_rounded_to_the_nearest_of_another_state_dtype(backend, path, source, target):
    rng = np.random.default_rng(0)
    g = rng.choice([-1, 1], 4101) * 10 ** rng.uniform(-6, 0, 4101)
    g[[3, 40, 77, 99, -1]] = np.nan, np.inf, -np.inf, 0, np.nan
    run = Run(NUMPY, {"w": np.zeros_like(g)}, keep(), state_dtype=source)
    run.opt.step({"w": g})
    run.opt.save(path)
    successor = Run(backend, run.params, keep(), state_dtype=target)
    successor.opt.load(path)

    saved, loaded = (each.state["w"]["kept"] for each in (run, successor))
    assert successor.opt.state_dict()["state"]["w"]["kept"].dtype == ("uint8" if target == "int8" else target)
    if target == "int8" != source:
        np.testing.assert_allclose(loaded, saved.astype(np.float64), rtol=2**-3)  # half a step of 2 mantissa bits
    else:
        np.testing.assert_array_equal(loaded.astype(np.float64), saved.astype(loaded.dtype).astype(np.float64))
    np.testing.assert_array_equal(np.isfinite(loaded), np.isfinite(g))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("target", STATE_DTYPES[1:])
def test_a_value_past_the_new_range_becomes_infinite_not_small(target):
    run = Run(NUMPY, {"w": np.zeros(4096)}, keep())
    run.opt.step({"w": np.resize([1e300, -1e300, 1], 4096)})
    successor = Run(NUMPY, {"w": np.zeros(4096, np.float32)}, keep(), state_dtype=target)
    successor.opt.load_state_dict(run.opt.state_dict())
    np.testing.assert_array_equal(successor.state["w"]["kept"], np.resize([np.inf, -np.inf, 1], 4096))


def test_bfloat16_state_loads_in_a_process_that_has_not_met_bfloat16(path):
    opt = fo.Optimizer(np.zeros(1, np.float32), fo.rules.sgd(momentum=0.5), state_dtype="bfloat16", backend="numpy")
    opt.step(np.float32([1.5]))
    opt.save(path)
    script = """
import sys, numpy as np, fusedopt as fo
opt = fo.Optimizer(np.zeros(1, np.float32), fo.rules.sgd(), backend="numpy")
opt.load(sys.argv[1])
assert opt.state["0"]["momentum_buffer"] == 1.5
"""
    subprocess.run([sys.executable, "-c", script, path], check=True, timeout=120)


def test_what_stays_wide_in_a_step_stays_wide_in_a_load(path):
    rule = fo.rules.ema(fo.rules.adafactor())
    run = Run(NUMPY, normal(SHAPES, bfloat16), rule, rounding="master").steps(0, 1)
    run.opt.save(path)
    successor = Run(NUMPY, run.params, rule, rounding="master", state_dtype="int8")
    successor.opt.load(path)
    assert_same_run(successor.steps(2), run.steps(2))


@pytest.mark.parametrize(
    ("source", "dtype", "target", "extra"),
    [
        ("master", bfloat16, "nearest", set()),
        ("master", np.float32, "master", set()),
        ("master", bfloat16, "kahan", {"rounding.compensation"}),
        ("nearest", bfloat16, "master", {"rounding.master"}),
        ("kahan", np.float16, "kahan", {"rounding.compensation"}),
        ("residual", bfloat16, "kahan", {"rounding.compensation"}),
        ("master", bfloat16, "residual", {"rounding.residual"}),
    ],
)
def test_another_rounding_or_dtype_goes_on_from_the_weights_as_they_are(path, source, dtype, target, extra):
    run = Run(NUMPY, normal({"w": (50,)}, bfloat16), noisy(), rounding=source).steps(0, 1)
    run.opt.save(path)
    start = {"w": run.params["w"].astype(dtype)}
    successor = Run(NUMPY, start, noisy(), rounding=target)
    successor.opt.load(path)
    successor.opt.hyper["lr"] = 0
    assert_same_bits(successor.steps(2).params, start)
    assert set(successor.opt.state["w"]) == {"step", "m", "v"} | extra
    assert_same_bits(successor.state["w"]["v"], run.steps(2).state["w"]["v"])


@pytest.mark.parametrize("source", ["float32", "int8"])
@pytest.mark.parametrize("target", ["int8", "int4"])
def test_a_load_raises_only_second_moments_beside_an_outlier(source, target):
    g = np.resize(np.float32([1e18, *[1e-3] * 16]), (64, 64))
    run, successor = (Run(NUMPY, {"w": g * 0}, fo.rules.adam(), state_dtype=each) for each in (source, target))
    run.opt.step({"w": g})
    successor.opt.load_state_dict(run.opt.state_dict())
    state = successor.state["w"]
    assert (state["exp_avg"] <= 1.25 * 0.1 * g).all() and (state["exp_avg_sq"] >= 0.75 * 0.001 * g**2).all()


def test_int8_state_is_shown_as_a_copy_that_refuses_writes():
    run = Run(NUMPY, normal(SHAPES), keep(), state_dtype="int8").steps(0)
    with pytest.raises(ValueError, match="read-only"):
        run.opt.state["weight"]["kept"][0] = 0


def traced(action):
    """The bytes that `action` keeps, and the most that it holds at once."""
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


class TestSize:
    COUNT = 16 << 17

    def adamw(self, state_dtype):
        params = [np.ones(1 << 17, np.float32) for _ in range(16)]
        return fo.Optimizer(params, fo.rules.adamw(), state_dtype=state_dtype)

    def stepped(self, opt):
        opt.step([np.ones(1 << 17, np.float32)] * 16)
        return opt

    def test_two_int8_slots_take_under_2_2_bytes_an_element_in_memory_and_on_disk(self, path):
        self.stepped(self.adamw("int8")).save(path)
        assert 2 < path.stat().st_size / self.COUNT < 2.2
        opt = self.adamw("int8")
        kept, _ = traced(lambda: opt.load(path))
        assert 2 < kept / self.COUNT < 2.2

    @pytest.mark.parametrize("state_dtype", ["float32", "int8"])
    def test_a_save_copies_no_state(self, path, state_dtype):
        opt = self.stepped(self.adamw(state_dtype))
        _, peak = traced(lambda: opt.save(path))
        assert peak / self.COUNT < 0.2

    @pytest.mark.parametrize(("source", "target"), [("int8", "int8"), ("int8", "bfloat16"), ("float32", "int8")])
    def test_a_load_never_holds_the_whole_state_decoded(self, path, source, target):
        self.stepped(self.adamw(source)).save(path)
        opt = self.adamw(target)
        kept, peak = traced(lambda: opt.load(path))
        assert (peak - kept) / self.COUNT < 4  # all of it would be 8
