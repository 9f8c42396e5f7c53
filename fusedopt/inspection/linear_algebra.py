"""What each matrix routine of the language means, in plain NumPy, one matrix at a time."""

import contextlib
from typing import Any

import numpy as np

from ..language.graph import Node
from ..language.shapes import DECOMPOSITIONS


def routine(node: Node, *operands: np.ndarray) -> Any:
    assert node.shape is not None
    if node.op in DECOMPOSITIONS:
        result = np.full(node.shape, np.nan)
        for index in np.ndindex(operands[0].shape[:-2]):
            if np.isfinite(matrix := operands[0][index]).all() and matrix.size:
                with contextlib.suppress(np.linalg.LinAlgError):
                    result[index] = _DECOMPOSE[node.op](matrix)[node.attr]
        return result
    if node.op == "argsort":
        return np.argsort(operands[0], kind="stable")
    if node.op == "take":
        return np.take_along_axis(operands[0], np.broadcast_to(operands[1], node.shape).astype(np.intp), -1)
    if node.op == "put":
        x, indices, values = operands[0].copy(), *operands[1:]
        np.put_along_axis(x, np.broadcast_to(indices, values.shape).astype(np.intp), values, -1)
        return x
    if node.op == "solve_triangular":
        return _solved(operands[0], operands[1], node.attr)
    return operands[0] @ operands[1]


def nudged(node: Node, operands: list[np.ndarray], error: float) -> list[np.ndarray]:
    """The operands for which a library's result would be exact: each is off by `error`, in a fixed random direction."""
    if node.op in ("take", "put"):
        return operands
    random = np.random.default_rng([arg.index for arg in node.args])  # alike for all results of a decomposition
    sizes = [abs(x).max((-2, -1), initial=0, keepdims=True) if node.op in DECOMPOSITIONS else abs(x) for x in operands]
    return [x + error * size * random.normal(size=x.shape) for x, size in zip(operands, sizes, strict=True)]


def _solved(a: np.ndarray, b: np.ndarray, lower: bool) -> np.ndarray:
    """By substitution, a row at a time."""
    x = np.zeros(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:], b.dtype)
    for i in range(a.shape[-1])[:: 1 if lower else -1]:
        row = slice(i, i + 1)
        x[..., row, :] = (b[..., row, :] - a[..., row, :] @ x) / a[..., row, row]
    is_finite = np.isfinite(x).all((-2, -1), keepdims=True) & np.isfinite(a).all((-2, -1), keepdims=True)
    return np.where(is_finite, x, np.nan)


def _qr(matrix: np.ndarray) -> tuple[np.ndarray, ...]:
    q, r = np.linalg.qr(matrix)
    signs = np.where(r.diagonal() < 0, -1, 1)
    return q * signs, r * signs[:, None]


def _eigh(matrix: np.ndarray) -> tuple[np.ndarray, ...]:
    values, vectors = np.linalg.eigh(matrix)
    return values, vectors * _signs_of_largest(vectors)


def _svd(matrix: np.ndarray) -> tuple[np.ndarray, ...]:
    u, s, vh = np.linalg.svd(matrix, full_matrices=False)
    signs = _signs_of_largest(u)
    return u * signs, s, vh * signs[:, None]


def _signs_of_largest(columns: np.ndarray) -> np.ndarray:
    return np.where(columns.max(0) < -columns.min(0), -1, 1)


_DECOMPOSE = {"qr": _qr, "eigh": _eigh, "svd": _svd, "cholesky": lambda matrix: [np.linalg.cholesky(matrix)]}
