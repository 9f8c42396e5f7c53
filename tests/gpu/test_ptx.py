"""What NVIDIA's assembler makes of our PTX: that it rounds as we wrote, and that it keeps all values in registers."""

import functools
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import pytest
from gpu.common import Pair, number
from simulator import cupy

import fusedopt as fo
from fusedopt.backends.cuda import backend, launches
from fusedopt.backends.llvm.nvptx import ARCHITECTURES, machine_for, ptx
from fusedopt.formats import FORMATS, ROUNDINGS
from fusedopt.inspection.dry import dry_runtime
from fusedopt.inspection.listing import kernels

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tests install ptxas only on Linux")

ADAMW = fo.rules.adamw()
MOST_REGISTERS = 96
MOST_IN_BLOCKS = 128  # a thread takes twice as many values of int8, so fewer threads keep more in flight
MOST_SCALED = 160  # for int4, whose loop is over rows and columns, with a stride for each of a dozen arrays
FUSED_OR_PAIRED = re.compile(r"\b(?:[FD]FMA\w*|F(?:MUL|ADD)2)\b")


@functools.cache
def tool(package, name):
    (program,) = (file.locate() for file in importlib.metadata.files(package) if file.name == name)
    return program


def output_of(name, *arguments, package="nvidia-cuda-nvcc"):
    done = subprocess.run([tool(package, name), *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def pytest_generate_tests(metafunc):
    """A test that takes `device` runs for each architecture that ptxas knows."""
    if "device" in metafunc.fixturenames:
        known = re.findall(r"'sm_(\d+)'", output_of("ptxas", "--help")) if sys.platform == "linux" else []
        assert not known or {"75", "90", "100", "120"} <= set(known)
        metafunc.parametrize("device", sorted(set(map(int, known))))


@pytest.fixture
def assemble(tmp_path):
    def registers(code, architecture):
        """Of a kernel that keeps nothing in local memory. Its machine code is left in kernel.cubin."""
        (tmp_path / "kernel.ptx").write_text(code)
        files = tmp_path / "kernel.ptx", "-o", tmp_path / "kernel.cubin"
        notes = output_of("ptxas", "-v", f"-arch=sm_{architecture}", *files)
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", notes)) == {"0"}, notes
        return int(re.search(r"Used (\d+) registers", notes)[1])

    return registers


@pytest.fixture
def machine_code(assemble, tmp_path):
    def disassembled(code, architecture):
        assemble(code, architecture)
        return output_of("nvdisasm", "--print-code", tmp_path / "kernel.cubin", package="nvidia-cuda-nvdisasm")

    return disassembled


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
        *(("float32", name, "nearest") for name in FORMATS if name != "int4_unscaled"),  # which bare means int4
        *(("bfloat16", "int8", name) for name in ROUNDINGS),
        *(("bfloat16", "bfloat16", name) for name in ROUNDINGS),
        ("float16", "bfloat16", "stochastic"),
        ("float16", "int4", "residual"),
    ],
)
def test_adamw_fits_in_registers(assemble, dtype, state_dtype, rounding):
    kernels = sources(ADAMW, dtype, state_dtype=state_dtype, rounding=rounding)
    is_scaled = "int4" in str(state_dtype)
    assert len(kernels) == 1 or is_scaled
    most = MOST_SCALED if is_scaled else MOST_IN_BLOCKS if state_dtype == "int8" else MOST_REGISTERS
    assert max(assemble(ptx(source, 90), 90) for source in kernels) <= most


def test_adamw_with_int8_state_takes_few_instructions(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    counter = importlib.import_module("bench.machine_code")
    code, _ = counter.assembled(counter.adamw("bfloat16", "int8"))
    assert 43 < counter.per_element(code) < 120  # the math alone takes 43, as in float32


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_takes_shuffles_and_float16(assemble, architecture):
    (source,) = sources(fo.rules.sgd(momentum=0.9), "float16", state_dtype="int8")
    code = ptx(source, architecture)
    assert f".target sm_{architecture}\n" in code
    assert "shfl.sync" in code
    assemble(code, max(architecture, 75))  # CUDA 13 dropped the older ones, but takes their PTX for a later device


@fo.rule
def products_and_sums(p, g, s, *, lr=0.1):
    """It has no division or root, whose exact routines are made of fused operations."""
    s.m = 0.9 * s.m + lr * g
    return p * p - lr * s.m


def ptx_of_products_and_sums(device):
    """In float32 and in float64, as one module: the disassembler is slow to start."""
    narrow, wide = (ptx(*sources(products_and_sums, dtype), device) for dtype in ("float32", "float64"))
    return narrow + wide[wide.index(".visible") :].replace("fusedopt_kernel", "wide_kernel")


def test_no_architecture_fuses_a_product_with_a_sum(machine_code, device):
    """Some releases of ptxas fuse paired operations and some do not, so there may be none of those either."""
    code = ptx_of_products_and_sums(device)
    assert int(re.search(r"\.target sm_(\d+)", code)[1]) <= min(device, 90)
    found = machine_code(code, device)
    assert "FMUL" in found and "DMUL" in found
    assert not FUSED_OR_PAIRED.findall(found)


def test_fusing_would_be_seen(machine_code):
    code = re.sub(r"(add|sub|mul)\.rn\.", r"\1.", ptx_of_products_and_sums(120))
    assert set(FUSED_OR_PAIRED.findall(machine_code(code, 120))) == {"FFMA", "DFMA"}


@functools.cache
def crowded_kernels():
    """Those that need the most registers, and those that ptxas is the quickest to spill."""
    narrow = {"dtype": "bfloat16", "rounding": "stochastic"}
    formats = "bfloat16", "int8", {"*/exp_avg*": "int4_unscaled"}
    adamw = [source for each in formats for source in sources(ADAMW, state_dtype=each, **narrow)]
    normuon = [own for own in sources(fo.rules.normuon, **narrow) if "shfl" in own and "fdiv <4 x float>" in own]
    assert normuon
    return adamw, [sources(fo.rules.adafactor, **narrow)[0], *normuon, sources(ADAMW, state_dtype="int4", **narrow)[1]]


@functools.cache
def cached_ptx(source, machine):
    return ptx(source, int(machine.cpu.removeprefix("sm_")))


def test_no_architecture_spills(assemble, device):
    adamw, others = ([cached_ptx(source, machine_for(device)) for source in own] for own in crowded_kernels())
    narrow, *in_blocks = (assemble(code, device) for code in adamw)
    assert narrow <= MOST_REGISTERS and max(in_blocks) <= MOST_IN_BLOCKS
    for code in others:
        assemble(code, device)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_each_array_moves_in_wide_accesses(dtype):
    code = ptx(*sources(ADAMW, dtype, state_dtype=dtype), 90)
    assert access_sizes(code, "ld").count(16) >= 4
    assert access_sizes(code, "st").count(16) >= 3


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ptx_leaves_the_assembler_no_freedom_to_round_otherwise(dtype):
    """Without `.rn`, a product and a sum may be fused."""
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
