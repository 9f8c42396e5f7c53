"""Reads `state_dtype`, and chooses the format of each slot of state."""

import fnmatch
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..compiler.harms import NARROWEST_FIRST, Harm, worst
from ..formats import BLOCK, COMPANIONS, FORMATS, LINEAR, Format, ScaledInt4
from ..formats.floats import BFLOAT16
from ..formats.int4 import Int4
from ..language.extents import ELEMENT, MODEL, TENSOR, Shape, varies
from ..language.rule import suggest
from ..language.trace import Slot
from .needs import COPY, Hyper
from .paths import Path
from .tensors import Request, Store, Tensor

Patterns = Mapping[str, str | None]  # over PARAMETER/SLOT, each with the name of a format

FEWEST_ROWS = 32  # for int4's column scales. With fewer, computing the scales would take the memory that is saved.
MOST_BYTES = 0.85  # for each value of int4, padding included. Past that, int8 is the better choice.


def dtype_names(given: object) -> Any:
    """A `state_dtype` with each of NumPy's or torch's dtypes replaced by its name."""
    if isinstance(given, Mapping):
        return {pattern: dtype_names(dtype) for pattern, dtype in given.items()}
    if isinstance(given, type | np.dtype):
        return np.dtype(given).name
    return str(given).removeprefix("torch.") if type(given).__module__ == "torch" else given


class Choice(NamedTuple):
    format: Format
    why: str | None = None  # the reason, if it is wider than was asked for


def choose(tensor: Tensor, name: str, slot: Slot, patterns: Patterns, stored: Format | None = None) -> Choice:
    """The format of a slot: the one asked for if the pattern names the slot, or else the first sound one from there up.

    `stored` is the format that the slot is being loaded from, if that is in blocks.
    """
    if name in COMPANIONS and (companion := COMPANIONS[name].companion):
        return Choice(companion.format)
    if slot.extent in (MODEL, TENSOR):
        return Choice(FORMATS[tensor.backend.target.wide])
    asked, is_named = asked_for(tensor, name, patterns)
    wide, shape = FORMATS[tensor.compute], slot.shape_for(tensor.shard.shape)
    if asked.name in ("float64", tensor.compute):
        return Choice(asked)
    if slot.extent != ELEMENT:
        return Choice(wide, "it has fewer values than the parameter")
    if math.prod(shape) < asked.smallest:
        return Choice(wide, f"it has fewer than {asked.smallest:,} values")
    if is_named and isinstance(asked, ScaledInt4):
        format = _scaled(tensor, slot, stored).format
        asked = format if isinstance(format, ScaledInt4) else FORMATS["int4_unscaled"]
    if is_named:
        return _in_blocks(tensor, slot, asked)
    if asked.blockwise and tensor.backend.differentiable:
        return Choice(wide, "gradients cannot flow through codes")
    if slot.shape is not None:
        return Choice(wide, "it has a shape of its own, as a basis or a preconditioner does")
    if not slot.narrowable:
        return Choice(wide, COPY.why)
    if slot.harm and NARROWEST_FIRST.index(slot.harm[0]) > NARROWEST_FIRST.index(asked.name):
        return _in_blocks(tensor, slot, FORMATS[slot.harm[0]], slot.harm[1])
    if not isinstance(asked, Int4):
        return _in_blocks(tensor, slot, asked)
    scaled = _scaled(tensor, slot, stored)
    return scaled if scaled.format.split else _in_blocks(tensor, slot, *scaled)


