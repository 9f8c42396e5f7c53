"""The language's operations and the primitives, in torch. Signed integers hold the bits of unsigned ones."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ...language.evaluator import Namespace
from ...language.graph import Node
from ...language.ops import LOGICAL, OPS
from ...language.shapes import DECOMPOSITIONS, VIEWS
from ..devices.float32 import full_float32
from ..devices.routines import TorchRoutines

_RENAMED = {"floordiv": "floor_divide", "mod": "remainder"} | {op: f"logical_{op}" for op in LOGICAL}
FUNCTIONS = {
    op: getattr(torch, _RENAMED.get(op, op)) for op in OPS if op not in ("sign", "isfinite")
}  # they take `out`

# Where the derivative of an operation is not finite. It is taken as 0 there, so that no NaN flows back.
_SINGULAR: dict[str, Callable[..., torch.Tensor]] = {
    "sqrt": lambda x: x == 0,
    "log": lambda x: x <= 0,
    "mul": lambda x, y: x.isinf() | y.isinf(),  # as with a limit that is turned off
    "div": lambda x, y: x.isinf() | (y == 0),
    "pow": lambda x, y: (x == 0) & (y < 1),
    "atan2": lambda y, x: (x == 0) & (y == 0),
}


def _guarded(op: str) -> Callable[..., torch.Tensor]:
    function = FUNCTIONS[op]

    def call(*operands: torch.Tensor) -> torch.Tensor:
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in operands)):
            return function(*operands)
        singular, plain = _SINGULAR[op](*operands), function(*(x.detach() for x in operands))
        return torch.where(singular, plain, function(*(torch.where(singular, 1, x) for x in operands)))

    return call if op in _SINGULAR else function


def _slice(x: torch.Tensor, ranges: tuple[range, ...]) -> torch.Tensor:
    backward = [axis for axis, own in enumerate(ranges) if own.step < 0]  # torch has no negative strides
    x = VIEWS["slice"](x, [own[:: -1 if own.step < 0 else 1] or range(0) for own in ranges])  # type: ignore[arg-type, assignment]
    return x.flip(backward) if backward else x


class _Decompositions(TorchRoutines):
    """With the same signs, but not in place, for autograd."""

    def _flipped(self, x: Any, flip: Any) -> Any:
        return torch.where(flip, -x, x)

    def _cholesky(self, x: Any) -> tuple[Any, ...]:
        factor, failed = torch.linalg.cholesky_ex(x)
        return (torch.where(failed[:, None, None] == 0, factor, math.nan),)

    def of(self, kind: str, x: torch.Tensor, which: int) -> torch.Tensor:
        """One result for a stack of matrices, which is NaN for a matrix that is not finite."""
        sound = self._finite(x)
        result = getattr(self, f"_{kind}")(torch.where(sound[:, None, None], x, 0))[which]
        return torch.where(sound.reshape(-1, *[1] * (result.ndim - 1)), result, math.nan)


class Torch(Namespace):
    xp = torch
    elementwise = {op: _guarded(op) for op in FUNCTIONS}  # noqa: RUF012
    elementwise |= {"sign": lambda x: torch.where(x != x, x, x.sign()), "isfinite": torch.isfinite}
    views = {"reshape": torch.reshape, "transpose": torch.permute, "slice": _slice, "diagonal": VIEWS["diagonal"]}  # noqa: RUF012

    def reduce(self, kind: str, terms: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
        if not axes:  # for which torch would reduce all
            return terms
        if kind == "max" and terms.numel():
            return terms.amax(axes, keepdim=True)
        return terms.sum(axes, keepdim=True) - math.inf if kind == "max" else terms.sum(axes, keepdim=True)

    def routine(self, node: Node, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        assert node.shape is not None
        if node.op == "matmul":
            with full_float32(x.device.type):
                return x @ others[0]
        if 0 in node.shape:
            return x.new_zeros(node.shape)
        if node.op in DECOMPOSITIONS:  # other devices lack some of them
            matrices = (x if x.is_cuda else x.cpu()).reshape(-1, *x.shape[-2:])
            found = _Decompositions(torch.as_tensor, False).of(node.op, matrices, node.attr)
            return found.reshape(node.shape).to(x.device)
        if node.op == "solve_triangular":
            solved = torch.linalg.solve_triangular(x, others[0], upper=not node.attr)
            sound = [own.isfinite().flatten(-2).all(-1)[..., None, None] for own in (x, solved)]
            return torch.where(sound[0] & sound[1], solved, math.nan)
        if node.op == "argsort":
            return x.sort(dim=-1, stable=True).indices.to(x.dtype)
        indices, x = others[0].long().clamp(0, x.shape[-1] - 1), x.expand(*node.shape[:-1], -1)
        if node.op == "take":
            return x.gather(-1, indices.expand(node.shape))
        return x.scatter(-1, indices.expand(others[1].shape), others[1])


TORCH = Torch()
_PRIMITIVES: dict[str, Callable[..., torch.Tensor]] = TORCH.elementwise | {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": lambda x, by: (x >> by) & ~((torch.full_like(by, _sign_of(by)) >> by) << 1),
    "select": torch.where,
}


def dtype_of(name: str) -> torch.dtype:
    return torch.int64 if name == "uint64" else torch.int32 if name.startswith("uint") else getattr(torch, name)


def _sign_of(x: torch.Tensor) -> int:
    return torch.iinfo(x.dtype).min


def number(value: float, dtype: str, device: torch.device) -> torch.Tensor:
    """It is made on the device, as a copy from the host would wait for it."""
    if dtype.startswith("uint"):
        sign = torch.iinfo(dtype_of(dtype)).min
        value = (value - sign) % (-2 * sign) + sign
    elif dtype == "float32" and abs(value) > torch.finfo(torch.float32).max:
        value *= math.inf
    return torch.full((), value, dtype=dtype_of(dtype), device=device)


def primitive(node: Node, *operands: torch.Tensor) -> torch.Tensor:
    x, is_unsigned = operands[0], node.args[0].dtype.startswith("uint")
    if node.op == "bitcast":
        return x.view(dtype_of(node.dtype))
    if node.op == "convert" and node.dtype in ("uint8", "uint16"):
        return x.int() & (1 << int(node.dtype[4:])) - 1
    if node.op == "convert":  # what becomes float32 has at most 24 bits
        widens = node.args[0].dtype == "uint32" and node.dtype.endswith("64")
        return (x.long() & 0xFFFFFFFF if widens else x).to(dtype_of(node.dtype))
    if node.op == "block_max":
        return (x ^ _sign_of(x)).amax(-1, keepdim=True) ^ _sign_of(x)
    if is_unsigned and node.op in ("lt", "le"):
        operands = tuple(own ^ _sign_of(x) for own in operands)
    if node.op == "shr" and node.args[1].op == "const":  # MPS would compute the mask of a number on the host
        return (x >> node.args[1].attr) & ~(_sign_of(x) >> node.args[1].attr << 1)
    return _PRIMITIVES[node.op](*operands)


def rows_of(x: torch.Tensor) -> list[torch.Tensor]:
    """As `unbind`, whose results the lazy device puts on the CPU."""
    return [*x.unbind()] if x.is_cpu or x.is_cuda else [x[i] for i in range(len(x))]


def loaded(array: torch.Tensor, dtype: str) -> torch.Tensor:
    """An array's elements as a graph takes them: narrow floats travel as their bits."""
    if dtype == "uint16":
        return array.view(torch.int16).int() & 0xFFFF
    return array.int() & 0xFF if dtype == "uint8" else array.to(dtype_of(dtype))


def stored(value: torch.Tensor, like: torch.dtype) -> torch.Tensor:
    """The inverse of `loaded`. No conversion is out of range, as devices differ in what that gives."""
    if value.dtype != torch.int32 or like == torch.uint8:
        return value.to(like)
    sign = 1 << 8 * like.itemsize - 1
    signed = (value ^ sign) - sign
    return signed.to(like) if like == torch.int8 else signed.short().view(like)
