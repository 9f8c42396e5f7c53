"""Bad input on a device gets an error that names the tensor and the device, and nothing changes."""

import os
import subprocess
import sys

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest

import fusedopt as fo
from fusedopt.backends.opencl import devices, memory, programs
from fusedopt.compiler.kernel import Target

RULE = fo.rules.sgd(lr=0.5, momentum=0.5)
ONES = np.ones(8, np.float32)


@pytest.fixture
def queue():
    return devices.default_queue()


def over(queue, flags=cl.mem_flags.READ_WRITE, dtype=np.float32, **layout):
    return cl.array.Array(queue, 8, dtype, data=cl.Buffer(queue.context, flags, 128), **layout)


def in_shared_virtual_memory(queue):
    return cl.array.empty(queue, 8, np.float32, allocator=cl.tools.SVMAllocator(queue.context, queue=queue))


UNUSABLE = {
    "on the host": lambda queue: ONES.copy(),
    "a bytes": lambda queue: ONES.tobytes(),
    "another OpenCL context": lambda queue: fo.to_device(ONES, cl.CommandQueue(cl.Context([queue.device]))),
    "offset 2 ": lambda queue: over(queue, offset=2),
    r"strides \(6,\)": lambda queue: over(queue, strides=(6,)),
    "to 132 of a buffer of 128": lambda queue: over(queue, offset=100),
    "from byte -28": lambda queue: over(queue, strides=(-4,)),
    "byte-swapped": lambda queue: over(queue, dtype=np.dtype(np.float32).newbyteorder()),
    "complex64": lambda queue: over(queue, dtype=np.complex64),
    "WRITE_ONLY": lambda queue: over(queue, cl.mem_flags.WRITE_ONLY),
    "shared virtual memory": in_shared_virtual_memory,
}


def refused(queue, action, words, kinds=(TypeError, ValueError)):
    with pytest.raises(kinds, match=words) as caught:
        action()
    assert '"bad"' in str(caught.value)
    assert queue.device.name.strip() in str(caught.value)


@pytest.mark.parametrize("words", UNUSABLE)
def test_an_unusable_array_is_refused_as_a_parameter_and_as_a_gradient(queue, words):
    bad = UNUSABLE[words](queue)
    params, grads = fo.to_device([{"good": ONES, "bad": ONES}] * 2)
    refused(queue, lambda: fo.Optimizer(params | {"bad": bad}, RULE), words)

    opt = fo.Optimizer(params, RULE)
    opt.step(grads)
    refused(queue, lambda: opt.step(grads | {"bad": bad}), words)
    assert all(np.all(p.get() == 0.5) for p in params.values())
    assert opt.state["good"]["step"] == 1


def test_a_device_array_is_refused_by_an_optimizer_on_the_host():
    with pytest.raises(TypeError, match=r'"bad".*device'):
        fo.Optimizer({"bad": ONES.copy()}, RULE).step({"bad": fo.to_device(ONES)})


def test_host_arrays_are_not_stepped_on_the_cpu_when_opencl_was_asked_for():
    with pytest.raises(TypeError, match=r'"bad".*fo\.to_device'):
        fo.Optimizer({"bad": ONES.copy()}, RULE, backend="opencl")


def test_the_first_parameter_needs_a_queue():
    with pytest.raises(ValueError, match=r'"bad".*with_queue'):
        fo.Optimizer({"bad": fo.to_device(ONES).with_queue(None)}, RULE)


def test_a_read_only_buffer_can_hold_a_gradient_but_not_a_parameter(queue):
    constant = over(queue, cl.mem_flags.READ_ONLY)
    constant.set(ONES)
    with pytest.raises(ValueError, match=r'"bad".*read-only'):
        fo.Optimizer({"bad": constant}, RULE)
    p = fo.to_device(ONES)
    fo.Optimizer(p, RULE).step(constant)
    assert np.all(p.get() == 0.5)


