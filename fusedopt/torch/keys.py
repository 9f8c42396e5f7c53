"""The keys of a parameter group and the keywords of a step, read as hyperparameters."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from ..language.containers import builtin
from ..language.rule import as_rule, layers_of
from ..runtime.hyper import first_matches, hyperparameters_of
from ..runtime.keywords import by_full_name, full_names


def read_keys(group: dict[str, Any], hyper: Collection[str], others: Collection[str]) -> None:
    """Turn each bare name that one wrapper has into its key, and warn of a key that is unlikely to be the user's own.

    `hyper` are the names of the group's rule, and `others` the keys that it may hold anyway.
    """
    for key in [key for key in group if isinstance(key, str) and key not in hyper and key not in ("params", "rule")]:
        matches = full_names(key, hyper)
        if len(matches) == 1:
            group.setdefault(matches[0], group.pop(key))
        elif key not in others:
            meant = matches or [full for full in hyper if any(_is_typo(key, n) for n in (full, full.split(".")[-1]))]
            if meant or (key == "weight_decay" and group[key]):
                advice = f"Did you mean {' or '.join(map(repr, meant))}?" if meant else "Wrap it in decoupled_decay."
                warnings.warn(f"a group's {key!r} is ignored: the rule has no such key. {advice}", stacklevel=3)


def refuse_other_algorithm(group: Mapping[str, Any], rule: Any) -> None:
    """Raise if a Muon group has a key by which other libraries send it to another algorithm, such as AdamW."""
    name = layers_of(as_rule(group.get("rule", rule)))[-1].definition.name
    asks = {
        "use_muon": not group.get("use_muon", True),
        "is_muon": not group.get("is_muon", True),
        "use_adamw": group.get("use_adamw") is True,
        "algorithm": isinstance(algorithm := group.get("algorithm"), str) and "muon" not in algorithm.lower(),
    }
    for key in (key for key, is_asked in asks.items() if is_asked and "muon" in name):
        if key not in hyperparameters_of(group.get("rule", rule)):
            raise ValueError(
                f"a group says {key!r}: {group[key]!r}, but {name} would step it all the same. Give the group the rule "
                'that it should have, as in "rule": fusedopt.rules.adamw(lr=3e-4, betas=(0.9, 0.95)).'
            )


def follow_cycled_momentum(group: dict[str, Any], defaults: Mapping[str, Any]) -> None:
    """Pass the momentum that `OneCycleLR` or `CyclicLR` has set on to a group whose rule has the other name for it.

    They choose between `"betas"` and `"momentum"` once for all groups, and mark those with `"max_momentum"`.
    """
    hyper = hyperparameters_of(group["rule"])
    if "betas" in defaults and "betas" not in hyper and "momentum" in hyper:
        group["momentum"] = group["betas"][0]
    elif "betas" not in defaults and "betas" in hyper and "momentum" in defaults:
        group["betas"] = (group["momentum"], *group["betas"][1:])


def read_containers(group: dict[str, Any], rule: Any) -> None:
    """Turn a configuration library's containers, which are slow and which `torch.load` refuses, into Python's."""
    for name, usual in hyperparameters_of(group.get("rule", rule)).items():
        if name in group:
            group[name] = builtin(group[name], usual)


def _is_typo(a: str, b: str) -> bool:
    """Whether one letter was added, dropped, changed, or swapped with the next."""
    at = next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    x, y = a[at:], b[at:]
    return min(len(a), len(b)) > 1 and (x[1:] in (y, y[1:]) or x == y[1:] or x[1::-1] + x[2:] == y)


def check_overridden(defaults: Mapping[str, Any], groups: Sequence[Mapping[str, Any]]) -> None:
    """Warn of default patterns that no group uses, as under Trainer, whose groups all have a weight decay."""
    for name, patterns in defaults.items():
        if isinstance(patterns, Mapping) and not any(isinstance(group.get(name), Mapping) for group in groups):
            if not any("param_names" in group for group in groups):
                count = sum(len(group["params"]) for group in groups)
                first_matches(list(map(str, patterns)), list(map(str, range(count))), name)
            warnings.warn(f"every group has its own {name}, so {list(patterns)} apply to nothing.", stacklevel=3)


def names_of(groups: Sequence[Mapping[str, Any]], first: int) -> dict[int, list[str]]:
    """For each parameter's `id`, a name each time that it is listed: the user's, or its index in a checkpoint."""
    names: dict[int, list[str]] = {}
    taken: set[str] = set()
    for group in groups:
        given = group.get("param_names", ())
        for i, param in enumerate(group["params"]):
            name = str(given[i] if len(given) == len(group["params"]) else first + len(taken))
            while name in taken:
                name += f"#{len(taken)}"
            taken.add(name)
            names.setdefault(id(param), []).append(name)
    return names


def for_one_step(given: Mapping[str, Any], known: Collection[str], params: Mapping[str, Any]) -> dict[str, Any]:
    """`given` with full names, and with names in place of the parameters that key its dicts."""
    values = by_full_name(given, known).items()
    return {name: _by_name(name, value, params) if isinstance(value, Mapping) else value for name, value in values}


def _by_name(what: str, values: Mapping[Any, Any], params: Mapping[str, Any]) -> dict[Any, Any]:
    names = {id(param): name for name, param in params.items()}
    named = {}
    for key, value in values.items():
        if not isinstance(key, torch.Tensor):
            named[key] = value
        elif id(key) in names:
            named[names[id(key)]] = value
        elif key.requires_grad:  # a frozen one may well be left out of the optimizer
            raise ValueError(f"a key of {what}, of shape {tuple(key.shape)}, is not a parameter of this optimizer.")
    # A parameter that has no gradient needs no value.
    return named | {name: 0.0 for name, param in params.items() if param.grad is None and name not in named}
