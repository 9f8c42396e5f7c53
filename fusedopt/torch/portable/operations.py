"""The language's operations and the primitives, in torch. Signed integers hold the bits of unsigned ones."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...language.evaluator import Namespace
from ...language.graph import Node
from ...language.ops import LOGICAL, OPS
from ...language.shapes import DECOMPOSITIONS, VIEWS
from ..devices.float32 import full_float32
from .autograd import without_nan

_RENAMED = {"floordiv": "floor_divide", "mod": "remainder", "select": "where"} | {op: f"logical_{op}" for op in LOGICAL}
# Those that are one operation of torch's, which takes `out`.
FUNCTIONS = {op: getattr(torch, _RENAMED.get(op, op)) for op in (*OPS, "select") if op not in ("sign", "isfinite")}

_MATURE = "cpu", "cuda"


def is_mature(device: torch.device) -> bool:
    """Whether torch's operations are sound there. Any other device is taken to have the faults of MPS in torch 2.6."""
    return device.type in _MATURE


def _log1p(x: torch.Tensor) -> torch.Tensor:
    rounded = x + 1
    lost = ((x - (rounded - 1)) / rounded).detach()
    return rounded.log() + torch.where(lost.isfinite(), lost, 0)


# MPS drops a NaN in the first two, and loses all digits of a small number in the others.
_RESPELLED: dict[str, Callable[..., torch.Tensor]] = {
    "maximum": lambda x, y: torch.where(x.isnan().logical_or(y.isnan()), math.nan, x.maximum(y)),
    "minimum": lambda x, y: torch.where(x.isnan().logical_or(y.isnan()), math.nan, x.minimum(y)),
    "expm1": lambda x: (x / 2).tanh() * (x.exp() + 1),
    "log1p": _log1p,
}

_STEEP = {"mul", "div", "pow", "sqrt", "exp", "expm1", "log", "log1p", "atan2"}  # whose derivatives may not be finite


def _elementwise(op: str, *operands: torch.Tensor) -> torch.Tensor:
    function = _RESPELLED[op] if op in _RESPELLED and not is_mature(operands[0].device) else FUNCTIONS[op]
    operands = tuple(x.detach() for x in operands) if op == "floordiv" else operands  # torch has no derivative
    return without_nan(function, *operands) if op in _STEEP else function(*operands)


_ELEMENTWISE: dict[str, Callable[..., torch.Tensor]] = {op: functools.partial(_elementwise, op) for op in FUNCTIONS}
_ELEMENTWISE |= {"sign": lambda x: torch.where(x != x, x, x.sign()), "isfinite": torch.isfinite}


def _slice(x: torch.Tensor, ranges: tuple[range, ...]) -> torch.Tensor:
    backward = [axis for axis, own in enumerate(ranges) if own.step < 0]  # torch has no negative strides
    x = VIEWS["slice"](x, [own[:: -1 if own.step < 0 else 1] or range(0) for own in ranges])  # type: ignore[arg-type, assignment]
    return x.flip(backward) if backward else x


