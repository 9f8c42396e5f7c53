"""What NVIDIA's assembler makes of our PTX. No GPU can time it here, so these stand in for its speed."""

import importlib.metadata
import re
import subprocess
import sys

import pytest
from gpu.common import Pair, number
from simulator import cupy

import fusedopt as fo
from fusedopt.backends.cuda import backend, launches
from fusedopt.backends.llvm.nvptx import ARCHITECTURES, ptx
from fusedopt.formats import FORMATS, ROUNDINGS
from fusedopt.inspection.dry import dry_runtime
from fusedopt.inspection.listing import kernels

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tests install ptxas only on Linux")

ADAMW = fo.rules.adamw()
MOST_REGISTERS = 96
OLDEST_ASSEMBLED = 75  # CUDA 13 dropped the older ones, but it compiles their PTX for a later device, as a driver does


@pytest.fixture
def assemble(tmp_path):
    (program,) = (file.locate() for file in importlib.metadata.files("nvidia-cuda-nvcc") if file.name == "ptxas")

    def registers(code, architecture):
        """Of a kernel that keeps nothing in local memory."""
        (tmp_path / "kernel.ptx").write_text(code)
        command = [program, "-v", f"-arch=sm_{max(architecture, OLDEST_ASSEMBLED)}", "kernel.ptx"]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)
        assert done.returncode == 0, done.stderr
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", done.stderr)) == {"0"}, done.stderr
        return int(re.search(r"Used (\d+) registers", done.stderr)[1])

    return registers


def sources(rule, dtype="float32", **options):
    return [kernel.source for kernel in kernels(dry_runtime(rule, "nvvm", dtype, (256, 512), **options))]


def access_sizes(code, op):
    """In bytes."""
    found = re.findall(rf"{op}\.global(?:\.v(\d))?\.[a-z](\d+)", code)
    return [int(count or 1) * int(bits) // 8 for count, bits in found]


@pytest.mark.parametrize(
    ("dtype", "state_dtype", "rounding"),
    [
        ("float64", None, "nearest"),
        *(("float32", name, "nearest") for name in FORMATS),
        *(("bfloat16", "int8", name) for name in ROUNDINGS),
        *(("bfloat16", "bfloat16", name) for name in ROUNDINGS),
        ("float16", "bfloat16", "stochastic"),
        ("float16", "int4", "residual"),
    ],
)
def test_adamw_fits_in_registers(assemble, dtype, state_dtype, rounding):
    (source,) = sources(ADAMW, dtype, state_dtype=state_dtype, rounding=rounding)
    assert assemble(ptx(source, 90), 90) <= MOST_REGISTERS


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_takes_shuffles_and_float16(assemble, architecture):
    (source,) = sources(fo.rules.sgd(momentum=0.9), "float16", state_dtype="int8")
    code = ptx(source, architecture)
    assert f".target sm_{architecture}\n" in code
    assert "shfl.sync" in code
    assemble(code, architecture)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_each_array_moves_in_wide_accesses(dtype):
    code = ptx(*sources(ADAMW, dtype, state_dtype=dtype), 90)
    assert access_sizes(code, "ld").count(16) >= 4
    assert access_sizes(code, "st").count(16) >= 3


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ptx_leaves_the_assembler_no_freedom_to_round_otherwise(dtype):
    """The simulator runs the IR, and so would not see it. Without `.rn`, a product and a sum may be fused."""
    code = ptx(*sources(ADAMW, dtype), 90)
    assert set(re.findall(r"\b(?:add|sub|mul|div|sqrt|rcp)((?:\.[a-z]+)*)\.f(?:32|64)", code)) == {".rn"}


@pytest.mark.parametrize("rule", [fo.rules.adafactor, fo.rules.lamb, fo.rules.clip_by_global_norm(ADAMW)], ids=str)
def test_no_pass_over_float32_divides_in_float64_for_each_element(rule):
    """Most GPUs do that at a 64th of float32's rate."""
    passes = [
        kernel for kernel in kernels(dry_runtime(rule, "nvvm", "float32", (256, 512))) if kernel.bytes_per_element
    ]
    assert any(re.search(r"fmul <\d+ x float>", kernel.source) for kernel in passes)
    for kernel in passes:
        assert not re.search(r"(fdiv|frem) <\d+ x double>|llvm\.sqrt\.v\d+f64", kernel.source)


def test_every_kernel_that_a_busy_step_loads_assembles(assemble, monkeypatch):
    loaded, load = set(), launches.function_for

    def noted(device, source, **options):
        loaded.add(source)
        return load(device, source, **options)

    for module in (launches, backend):
        monkeypatch.setattr(module, "function_for", noted)
    launches.utility.cache_clear()
    pair = Pair(fo.rules.clip_by_global_norm(ADAMW), capturable=True, skip_nonfinite=True, zero_grads=True)
    pair.opt.hyper["lr"] = number(0.1)
    rows = fo.Rows(cupy.zeros(3, "int32"), cupy.zeros((3, 7), "float32"))
    pair.step({"a": rows, "b": cupy.zeros(9, "float32")}, number(2), None, number(0))
    assert len(loaded) > 10
    for source in loaded:
        assemble(ptx(source, 90), 90)


@pytest.mark.parametrize("rule", [ADAMW, fo.rules.lamb], ids=str)
def test_emitted_ptx_quotes_the_rule_and_assembles(assemble, rule):
    code = fo.emit(rule, "ptx")
    assert re.search(r"// .*s\.exp_avg_sq = ", code)
    assert ".target sm_75" in code
    assert "ptx_kernel" in fo.emit(rule, "nvvm")
    assemble(code, 75)
