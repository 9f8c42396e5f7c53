"""Constants and primitives as OpenCL C expressions.

A scalar condition is 0 or 1. A vector condition is a mask: each lane is 0 or -1, in a signed integer as wide as what
was compared, and it selects only values of that width.
"""

import math
from typing import NamedTuple

import numpy as np

from ..compiler.kernel import is_vector
from ..language.graph import Node
from ..language.primitives import PRIMITIVES, spelled

_MASKS = {1: "char", 2: "short", 4: "int", 8: "long"}
TYPES = {"bool": "bool", "float32": "float", "float64": "double"}
TYPES |= {f"{sign}int{8 * size}": sign + name for sign in ("", "u") for size, name in _MASKS.items()}

_BITWISE, _COMPARISON, _UNARY, _ATOM = 2, 3, 6, 7


class Code(NamedTuple):
    text: str
    type: str  # of a lane
    binding: int = _ATOM
    scalar: "Code | None" = None  # what every lane holds, if that is known

    def bound(self, binding: int) -> str:
        """The text, safe beside an operator that needs at least this precedence."""
        return self.text if self.binding >= binding else f"({self.text})"


def literal(number: float, dtype: str) -> Code:
    name = TYPES[dtype]
    if dtype == "bool":
        return Code("true" if number else "false", name)
    value = np.dtype(dtype).type(number)
    if dtype.startswith("float"):
        if math.isnan(number):  # NAN's bits are the driver's choice
            bits = value.view(f"uint{8 * value.itemsize}")
            return Code(f"as_{name}({literal(int(bits), bits.dtype.name).text})", name)
        if math.isinf(number):
            text = "-" * (number < 0) + ("INFINITY" if name == "float" else "(double)INFINITY")
        else:  # the shortest digits that give the same bits, whatever NumPy's print options
            plain = number == 0 or 1e-4 <= abs(number) < 1e9
            digits = np.format_float_positional if plain else np.format_float_scientific
            text = digits(value, trim="0") + "f" * (name == "float")
    elif value.itemsize < 4:
        text = f"({name}){number}"
    elif dtype.startswith("u"):
        text = (f"{number:#x}" if number > 255 else str(number)) + ("u" if name == "uint" else "UL")
    elif number == np.iinfo(dtype).min:
        text = f"{name.upper()}_MIN"
    else:
        text = str(number) + "L" * (name == "long")
    return Code(text, name, _UNARY if text[0] in "-(" else _ATOM)


def lane_numbers(type: str, lanes: int) -> Code:
    return Code(f"({type}{lanes})({', '.join(map(str, range(lanes)))})", type, _UNARY)


def splat(scalar: Code, lanes: int) -> Code:
    if scalar.type == "bool":
        return Code(f"(int{lanes})({scalar.bound(_UNARY)} ? -1 : 0)", "int", _UNARY)
    return Code(f"({scalar.type}{lanes})({scalar.text})", scalar.type, _UNARY, scalar)


def primitive(node: Node, operands: list[Code], lanes: int) -> Code:
    row, source = PRIMITIVES[node.op], node.args[-1].dtype
    vector = is_vector(node.args[0])
    result = TYPES[node.dtype]
    if vector and node.op == "select":
        operands = [_resized(operands[0], _mask(operands[1].type), lanes), *operands[1:]]
    elif vector and source == "bool":
        operands = [_resized(operand, operands[0].type, lanes) for operand in operands]
    if is_vector(node) and node.dtype == "bool":
        result = _mask(operands[-1].type)
    if source == "bool" and node.op == "convert":
        operands = [Code(("-" if vector else "(int)") + operands[0].bound(_ATOM), "int")]
    if vector and len(operands) == 2 and row.binding:
        operands = _unsplatted(node.op, *operands)

    texts = [operand.bound(_needed(node, place)) for place, operand in enumerate(operands)]
    text = spelled(row.opencl, source).format(*texts, t=result + (str(lanes) if vector else ""))
    code = Code(text, result, row.binding or _ATOM)
    # C widens narrow scalars to int before it computes.
    narrow = result in ("char", "uchar", "short", "ushort") and row.binding
    if narrow and not vector:
        return Code(f"({result}){code.bound(_ATOM)}", result, _UNARY)
    return code


def _needed(node: Node, place: int) -> int:
    """The precedence that an operand needs to go without brackets. Few readers know that of the bitwise operators."""
    binding = PRIMITIVES[node.op].binding
    if not binding:
        return 0
    if binding == _BITWISE or node.op == "max":
        return _UNARY
    if node.op == "select" and place == 0:
        return _COMPARISON
    return binding if binding > _COMPARISON and len(node.args) == 2 and place == 0 else binding + 1


def _mask(type: str) -> str:
    return {"float": "int", "double": "long"}.get(type, type.removeprefix("u"))


def _resized(mask: Code, type: str, lanes: int) -> Code:
    return mask if mask.type == type else Code(f"convert_{type}{lanes}({mask.text})", type)


def _unsplatted(op: str, a: Code, b: Code) -> list[Code]:
    """An operator widens a scalar beside a vector itself, unless it is narrower than int or is being shifted."""
    if _mask(a.type) not in ("int", "long"):
        return [a, b]
    if b.scalar:
        return [a, b.scalar]
    return [a.scalar if a.scalar and op not in ("shl", "shr") else a, b]
