"""Emitted kernels give NumPy's results in the shapes meant for CPUs and for GPUs, and suit other compilers too.

As a program, this steps every case once on the default device: Oclgrind runs it that way.
"""

import dataclasses
import os
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pyopencl as cl
import pytest

import fusedopt as fo
from fusedopt.backends.opencl import devices, programs
from fusedopt.compiler.kernel import Target
from fusedopt.formats import FORMATS

GPU = Target(16, team=64)


@fo.rule
def normalised(p, g, s, *, lr=0.1):
    s.init(rows=0.0, per="row")
    s.init(columns=0.0, per="column")
    s.rows = 0.5 * s.rows + fo.mean(g * g, per="row")
    s.columns = 0.5 * s.columns + fo.amax(abs(g), per="column")
    s.report("size", abs(g))
    return p - lr * g / (s.rows + s.columns + fo.norm(g, per="model"))


@fo.rule
def elementary(p, g, s):
    return fo.tanh(p) + fo.log1p(fo.exp(g)) * fo.sign(g) + 0.01 * fo.normal()


@dataclasses.dataclass
class Case:
    rule: object
    shapes: tuple = ((1,), (130,), (5003,))
    dtype: object = np.float32
    options: dict = dataclasses.field(default_factory=dict)
    param: object = lambda p: p
    grad: object = lambda g: g
    exact: bool = True

    def run(self, backend, put, steps=2):
        """All that the steps leave behind, and the optimizer."""
        random = np.random.default_rng(0)

        def draw():
            return put([random.normal(size=shape).astype(self.dtype) for shape in self.shapes])

        params = draw()
        opt = fo.Optimizer(list(map(self.param, params)), self.rule, backend=backend, **self.options)
        for _ in range(steps):
            grads = draw()
            reports = opt.step(list(map(self.grad, grads)))
        state = [array for name in opt.state for slot, array in opt.state[name].items() if slot != "step"]
        return [*fo.to_host([*params, *grads, *state]), *map(np.float64, reports.values())], opt

    def check(self, steps=2):
        (found, opt), (expected, _) = self.run("opencl", fo.to_device, steps), self.run("numpy", list, steps)
        for ours, numpys in zip(found, expected, strict=True):
            if self.exact:
                assert ours.tobytes() == numpys.tobytes()
            else:
                np.testing.assert_allclose(ours, numpys, rtol=2e-5, atol=1e-6)
        return opt


CASES = {
    "dense": Case(fo.rules.adamw(), options={"zero_grads": True}),
    "float64": Case(fo.rules.adamw(), dtype=np.float64),
    "elementary": Case(elementary, shapes=((301,),)),
    "strided": Case(fo.rules.sgd(momentum=0.9), ((38, 38),), param=lambda p: p[::2, 1:], grad=lambda g: g.T[::-2, :-1]),
    "reductions": Case(normalised, ((5, 301),), exact=False),
    "sparse": Case(
        fo.rules.adagrad(), ((6, 37),), options={"zero_grads": True}, grad=lambda g: fo.Rows([4, 1, 4, 0, 4, 1], g)
    ),
    "bfloat16": Case(fo.rules.adamw(), dtype=ml_dtypes.bfloat16, options={"rounding": "stochastic"}),
    "float16": Case(fo.rules.sgd(lr=0.1), dtype=np.float16, options={"rounding": "kahan"}),
    "int8": Case(fo.rules.sgd(momentum=0.9), options={"state_dtype": "int8"}),
}
# Only for Oclgrind, which builds them far sooner than a driver does.
MANY_KERNELS = {
    "factors": Case(fo.rules.adafactor(), ((2, 3, 601), (300, 5), (7,)), exact=False),
    "model state": Case(fo.rules.prodigy(), options={"skip_nonfinite": True}, exact=False),
    "sparse rows' state": Case(fo.rules.rowwise_adagrad(), ((6, 601),), grad=CASES["sparse"].grad, exact=False),
}


def force(monkeypatch, target):
    monkeypatch.setattr(devices, "target_of", lambda device: target)


def compile_for_gpus(source, *flags):
    """Fails on any warning, but for unused variables, and on any call that is not OpenCL's."""
    for triple in ("nvptx64-nvidia-nvcl", "amdgcn-amd-amdhsa"):
        command = ["clang", "-x", "cl", "-cl-std=CL1.2", "-target", triple, "-nogpulib", "-O1", "-S", "-o", os.devnull]
        command += ["-Wall", "-Werror", "-Wno-unused-variable", *flags, "-"]
        built = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
        assert built.returncode == 0, built.stderr.decode()


@pytest.mark.parametrize("name", ["dense", "elementary", "strided"])
def test_the_cpu_shape_agrees_with_numpy(name):
    CASES[name].check()


