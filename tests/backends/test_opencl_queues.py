"""A step enqueues few launches and returns, in order with the user's own work."""

import concurrent.futures
import contextlib
import gc
import runpy
import threading
import weakref
from pathlib import Path

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest

import fusedopt as fo
from fusedopt.backends.opencl import devices, memory, programs, snapshots
from fusedopt.compiler.kernel import Target

OUT_OF_ORDER = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE


@fo.rule
def summed(p, g, s):
    s.total = s.total + g
    return p - s.total


def full(value, length=100):
    return np.full(length, value, np.float32)


def new_queue(properties=0):
    return cl.CommandQueue(devices.default_queue().context, properties=properties)


@pytest.fixture
def launches(monkeypatch):
    seen, launch = [], cl.enqueue_nd_range_kernel

    def counted(queue, kernel, *arguments):
        seen.extend({kernel.function_name} - {"zero"})  # which comes with an allocation
        return launch(queue, kernel, *arguments)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", counted)
    return seen


@contextlib.contextmanager
def gate():
    """An event that completes when the block ends. Fails, rather than hangs, if the block waits for it."""
    event = cl.UserEvent(devices.default_queue().context)
    rescue = threading.Timer(60, event.set_status, [cl.command_execution_status.COMPLETE])
    rescue.start()
    try:
        yield event
    finally:
        rescue.cancel()
        assert event.command_execution_status != cl.command_execution_status.COMPLETE, "something waited"
        event.set_status(cl.command_execution_status.COMPLETE)


def fill_after(event, array, value):
    return cl.enqueue_fill_buffer(array.queue, array.base_data, np.float32(value), array.offset, array.nbytes, [event])


def test_a_packed_model_is_one_launch(launches):
    params, grads = (fo.to_device([full(sign * i, 1 + i % 50) for i in range(300)]) for sign in (1, -1))
    fo.Optimizer(params, summed).step(grads)
    assert len(launches) == 1
    assert all(np.all(p == 2 * i) for i, p in enumerate(fo.to_host(params)))


def test_arrays_that_the_user_allocated_take_a_launch_each(launches):
    queue = new_queue()
    params = [cl.array.to_device(queue, full(i, 20_000 * i)) for i in range(4)]
    fo.Optimizer(params, summed).step(fo.to_device([full(-i, 20_000 * i) for i in range(4)], queue))
    assert len(launches) == 3
    assert all(np.all(p.get() == 2 * i) for i, p in enumerate(params))


def test_a_model_larger_than_one_allocation(monkeypatch):
    monkeypatch.setattr(memory, "limits", lambda device: (1000, 10**6))
    params, grads = fo.to_device([[full(sign * i, 60 + 10 * i) for i in range(9)] for sign in (1, -1)])
    opt = fo.Optimizer(params, summed)
    opt.step(grads)
    opt.step(grads)
    assert max(array.base_data.size for array in [*params, *(opt.state[name]["total"] for name in opt.state)]) <= 1000
    assert all(np.all(p == 4 * i) for i, p in enumerate(fo.to_host(params)))


@pytest.mark.parametrize("largest", [2**20, 2**21 + 64, 2**30])
def test_long_state_is_staggered_where_its_buffer_has_room(monkeypatch, largest):
    monkeypatch.setattr(memory, "limits", lambda device: (largest, 2**30))
    params, grads = fo.to_device([[full(sign * i, 2**18) for i in range(3)] for sign in (1, -1)])
    opt = fo.Optimizer(params, summed)
    opt.step(grads)
    state = [opt.state[name]["total"] for name in opt.state]
    assert max(array.base_data.size for array in state) <= largest
    assert len({array.offset % 4096 for array in state}) == (1 if largest == 2**20 else 3)
    assert all(np.all(p == 2 * i) for i, p in enumerate(fo.to_host(params)))


