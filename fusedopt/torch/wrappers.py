"""What frameworks do to an optimizer: stand another object in for it, or make a new one from its groups."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch

Method = TypeVar("Method", bound=Callable[..., Any])


def original_of(optimizer: Any) -> Any:
    """Lightning's wrappers take the optimizer's class, and forward reads of attributes to it, but not writes."""
    return optimizer._original() or optimizer


def on_original(method: Method) -> Method:
    """For a method that sets attributes."""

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


class ParamsWithOptions(list[Any]):
    """A group's `"params"`, which knows its optimizer, so that one rebuilt from the group can take the same options.

    Stored pickles name this class, and give it the options too.
    """

    def __init__(self, params: Iterable[Any] = (), _: object = None) -> None:
        super().__init__(params)
        self.owner: Callable[[], Any] = lambda: None

    def __reduce__(self) -> Any:
        """In the one form that `torch.load` takes by default, for scripts that save `param_groups` themselves."""
        return ParamsWithOptions, (list(self),)


torch.serialization.add_safe_globals([ParamsWithOptions])


def inherits_options(init: Method) -> Method:
    """For a constructor, whose keyword-only arguments are the options. One that is given wins."""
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

    return cast(Method, call)


def _rebuilt_by(optimizer: Any, groups: Any) -> Any:
    """The optimizer whose very groups these are, if `optimizer` is of its class or of a user's subclass of that."""
    first = groups[0] if isinstance(groups, Sequence) and groups else None
    params = first.get("params") if isinstance(first, dict) else None
    owner = params.owner() if isinstance(params, ParamsWithOptions) else None
    if owner is None or not set(map(id, groups)) <= set(map(id, owner.param_groups)):
        return None
    # All of our classes are subclasses of `Optimizer`, and each has a `_rule` object of its own.
    is_alike = getattr(optimizer, "_rule", None) is getattr(owner, "_rule", None)
    return owner if is_alike and isinstance(optimizer, type(owner)) else None


def hand_on(optimizer: Any, group: dict[str, Any]) -> None:
    """Mark a group as the optimizer's, if that has options to hand on."""
    if optimizer._given_options:
        group["params"] = ParamsWithOptions(group["params"])
        group["params"].owner = weakref.ref(optimizer)
