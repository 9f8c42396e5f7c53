"""The matrix decompositions, with the kernels' signs but not in place, so that autograd can follow them."""

import contextlib
import math
from typing import Any

import torch

from ...backends.routines import RANKS
from ..devices.routines import TorchRoutines
from .autograd import is_followed, without_nan


def decomposed(kind: str, x: torch.Tensor) -> list[torch.Tensor]:
    """All results for a stack of matrices, from the CPU if the device lacks the routine, as MPS does."""
    if not x.numel():
        return [x] * len(RANKS[kind])
    routines, matrices = _Routines(torch.as_tensor, False), x.reshape(-1, *x.shape[-2:])
    if not x.is_mps:
        with contextlib.suppress(NotImplementedError):
            return routines.results(kind, matrices)
    return [own.to(x.device) for own in routines.results(kind, matrices.cpu())]


class _Routines(TorchRoutines):
    def _flipped(self, x: Any, flip: Any) -> Any:
        return torch.where(flip, -x, x)

    def _cholesky(self, x: Any) -> tuple[Any, ...]:
        factor, failed = torch.linalg.cholesky_ex(x)
        return (torch.where(failed[:, None, None] == 0, factor, math.nan),)

    def results(self, kind: str, x: torch.Tensor) -> list[torch.Tensor]:
        """Decompose a stack. The results are NaN for a matrix that is not finite."""
        sound, decompose = self._finite(x), getattr(self, f"_{kind}")
        x = torch.where(sound[:, None, None], x, 0)
        if is_followed(x):
            rows, columns = (torch.arange(1, length + 1, device=x.device) for length in x.shape[1:])
            safe = (rows[:, None] == columns) * columns.to(x.dtype)  # whose eigenvalues are far apart
            found = [without_nan(lambda x, i=i: decompose(x)[i], x, safe=safe) for i in range(len(RANKS[kind]))]
        else:
            found = decompose(x)
        return [torch.where(sound.reshape(-1, *[1] * (own.ndim - 1)), own, math.nan) for own in found]
