"""Makes an optimizer class of a rule, for the tools that make the optimizer themselves."""

import copyreg
import inspect
import uuid
import weakref
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any, ClassVar, TypeAlias, TypeVar, cast

import torch
from torch.optim.optimizer import ParamsT

from ..language.rule import Rule, layers_of
from ..runtime.hyper import hyperparameters_of
from ..runtime.keywords import full_names, unchecked
from .optimizer import Optimizer

T = TypeVar("T")
Hyper: TypeAlias = T | Mapping[str, T] | Callable[[int], T] | torch.Tensor  # a value, patterns, a schedule or a tensor

_ARGUMENTS = inspect.signature(Optimizer.__init__).parameters
OPTIONS = [argument for argument in _ARGUMENTS.values() if argument.kind == Parameter.KEYWORD_ONLY]
_MADE: "weakref.WeakValueDictionary[str, type[RuleClass]]" = weakref.WeakValueDictionary()


class RuleClass(Optimizer):
    """The base of `class Lion(RuleClass, rule=lion)`. Further keywords there are the class's defaults for options.

    Such a class gets a constructor whose signature lists all that it takes, as configuration tools read that.
    """

    _rule: ClassVar[Rule]
    _default_options: ClassVar[Mapping[str, Any]]

    def __init_subclass__(cls, rule: Any = None, **defaults: Any) -> None:
        if rule is None:  # a user's subclass
            return super().__init_subclass__(**defaults)
        super().__init_subclass__()
        cls._rule, cls._default_options = unchecked(rule), defaults

        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            super(cls, self).__init__(*args, **kwargs)

        own = {argument.name: argument for argument in cls._own_arguments()}
        options = [o.replace(default=defaults.get(o.name, o.default)) for o in OPTIONS if o.name not in own]
        arguments = sorted([*own.values(), *options], key=lambda argument: argument.kind)
        vars(__init__)["__signature__"] = inspect.Signature(arguments, return_annotation=None)
        __init__.__qualname__ = f"{cls.__qualname__}.__init__"
        cls.__init__, cls.__doc__ = __init__, cls.__doc__ or cls._described()  # type: ignore[method-assign]

    def __init__(self, params: ParamsT, *lr: Any, **keywords: Any) -> None:
        if len(lr) > 1 or (lr and "lr" in keywords):
            raise TypeError(f"{type(self).__name__} takes the parameters, then lr, and all else by keyword.")
        super().__init__(params, self._rule, **keywords, **({"lr": lr[0]} if lr else {}))

    @classmethod
    def _own_arguments(cls) -> list[Parameter]:
        """The constructor's arguments but for the options. A wrapper's go by their bare names, if those are free."""
        hyper, types = hyperparameters_of(cls._rule), dict[str, Any]()
        for layer in layers_of(cls._rule):
            for name, argument in inspect.signature(layer.definition).parameters.items():
                is_typed = argument.annotation is not Parameter.empty and not isinstance(argument.annotation, str)
                types[layer.prefix + name] = cast(Any, Hyper)[argument.annotation] if is_typed else Parameter.empty
        own = []
        for name in dict.fromkeys(full.rpartition(".")[2] for full in hyper):
            if len(matches := full_names(name, hyper)) == 1 and name not in _ARGUMENTS:
                kind = Parameter.POSITIONAL_OR_KEYWORD if name == "lr" else Parameter.KEYWORD_ONLY
                own.append(Parameter(name, kind, default=hyper[matches[0]], annotation=types[matches[0]]))
        rest = [_ARGUMENTS["hyper"]] if len(own) < len(hyper) else []
        return [_ARGUMENTS["self"], _ARGUMENTS["params"], *own, *rest]

    @classmethod
    def _described(cls) -> str | None:
        return layers_of(cls._rule)[-1].definition.__doc__


class _Nameless(type):
    """The type of the classes that `as_class` makes. pickle cannot find them by name, so it stores their rule."""


def as_class(rule: Any) -> type[RuleClass]:
    """A subclass of `Optimizer` for `rule`, which takes `(params, lr, **hyperparameters and options)`.

    The class and its instances can be pickled if the rule can.
    """
    return _class_for(rule, uuid.uuid4().hex)


def _class_for(rule: Any, token: str) -> type[RuleClass]:
    """The class for a token, made if need be, so that an optimizer's copy has its class. Pickles name this."""
    if (known := _MADE.get(token)) is not None:
        return known
    bound = unchecked(rule)
    name = "".join(layer.definition.name.title().replace("_", "") for layer in layers_of(bound))
    made: Any = _Nameless(name, (RuleClass,), {"_made_from": (rule, token)}, rule=bound)
    return _MADE.setdefault(token, made)


def _reduce(cls: type) -> Any:
    """How to pickle such a class. A user's subclass is found by its name, as usual."""
    return (_class_for, vars(cls)["_made_from"]) if "_made_from" in vars(cls) else cls.__qualname__


copyreg.pickle(_Nameless, _reduce)
