"""Machine code against the NumPy back end: for each instruction set, at each length, and against guard pages."""

import ctypes
import functools
import mmap
import re
import subprocess
import sys

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest

import fusedopt as fo
from fusedopt.backends.llvm import LlvmBackend, backend, jit, runtime
from fusedopt.backends.protocol import View
from fusedopt.codegen.llvm import render
from fusedopt.formats import FORMATS

BFLOAT16 = ml_dtypes.bfloat16
LENGTHS = [(length,) for length in range(131)]
MATRICES = [(2, 3), (5, 16), (3, 37), (40, 65)]


@fo.rule
def transcendental(p, g, s):
    s.m = fo.tanh(s.m + g) + fo.log1p(abs(p)) ** (1 + g * g)
    return fo.exp(-abs(p)) + fo.atan2(s.m, g) + 0.1 * fo.normal()


@fo.rule
def reducing(p, g, s):
    """Sums of whole numbers are exact, so their order does not show."""
    whole = fo.floor(8 * g)
    total = fo.sum(whole, per="row") + fo.sum(whole, per="column") + fo.sum(whole) + fo.amax(g, per="row")
    return p - g * total / fo.amax(abs(g), per="model")


def every_second(place, values):
    spread = place(np.repeat(values, 2, axis=-1)[..., :-1])
    return spread[..., ::2]


def sparse(place, values):
    rows = np.array([len(values) - 1, 0, len(values) - 1])
    return fo.Rows(place(rows), place(values[rows]))


def dense(place, values):
    return place(values)


def reversed_(place, values):
    return np.flip(place(np.flip(values)))


# name: rule, dtype, shapes, how parameters and gradients are laid out, options
CASES = {
    "float32": (fo.rules.adamw, np.float32, LENGTHS, dense, dense, {"zero_grads": True}),
    "float64": (fo.rules.adamw, np.float64, LENGTHS, dense, dense, {"skip_nonfinite": True}),
    "float16": (fo.rules.adamw, np.float16, LENGTHS, dense, dense, {}),
    "bfloat16": (fo.rules.lion, BFLOAT16, LENGTHS, dense, dense, {"rounding": "stochastic", "state_dtype": "bfloat16"}),
    "int8": (
        fo.rules.lion,
        np.float32,
        [(FORMATS["int8"].smallest + extra,) for extra in range(33)],
        dense,
        dense,
        {"state_dtype": "int8"},
    ),
    "strided": (fo.rules.sgd, np.float32, LENGTHS[2:], every_second, reversed_, {}),
    "strided 16-bit": (fo.rules.sgd, np.float16, MATRICES, reversed_, every_second, {}),
    "sparse": (fo.rules.adagrad, np.float32, MATRICES, dense, sparse, {}),
    "transcendental": (transcendental, np.float32, [(67,)], dense, dense, {}),
    "reductions": (reducing, np.float32, MATRICES, dense, dense, {}),
}


def stepped(case, name, place=np.array):
    """The bytes of the parameters and of their state after two steps, and the optimizer."""
    rule, dtype, shapes, lay_param, lay_grad, options = CASES[case]
    rng = np.random.default_rng(0)
    params = [lay_param(place, rng.standard_normal(shape).astype(dtype)) for shape in shapes]
    opt = fo.Optimizer(params, rule(), backend=name, **options)
    for _ in range(2):
        opt.step([lay_grad(place, rng.standard_normal(shape).astype(dtype)) for shape in shapes])
    state = [np.asarray(array) for slots in opt.state.values() for array in slots.values()]
    return [array.tobytes() for array in params + state], opt


@functools.cache
def expected(case):
    return stepped(case, "numpy")[0]


def guarded(size, at_end):
    """Zeroed bytes that touch an inaccessible page at one end. Going past it kills the process."""
    inside = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, inside + 2 * mmap.PAGESIZE), np.uint8)
    for guard in (0, mmap.PAGESIZE + inside):
        page = ctypes.c_void_p(pages.ctypes.data + guard), ctypes.c_size_t(mmap.PAGESIZE)
        if sys.platform == "win32":
            assert ctypes.windll.kernel32.VirtualProtect(*page, 1, ctypes.byref(ctypes.c_ulong()))  # PAGE_NOACCESS
        else:
            assert ctypes.CDLL(None).mprotect(*page, 0) == 0
    return pages[mmap.PAGESIZE + (inside - size) * at_end :][:size]


def take_all_memory_from(monkeypatch, allocate):
    """Puts state and scratch in what `allocate(size)` gives, and returns what does the same for an array."""

    def views(self, sizes):
        buffers = [allocate(size) for size in sizes]
        return [View("uint8", b.shape, (1,), True, b.ctypes.data, b.ctypes.data, b) for b in buffers]

    def place(values):
        array = allocate(values.nbytes).view(values.dtype).reshape(values.shape)
        array[...] = values
        return array

    monkeypatch.setattr(LlvmBackend, "allocate", views)
    return place


