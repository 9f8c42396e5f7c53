"""The PTX of every format, and of every line of the CUDA templates, runs on the simulator and gives the CPU's bits.

The cases follow from the lists of formats and the folder of templates, so a new one is either run or fails here.
"""

import collections
import importlib.resources
import re

import jinja2
import numpy as np
import pytest
import simulator
from gpu.common import noise
from simulator import cupy, libcuda
from support import Backend

import fusedopt as fo
from fusedopt.backends.cuda import backend, driver, launches
from fusedopt.formats import FLOATS, FORMATS, LINEAR, ROUNDINGS

LENGTH = 4200  # several tiles and a part of one, and enough for any format


@pytest.fixture
def launched(monkeypatch):
    """A function that gives the simulator's kernels that have run in this test, by their IR."""
    library, handles, load = libcuda.Library(), {}, launches.function_for
    fresh = driver.Driver(library)  # which has loaded nothing yet

    def noted(device, source, **options):
        handles[source] = load(device, source, **options)
        return handles[source]

    def kernels():
        loaded = {source: library.kernels[handle][1] for source, handle in handles.items()}
        return {source: kernel for source, kernel in loaded.items() if any(kernel.executed)}

    monkeypatch.setattr(simulator, "_driver", lambda: fresh)
    for module in (launches, backend):
        monkeypatch.setattr(module, "function_for", noted)
    return kernels


def stepped(name, rule, shapes, dtype="float32", device=0, sparse=False, **options):
    """The optimizer after two steps, and the bytes of its weights and state. "odd" starts off a 16-byte boundary."""
    place = Backend(name)

    def put(key, shape, seed):
        values = (noise(shape, seed) * np.exp(3 * noise(shape, seed + 1))).clip(-99, 99).astype(dtype)
        return place.put(np.concatenate([values[:1], values]))[1:] if key == "odd" else place.put(values)

    with cupy.Device(device):
        params = {key: put(key, shape, 9) for key, shape in shapes.items()}
        opt = place.optimizer(params, rule, **options)
        for step in range(2):
            grads = {key: put(key, shape, step) for key, shape in shapes.items()}
            if sparse:
                grads = {key: fo.Rows(place.put(np.int32([2, 0, 2])), grad[:3]) for key, grad in grads.items()}
            opt.step(grads)
    state = [array for stored in opt.state_dict()["state"].values() for array in stored.values()]
    return opt, [np.asarray(array).tobytes() for array in (*place.get(params).values(), *state)]


def assert_cpus_bits(*given, **named):
    """Returns the lines of the GPU's kernels that say in which formats their arrays are."""
    (opt, found), (_, expected) = (stepped(name, *given, **named) for name in ("cuda", "numpy"))
    assert found == expected
    return "\n".join(line for kernel in opt.kernels() for line in re.findall("; key: .*", kernel.source))


def assert_all_math_ran(kernels):
    """So both copies of the loop did: that for aligned, whole vectors, and that for any others."""
    pairs = [pair for kernel in kernels.values() for pair in zip(kernel.program.texts, kernel.executed, strict=True)]
    counts = [count for text, count in pairs if ".rn." in text]
    assert counts and all(counts)


VECTORS = {"even": (LENGTH + 3,), "odd": (LENGTH + 3,)}
BOTH_DEVICES = pytest.mark.parametrize("device", [0, 1], ids=["sm_90", "sm_75"])


@BOTH_DEVICES
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_of_state(launched, name, device):
    patterns = {"*/exp_avg": name, "*/exp_avg_sq": name}  # one signed, and one that is never negative
    shapes = {"even": (17, 256), "odd": (17, 259)} if name == "int4" else VECTORS  # which has scales for columns
    keys = assert_cpus_bits(fo.rules.adamw(lr=0.1), shapes, device=device, state_dtype=patterns)
    assert f"exp_avg {name}" in keys and f"exp_avg_sq {name}" in keys
    assert_all_math_ran(launched())


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_threads_that_meet_values_which_are_not_finite_take_their_own_branches(launched, name):
    @fo.rule
    def kept(p, g, s):
        s.m, s.v = g, 0.5 * s.v + g * g
        return p + g / fo.sqrt(s.v)

    grad = noise((17, 264), 0)
    odd = np.float32([np.inf, -np.inf, np.nan, 0, 1e-40, 3.4e38, -3.4e38])
    for some in (grad.reshape(-1)[::97], grad[:, -3]):  # in whole vectors, and at the end of a row
        some[:] = np.resize(odd, some.size)
    results = []
    for place in map(Backend, ("cuda", "numpy")):
        weights = place.put(np.ones(grad.shape, "bfloat16"))
        opt = place.optimizer({"w": weights}, kept, state_dtype={"*/m": name, "*/v": name}, rounding="stochastic")
        for _ in range(2):
            opt.step({"w": place.put(grad)})
        results.append(
            [np.asarray(a).tobytes() for a in (place.get(weights), *opt.state_dict()["state"]["w"].values())]
        )
    assert results[0] == results[1]
    pairs = [pair for own in launched().values() for pair in zip(own.program.texts, own.executed, strict=True)]
    branches = [count for text, count in pairs if text.endswith("0x7F800000")]
    assert len(branches) >= 10 and all(branches)


@pytest.mark.parametrize("name", LINEAR)
def test_each_format_of_state_that_goes_into_a_product(name):
    @fo.rule
    def multiplied(p, g, s):
        s.m = 0.9 * s.m + g
        return p - s.m @ fo.sign(g).mT @ g

    (opt, found), (_, expected) = (
        stepped(own, multiplied, {"even": (70, 64)}, state_dtype={"*/m": name}) for own in ("cuda", "numpy")
    )
    assert found == expected
    assert f"m{LINEAR[name].buffers[-1].suffix}" in opt.state_dict()["state"]["even"]