def with_needs(tensor: Tensor, name: str, slot: Slot, patterns: Patterns, path: Path, hyper: Hyper) -> Slot:
    """The slot with what `choose` must know of the rule's math, on this path and on those that may follow."""
    if slot.extent != ELEMENT or asked_for(tensor, name, patterns)[0].name in ("float32", "float64"):
        return slot
    needs = path.needs
    harm = needs.harm_to(name, hyper)
    for other in sorted(needs.divisors.get(name, ())):
        asked, is_named = asked_for(tensor, other, patterns)
        if not isinstance(asked, Int4) or (not is_named and needs.harm_to(other, hyper)):
            # Its error, a share of its block's largest value, would be divided by a far smaller one.
            harm = worst([harm, Harm("int8", f"the step divides it by {other}, which is kept wider")])
    is_narrowable, is_linear = slot.narrowable and name not in needs.copies, slot.linear or name in needs.linear
    slot = replace(slot, condition=needs.conditions.get(name, slot.condition))
    return replace(slot, narrowable=is_narrowable, linear=is_linear, harm=harm, among_matrices=needs.has_matrices)


def asked_for(tensor: Tensor, name: str, patterns: Patterns) -> tuple[Format, bool]:
    """The format that the patterns give a slot, and whether the pattern names it: it would not match just any slot."""
    pattern = _first_match(f"{tensor.name}/{name}", patterns)
    is_named = pattern is not None and not _matches(f"{tensor.name}/\0", pattern)
    return FORMATS[(pattern is not None and patterns[pattern]) or tensor.compute], is_named


def _scaled(tensor: Tensor, slot: Slot, stored: Format | None) -> Choice:
    """Choose the rows in which int4 takes the fewest bytes, or int8 where its columns cannot have scales."""
    int4, int8, shape = FORMATS["int4"], FORMATS["int8"], slot.shape_for(tensor.shard.shape)
    # A load comes before any gradient, so it knows a sparse table only by its state being stored in rows.
    if (tensor.gets_rows or stored is int8.in_rows(1)) and len(shape) > 1 and not tensor.split:
        return Choice(int8.in_rows(1), "it gets sparse rows, and new scales for its columns would change the others")
    if slot.condition is not None:
        return Choice(int8, "it is under fo.when, and new scales for its columns would change what is off")
    if slot.among_matrices:
        return Choice(int8, "a rule over matrices does not find scales for its columns")
    splits = range(max(tensor.split, 1), len(shape)) if slot.shape is None else ()
    formats = [int4.in_rows(split) for split in splits if shape[split - 1] >= FEWEST_ROWS]
    best = min(formats, key=lambda format: _bytes(format, shape), default=int8)
    if _bytes(best, shape) > MOST_BYTES * math.prod(shape):
        return Choice(int8, f"it is not a matrix of {FEWEST_ROWS} rows or more that fill their blocks")
    if stored and stored.name == "int4_unscaled" and not has_same_blocks(stored, best, shape):
        return Choice(int8, "it was saved in blocks that lie across its rows")
    return Choice(best)


def _bytes(format: Format, shape: Shape) -> int:
    return sum(math.prod(buffer.shape(shape)) for buffer in format.buffers)


def has_same_blocks(a: Format, b: Format, shape: Shape) -> bool:
    """Whether two block-wise formats put the same values of such state together."""
    return a.split == b.split or math.prod(shape[max(a.split, b.split) :]) % BLOCK == 0


def _in_blocks(tensor: Tensor, slot: Slot, format: Format, why: str | None = None) -> Choice:
    """Fit a format's blocks to the slot, or fall back to bfloat16.

    The format must not depend on the number of ranks, so no block may lie across a place where a cut could come.
    """
    format = LINEAR.get(format.name, format) if slot.linear else format
    if not can_keep_bits(format.in_rows(0), slot, tensor):
        return Choice(BFLOAT16, f"it is under fo.when, and what may be off is not whole blocks of {BLOCK}")
    if not (format.blockwise and tensor.split) or format.split:
        return Choice(format, why)
    if slot.shape is None and math.prod(tensor.shard.shape[tensor.split :]) >= BLOCK:
        return Choice(format.in_rows(tensor.split), why)
    return Choice(BFLOAT16, "it is sharded, and has no rows of a whole block")


