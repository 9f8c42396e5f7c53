"""`as_class`: a rule as an optimizer class, for the tools that make the optimizer themselves."""

import copyreg
import inspect
import uuid
import weakref
from typing import Any

from torch.optim.optimizer import ParamsT

from ..language.rule import layers_of
from ..runtime.hyper import hyperparameters_of
from ..runtime.keywords import full_names, unchecked
from .optimizer import Optimizer

_MADE: "weakref.WeakValueDictionary[str, type[Optimizer]]" = weakref.WeakValueDictionary()


class _RuleClass(type):
    """pickle finds a class by its name, which these lack. A type of their own lets them be pickled by their rule."""


def as_class(rule: Any) -> type[Optimizer]:
    """A subclass of `Optimizer` for `rule`, which takes `(params, **hyperparameters and options)`.

    The class and its instances can be pickled if the rule can.
    """
    return _class_for(rule, uuid.uuid4().hex)


def _class_for(rule: Any, token: str) -> type[Optimizer]:
    """One token gives one class, so that a copy of an optimizer is of the same class as the original."""
    if (known := _MADE.get(token)) is not None:
        return known
    bound = unchecked(rule)

    def __init__(self: Optimizer, params: ParamsT, **keywords: Any) -> None:
        Optimizer.__init__(self, params, rule, **keywords)

    vars(__init__)["__signature__"] = _signature(hyperparameters_of(bound))
    layers = layers_of(bound)
    name = "".join(layer.definition.name.title().replace("_", "") for layer in layers)
    members = {"__init__": __init__, "__doc__": layers[-1].definition.__doc__, "_made_from": (rule, token)}
    made: Any = _RuleClass(name, (Optimizer,), members)
    return _MADE.setdefault(token, made)


def _signature(hyper: dict[str, Any]) -> inspect.Signature:
    """Configuration tools read it."""
    this, params, _, *options, more = inspect.signature(Optimizer.__init__).parameters.values()
    bare = {full.rpartition(".")[2]: full for full in hyper}
    own = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=hyper[matches[0]])
        for name in bare
        if len(matches := full_names(name, hyper)) == 1 and name not in (p.name for p in (this, params, *options, more))
    ]
    return inspect.Signature([this, params, *own, *options, more])


def _reduce(cls: type) -> Any:
    """A user's subclass is found by its name, as usual."""
    return (_class_for, vars(cls)["_made_from"]) if "_made_from" in vars(cls) else cls.__qualname__


copyreg.pickle(_RuleClass, _reduce)
