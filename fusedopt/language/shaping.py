"""Records views and matrix routines, and checks their shapes. `shapes` lists the nodes that they become."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from .errors import rule_error
from .extents import ELEMENT, Shape
from .graph import Node, live
from .recorder import Recorder
from .shapes import SUMMED, VIEWS, base_of, broadcast, integers, is_integer, results_of

PRECISIONS = (None, "bfloat16")


def lengths(shape: object, what: str) -> Shape:
    given = integers(shape)
    if given is None or min(given, default=0) < 0:
        raise rule_error(f"{what} needs whole numbers that are not negative, not {shape!r}.")
    if math.prod(given) >= 2**60:
        raise rule_error(f"{what} is {given}, which has more elements than any memory holds.")
    return given


def axis_of(axis: object, shape: Shape) -> int:
    number = operator.index(axis) if is_integer(axis) else None  # type: ignore[arg-type]
    if number is None or not -len(shape) <= number < len(shape):
        raise rule_error(f"a value of shape {shape} has no axis {axis!r}.")
    return number % len(shape)


def reshape(recorder: Recorder, x: Node, wanted: object) -> Node:
    x, given = recorder.shaped(x), integers(wanted)
    old = recorder.shape_of(x)
    if given is None or given.count(-1) > 1 or min(given, default=0) < -1:
        raise rule_error(f"reshape needs whole numbers, of which one may be -1, not {wanted!r}.")
    known = -math.prod(given)
    new = tuple(math.prod(old) // known if n == -1 and known else n for n in given)
    if -1 in new or math.prod(new) != math.prod(old):
        problem = f"a value of shape {old} cannot be reshaped to {given}: the numbers of elements differ"
        recorder.refuse_misfit_inputs(problem, (x,))
        raise rule_error(f"{problem}.")
    x = x.args[0] if x.op == "reshape" else x
    return x if x.shape == new else recorder.view("reshape", x, new, new)


def transpose(recorder: Recorder, x: Node, axes: Sequence[object]) -> Node:
    x = recorder.shaped(x)
    old = recorder.shape_of(x)
    order = tuple(axis_of(axis, old) for axis in axes)
    if sorted(order) != list(range(len(old))):
        raise rule_error(f"a transpose of a value of shape {old} needs each of its axes once, not {tuple(axes)}.")
    new, moved = tuple(old[axis] for axis in order), [axis for axis in order if old[axis] != 1]
    return reshape(recorder, x, new) if moved == sorted(moved) else recorder.view("transpose", x, order, new)


def move_axis(recorder: Recorder, x: Node, source: object, target: object) -> Node:
    shape = recorder.own_shape(x)
    order = list(range(len(shape)))
    order.insert(axis_of(target, shape), order.pop(axis_of(source, shape)))
    return transpose(recorder, x, order)


def matrix_transpose(recorder: Recorder, x: Node) -> Node:
    _need_axes(recorder, x, 2, ".mT")
    return move_axis(recorder, x, -1, -2)


def index(recorder: Recorder, x: Node, key: object) -> Node:
    """NumPy's basic indexing."""
    x = recorder.shaped(x)
    old = recorder.shape_of(x)
    items: list[Any] = list(key) if isinstance(key, tuple) else [key]
    dots = [place for place, item in enumerate(items) if item is Ellipsis]
    free = len(old) - sum(item is not None and item is not Ellipsis for item in items)
    if free < 0 or len(dots) > 1:
        raise rule_error(
            f"a value of shape {old} cannot take the index {key!r}."
            + " It is one number, so it cannot be indexed or unpacked." * (not old)
        )
    at = dots[0] if dots else len(items)
    items[at : at + 1] = [slice(None)] * free
    ranges: list[range] = []
    new = []
    for item in items:
        if item is not None:
            ranges.append(_range_of(item, len(ranges), old))
        if item is None or isinstance(item, slice):
            new.append(1 if item is None else len(ranges[-1]))
    if ranges != [range(length) for length in old]:
        x = recorder.view("slice", x, tuple(ranges), tuple(map(len, ranges)))
    return reshape(recorder, x, new)


def _range_of(item: Any, axis: int, shape: Shape) -> range:
    parts = [item.start, item.stop, item.step] if isinstance(item, slice) else [item]
    if not all(part is None or is_integer(part) for part in parts):
        raise rule_error(
            f"an index is made of whole numbers, slices, None and `...`, not {item!r}. Mask with fo.where, and "
            "reorder with fo.take."
        )
    try:
        chosen = range(shape[axis])[item]
    except (IndexError, ValueError):
        raise rule_error(f"{item!r} is out of range for axis {axis} of a value of shape {shape}.") from None
    return range(chosen, chosen + 1) if isinstance(chosen, int) else chosen or range(0)


