"""Hyperparameters by name, for a rule that is already bound and may be wrapped."""

from collections.abc import Collection, Mapping
from typing import Any

from ..language.rule import Definition, Rule, as_rule, layers_of, suggest, title_of
from .hyper import hyperparameters_of


def full_names(name: str, known: Collection[str]) -> list[str]:
    """What `name` may stand for: itself if it is known, and otherwise that name in each wrapper."""
    return [name] if name in known else [full for full in known if full.endswith(f".{name}")]


def by_full_name(given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """`given` with the full name for each bare one that only one wrapper has. A value under the full name wins."""
    names = (matches[0] if len(matches := full_names(name, known)) == 1 else name for name in given)
    return {full: given.get(full, value) for full, value in zip(names, given.values(), strict=True)}


def unchecked(rule: Any) -> Rule:
    """As `as_rule`, but a hyperparameter that has no default may still be given later."""
    return Rule(rule, rule.defaults, None) if isinstance(rule, Definition) and not rule.wraps else as_rule(rule)


def with_values(rule: Any, given: Mapping[str, Any]) -> Rule:
    """`rule` with other values. A wrapper's may go by its bare name if only it has that, but its full name wins."""
    rule = unchecked(rule)
    layers, values = layers_of(rule), hyperparameters_of(rule)
    for name, value in given.items():
        matches = full_names(name, values)
        if len(matches) != 1:
            raise TypeError(f"{title_of(layers)} has no hyperparameter {name!r}. {suggest(name, matches or values)}")
        values[matches[0]] = given.get(matches[0], value)
    inner: list[Rule] = []
    for layer in layers[::-1]:
        inner = [layer.definition(*inner, **{name: values[layer.prefix + name] for name in layer.hyper})]
    return inner[0]
