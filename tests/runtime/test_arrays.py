"""Arrays as users have them: any length, layout and place."""

import itertools
import os

import numpy as np
import pytest
from ml_dtypes import bfloat16
from runtime.common import HOST, Run, assert_same, floats, momentum, ones, view, whole_numbers

import fusedopt as fo

SENTINEL = 99


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, bfloat16])
def test_every_length_at_odd_offsets_is_updated_and_no_sentinel_is_touched(backend, dtype):
    starts = list(itertools.accumulate(range(1, 132), initial=1))
    cuts = [lambda a, n=n: a[starts[n] : starts[n] + n] for n in range(131)]
    p, g, expected_p, expected_g = np.full((4, starts[-1]), SENTINEL, dtype)
    for n, cut in enumerate(cuts):
        cut(p)[:], cut(g)[:] = whole_numbers((2, n), seed=n)
        cut(expected_p)[:], cut(expected_g)[:] = cut(p) - cut(g) * 0.75, 0
    buffers = backend.put([p, g])
    params, grads = ([view(backend, buffer, cut) for cut in cuts] for buffer in buffers)
    opt = backend.optimizer(params, momentum(), zero_grads=True)
    opt.step(grads)
    opt.step(grads)
    assert_same(backend.get(buffers), [expected_p, expected_g])


SHAPE = (2, 3, 5, 19)
SIZE = 570
LAYOUTS = {
    "dense": lambda a: a[:SIZE].reshape(SHAPE),
    "fortran": lambda a: a[:SIZE].reshape(SHAPE, order="F"),
    "channels last": lambda a: a[:SIZE].reshape(2, 5, 19, 3).transpose(0, 3, 1, 2),
    "every second": lambda a: a[1 : 2 * SIZE : 2].reshape(SHAPE),
    "reversed": lambda a: a[:SIZE][::-1].reshape(SHAPE),
    "cropped": lambda a: a[: 2 * 4 * 6 * 21].reshape(2, 4, 6, 21)[:, 1:, :5, 1:20],
}
BROADCAST = {
    "one value": lambda a: np.broadcast_to(a[3:4], SHAPE),
    "one row": lambda a: np.broadcast_to(a[:19], SHAPE),
    "one a channel": lambda a: np.broadcast_to(a[:3].reshape(3, 1, 1), SHAPE),
}


def check_pairing(backend, param, grad):
    p, g = whole_numbers((2, 2 * SIZE))
    cut_p, cut_g = LAYOUTS[param], (LAYOUTS | BROADCAST)[grad]
    buffers = backend.put([p, g])
    opt = backend.optimizer(view(backend, buffers[0], cut_p), momentum())
    for _ in range(2):
        opt.step(view(backend, buffers[1], cut_g))
    cut_p(p)[...] -= 1.25 * cut_g(g)
    assert_same(backend.get([*buffers, opt.state["0"]["m"]]), [p, g, 1.5 * cut_g(g)])


@pytest.mark.parametrize(
    ("param", "grad"),
    [
        ("fortran", "dense"),
        ("dense", "fortran"),
        ("channels last", "dense"),
        ("dense", "channels last"),
        ("every second", "reversed"),
        ("reversed", "one value"),
        ("cropped", "one row"),
    ],
)
def test_elements_are_paired_by_index(backend, param, grad):
    check_pairing(backend, param, grad)


@pytest.mark.parametrize("param", LAYOUTS)
def test_every_pair_of_layouts_is_paired_by_index(param):
    for grad in LAYOUTS | BROADCAST:
        check_pairing(HOST, param, grad)


def test_gradients_may_move_and_change_layout_or_dtype_between_steps():
    run, expected = Run(HOST, np.zeros(SHAPE, np.float32), momentum(lr=1.0, beta=0.0)), 0
    cuts = [cut for cut in (LAYOUTS | BROADCAST).values() for _ in range(4)] * 2
    for i, cut in enumerate(cuts):
        g = cut(whole_numbers(2 * SIZE, seed=i, dtype=np.float16 if i % 20 == 19 else np.float32))
        run.opt.step(g)
        expected = expected - g.astype(float)
    assert_same(run.params, expected)


