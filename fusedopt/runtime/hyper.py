"""Reads the hyperparameters that users give, and flattens them into the plain values that a step takes."""

import contextlib
import fnmatch
import functools
import itertools
import math
import numbers
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from ..language.containers import builtin
from ..language.rule import Rule, as_rule, count_names, layers_of, saved_layers, suggest, title_of
from ..language.trace import Input
from ..trees import MAX_DEPTH, flatten
from .tensors import Tensor

_HOW_TO_NAME = (
    "To give the parameters names, pass a dict of arrays or, in torch, model.named_parameters(). Under Hugging Face's "
    'Trainer, add "params": model.named_parameters() to the dict in optimizer_cls_and_kwargs.'
)

# Gives the present value of a schedule or an array of one number, from its name, itself, and its place in `floats`.
Read = Callable[[str, Any, int], Any]


class UnknownName(KeyError, ValueError):
    """Raised for a name that does not exist. A mapping must raise a `KeyError`, and a call a `ValueError`."""

    __str__ = ValueError.__str__


def hyperparameters_of(rule: Any) -> dict[str, Any]:
    """The values of a rule and its wrappers, from the inside out, by their full names."""
    return {
        layer.prefix + name: value for layer in layers_of(as_rule(rule))[::-1] for name, value in layer.hyper.items()
    }


class Values:
    """One set of hyperparameters, flattened: the numbers that kernels get at run time, and the rest."""

    __slots__ = ("_places", "floats", "form", "named", "prepared", "varying")

    def __init__(self, given: Mapping[str, Any], read: Read | None = None) -> None:
        """Without `read`, schedules and arrays of one number stay in `named`, and their names go in `varying`."""
        self.floats: list[float] = []  # in the tracer's order
        self.form: tuple[Any, ...] = ()  # all but the numbers, which is what a trace depends on
        self.varying: list[str] = []
        self.prepared: dict[Any, tuple[float, Any]] = {}  # by path: a gradient scale, and the math that needs no count
        self._places: dict[str, int] = {}  # in `floats`, of each name's last number
        self.named = {name: self._flatten(name, value, read) for name, value in given.items()}

    def changed(self, changes: dict[str, Any]) -> "Values":
        """A copy with those changes. It is quick if they only replace floats, as a scheduler does."""
        new = object.__new__(Values)
        new.named, new.floats, new.prepared = self.named | changes, self.floats[:], {}
        new.form, new.varying, new._places = self.form, self.varying, self._places
        for name in changes:
            value = changes[name]
            if type(value) is not float or value != value or type(self.named.get(name)) is not float:
                return Values(new.named)
            new.floats[self._places[name]] = value
        return new

    def _flatten(self, name: str, value: Any, read: Read | None) -> Any:
        if type(value) is float and value == value:
            self._places[name] = len(self.floats)
            self.floats.append(value)
            self.form += (float,)
            return value
        if value is None or isinstance(value, (bool, str, Input)):
            self.form += (value,)
            return value
        if isinstance(value, (tuple, list)):
            self.form += ((len(value),),)
            return tuple([self._flatten(name, item, read) for item in value])
        if callable(value) or (_is_array(value) and not is_per_tensor(value)):
            self.varying.append(name)
            return self._flatten(name, read(name, value, len(self.floats)), read) if read else value
        if not (isinstance(value, numbers.Real) or (isinstance(value, np.generic) and value.dtype.kind in "bV")):
            raise TypeError(
                f"{name} cannot be of type {type(value).__name__}. Give a number, a tuple, a bool, a string, None, "
                "a schedule, an array, or a dict of those by parameter name."
            )
        if value != value:
            raise ValueError(f"{name} is NaN. Give it a number.")
        return self._flatten(name, bool(value) if isinstance(value, np.bool_) else float(value), read)


class Group:
    """Tensors that share a rule and its hyperparameters."""

    def __init__(self, label: str, rule: Rule, indices: Sequence[int]) -> None:
        self.label, self.indices, self.layers = label, indices, layers_of(rule)
        self.rule = tuple([layer.definition for layer in self.layers])  # equal for groups that differ only in values
        self.title, self.defaults = title_of(self.layers), hyperparameters_of(rule)
        self.count_names = count_names(self.layers)  # the outermost wrapper's first
        self.saved_title = title_of(saved_layers(self.layers))
        usual = {layer.prefix + n: value for layer in self.layers for n, value in layer.definition.defaults.items()}
        self.tuples = {name for name, value in usual.items() if isinstance(value, tuple | list)}
        self.given: dict[str, Any] = dict.fromkeys(self.defaults, ...)  # a frozen copy of the values last read


