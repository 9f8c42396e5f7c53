"""Better messages for the exceptions that Python itself raises inside a rule."""

import re
from numbers import Real

from .advice import NORMS, PER, instead_of
from .expr import Expr


def reworded(error: Exception) -> str:
    """Python's own message, unless the error shows a habit from another library."""
    if isinstance(error, AttributeError) and error.name:
        if isinstance(error.obj, Expr):
            return f"a traced value has no .{error.name}. {instead_of(error.name)}"
        if getattr(error.obj, "__name__", None) == "fusedopt":
            return f"there is no fo.{error.name}. {instead_of(error.name)}"
    if isinstance(error, MemoryError):
        return "Python ran out of memory while it traced this line. Is a list or an array far larger than you meant?"
    if not str(error):
        return f"this line raised {type(error).__name__}."
    if str(error) == "'int' object is not callable":
        return f"{type(error).__name__}: {error}. Write p.shape[0] for torch's p.size(0), and p.size for p.numel()."
    has_axis = re.match(r"(sum|mean|amax|norm)\(\) got an unexpected keyword argument '(axis|dim|keepdim)", str(error))
    has_order = re.match(r"norm\(\) got an unexpected keyword argument '(ord|p)'", str(error))
    advice = f" {PER}" if has_axis else f" {NORMS}" if has_order else ""
    return f"{type(error).__name__}: {str(error).removesuffix('.')}.{advice}"


def mismatch_of(value: object, default: object) -> str | None:
    """What `value` should have been, if it is of another kind than the hyperparameter's default."""
    if isinstance(default, tuple | list):
        fits = isinstance(value, tuple) and len(value) == len(default) and not any(map(mismatch_of, value, default))
        return None if fits else f"{len(default)} values, like {default!r}, not {value!r}"
    if isinstance(default, Real) and not isinstance(default, bool) and not isinstance(value, Expr | Real):
        return f"a number, not {value!r}"
    return None
