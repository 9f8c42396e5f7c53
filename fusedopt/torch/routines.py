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
    return is_native and mkldnn.is_available() and mkldnn.enabled and torch.ops.mkldnn._is_mkldnn_bf16_supported()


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
        self._each(functools.partial(self._multiply, precision, alpha, beta), pieces)

    def _multiply(self, precision: str | None, alpha: float, beta: float, out: Any, *operands: Any) -> None:
        narrow = self.bfloat16 and precision == "bfloat16" and out.dtype != torch.float64
        dtype = torch.bfloat16 if narrow else torch.promote_types(out.dtype, torch.float32)
        # Into memory with gaps, torch's bfloat16 product is hundreds of times slower.
        result = out if out.dtype == dtype and out.is_contiguous() else out.new_empty(out.shape, dtype=dtype)
        a, b, *addend = (operand.to(dtype) for operand in operands)
        with _full_float32(out.device.type) if dtype == torch.float32 else contextlib.nullcontext():
            torch.baddbmm(addend[0] if addend else result, a, b, alpha=alpha, beta=beta if addend else 0, out=result)
        if result is not out:
            out.copy_(result)

    def _argsort(self, out: Any, x: Any) -> None:
        out.copy_(torch.argsort(x, dim=-1, stable=True))

    def _take(self, out: Any, x: Any, indices: Any) -> None:
        out.copy_(torch.gather(x, -1, indices.long().clamp(0, x.shape[-1] - 1)))


@contextlib.contextmanager
def _full_float32(device: str) -> Iterator[None]:
    """What the user allows the model's products, such as TF32, is not meant for a rule's."""
    flags = getattr(torch.backends.cuda if device == "cuda" else torch.backends.mkldnn, "matmul", None)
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
