"""The functions of the rule language that work on whole matrices, and NumPy's spellings of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import functions, shaping
from .errors import rule_error
from .expr import NUMPY_SPELLINGS, Expr, Operand, node_of, record, recorder_for
from .extents import Shape
from .shapes import integers


class QR(NamedTuple):
    Q: Expr
    R: Expr


class Eigh(NamedTuple):
    eigenvalues: Expr
    eigenvectors: Expr


class SVD(NamedTuple):
    U: Expr
    S: Expr
    Vh: Expr


def shape(x: Operand) -> Shape:
    """`x.shape`, or `()` for a plain number."""
    recorder = recorder_for("fo.shape")
    return recorder.own_shape(node_of(x, recorder))


def matmul(a: Operand, b: Operand, precision: str | None = None) -> Expr:
    """`a @ b`. With `precision="bfloat16"` a back end may round the operands and the result to it, for speed."""
    return record(shaping.matmul, [a, b], precision)


def eye(n: int) -> Expr:
    """The identity matrix of `n` rows."""
    recorder = recorder_for("fo.eye")
    (rows,) = shaping.lengths([n], "fo.eye")
    return Expr(recorder, recorder.eye(rows))


def arange(n: int) -> Expr:
    """The vector 0, 1, ... up to `n - 1`. These are numbers to compute with, not indices for `take`."""
    recorder = recorder_for("fo.arange")
    (count,) = shaping.lengths([n], "fo.arange")
    return Expr(recorder, recorder.arange(count))


def triu(x: Operand, k: int = 0) -> Expr:
    """`x` with zeros below its diagonal, or below the one that is `k` places above that."""
    return record(shaping.triangle, [x, k], "triu")


def tril(x: Operand, k: int = 0) -> Expr:
    """`x` with zeros above its diagonal, or above the one that is `k` places above that."""
    return record(shaping.triangle, [x, k], "tril")


def concatenate(values: Sequence[Operand], axis: int = 0) -> Expr:
    """The values, joined along an axis. Their other lengths must be equal."""
    recorder = recorder_for("fo.concatenate")
    if not isinstance(values, tuple | list) or not values:
        raise rule_error("fo.concatenate needs a list of one or more values, as in fo.concatenate([a, b], axis=0).")
    return Expr(recorder, shaping.concatenate(recorder, [node_of(x, recorder) for x in values], axis))


def diagonal(x: Operand) -> Expr:
    """The diagonal of the last two axes."""
    return record(shaping.diagonal, [x])


def argsort(x: Operand) -> Expr:
    """The indices that sort the last axis upwards, for `take`. Equal values keep their order, and NaN comes last."""
    return record(shaping.argsort, [x])


def take(x: Operand, indices: Expr, axis: int) -> Expr:
    """`x` at `indices`, which come from `argsort`, along `axis`. Leading axes of the indices are a batch."""
    return record(shaping.take, [x, indices], axis)


def put(x: Operand, indices: Expr, values: Operand, axis: int) -> Expr:
    """`x` with `values` at `indices` along `axis`: the inverse of `take`. The values broadcast to what `take` gives."""
    return record(shaping.put, [x, indices, values], axis)


def _decomposed(kind: str, x: Operand) -> list[Expr]:
    recorder = recorder_for(f"fo.{kind}")
    return [Expr(recorder, node) for node in shaping.decompose(recorder, kind, node_of(x, recorder))]


def qr(x: Operand) -> QR:
    """The reduced QR decomposition, with no negative value on R's diagonal. NaN for a matrix on which it fails."""
    return QR(*_decomposed("qr", x))


def eigh(x: Operand) -> Eigh:
    """The eigenvalues of a symmetric matrix, upwards, and its eigenvectors as columns.

    It reads the lower triangle. The largest entry of each vector is positive. NaN for a matrix on which it fails.
    """
    return Eigh(*_decomposed("eigh", x))


def svd(x: Operand) -> SVD:
    """The reduced singular value decomposition `u, s, vh`, with `s` downwards.

    The largest entry of each column of `u` is positive. NaN for a matrix on which it fails.
    """
    return SVD(*_decomposed("svd", x))


def cholesky(x: Operand) -> Expr:
    """The lower triangular `L` for which `L @ L.mT` is `x`, of which it reads the lower triangle.

    NaN for a matrix that is not positive definite.
    """
    return _decomposed("cholesky", x)[0]


def solve_triangular(a: Operand, b: Operand, lower: bool = False) -> Expr:
    """The `x` for which `a @ x` is `b`, a matrix or a vector. It reads the upper triangle of `a`, or else the `lower`.

    NaN for a system that is singular or not finite.
    """
    return record(shaping.solve_triangular, [a, b], bool(lower))


def _numpy_concatenate(values: Sequence[Expr], axis: int | None = 0) -> Expr:
    if axis is None:
        return concatenate([record(shaping.reshape, [x], -1) for x in values])
    return concatenate(values, axis)


def _numpy_stack(values: Sequence[Expr], axis: int = 0) -> Expr:
    return concatenate([_numpy_expand_dims(x, axis) for x in values], axis)