@BOTH_DEVICES
@pytest.mark.parametrize(
    ("dtype", "rounding"),
    [(name, own) for name in FLOATS for own in (ROUNDINGS if np.dtype(name).itemsize == 2 else ["nearest"])],
)
def test_each_dtype_and_rounding_of_weights(launched, dtype, rounding, device):
    assert f"p {dtype}" in assert_cpus_bits(fo.rules.sgd(lr=0.01), VECTORS, dtype, device, rounding=rounding)
    assert_all_math_ran(launched())


def fixed_text_of_templates():
    """Each piece of a line that a CUDA template emits as it stands, with its file and line."""
    for file in importlib.resources.files("fusedopt_templates.cuda").iterdir():
        for line, kind, text in jinja2.Environment().lex(file.read_text()) if file.name.endswith(".j2") else ():
            for number, piece in enumerate(text.split("\n") if kind == "data" else (), line):
                yield f"{file.name}:{number}", piece.strip()


def test_every_line_of_every_template(launched):
    @fo.rule
    def rest(p, g, s):
        return p - g % p / fo.amax(abs(g)) / fo.norm(g)

    def missing():
        sources = "\n".join(launched())
        return [place for place, piece in fixed_text_of_templates() if piece not in sources]

    assert_cpus_bits(fo.rules.sgd(momentum=0.9), VECTORS, state_dtype={"*/momentum_buffer": "int8"})
    assert {place.partition(":")[0] for place in missing()} >= {"helpers.ll.j2", "sort_rows.ll.j2"}
    assert_cpus_bits(rest, {"even": (9, 600)})
    assert_cpus_bits(fo.rules.adagrad, {"even": (9, 5)}, sparse=True)
    assert not missing()


@pytest.mark.parametrize(("dtype", "state"), [("float32", "float32"), ("bfloat16", "bfloat16"), ("bfloat16", "int8")])
def test_a_gradient_off_its_boundary_leaves_the_other_arrays_in_wide_accesses(launched, dtype, state):
    """As in DDP's buckets."""
    place, rule, length = Backend("cuda"), fo.rules.adamw(), 4096
    expected, grad = noise(length, 0).astype(dtype), noise(length + 1, 1).astype(dtype)
    weights = place.put(expected)
    fo.Optimizer(weights, rule, state_dtype=state).step(place.put(grad)[1:])
    fo.Optimizer(expected, rule, state_dtype=state, backend="numpy").step(grad[1:])
    assert place.get(weights).tobytes() == expected.tobytes()
    moved = collections.Counter()  # bytes, by the size of the access. The job's own words come one at a time
    for kernel in launched().values():
        for text, own, count in zip(kernel.program.texts, kernel.program.instructions, kernel.executed, strict=True):
            if ".global." in text and (own.count, own.type.bits) != (1, 64):
                moved[own.count * own.type.bits // 8] += count * own.count * own.type.bits // 8
    # The weights and both moments are each read and written, and int8 has a byte for each 16.
    wide = {16: 2 * expected.nbytes, 8: 4 * length} if state == "int8" else {16: 6 * expected.nbytes}
    assert {size: moved[size] for size in wide} == wide


def test_a_norm_takes_one_float64_operation_an_element_and_no_square_overflows_or_vanishes(launched):
    place, length = Backend("cuda"), 2**14 + 3
    opt = fo.Optimizer(place.put(np.zeros(length, np.float32)), fo.rules.clip_by_global_norm(fo.rules.sgd))
    for scale in (1e-40, 1.0, 1e37):
        grad = noise(length, 0) * np.float32(scale)
        found = opt.step(place.put(grad))["grad_norm"]
        assert found == pytest.approx(np.linalg.norm(grad.astype(np.float64)), rel=1e-12, abs=0)
    (summing,) = (kernel for source, kernel in launched().items() if "@llvm.fma" in source)
    counts = collections.Counter()
    for text, count in zip(summing.program.texts, summing.executed, strict=True):
        counts[text.split()[0]] += count / (3 * length)
    assert counts["cvt.f64.f32"] + counts["fma.rn.f64"] + counts["mul.rn.f64"] == pytest.approx(1, abs=0.01)


def test_the_square_of_any_float32_is_exact():
    sizes = np.uint32(
        [0, 1, 0x7FFFFF, 0x800000, 0x3F7FFFFF, 0x3F800000, 0x7F7FFFFF, 0x7F800000, 0x7FC00000, 0x7FFFFFFF]
    )
    place, values = Backend("cuda"), np.concatenate([sizes, sizes | 2**31]).view(np.float32)
    opt = fo.Optimizer(place.put(np.zeros(5, np.float32)), fo.rules.clip_by_global_norm(fo.rules.sgd))
    found = [opt.step(place.put(np.float32([0, 0, value, 0, 0])))["grad_norm"] for value in values]
    np.testing.assert_array_equal(found, abs(values).astype(np.float64))


def test_a_long_tensor_leaves_few_partial_sums_for_the_one_block_that_adds_them(launched):
    place, grad = Backend("cuda"), noise(2**20 + 5, 0)  # 513 tiles of the usual length
    opt = fo.Optimizer(place.put(np.zeros_like(grad)), fo.rules.clip_by_global_norm(fo.rules.sgd))
    assert opt.step(place.put(grad))["grad_norm"] == pytest.approx(np.linalg.norm(grad.astype(np.float64)), rel=1e-12)
    (summing,) = (kernel for source, kernel in launched().items() if "@llvm.fma" in source)
    assert summing.executed[0] == 257 * 128  # each thread of each block starts once