@dataclass(slots=True)
class Settings:
    """All groups' hyperparameters at one moment. It never changes."""

    values: list[Values]  # one for each group, or several if they differ by tensor
    spans: dict[Group, range]  # each group's places in `values`
    which: list[int]  # each tensor's place in `values`. It is the same list for as long as it is equal.
    inputs: tuple[str, ...]  # the names of the arrays that kernels read
    arrays: list[Any]  # for each of those names, each tensor's array or None
    varies: bool  # whether any is a schedule or an array of one number


class Hyperparameters:
    """Turns the dicts in which users keep each group's hyperparameters into `Settings`."""

    def __init__(self, groups: Sequence[Group], tensors: list[Tensor]) -> None:
        self._groups, self._tensors = groups, tensors
        self._matches = functools.lru_cache(64)(functools.partial(first_matches, names=[t.name for t in tensors]))
        self.settings = self._resolve({group: {} for group in groups}, [])

    def read(self, dicts: Sequence[Mapping[str, Any]], keep: bool = True) -> Settings:
        """The settings for those dicts. With `keep`, and if all are good, they become `settings`."""
        changes: dict[Group, dict[str, Any]] = {}
        old, only_floats, by_tensor = self.settings, True, False
        for i, group in enumerate(self._groups):
            own, given = dicts[i], group.given
            for name, default in group.defaults.items():
                if (value := own.get(name, default)) is (before := given[name]):
                    continue
                if type(value) is not float or type(before) is not float:
                    if alike(value := _frozen(name, builtin(value, default)), before):  # a list may change in place
                        continue
                    only_floats, by_tensor = False, by_tensor or is_per_tensor((value, before))
                changes.setdefault(group, {})[name] = value
        if not changes:
            return old
        if by_tensor:
            new = self._resolve({group: group.given | changes.get(group, {}) for group in self._groups}, old.which)
        else:
            values = old.values[:]
            for group in changes:
                for i in old.spans[group]:
                    values[i] = values[i].changed(changes[group])
            varies = old.varies if only_floats else any(each.varying for each in values)
            new = Settings(values, old.spans, old.which, old.inputs, old.arrays, varies)
        if keep:
            self.settings = new
            for group in changes:
                group.given = group.given | changes[group]
        return new

    def changed(self, changes: Mapping[str, Any], groups: Sequence[Group] | None = None) -> list[dict[str, Any]]:
        """Each group's dict, with `changes` in those of `groups` that have the name."""
        dicts = {group: dict(group.given) for group in self._groups}
        for name, value in changes.items():
            for group in having(name, groups or self._groups):
                dicts[group][name] = value
        return list(dicts.values())

    def _resolve(self, dicts: Mapping[Group, dict[str, Any]], old_which: list[int]) -> Settings:
        """Find each tensor's own values. The tensors of a group share a `Values` if theirs are equal."""
        values, spans, which = list[Values](), {}, [0] * len(self._tensors)
        inputs = defaultdict[str, list[Any]](lambda: [None] * len(which))
        for group, given in dicts.items():
            trees = {name: _tree(value, name in group.tuples) for name, value in given.items() if is_per_tensor(value)}
            columns = [self._by_tensor(name, tree, group, inputs) for name, tree in trees.items()]
            first, places = len(values), dict[object, int]()
            for index, *own in zip(group.indices, *columns, strict=True):
                which[index] = places.setdefault(_identity(tuple(own)) if own else (), len(values))
                if which[index] == len(values):
                    values.append(Values(given | dict(zip(trees, own, strict=True))))
            if not group.indices:  # its values are checked all the same
                values.append(Values(given | dict.fromkeys(trees)))
            spans[group] = range(first, len(values))
        arrays, varies = [*itertools.chain(*inputs.values())], any(each.varying for each in values)
        return Settings(values, spans, old_which if old_which == which else which, tuple(inputs), arrays, varies)

    def _by_tensor(self, name: str, tree: dict[str, Any], group: Group, inputs: Mapping[str, list[Any]]) -> list[Any]:
        """The value that a dict of patterns gives each of the group's tensors."""
        leaves, chosen, values = list(tree.values()), self._matches(tuple(tree), what=name), []
        for tensor in map(self._tensors.__getitem__, group.indices):
            if (i := chosen[tensor.index]) is None and not tensor.is_idle:
                raise ValueError(f'{name} has no value for "{tensor.name}". Add one, or "*" for all the others.')
            values.append(None if i is None else _with_inputs(name, leaves[i], tensor, inputs))
        return values