@pytest.mark.parametrize("features", ["", "avx2,f16c", "sse2"], ids=["host", "avx2", "sse2"])
@pytest.mark.parametrize("case", CASES)
def test_code_gives_numpys_bits_and_stays_between_guard_pages(monkeypatch, case, features):
    monkeypatch.setenv("FUSEDOPT_CPU_FEATURES", features)
    for at_end in (False, True):
        place = take_all_memory_from(monkeypatch, functools.partial(guarded, at_end=at_end))
        assert stepped(case, "llvm", place)[0] == expected(case)


@pytest.mark.parametrize(("features", "widest"), [("avx2,fma", "ymm"), ("sse2", "xmm")])
@pytest.mark.parametrize("case", ["float16", "transcendental"])
def test_code_keeps_to_the_features_and_calls_no_library_and_fuses_nothing(monkeypatch, case, features, widest):
    monkeypatch.setenv("FUSEDOPT_CPU_FEATURES", features)
    (kernel,) = stepped(case, "llvm")[1].kernels()
    assembly = kernel.assembly
    assert max(re.findall(r"%([xyz]mm)", assembly)) == widest
    assert re.search(rf"mulps.*%{widest}", assembly)
    assert set(re.findall(r"\bcallq?\s+(\S+)", assembly)) == {"tile"}
    assert not re.search(r"vfn?m(add|sub)|vcvtph2ps", assembly)


@pytest.mark.parametrize(("features", "is_native"), [("", True), ("avx2,f16c", True), ("avx2", False)])
def test_float16_converts_as_in_numpy_with_and_without_the_cpus_instructions(monkeypatch, features, is_native):
    monkeypatch.setenv("FUSEDOPT_CPU_FEATURES", features)
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        ties = np.append((wide[:-1] + wide[1:]) / 2, np.float32([65520, -65520, 1e-8, 1e30]))
        around = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        for source, dtype in [(every, np.float32), (around, np.float16)]:
            p, wanted = np.zeros(source.shape, dtype), source.astype(dtype)
            opt = fo.Optimizer(p, fo.rule(lambda p, g, s: g)(), rounding="nearest")
            opt.step(source)
            numbers = ~np.isnan(wanted)
            assert np.isnan(p[~numbers]).all()
            assert p[numbers].tobytes() == wanted[numbers].tobytes()
            assembly = opt.kernels()[0].assembly
            assert bool(re.search("vcvtph2ps|vcvtps2ph", assembly)) == is_native
            assert set(re.findall(r"\bcallq?\s+(\S+)", assembly)) == {"tile"}


def test_the_width_follows_the_feature_flags(monkeypatch):
    flags = {"sse2": True, "avx2": True, "avx512f": False, "avx512bw": True}  # as a virtual machine might mask them
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: flags)
    monkeypatch.setattr(jit, "_host", jit._host.__wrapped__)
    (kernel,) = stepped("transcendental", "llvm")[1].kernels()
    assert "%ymm" in kernel.assembly
    assert "%zmm" not in kernel.assembly
    flags["avx512f"] = True
    assert re.search(r"vdivps.*%zmm", fo.Optimizer(np.ones(9, np.float32), fo.rules.adam()).kernels()[0].assembly)


def test_a_feature_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("FUSEDOPT_CPU_FEATURES", "sse2,avx1024")
    with pytest.raises(ValueError, match="FUSEDOPT_CPU_FEATURES names 'avx1024'"):
        fo.Optimizer(np.ones(3), fo.rules.sgd())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_remainder_links_to_the_c_library(dtype):
    p, g = np.linspace(-50, 50, 37, dtype=dtype), np.linspace(0.3, 7, 37, dtype=dtype)
    remainders = p % g
    fo.Optimizer(p, fo.rule(lambda p, g, s: p % g)()).step(g)
    np.testing.assert_array_equal(p, remainders)


def test_code_reaches_its_constants_and_the_c_library_however_far_apart_kernels_are_loaded():
    """Each gap is wider than a 32-bit offset, or AArch64's 4 GiB, can span."""
    source = """
    @divisor = private constant double 7.0
    define double @remainder(double %x, ptr %place) {
      store ptr @divisor, ptr %place
      %divisor = load volatile double, ptr @divisor
      %remainder = frem double %x, %divisor
      ret double %remainder
    }
    """
    code, gaps, loaded, place = jit.host().object_code(source), [], [], ctypes.c_void_p()
    for _ in range(200):
        gaps.append(mmap.mmap(-1, 2**33, mmap.MAP_PRIVATE, prot=0))
        loaded.append(jit._link(code, "remainder", {}))
    for x, function in enumerate(loaded):
        remainder = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double, ctypes.c_void_p)(function.address)
        assert remainder(x, ctypes.byref(place)) == x % 7
        assert abs(place.value - function.address) < 2**20


def test_arrays_at_odd_addresses():
    def place(values):
        array = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
        array[...] = values
        return array

    assert stepped("float32", "llvm", place)[0] == expected("float32")