def diagonal(recorder: Recorder, x: Node) -> Node:
    *batch, m, n = _need_axes(recorder, x, 2, "fo.diagonal")
    return recorder.view("diagonal", recorder.shaped(x), None, (*batch, min(m, n)))


def triangle(recorder: Recorder, x: Node, k: Node, what: str) -> Node:
    """`x` on and above its diagonal number `k` for "triu", on and below it for "tril", and 0 elsewhere."""
    *_, m, n = _need_axes(recorder, x, 2, f"fo.{what}")
    rows = recorder.arange(m)
    if offset := recorder.integer(k, whole=True):
        rows = recorder.apply("add", rows, recorder.constant(offset))
    sides = reshape(recorder, rows, (m, 1)), recorder.arange(n)
    inside = recorder.apply("le", *(sides if what == "triu" else sides[::-1]))
    return recorder.apply("where", inside, x, recorder.constant(False if x.dtype == "bool" else 0.0))


def concatenate(recorder: Recorder, parts: Sequence[Node], axis: object) -> Node:
    shapes = list(map(recorder.own_shape, parts))
    place = axis_of(axis, shapes[0])
    if len({(len(own), own[:place], own[place + 1 :]) for own in shapes}) > 1:
        raise rule_error(
            f"values of shapes {' and '.join(map(str, shapes))} cannot be joined along axis {place}: all their other "
            "lengths must be equal."
        )
    shape = (*shapes[0][:place], sum(own[place] for own in shapes), *shapes[0][place + 1 :])
    filled = [part for part, own in zip(parts, shapes, strict=True) if 0 not in own]
    if len(filled) < 2:
        return _operand(recorder, filled[0]) if filled else recorder.spread(recorder.constant(0.0), ELEMENT, shape)
    return recorder.add("concatenate", tuple(_operand(recorder, x) for x in filled), "float", place, ELEMENT, shape)


def matmul(recorder: Recorder, a: Node, b: Node, precision: object = None) -> Node:
    if not isinstance(precision, str | None) or precision not in PRECISIONS:
        raise rule_error(f'precision must be "bfloat16" or None, not {precision!r}.')
    left, right = recorder.own_shape(a), recorder.own_shape(b)
    problem = f"values of shapes {left} and {right} cannot be multiplied as matrices"
    if not left or not right:
        raise rule_error(f"{problem}. Write * to scale by a number.")
    if left[-1] != right[-2:][0]:
        raise rule_error(f"{problem}: {left[-1]} columns meet {right[-2:][0]} rows.")
    batch = broadcast(left[:-2], right[:-2])
    if batch is None:
        raise rule_error(f"{problem}: their leading axes do not broadcast.")
    # As in NumPy, a vector is a row on the left and a column on the right, and the result lacks that axis.
    rows, columns = left[-2:-1], right[1:][-1:]
    a = _operand(recorder, a if rows else reshape(recorder, a, (1, *left)))
    b = _operand(recorder, b if columns else reshape(recorder, b, (*right, 1)))
    shape = (*batch, *(rows or (1,)), *(columns or (1,)))
    product = recorder.add("matmul", (a, b), "float", precision, ELEMENT, shape)
    return reshape(recorder, product, (*batch, *rows, *columns))


def decompose(recorder: Recorder, kind: str, x: Node) -> list[Node]:
    shape = _need_axes(recorder, x, 2, f"fo.{kind}")
    if kind in ("eigh", "cholesky") and shape[-1] != shape[-2]:
        raise rule_error(f"fo.{kind} needs a square matrix, but this value has shape {shape}.")
    x = _operand(recorder, x)
    return [recorder.add(kind, (x,), "float", i, ELEMENT, own) for i, own in enumerate(results_of(kind, shape))]


def solve_triangular(recorder: Recorder, a: Node, b: Node, lower: bool) -> Node:
    left, right = _need_axes(recorder, a, 2, "fo.solve_triangular"), recorder.own_shape(b)
    problem = f"fo.solve_triangular cannot solve with values of shapes {left} and {right}"
    if left[-1] != left[-2] or left[-1:] != right[-2:][:1]:
        raise rule_error(f"{problem}: the first must be square, and the second must have as many rows.")
    batch = broadcast(left[:-2], right[:-2])
    if batch is None:
        raise rule_error(f"{problem}: their leading axes do not broadcast.")
    b = _operand(recorder, b if len(right) > 1 else reshape(recorder, b, (*right, 1)))
    shape = (*batch, *recorder.shape_of(b)[-2:])
    solution = recorder.add("solve_triangular", (_operand(recorder, a), b), "float", lower, ELEMENT, shape)
    return reshape(recorder, solution, (*batch, *right[-2:]))


