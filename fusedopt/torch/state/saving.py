"""Finishes what torch's `state_dict` has packed, so that it holds plain data and all that a resume needs."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from ...language.rule import Definition, Rule, as_rule, layers_of, saved_layers, title_of
from ...runtime.options import DEFAULT_ROUNDING, Options
from ..distributed.homes import cut_up
from ..runtime import Groups, TorchRuntime
from .encoded import Encoded, suffixes_of, with_plain_tensors
from .reading import slot_of

# Keys of the saved groups of an `Optimizer`, whose state no class describes. A load adds the last.
NOTES = RULE, STATE_NAMES, STEPS, STORAGE = "rule_name", "state_names", "steps_taken", "fusedopt.storage"


def is_saved(value: Any, is_hyper: bool = True) -> bool:
    """Whether a group's value goes into a checkpoint. Rules, schedules and arrays do not: a load keeps its own."""
    if isinstance(value, tuple | list | dict):
        return all(is_saved(item, is_hyper) for item in (value.values() if isinstance(value, dict) else value))
    if hasattr(value, "shape"):
        return not is_hyper or all(size == 1 for size in value.shape)
    return not (callable(value) or isinstance(value, Rule | Definition))


def complete(
    saved: dict[str, Any], groups: Groups, runtime: TorchRuntime | None, hyper_keys: Callable[[Any], Collection[str]]
) -> None:
    """Make a packed `state_dict` plain and whole. As in torch, a parameter's dict is the live one where it can be."""
    state = saved["state"] = {key: with_plain_tensors(own) for key, own in saved["state"].items()}
    keys = [key for packed in saved["param_groups"] for key in packed["params"]]
    for group, packed in zip(groups, saved["param_groups"], strict=True):
        hyper = hyper_keys(group)
        for name in [name for name, value in packed.items() if not is_saved(value, name in hyper)]:
            # A flattened distributed checkpoint needs every key, and none looks for an empty dict on the disk.
            packed[name] = {}
    if not runtime:
        return
    with contextlib.suppress(Exception):  # a schedule that has run out, or a bad rate, must not cost a checkpoint
        for tensor, names in unstarted(runtime, asks=True).items():
            # `None` tells state that has yet to start from state that was lost.
            state[keys[tensor.index]] = state[keys[tensor.index]] | dict.fromkeys(names)
    params = runtime.parameters()
    for tensor in (tensor for tensor in runtime.tensors if tensor.at_home):
        if parts := _spread(tensor, runtime.state.of(params, tensor)):
            state[keys[tensor.index]] = state[keys[tensor.index]] | parts


def _spread(tensor: Any, own: Mapping[str, Any]) -> dict[str, Any]:
    """`DTensor`s of what only a matrix's home holds, as a distributed checkpoint takes plain tensors for replicas."""
    parts = {}
    for name, shape in sorted(tensor.at_home.items()):
        if isinstance(value := own.get(name), Encoded):
            format, buffers = value.coding.format, value.coding.buffers
            for suffix, array, buffer in zip(suffixes_of(format), buffers, format.buffers, strict=True):
                parts[name + suffix] = cut_up(tensor, array, buffer.shape(shape))
        elif value is not None and not hasattr(value, "placements"):
            parts[name] = cut_up(tensor, value, shape)
    return parts


def unstarted(runtime: TorchRuntime, asks: bool) -> dict[Any, list[str]]:
    """For each tensor, the slots that its next step uses and that it lacks, though their rule has run for it."""
    step, missing = runtime.look_ahead(asks), {}
    for tensor, path in runtime.paths_of(step).items():
        counts = dict(zip(runtime.groups[tensor.group].count_names, step.counts.by_tensor[tensor.index], strict=False))
        names = [
            name for name in path.trace.slots if counts[name[: name.rfind(".") + 1] + "step"] and tensor.shard.owner
        ]
        held = set(map(slot_of, runtime.state.of(step.params, tensor)))
        if absent := [name for name in names if name not in held]:
            missing[tensor] = absent
    return missing


def add_notes(saved: dict[str, Any], groups: Groups, rule: Rule, steps: int) -> None:
    """Record in each saved group its rule, the names of its state and the number of steps, for a load to check."""
    for group, packed in zip(groups, saved["param_groups"], strict=True):
        names = slots_in(map(saved["state"].get, packed["params"]))
        packed |= {RULE: title_in(group, rule), STATE_NAMES: names, STEPS: steps}


def slots_in(states: Iterable[Any]) -> list[str]:
    """The sorted names of all that these parameters' states hold."""
    return sorted({slot_of(key) for own in states if isinstance(own, Mapping) for key in own})


def title_in(group: Mapping[str, Any], rule: Rule) -> str:
    return title_of(saved_layers(layers_of(as_rule(group.get("rule", rule)))))


def with_record(saved: dict[str, Any], options: Options) -> dict[str, Any]:
    """A `state_dict` that also records its storage options, unless they are the defaults.

    They go in `_metadata`, as a module's versions do. A distributed checkpoint would demand a new key of older saves.
    """
    if options.record == {"rounding": DEFAULT_ROUNDING, "state_dtype": None}:
        return saved
    recorded = OrderedDict(saved)
    vars(recorded)["_metadata"] = {"fusedopt": options.record}
    return recorded
