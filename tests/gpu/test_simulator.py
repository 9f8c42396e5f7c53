"""The simulator's own tests: PTX written by hand, against NumPy and against values worked out from PTX's manual."""

import itertools
import operator
import re

import numpy as np
import pytest
from simulator import machine, ptx
from simulator.kernels import Kernel, native

NAN, INF = float("nan"), float("inf")
DTYPES = {"s": "int", "u": "uint", "b": "uint", "f": "float"}


def module(body):
    """%rd0 points to this thread's 64 bytes of the buffer, and %r0 is its number."""
    return f"""
        .version 7.8
        .target sm_90
        .address_size 64
        .visible .entry kernel(.param .u64 buffer, .param .align 8 .b8 words[16]) {{
            .reg .pred %p<2>; .reg .b16 %rs<5>; .reg .b32 %r<6>; .reg .b64 %rd<6>;
            .shared .align 8 .b8 common[256];
            ld.param.u64 %rd0, [buffer];  // a comment
            mov.u32 %r0, %tid.x;
            mad.wide.u32 %rd0, %r0, 64, %rd0;
            {body}
        }}"""


def launch(body, rows, blocks=1, owner=0):
    """One thread for each row of eight 64-bit words. Returns the rows afterwards, and the fault if there was one."""
    memory = machine.Memory(64 * len(rows), machine.defaults[0], owner)
    words = memory.bytes.view(np.uint64).reshape(-1, 8)
    words[:] = rows
    fault = Kernel(module(body)).run(np.uint64([memory.ptr, 11, 22]).tobytes(), blocks, len(rows), 0)
    return words.copy(), fault


def run(body, threads=1, blocks=1):
    words, fault = launch(body, np.zeros((threads, 8)), blocks)
    assert not fault
    return words


def dtype_of(kind):
    return np.dtype(f"{DTYPES[kind[0]]}{kind[1:]}")


def apply(opcode, result, *operands):
    """The instruction on each element of the arrays. Past each value, its register holds rubbish."""
    rows = np.full((len(operands[0]), 8, 8), 0xC3, np.uint8)
    for place, values in enumerate(operands, 1):
        rows[:, place, : values.itemsize] = values.view(np.uint8).reshape(len(values), -1)
    names = [f"%rd{place}" for place in range(1, len(operands) + 1)]
    loads = "".join(f"ld.global.b64 {name}, [%rd0+{8 * place}];" for place, name in enumerate(names, 1))
    words, fault = launch(
        f"{loads} {opcode} %rd5, {', '.join(names)}; st.global.b64 [%rd0], %rd5;", rows.view("u8")[..., 0]
    )
    assert not fault
    return words.view(result)[:, 0]


def edges(kind):
    dtype, random = dtype_of(kind), np.random.default_rng(0)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = np.array([0, 1, 3, 0.1, 1 + info.eps, info.max, info.tiny, info.smallest_subnormal, INF, NAN], dtype)
        return np.concatenate([sizes, -sizes, random.standard_normal(10).astype(dtype)])
    info = np.iinfo(dtype)
    small = np.array([0, 1, 2, 7, -1, -7]).astype(dtype)
    return np.concatenate(
        [small, np.array([info.min, info.max], dtype), np.frombuffer(random.bytes(16 * 8), dtype)[:16]]
    )


def pairs(kind):
    return [np.ravel(own) for own in np.meshgrid(edges(kind), edges(kind))]


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)
    if found.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))


