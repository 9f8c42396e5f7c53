"""Reads what earlier releases stored: their pickled optimizers, and the blocks of their Shampoo runs."""

import functools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from ...checkpoint.shampoo import kept_blocks
from ...formats import CODED
from ...language.extents import Shape
from ...language.rule import Rule, as_rule, layers_of
from ...runtime import options
from .. import runtime
from ..runtime import Setup
from .encoded import suffixes_of

# Their pickles name `Options` and `Setup` by the modules that those were in then.
sys.modules |= {"fusedopt.engine.options": options, "fusedopt.torch.binding": runtime}


def as_plain_data(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled optimizer's attributes, as this release writes them."""
    if not isinstance(setup := state["_setup"], Setup):
        return state
    if "_given_options" not in state:  # the first release kept it only where torch does
        setup.fused = bool(state["defaults"].get("fused"))
    vars(setup).pop("merged", None)
    weights = state.pop("_aside").weights if "_aside" in state else {}
    return {"_given_options": {}} | state | {"_setup": plain_setup(setup), "_training_weights": weights}


def plain_setup(setup: Setup) -> dict[str, Any]:
    return vars(setup) | {"options": vars(setup.options).copy()}


def keep_blocks(groups: Iterable[dict[str, Any]], state: Mapping[Any, Any], rule: Rule) -> None:
    """Change the `block_size` of each group that has just been loaded with `state`, if that has other blocks."""
    for group in groups:
        tensors = ((tuple(p.shape), functools.partial(_holds, state.get(p))) for p in group["params"])
        group |= kept_blocks(layers_of(as_rule(group.get("rule", rule))), group, tensors)


def _holds(own: Any, slot: str, shape: Shape) -> bool:
    stored = [(slot, shape), *((slot + suffixes_of(format)[0], format.buffers[0].shape(shape)) for format in CODED)]
    return isinstance(own, dict) and any(getattr(own.get(key), "shape", None) == wanted for key, wanted in stored)
