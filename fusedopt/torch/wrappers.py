"""Lets frameworks wrap an optimizer in another object, or make a new one from its groups."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch

Method = TypeVar("Method", bound=Callable[..., Any])

_WITH_OPTIONS = weakref.WeakValueDictionary[int, Any]()  # the living optimizers that were given options, by `id`


def original_of(optimizer: Any) -> Any:
    """The optimizer behind a wrapper. Lightning's take its class and forward reads of attributes, but not writes."""
    return optimizer._original() or optimizer


def on_original(method: Method) -> Method:
    """Make a method that sets attributes run on the optimizer itself, even if it is called on a wrapper."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return method(original_of(self), *args, **kwargs)

    return cast(Method, call)


class KeptByOriginal:
    """An attribute that the optimizer gets even if it is set on a wrapper."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, _: type) -> Any:
        if optimizer is None or self._name not in (own := vars(original_of(optimizer))):
            raise AttributeError(self._name)
        return own[self._name]

    def __set__(self, optimizer: Any, value: Any) -> None:
        vars(original_of(optimizer))[self._name] = value

    def __delete__(self, optimizer: Any) -> None:
        vars(original_of(optimizer)).pop(self._name, None)


def ParamsWithOptions(params: Iterable[Any], options: object = None) -> list[Any]:
    """Reads a group's `"params"` from the pickles of earlier releases, which name this."""
    return list(params)


torch.serialization.add_safe_globals([ParamsWithOptions])


def inherits_options(init: Method) -> Method:
    """Make a constructor that gets another optimizer's groups take that one's options, unless it is given its own.

    The options are its keyword-only arguments.
    """
    defaults = {p.name: p.default for p in inspect.signature(init).parameters.values() if p.kind == p.KEYWORD_ONLY}

    @functools.wraps(init)
    def call(self: Any, params: Any, *args: Any, **kwargs: Any) -> None:
        params = list(params) if isinstance(params, Iterator) else params
        if original := _rebuilt_by(self, params):
            kwargs = original._given_options | kwargs
        kwargs |= {name: own for name, own in getattr(self, "_default_options", {}).items() if kwargs.get(name) is None}
        self._given_options = {
            name: kwargs[name] for name, usual in defaults.items() if kwargs.get(name, usual) != usual
        }
        init(self, params, *args, **kwargs)
        offer_options(self)

    return cast(Method, call)


def offer_options(optimizer: Any) -> None:
    """Let an optimizer that is later made from this one's groups find it."""
    if optimizer._given_options:
        _WITH_OPTIONS[id(optimizer)] = optimizer


def _rebuilt_by(optimizer: Any, groups: Any) -> Any:
    """The newest optimizer whose very groups these are, if `optimizer` is of its class or of a user's subclass."""
    if not (isinstance(groups, Sequence) and groups and isinstance(groups[0], dict)):
        return None
    # All of our classes are subclasses of `Optimizer`, and each has a `_rule` object of its own.
    ids, rule = set(map(id, groups)), getattr(optimizer, "_rule", None)
    for owner in reversed(list(_WITH_OPTIONS.values())):
        is_alike = isinstance(optimizer, type(owner)) and getattr(owner, "_rule", None) is rule
        if is_alike and ids.issubset(map(id, owner.param_groups)):
            return owner
    return None