def test_state_is_zeroed_past_two_gibibytes(monkeypatch):
    queue, size = new_queue(), 2**31 + 68
    dirty = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, size)
    places = (0, 2**30, 2**31 - 4, size - 8)
    for place in places:
        cl.enqueue_fill_buffer(queue, dirty, np.uint8(255), place, 8).wait()
    with monkeypatch.context() as patch:  # fresh memory from the system would be zero anyway
        patch.setattr(cl, "Buffer", lambda *_: dirty)
        patch.delattr(cl, "enqueue_fill_buffer")  # which NVIDIA's driver does not survive at such an offset
        ((buffer, _),) = memory.allocate(queue, [size])
    for place in places:
        assert not cl.array.Array(queue, 8, np.uint8, data=buffer, offset=place).get().any()


@pytest.mark.parametrize("team", [1, 64], ids=["a CPU", "a GPU"])
def test_every_byte_is_zeroed_and_none_beyond(monkeypatch, team):
    queue, tile = new_queue(), programs.ZERO_TILE
    monkeypatch.setattr(devices, "target_of", lambda device: Target(16, team=team))
    for size in (1, 15, 16, 17, 1031, tile - 1, tile, tile + 1, 2 * tile + 33):
        dirty = cl.array.to_device(queue, np.full(3 * tile, 255, np.uint8))
        with monkeypatch.context() as patch:
            patch.setattr(cl, "Buffer", lambda *arguments, whole=dirty.data: whole.get_sub_region(0, arguments[-1]))
            memory.allocate(queue, [size])
        assert np.array_equal(dirty.get(), 255 * (np.arange(3 * tile) >= size))


def test_gradients_may_change_buffers_at_equal_offsets():
    params = fo.to_device([full(0), full(0)])
    opt = fo.Optimizer(params, summed)
    first, second = fo.to_device([full(1), full(2)]), fo.to_device([full(10), full(20)])
    for grads in (first, [first[0], second[1]], second):
        opt.step(grads)
    assert [p[0] for p in fo.to_host(params)] == [-(1 + 2 + 12), -(2 + 22 + 42)]


def test_a_dropped_gradient_may_be_followed_by_none():
    params = fo.to_device([full(0), full(0)])
    opt = fo.Optimizer(params, summed)
    kept = fo.to_device(full(1))
    opt.step([kept, fo.to_device(full(1))])
    opt.step([kept, None])
    assert [p[0] for p in fo.to_host(params)] == [-3, -1]


def test_a_step_keeps_no_gradient_alive():
    opt, g = fo.Optimizer(fo.to_device(full(0)), summed), fo.to_device(full(1))
    opt.step(g)
    g.queue.finish()
    buffer, array = g.base_data, weakref.ref(g)
    second_handle = cl.Buffer.from_int_ptr(buffer.int_ptr)
    del g, buffer
    gc.collect()
    assert array() is None
    assert second_handle.reference_count == 1


def test_dropped_optimizers_leave_nothing_on_the_device():
    queue = cl.CommandQueue(cl.Context([devices.default_queue().device]))
    p, g = fo.to_device([full(0), full(1)], queue)

    def objects_after(optimizers):
        for _ in range(optimizers):
            fo.Optimizer(p, summed).step(g)
        queue.finish()
        gc.collect()
        return queue.context.reference_count  # each buffer, queue and program holds its context

    settled = objects_after(5)
    assert objects_after(100) <= settled + 4  # the driver's threads may still hold those of the last
    assert np.all(p.get() == -105)


def test_sub_buffers_and_pooled_arrays_are_stepped():
    queue = new_queue()
    whole = cl.array.to_device(queue, full(5, 2048))
    p = cl.array.Array(queue, 100, np.float32, data=whole.base_data.get_sub_region(4096, 1024), offset=4)
    g = cl.array.to_device(queue, full(1), allocator=cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue)))
    fo.Optimizer(p, summed).step(g)
    assert np.array_equal(np.flatnonzero(whole.get() == 4), np.arange(1025, 1125))


@pytest.mark.parametrize("properties", [0, OUT_OF_ORDER], ids=["in order", "out of order"])
@pytest.mark.parametrize("own_queue", [True, False], ids=["one queue", "two queues"])
def test_steps_wait_for_events_but_the_host_does_not(properties, own_queue):
    queue = new_queue(properties)
    p, g = fo.to_device(full(0), queue), fo.to_device(full(7), queue if own_queue else new_queue(properties))
    opt = fo.Optimizer(p, summed)
    with gate() as opened:
        g.add_event(fill_after(opened, g, 1))
        for _ in range(30):
            opt.step(g)
        assert p.events[-1].command_execution_status != cl.command_execution_status.COMPLETE
        assert len(p.events) == len(g.events) == 1
        g.set(full(100), async_=True)  # which ignores g.events
    assert np.all(p.get() == -30 * 31 / 2)
    assert np.all(opt.state["0"]["total"].get() == 30)