def can_keep_bits(format: Format, slot: Slot, tensor: Tensor) -> bool:
    """Whether state in this format can stay as it is wherever the conditions of `fo.when` fail."""
    if slot.condition is None or not format.blockwise:
        return True
    shape = slot.shape_for(tensor.shard.shape)
    axes = max((axis + 1 for axis in range(len(shape)) if varies(slot.condition, axis)), default=0)
    return not isinstance(format, ScaledInt4) and (axes <= format.split or math.prod(shape[axes:]) % BLOCK == 0)


def in_like_blocks(requests: Sequence[Request], held: Mapping[Tensor, Mapping[str, Store]]) -> list[Request]:
    """The requests, changed so that all of a tensor's state is in the same blocks, as one loop must write it all.

    State that a tensor has already, which is `held`, decides the blocks. Otherwise padded rows do.
    """
    leaders: dict[Tensor, Format] = {}
    coded = [each for each in requests if each.format.blockwise and each.slot.is_like_parameter]
    for tensor, _, _, format in sorted(coded, key=lambda each: -each.format.split):
        formats = (store.format for store in held.get(tensor, {}).values() if store.slot.is_like_parameter)
        leaders.setdefault(tensor, next((own for own in formats if own.blockwise), format))

    def alike(request: Request) -> Request:
        tensor, _, slot, format = request
        if not (format.blockwise and slot.is_like_parameter):
            return request
        if has_same_blocks(format, leaders[tensor], tensor.shard.shape):
            return request
        format = FORMATS["int8"] if isinstance(format, ScaledInt4) else format
        return request._replace(format=format.in_rows(leaders[tensor].split))

    return list(map(alike, requests)) if coded else list(requests)


def _first_match(name: str, patterns: Patterns) -> str | None:
    return next((pattern for pattern in patterns if _matches(name, pattern)), None)


def _matches(name: str, pattern: str) -> bool:
    return pattern in ("*", name) or fnmatch.fnmatchcase(name, pattern)


def refuse_partial_block(tensor: Tensor, format: Format, asked: Format) -> None:
    """Raise if a tensor that gets `Rows` has blocks across rows. Writing one would round rows that are not listed."""
    if (row := math.prod(tensor.shape[1:])) % format.block:
        raise ValueError(
            f'state_dtype="{asked}" cannot be used with Rows for "{tensor.name}", whose rows of {row} are not '
            f"whole blocks of {format.block}. Pad the rows, or keep its state wider, as in "
            f'state_dtype={{"{tensor.name}/*": "bfloat16", "*": "{asked}"}}. Nothing was updated.'
        )


def warn_of_unmatched(patterns: Patterns, paths: Mapping[Tensor, Path]) -> None:
    """Warn of each pattern that matches no state. It is no error, as a later step or group may bring some."""
    slots = {tensor.name: path.trace.slots for tensor, path in paths.items()}
    names = [f"{parameter}/{slot}" for parameter, own in slots.items() for slot in own]
    firsts = {name: _first_match(name, patterns) for name in names}
    for pattern in (pattern for pattern in patterns if pattern != "*" and pattern not in firsts.values()):
        parameter, slash, slot = pattern.rpartition("/")
        if taken := next((name for name in names if _matches(name, pattern)), None):
            advice = f'The first match wins, and {firsts[taken]!r} takes "{taken}". Put this pattern before it.'
        elif not names:
            advice = "The rule keeps none."
        elif not slash:
            advice = f'A pattern is over PARAMETER/SLOT, as in "{names[0]}".'
        elif matched := [name for name in slots if _matches(name, parameter)]:
            advice = suggest(slot, sorted({own for name in matched for own in slots[name]}))
        else:
            is_unnamed = all(map(str.isdecimal, slots))
            advice = suggest(parameter, slots) + " To name them, pass a dict or model.named_parameters()." * is_unnamed
        warnings.warn(f"{pattern!r} in state_dtype matches no state of the first step. {advice}", stacklevel=1)
