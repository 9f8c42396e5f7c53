"""Better messages for the exceptions that Python itself raises inside a rule."""

import re
import traceback
from collections.abc import Mapping
from numbers import Real

from .advice import NORMS, PER, instead_of
from .errors import Origin, RuleError, is_users, rule_error
from .expr import Expr
from .rule import Layer


def explained(error: Exception, layer: Layer, hyper: Mapping[str, object]) -> Exception | None:
    """What to raise for an exception from a rule. A range check's own ValueError goes through as it is."""
    if isinstance(error, ValueError) and "to unpack" not in str(error):
        return None
    if isinstance(error, TypeError | ValueError | IndexError) or "unpacked" in str(error):
        for name, default in layer.definition.defaults.items():
            if mismatch := _mismatch_of(hyper[layer.prefix + name], default):
                return ValueError(f"{layer.prefix + name} of {layer.definition.name} must be {mismatch}.")
    if isinstance(error, RuleError):
        return None
    lines = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users(frame)]
    origin = Origin(lines[-1][0].f_code.co_filename, lines[-1][1]) if lines else layer.definition.origin
    return rule_error(_reworded(error), origin)


def _reworded(error: Exception) -> str:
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


def _mismatch_of(value: object, default: object) -> str | None:
    """What `value` should have been, if it is of another kind than the hyperparameter's default."""
    if isinstance(default, tuple | list):
        fits = isinstance(value, tuple) and len(value) == len(default) and not any(map(_mismatch_of, value, default))
        return None if fits else f"{len(default)} values, like {default!r}, not {value!r}"
    if isinstance(default, Real) and not isinstance(default, bool) and not isinstance(value, Expr | Real):
        return f"a number, not {value!r}"
    return None