def towards_zero(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("kind", ["s16", "u16", "s32", "u32", "s64", "u64"])
def test_integer_arithmetic_is_pythons_cut_to_its_width(kind):
    bits = int(kind[1:])
    functions = {"add": operator.add, "sub": operator.sub, "mul.lo": operator.mul, "min": min, "max": max}
    functions |= {"mul.hi": lambda a, b: a * b >> bits, "div": towards_zero}
    functions |= {"rem": lambda a, b: a - b * towards_zero(a, b)} | ({"mul.wide": operator.mul} if bits < 64 else {})
    for name, function in functions.items():
        a, b = pairs(kind)
        a, b = (a[b != 0], b[b != 0]) if name in ("div", "rem") else (a, b)
        width = bits * (2 if "wide" in name else 1)
        expected = [function(x, y) % 2**width for x, y in zip(a.tolist(), b.tolist(), strict=True)]
        assert apply(f"{name}.{kind}", f"uint{width}", a, b).tolist() == expected, name


@pytest.mark.parametrize("kind", ["f32", "f64"])
def test_float_arithmetic_is_numpys(kind):
    a, b = pairs(kind)
    binary = {"add.rn": np.add, "sub.rn": np.subtract, "mul.rn": np.multiply, "div.rn": np.divide}
    unary = {"sqrt.rn": np.sqrt, "rcp.rn": np.reciprocal, "neg": np.negative, "abs": np.abs}
    with np.errstate(all="ignore"):
        for name, function in (binary | {"copysign": lambda a, b: np.copysign(b, a)}).items():
            assert_same(apply(f"{name}.{kind}", a.dtype, a, b), function(a, b))
        for name, function in unary.items():
            assert_same(apply(f"{name}.{kind}", a.dtype, a), function(a))
    extremes = {"min": np.fmin, "max": np.fmax} | (
        {"min.NaN": np.minimum, "max.NaN": np.maximum} if kind == "f32" else {}
    )
    for name, function in extremes.items():
        np.testing.assert_array_equal(apply(f"{name}.{kind}", a.dtype, a, b), function(a, b))


@pytest.mark.parametrize("kind", ["s16", "u32", "s32", "u64", "s64", "f32", "f64"])
def test_comparisons(kind):
    a, b = pairs(kind)
    unordered = (a != a) | (b != b)
    expected = {name: getattr(operator, name)(a, b) & ~unordered for name in ("eq", "ne", "lt", "le", "gt", "ge")}
    if kind[0] == "f":
        expected |= {f"{name}u": holds | unordered for name, holds in expected.items()}
        expected |= {"nan": unordered, "num": ~unordered}
    for name, holds in expected.items():
        assert_same(apply(f"setp.{name}.{kind}", bool, a, b), holds)


@pytest.mark.parametrize(
    "opcode",
    [
        *("cvt.u16.u32", "cvt.u64.u32", "cvt.s64.s32", "cvt.s32.s8", "cvt.u32.u64", "cvt.f32.f16", "cvt.f64.f32"),
        *("cvt.rn.f32.f64", "cvt.rn.f16.f32", "cvt.rn.f32.u32", "cvt.rn.f32.s64", "cvt.rn.f64.s64", "cvt.rn.f64.u64"),
    ],
)
def test_conversions_are_numpys(opcode):
    result, kind = opcode.split(".")[-2:]
    with np.errstate(all="ignore"):
        assert_same(apply(opcode, dtype_of(result), edges(kind)), edges(kind).astype(dtype_of(result)))


def test_float16_rounds_to_even_at_every_scale():
    halves = np.arange(0, 0x7C00, 97, dtype=np.uint16).view(np.float16)
    ties = (halves.astype(np.float32) + np.nextafter(halves, np.float16(INF))) / 2
    assert_same(apply("cvt.f32.f16", np.float32, halves), halves.astype(np.float32))
    for values in (ties, np.nextafter(ties, INF), -np.nextafter(ties, 0), np.float32([65519.996, 65520, 2047.5])):
        with np.errstate(over="ignore"):
            assert_same(apply("cvt.rn.f16.f32", np.float16, values), values.astype(np.float16))


WORKED = [
    ("mad.lo.s32 %r1, -3, 5, 1", -14),
    ("neg.s32 %r1, 5", -5),
    ("abs.s32 %r1, -5", 5),
    ("and.b32 %r1, 12, 10", 8),
    ("or.b32 %r1, 12, 10", 14),
    ("xor.b32 %r1, 12, 10", 6),
    ("not.b32 %r1, 12", -13),
    ("shl.b32 %r1, 3, 31", 0x80000000),
    ("shl.b32 %r1, 3, 32", 0),
    ("shl.b32 %r1, 3, 65", 0),
    ("shr.u32 %r1, -8, 1", 0x7FFFFFFC),
    ("shr.s32 %r1, -8, 1", -4),
    ("shr.s32 %r1, -8, 70", -1),
    ("shr.u32 %r1, -8, 70", 0),
    ("shf.l.wrap.b32 %r1, 0x12345678, 0x9ABCDEF0, 40", 0xBCDEF012),
    ("shf.r.wrap.b32 %r1, 0x12345678, 0x9ABCDEF0, 40", 0xF0123456),
    ("shf.l.clamp.b32 %r1, 0x12345678, 0x9ABCDEF0, 40", 0x12345678),
    ("shf.r.clamp.b32 %r1, 0x12345678, 0x9ABCDEF0, 40", 0x9ABCDEF0),
    ("bfe.u32 %r1, 0x1234F678, 8, 8", 0xF6),
    ("bfe.s32 %r1, 0x1234F678, 8, 8", -10),
    ("bfe.s32 %r1, 0x90000000, 28, 8", -7),
    ("bfe.s32 %r1, 0x90000000, 40, 8", -1),
    ("bfe.s32 %r1, -1, 4, 0", 0),
    ("bfi.b32 %r1, 0xFAB, 0x12345678, 8, 8", 0x1234AB78),
    ("bfi.b32 %r1, 0xAB, 0x12345678, 28, 8", 0xB2345678),
    ("prmt.b32 %r1, 0x33221100, 0x77665544, 0x7140U", 0x77114400),
    ("prmt.b32 %r1, 0x00007F80, 0, 0x1980U", 0x7F00FF80),
    ("add.s16x2 %r1, 0x0001FFFF, 0x00020003", 0x00030002),
    ("min.s16x2 %r1, 0x0001FFFF, 0x00020003", 0x0001FFFF),
    ("max.u16x2 %r1, 0x0001FFFF, 0x00020003", 0x0002FFFF),
    ("cvt.rn.f16x2.f32 %r1, 0f3F800000, 0fC0000000", 0x3C00C000),
    ("cvt.rn.f32.u64 %r1, 0x8000008000000001", 0x5F000001),  # through a double it would be a tie, and round down
    ("add.rn.f32 %r1, 0fFFC00001, 0f3F800000", 0x7FFFFFFF),
    ("fma.rn.f64 %rd1, 0d3FF0000000000001, 0d3FF0000000000001, 0dBFF0000000000002; cvt.rn.f32.f64 %r1, %rd1", 23 << 23),
    ("max.f32 %r1, 0f80000000, 0f00000000", 0),
    ("min.f32 %r1, 0f00000000, 0f80000000", 0x80000000),
    ("setp.eq.b32 %p0, 1, 1; not.pred %p1, %p0; selp.b32 %r1, 3, 4, %p1", 4),
    ("setp.eq.b32 %p0, 1, 1; mov.b32 %r1, 1; @%p0 add.s32 %r1, %r1, 2; @!%p0 add.s32 %r1, %r1, 4", 3),
    ("mov.b16 %rs1, 0x1234; mov.b16 %rs2, -1; mov.b32 %r1, {%rs2, %rs1}", 0x1234FFFF),
    ("mov.b64 %rd1, 0x1111222233334444; { .reg .b32 tmp; mov.b64 {tmp, %r1}, %rd1; }", 0x11112222),
    ("mov.b64 %rd1, 0x1111222233334444; mov.b64 {_, %rs1, _, %rs2}, %rd1; mov.b32 %r1, {%rs1, %rs2}", 0x11113333),
    ("st.global.v2.b8 [%rd0+8], {1, 254}; ld.global.s8 %r1, [%rd0+9]", -2),
    ("st.global.b16 [%rd0+8], -2; add.s64 %rd1, %rd0, 16; ld.global.u8 %r1, [%rd1+-8]", 254),
    ("st.global.v4.b32 [%rd0+16], {1, 2, 3, 4}; ld.global.v2.b32 {%r2, %r1}, [%rd0+24]", 4),
    ("mov.b64 %rd1, words; ld.param.u32 %r1, [%rd1+8]", 22),
    ("mov.b32 %r1, 1; $again: shl.b32 %r1, %r1, 1; setp.lt.s32 %p0, %r1, 100; @%p0 bra $again", 128),
    ("mov.b32 %r1, %r5", 0xA5A5A5A5),
    ("ld.shared.b32 %r1, [common]", 0xA5A5A5A5),
]


@pytest.mark.parametrize(("body", "expected"), WORKED)
def test_a_worked_example(body, expected):
    assert run(f"{body}; st.global.b32 [%rd0], %r1;")[0, 0] == expected % 2**32


def test_the_parser_and_the_interpreter_have_the_same_operations():
    named = set()
    for pattern, operation, _ in ptx.FORMS:
        choices = [group.split("|") for group in re.findall(r"\(([\w|]+)\)", pattern)]
        named |= {operation.format(*each) for each in itertools.product(*choices)}
    assert named == set(native().operations().decode().split())


def test_threads_exchange_values_within_a_warp_and_across_a_block():
    body = """
        shfl.sync.bfly.b32 %r1, %r0, 5, 31, -1;
        mov.u64 %rd1, common;
        mad.wide.u32 %rd2, %r0, 4, %rd1;
        st.shared.b32 [%rd2], %r1;
        {barrier}
        sub.s32 %r2, 63, %r0;
        mad.wide.u32 %rd2, %r2, 4, %rd1;
        ld.shared.b32 %r3, [%rd2];
        st.global.b32 [%rd0], %r3;
    """
    expected = [(63 - thread) ^ 5 for thread in range(64)]
    assert run(body.format(barrier="bar.sync 0;"), 64)[:, 0].tolist() == expected
    assert run(body.format(barrier="bar.warp.sync -1;"), 64)[:, 0].tolist() != expected


def test_each_block_runs_once():
    body = "mul.wide.u32 %rd1, %ctaid.x, 8; add.s64 %rd1, %rd1, %rd0; ld.global.b32 %r1, [%rd1];"
    assert run(f"{body} add.s32 %r1, %r1, 1; st.global.b32 [%rd1], %r1;", blocks=3)[0, :4].tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("ld.global.b64 %rd1, [%rd0+64];", r"out of bounds or freed, in thread 63 of block 0, at: ld.global.b64"),
        ("ld.global.v4.b32 {%r1, %r2, %r3, %r4}, [%rd0+8];", "misaligned for 16 bytes"),
        ("st.shared.b32 [common+256], 1;", "out of bounds"),
        ("st.shared.b32 [%rd0], 1;", "out of bounds"),
        ("ld.param.b64 %rd1, [words+16];", "out of bounds"),
        ("div.u32 %r1, 1, %r0;", "divided by zero, in thread 0"),
        ("setp.lt.u32 %p0, %r0, 32; @%p0 ret; bar.sync 0;", "some warps ended"),
        ("setp.lt.u32 %p0, %r0, 3; @%p0 ret; bar.warp.sync -1;", "different places"),
        ("setp.lt.u32 %p0, %r0, 3; @%p0 bar.sync 0; @!%p0 bar.sync 0;", "different places"),
        ("shfl.sync.bfly.b32 %r1, %r0, 1, 31, 0xFFFF;", "whole warp"),
        ("bar.sync 1;", "only barrier 0"),
    ],
)
def test_a_fault_says_what_and_where(body, words):
    assert re.search(words, launch(body, np.zeros((64, 8)))[1])


