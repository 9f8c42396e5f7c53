"""Finds the variables of a rule that has just run, for `peek` and `explain`."""

import inspect
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from .expr import Expr
from .graph import Node


def variables_of(function: Callable[..., Any], caller: FrameType, frames: Iterable[FrameType]) -> dict[str, Node]:
    """The last traced value of each variable of `function`, and of the user's helpers as `helper.name`.

    `caller` has called it, and `frames` are those that have recorded an operation since.
    """
    own: dict[FrameType, None] = {}
    for frame in frames:
        chain = [frame]
        while (outer := chain[-1].f_back) and outer.f_code is not caller.f_code:
            chain.append(outer)
        if outer is caller:  # and not the call of a rule within this one
            own |= dict.fromkeys(reversed(chain))
    found, code = dict[str, Node](), inspect.unwrap(function).__code__
    for frame in own:
        helper, library = frame.f_code.co_name, str(frame.f_globals.get("__name__")).partition(".")[0]
        if frame.f_code is code or (helper.isidentifier() and library not in ("fusedopt", "numpy", "torch")):
            prefix = "" if frame.f_code is code else f"{helper}."
            for name, value in frame.f_locals.items():
                is_sequence = isinstance(value, tuple | list)
                items = {f"{name}[{i}]": item for i, item in enumerate(value)} if is_sequence else {name: value}
                found |= {prefix + key: item._node for key, item in items.items() if isinstance(item, Expr)}
    return found
