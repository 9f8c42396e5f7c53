"""Hyperparameters: what users may give, and the plain values that a step gets from them."""

import contextlib
import fnmatch
import functools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from ..backends.protocol import Unusable
from ..language.containers import builtin
from ..language.rule import Rule, as_rule, layers_of, suggest, title_of
from ..language.trace import PerElement
from ..trees import MAX_DEPTH, name_of
from .tensors import Tensor

_HOW_TO_NAME = (
    "To give the parameters names, pass a dict of arrays or, in torch, model.named_parameters(). Under Hugging Face's "
    'Trainer, add "params": model.named_parameters() to the dict in optimizer_cls_and_kwargs.'
)


class UnknownName(KeyError, ValueError):
    """A `ValueError` for a bad argument, and a `KeyError` for a mapping."""

    __str__ = ValueError.__str__


def hyperparameters_of(rule: Any) -> dict[str, Any]:
    """Of a rule and its wrappers, from the inside out, by their full names."""
    return {
        layer.prefix + name: value for layer in layers_of(as_rule(rule))[::-1] for name, value in layer.hyper.items()
    }


class Group:
    """Tensors that share a rule and its hyperparameters."""

    def __init__(self, label: str, rule: Rule, tensors: list[Tensor], given: Mapping[str, Any] | None = None) -> None:
        """`given` has values in place of the rule's own."""
        self.label, self.tensors, self.layers = label, tensors, layers_of(rule)
        self.rule = tuple([layer.definition for layer in self.layers])  # equal for groups that differ only in values
        self.title = title_of(self.layers)
        self.absent: list[str] = []  # parameters that are not tensors yet, but that a pattern may name
        self.given = {name: _frozen(name, v) for name, v in (hyperparameters_of(rule) | dict(given or {})).items()}


def grouped(rule: Any, tensors: list[Tensor]) -> list[Group]:
    """`rule` is one for all tensors, or a dict of patterns to rules."""
    rules = rule if isinstance(rule, Mapping) else {"*": rule}
    if not all(isinstance(pattern, str) for pattern in rules):
        raise TypeError(f'the keys of a dict of rules are patterns such as "*.bias", but these are {list(rules)}.')
    members: list[list[Tensor]] = [[] for _ in rules]
    for tensor, i in zip(tensors, first_matches(list(rules), [t.name for t in tensors], "the rules"), strict=True):
        if i is None:
            raise ValueError(f'no pattern in the rules matches "{tensor.name}". Add one, or end with "*".')
        members[i].append(tensor)
        tensor.group = i
    return [Group(pattern, as_rule(rules[pattern]), own) for pattern, own in zip(rules, members, strict=True)]


Changes = Mapping[Group, Mapping[str, Any]]
Inputs = tuple[tuple[int, str], ...]  # the tensor and the name of each hyperparameter that is an array


class Values(NamedTuple):
    """The hyperparameters that some tensors of a group share."""

    named: dict[str, Any]  # floats, static values, schedules, tuples of those, or `PerElement`
    floats: list[float]  # those that a kernel gets at run time, in the tracer's order
    form: tuple[Any, ...]  # the rest, which a trace depends on
    schedules: list[str]  # the names of those that have one, and so are not in `floats` until a step resolves them
    prepared: dict[Any, tuple[float, Any]]  # by path: a gradient scale, and what `Path.prepare` made with it


def values_of(named: dict[str, Any]) -> Values:
    floats: list[float] = []
    form = _take_apart(named.values(), floats)
    return Values(named, floats, form, [n for n, v in named.items() if type(v) is not float and _is_scheduled(v)], {})


class Settings(NamedTuple):
    """All groups' hyperparameters at one moment."""

    values: list[Values]
    has_schedules: bool
    rows: list[int]  # which of `values` each tensor has. It is the same list for as long as it is equal.
    spans: dict[Group, range]  # which are each group's
    varying: set[str]  # the names that differ by tensor in some group
    arrays: list[Any]  # the values for each element
    inputs: Inputs  # whose each of those is


def first_matches(patterns: Sequence[str], names: Sequence[str], what: str) -> list[int | None]:
    """For each name, the first pattern that is that name or matches it. Each pattern must match something."""
    found: dict[str, int | None] = dict.fromkeys(names)
    for i, pattern in enumerate(patterns):
        matches = [pattern] if pattern in found else [n for n in names if fnmatch.fnmatchcase(n, pattern)]
        if not matches:
            is_unnamed = all(name.partition("/")[0].isdecimal() for name in names)
            advice = suggest(pattern, names) + f" {_HOW_TO_NAME}" * is_unnamed
            raise ValueError(f"{pattern!r} in {what} matches no parameter. {advice}")
        found.update((name, i) for name in matches if found[name] is None)
    return list(found.values())