def test_another_devices_memory_is_a_fault():
    assert "belongs to device 1" in launch("st.global.b8 [%rd0], 1;", np.zeros((1, 8)), owner=1)[1]


@pytest.mark.parametrize(
    "statement",
    [
        "add.f32 %r1, %r2, %r3",
        "add.rn.ftz.f32 %r1, %r2, %r3",
        "fma.rn.f32 %r1, %r2, %r3, %r4",
        "mul.rn.f32x2 %rd1, %rd2, %rd3",
        "div.approx.f32 %r1, %r2, %r3",
        "cvt.rz.f32.f64 %r1, %rd1",
        "ld.b32 %r1, [%rd0]",
        "ld.global.nc.b32 %r1, [%rd0]",
        "st.param.b32 [words], 1",
        "ld.global.v2.b32 %r1, [%rd0]",
        "ld.global.b32 %r1, %rd0",
        "add.s32 %r1, %r2",
        "add.s32 %r1, %r2, %r6",
        "add.s32 1, %r2, %r3",
        "mov.u32 %r1, %ntid.x",
        "bra $nowhere",
        ".local .align 8 .b8 spilled[8]",
    ],
)
def test_what_it_does_not_know_is_refused_even_where_it_would_not_run(statement):
    with pytest.raises(ptx.Unsupported, match=re.escape(statement)):
        Kernel(module(f"ret; {statement};"))


def test_a_module_with_more_than_a_kernel_is_refused():
    with pytest.raises(ptx.Unsupported, match="one kernel"):
        Kernel(module("").replace(".visible", ".global .u32 counter; .visible"))
