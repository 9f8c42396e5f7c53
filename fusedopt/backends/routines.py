"""The matrix routines that a back end gives as `backend.routines`, and those of any library that is like NumPy."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from ..language.shapes import DECOMPOSITIONS
from .protocol import ITEMSIZE, View

Run = Callable[[], object]
Triangles = tuple[str | None, str | None]


class Product(Protocol):
    def __call__(self, alpha: float = 1.0, beta: float = 1.0) -> object: ...


class Routines(ABC):
    """Each method prepares a call, and returns what runs it, any number of times, in order with the back end's kernels.

    The views are of memory from `allocate`. They may have any strides that are not negative, so a transpose or a slice
    is only a view. Leading axes are a batch, and are the same in all views of a call: a stride of 0 broadcasts an
    input. An output overlaps nothing. Values are all float32 or all float64, except as `matmul` says. Indices are
    clamped to their axis, as a skipped step may leave anything in their memory.
    """

    bfloat16 = False  # whether products are faster in it. Only then may `matmul` be given bfloat16 views

    def prepare(self, op: str, outs: Sequence[View], inputs: Sequence[View], **options: object) -> Run:
        """Any routine but a product, by its name in the language."""
        if op in DECOMPOSITIONS:
            return self.decompose(op, outs, *inputs)
        run: Run = getattr(self, op)(*outs, *inputs, **options)
        return run

    @abstractmethod
    def matmul(
        self, out: View, a: View, b: View, c: View | None = None, precision: str | None = None, symmetric: bool = False,
        triangles: Triangles = (None, None),
    ) -> Product:  # fmt: skip
        """`out = alpha * (a @ b) + beta * c`. As in NumPy, a factor of 0 does not hide a NaN.

        The precision "bfloat16" allows float32 operands and results to be rounded to it, which is cheapest if the
        views are bfloat16 already. `symmetric` promises that the result is, so that one triangle may be mirrored.
        `triangles` has "upper" or "lower" for each of `a` and `b` that is square and zero elsewhere. Those zeros may be
        skipped.
        """

    @abstractmethod
    def decompose(self, kind: str, outs: Sequence[View], x: View) -> Run:
        """The reduced "qr" `(q, r)`, "eigh" `(values, vectors)`, "svd" `(u, s, vh)` or "cholesky" `(l,)`, as in NumPy.

        R's diagonal is not negative, and the largest entry of each eigenvector and left singular vector is positive.
        All results are NaN for a matrix that is not finite, or on which the library fails.
        """

    @abstractmethod
    def solve_triangular(self, out: View, a: View, b: View, lower: bool) -> Run:
        """Solves `a @ out = b`, from one triangle of `a`. All of `out` is NaN for a singular or non-finite system."""

    @abstractmethod
    def argsort(self, out: View, x: View) -> Run:
        """Stable, along the last axis, with NaN last. `out` may have any dtype that holds the indices."""

    @abstractmethod
    def take(self, out: View, x: View, indices: View) -> Run:
        """`out[..., i] = x[..., indices[..., i]]`. `indices` has the shape of `out`."""

    @abstractmethod
    def put(self, out: View, x: View, indices: View, values: View) -> Run:
        """`out = x`, and then `out[..., indices[..., i]] = values[..., i]`. No index repeats along the last axis."""


def stacks(views: Sequence[View], ranks: Sequence[int]) -> Iterator[list[View]]:
    """The same elements, in as few pieces as can each have one batch axis before their last `ranks` axes."""
    batch = views[0].shape[: len(views[0].shape) - ranks[0]]
    if len(batch) == 1 and 0 not in views[0].shape:
        yield list(views)
        return
    axes = [axis for axis, length in enumerate(batch) if length != 1]
    inner = axes[-1:]
    for axis in reversed(axes[:-1]):
        if any(view.strides[axis] != view.strides[inner[0]] * batch[inner[0]] for view in views):
            break
        inner.insert(0, axis)
    outer, count = axes[: len(axes) - len(inner)], math.prod(batch[axis] for axis in inner)
    if not math.prod(views[0].shape):
        return
    for index in np.ndindex(*(batch[axis] for axis in outer)):
        yield [
            view.part(
                ITEMSIZE[view.dtype] * sum(i * view.strides[axis] for i, axis in zip(index, outer, strict=True)),
                view.dtype,
                (count, *view.shape[len(batch) :]),
                (view.strides[inner[-1]] if inner else 0, *view.strides[len(batch) :]),
            )
            for view in views
        ]


def _transposed(view: View) -> View:
    (*batch, rows, columns), (*strides, down, across) = view.shape, view.strides
    return view._replace(shape=(*batch, columns, rows), strides=(*strides, across, down))


def strips_of(length: int, count: int) -> list[slice]:
    """At most `count` ranges that cover a side, each but the last a whole number of vectors."""
    height = -(-length // (32 * count)) * 32
    return [slice(first, min(first + height, length)) for first in range(0, length, height)]


def _tiles(count: int, triangles: Triangles, out: Any, a: Any, b: Any, *addend: Any) -> Iterator[list[Any]]:
    """A product as smaller ones, which leave out most of the zeros of its triangular factors."""
    (left, right), length = triangles, a.shape[2]
    for rows, columns in itertools.product(
        *(strips_of(length, count) if side else [slice(None)] for side in triangles)
    ):
        first = max(rows.start if left == "upper" else 0, columns.start if right == "lower" else 0)
        end = min(rows.stop if left == "lower" else length, columns.stop if right == "upper" else length)
        inner = slice(first, max(first, end))
        yield [out[:, rows, columns], a[:, rows, inner], b[:, inner, columns], *(c[:, rows, columns] for c in addend)]


_OPPOSITE = {"upper": "lower", "lower": "upper", None: None}
RANKS = {"qr": (2, 2), "eigh": (1, 2), "svd": (2, 1, 2), "cholesky": (2,)}  # of the results for one matrix
_DECOMPOSED_BYTES = 8 << 20  # at a time, as a library allocates several times as much for its results and its work
_SOLVED_ROWS = 48  # at a time, by a general solver. Products do the rest of a triangular solve


class ArrayRoutines(Routines):
    """The routines of NumPy, CuPy or a library like them, which `array` shows the back end's memory to."""

    _failure: type[Exception] = np.linalg.LinAlgError

    def __init__(self, library: Any, array: Callable[[View], Any]) -> None:
        self._xp = library
        self._array = array

    def matmul(
        self, out: View, a: View, b: View, c: View | None = None, precision: str | None = None, symmetric: bool = False,
        triangles: Triangles = (None, None),
    ) -> Product:  # fmt: skip
        views = [out, a, b] if c is None else [out, a, b, c]
        if out.strides[-2] == 1 < min(out.strides[-1], out.shape[-2]):  # libraries are fast only at writing rows
            views = [_transposed(view) for view in (out, b, a, *views[3:])]
            triangles = _OPPOSITE[triangles[1]], _OPPOSITE[triangles[0]]
        pieces = self._pieces(views, [2] * len(views))
        if any(triangles) and pieces and (count := self._strips(pieces[0][0], a.shape[-1], precision)) > 1:
            pieces, symmetric = [tile for arrays in pieces for tile in _tiles(count, triangles, *arrays)], False
        return functools.partial(self._products, pieces, precision, symmetric)

    def decompose(self, kind: str, outs: Sequence[View], x: View) -> Run:
        pieces = self._small_pieces([x, *outs], (2, *RANKS[kind]))
        return functools.partial(self._each, functools.partial(self._decompose, kind), pieces)

    def solve_triangular(self, out: View, a: View, b: View, lower: bool) -> Run:
        pieces = self._small_pieces([out, a, b], (2, 2, 2))
        return functools.partial(self._each, functools.partial(self._solve, lower), pieces)

    def argsort(self, out: View, x: View) -> Run:
        return functools.partial(self._each, self._argsort, self._pieces([out, x], (1, 1)))

    def take(self, out: View, x: View, indices: View) -> Run:
        return functools.partial(self._each, self._take, self._pieces([out, x, indices], (1, 1, 1)))

    def put(self, out: View, x: View, indices: View, values: View) -> Run:
        return functools.partial(self._each, self._put, self._pieces([out, x, indices, values], (1, 1, 1, 1)))

    def _strips(self, out: Any, length: int, precision: str | None) -> int:
        """How many strips to cut a triangle's side into. A GPU would gain too little for the launches."""
        return 1

    def _small_pieces(self, views: Sequence[View], ranks: Sequence[int]) -> list[list[Any]]:
        largest = max(math.prod(view.shape[-rank:]) for view, rank in zip(views, ranks, strict=True))
        most = max(1, _DECOMPOSED_BYTES // max(1, largest * ITEMSIZE[views[0].dtype]))
        return [
            [array[first : first + most] for array in arrays]
            for arrays in self._pieces(views, ranks)
            for first in range(0, len(arrays[0]), most)
        ]

    def _pieces(self, views: Sequence[View], ranks: Sequence[int]) -> list[list[Any]]:
        return [[self._array(view) for view in stack] for stack in stacks(views, ranks)]

    def _each(self, function: Callable[..., None], pieces: list[list[Any]]) -> None:
        """Every call of the library goes through here, with arrays that have one batch axis."""
        for arrays in pieces:
            function(*arrays)

    def _products(
        self, pieces: list[list[Any]], precision: str | None, symmetric: bool, alpha: float = 1.0, beta: float = 1.0
    ) -> None:
        self._each(functools.partial(self._product, alpha, beta), pieces)

    def _product(self, alpha: float, beta: float, out: Any, a: Any, b: Any, c: Any = None) -> None:
        self._xp.matmul(a, b, out=out)
        if alpha != 1:
            out *= alpha
        if c is not None:
            out += c if beta == 1 else beta * c

    def _decompose(self, kind: str, x: Any, *outs: Any) -> None:
        xp = self._xp
        sound = self._finite(x)
        try:
            results = getattr(self, f"_{kind}")(xp.where(sound[:, None, None], x, 0))  # LAPACK may never end on a NaN
        except self._failure:
            for out in outs:
                out[...] = math.nan
            for i in range(len(x)) if len(x) > 1 else ():  # one failure must not cost the others their results
                self._decompose(kind, x[i : i + 1], *(out[i : i + 1] for out in outs))
            return
        for result in results:
            sound = sound & self._finite(result)
        for out, result in zip(outs, results, strict=True):
            out[...] = result
            out *= xp.where(sound, 1.0, math.nan).reshape(-1, *[1] * (out.ndim - 1))

    def _finite(self, x: Any) -> Any:
        xp, axes = self._xp, tuple(range(1, x.ndim))
        return xp.isfinite(xp.amax(x, axes)) & xp.isfinite(xp.amin(x, axes))

    def _qr(self, x: Any) -> tuple[Any, ...]:
        q, r = self._xp.linalg.qr(x)
        flip = r.diagonal(0, 1, 2) < 0
        return self._flipped(q, flip[:, None, :]), self._flipped(r, flip[:, :, None])

    def _eigh(self, x: Any) -> tuple[Any, ...]:
        values, vectors = self._xp.linalg.eigh(x)
        return values, self._flipped(vectors, self._points_down(vectors)[:, None, :])

    def _svd(self, x: Any) -> tuple[Any, ...]:
        u, s, vh = self._xp.linalg.svd(x, full_matrices=False)
        flip = self._points_down(u)
        return self._flipped(u, flip[:, None, :]), s, self._flipped(vh, flip[:, :, None])

    def _cholesky(self, x: Any) -> tuple[Any, ...]:
        factor = self._xp.linalg.cholesky(x)
        factor *= self._xp.where(factor.diagonal(0, 1, 2) > 0, 1.0, math.nan)[:, None]  # CuPy does not raise
        return (factor,)

    def _solve(self, lower: bool, out: Any, a: Any, b: Any) -> None:
        sound = self._finite(a) & (a.diagonal(0, 1, 2) != 0).all(1)
        self._substitute(lower, out, a, b, sound)
        out *= self._xp.where(sound & self._finite(out), 1.0, math.nan)[:, None, None]

    def _substitute(self, lower: bool, out: Any, a: Any, b: Any, sound: Any) -> None:
        """By blocks of rows, as NumPy has no triangular solver. The general one never pivots on an upper triangle."""
        xp, n, order = self._xp, a.shape[1], slice(None, None, -1 if lower else 1)
        for first in range(0, n, _SOLVED_ROWS)[:: 1 if lower else -1]:
            rows = slice(first, first + _SOLVED_ROWS)
            known = slice(first) if lower else slice(rows.stop, n)
            block, rest = xp.triu(a[:, rows, rows][:, order, order]), b[:, rows] - a[:, rows, known] @ out[:, known]
            block = xp.where(sound[:, None, None], block, xp.eye(block.shape[1], dtype=a.dtype))
            out[:, rows] = xp.linalg.solve(block, rest[:, order])[:, order]

    def _points_down(self, columns: Any) -> Any:
        return self._xp.amax(columns, 1) < -self._xp.amin(columns, 1)

    def _flipped(self, x: Any, flip: Any) -> Any:
        x *= self._xp.where(flip, -1.0, 1.0)  # in place, as a library's memory is not counted in the bound on scratch
        return x

    def _argsort(self, out: Any, x: Any) -> None:
        out[...] = self._xp.argsort(x, axis=-1, kind="stable")

    def _take(self, out: Any, x: Any, indices: Any) -> None:
        out[...] = self._xp.take_along_axis(x, self._clamped(indices, x), -1)

    def _put(self, out: Any, x: Any, indices: Any, values: Any) -> None:
        out[...] = x
        out[self._xp.arange(len(out))[:, None], self._clamped(indices, x)] = values

    def _clamped(self, indices: Any, x: Any) -> Any:
        """Those that the whole batch shares are converted once."""
        own = indices if indices.strides[0] else indices[:1]
        return own.astype("int64").clip(0, x.shape[-1] - 1)
