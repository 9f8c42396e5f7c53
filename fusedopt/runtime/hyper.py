"""Hyperparameters: what users may give, and the plain values that a step gets from them."""

import contextlib
import fnmatch
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from ..backends.protocol import Backend, Unusable
from ..language.capture import snapshot
from ..language.rule import Rule, layers_of, suggest, title_of
from ..language.trace import PerElement
from ..trees import MAX_DEPTH, name_of
from .tensors import Tensor


class UnknownName(KeyError, ValueError):
    """A `ValueError` for a bad argument, and a `KeyError` for a mapping."""

    __str__ = ValueError.__str__


@dataclass(frozen=True)
class PerTensor:
    """A hyperparameter with a value for each tensor of a group."""

    values: dict[int, Any]  # by the tensor's index; `PerElement` for an array
    arrays: dict[int, Any]


class Group:
    """Tensors that share a rule and its hyperparameters."""

    def __init__(self, label: str, rule: Rule, tensors: list[Tensor]) -> None:
        self.label = label
        self.tensors = tensors
        self.layers = layers_of(rule)
        self.functions = [snapshot(layer.definition.function) for layer in self.layers]
        self.title = title_of(self.layers)
        given = {layer.prefix + name: value for layer in self.layers[::-1] for name, value in layer.hyper.items()}
        self.given = {name: _frozen(name, value) for name, value in given.items()}


Changes = Mapping[Group, Mapping[str, Any]]


class Settings(NamedTuple):
    """All groups' hyperparameters at one moment."""

    values: dict[Group, dict[str, Any]]  # floats, static values, schedules, tuples of those, or `PerTensor`
    arrays: list[Any]  # the arrays among them
    inputs: list[tuple[int, str]]  # the tensor and the name of each of those
    split: object  # equal for settings that divide the tensors alike


def first_matches(patterns: Sequence[str], names: Sequence[str], what: str) -> list[int | None]:
    """For each name, the first pattern that is that name or matches it. Each pattern must match something."""
    found: dict[str, int | None] = dict.fromkeys(names)
    for i, pattern in enumerate(patterns):
        matches = [pattern] if pattern in found else [n for n in names if fnmatch.fnmatchcase(n, pattern)]
        if not matches:
            raise ValueError(f"{pattern!r} in {what} matches no parameter. {suggest(pattern, names)}")
        found.update((name, i) for name in matches if found[name] is None)
    return list(found.values())


class Hyperparameters:
    def __init__(self, groups: list[Group], tensors: list[Tensor], backend: Backend) -> None:
        self._groups, self._backend = groups, backend
        self._names = [tensor.name for tensor in tensors]
        self.settings = _settings({g: {n: self._clean(g, n, v) for n, v in g.given.items()} for g in groups})

    def changed(self, changes: Mapping[str, Any]) -> Settings:
        """The settings with `changes` in each group that has the name. Nothing is kept."""
        return self.changed_by_group(_by_group(changes, self._groups))

    def changed_by_group(self, changes: Changes) -> Settings:
        values, is_plain = dict(self.settings.values), True
        for group, own in changes.items():
            before = values[group]
            after = values[group] = dict(before)
            for name, value in own.items():
                after[name] = self._clean(group, name, value)
                is_plain &= type(after[name]) is not PerTensor and type(before[name]) is not PerTensor
        return Settings(values, *self.settings[1:]) if is_plain else _settings(values)

    def set(self, changes: Mapping[str, Any], groups: Sequence[Group]) -> None:
        self.set_by_group(_by_group(changes, groups))

    def set_by_group(self, changes: Changes) -> None:
        changes = {group: {name: _frozen(name, v) for name, v in own.items()} for group, own in changes.items()}
        self.settings = self.changed_by_group(changes)
        for group, own in changes.items():
            group.given.update(own)

    def _clean(self, group: Group, name: str, value: Any) -> Any:
        if not _is_per_tensor(value):
            return clean(name, value)
        leaves = dict(_leaves(value, ())) if not _is_array(value) else {"*": value}
        chosen, given = first_matches(list(leaves), self._names, name), list(leaves.values())
        values, arrays = {}, {}
        for tensor in group.tensors:
            if (i := chosen[tensor.index]) is None:
                raise ValueError(f'{name} has no value for "{tensor.name}". Add one, or "*" for all the others.')
            if _is_array(given[i]) and (given[i].shape or not tensor.shape):
                values[tensor.index], arrays[tensor.index] = self._per_element(name, given[i], tensor), given[i]
            else:
                values[tensor.index] = clean(name, given[i])
        return PerTensor(values, arrays)

    def _per_element(self, name: str, array: object, tensor: Tensor) -> PerElement:
        try:
            view = self._backend.view(array)
        except Unusable as error:
            raise error.kind(f'{name} for "{tensor.name}" {error}') from None
        if view.shape != tensor.shape:
            raise ValueError(
                f'{name} for "{tensor.name}" has shape {view.shape} but the parameter has {tensor.shape}. '
                "Give an array of the parameter's shape, or a tree of them."
            )
        return PerElement(view.dtype)


def having(name: str, groups: Sequence[Group]) -> list[Group]:
    found = [group for group in groups if name in group.given]
    if not found:
        known = dict.fromkeys(known for group in groups for known in group.given)
        raise UnknownName(f"there is no hyperparameter {name!r}. {suggest(str(name), known)}")
    return found


