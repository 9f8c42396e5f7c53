"""Types, constants and conversions as LLVM IR spells them."""

import math
import struct

import numpy as np


def bits_of(dtype: str) -> int:
    return 1 if dtype == "bool" else 8 * np.dtype(dtype).itemsize


def scalar_type(dtype: str) -> str:
    return {"float16": "half", "float32": "float", "float64": "double"}.get(dtype) or f"i{bits_of(dtype)}"


def literal(number: float, dtype: str) -> str:
    if dtype == "bool":
        return "true" if number else "false"
    if not dtype.startswith("float"):
        return f"u0x{number:X}" if dtype.startswith("u") and number >= 2**12 else str(number)
    if not math.isfinite(number):
        return f"0x{struct.pack('>d', number).hex().upper()}"
    # LLVM reads a decimal as a double, which must then be exact in its type: so 0.1f is 0.10000000149011612.
    digits, e, exponent = repr(float(number)).partition("e")
    return f"{digits}{'' if '.' in digits else '.0'}{e}{exponent}"


def conversion(source: str, result: str) -> str:
    growth = bits_of(result) - bits_of(source)
    if source.startswith("float"):
        return "fpext" if growth > 0 else "fptrunc"
    signed = source.startswith("int")
    if result.startswith("float"):
        return "sitofp" if signed else "uitofp"
    if growth > 0:
        return "sext" if signed else "zext"
    return "trunc" if growth else "bitcast"