def test_float64_is_refused_by_a_device_without_it(queue, monkeypatch):
    monkeypatch.setattr(devices, "target_of", lambda device: Target(16, "float32"))
    refused(queue, lambda: fo.Optimizer(fo.to_device({"good": ONES, "bad": np.ones(8)}), RULE), "float64")
    with pytest.raises((TypeError, ValueError), match="float64"):
        fo.Optimizer(fo.to_device(ONES), RULE, state_dtype="float64")


def test_an_overlap_through_a_sub_buffer_is_found(queue):
    whole = fo.to_device(np.ones(2048, np.float32))
    part = cl.array.Array(queue, 8, np.float32, data=whole.base_data.get_sub_region(4096, 32))
    fo.Optimizer({"first": whole[:1024], "second": part}, RULE)
    with pytest.raises(ValueError, match=r'"first".*"second"|"second".*"first"'):
        fo.Optimizer({"first": whole[:1025], "second": part}, RULE)


def fail_lazily(*_):
    """As a driver does that allocates at first use."""
    raise cl.MemoryError(cl._cl._ErrorRecord("clEnqueue", cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, ""))


@pytest.mark.parametrize(
    "shortage",
    [
        (memory, "limits", lambda device: (3000, 10**6)),
        (memory, "limits", lambda device: (10**6, 3000)),
        (cl, "enqueue_nd_range_kernel", fail_lazily),
    ],
    ids=["one buffer", "the whole device", "at first use"],
)
def test_too_little_memory(queue, monkeypatch, shortage):
    tree = {"good": ONES, "bad": np.ones(1000, np.float32)}
    params, grads = fo.to_device([tree, tree])
    monkeypatch.setattr(*shortage)
    refused(queue, lambda: fo.to_device(tree), "bytes", MemoryError)
    refused(queue, lambda: fo.Optimizer(params, RULE).step(grads), "bytes", MemoryError)
    assert all(np.all(p.get() == 1) for p in params.values())


def test_a_failed_build_shows_the_log_and_the_line(queue, monkeypatch):
    render = programs.render
    broken = "const long tile = undeclared_thing;"
    monkeypatch.setattr(
        programs, "render", lambda *a, **k: render(*a, **k).replace("const long tile = launch_tile - job[0];", broken)
    )
    p, g = fo.to_device([ONES, ONES])
    with pytest.raises(RuntimeError, match="undeclared identifier") as caught:
        fo.Optimizer(p, RULE).step(g)
    assert broken in str(caught.value)
    assert queue.device.name.strip() in str(caught.value)
    assert np.all(p.get() == 1)


def test_a_driver_that_does_not_know_the_cpu_is_explained(queue, monkeypatch):
    def build(*_, **__):
        log = "error: unknown target CPU 'generic'"
        raise cl.RuntimeError(cl._cl._ErrorRecord("clBuildProgram", cl.status_code.BUILD_PROGRAM_FAILURE, log))

    p, g = fo.to_device([ONES, ONES])
    monkeypatch.setattr(cl.Program, "build", build)
    with pytest.raises(RuntimeError, match=r"(?s)unknown target CPU.*apt install pocl-opencl-icd"):
        fo.Optimizer(p, fo.rule(lambda p, g, s: p - 0.8765 * g)).step(g)


def test_without_a_driver_the_cpu_and_emit_still_work(tmp_path):
    program = """
import os, sys
import numpy as np
import fusedopt as fo

p = np.ones(3)
fo.Optimizer(p, fo.rules.sgd(lr=0.5)).step(np.ones(3))
assert fo.to_host({"p": p})["p"] is p and (p == 0.5).all()
assert "__kernel" in fo.emit(fo.rules.adamw(), target="opencl")
assert "pyopencl" not in sys.modules  # so a fork is safe
import pyopencl
os.environ["PYOPENCL_HOME"] = os.environ["OCL_ICD_VENDORS"]  # where its wheel's loader also looks
fo.to_device(p)
"""
    bare = os.environ | {"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}
    ran = subprocess.run([sys.executable, "-c", program], env=bare, capture_output=True, text=True, check=False)
    assert "RuntimeError: no OpenCL device was found" in ran.stderr
    assert "pip install 'pyopencl[pocl]'" in ran.stderr
