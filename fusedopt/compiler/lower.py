"""Rewrites a stage into primitives: derived ops, storage formats, rounding, noise and zeroing."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..formats import FLOATS, ROUNDINGS, Float, Format, Narrow, ScaledInt4
from ..formats.floats import FLOAT16, NATIVE_FLOAT16
from ..language.conditions import conditions_of
from ..language.extents import ELEMENT, MODEL, STEP, TENSOR, describe, varies
from ..language.graph import Node
from ..language.values import Value, constant, leaf, select
from . import elementary, trigonometry
from .body import Body, Operand
from .buffers import Access, Pass
from .hoist import Hoisted, label_of
from .kernel import Target
from .noise import Noise
from .plan import Stage
from .scales import EXPONENT, SCALE

_SPELLINGS: dict[str, Callable[..., Value]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "lt", "le", "xor")},
    **{op: getattr(elementary, op) for op in ("exp", "expm1", "log", "log1p", "tanh", "atan2", "sign", "copysign")},
    **{op: getattr(elementary, op) for op in ("floor", "minimum", "maximum", "isfinite")},
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "div": operator.truediv,
    "floordiv": elementary.floor_divide,
    "mod": elementary.remainder,
    "pow": elementary.power,
    "sqrt": Value.sqrt,
    "eq": Value.eq,
    "ne": Value.ne,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "where": select,
    "spread": lambda x: x,
}

# The exponents that NumPy also treats apart, and the next few, which are exact enough as products.
POWERS: dict[float, Callable[[Value], Value]] = {
    1.0: lambda x: x,
    2.0: lambda x: x * x,
    3.0: lambda x: x * x * x,
    4.0: lambda x: (x * x) * (x * x),
    0.5: Value.sqrt,
    -0.5: lambda x: 1.0 / x.sqrt(),
    -1.0: lambda x: 1.0 / x,
}


def spell(node: Node, value_of: Callable[[Node], Value]) -> Value:
    """An op of the language, in primitives."""
    if node.op == "pow" and node.args[1].op == "const" and node.args[1].attr in POWERS:
        return POWERS[node.args[1].attr](value_of(node.args[0]))
    if node.op == "pow" and node.args[0].op == "abs":
        return elementary.power_of_size(*map(value_of, node.args))
    return _SPELLINGS[node.op](*map(value_of, node.args))


class Storage(NamedTuple):
    """How one tensor's arrays are stored."""

    param: str
    grad: str | None
    slots: tuple[tuple[str, Format], ...]  # by name
    inputs: tuple[tuple[str, str], ...]  # name and dtype, of hyperparameters that are arrays
    rounding: str
    sparse: bool
    huge: bool  # its indices need more than 32 bits
    second_moments: frozenset[str] = frozenset()  # the slots that must not round to zero
    scaled: tuple[tuple[str, int], ...] = ()  # the slots that have a scale for each column, and the extent of those


def lower(title: str, stage: Stage, mode: str, storage: Storage, hoisted: Hoisted | None, target: Target) -> Body:
    """`mode` says where the result goes: "step", "updates" or "evaluate". "backup" and "restore" copy the weights."""
    return Lowering(title, stage, storage, hoisted, target).run(mode)


