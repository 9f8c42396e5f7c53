"""Steps every built-in rule and every format on the GPU, and compares the bits with the NumPy back end's."""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np
import torch

import fusedopt as fo
from fusedopt.formats import FLOATS, FORMATS, LINEAR, ROUNDINGS

from .cases import gpu, is_simulated, run_cases

STEPS = 3
SQUARE = (66, 66)  # enough for any format, and of full rank, so that its decompositions are well defined
MATRIX_TOLERANCE = 0.05  # of the distance moved: a GPU's products and decompositions are torch's, and round otherwise


def values(shape: tuple[int, ...], dtype: str, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def on_gpu(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name)).to("cuda")


def results(backend: str, rule: Any, shape: tuple[int, ...], dtype: str, **options: Any) -> dict[str, np.ndarray]:
    """The weights, and the state as it is stored."""
    put = on_gpu if backend == "cuda" else np.array
    weights = put(values(shape, dtype, 0))
    optimizer = fo.Optimizer({"w": weights}, rule, backend=backend, **options)
    for step in range(1, STEPS + 1):
        optimizer.step({"w": put(values(shape, dtype, step))})
    state = optimizer.state_dict()["state"].get("w", {})
    return {"the weights": fo.to_host(weights)} | {name: np.asarray(array) for name, array in state.items()}


def both(*given: Any, **options: Any) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    with gpu():
        found, expected = (results(backend, *given, **options) for backend in ("cuda", "numpy"))
    assert found.keys() == expected.keys(), f"the state is {list(found)}, but {list(expected)} on the CPU"
    return found, expected


def assert_same_bits(found: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> None:
    for name, array in found.items():
        if array.dtype == np.float64 and array.size == 1:  # a total, which each device adds up in its own order
            np.testing.assert_allclose(array, expected[name], rtol=1e-12, err_msg=name)
        else:
            ours, theirs = (np.ravel(own).view(f"u{own.itemsize}") for own in (array, expected[name]))
            np.testing.assert_array_equal(ours, theirs, f"the bits of {name}")


def same_bits(rule: Any, shape: tuple[int, ...], dtype: str = "float32", **options: Any) -> None:
    assert_same_bits(*both(rule, shape, dtype, **options))


def close_weights(rule: Any, same_state: bool = False, **options: Any) -> str:
    found, expected = both(rule, SQUARE, "float32", **options)
    ours, theirs = found.pop("the weights"), expected["the weights"]
    distance = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - values(SQUARE, "float32", 0))
    assert distance <= MATRIX_TOLERANCE, f"the weights differ by {distance:.2g} of the distance that they moved"
    if same_state:
        assert_same_bits(found, expected)
    return f"(a rule over matrices: within {distance:.1g} of the distance moved)"


def cases(length: int) -> Iterator[tuple[str, Callable[[], str | None]]]:
    adamw = fo.rules.adamw(lr=0.01)
    for name in FORMATS:
        patterns = {"*/exp_avg": name, "*/exp_avg_sq": name}
        shape = (length // 61, 61) if name == "int4" else (length,)  # which has scales for columns
        for dtype in ("float32", "bfloat16"):
            yield f"{name} state, {dtype} weights", partial(same_bits, adamw, shape, dtype, state_dtype=patterns)
    for name in LINEAR:
        patterns = {"*/momentum_buffer": name}
        yield f"{name} state in a product", partial(close_weights, fo.rules.muon, True, state_dtype=patterns)
    for dtype in FLOATS:
        for name in ROUNDINGS if np.dtype(dtype).itemsize == 2 else ["nearest"]:
            yield f"{dtype} weights, {name} rounding", partial(same_bits, adamw, (length,), dtype, rounding=name)
    for name in fo.rules.__all__:
        definition = getattr(fo.rules, name)
        rule = definition(adamw) if "inner" in inspect.signature(definition).parameters else definition
        is_over_matrices = ".matrix_" in definition.__module__
        yield f"rule {name}", partial(close_weights, rule) if is_over_matrices else partial(same_bits, rule, SQUARE)


if __name__ == "__main__":
    sys.exit(not run_cases(dict(cases(4203 if is_simulated() else 300_007))))
