"""Checks a record against an optimizer, and then replaces all of its state at once."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..formats import COMPANIONS, LINEAR, Format, coded_format, plain_dtypes
from ..language.errors import RuleError
from ..language.extents import ELEMENT, MODEL, TENSOR, Shape, along
from ..language.trace import Slot
from ..runtime.hyper import Group, plain
from ..runtime.options import Options
from ..runtime.paths import Path
from ..runtime.standalone import OwnState, Standalone
from ..runtime.step import Counts, Step
from ..runtime.tensors import Tensor
from .converting import Saved, stores_from
from .record import EXTENTS, FORMAT
from .shampoo import kept_blocks
from .unsaved import likely_unsaved, not_given_again


class Misfit(ValueError):
    """Why a record cannot be loaded."""


def load_state_dict(runtime: Standalone, saved: Mapping[str, Any]) -> None:
    with runtime.lock, refusing("this state_dict"):
        restore(runtime, saved)


@contextlib.contextmanager
def refusing(source: str) -> Iterator[None]:
    try:
        yield
    except Misfit as error:
        raise ValueError(f"cannot load {source}: {error} The optimizer is as it was.") from None


def restore(runtime: Standalone, saved: Mapping[str, Any]) -> None:
    """Hold the runtime's lock."""
    if not isinstance(saved, Mapping) or "format" not in saved:
        raise Misfit("it does not come from a fusedopt optimizer.")
    check_format(_whole(saved, "format", "it"))
    groups, tensors, state = (_field(saved, key, Mapping, "it") for key in ("groups", "tensors", "state"))
    _same_names(tensors, runtime.named)
    _same_names(state, runtime.named)
    counts = Counts(len(runtime.tensors), runtime.counts.depth)
    counts.all[-1] = _whole(saved, "steps", "it")
    slots = {}
    for name, tensor in runtime.named.items():
        group = runtime.groups[tensor.group]
        about, own = (_field(part, name, Mapping, "it") for part in (tensors, state))
        _check_identity(tensor, group, about, groups)
        counts.by_tensor[tensor.index, : len(group.layers)] = [_whole(own, n, f'"{name}"') for n in group.count_names]
        described = _field(about, "slots", Mapping, f'"{name}"')
        slots[tensor] = {slot: _saved(tensor, slot, described, own) for slot in described}
        listed = {*group.count_names, *(key for slot in described for key in _keys(slot, slots[tensor][slot].coded))}
        for extra in own.keys() - listed:
            raise Misfit(f'"{name}" has the state {extra!r}, which is not among its slots.')
    _check_shared(runtime, slots)
    options = dataclasses.replace(_options(runtime, saved, slots), seed=_whole(saved, "seed", "it", math.inf))
    dicts, step, paths = _checked_hyper(runtime, groups, tensors, slots, counts)
    stores = stores_from(OwnState([], runtime.groups, options), step, slots, paths)
    runtime.resume(stores, counts, dicts, options)


def _options(runtime: Standalone, saved: Mapping[str, Any], slots: Mapping[Tensor, Mapping[str, Saved]]) -> Options:
    """The runtime's, with the record's storage wherever they leave that open."""
    record = saved.get("options", {})
    is_whole = isinstance(record, Mapping) and isinstance(record.get("rounding"), str) and "state_dtype" in record
    if "options" in saved and not is_whole:
        raise Misfit("its options are damaged: they must have a 'rounding' and a 'state_dtype'.")
    try:
        options = runtime.options.resuming(record, (name for own in slots.values() for name in own))
    except (TypeError, ValueError) as error:
        raise Misfit(f"its options are damaged: {error}") from None
    arrays = [(t, each) for t, own in slots.items() for each in own.values() if each.slot.extent not in (TENSOR, MODEL)]
    patterns = [options.patterns, *(options.patterns_for(tensor, each.format) for tensor, each in arrays)]
    if runtime.backend.target.wide != "float64" and any("float64" in own.values() for own in patterns):
        raise Misfit(f'it has float64 state, which {runtime.backend.device} lacks. Give state_dtype="float32".')
    return options