def test_a_step_waits_for_another_queues_work_that_left_no_event():
    p, g = fo.to_device(full(0), new_queue()), fo.to_device(full(7), new_queue())
    opt = fo.Optimizer(p, summed)
    opt.step(g)
    with gate() as opened:
        fill_after(opened, g, 1)
        opt.step(g)
        threading.Event().wait(0.1)  # time for a step that was not held back to run
    assert np.all(p.get() == -7 - 8)


@fo.rule
def watched(p, g, s):
    s.report("weight", p)
    return p - g


def test_reports_are_read_only_when_asked_for_and_keep_their_step():
    p, g = fo.to_device([full(0), full(7)], new_queue(OUT_OF_ORDER))
    opt = fo.Optimizer(p, watched)
    with gate() as opened:
        g.add_event(fill_after(opened, g, 1))
        reports = [opt.step(g) for _ in range(3)]
    assert [report["weight"] for report in reports] == [0, -100, -200]


def test_a_step_that_reports_neither_makes_a_buffer_nor_copies_from_one(monkeypatch):
    """NVIDIA's driver made the host wait in a step that did both."""
    p, g = fo.to_device([full(0), full(1)])
    opt, copy = fo.Optimizer(p, watched), cl.enqueue_copy
    opt.step(g)

    def only_from_the_host(queue, to, source, **options):
        assert isinstance(source, np.ndarray) and not options["is_blocking"]
        return copy(queue, to, source, **options)

    with monkeypatch.context() as patch:
        patch.delattr(cl, "Buffer")
        patch.setattr(cl, "enqueue_copy", only_from_the_host)
        for _ in range(1100):  # more than there are slots
            report = opt.step(g)
    assert report["weight"] == -100 * 1100


def test_any_number_of_reports_may_be_kept_and_outlive_their_optimizer(monkeypatch):
    monkeypatch.setattr(snapshots, "_FIRST_BYTES", 16)
    p, g = fo.to_device([full(0), full(1)])
    opt = fo.Optimizer(p, watched)
    kept = {t: report for t in range(60) if (report := opt.step(g)) and t % 3}
    del opt
    gc.collect()
    assert {t: report["weight"] for t, report in kept.items()} == {t: -100 * t for t in range(60) if t % 3}


def test_threads_share_a_kernel():
    def train(value):
        p, g = fo.to_device([full(0), full(value)])
        opt = fo.Optimizer(p, summed)
        for _ in range(100):
            opt.step(g)
        return p.get()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for value, p in enumerate(pool.map(train, range(4))):
            assert np.all(p == -5050 * value)


def test_a_run_continues_on_another_back_end():
    random = np.random.default_rng(0)
    start, *grads = random.normal(size=(4, 13, 11)).astype(np.float32)
    host, moved = start.copy(), start.copy()
    reference = fo.Optimizer(host, fo.rules.adamw(), backend="numpy")
    state = None
    for g, put in zip(grads, [np.array, fo.to_device, np.array], strict=True):
        reference.step(g)
        p = put(moved)
        opt = fo.Optimizer(p, fo.rules.adamw())
        if state is not None:
            opt.load_state_dict(state)
        opt.step(put(g))
        state, moved = opt.state_dict(), fo.to_host(p)
    assert np.array_equal(moved, host)


def test_another_context_loads_the_cached_binary():
    def step():
        queue = cl.CommandQueue(cl.Context([devices.default_queue().device]))
        p, g = fo.to_device([full(0), full(1)], queue)
        opt = fo.Optimizer(p, summed)
        opt.step(g)
        assert np.all(p.get() == -1)
        assert opt.kernels()[0].assembly
        return fo.cache_info()

    first, second = step(), step()
    assert second.compiles == first.compiles
    assert second.hits > first.hits


def test_the_example_learns_the_digits():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_opencl.py"))
    assert example["main"]() > 0.94