@pytest.mark.parametrize("name", CASES)
def test_the_gpu_shape_agrees_with_numpy_and_compiles_for_gpus(name, monkeypatch):
    force(monkeypatch, GPU)
    sources = [kernel.source for kernel in CASES[name].check().kernels()]
    assert not any("reqd_work_group_size(1," in source for source in sources)
    for source in sources:
        compile_for_gpus(source)


def test_a_device_without_fp64_or_fp16_steps_float32_and_float16(monkeypatch):
    force(monkeypatch, dataclasses.replace(GPU, wide="float32"))
    rule = fo.rules.clip_by_global_norm(fo.rules.sgd(lr=0.1))
    for dtype, tolerance in [(np.float32, 1e-6), (np.float16, 1e-3)]:
        case = Case(rule, ((301,),), dtype)
        (found, opt), (expected, _) = case.run("opencl", fo.to_device), case.run("numpy", list)
        np.testing.assert_allclose(found[0], expected[0], rtol=tolerance, atol=tolerance)
        for kernel in opt.kernels():
            assert not re.search(r"double|cl_khr_fp|\bhalf", kernel.source)
    compile_for_gpus(opt.kernels()[-1].source, "-Xclang", "-cl-ext=-cl_khr_fp64,-cl_khr_fp16")


def test_a_kernel_that_cannot_have_its_team_gets_a_smaller_one(monkeypatch):
    class Cramped(programs.Program):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.most_items = 100

    force(monkeypatch, Target(16, team=128))
    monkeypatch.setattr(programs, "Program", Cramped)
    queue = cl.CommandQueue(cl.Context([devices.default_queue().device]))  # loaded kernels belong to a context
    p, g = fo.to_device([np.ones(3000, np.float32)] * 2, queue)
    opt = fo.Optimizer(p, fo.rules.sgd(lr=0.25))
    opt.step(g)
    assert np.all(p.get() == 0.75)
    assert "reqd_work_group_size(64," in opt.kernels()[0].source


def test_names_that_opencl_reserves_can_be_used_in_a_rule():
    names = ["exp", "half", "float4", "M_PI", "NAN", "kernel", "column", "job", "vload8", "min", "cl_khr_fp64", "é"]

    @fo.rule
    def main(p, g, s, *, step=0.5, local=2.0):
        for name in names:  # */ ??/ #error \
            setattr(s, name, getattr(s, name) + g)
            p = p - step * local * getattr(s, name)
        return p

    p, g = fo.to_device([np.zeros(9, np.float32), np.ones(9, np.float32)])
    opt = fo.Optimizer(p, main)
    opt.step(g)
    assert np.all(p.get() == -len(names))
    compile_for_gpus(opt.kernels()[0].source, "-emit-llvm")  # names do not reach the machine code, which is slow


def test_the_source_has_the_rules_lines_and_names():
    @fo.rule
    def heavy_ball(p, g, s, *, lr=0.1, friction=0.9):
        s.velocity = friction * s.velocity + g
        return p - lr * s.velocity

    source = fo.emit(heavy_ball, target="opencl")
    assert source.startswith("// heavy_ball")
    assert "#pragma OPENCL FP_CONTRACT OFF" in source
    assert re.search(r"s\.velocity = friction \* s\.velocity \+ g\n(.*\n)*.* = friction \* velocity \+ g;", source)


def oclgrind(tmp_path, *arguments):
    """What Oclgrind finds wrong while Python runs with these arguments."""
    log = tmp_path / "oclgrind.log"
    environment = {key: value for key, value in os.environ.items() if key != "PYOPENCL_CTX"}
    checks = ["--data-races", "--uniform-writes", "--check-api"]
    command = ["oclgrind", *checks, "--num-threads", "1", "--log", log, sys.executable, *arguments]
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr
    assert "Oclgrind" in ran.stdout
    return log.read_text()


def test_oclgrind_finds_no_race_and_no_bad_access(tmp_path):
    assert oclgrind(tmp_path, __file__) == ""


def test_oclgrind_would_find_a_race(tmp_path):
    racy = """
import pyopencl as cl
queue = cl.CommandQueue(cl.create_some_context(False))
program = cl.Program(queue.context, "__kernel void f(__global int *x) { *x = get_global_id(0); }").build()
program.f(queue, (2,), (2,), cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4)).wait()
print(queue.device.name)
"""
    assert "race" in oclgrind(tmp_path, "-c", racy)


if __name__ == "__main__":
    devices.target_of = lambda device: Target(16, team=8)  # small teams and tiles give many of each
    for name, case in (CASES | MANY_KERNELS).items():
        longest = FORMATS["int8"].smallest + 5 if name == "int8" else 601
        shapes = [tuple(min(length, longest) for length in shape) for shape in case.shapes]
        dataclasses.replace(case, shapes=shapes).check(steps=1)
    print(devices.default_queue().device.name)