def _numpy_svd(x: Expr, full_matrices: bool = True, compute_uv: bool = True) -> SVD | Expr:
    results = svd(x)
    if compute_uv and full_matrices and len(set(shape(x)[-2:])) > 1:
        raise rule_error("only the reduced decomposition traces. Write full_matrices=False, or fo.svd(x).")
    return results if compute_uv else results.S


def _numpy_transpose(x: Expr, axes: object = None) -> Expr:
    return x.T if axes is None else record(shaping.transpose, [x], integers(axes) or ())


def _numpy_swapaxes(x: Expr, axis1: int, axis2: int) -> Expr:
    first, second = (shaping.axis_of(axis, shape(x)) for axis in (axis1, axis2))
    return _numpy_transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(len(shape(x)))])


def _numpy_flip(x: Expr, axis: object = None) -> Expr:
    own = shape(x)
    flipped = range(len(own)) if axis is None else [shaping.axis_of(a, own) for a in integers(axis) or [axis]]
    return x[tuple(slice(None, None, -1 if axis in flipped else 1) for axis in range(len(own)))]


def _numpy_expand_dims(x: Expr, axis: int) -> Expr:
    return record(shaping.index, [x], (slice(None),) * shaping.axis_of(axis, (*shape(x), 1)) + (None,))


def _numpy_diagonal(x: Expr, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Expr:
    result, own = diagonal(x), shape(x)
    if offset or {shaping.axis_of(axis, own) for axis in (axis1, axis2)} != {len(own) - 2, len(own) - 1}:
        raise rule_error("only the main diagonal of the last two axes traces. Write fo.diagonal(x).")
    return result


def _numpy_diag(x: Expr) -> Expr:
    own = shape(x)
    return functions.where(eye(own[0]), x, 0) if len(own) == 1 else _numpy_diagonal(x)


def _numpy_trace(x: Expr, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Expr:
    batch = shape(x)[:-2]
    return functions.sum(_numpy_diagonal(x, offset, axis1, axis2), per=tuple(range(len(batch)))).reshape(batch)


def _numpy_dot(a: Expr, b: Expr) -> Expr:
    if len(shape(b)) > 2:
        raise rule_error("np.dot does not treat leading axes as a batch. Write a @ b.")
    return matmul(a, b) if shape(a) and shape(b) else a * b


def _numpy_argsort(x: Expr, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> Expr:
    return record(shaping.move_axis, [argsort(record(shaping.move_axis, [x], axis, -1))], -1, axis)


def _numpy_take(x: Expr, indices: Expr, axis: int | None = None) -> Expr:
    if len(shape(indices)) > 1:
        raise rule_error("np.take does not treat leading axes as a batch. Write fo.take(x, indices, axis).")
    return take(x.reshape(-1), indices, 0) if axis is None else take(x, indices, axis)


def _numpy_take_along_axis(x: Expr, indices: Expr, axis: int = -1) -> Expr:
    x, indices = (record(shaping.move_axis, [value], axis, -1) for value in (x, indices))
    return record(shaping.move_axis, [take(x, indices, -1)], -1, axis)


def _only(function: Callable[[Expr], Any], option: str, value: str) -> Callable[..., Any]:
    """NumPy's function, whose one option must be left at its default."""

    def spelled(x: Expr, *args: object, **kwargs: object) -> Any:
        if [*args, *kwargs.items()] not in ([], [value], [(option, value)]):
            raise rule_error(f"this traces only with {option}={value!r}.")
        return function(x)

    return spelled


NUMPY_SPELLINGS.update(
    {
        np.shape: shape,
        np.ndim: lambda x: x.ndim,
        np.size: lambda x, axis=None: x.size if axis is None else x.shape[shaping.axis_of(axis, x.shape)],
        np.reshape: lambda x, shape: x.reshape(shape),
        np.ravel: _only(lambda x: x.reshape(-1), "order", "C"),
        np.transpose: _numpy_transpose,
        np.swapaxes: _numpy_swapaxes,
        np.moveaxis: lambda x, source, destination: record(shaping.move_axis, [x], source, destination),
        np.flip: _numpy_flip,
        np.expand_dims: _numpy_expand_dims,
        np.diagonal: _numpy_diagonal,
        np.diag: _numpy_diag,
        np.triu: triu,
        np.tril: tril,
        np.concatenate: _numpy_concatenate,
        np.stack: _numpy_stack,
        np.trace: _numpy_trace,
        np.matmul: matmul,
        np.dot: _numpy_dot,
        np.outer: lambda a, b: a.reshape(-1, 1) * b.reshape(-1),
        np.argsort: _numpy_argsort,
        np.take: _numpy_take,
        np.take_along_axis: _numpy_take_along_axis,
        np.linalg.qr: _only(qr, "mode", "reduced"),
        np.linalg.eigh: _only(eigh, "UPLO", "L"),
        np.linalg.eigvalsh: _only(lambda x: eigh(x).eigenvalues, "UPLO", "L"),
        np.linalg.cholesky: lambda x, *, upper=False: cholesky(x.mT).mT if upper else cholesky(x),
        np.linalg.svd: _numpy_svd,
        np.linalg.svdvals: lambda x: svd(x).S,
        np.linalg.matmul: matmul,
        np.linalg.diagonal: diagonal,
        np.linalg.matrix_transpose: lambda x: x.mT,
        np.matrix_transpose: lambda x: x.mT,
    }
)