class Torch(Namespace):
    xp = torch
    elementwise = _ELEMENTWISE
    views = {"reshape": torch.reshape, "transpose": torch.permute, "slice": _slice, "diagonal": VIEWS["diagonal"]}  # noqa: RUF012

    def reduce(self, kind: str, terms: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
        if not axes:  # for which torch would reduce all
            return terms.clone()
        if kind == "max" and terms.numel():
            return terms.amax(axes, keepdim=True)
        return terms.sum(axes, keepdim=True) - math.inf if kind == "max" else terms.sum(axes, keepdim=True)

    def routine(self, node: Node, x: Any, *others: torch.Tensor) -> torch.Tensor:
        """The operand of a decomposition is the list of all its results."""
        assert node.shape is not None
        x = x[node.attr] if node.op in DECOMPOSITIONS else x
        if node.op == "matmul":
            with full_float32(x.device.type):
                return x @ others[0]
        if 0 in node.shape:
            return x.new_zeros(node.shape)
        if node.op in DECOMPOSITIONS:
            return x.reshape(node.shape)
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
# What comes before a conversion. None is out of range, as devices differ in what that gives.
_CONVERSIONS: dict[tuple[str, str], Callable[[torch.Tensor], torch.Tensor]] = {
    ("uint16", "uint32"): lambda x: x.int() & 0xFFFF,
    ("uint32", "float64"): lambda x: x.long() & 0xFFFFFFFF,  # what becomes float32 has at most 24 bits
    ("uint32", "uint16"): lambda x: x << 16 >> 16,
    ("uint32", "uint8"): lambda x: x & 0xFF,
}
_ON_BITS: dict[str, Any] = FUNCTIONS | {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_ON_BITS |= {"shl": operator.lshift, "block_max": lambda x: x.amax(-1, keepdim=True)}


def dtype_of(name: str) -> torch.dtype:
    return getattr(torch, name if name == "uint8" else name.removeprefix("u"))


def primitive(node: Node, *operands: torch.Tensor) -> torch.Tensor:
    """An element-wise op, of the language or of the formats."""
    op, source, (x, *others) = node.op, node.args[0].dtype, operands
    if source.startswith("uint") and not (is_mature(x.device) or all(own.ndim for own in operands)):
        # In torch 2.6, MPS reads such a number on the host, and swaps the operands of its shift.
        result = primitive(node, *map(torch.atleast_1d, operands))
        return result if any(own.ndim for own in operands) else result.reshape(())
    if op == "bitcast":
        return x.view(dtype_of(node.dtype))
    if op == "convert":
        return _CONVERSIONS.get((source, node.dtype), lambda x: x)(x).to(dtype_of(node.dtype))
    if op == "select" and node.dtype == "uint32" and x.is_cpu:  # there `where` takes four times as long
        return others[1] ^ (others[0] ^ others[1]) * x
    if not source.startswith("uint"):
        return TORCH.elementwise[op](*operands)
    sign = torch.iinfo(x.dtype).min
    if op == "shr":
        by = node.args[1].attr if node.args[1].op == "const" else others[0]
        return (x >> by) & ~((sign if isinstance(by, int) else torch.full_like(by, sign)) >> by << 1)
    if op not in ("lt", "le", "minimum", "maximum", "block_max"):
        return _ON_BITS[op](*operands)
    result = _ON_BITS[op](*(own ^ sign for own in operands))  # which orders them as if they had no sign
    return result if node.dtype == "bool" else result ^ sign


def number(value: Any, dtype: str, device: torch.device) -> torch.Tensor:
    """A number, or a tensor of one, on that device. It is made there, as a copy from the host would wait."""
    if torch.is_tensor(value):
        value = value.reshape(()).to(dtype_of(dtype)) if value.is_cpu else value.reshape(()).to(device)
        if value.device == device:
            return value.to(dtype_of(dtype))
    elif not dtype.startswith("float"):
        value = np.array(value, dtype).view(dtype[1:]).item() if dtype in ("uint32", "uint64") else value
        return torch.full((), value, dtype=dtype_of(dtype), device=device)
    # For `full`, MPS keeps a graph for each value. With no axis, the lazy device would multiply in float64.
    return (torch.ones(1, dtype=dtype_of(dtype), device=device) * value).reshape(())


def uploaded(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A few numbers from the CPU, without a wait. To most devices, a copy that does not wait is not safe."""
    if is_mature(device) or not values.numel():
        return values.to(device, non_blocking=device.type == "cuda")
    one = torch.ones(1, dtype=values.dtype, device=device)
    return torch.cat([one * own for own in values.flatten().tolist()]).reshape(values.shape)


def rows_of(x: torch.Tensor) -> list[torch.Tensor]:
    """As `unbind`, whose results the lazy device puts on the CPU."""
    return [*x.unbind()] if is_mature(x.device) else [x[i] for i in range(len(x))]
