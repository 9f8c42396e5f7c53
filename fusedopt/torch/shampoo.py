"""Lets a stored Shampoo run keep its blocks, from a `state_dict` or a pickle."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from ..checkpoint.shampoo import kept_blocks
from ..formats import CODED
from ..language.extents import Shape
from ..language.rule import Rule, as_rule, layers_of
from .mirror import keys_of


def keep_blocks(groups: Iterable[dict[str, Any]], state: Mapping[Any, Any], rule: Rule) -> None:
    """Change the `block_size` of each group that has just been loaded with `state`, if that has other blocks."""
    for group in groups:
        tensors = ((tuple(p.shape), functools.partial(_holds, state.get(p))) for p in group["params"])
        group |= kept_blocks(layers_of(as_rule(group.get("rule", rule))), group, tensors)


def _holds(own: Any, slot: str, shape: Shape) -> bool:
    stored = [(slot, shape), *((keys_of(slot, format)[0], format.buffers[0].shape(shape)) for format in CODED)]
    return isinstance(own, dict) and any(getattr(own.get(key), "shape", None) == wanted for key, wanted in stored)