class Hyperparameters:
    def __init__(self, groups: list[Group], tensors: list[Tensor]) -> None:
        self._groups, self._count = groups, len(tensors)
        self._names = [tensor.name for tensor in tensors] + [name for group in groups for name in group.absent]
        self.settings = self._settings({})

    def changed(self, changes: Mapping[str, Any]) -> Settings:
        """The settings with `changes` in each group that has the name. Nothing is kept."""
        return self.changed_by_group(_by_group(changes, self._groups))

    def changed_by_group(self, changes: Changes) -> Settings:
        before, values = self.settings, self.settings.values.copy()
        has_schedules = before.has_schedules
        for group, own in changes.items():
            if not before.varying.isdisjoint(own) or any(map(is_per_tensor, own.values())):
                after = self._settings(changes)
                return after._replace(rows=before.rows) if after.rows == before.rows else after
            cleaned = {name: clean(name, value) for name, value in own.items()}
            for row in before.spans[group]:
                values[row] = values_of(values[row].named | cleaned)
                has_schedules |= bool(values[row].schedules)
        return Settings(values, has_schedules, *before[2:])

    def set(self, changes: Mapping[str, Any], groups: Sequence[Group]) -> None:
        self.set_by_group(_by_group(changes, groups))

    def set_by_group(self, changes: Changes) -> None:
        changes = {group: {name: _frozen(name, v) for name, v in own.items()} for group, own in changes.items()}
        self.settings = self.changed_by_group(changes)
        for group, own in changes.items():
            group.given.update(own)

    def _settings(self, changes: Changes) -> Settings:
        values, rows, spans, varying = list[Values](), [0] * self._count, {}, set[str]()
        arrays: dict[tuple[int, str], Any] = {}
        matches = functools.cache(lambda patterns, name: first_matches(patterns, self._names, name))
        for group in self._groups:
            given, first = group.given | dict(changes.get(group, {})), len(values)
            trees = {name: _by_pattern(value) for name, value in given.items() if is_per_tensor(value)}
            shared = {name: None if name in trees else clean(name, value) for name, value in given.items()}
            chosen = {name: (list(tree.values()), matches(tuple(tree), name)) for name, tree in trees.items()}
            varying.update(trees)
            distinct: dict[object, int] = {}
            for tensor in group.tensors:
                own = {name: _pick(name, tensor, *pair, arrays) for name, pair in chosen.items()}
                rows[tensor.index] = distinct.setdefault(_identity(tuple(own.values())), len(values))
                if rows[tensor.index] == len(values):
                    values.append(values_of(shared | own))
            spans[group] = range(first, len(values))
        has_schedules = any(own.schedules for own in values)
        return Settings(values, has_schedules, rows, spans, varying, list(arrays.values()), tuple(arrays))


def _pick(name: str, tensor: Tensor, given: list[Any], chosen: list[int | None], arrays: dict[Any, Any]) -> Any:
    """The tensor's value. One for each element is put in `arrays`."""
    if (i := chosen[tensor.index]) is None:
        raise ValueError(f'{name} has no value for "{tensor.name}". Add one, or "*" for all the others.')
    if not (_is_array(given[i]) and (given[i].shape or not tensor.shape)):
        return clean(name, given[i])
    try:
        view = tensor.backend.view(given[i])
    except Unusable as error:
        raise error.kind(f'{name} for "{tensor.name}" {error}') from None
    if view.shape != tensor.shape:
        raise ValueError(
            f'{name} for "{tensor.name}" has shape {view.shape} but the parameter has {tensor.shape}. '
            "Give an array of the parameter's shape, or a tree of them."
        )
    arrays[tensor.index, name] = given[i]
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
            split.setdefault(group, {})[name] = builtin(value, group.given[name])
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


class Held:
    """A number in a 0-d array, which is held by reference, as any array is. To the host it is a schedule."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __call__(self, steps: int) -> Any:
        return number_in(self.array)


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
            values[name] = {n: copied(v) for n, v in _leaves(value, ())} if is_per_tensor(value) else copied(value)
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
        return Held(value)
    if not isinstance(value, numbers.Real):
        raise TypeError(
            f"{name} cannot be of type {type(value).__name__}. Give a number, a tuple, a bool, a string, None, "
            "a schedule, an array, or a dict of those by parameter name."
        )
    if value != value:
        raise ValueError(f"{name} is NaN. Give it a number.")
    return float(value)


def _is_scheduled(value: Any) -> bool:
    return any(map(_is_scheduled, value)) if isinstance(value, tuple) else callable(value)


def resolve(name: str, value: Any, steps: int, called: dict[int, Any]) -> Any:
    """`value` with each schedule's value in its place. Through `called`, a schedule is asked once a step."""
    if isinstance(value, tuple):
        return tuple([resolve(name, item, steps, called) for item in value])
    if not callable(value):
        return value
    if id(value) not in called:
        result = value(steps)
        result = number_in(result) if _is_array(result) and not result.shape else result
        if callable(result) or is_per_tensor(result) or (result is None):
            raise TypeError(f"the schedule of {name} returned {type(result).__name__}. It must return a number.")
        called[id(value)] = resolve(name, clean(name, result), steps, called)
    return called[id(value)]


def _take_apart(values: Iterable[Any], floats: list[float]) -> tuple[Any, ...]:
    form: list[Any] = []
    for value in values:
        if type(value) is float:
            floats.append(value)
            form.append(float)
        else:
            form.append(_take_apart(value, floats) if type(value) is tuple else value)
    return tuple(form)


def _identity(value: Any) -> object:
    """Numbers by their text, as 0.0 equals -0.0 and True equals 1.0."""
    return tuple(map(_identity, value)) if type(value) is tuple else id(value) if callable(value) else repr(value)


def _is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic | type)


def is_per_tensor(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(is_per_tensor, value))
    return type(value) is not float and (isinstance(value, Mapping) or (_is_array(value) and bool(value.shape)))


def _by_pattern(value: Any) -> dict[str, Any]:
    return {"*": value} if _is_array(value) else dict(_leaves(value, ()))


def _leaves(tree: Any, path: tuple[object, ...]) -> Iterator[tuple[str, Any]]:
    """As a parameter tree's, except that a tuple of numbers is one value."""
    if _is_array(tree) or not is_per_tensor(tree) or len(path) > MAX_DEPTH:
        yield name_of(path), tree
    else:
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _leaves(child, (*path, key))
