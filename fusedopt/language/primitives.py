"""The few operations that a back end must spell: one row each, with its NumPy, LLVM and OpenCL C spellings.

In the LLVM spellings `{t}` is the operands' type and `{n}` the suffix that names an intrinsic for it. A triple gives
the spellings for floats, unsigned integers and signed integers. In OpenCL C, `{t}` is the result's type.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .graph import Node

Spelling = str | tuple[str, str, str]


@dataclass(frozen=True)
class Primitive:
    numpy: Callable[..., Any]
    llvm: Spelling
    opencl: Spelling
    binding: int = 0  # C's precedence for an operator, from 1, the loosest; 0 for a call


def _infix(numpy: Callable[..., Any], llvm: str, opencl: str, binding: int) -> Primitive:
    floating, unsigned, signed = (f"{name} {{t}} {{0}}, {{1}}" for name in (llvm.split(",") * 3)[:3])
    return Primitive(numpy, (floating, unsigned, signed), f"{{0}} {opencl} {{1}}", binding)


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else a // b


PRIMITIVES: dict[str, Primitive] = {
    "add": _infix(np.add, "fadd,add,add", "+", 4),
    "sub": _infix(np.subtract, "fsub,sub,sub", "-", 4),
    "mul": _infix(np.multiply, "fmul,mul,mul", "*", 5),
    "div": _infix(_divide, "fdiv,udiv,udiv", "/", 5),
    "rem": Primitive(
        np.fmod,
        ("frem {t} {0}, {1}", "urem {t} {0}, {1}", "urem {t} {0}, {1}"),
        ("fmod({0}, {1})", "(({0}) % ({1}))", "(({0}) % ({1}))"),
    ),
    "neg": Primitive(np.negative, "fneg {t} {0}", "-{0}", 6),
    "abs": Primitive(np.absolute, "call {t} @llvm.fabs.{n}({t} {0})", "fabs({0})"),
    "sqrt": Primitive(np.sqrt, "call {t} @llvm.sqrt.{n}({t} {0})", "sqrt({0})"),
    "lt": _infix(np.less, "fcmp olt,icmp ult,icmp slt", "<", 3),
    "le": _infix(np.less_equal, "fcmp ole,icmp ule,icmp sle", "<=", 3),
    "eq": _infix(np.equal, "fcmp oeq,icmp eq,icmp eq", "==", 3),
    "ne": _infix(np.not_equal, "fcmp une,icmp ne,icmp ne", "!=", 3),
    "and": _infix(np.bitwise_and, "and", "&", 2),
    "or": _infix(np.bitwise_or, "or", "|", 2),
    "xor": _infix(np.bitwise_xor, "xor", "^", 2),
    "not": Primitive(np.logical_not, "xor {t} {0}, {true}", "!{0}", 6),
    "shl": _infix(np.left_shift, "shl", "<<", 2),
    "shr": _infix(np.right_shift, "lshr", ">>", 2),
    "select": Primitive(np.where, "select {condition} {0}, {t} {1}, {t} {2}", "{0} ? {1} : {2}", 1),
    # NaN if either is. Only reductions use it, where the sign of a zero does not matter.
    "max": Primitive(
        np.maximum,
        "call nsz {t} @llvm.maximum.{n}({t} {0}, {t} {1})",
        ("isnan({0}) || {0} > {1} ? {0} : {1}", "max({0}, {1})", "max({0}, {1})"),
        1,
    ),
    # The largest uint32 of each block of lanes, which are NumPy's last axis. LLVM's spelling is one level of a tree.
    "block_max": Primitive(
        lambda x: np.atleast_1d(x).max(-1, keepdims=True), "call {t} @llvm.umax.{n}({t} {0}, {t} {1})", "block_max({0})"
    ),
    "convert": Primitive(np.ndarray.astype, "{conversion} {t} {0} to {result}", "convert_{t}({0})"),
    "bitcast": Primitive(np.ndarray.view, "bitcast {t} {0} to {result}", "as_{t}({0})"),
}


def spelled(spelling: Spelling, dtype: str) -> str:
    return spelling if isinstance(spelling, str) else spelling[{"f": 0, "i": 2}.get(dtype[0], 1)]


def interpret(
    nodes: Sequence[Node], other: Callable[..., Any], known: dict[Node, Any] | None = None
) -> dict[Node, Any]:
    """Evaluate `nodes` with NumPy, into `known`. `other(node, *operands)` evaluates whatever is not a primitive."""
    values = {} if known is None else known
    with np.errstate(all="ignore"):
        for node in nodes:
            operands = [] if node.op == "fold" else [values[arg] for arg in node.args]
            if node.op == "const":
                value = np.array(node.attr, node.dtype)
            elif node.op in ("convert", "bitcast"):
                value = PRIMITIVES[node.op].numpy(operands[0], node.dtype)
            elif node.op in PRIMITIVES:
                value = PRIMITIVES[node.op].numpy(*operands)
            else:
                value = other(node, *operands)
            values[node] = np.asarray(value)
    return values
