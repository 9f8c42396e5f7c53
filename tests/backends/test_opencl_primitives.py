"""Each primitive means in OpenCL C what it means in NumPy, as a scalar and as a vector."""

import functools
import re
import subprocess

import numpy as np
import pytest

import fusedopt as fo
from fusedopt.backends.opencl import OpenclBackend
from fusedopt.backends.protocol import Launch
from fusedopt.codegen.opencl_names import OpenclNames
from fusedopt.compiler.kernel import COLUMN, LANES, ROW, Kernel, Stream
from fusedopt.language.graph import Graph, live
from fusedopt.language.primitives import PRIMITIVES, interpret
from fusedopt.language.values import Value, constant, leaf, select

DTYPES = ("float32", "float64", "uint8", "uint16", "uint32", "uint64", "int64")
LENGTH = 48
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, 1e-40, 0.1, -3e38, 16777216.0, 1e-5]


def inputs():
    random = np.random.default_rng(0)
    arrays = []
    for dtype in DTYPES:
        if dtype.startswith("float"):
            a, b = random.normal(size=(2, LENGTH)).astype(dtype)
            a[: len(SPECIAL)], b[3 : 3 + len(SPECIAL)] = SPECIAL, SPECIAL
        else:
            a, b = random.integers(1, np.iinfo(dtype).max >> (33 * (dtype == "int64")), (2, LENGTH), dtype)
        b[-5:] = a[-5:]
        arrays += [a, b]
    return arrays


def results(operands, number):
    """`number(x, like)` makes a constant of the operands' width."""
    pairs = dict(zip(DTYPES, zip(operands[::2], operands[1::2], strict=True), strict=True))
    for dtype, (a, b) in pairs.items():
        yield from (a + b, a - (b - a), a * b / b, a / (b * number(1, b)), a.rem(b), a.apply("max", a, b))
        conditions = [a < b, a <= b, a.eq(b), a.ne(b), a + b < a, number(3, a) < a]
        if dtype.startswith("float"):
            yield from (a.apply("neg", -a), a - -b, abs(a), a.sqrt(), a.to("float32"), a.to("float64"), a * b + a)
            yield from (number(special, a) for special in SPECIAL)
        else:
            three = number(3, a)
            yield from (a & b | a, a ^ b & a, a << three >> three, (a + b) >> three, three << (b & three))
            yield from (a.to("uint8"), a.to("float32"), a.to("float64"), number(np.iinfo(dtype).max, a))
        for other in ("float32", "uint64"):  # conditions select, and meet, at other widths than their own
            x, y = pairs[other]
            yield select(a < b, x, y) + select((a <= b) & ~(x < y), x, number(2, x)) + a.eq(b).to(other)
            conditions += [(a < b) | x.eq(y), (a < b) ^ (x < y), (a < b).eq(x < y)]
        bits = [condition.to("uint32") for condition in conditions]
        yield functools.reduce(lambda word, bit: word + word + bit, bits)  # every store takes time to build


def as_word(value):
    return (value.bits if value.dtype.startswith("float") else value).to("uint64")


def same_but_for_nan(found, expected):
    if expected.dtype.kind == "f":
        found = found.astype(f"u{expected.itemsize}").view(expected.dtype)
        return np.all((np.isnan(found) & np.isnan(expected)) | (found == expected) & (1 / found == 1 / expected))
    return np.array_equal(found, expected.astype(np.uint64))


@pytest.mark.parametrize("lanes", [None, 4])
@np.errstate(all="ignore")
def test_primitives_agree_with_numpy(lanes):
    graph, arrays = Graph(), inputs()
    zero, length = (constant(graph, n, "int64") for n in (0, LENGTH))
    place = leaf(graph, "column", "int64", extent=COLUMN) if lanes else leaf(graph, "row", "int64", extent=ROW)
    extent = COLUMN | LANES if lanes else ROW

    def number(x, like):
        scalar = constant(graph, x, like.dtype)
        return Value(graph, graph.add("splat", (scalar.node,), like.dtype, None, LANES)) if lanes else scalar

    load, store = ("load_run", "store_run") if lanes else ("load", "store")
    loads = [Value(graph, graph.add(load, (place.node,), a.dtype.name, i, extent)) for i, a in enumerate(arrays)]
    values = list(results(loads, number))
    stores = [
        graph.add(store, ((place + i * LENGTH).node, as_word(value).node), "uint64", len(arrays), extent)
        for i, value in enumerate(values)
    ]
    streams = (*(Stream("x", a.dtype.name, False) for a in arrays), Stream("out", "uint64", True))
    everything = (zero.node, length.node)
    nodes = tuple(live([*stores, *everything]))
    kernel = Kernel("all", (), streams, (), lanes or 2, 1, None if lanes else everything, everything, None, nodes, 0)
    assert set(PRIMITIVES) - {node.op for node in nodes} == {"block_max"}  # which the tests of int8 state cover

    placed = fo.to_device([*arrays, np.zeros((len(values), LENGTH), np.uint64)])
    backend = OpenclBackend(placed[0])
    table = backend.mailbox(kernel.job_words)
    table.words[1:] = [backend.view(array).position for array in placed]
    run = backend.prepare([Launch(kernel, 0, 1, 1, 0)], table)
    backend.begin(placed)
    table.send()
    run()
    backend.end()

    def other(node, *operands):
        return operands[0] if node.op == "splat" else arrays[node.attr] if node.op == load else 0

    expected = interpret(live(value.node for value in values), other)
    wrong = [
        value.node
        for value, found in zip(values, fo.to_host(placed[-1]), strict=True)
        if not same_but_for_nan(found, np.broadcast_to(expected[value.node], LENGTH))
    ]
    assert not wrong


def test_no_name_that_clang_knows_is_given_out():
    command = ["clang", "-x", "cl", "-cl-std=CL2.0", "-cl-no-stdinc", "-Xclang", "-finclude-default-header", "-E", "-"]
    macros, header = (
        subprocess.run([*command, *flags], input="", capture_output=True, text=True, check=True).stdout
        for flags in (["-dM"], ["-P"])
    )
    header = re.sub(r"__attribute__ ?\(\(.*?\)\)", "", header, flags=re.DOTALL)
    known = set(re.findall(r"#define (\w+)", macros)) | set(re.findall(r"(\w+)\s*\(", header))
    known |= set(re.findall(r"typedef .*? (\w+) ?\)?;", header))
    assert {"M_PI", "NAN", "step", "exp", "float4", "convert_int4_sat_rte"} <= known

    names = OpenclNames()
    given = [names.fresh(name) for name in sorted(known) * 2]
    assert len(set(given)) == len(given)
    assert not known.intersection(given)


def test_ordinary_names_are_kept():
    ordinary = ["m", "exp_avg", "half_life", "beta_t", "G", "v_hat", "step_size", "max_norm", "loaded", "B1"]
    assert list(map(OpenclNames().fresh, ordinary)) == ordinary
