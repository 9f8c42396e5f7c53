"""Groups for an optimizer that has no one rule: each group names its own, or patterns give each parameter one."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..language import Expr, State, rule
from ..language.rule import Rule, suggest
from ..runtime.hyper import by_pattern, hyperparameters_of
from ..runtime.keywords import full_names, unchecked, with_values

_NO_RULE = (
    'the optimizer has no rule of its own, so each group needs a "rule". Pass a rule, as in '
    "Optimizer(params, fusedopt.rules.adamw), a dict of patterns to rules, or the groups that param_groups makes."
)


@rule
def no_rule(p: Expr, g: Expr, s: State, *, lr: float = 1e-3, momentum: float = 0.9) -> Expr:
    """The rule of such an optimizer. Schedulers look for these two names in its `defaults`. Pickles name it."""
    raise ValueError(_NO_RULE)


def params_and_rule(params: Any, rules: Any, hyper: Mapping[str, Any]) -> tuple[Any, Rule]:
    """An optimizer's parameters and its own rule. If it has none, each keyword goes to every rule that takes it."""
    if rules is not None and not isinstance(rules, Mapping):
        return params, with_values(rules, hyper)
    if isinstance(params, torch.Tensor | torch.nn.Module | set):
        raise TypeError(f"pass named_parameters() or a list of groups, not a {type(params).__name__}.")
    groups = list(params)
    groups = groups if groups and all(isinstance(group, dict) for group in groups) else [{"params": groups}]
    groups = groups if rules is None else _split(groups, rules)
    if not all("rule" in group for group in groups):
        raise TypeError(_NO_RULE)
    known = [hyperparameters_of(unchecked(group["rule"])) for group in groups]
    for name in (name for name in hyper if not any(full_names(name, own) for own in known)):
        advice = suggest(name, dict.fromkeys(itertools.chain(*known)))
        raise TypeError(f"none of the rules has a hyperparameter {name!r}. {advice}")
    for group, own in zip(groups, known, strict=True):
        group["rule"] = with_values(group["rule"], {name: hyper[name] for name in hyper if full_names(name, own)})
    first = hyperparameters_of(groups[0]["rule"]) | groups[0] if groups else {}
    return groups, no_rule(**{name: first[name] for name in no_rule.defaults if name in first})


def is_taken(name: str, params: Any, rules: Any) -> bool:
    """Whether a keyword of that name would go to a rule."""
    if rules is None:
        groups = params if isinstance(params, list | tuple) else ()
        rules = {i: group["rule"] for i, group in enumerate(groups) if isinstance(group, dict) and "rule" in group}
    each = rules.values() if isinstance(rules, Mapping) else [rules]
    return any(full_names(name, hyperparameters_of(unchecked(own))) for own in each)


def _split(groups: list[dict[str, Any]], rules: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Cut each group that has no rule into one for each pattern, with the group's other keys."""
    entries = [(i, *entry) for i, group in enumerate(groups) for entry in _named(group)]
    names = [str(index) if name is None else name for index, (_, name, _) in enumerate(entries)]
    ruled = [index for index, (i, _, _) in enumerate(entries) if "rule" not in groups[i]]
    parts: list[list[dict[str, Any]]] = [[group] if "rule" in group else [] for group in groups]
    for pattern, members in zip(rules, by_pattern(list(rules), [names[index] for index in ruled]), strict=True):
        if not members and pattern != "*":
            raise ValueError(f"earlier patterns take all that {pattern!r} matches. The first match wins: put it first.")
        for i, own in itertools.groupby((entries[ruled[member]] for member in members), lambda entry: entry[0]):
            keys = {key: value for key, value in groups[i].items() if key != "param_names"}
            label = pattern if len(groups) == 1 else f"{keys.get('name', i)}/{pattern}"
            listed = [param if name is None else (name, param) for _, name, param in own]
            parts[i].append(keys | {"params": listed, "name": label, "rule": rules[pattern]})
    return list(itertools.chain(*parts))


def _named(group: dict[str, Any]) -> Iterable[tuple[str | None, Any]]:
    params = group["params"]
    if isinstance(params, set):
        raise TypeError("a group's parameters must have an order, which a set lacks. Pass a list.")
    if not isinstance(params, list):
        params = group["params"] = [params] if isinstance(params, torch.Tensor) else list(params)
    names = group.get("param_names") or [None] * len(params)
    return [own if isinstance(own, tuple) else (name, own) for name, own in zip(names, params, strict=True)]