def argsort(recorder: Recorder, x: Node) -> Node:
    shape = _need_axes(recorder, x, 1, "fo.argsort")
    return recorder.add("argsort", (recorder.shaped(recorder.number(x)),), "index", None, SUMMED, shape)


def take(recorder: Recorder, x: Node, indices: Node, axis: object) -> Node:
    place, lined_up = _lined_up(recorder, "fo.take", x, indices, axis)
    x = move_axis(recorder, _operand(recorder, x), place, -1)
    shape = (*recorder.shape_of(x)[:-1], recorder.shape_of(lined_up)[-1])
    taken = recorder.add("take", (x, lined_up), "float", None, ELEMENT, shape)
    return (
        move_axis(recorder, taken, -1, place) if recorder.own_shape(indices) else reshape(recorder, taken, shape[:-1])
    )


def put(recorder: Recorder, x: Node, indices: Node, values: Node, axis: object) -> Node:
    place, lined_up = _lined_up(recorder, "fo.put", x, indices, axis)
    if _may_repeat(recorder, lined_up):
        raise rule_error(
            "fo.put needs indices that cannot repeat, but along their last axis these come from several sorts. Slice "
            "the sorted axis, as in order[..., :1]."
        )
    shape, count = recorder.own_shape(x), recorder.shape_of(lined_up)[-1]
    slots = (*shape[:place], count, *shape[place + 1 :])
    wanted = slots if recorder.own_shape(indices) else shape[:place] + shape[place + 1 :]  # as `take` gives them
    values = recorder.spread(recorder.number(values), ELEMENT, wanted, "the part that fo.put fills")
    x, values = (move_axis(recorder, y, place, -1) for y in (_operand(recorder, x), reshape(recorder, values, slots)))
    filled = recorder.add("put", (x, lined_up, values), "float", None, ELEMENT, recorder.shape_of(x))
    return move_axis(recorder, filled, -1, place)


def _lined_up(recorder: Recorder, what: str, x: Node, indices: Node, axis: object) -> tuple[int, Node]:
    """The axis, and the indices in a shape that broadcasts against `x` once that axis is its last."""
    if indices.dtype != "index":
        raise rule_error(f"{what} needs indices that come from fo.argsort. For fixed ones, write a slice: x[:, :3].")
    shape, given = recorder.own_shape(x), recorder.own_shape(indices)
    place = axis_of(axis, shape)
    if (reach := recorder.own_shape(base_of(indices))[-1]) > shape[place]:
        raise rule_error(
            f"indices of shape {given} order {reach} values, but axis {place} of the value of shape {shape} is shorter."
        )
    batch = given[:-1]
    while len(batch) > place and batch[0] == 1:  # as a reduction leaves them
        batch = batch[1:]
    if len(batch) > place or broadcast(batch, shape[: len(batch)]) != shape[: len(batch)]:
        raise rule_error(
            f"indices of shape {given} cannot index axis {place} of a value of shape {shape}. Their leading axes are "
            "a batch, and must be the value's."
        )
    count = given[-1] if given else 1
    return place, reshape(recorder, indices, (*batch, *[1] * (len(shape) - len(batch) - 1), count))


def _may_repeat(recorder: Recorder, indices: Node) -> bool:
    """One sort gives each index once. So this follows the number of each index's sort through the views."""
    *batch, length = recorder.shape_of(base_of(indices))
    sorts = np.broadcast_to(np.arange(math.prod(batch)).reshape(*batch, 1), (*batch, length))
    for view in live([indices], lambda node: node.op not in VIEWS)[1:]:
        sorts = VIEWS[view.op](sorts, view.attr)
    return bool((sorts != sorts[..., :1]).any())


def _operand(recorder: Recorder, x: Node) -> Node:
    """A routine computes in the precision of the elements."""
    x = recorder.number(x)
    return x if x.extent == ELEMENT else recorder.spread(x, ELEMENT, recorder.own_shape(x))


def _need_axes(recorder: Recorder, x: Node, count: int, what: str) -> Shape:
    shape = recorder.own_shape(x)
    if len(shape) < count:
        raise rule_error(
            f'{what} needs {count} or more axes, but for "{recorder.name}", of shape {recorder.shape}, this value has '
            f"shape {shape}. Branch on p.ndim, or put this tensor in a group with another rule."
        )
    return shape
