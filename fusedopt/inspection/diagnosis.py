"""`opt.diagnose`: what would go wrong in the coming step."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..language.extents import ELEMENT, has_axes
from ..runtime.journal import some_names
from ..runtime.runtime import Runtime
from .blame import Blame, Fault
from .reference import Reference
from .shares import Share, shares_of
from .words import MOST_ITEMS, Findings, counted, paragraphs, section, some

LOST_SHARE = 0.01  # some updates are always too small to show; fewer than this are not worth a word
_FLOAT64_NOISE = 2.0**-48


def diagnose(runtime: Runtime, grads: Sequence[Any]) -> Findings:
    """Changes nothing. Bad gradients and hyperparameters raise what they would in a step."""
    with runtime.lock, np.errstate(all="ignore"):
        shares = shares_of(runtime, grads)
        nonfinite, zero = _gradients(shares)
        cut = dict.fromkeys(share for share in shares if share.trace.shaped and share.tensor.shard.axes)
        followed = [share for share in shares if share not in cut]
        # These lead, as an infinite gradient can spoil other tensors through a finite value, such as a scale of zero.
        blocks = [section("Gradients that arrive with NaN or infinity:", some(nonfinite))]
        if nonfinite and runtime.options.skip_nonfinite:
            blocks += [["skip_nonfinite would skip this step."]]
        else:
            reference = Reference(followed, exact=False)
            overflows, lost = _roundings(reference, Reference(followed, exact=True))
            held = [[line] for share in followed for line in _held(share)]
            blocks += [
                *fault_blocks(reference),
                section("Results that overflow when they are stored:", some(overflows)),
                section("Arrays that hold NaN or infinity already:", some(held)),
                section("Updates that rounding would lose:", some(lost)),
            ]
        blocks += [section("Gradients that are all zero:", some(zero, 4 * MOST_ITEMS))]
    text = paragraphs(*blocks)
    found = text or f"No problems found in a step of {counted(len(shares), 'tensor')}."
    if cut:
        names = some_names([share.tensor for share in cut])
        found += f"\n\nFor {names} only the gradient was checked: the rule needs the whole matrix, which is sharded."
    return Findings(found, ok=not text)


def fault_blocks(reference: Reference) -> list[list[str]]:
    """One for each line that is the first to go wrong for some tensor. Lines that make the value themselves lead."""
    blame, by_line = Blame(reference), dict[object, list[Fault]]()
    for fault in filter(None, map(blame.fault, reference.shares)):
        by_line.setdefault((fault.cause.node.origin, fault.cause.arrived), []).append(fault)
    ordered = sorted(by_line.values(), key=lambda faults: (faults[0].cause.arrived, faults[0].cause.node.index))
    return [_fault_block(blame, faults) for faults in ordered[:MOST_ITEMS]]


def _fault_block(blame: Blame, faults: list[Fault]) -> list[str]:
    first = next((fault for fault in faults if fault.share is fault.cause.share), faults[0])
    spoiled = ", ".join(f"{counted(count, 'value')} of {name}" for name, count in first.spoiled.items())
    others = [fault.share.tensor for fault in faults if fault is not first]
    lines = [*blame.account(first.cause), f'It reaches {spoiled} in "{first.share.tensor.name}".']
    lines += [f"The same line spoils {some_names(others)}."] * bool(others)
    verb = "meets a NaN or infinity from its inputs" if first.cause.arrived else "makes a NaN or infinity"
    return section(f"The first line that {verb}:", lines)


def _gradients(shares: Sequence[Share]) -> tuple[list[list[str]], list[list[str]]]:
    nonfinite, zero = [], []
    for share in shares:
        gradient = share.gradient(share.compute)
        if found := _count(share, gradient, ~np.isfinite(gradient)):
            nonfinite.append([f'"{share.tensor.name}": {found}'])
        elif gradient.size and not gradient.any():
            zero.append([f'"{share.tensor.name}"'])
    return nonfinite, zero


def _held(share: Share) -> Iterator[str]:
    """State that still has its starting value is the rule's own choice, even if that is infinite."""
    arrays = [("p", ELEMENT)] + [(name, slot.extent) for name, slot in share.trace.slots.items()]
    for i, (name, extent) in enumerate(arrays if share.step.counts.of(share.tensor) else arrays[:1]):
        values = share.state(name).astype(share.compute if extent == ELEMENT else "float64") if i else share.weight()
        if found := _count(share, values, ~np.isfinite(values), extent):
            yield f'{f"s.{name}" if i else name} of "{share.tensor.name}": {found}'


def _roundings(reference: Reference, exact: Reference) -> tuple[list[list[str]], list[list[str]]]:
    overflows, lost = [], []
    for share in reference.shares:
        tensor, result, before = share.tensor, [share.trace.result], share.weight()
        computed, wanted = (np.broadcast_to(own.values(share, result)[0], share.shape) for own in (reference, exact))
        stored = computed.astype(tensor.dtype).astype(tensor.compute)
        if found := _count(share, computed, np.isfinite(computed) & ~np.isfinite(stored)):
            overflows.append([f'"{tensor.name}" is {tensor.dtype}, which cannot hold {found}'])
        is_narrow = tensor.dtype != tensor.compute and share.runtime.options.rounding == "nearest"
        update = wanted - before
        moving = abs(update) > _FLOAT64_NOISE * abs(before)
        stuck = moving & ((stored if is_narrow else computed.astype(tensor.compute)) == before)
        if stuck.any() and stuck.sum() >= LOST_SHARE * moving.sum():
            place = np.unravel_index(np.argmax(np.where(stuck, abs(update), 0)), share.shape)
            lost.append(
                [
                    f'"{tensor.name}": {stuck.sum():,} of {counted(int(moving.sum()), "update")} '
                    f"({stuck.sum() / moving.sum():.0%}) would leave a {tensor.dtype} weight as it is, such as "
                    f"{update[place]:+.3g} on {before[place]:.6g} at {share.index(place)}."
                    + ' Use rounding="stochastic", "kahan" or "master".'
                    * is_narrow
                ]
            )
    return overflows, lost


def _count(share: Share, values: np.ndarray, bad: np.ndarray, extent: int = ELEMENT) -> str:
    """How many of `values` are `bad`, and the first. Empty if none is."""
    if not bad.any():
        return ""
    place = np.unravel_index(np.argmax(bad), bad.shape)
    at = f" at {share.index(place, extent)}" if place and (extent == ELEMENT or has_axes(extent)) else ""
    return f"{bad.sum():,} of {counted(bad.size, 'value')}, first {values[place]!s}{at}"
