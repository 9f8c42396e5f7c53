"""torch's matrix routines, for the CPU and for CUDA."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..backends.llvm.jit import host
from ..backends.protocol import View
from ..backends.routines import ArrayRoutines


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
        self._each(functools.partial(self._multiply, precision, symmetric, alpha=alpha, beta=beta), pieces)

    def _multiply(self, precision: str | None, symmetric: bool, out: Any, *operands: Any, **factors: float) -> None:
        narrow = self.bfloat16 and precision == "bfloat16" and out.dtype != torch.float64
        dtype = torch.bfloat16 if narrow else torch.promote_types(out.dtype, torch.float32)
        a, b, *addend = (operand.to(dtype) for operand in operands)
        factors["beta"] *= len(addend)
        # Each strip must be tall enough to keep all threads busy. A GPU gains too little for the launches.
        height = max(256 if narrow else 128, 32 * torch.get_num_threads())
        strips = out.shape[1] // height if symmetric and out.is_cpu and out.shape[1] >= 384 else 0
        with _full_float32(out.device.type) if dtype == torch.float32 else contextlib.nullcontext():
            if strips > 1 and a.shape[2] >= 256:
                for i in range(len(out)):
                    _by_strips(min(strips, 8), out[i], a[i], b[i], addend[0][i] if addend else None, factors)
                return
            # Into memory with gaps, torch's bfloat16 product is hundreds of times slower.
            result = out if out.dtype == dtype and out.is_contiguous() else a.new_empty(out.shape)
            torch.baddbmm(addend[0] if addend else result, a, b, out=result, **factors)
        if result is not out:
            out.copy_(result)

    def _argsort(self, out: Any, x: Any) -> None:
        out.copy_(torch.argsort(x, dim=-1, stable=True))

    def _take(self, out: Any, x: Any, indices: Any) -> None:
        out.copy_(torch.gather(x, -1, indices.long().clamp(0, x.shape[-1] - 1)))


def _by_strips(strips: int, out: Any, a: Any, b: Any, c: Any, factors: dict[str, float]) -> None:
    """A symmetric product, from its lower triangle. torch has no routine for that."""
    height = -(-len(out) // (32 * strips)) * 32
    for top in range(0, len(out), height):
        end = min(top + height, len(out))
        strip = a.new_empty((end - top, end))
        torch.addmm(strip if c is None else c[top:end, :end], a[top:end], b[:, :end], out=strip, **factors)
        out[top:end, :end] = strip
        out[:top, top:end] = strip[:, :top].mT


@contextlib.contextmanager
def _full_float32(device: str) -> Iterator[None]:
    """What the user allows the model's products, such as TF32, is not meant for a rule's."""
    choose: Callable[[str], None]
    flags: Any = getattr(torch.backends.cuda if device == "cuda" else torch.backends.mkldnn, "matmul", None)
    if hasattr(flags, "fp32_precision"):
        before, exact, choose = flags.fp32_precision, "ieee", functools.partial(setattr, flags, "fp32_precision")
    else:  # before torch 2.9
        before, exact, choose = torch.get_float32_matmul_precision(), "highest", torch.set_float32_matmul_precision
    if before in (exact, "none"):
        yield
        return
    choose(exact)
    try:
        yield
    finally:
        choose(before)
