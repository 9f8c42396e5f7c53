"""Refuses a rule that draws from one of Python's or NumPy's random generators.

A rule runs only when it is traced, so such a number would be drawn once, and then used on every step.
"""

import contextlib
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any

import numpy as np

from .capture import global_names, is_from_library
from .errors import Origin, rule_error


@contextlib.contextmanager
def refusing_draws(function: Callable[..., Any], origin: Origin) -> Iterator[None]:
    """Only generators that the rule or its helpers name are watched, as other threads may be using the rest."""
    named = list(_named_by(function, set()))
    before = [pickle.dumps(_state_of(value)) for value in named]
    yield
    if before != [pickle.dumps(_state_of(value)) for value in named]:
        raise rule_error(
            "this rule draws from a generator of np.random or random. A rule runs only when it is traced, so every "
            "step would get the same number. Write fo.uniform() or fo.normal(), with shape=() for one number.",
            origin,
        )


def _named_by(function: object, seen: set[object]) -> Iterator[object]:
    """What it and its helpers read from globals and closures."""
    if not isinstance(function, FunctionType) or is_from_library(function) or function in seen:
        return
    seen.add(function)
    names = set(global_names(function.__code__))
    values = [function.__globals__[name] for name in names & function.__globals__.keys()]
    values += [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    for value in values:
        yield np.random if value is np and "random" in names else value
        yield from _named_by(value, seen)


def _state_of(value: Any) -> object:
    """That of a generator, of one's method or of a module that has one. None for anything else."""
    owner: Any = getattr(value, "__self__", None) if callable(value) else value
    if owner is random or type(owner) is random.Random:
        return owner.getstate()
    if numpy := sys.modules.get("numpy.random"):  # NumPy imports it on its first use
        if owner is numpy or isinstance(owner, numpy.RandomState):
            return owner.get_state(legacy=False)
        if isinstance(owner, numpy.Generator):
            return owner.bit_generator.state
    return None
