"""Fixes what a rule reads from closures and globals.

A rule is traced again when it first takes a new branch, perhaps hours into a run. Without a snapshot, a variable that
had been rebound by then would change the math on that branch alone.
"""

import copy
import functools
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np

MOST_LEVELS, MOST_ITEMS = 4, 1000  # what is deeper or larger is data, not settings, and is not copied

_LIBRARIES = ("fusedopt", "numpy")


def snapshot(function: FunctionType) -> FunctionType:
    """A copy of `function` that keeps today's captured values, and those of the helpers that it calls."""
    copied: FunctionType = _freeze(function, {})
    return copied


def _freeze(value: Any, done: dict[int, Any], depth: int = 0) -> Any:
    if id(value) in done:
        return done[id(value)]
    if isinstance(value, FunctionType):
        return value if is_from_library(value) else _freeze_function(value, done)
    if type(value) is functools.partial:
        function, args, keywords = (_freeze(part, done, depth) for part in (value.func, value.args, value.keywords))
        return functools.partial(function, *args, **keywords)
    if type(value) is np.ndarray and value.size <= MOST_ITEMS:
        return value.copy()
    is_container = type(value) in (dict, list, tuple)
    items = value if is_container else vars(value) if _is_record(value) else None
    # An empty container holds no setting; it is there for the rule to write to.
    if not items or len(items) > MOST_ITEMS or depth == MOST_LEVELS:
        return value
    if type(value) is tuple:
        return tuple(_freeze(item, done, depth + 1) for item in value)
    copied = done[id(value)] = copy.copy(value)
    own = copied if is_container else vars(copied)
    for key, item in list(enumerate(own) if type(own) is list else own.items()):
        own[key] = _freeze(item, done, depth + 1)
    return copied


def _is_record(value: object) -> bool:
    """Whether it is only its attributes, so that a copy does nothing else and owns nothing."""
    kind = type(value)
    hooks = ("__reduce__", "__reduce_ex__", "__new__", "__del__", "__copy__", "__setstate__", "__getattr__")
    is_plain = all(getattr(kind, hook, None) is getattr(object, hook, None) for hook in hooks)
    return kind is SimpleNamespace or (is_plain and hasattr(value, "__dict__") and not is_from_library(kind))


def is_from_library(definition: FunctionType | type) -> bool:
    return str(definition.__module__).partition(".")[0] in _LIBRARIES


def _freeze_function(function: FunctionType, done: dict[int, Any]) -> FunctionType:
    scope = dict(function.__globals__)
    cells = tuple(CellType() for _ in function.__closure__ or ())
    copied = done[id(function)] = FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, cells
    )
    copied.__kwdefaults__ = function.__kwdefaults__
    copied.__dict__.update(function.__dict__)
    for name in scope.keys() & set(global_names(function.__code__)):
        scope[name] = _freeze(scope[name], done)
    for cell, original in zip(cells, function.__closure__ or (), strict=True):
        if original != CellType():
            cell.cell_contents = _freeze(original.cell_contents, done)
    return copied


def global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from global_names(constant)
