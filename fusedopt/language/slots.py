"""The state of the rules that are being traced: its slots, what they start from, and what is assigned to them."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field

from . import extents
from .errors import Origin, origin_of, rule_error, user_frame
from .extents import ELEMENT, MODEL, STEP, Per
from .formula import name_of
from .graph import Node, live
from .recorder import Recorder
from .reductions import state_layout
from .rule import suggest
from .shaping import lengths
from .state import Revision
from .trace import Slot


@dataclass
class Uses:
    """What rules have done with their state on this path. A rehearsal of an inner rule leaves it as it was."""

    stores: dict[str, Node] = field(default_factory=dict)
    starts: dict[str, Node] = field(default_factory=dict)
    inited: set[str] = field(default_factory=set)
    first_reads: dict[str, Origin] = field(default_factory=dict)


class Slots:
    """A slot's name is its wrapper's prefix, if it has one, and then its name in the rule."""

    def __init__(self, recorder: Recorder) -> None:
        self.declared: dict[str, Slot] = {}
        self.fills: dict[str, Node] = {}
        self.started: dict[str, Origin] = {}
        self.uses = Uses()
        self._recorder = recorder
        self._starts: dict[str, Node] = {}  # those of rehearsals too

    def declare(self, slot: str, per: Per, shape: object) -> None:
        """The first half of `s.init`, which `start` completes."""
        uses = self.uses
        if slot in uses.inited or slot in uses.first_reads or slot in uses.stores:
            raise rule_error(f"{_in_rule(slot)} is already in use. Call s.init once, at the top of the rule.")
        uses.inited.add(slot)
        extent, own = state_layout(self._recorder, per)
        if shape is not None:
            if per != "element":
                raise rule_error("s.init takes per or shape, not both. Give the shape that the state has.")
            own = lengths(shape, "the shape of state")
            self._recorder.use_shapes()
        self.declared[slot] = Slot(extent, False, own)

    def start(self, slot: str, given: Node, has_run: Callable[[], bool]) -> None:
        """`has_run` branches on the rule's count, so it is called only if the start is not one number."""
        extent, own = self.declared[slot].extent, self.declared[slot].shape
        fitted = self._fitted(slot, given)
        node = given.args[0] if given.op == "spread" else given  # np.zeros_like(p) is as constant as 0.0
        self.declared[slot] = Slot(extent, extent == ELEMENT and node.extent == STEP and own is None, own)
        if node.extent == STEP:
            self.fills[slot] = node
        elif not has_run():
            node = self._recorder.spread(node, extent) if node.shape is None and own is None else fitted
            self._starts[slot] = self.uses.starts[slot] = self.uses.stores[slot] = node
        else:
            self.started[slot] = origin_of(user_frame())

    def read(self, slot: str) -> Node:
        self.uses.first_reads.setdefault(slot, origin_of(user_frame()))
        self.declared.setdefault(slot, self._plain_slot())
        return self.current(slot)

    def current(self, slot: str) -> Node:
        return self.uses.stores.get(slot) or self._starts.get(slot) or self._stored(slot)

    def assign(self, slot: str, node: Node) -> None:
        self.declared.setdefault(slot, self._plain_slot())
        self.uses.stores[slot] = self._fitted(slot, node)

    def revise(self, prefixes: Container[str], revision: Revision) -> None:
        stores = self.uses.stores
        for slot in [slot for slot in stores if slot[: slot.rfind(".") + 1] in prefixes]:
            old = self.uses.starts.get(slot) or self._stored(slot)
            self.declared[slot], stores[slot] = revision(slot, self.declared[slot], stores[slot], old)

    def check_reads(self, prefix: str) -> None:
        """Refuses state that the rule with this prefix has only read."""
        written = [*self.uses.stores, *self.uses.inited]
        for slot, origin in self.uses.first_reads.items():
            name = slot.removeprefix(prefix)
            if slot.startswith(prefix) and "." not in name and slot not in written:
                raise rule_error(
                    f"s.{name} is read but never assigned on this path, which is taken for a typo. "
                    + (f"{suggest(slot, written)} " if written else "")
                    + f"If only some steps assign it, put s.init({name}=0.0) at the top of the rule.",
                    origin,
                )

    def _plain_slot(self) -> Slot:
        """For state that no `s.init` declares."""
        return Slot(ELEMENT, self._recorder.subspace is None, self._recorder.subspace)

    def _stored(self, slot: str) -> Node:
        node = self._recorder.leaf("state", slot, self.declared[slot].extent, slot)
        node.shape = self.declared[slot].shape
        return node

    def _fitted(self, slot: str, node: Node) -> Node:
        """`node` for each value of the state."""
        extent, shape, describe = self.declared[slot].extent, self.declared[slot].shape, self._recorder.describe
        if (node.shape is None or extent == MODEL) and not extents.within(node.extent, extent):
            parts = live([node], lambda part: part.op == "reduce")
            culprit = next(part for part in parts if not extents.within(part.extent, extent))
            raise rule_error(
                f"{_in_rule(slot)} holds one value for each {describe(extent)}, but is given one for each "
                f"{describe(culprit.extent)}, through {name_of(culprit, 2)}. Reduce it first, as with "
                "fo.mean(x, per=...), with the same per as in s.init."
            )
        return self._recorder.spread(node, extent, shape, _in_rule(slot))


def _in_rule(slot: str) -> str:
    return f"s.{slot.rpartition('.')[2]}"
