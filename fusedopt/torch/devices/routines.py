"""torch's matrix routines, for the CPU and for CUDA."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from ...backends.llvm.jit import host
from ...backends.protocol import View
from ...backends.routines import ArrayRoutines
from .float32 import full_float32


def is_cpu_fast_in_bfloat16() -> bool:
    """Without instructions for it, or without oneDNN, torch emulates its products, which is slower than float32."""
    features, mkldnn = host().features.split(","), torch.backends.mkldnn
    is_native = "+avx512bf16" in features or "+bf16" in features
    return is_native and mkldnn.is_available() and bool(mkldnn.enabled) and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class TorchRoutines(ArrayRoutines):
    _failure = torch.linalg.LinAlgError

    def __init__(self, tensor: Callable[[View], torch.Tensor], bfloat16: bool) -> None:
        super().__init__(torch, tensor)
        self.bfloat16 = bfloat16

    def _each(self, function: Callable[..., None], pieces: list[list[Any]]) -> None:
        for tensors in pieces:
            with torch.inference_mode():  # which may write any tensor. Autocast leaves calls with `out` alone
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

    def _multiply(self, precision: str | None, symmetric: bool, out: Any, *operands: Any, **factors: float) -> None:
        narrow = self.bfloat16 and precision == "bfloat16" and out.dtype != torch.float64
        dtype = torch.bfloat16 if narrow else torch.promote_types(out.dtype, torch.float32)
        a, b, *addend = (operand.to(dtype) for operand in operands)
        factors["beta"] *= len(addend)
        # Each strip must be tall enough to keep all threads busy. A GPU gains too little for the launches.
        height = max(256 if narrow else 128, 32 * torch.get_num_threads())
        strips = out.shape[1] // height if symmetric and out.is_cpu and out.shape[1] >= 384 else 0
        with full_float32(out.device.type) if dtype == torch.float32 else contextlib.nullcontext():
            if strips > 1 and a.shape[2] >= 256:
                for i in range(len(out)):
                    _by_strips(min(strips, 8), out[i], a[i], b[i], addend[0][i] if addend else None, factors)
                return
            # Into memory with gaps, torch's bfloat16 product is hundreds of times slower.
            result = out if out.dtype == dtype and out.is_contiguous() else a.new_empty(out.shape)
            torch.baddbmm(addend[0] if addend else result, a, b, out=result, **factors)
        if result is not out:
            out.copy_(result)

    def _substitute(self, lower: bool, out: Any, a: Any, b: Any, sound: Any) -> None:
        out.copy_(torch.linalg.solve_triangular(a, b, upper=not lower))

    def _argsort(self, out: Any, x: Any) -> None:
        out.copy_(torch.argsort(x, dim=-1, stable=True))

    def _take(self, out: Any, x: Any, indices: Any) -> None:
        out.copy_(torch.gather(x, -1, self._clamped(indices, x)))

    def _put(self, out: Any, x: Any, indices: Any, values: Any) -> None:
        out.copy_(x).scatter_(-1, self._clamped(indices, x), values)

    def _clamped(self, indices: Any, x: Any) -> Any:
        own = indices if indices.stride(0) else indices[:1]
        return own.long().clamp(0, x.shape[-1] - 1).expand_as(indices)


def _by_strips(strips: int, out: Any, a: Any, b: Any, c: Any, factors: dict[str, float]) -> None:
    """A symmetric product, from its lower triangle. torch has no routine for that."""
    height = -(-len(out) // (32 * strips)) * 32
    for top in range(0, len(out), height):
        end = min(top + height, len(out))
        strip = a.new_empty((end - top, end))
        torch.addmm(strip if c is None else c[top:end, :end], a[top:end], b[:, :end], out=strip, **factors)
        out[top:end, :end] = strip
        out[:top, top:end] = strip[:, :top].mT
