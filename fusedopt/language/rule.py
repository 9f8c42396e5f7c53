"""`@rule`, and the `Rule` that binding its hyperparameters gives."""

import difflib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import FunctionType, MappingProxyType
from typing import Any

from .containers import builtin
from .errors import Origin, rule_error


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    known = list(known)
    close = difflib.get_close_matches(name, known, n=3) or [k for k in known if k.endswith(f".{name}")]
    if close:
        return f"Did you mean {' or '.join(map(repr, close))}?"
    return f"There are: {', '.join(known[:12])}{', ...' if len(known) > 12 else ''}." if known else "There are none."


class Definition:
    """A rule or wrapper before its hyperparameters are bound. Call it to get a `Rule`."""

    # A wrapper that has no state, and always runs its inner rule. Checkpoints have no trace of it.
    shares_count = False

    def __init__(self, function: Callable[..., Any]) -> None:
        code = getattr(inspect.unwrap(function), "__code__", None)
        if not isinstance(function, FunctionType) or code is None:
            raise TypeError(f"fo.rule takes a function or a lambda, not {type(function).__name__}.")
        functools.update_wrapper(self, function)
        self.function = function
        self.name = "rule" if function.__name__ == "<lambda>" else function.__name__
        self.origin = Origin(code.co_filename, code.co_firstlineno)
        parameters = list(inspect.signature(function).parameters.values())
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise rule_error("a rule cannot take *args or **kwargs. Name each hyperparameter.", self.origin)
        positional = [p for p in parameters if p.kind != p.KEYWORD_ONLY and p.default is p.empty]
        if len(positional) not in (3, 4):
            raise rule_error(
                "a rule takes (p, g, s, *, hyperparameters), and a wrapper (p, g, s, inner, *, hyperparameters).",
                self.origin,
            )
        self.wraps = len(positional) == 4
        self.defaults = {p.name: p.default for p in parameters[len(positional) :]}
        self.__signature__ = inspect.Signature(parameters[3:])

    def __call__(self, /, *inner: "Rule", **hyper: Any) -> "Rule":
        if self.wraps and not inner and "inner" in hyper and "inner" not in self.defaults:
            inner = (hyper.pop("inner"),)
        if self.wraps and (len(inner) != 1 or not isinstance(inner[0], Rule | Definition)):
            raise TypeError(
                f"{self.name} is a wrapper: give it one inner rule, then hyperparameters by name, "
                f"as in {self.name}(adamw())."
            )
        if not self.wraps and inner:
            raise TypeError(f"{self.name} wraps no inner rule, and takes hyperparameters by name, as in lr=0.1.")
        for name in hyper.keys() - self.defaults.keys():
            raise TypeError(f"{self.name} has no hyperparameter {name!r}. {suggest(name, self.defaults)}")
        values = self.defaults | {name: builtin(value, self.defaults[name]) for name, value in hyper.items()}
        for name in (name for name, value in values.items() if value is inspect.Parameter.empty):
            raise TypeError(f"{self.name} needs a value for {name!r}, which has no default.")
        return Rule(self, MappingProxyType(values), as_rule(inner[0]) if inner else None)

    def __reduce__(self) -> str:
        # Pickled by name, as the function that it stands in for would be.
        return self.function.__qualname__

    def __repr__(self) -> str:
        return f"<{'wrapper' if self.wraps else 'rule'} {self.name}>"


@dataclass(frozen=True, eq=False, repr=False)
class Rule:
    """Update math with its hyperparameters bound, ready for an `Optimizer`."""

    _definition: Definition
    _hyper: Mapping[str, Any]
    _inner: "Rule | None"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(self._definition, **self._hyper), (self._inner,) if self._inner else ()

    def __repr__(self) -> str:
        arguments = [repr(self._inner)] if self._inner else []
        arguments += [f"{name}={value!r}" for name, value in self._hyper.items()]
        return f"{self._definition.name}({', '.join(arguments)})"


@dataclass(frozen=True)
class Layer:
    """One rule in a nest of wrappers."""

    name: str
    prefix: str  # of its hyperparameters and state: nothing for the innermost rule
    definition: Definition
    hyper: Mapping[str, Any]


def rule(function: Callable[..., Any]) -> Definition:
    """Make a rule of `function(p, g, s, *, hyper...)`, or a wrapper of `function(p, g, s, inner, *, hyper...)`."""
    return Definition(function)


def as_rule(value: object) -> Rule:
    if isinstance(value, Definition):
        return value()
    if not isinstance(value, Rule):
        advice = "Decorate the function with @fo.rule." if callable(value) else "Pass one such as fo.rules.adamw()."
        raise TypeError(f"expected a rule, not {type(value).__name__}. {advice}")
    return value


def layers_of(outermost: Rule) -> list[Layer]:
    """The nest from the outside in. Repeats are numbered from the inside, so wrapping a rule renames nothing."""
    nest = [outermost]
    while nest[-1]._inner is not None:
        nest.append(nest[-1]._inner)
    layers, seen = [], Counter[str]()
    for bound in reversed(nest):
        name = bound._definition.name
        seen[name] += bound._inner is not None
        name += f"_{seen[name]}" if seen[name] > 1 else ""
        layers.append(Layer(name, f"{name}." if bound._inner else "", bound._definition, bound._hyper))
    return layers[::-1]


def count_names(layers: list[Layer]) -> list[str]:
    """The key of each layer's count. A wrapper that `shares_count` has that of its inner rule."""
    return [saved_layers(layers[depth:])[0].prefix + "step" for depth in range(len(layers))]


def saved_layers(layers: list[Layer]) -> list[Layer]:
    """Those that a checkpoint depends on."""
    return [layer for layer in layers if not layer.definition.shares_count]


def title_of(layers: list[Layer]) -> str:
    """The nest without its hyperparameters, as in `ema(adamw)`."""
    return "(".join(layer.definition.name for layer in layers) + ")" * (len(layers) - 1)