def _checked_hyper(
    runtime: Standalone,
    groups: Mapping[str, Any],
    tensors: Mapping[str, Any],
    slots: dict[Tensor, dict[str, Saved]],
    counts: Counts,
) -> tuple[list[dict[str, Any]], Step, dict[Tensor, Path]]:
    """Each group's hyperparameters with the record's, and the next step with its paths, which are known to work."""
    try:
        dicts = []
        for group in runtime.groups:
            hyper = _hyper(group, groups[group.label], runtime.tensors) if group.indices else {}
            own = map(runtime.tensors.__getitem__, group.indices)
            hyper |= kept_blocks(group.layers, hyper, ((t.shape, partial(_holds, slots[t])) for t in own))
            dicts.append(group.given | hyper)
        settings = runtime.hyper.read(dicts, keep=False)
        try:
            paths = _check_next(runtime, tensors, slots, step := runtime.look_ahead(False, settings, counts))
        except Misfit:  # only then is a schedule asked, which may have run out
            paths = _check_next(runtime, tensors, slots, step := runtime.look_ahead(True, settings, counts))
    except Misfit:
        raise
    except (TypeError, ValueError, OverflowError, RecursionError, RuleError) as error:
        raise Misfit(f"its hyperparameters do not suit the rule: {error}") from None
    return dicts, step, paths


def check_format(version: int) -> None:
    if version > FORMAT:
        raise Misfit(f"it has format {version}, but this release reads up to {FORMAT}. Upgrade fusedopt.")
    if version < 1:
        raise Misfit(f"it has format {version}, which no release has written.")


def _holds(own: Mapping[str, Saved], slot: str, shape: Shape) -> bool:
    return slot in own and own[slot].slot.shape == shape


def _keys(slot: str, coded: Format | None) -> list[str]:
    return [slot + buffer.suffix for buffer in coded.buffers] if coded else [slot]