def test_fresh_gradient_buffers_are_followed(backend):
    run = Run(backend, [ones(3), ones(40)], momentum(lr=1.0, beta=0.0))
    kept = [run.put([ones(3) * t, ones(40) * -t]) for t in range(1, 7)]
    for grads in kept + kept:
        run.opt.step(grads)
    assert_same((run.params, backend.get(kept[0])), ([ones(3) * -41, ones(40) * 43], [ones(3), -ones(40)]))


def test_no_axes_empty_axes_and_many_axes(backend):
    params = [ones(), ones(0), ones(3, 0, 2), ones(1, 1), ones(*[1, 2] * 8)]
    run = Run(backend, params, momentum())
    run.step(params)
    assert_same(run.params, [p / 2 for p in params])
    assert [slots["m"].shape for slots in run.state.values()] == [p.shape for p in params]
    assert run.counts == [1] * 5


def test_a_numpy_scalar_or_a_float_is_a_gradient_for_a_0d_parameter():
    run = Run(HOST, ones(), momentum(lr=1.0, beta=0.0))
    for g in (np.float32(2), 3.0, run.put(ones()), np.float32(4)):
        run.opt.step(g)
    assert run.params == -9


def test_many_axes_that_do_not_merge():
    p, g = np.zeros([3] * 7, np.float32), whole_numbers([2] * 7)
    inside = p[(slice(1, 3),) * 7].transpose(3, 0, 6, 1, 5, 2, 4)
    fo.Optimizer(inside, momentum()).step(g)
    assert_same((inside, np.count_nonzero(p)), (g / -2, g.size))


def test_a_memory_mapped_parameter_is_stepped_in_its_file(tmp_path):
    np.save(tmp_path / "p.npy", ones(30, 7))
    np.save(tmp_path / "g.npy", ones(30, 7) * 4)
    p, g = np.load(tmp_path / "p.npy", mmap_mode="r+"), np.load(tmp_path / "g.npy", mmap_mode="r")
    fo.Optimizer(p, momentum()).step(g)
    p.flush()
    assert_same(np.load(tmp_path / "p.npy"), -ones(30, 7))


def test_a_field_of_a_record_array_is_stepped():
    records = np.ones(20, [("weight", np.float32), ("grad", np.float32), ("label", np.int32)])
    fo.Optimizer(records["weight"], momentum(), zero_grads=True).step(records["grad"])
    assert records.tolist() == [(0.5, 0, 1)] * 20


def test_a_write_to_the_weights_or_the_state_between_steps_is_honoured():
    run = Run(HOST, ones(2), momentum())
    run.step(ones(2), times=4)
    run.live[:], run.opt.state["0"]["m"][:] = [10, 20], [4, 8]
    run.step(floats(0, 0))
    assert_same(run.params, floats(9, 18))


def test_dtypes_of_state(backend):
    params = [np.ones(3, dtype) for dtype in (np.float64, np.float32, np.float16, bfloat16)]
    run = Run(backend, params, momentum(), zero_grads=True)
    run.step(params)
    assert [slots["m"].dtype for slots in run.state.values()] == ["float64"] + ["float32"] * 3


def test_ten_thousand_tensors_of_a_thousand_shapes_compile_once():
    Run(HOST, ones(3), momentum()).step(ones(3))
    params = [ones(1 + i % 40, 1 + i % 1000 // 40) for i in range(10_000)]
    grads, before = [p * i for i, p in enumerate(params)], fo.cache_info().compiles
    fo.Optimizer(params, momentum()).step(grads)
    assert fo.cache_info().compiles == before
    assert all(p[-1, -1] == 1 - i / 2 for i, p in enumerate(params))


@pytest.mark.skipif(not os.environ.get("FUSEDOPT_TEST_HUGE"), reason="takes 4.3 GB: set FUSEDOPT_TEST_HUGE=1")
def test_the_last_of_more_than_two_billion_elements_is_updated():
    @fo.rule
    def counted(p, g, s):
        s.report("elements", g)
        return p - g

    p = np.zeros(2**31 + 17, np.float16)
    report = fo.Optimizer(p, counted()).step(np.broadcast_to(np.float16(1), p.shape))
    bits = p.view(np.uint16)
    assert (p[-1], bits.min(), report["elements"]) == (-1, bits.max(), p.size)
