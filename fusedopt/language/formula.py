"""Spells part of a trace as the user might have written it, for messages."""

import os

from .errors import Origin
from .graph import Node
from .ops import OPS
from .shapes import DECOMPOSITIONS

_BINDING = {"not": 0, "lt": 1, "le": 1, "eq": 1, "ne": 1, "add": 2, "sub": 2, "neg": 4, "pow": 5}
_BINDING |= dict.fromkeys(("mul", "div", "floordiv", "mod"), 3) | dict.fromkeys(("and", "or", "xor"), 0)
_REDUCTIONS = {"sum": "sum({})", "squares": "sum(square({}))", "max": "amax({})"}


def formula(node: Node, depth: int = 4) -> str:
    """How `node` is computed. Operands that have a name go by it, and those deeper than `depth` are left out."""
    if not node.args:
        return _leaf(node)
    if not depth:
        return "..."
    operands = [name_of(arg, depth - 1) for arg in node.args]
    if node.op == "reduce":
        return _REDUCTIONS[node.attr[0]].format(*operands)
    if node.op == "spread":
        return operands[0]
    if node.op not in OPS:
        return _shaped(node, operands)
    infix = OPS[node.op].infix
    if infix is None:
        return f"{node.op}({', '.join(operands)})"
    for i, arg in enumerate(node.args):
        is_open = not arg.label and arg.op in _BINDING and operands[i] != "..."
        binds_tighter = _BINDING.get(arg.op, 0) + (i == 0 and 2 <= _BINDING[node.op] <= 3) > (_BINDING[node.op] or 3)
        if is_open and not binds_tighter:
            operands[i] = f"({operands[i]})"
    return infix.format(*operands)


def name_of(node: Node, depth: int = 4) -> str:
    return node.label or formula(node, depth)


def place_of(origin: Origin) -> str:
    """A line of a rule, as emitted code quotes it."""
    return f"{os.path.basename(origin.file)}:{origin.line}   {origin.text}".rstrip()


def _shaped(node: Node, operands: list[str]) -> str:
    if node.op == "slice":
        return f"slice({operands[0]}, to={node.shape})"
    if node.op in DECOMPOSITIONS and node.op != "cholesky":
        return f"{node.op}({operands[0]})[{node.attr}]"
    return f"{node.op}({', '.join(operands + [str(node.attr)] * (node.op in ('reshape', 'transpose')))})"


def _leaf(node: Node) -> str:
    if node.op == "const":
        return repr(node.attr).removesuffix(".0")
    return node.label or f"{node.op}({node.attr if node.op == 'arange' else ''})"