@pytest.mark.parametrize("constant", [0.1, -0.0, 1e-8, 1e22, 1e-45, 5e-324, 3.4028235e38, np.inf, -np.inf, np.nan])
def test_constants_keep_their_bits(constant):
    params = [np.ones(3, np.float32), np.ones(3, np.float64)]
    fo.Optimizer(params, fo.rule(lambda p, g, s: fo.where(g > 0, constant, p))()).step([p.copy() for p in params])
    assert [p.tobytes() for p in params] == [np.full(3, constant, p.dtype).tobytes() for p in params]


def test_the_source_is_valid_keeps_names_and_holds_a_users_text_only_in_comments():
    def rule(p, g, s, *, tile=0.5, active=2.0):
        s.column = tile * s.column + g  # } define void @injected() {
        s.größe = s.größe + active
        return p - s.column * s.größe

    rule.__name__ = rule.__qualname__ = "odd\n@injected = global i8 0"
    p = np.ones(5, np.float32)
    opt = fo.Optimizer({'"\n@injected': p}, fo.rule(rule)())
    opt.step({'"\n@injected': np.ones_like(p)})
    assert (p == -1).all()
    for kernel in opt.kernels():
        llvm.parse_assembly(kernel.source).verify()
        assert all(line.lstrip().startswith(";") for line in kernel.source.splitlines() if "@injected" in line)
    source = "".join(kernel.source for kernel in opt.kernels())
    assert re.search(r"; test_llvm_kernels.py:\d+   s.column = tile \* s.column \+ g  # }", source)
    assert "%column.ptr" in source


# Reads all of memory from standard input, runs one launch, and writes it back. Its first words are the arguments.
AARCH64_MAIN = """
@memory = global [{size} x i8] zeroinitializer, align 64
@system_call = constant [3 x i32] [i32 u0xAA0303E8, i32 u0xD4000001, i32 u0xD65F03C0], section ".text", align 4
declare void @kernel(ptr, i64, i64, i64)

define void @_start() {{
  call void @system_call(i64 0, ptr @memory, i64 {size}, i64 63)  ; mov x8, x3; svc 0; ret. 63 is read
  %jobs = load ptr, ptr @memory
  %count = load i64, ptr getelementptr (i64, ptr @memory, i64 1)
  %tiles = load i64, ptr getelementptr (i64, ptr @memory, i64 2)
  call void @kernel(ptr %jobs, i64 %count, i64 0, i64 %tiles)
  call void @system_call(i64 1, ptr @memory, i64 {size}, i64 64)  ; write
  call void @system_call(i64 0, ptr null, i64 0, i64 93)  ; exit
  unreachable
}}
"""


@pytest.fixture
def aarch64():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return jit.Machine("aarch64-unknown-linux-gnu", "+neon")


@pytest.mark.parametrize("case", CASES)
def test_aarch64_code_gives_numpys_bits_under_qemu(monkeypatch, tmp_path, aarch64, case):
    memory, used, guest_address = np.zeros(2**22, np.uint8), [64], 2**28
    shift = guest_address - memory.ctypes.data
    (tmp_path / "main.o").write_bytes(aarch64.object_code(AARCH64_MAIN.format(size=memory.size)))

    def allocate(size):
        used.append(used[-1] + -(-size // 64) * 64)
        assert used[-1] <= memory.size
        return memory[used[-2] :][:size]

    @functools.cache
    def program(kernel):
        (tmp_path / "kernel.o").write_bytes(aarch64.object_code(render(kernel, annotated=True)))
        path = tmp_path / f"kernel{id(kernel)}"
        link = ["ld.lld", f"--section-start=.bss={guest_address:#x}", "main.o", "kernel.o", "-o", path]
        subprocess.run(link, cwd=tmp_path, check=True)
        return path

    def emulate(launches, table):
        for launch in launches:
            kernel, count = launch.kernel, launch.jobs
            jobs = table.words[launch.start :][: count * kernel.job_words].reshape(count, -1)
            addresses = jobs[:, 1 : 1 + len(kernel.streams)]
            memory[:24].view(np.int64)[:] = jobs.ctypes.data + shift, count, launch.tiles
            addresses += shift
            memory[: used[-1]].tofile(tmp_path / "memory")
            with open(tmp_path / "memory") as before, open(tmp_path / "after", "w") as after:
                subprocess.run(["qemu-aarch64", program(kernel)], stdin=before, stdout=after, check=True)
            memory[:] = np.fromfile(tmp_path / "after", np.uint8)
            addresses -= shift

    monkeypatch.setattr(backend, "host", lambda: aarch64)
    monkeypatch.setattr(LlvmBackend, "prepare", lambda self, *arguments: functools.partial(emulate, *arguments))
    assert stepped(case, "llvm", take_all_memory_from(monkeypatch, allocate))[0] == expected(case)
    assert program.cache_info().currsize


def test_the_pool_compiles_for_aarch64_and_calls_only_what_it_is_given(aarch64):
    assembly = aarch64.assembly(runtime.runner_source(aarch64, threaded=True))
    called = set(re.findall(r"^\s+bl?\s+(\w+)$", assembly, re.MULTILINE))
    assert called - set(re.findall(r"^(\w+):", assembly, re.MULTILINE)) == set(runtime._PYTHON_FUNCTIONS)