class Lowering:
    def __init__(self, title: str, stage: Stage, storage: Storage, hoisted: Hoisted | None, target: Target) -> None:
        self._stage, self._storage, self._hoisted, self._wide = stage, storage, hoisted, target.wide
        self._target = target
        self._slots = {name: format.short if target.interleaves else format for name, format in storage.slots}
        self._values: dict[Node, Value] = {}
        self._nodes = stage.nodes()
        state = [*stage.stores, *(node.attr for node in self._nodes if node.op == "state" and node.extent == ELEMENT)]
        is_double = "float64" in [storage.param, *(self._slots[slot].name for slot in state)]
        compute = stage.compute if isinstance(stage, Pass) else "float64" if is_double else "float32"
        self._compute = compute if stage.extent == ELEMENT else target.wide
        sparse = storage.sparse and varies(stage.extent, 0)
        self._body = Body(title, stage.extent, self._compute, sparse, _notes(stage, storage))
        self._graph = self._body.graph
        self._param = Operand("param", None, FLOATS[storage.param].stored, ELEMENT, "p")
        self._grad = Operand("grad", None, FLOATS[storage.grad or storage.param].stored, ELEMENT, "g")
        self._rounding = ROUNDINGS[storage.rounding]

    def run(self, mode: str) -> Body:
        body, stage = self._body, self._stage
        for node in self._nodes:
            if node.extent != STEP:
                self._graph.origin = node.origin
                self._values[node] = self._lower(node).named(node.label)
        self._graph.origin = None
        for node in stage.reductions:
            self._reduce(node)
        for node in stage.temporaries:
            operand = self._scratch("temporary", node)
            body.writes[operand] = self._number(node, operand.dtype).node
        for access, node in stage.buffers.items() if isinstance(stage, Pass) else ():
            dtype = "float64" if access.buffer.dtype == "float64" else "float32"
            self._write([_buffer(access)], [FLOATS[access.buffer.dtype].round(self._number(node, dtype))])
        for slot, node in stage.stores.items():
            self._store(slot, node)
        for slot, node in stage.columns.items() if stage.extent != ELEMENT else ():
            self._write(self._buffers("state", slot, ELEMENT)[-1:], [self._values[node]])
        if stage.result is not None:
            self._write_result(stage.result, mode)
        if mode in ("backup", "restore"):
            ends = [self._param, self._param._replace(role="output", label="backup")]
            body.writes[ends[mode == "backup"]] = body.read(ends[mode == "restore"]).node
        if stage.clears:
            body.writes[self._grad] = constant(self._graph, 0, self._grad.dtype).node
            body.kept += [self._gradient().node] * body.sparse
        return body.finish()

    def _lower(self, node: Node) -> Value:
        dtype = self._compute if node.extent == ELEMENT else self._wide
        if self._stage.loads(node):
            loaded = self._body.read(self._scratch("total" if node.op == "reduce" else "temporary", node))
            return loaded.ne(0.0) if node.dtype == "bool" else loaded
        if node.op == "load":
            loaded = self._decoded(FLOATS[node.attr.buffer.dtype], _buffer(node.attr))
            return loaded.ne(0.0) if node.dtype == "bool" else loaded.to(dtype)
        if node.op == EXPONENT:
            return self._scaled(node.attr[0]).exponent(self._get(node.args[0], dtype).to("float32"))
        if node.op == SCALE:
            return self._scaled(node.attr[0]).column(
                self._values[node.args[0]], self._values[node.args[1]], node.attr[1]
            )
        if node.op == "arange":
            return leaf(self._graph, "position", "uint32", 0).to(dtype)
        if node.args:
            return spell(node, lambda arg: self._get(arg, dtype))
        if node.op in ("uniform", "normal"):
            noise: Value = getattr(self._noise, node.op)(repr(node.attr), dtype)
            return noise
        if node.op == "input":
            return self._input(node, dtype)
        if node.op == "size":
            return self._size(node.attr)
        if node.op == "state":
            return self._state(node.attr, node.extent).to(dtype)
        return (self._weight() if node.op == "param" else self._gradient()).to(dtype)

    def _get(self, node: Node, dtype: str) -> Value:
        if node.extent != STEP:
            value = self._values[node]
            return value if node.dtype == "bool" else value.to(dtype).named(node.label)
        assert self._hoisted
        if self._hoisted.is_literal(node):
            literal = constant(self._graph, float(node.attr), dtype)
            return literal.ne(0.0) if node.dtype == "bool" else literal
        # One with no name of its own is shown under the line that computes it.
        origin, self._graph.origin = self._graph.origin, node.origin if label_of(node) == "hoisted" else None
        scalar = self._body.read(Operand("scalars", None, self._wide, STEP, "scalars"), self._hoisted.scalars[node])
        value = (scalar.ne(0.0) if node.dtype == "bool" else scalar.to(dtype)).named(label_of(node))
        scalar.named(f"{label_of(node)}_wide")
        self._graph.origin = origin
        return value

    def _number(self, node: Node, dtype: str) -> Value:
        """A condition is stored as 1 or 0."""
        value = self._get(node, dtype)
        return select(value, constant(self._graph, 1.0, dtype), 0.0) if node.dtype == "bool" else value

    def _scratch(self, role: str, node: Node) -> Operand:
        label = node.label or (node.attr[0] if node.op == "reduce" else "value")
        dtype = node.dtype if node.op == SCALE else self._wide
        return Operand(role, node, dtype, node.extent, f"{label}_parts" if role == "partial" else label)

    def _float(self, dtype: str) -> Float:
        format = FLOATS[dtype]
        return NATIVE_FLOAT16 if format is FLOAT16 and self._target.converts_half else format

    def _decoded(self, format: Format, *operands: Operand) -> Value:
        stored = [self._body.read(operand) for operand in operands]
        value = format.decode(*stored).named(operands[0].label)
        for each, operand in zip(stored, operands, strict=True):
            each.named(operand.label if operand.buffer else f"{operand.label}_stored")
        return value

    def _companion(self) -> list[Operand]:
        companion = self._rounding.companion
        return _operands("state", *companion, ELEMENT) if companion else []

    def _weight(self) -> Value:
        format, kept = self._float(self._storage.param), map(self._body.read, self._companion())
        if not (self._rounding.companion and isinstance(format, Narrow)):
            return self._decoded(format, self._param)
        return self._rounding.read(format, self._body.read(self._param).named("p_stored"), *kept)

    def _gradient(self) -> Value:
        value = self._decoded(self._float(self._storage.grad or self._storage.param), self._grad).to(self._compute)
        return value.apply("fold", value).named("g_summed") if self._body.sparse else value

    def _input(self, node: Node, dtype: str) -> Value:
        format, label = dict(self._storage.inputs)[node.attr], node.label or node.attr
        if format in FLOATS:
            operand = Operand("input", node.attr, FLOATS[format].stored, node.extent, label)
            return self._decoded(self._float(format), operand).to(dtype)
        bits = 8 if format == "bool" else int(format.strip("uint"))
        whole = self._body.read(Operand("input", node.attr, f"uint{bits}", node.extent, label))
        if format == "bool":
            return whole.to("uint32").ne(0)
        whole = whole.to("uint64")
        if format.startswith("int"):  # extend the sign
            return ((whole ^ (1 << bits - 1)) - (1 << bits - 1)).view("int64").to(dtype)
        return whole.to(dtype)

    def _size(self, axes: int) -> Value:
        listed = self._storage.sparse and varies(axes, 0)
        size = leaf(self._graph, "field", "int64", ("size", axes & ~(4 * listed)))
        if listed:
            size *= self._body.read(Operand("row_count", None, "int64", STEP, "row_count"))
        return size.to(self._wide)

    def _buffers(self, role: str, slot: str, extent: int) -> list[Operand]:
        operands = _operands(role, slot, self._slots[slot], extent)
        if columns := dict(self._storage.scaled).get(slot):
            operands[-1] = operands[-1]._replace(extent=columns, blockwise=False)
        return operands

    def _state(self, slot: str, extent: int) -> Value:
        return self._decoded(self._slots[slot], *self._buffers("state", slot, extent))

    def _store(self, slot: str, node: Node) -> None:
        format = self._slots[slot]
        # Every tensor reads the model's state, so its next value waits aside until all are done.
        operands = self._buffers("next" if node.extent == MODEL else "state", slot, node.extent)
        conditions, node = ([], node) if node.extent == MODEL else conditions_of(node, slot)
        value = self._get(node, self._compute).to("float64" if format.name == "float64" else "float32")
        columns = []
        if isinstance(format, ScaledInt4):
            old = self._body.read(operands.pop())
            columns.append(self._values[self._stage.columns[slot]] if slot in self._stage.columns else old)
        self._write(operands, self._encoded(slot, value, slot in self._storage.second_moments, columns), conditions)

    def _encoded(self, slot: str, value: Value, floors: bool, columns: list[Value]) -> Sequence[Value]:
        if (format := self._slots[slot]).blockwise:
            value = select(leaf(self._graph, "active", "bool"), value, 0.0)
        return format.encode(value, lambda: self._noise.dither(), floors, *columns)

    def _scaled(self, slot: str) -> ScaledInt4:
        format = self._slots[slot]
        assert isinstance(format, ScaledInt4)
        return format

    def _write(self, operands: Sequence[Operand], values: Sequence[Value], conditions: Sequence[Node] = ()) -> None:
        self._body.conditions |= {key: [self._get(node, self._compute).node for node in conditions] for key in operands}
        self._body.writes |= {operand: value.node for operand, value in zip(operands, values, strict=True)}

    def _write_result(self, node: Node, mode: str) -> None:
        format = self._float(self._storage.param)
        conditions, node = conditions_of(node) if mode == "step" else ([], node)
        value = self._get(node, self._compute).to("float64" if format.name == "float64" else "float32")
        if mode == "step" and isinstance(format, Narrow):
            stored, *kept = self._rounding.write(format, value, lambda: self._noise.dither())
            self._write(self._companion(), kept, conditions)
        else:
            stored = format.round(value)
        if mode == "updates":
            new = format.decode(stored) if self._storage.rounding == "nearest" else value
            update = (new - self._weight()).named("update")
            self._write([Operand("output", None, update.dtype, ELEMENT, "update")], [update])
        else:
            self._write([self._param], [stored], conditions)

    def _reduce(self, node: Node) -> None:
        kind, self._graph.origin = node.attr[0], node.origin
        value = self._get(node.args[0], self._compute if node.args[0].extent == ELEMENT else self._wide)
        value = value * 0.0 if kind == "nonfinite" else value
        value = value if node in self._stage.logged and self._target.narrow_sums else value.to(self._wide)
        operand = self._scratch("partial", node)._replace(extent=node.extent | TENSOR)
        self._body.sums[operand] = (
            "max" if kind == "max" else "add",
            (value * value if kind == "squares" else value).node,
        )
        self._graph.origin = None

    @functools.cached_property
    def _noise(self) -> Noise:
        key = leaf(self._graph, "field", "int64", ("noise_key", 0)).view("uint64")
        count = self._body.read(Operand("count", None, "uint64", STEP, "count")).named("count")
        low, high = (leaf(self._graph, "position", "uint32", half) for half in (0, 1))
        return Noise(key, count, low.named("index"), high if self._storage.huge else None)


def _operands(role: str, name: str, format: Format, extent: int) -> list[Operand]:
    """One for each buffer."""
    return [
        Operand(
            role, name, buffer.stored, extent, name + buffer.suffix.replace(":", "_"), i, buffer.per, format.blockwise
        )
        for i, buffer in enumerate(format.buffers)
    ]


def _buffer(access: Access) -> Operand:
    return Operand("buffer", access, FLOATS[access.buffer.dtype].stored, access.extent, access.buffer.label)


def _notes(stage: Stage, storage: Storage) -> tuple[str, ...]:
    kinds = {ELEMENT: f"pass {stage.number}", MODEL: "one value for the model"}
    kind = (
        kinds.get(ELEMENT if isinstance(stage, Pass) and stage.shape else stage.extent)
        or f"one value for each {describe(stage.extent)}"
    )
    arrays = [("p", storage.param), ("g", storage.grad), *storage.slots, *storage.inputs]
    key = [f"{name} {format}" for name, format in arrays if format]
    key += [f"{storage.rounding} rounding"] * (storage.rounding != "nearest") + ["sparse rows"] * storage.sparse
    return kind, "key: " + ", ".join(key)
