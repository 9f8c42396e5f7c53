"""torch's matrix routines, for the CPU and for CUDA."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from ...backends.llvm.jit import host
from ...backends.protocol import View
from ...backends.routines import ArrayRoutines, strips_of
from .float32 import full_float32


def is_cpu_fast_in_bfloat16() -> bool:
    """Whether its bfloat16 products are native. Without instructions or oneDNN, torch emulates them slowly."""
    features, mkldnn = host().features, torch.backends.mkldnn
    is_native = "+avx512bf16" in features or "+bf16" in features
    return is_native and mkldnn.is_available() and bool(mkldnn.enabled) and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class TorchRoutines(ArrayRoutines):
    _failure = torch.linalg.LinAlgError

    def __init__(self, tensor: Callable[[View], torch.Tensor], bfloat16: bool) -> None:
        super().__init__(torch, tensor)
        self.bfloat16 = bfloat16

    def _each(self, function: Callable[..., None], pieces: list[list[Any]]) -> None:
        with torch.inference_mode():  # which may write any tensor. Autocast leaves calls with `out` alone
            for tensors in pieces:
                function(*tensors)

    def _products(
        self, pieces: list[list[Any]], precision: str | None, symmetric: bool, alpha: float = 1.0, beta: float = 1.0
    ) -> None:
        multiply = functools.partial(self._multiply, precision, symmetric)
        if all(2.0**-10 <= abs(factor) <= 2.0**10 for factor in (alpha, beta)):
            self._each(functools.partial(multiply, alpha=alpha, beta=beta), pieces)
            return

        # A BLAS skips a term whose factor is 0, with any NaN in it, and may scale an operand out of range. torch raises
        # for a factor that float32 cannot hold.
        def apart(out: Any, a: Any, b: Any, c: Any = None) -> None:
            multiply(out, a, b, alpha=1.0, beta=1.0)
            out *= alpha
            if c is not None:
                out += beta * c

        self._each(apart, pieces)

    def _is_narrow(self, out: Any, precision: str | None) -> bool:
        return self.bfloat16 and precision == "bfloat16" and out.dtype != torch.float64

    def _strips(self, out: Any, length: int, precision: str | None) -> int:
        """How many strips to cut a symmetric product into. Each must be tall enough to keep all threads busy."""
        height = max(256 if self._is_narrow(out, precision) else 64, 32 * torch.get_num_threads())
        return min(length // height, max(8, length // 192)) if out.is_cpu and length >= 192 else 1

    def _multiply(self, precision: str | None, symmetric: bool, out: Any, *operands: Any, **factors: float) -> None:
        dtype = torch.bfloat16 if self._is_narrow(out, precision) else torch.promote_types(out.dtype, torch.float32)
        a, b, *addend = [operand if operand.dtype == dtype else operand.to(dtype) for operand in operands]
        factors["beta"] *= len(addend)
        is_worth_strips = symmetric and a.shape[2] >= 192 and a.shape[1] * a.shape[2] >= 2**17
        count = self._strips(out, out.shape[1], precision) if is_worth_strips else 1
        with full_float32(out.device.type) if dtype == torch.float32 else contextlib.nullcontext():
            if count < 2:
                _add_product(out, a, b, *addend, **factors)
                return
            # torch has no symmetric product. One matrix at a time, the strips find their operands in the cache.
            for i, rows in itertools.product(range(len(out)), strips_of(out.shape[1], count)):
                one, left = slice(i, i + 1), slice(rows.stop)
                strip = out[one, rows, left]
                _add_product(strip, a[one, rows], b[one, :, left], *(c[one, rows, left] for c in addend), **factors)
                out[one, : rows.start, rows] = strip[:, :, : rows.start].mT

    def _substitute(self, lower: bool, out: Any, a: Any, b: Any, sound: Any) -> None:
        if out.is_contiguous():  # torch then solves the transposed system in place, which MKL does twice as fast
            torch.linalg.solve_triangular(a, b, upper=not lower, out=out)
        else:
            out.copy_(torch.linalg.solve_triangular(a, b, upper=not lower))

    def _argsort(self, out: Any, x: Any) -> None:
        out.copy_(torch.argsort(x, dim=-1, stable=True))

    def _take(self, out: Any, x: Any, indices: Any) -> None:
        if _picks_rows(indices, out, x):
            torch.index_select(x.mT, 0, self._clamped(indices, x)[0], out=out.mT)
        else:
            out.copy_(torch.gather(x, -1, self._clamped(indices, x)))

    def _put(self, out: Any, x: Any, indices: Any, values: Any) -> None:
        if _picks_rows(indices, out):
            out.copy_(x).mT.index_copy_(0, self._clamped(indices, x)[0], values.mT)
        else:
            out.copy_(x).scatter_(-1, self._clamped(indices, x), values)

    def _clamped(self, indices: Any, x: Any) -> Any:
        own = indices if indices.stride(0) else indices[:1]
        return own.long().clamp(0, x.shape[-1] - 1).expand_as(indices)


def _add_product(out: Any, a: Any, b: Any, c: Any = None, **factors: float) -> None:
    # Into memory with gaps, torch's bfloat16 product is hundreds of times slower.
    is_direct = out.dtype == a.dtype and (out.is_contiguous() or (out.dtype != torch.bfloat16 and out.stride(2) == 1))
    result = out if is_direct else a.new_empty(out.shape)
    torch.baddbmm(result if c is None else c, a, b, out=result, **factors)
    if not is_direct:
        out.copy_(result)


def _picks_rows(indices: Any, *arrays: Any) -> bool:
    """Whether the whole batch shares its indices, and each picks one run of memory."""
    return indices.stride(0) == 0 and all(array.mT.is_contiguous() for array in arrays)