def _with_inputs(name: str, value: Any, tensor: Tensor, arrays: Mapping[str, list[Any]]) -> Any:
    """A tensor's value with an `Input` in place of each array that kernels read, which goes into `arrays`."""
    if isinstance(value, tuple) and is_per_tensor(value):
        return tuple([_with_inputs(f"{name}[{i}]", item, tensor, arrays) for i, item in enumerate(value)])
    if not _is_array(value) or not ((shape := tuple(value.shape)) == tensor.shard.shape or is_per_tensor(value)):
        return value
    arrays[name][tensor.index] = value
    return Input(name, dtype_name(value.dtype), None if shape == tensor.shard.shape else shape)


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


def by_pattern(patterns: Sequence[str], names: Sequence[str]) -> list[list[int]]:
    """For each key of a dict of rules, the indices of the names that it is the first to match."""
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f'the keys of a dict of rules are patterns such as "*.bias", but these are {list(patterns)}.')
    members: list[list[int]] = [[] for _ in patterns]
    for index, i in enumerate(first_matches(patterns, names, "the rules")):
        if i is None:
            raise ValueError(f'no pattern in the rules matches "{names[index]}". Add one, or end with "*".')
        members[i].append(index)
    return members


def having(name: str, groups: Sequence[Group]) -> list[Group]:
    """The groups that have a hyperparameter. There must be one."""
    found = [group for group in groups if name in group.given]
    if not found:
        known = dict.fromkeys(known for group in groups for known in group.given)
        raise UnknownName(f"there is no hyperparameter {name!r}. {suggest(str(name), known)}")
    return found


def _frozen(name: str, value: Any, depth: int = 0) -> Any:
    """A copy in containers that cannot change, or the value itself if it is so already."""
    if not isinstance(value, Mapping | tuple | list):
        return value
    if depth == MAX_DEPTH:
        raise ValueError(f"{name} is more than {MAX_DEPTH} levels deep. Does it contain itself?")
    if isinstance(value, Mapping):
        return MappingProxyType({key: _frozen(name, item, depth + 1) for key, item in value.items()})
    items = tuple([_frozen(name, item, depth + 1) for item in value])
    return value if type(value) is tuple and all(map(operator.is_, items, value)) else items


def alike(a: Any, b: Any) -> bool:
    """Whether two given values are the same. Arrays and schedules are compared by identity."""
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return alike(tuple(a.items()), tuple(b.items()))
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(alike, a, b))
    is_plain = isinstance(a, numbers.Real | str) and isinstance(b, numbers.Real | str)
    return a is b or (is_plain and a == b and isinstance(a, bool) == isinstance(b, bool))


def plain(hyper: Mapping[str, Any]) -> dict[str, Any]:
    """The hyperparameters that a checkpoint can hold: those with no schedule or array, in Python's own types."""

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
        with contextlib.suppress(TypeError, ValueError):
            values[name] = {n: copied(v) for n, v in _tree(value).items()} if is_per_tensor(value) else copied(value)
    return values


def dtype_name(dtype: Any) -> str:
    """The name of one of NumPy's or torch's dtypes."""
    return str(dtype).removeprefix("torch.")


def _identity(value: Any) -> object:
    """A key for a value. Numbers go by their text, as 0.0 equals -0.0 and True equals 1.0."""
    if type(value) is tuple:
        return tuple(map(_identity, value))
    return id(value) if callable(value) or _is_array(value) else repr(value)


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic | type)


def is_per_tensor(value: Any) -> bool:
    """Whether a value differs by tensor: it is or holds a dict, a mask, or an array of other than one number."""
    if isinstance(value, (tuple, list)):
        return any(map(is_per_tensor, value))
    if type(value) is float:
        return False
    if not _is_array(value):
        return isinstance(value, Mapping)
    return math.prod(value.shape) != 1 or (len(value.shape) > 0 and dtype_name(value.dtype) == "bool")


def _tree(value: Any, is_tuple: bool = False) -> dict[str, Any]:
    """A per-tensor value by pattern. A tree's leaves are named as parameters are, but a tuple of numbers is a leaf."""
    is_leaf = functools.partial(_is_one_value, is_tuple=is_tuple)
    return {"*": value} if is_leaf(value) else flatten(value, is_leaf)


def _is_one_value(value: Any, is_tuple: bool) -> bool:
    """Whether it is a leaf. A tuple of arrays is one only if the hyperparameter `is_tuple`, as `betas` is."""
    if is_tuple and isinstance(value, tuple):
        return all(_is_array(item) or not is_per_tensor(item) for item in value)
    return _is_array(value) or not is_per_tensor(value)
