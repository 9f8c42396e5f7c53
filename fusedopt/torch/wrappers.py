"""What frameworks do to an optimizer: stand another object in for it, or make a new one from its groups."""

import functools
import inspect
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
    """A group's `"params"`, which also hands its optimizer's options to one that is made from the group.

    They cannot be keys of the group: they are not saved, and a flattened checkpoint must have each of those.
    """

    def __init__(self, params: Iterable[Any] = (), options: dict[str, Any] | None = None) -> None:
        super().__init__(params)
        self.options = options or {}

    def __reduce__(self) -> Any:
        """In the one form that `torch.load` takes by default, for scripts that save `param_groups` themselves."""
        return ParamsWithOptions, (list(self), self.options)


torch.serialization.add_safe_globals([ParamsWithOptions])


def inherits_options(init: Method) -> Method:
    """For a constructor, whose keyword-only arguments are the options. One that is given wins."""
    defaults = {p.name: p.default for p in inspect.signature(init).parameters.values() if p.kind == p.KEYWORD_ONLY}

    @functools.wraps(init)
    def call(self: Any, params: Any, *args: Any, **kwargs: Any) -> None:
        params = list(params) if isinstance(params, Iterator) else params
        for group in params if isinstance(params, Sequence) else ():
            if isinstance(group, dict) and isinstance(group.get("params"), ParamsWithOptions):
                kwargs = group["params"].options | kwargs
        self._given_options = {
            name: kwargs[name] for name, usual in defaults.items() if kwargs.get(name, usual) != usual
        }
        init(self, params, *args, **kwargs)

    return cast(Method, call)


def hand_on(options: dict[str, Any], group: dict[str, Any]) -> None:
    if options:
        group["params"] = ParamsWithOptions(group["params"], options)
