"""What each slot of state needs of its format, over all the paths that a rule may come to take."""

import functools
from collections.abc import Callable, Iterable, Sequence

from ..compiler.harms import Harm, Uses, slowness, worst
from ..compiler.moments import factors
from ..language.graph import Node
from ..language.rule import Layer
from ..language.trace import Trace

Hyper = Callable[[Sequence[Node]], Sequence[float]]  # gives the hyperparameters that go into those nodes

COPY = Harm("float32", "it holds a copy of the weights, or starts from values of its own")


class Needs:
    """What some paths do with each slot. A slot keeps its first format, so that must suit later paths too."""

    def __init__(self, layers: Sequence[Layer], paths: Iterable[tuple[Trace, bool]]) -> None:
        """Each path comes with whether it needs another value of a bool. The first is the one being taken."""
        self.copies: set[str] = set()  # the slots that hold a copy of the weights
        self.linear: set[str] = set()  # those that go into a matrix product
        self.divisors: dict[str, set[str]] = {}  # for a slot, those that the step divides it by
        self.conditions: dict[str, int] = {}  # for a slot under `fo.when`, the extent of its conditions
        self.has_matrices = False  # whether any path works on whole matrices
        self._harms: dict[str, Harm | None] = {}
        self._averages: dict[str, list[Node]] = {}
        self._resets: set[str] = set()
        self._slowness = functools.lru_cache(64)(functools.partial(_slowness, self._averages, _defaults(layers)))
        usual: set[str] = set()
        for trace, is_flagged in paths:
            usual = usual or set(trace.slots)
            self.copies.update(name for name, slot in trace.slots.items() if not slot.narrowable)
            self.linear.update(factors(trace.stores, trace.result))
            for name, slot in trace.slots.items():
                if slot.condition is not None:
                    self.conditions[name] = self.conditions.get(name, 0) | slot.condition
            self.has_matrices |= bool(trace.shaped)
            # A flag that brings new state, such as `centered`, is set before a run: it must not widen the other state.
            new = trace.slots.keys() - usual
            self._add(Uses(trace), new if is_flagged and new else trace.slots.keys())

    def _add(self, uses: Uses, names: Iterable[str]) -> None:
        names = set(names)
        for name, harm in uses.harms():
            if name in names:
                self._harms[name] = worst([self._harms.get(name), harm])
        for name, node in uses.averages().items():
            if name in names:
                self._averages.setdefault(name, []).append(node)
        for above, below in uses.quotients():
            if above in names:
                self.divisors.setdefault(above, set()).add(below)
        self._resets |= uses.resets() & names

    def harm_to(self, name: str, hyper: Hyper) -> Harm | None:
        """The worst that a narrow format could do to the slot, under the present hyperparameters."""
        if name in self.copies:
            return COPY
        slow = self._slowness(name, tuple(hyper(self._averages[name]))) if name in self._averages else None
        if slow and slow.least == "float32" and name in self._resets:  # it is a sum of only so many steps
            slow = slow._replace(least="bfloat16")
        return worst([self._harms.get(name), slow])


def ruins(trace: Trace) -> dict[str, str]:
    """The slots for which no narrow format is sound on this path, each with the reason."""
    found = {name: harm.why for name, harm in Uses(trace).harms() if harm.least == "float32"}
    return found | {
        name: COPY.why for name, slot in trace.slots.items() if slot.is_like_parameter and not slot.narrowable
    }


def _slowness(
    averages: dict[str, list[Node]], defaults: dict[str, float], name: str, hyper: tuple[float, ...]
) -> Harm | None:
    """The harm from an average's decay. That is often warmed up, so it counts as no quicker than the rule's default."""

    def given(node: Node) -> float:
        return hyper[node.attr]

    def usual(node: Node) -> float:
        return defaults.get(node.label or "", given(node))

    return worst(slowness(name, node, values) for node in averages[name] for values in (given, usual))


def _defaults(layers: Sequence[Layer]) -> dict[str, float]:
    """The default of each hyperparameter that is a number, by the label of its node."""
    named: dict[str, float] = {}
    for layer in layers:
        for name, value in layer.definition.defaults.items():
            items = {f"{name}_{i}": item for i, item in enumerate(value)} if isinstance(value, tuple) else {name: value}
            named |= {layer.prefix + label: item for label, item in items.items() if isinstance(item, float)}
    return named