def _by_group(changes: Mapping[str, Any], groups: Sequence[Group]) -> Changes:
    split: dict[Group, dict[str, Any]] = {}
    for name, value in changes.items():
        for group in having(name, groups):
            split.setdefault(group, {})[name] = value
    return split


def _frozen(name: str, value: Any, depth: int = 0) -> Any:
    """Steps would miss an edit of the user's dict or list, so neither `opt.hyper` nor a checkpoint may see one."""
    if type(value) is float or not isinstance(value, Mapping | tuple | list):
        return value
    if depth == MAX_DEPTH:
        raise ValueError(f"{name} is more than {MAX_DEPTH} levels deep. Does it contain itself?")
    if isinstance(value, Mapping):
        return MappingProxyType({key: _frozen(name, item, depth + 1) for key, item in value.items()})
    return tuple([_frozen(name, item, depth + 1) for item in value])


def alike(a: Any, b: Any) -> bool:
    """Whether two given values are the same. Arrays and schedules are compared by identity."""
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return alike(tuple(a.items()), tuple(b.items()))
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(alike, a, b))
    return a is b or (isinstance(a, numbers.Real | str) and isinstance(b, numbers.Real | str) and a == b)


def number_in(array: Any) -> Any:
    """Of a 0-d array. pyopencl's have no `item`."""
    return (array if hasattr(array, "item") else array.get()).item()


def plain(hyper: Mapping[str, Any]) -> dict[str, Any]:
    """Copies of those that hold no schedule and no array, in Python's own types."""

    def copied(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item() if isinstance(value, np.integer | np.bool_ | np.str_) else float(value)
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, numbers.Real):
            return float(value)
        if isinstance(value, tuple | list):
            return tuple(map(copied, value))
        raise TypeError

    values = {}
    for name, value in hyper.items():
        with contextlib.suppress(TypeError):
            values[name] = {n: copied(v) for n, v in _leaves(value, ())} if _is_per_tensor(value) else copied(value)
    return values


def clean(name: str, value: Any) -> Any:
    if type(value) is float and value == value:
        return value
    if value is None or isinstance(value, bool | str) or callable(value):
        return value
    if isinstance(value, tuple | list):
        return tuple(clean(name, item) for item in value)
    if isinstance(value, np.generic) and value.dtype.kind != "c":
        return clean(name, bool(value) if isinstance(value, np.bool_) else float(value))
    if _is_array(value) and not value.shape:
        return lambda _: number_in(value)  # held by reference, as any array is
    if not isinstance(value, numbers.Real):
        raise TypeError(
            f"{name} cannot be of type {type(value).__name__}. Give a number, a tuple, a bool, a string, None, "
            "a schedule, an array, or a dict of those by parameter name."
        )
    if value != value:
        raise ValueError(f"{name} is NaN. Give it a number.")
    return float(value)


def is_scheduled(value: Any) -> bool:
    return any(map(is_scheduled, value)) if isinstance(value, tuple) else callable(value)


def resolve(name: str, value: Any, steps: int, called: dict[int, Any]) -> Any:
    """`value` with each schedule's value in its place. Through `called`, a schedule is asked once a step."""
    if isinstance(value, tuple):
        return tuple([resolve(name, item, steps, called) for item in value])
    if not callable(value):
        return value
    if id(value) not in called:
        result = value(steps)
        result = number_in(result) if _is_array(result) and not result.shape else result
        if callable(result) or _is_per_tensor(result) or (result is None):
            raise TypeError(f"the schedule of {name} returned {type(result).__name__}. It must return a number.")
        called[id(value)] = resolve(name, clean(name, result), steps, called)
    return called[id(value)]


def take_apart(values: Iterable[Any], floats: list[float]) -> tuple[Any, ...]:
    """Append the run-time values to `floats`, in the tracer's order. Returns the rest, which a trace depends on."""
    form: list[Any] = []
    for value in values:
        if type(value) is float:
            floats.append(value)
            form.append(float)
        else:
            form.append(take_apart(value, floats) if type(value) is tuple else value)
    return tuple(form)


def _settings(values: dict[Group, dict[str, Any]]) -> Settings:
    varying = [(name, v) for own in values.values() for name, v in own.items() if isinstance(v, PerTensor)]
    inputs = {(index, name): array for name, v in varying for index, array in v.arrays.items()}
    split = list(inputs), [(name, classes(v)) for name, v in varying]
    return Settings(values, list(inputs.values()), list(inputs), split)


def classes(value: PerTensor) -> dict[int, int]:
    """Numbers the distinct values."""
    seen: dict[object, int] = {}
    return {index: seen.setdefault(_identity(item), len(seen)) for index, item in value.values.items()}


def _identity(value: Any) -> object:
    """Numbers by their text, as 0.0 equals -0.0 and True equals 1.0."""
    return tuple(map(_identity, value)) if type(value) is tuple else id(value) if callable(value) else repr(value)


def _is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic | type)


def _is_per_tensor(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_is_per_tensor, value))
    return type(value) is not float and (isinstance(value, Mapping) or (_is_array(value) and bool(value.shape)))


def _leaves(tree: Any, path: tuple[object, ...]) -> Iterator[tuple[str, Any]]:
    """As a parameter tree's, except that a tuple of numbers is one value."""
    if _is_array(tree) or not _is_per_tensor(tree) or len(path) > MAX_DEPTH:
        yield name_of(path), tree
    else:
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _leaves(child, (*path, key))
