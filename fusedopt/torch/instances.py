"""Finds the other optimizers and the data-parallel wrappers of a parameter, which leave no mark on it.

A global hook would see them too, but it would stop `torch.compile` from compiling any model whole.
"""

import gc
import itertools
import sys
import weakref
from collections.abc import Iterable
from typing import Any


class Instances:
    """The living instances of some classes and their subclasses."""

    def __init__(self) -> None:
        self._classes: list[type] = []
        self._found: list[weakref.ref[Any]] = []
        self._mark: object = None

    def of(self, *bases: type) -> list[Any]:
        """All of them. A search takes a tenth of a second, so it is repeated only after one is made or freed."""
        if self._mark != self._marked(bases):
            self._classes = list(dict.fromkeys(own for base in bases for own in _family(base)))
            self._found = list(map(weakref.ref, _search(self._classes)))
            self._mark = self._marked(bases)
        return [found for reference in self._found if (found := reference()) is not None]

    def _marked(self, bases: tuple[type, ...]) -> object:
        """A value that changes when an instance or subclass is made or freed, as each refers to its class."""
        alive = sum(reference() is not None for reference in self._found)
        return list(map(id, bases)), list(map(sys.getrefcount, self._classes)), alive


def holding(modules: Iterable[Any], params: Iterable[Any]) -> list[Any]:
    """The modules that have any of those parameters."""
    ids = set(map(id, params))
    # A constructor that raised may have left its module half made.
    return [module for module in modules if vars(module) and not ids.isdisjoint(map(id, module.parameters()))]


def _family(base: type) -> list[type]:
    subclasses: list[type] = type.__subclasses__(base)
    return [base, *(own for subclass in subclasses for own in _family(subclass))]


def _search(classes: list[type]) -> list[Any]:
    """Lists all objects, picks from them and drops them in one native call.

    Python code would let another thread run meanwhile, and that could not finish a tuple which the list holds.
    """
    objects: list[Any] = []
    fill: Iterable[Any] = filter(None, map(objects.extend, map(gc.get_objects, [None])))
    pick = itertools.compress(objects, map(set(map(id, classes)).__contains__, map(id, map(type, objects))))
    return list(itertools.chain(fill, pick, iter(objects.clear, None)))
