"""The PTX of every format, and of every line of the CUDA templates, runs on the simulator and gives the CPU's bits.

The cases follow from the lists of formats and the folder of templates, so a new one is either run or fails here.
"""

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


def assert_every_store_ran(kernels):
    for kernel in kernels.values():
        counts = zip(kernel.program.texts, kernel.executed, strict=True)
        assert not [text for text, count in counts if text.startswith("st.") and not count]


VECTORS = {"even": (LENGTH + 3,), "odd": (LENGTH + 3,)}
BOTH_DEVICES = pytest.mark.parametrize("device", [0, 1], ids=["sm_90", "sm_75"])


@BOTH_DEVICES
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_of_state(launched, name, device):
    patterns = {"*/exp_avg": name, "*/exp_avg_sq": name}  # one signed, and one that is never negative
    keys = assert_cpus_bits(fo.rules.adamw(lr=0.1), VECTORS, device=device, state_dtype=patterns)
    assert f"exp_avg {name}" in keys and f"exp_avg_sq {name}" in keys
    assert_every_store_ran(launched())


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
    assert_every_store_ran(launched())


def fixed_text_of_templates():
    """Each piece of a line that a CUDA template emits as it stands, with its file and line."""
    for file in importlib.resources.files("fusedopt_templates.cuda").iterdir():
        for line, kind, text in jinja2.Environment().lex(file.read_text()) if file.name.endswith(".j2") else ():
            for number, piece in enumerate(text.split("\n") if kind == "data" else (), line):
                yield f"{file.name}:{number}", piece.strip()


def test_every_line_of_every_template(launched):
    @fo.rule
    def rest(p, g, s):
        return p - g % p / fo.amax(abs(g))

    def missing():
        sources = "\n".join(launched())
        return [place for place, piece in fixed_text_of_templates() if piece not in sources]

    assert_cpus_bits(fo.rules.sgd(momentum=0.9), VECTORS, state_dtype={"*/momentum_buffer": "int8"})
    assert {place.partition(":")[0] for place in missing()} >= {"helpers.ll.j2", "sort_rows.ll.j2"}
    assert_cpus_bits(rest, {"even": (9, 600)})
    assert_cpus_bits(fo.rules.adagrad, {"even": (9, 5)}, sparse=True)
    assert not missing()