def _same_names(found: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    for name in (name for name in wanted if name not in found):
        raise Misfit(f'it has nothing for the parameter "{name}". Was it saved for another model?')
    for other in (other for other in found if other not in wanted):
        raise Misfit(f'it has state for "{other}", which is not a parameter here. Was it saved for another model?')


def _check_identity(tensor: Tensor, group: Group, about: Mapping[str, Any], groups: Mapping[str, Any]) -> None:
    who = f'"{tensor.name}"'
    shape, label = tuple(_field(about, "shape", list | tuple, who)), _field(about, "group", str, who)
    if shape != tensor.shape:
        raise Misfit(f"{who} had shape {shape} there, but has {tensor.shape} here.")
    rule = _field(_field(groups, label, Mapping, "it"), "rule", str, f"the group {label!r}")
    if rule != group.saved_title:
        raise Misfit(f"{who} was stepped by {rule} there, but is by {group.title} here. Use the same rule.")
    if label != group.label:
        raise Misfit(f"{who} was in the group {label!r} there, but is in {group.label!r} here. Use the same groups.")


def _saved(tensor: Tensor, name: str, described: Mapping[str, Any], own: Mapping[str, Any]) -> Saved:
    who = f'the state {name!r} of "{tensor.name}"'
    about = _field(described, name, Mapping, who)
    per = _field(about, "per", str | list | tuple, who)
    if per not in EXTENTS if isinstance(per, str) else any(axis not in range(len(tensor.shape)) for axis in per):
        raise Misfit(f"{who} has one value for each {per!r}, which this tensor does not have.")
    extent = EXTENTS[per] if isinstance(per, str) else along(*{int(axis) for axis in per})
    if name in COMPANIONS and extent != ELEMENT:
        raise Misfit(f"{who} must have one value for each element.")
    given = tuple(_field(about, "shape", list | tuple, who)) if "shape" in about else None
    if given is not None and (extent != ELEMENT or name in COMPANIONS or any(type(n) is not int for n in given)):
        raise Misfit(f"{who} has a damaged 'shape'.")
    coded = coded_format(name, own) if extent == ELEMENT and name not in COMPANIONS else None
    slot = Slot(extent, _field(about, "narrowable", bool, who), given, linear=coded in LINEAR.values())
    shape = slot.shape_for(tensor.shape)
    arrays = tuple(own.get(key) for key in _keys(name, coded))
    if coded:
        split = len(getattr(arrays[1], "shape", ())) - 1  # of the headers, which are flat unless the rows are padded
        coded = coded.in_rows(max(min(split, len(shape) - 1), coded.buffers[-1].by_column))
        for array, buffer in zip(arrays, coded.buffers, strict=True):
            part = f"the array {name + buffer.suffix!r} of {who}" if buffer.suffix else who
            _check_array(array, part, buffer.shape(shape), [buffer.dtype])
    else:
        _check_array(arrays[0], who, shape, plain_dtypes(name))
    return Saved(slot, arrays, coded)


def _check_array(array: Any, who: str, shape: tuple[int, ...], dtypes: Iterable[str]) -> None:
    if not hasattr(array, "__array__") or not hasattr(array, "shape"):
        raise Misfit(f"{who} is missing." if array is None else f"{who} is {type(array).__name__}, not an array.")
    if tuple(array.shape) != shape:
        raise Misfit(f"{who} has shape {tuple(array.shape)}, but must have {shape}.")
    if getattr(array.dtype, "name", array.dtype) not in dtypes:
        raise Misfit(f"{who} is {array.dtype}, but must be {' or '.join(dtypes)}.")


def _check_shared(runtime: Standalone, slots: Mapping[Tensor, Mapping[str, Saved]]) -> None:
    """Each tensor lists the model's state, of which the runtime keeps one copy."""
    seen: dict[object, tuple[str, np.ndarray]] = {}
    for tensor, own in slots.items():
        for name in (name for name, saved in own.items() if saved.slot.extent == MODEL):
            value = np.asarray(own[name].arrays[0])
            first, theirs = seen.setdefault(runtime.state.key_of(tensor, name, own[name].slot), (tensor.name, value))
            if not np.array_equal(value, theirs, equal_nan=True):
                raise Misfit(f'"{first}" and "{tensor.name}" share the state {name!r}, but have different values.')


def _hyper(group: Group, about: Mapping[str, Any], tensors: list[Tensor]) -> dict[str, Any]:
    """A schedule or an array that this optimizer was given stays."""
    hyper, replaceable = _field(about, "hyper", Mapping, f"the group {group.label!r}"), plain(group.given)
    for name in hyper.keys() - group.given.keys():
        raise Misfit(
            f'"{tensors[group.indices[0]].name}" was stepped with {name!r}, which {group.title} does not take here.'
        )
    for name in hyper.keys() - plain(hyper).keys():
        raise Misfit(f"its {name!r} is {type(hyper[name]).__name__}, which is not a plain value.")
    unsaved = _field(about, "unsaved", list | tuple, "it") if "unsaved" in about else likely_unsaved(group.given, hyper)
    for name in (name for name in unsaved if name in replaceable and name not in hyper):
        raise Misfit(not_given_again(name, group.label))
    return {name: value for name, value in plain(hyper).items() if name in replaceable}


def _check_next(
    runtime: Standalone,
    tensors: Mapping[str, Any],
    slots: dict[Tensor, dict[str, Saved]],
    step: Step,
) -> dict[Tensor, Path]:
    """The next step's paths. Rules of one name may differ, so it must use the state that the saved one would have."""
    if any(about.get("next") is None for about in tensors.values()):
        return {}
    paths = runtime.paths_of(step)
    for tensor, path in paths.items():
        name, wanted, own = tensor.name, path.trace.slots, slots[tensor]
        theirs = _field(tensors[name], "next", list | tuple, f'"{name}"')
        if list(theirs) != sorted(wanted):
            raise Misfit(f'"{name}" had the state {list(theirs)} there, but the rule keeps {sorted(wanted)} here.')
        for slot in (slot for slot in wanted if slot in own and own[slot].slot.extent != wanted[slot].extent):
            raise Misfit(f'the state {slot!r} of "{name}" had another extent there than the rule gives it here.')
        for slot in (slot for slot in wanted if slot in own and own[slot].slot.shape != wanted[slot].shape):
            there, here = (each.shape_for(runtime.named[name].shape) for each in (own[slot].slot, wanted[slot]))
            raise Misfit(f'the state {slot!r} of "{name}" had the shape {there} there, but the rule gives it {here}.')
    return paths


def _field(part: Mapping[str, Any], key: str, kind: Any, who: str) -> Any:
    if not isinstance(part.get(key), kind):
        raise Misfit(f"{who} has {'a damaged' if key in part else 'no'} {key!r}.")
    return part[key]


def _whole(part: Mapping[str, Any], key: str, who: str, limit: float = 2**62) -> int:
    value = _field(part, key, numbers.Integral, who)
    if isinstance(value, bool) or not 0 <= value < limit:
        raise Misfit(f"{who} has a {key!r} of {value}, which cannot be.")
    return int(value)
