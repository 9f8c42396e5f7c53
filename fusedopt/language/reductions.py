"""Records sums and maxima, and turns the `per` of a reduction or of state into an extent."""

import itertools
import math
from types import FrameType

from . import extents
from .errors import is_users, rule_error, user_frame
from .extents import ELEMENT, MODEL, STEP, TENSOR, Per, Shape
from .graph import Node
from .recorder import Reads, Recorder
from .shapes import SUMMED, integers

_PLAIN = {"model": MODEL, "tensor": TENSOR, "element": ELEMENT}


def extent_of(recorder: Recorder, per: Per) -> int:
    """What a value for each `per` of the parameter varies over."""
    if isinstance(per, str) and per in _PLAIN:
        return _PLAIN[per]
    shape = recorder.read(Reads.NDIM)
    return extents.canonical(extents.along(*_kept(per, shape, f'"{recorder.name}"')), len(shape))


def state_layout(recorder: Recorder, per: Per) -> tuple[int, Shape | None]:
    """The extent of the running rule's state with one value for each `per`, and its own shape if it has one."""
    if recorder.subspace is None or (isinstance(per, str) and per in ("tensor", "model")):
        return extent_of(recorder, per), None
    if isinstance(per, str) and per == "element":
        return ELEMENT, recorder.subspace
    kept = _kept(per, recorder.subspace, "what fo.update gave this rule")
    return (ELEMENT, extents.domain(extents.along(*kept), recorder.subspace)) if kept else (TENSOR, None)


def _kept(per: Per, shape: Shape, subject: str) -> set[int]:
    """The axes that have a value for each index."""
    ndim, across = len(shape), {"row": 1, "column": 2}.get(per) if isinstance(per, str) else None
    axes = (1,) if across else integers(per)
    if axes is None:
        raise rule_error(
            f'per={per!r} is not an extent. Use "row", "column", "tensor", "model", an axis or a tuple of axes.'
        )
    needed = max((max(axis + 1, -axis) for axis in axes), default=0)
    if ndim < needed:
        raise rule_error(
            f"per={per!r} needs {needed} or more axes, but {subject} has shape {shape}. "
            "Branch on p.ndim, or put this tensor in a group with another rule."
        )
    kept = set(range(ndim)) - {ndim - across} if across else {axis % ndim for axis in axes}
    if not across and len(kept) < len(axes):
        raise rule_error(f"per={per!r} names an axis twice, as {subject} has shape {shape}.")
    return kept


def reduce_per(recorder: Recorder, kind: str, node: Node, per: Per) -> Node:
    """Reduce `node` to one value for each `per`, which names axes of `node` itself."""
    if node.shape is None or (isinstance(per, str) and per in _PLAIN):
        return reduce(recorder, kind, node, extent_of(recorder, per))
    kept = _kept(per, node.shape, "this value")
    if len(kept) in (0, len(node.shape)):
        return reduce(recorder, kind, node, ELEMENT if kept else TENSOR)
    shape = extents.domain(extents.along(*kept), node.shape)
    return recorder.add("reduce", (recorder.number(node),), "float", (kind, shape, None), SUMMED, shape)


def terms(recorder: Recorder, node: Node, per: Per) -> Node:
    """How many values of `node` each result of a reduction stands for."""
    if node.shape is None:
        return _size(recorder, node.extent, extent_of(recorder, per))
    if isinstance(per, str) and per in _PLAIN:
        count = recorder.constant(1 if per == "element" else math.prod(node.shape))
        return reduce(recorder, "sum", recorder.spread(count, TENSOR), MODEL) if per == "model" else count
    kept = _kept(per, node.shape, "this value")
    return recorder.constant(math.prod(n for axis, n in enumerate(node.shape) if axis not in kept))


def reduce(recorder: Recorder, kind: str, node: Node, target: int) -> Node:
    """Reduce `node` over its own extent. `kind` is "sum", "squares" or "max"."""
    node = recorder.number(node)
    if extents.within(node.extent, target) and not (target == MODEL and node.extent == STEP):
        return recorder.apply("mul", node, node) if kind == "squares" else node
    if target == MODEL:
        key = recorder.occurrence((kind, _site()))
        recorder.shared.append(recorder.add("reduce", (node,), "float", (kind, MODEL, key), MODEL))
        return recorder.shared[-1]
    return recorder.add("reduce", (node,), "float", (kind, node.extent & target, None), node.extent & target)


def _size(recorder: Recorder, extent: int, target: int) -> Node:
    """How many values of `extent` one value of `target` stands for. Sparse rows make it a run-time value."""
    if target == MODEL and extent != MODEL:
        each = _size(recorder, extent, TENSOR)
        if extent == TENSOR:  # a plain 1 would be counted once for the whole model
            each = recorder.add("spread", (each,), "float", TENSOR, TENSOR)
        return reduce(recorder, "sum", each, MODEL)
    if extents.within(extent, target):
        return recorder.constant(1.0)
    return recorder.leaf("size", extent & ~target, TENSOR, "size")


def _site() -> tuple[object, ...]:
    """Where the running call stands in the user's code, and the calls that led to it."""
    site = []
    frame: FrameType | None = user_frame()
    while frame is not None and is_users(frame):
        # The call's place in the text: f_lasti itself moves when the interpreter specialises the call.
        place = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
        site.append((frame.f_code.co_filename, frame.f_code.co_firstlineno, place))
        frame = frame.f_back
    return tuple(site)
