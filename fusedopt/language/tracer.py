"""Runs a nest of rules on traced values, along one path, and collects what it does."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice
from numbers import Real
from typing import Any

from .conditions import where_on
from .copies import copies_of_weights
from .errors import MissingName, Origin, RuleError, rule_error
from .expr import Expr, node_of
from .extents import ELEMENT, STEP, TENSOR, Per, Shape
from .generators import refusing_draws
from .graph import Node, live
from .recorder import ACTIVE, Reads, Recorder, Undecided
from .reductions import reduce
from .rewording import explained
from .rule import Layer, suggest
from .slots import Slots, Uses
from .state import Inner, Revision, State
from .trace import Input, PerTensor, Situation, Trace
from .variables import variables_of


def _as_written(slot: str) -> str:
    """As in `s.m`, or `ema.s.average` for a wrapper's."""
    wrapper, dot, name = slot.rpartition(".")
    return f"{wrapper}{dot}s.{name}"


@dataclass
class _Effects:
    """What rules have done on this path, apart from using state. A rehearsal of an inner rule leaves it as it was."""

    reports: list[tuple[str | PerTensor, Node]] = field(default_factory=list)
    results: dict[int, Node] = field(default_factory=dict)
    called: set[int] = field(default_factory=set)
    variables: dict[str, Node] = field(default_factory=dict)


class Tracer:
    """One run of the rules. `assumed` answers the `if`s that have no one value, and `contrary` turns guards round."""

    def __init__(
        self,
        layers: Sequence[Layer],
        functions: Sequence[Callable[..., Any]],
        situation: Situation,
        assumed: list[bool],
        contrary: tuple[int, ...] = (),
    ) -> None:
        self._layers, self._functions, self._situation = layers, functions, situation
        self._recorder = Recorder(situation.name, situation.shape, situation.eps, assumed)
        self._recorder.contrary = contrary
        self._effects = _Effects()
        self._slots = Slots(self._recorder)
        self._asked: set[int] = set()
        self._known: set[int] = set()  # layers that have run or been rehearsed, other than to evaluate
        self._given: dict[int, tuple[Shape | None, Node, Node]] = {}  # each layer's subspace, `p` and `g`
        self._evaluations: dict[tuple[int, Node], Node] = {}  # by layer and its `p`
        self._numbers = count()
        self._param = self._recorder.leaf("param", None, ELEMENT, "p")
        self._grad = self._recorder.leaf("grad", None, ELEMENT, "g")
        self._hyper = {name: self._trace_hyper(name, value) for name, value in situation.hyper.items()}

    def run(self) -> Trace:
        recorder, effects, slots, uses = self._recorder, self._effects, self._slots, self._slots.uses
        token = ACTIVE.set(recorder)
        try:
            scale = recorder.leaf("grad_scale", None, STEP, "grad_scale", self._situation.grad_scale)
            if recorder.decide(recorder.apply("ne", scale, recorder.constant(1.0))):
                self._grad = recorder.apply("div", self._grad, scale)
                self._grad.label, self._grad.origin = "g_unscaled", None
            result = self._run_layer(0, self._param, self._grad)
            self._name_nodes(result)
        finally:
            ACTIVE.reset(token)
            recorder.frames.clear()  # in a cycle, they would keep their callers alive, and so the optimizer's state
        stores = {} if self._situation.evaluating else uses.stores
        if self._situation.evaluating and any(node.op == "grad" for node in live([result])):
            raise rule_error("there is no gradient while evaluating. Use only p and the state.", result.origin)
        copies = copies_of_weights(where_on(stores), {result, *effects.results.values()})
        return Trace(
            param=self._param,
            grad=self._grad,
            result=result,
            slots={
                name: replace(slot, narrowable=False) if name in copies else slot
                for name, slot in slots.declared.items()
            },
            fills=slots.fills,
            starts=uses.starts,
            started=slots.started,
            stores={name: node for name, node in stores.items() if (node.op, node.attr) != ("state", name)},
            reports=[] if self._situation.evaluating else effects.reports,
            shared=recorder.shared,
            guards=recorder.guards,
            ran=tuple(depth in effects.results for depth in range(len(self._layers))),
            reads=recorder.reads,
            shape=recorder.shape,
            inputs=recorder.inputs.shapes,
            shaped=recorder.first_shaped or self._first_unaligned(result),
            variables=effects.variables | {_as_written(slot): node for slot, node in stores.items()},
        )

    def _first_unaligned(self, result: Node) -> Origin | None:
        """The first line that uses an array of hyperparameters in its own shape, as a sum of it does."""
        recorder, effects = self._recorder, self._effects
        roots = [result, *self.assigned(), *(node for _, node in effects.reports), *recorder.shared]
        if not recorder.inputs.movable or recorder.inputs.movable.isdisjoint(nodes := live(roots)):
            return None
        recorder.read(Reads.SHAPE)
        users = (node.origin for node in nodes if not recorder.inputs.movable.isdisjoint(node.args))
        return next(users, None) or self._layers[0].definition.origin

    @property
    def has_read_shape(self) -> bool:
        """So far, even if the rule has raised."""
        return bool(self._recorder.reads)

    def fails(self) -> bool:
        """Whether the rule raises right after the last assumed branch, or after the contrary one."""
        try:
            self.run()
        except (ValueError, RuleError, Undecided) as error:
            return self._recorder.just_assumed and not isinstance(error, Undecided)
        return False

    def count(self, depth: int) -> Expr:
        so_far = self._count_so_far(depth)
        if self._situation.evaluating:
            return self._expr(so_far)
        t = self._recorder.apply("add", so_far, self._recorder.constant(1.0))
        t.label = self._layers[depth].prefix + "t"
        return self._expr(t)

    def ask_evaluating(self, depth: int) -> bool:
        self._asked.add(depth)
        return self._situation.evaluating

    def init(self, depth: int, name: str, start: object, per: Per, shape: object) -> None:
        slot = self._layers[depth].prefix + name
        self._slots.declare(slot, per, shape)
        self._slots.start(slot, self._number(start), lambda: self._recorder.decide(self._count_so_far(depth)))

    def read(self, depth: int, name: str) -> Expr:
        return self._expr(self._slots.read(self._layers[depth].prefix + name))

    def assigned(self) -> list[Node]:
        return list(self._slots.uses.stores.values())

    def assign(self, depth: int, name: str, value: object) -> None:
        self._slots.assign(self._layers[depth].prefix + name, self._number(value))

    def report(self, name: str, value: object, per: object) -> None:
        if not isinstance(name, str):
            raise rule_error('a report needs a name, as in s.report("clipped", abs(g) > limit).')
        if not isinstance(per, str) or per not in ("model", "tensor"):
            raise rule_error(f'a report takes per="model" or per="tensor", not {per!r}.')
        node, recorder, taken = self._number(value), self._recorder, dict(self._effects.reports)
        if PerTensor(name) in taken or (per == "tensor" and name in taken):
            raise rule_error(f'{name!r} is reported twice. A report with per="tensor" needs a name of its own.')
        if per == "tensor":
            node = recorder.spread(reduce(recorder, "sum", node, TENSOR), TENSOR)
        self._effects.reports.append((PerTensor(name) if per == "tensor" else name, node))

    def call_inner(self, depth: int, p: object, g: object, overrides: dict[str, Any]) -> Expr:
        if depth in self._effects.called:
            raise rule_error("inner is called twice. Call it at most once a step, and keep its result in a variable.")
        self._effects.called.add(depth)
        changes = {}
        for name, value in overrides.items():
            full = self._inner_name(depth, name, self._hyper)
            if full is None:
                raise rule_error(f"the inner rule has no hyperparameter {name!r}. {suggest(name, self._hyper)}")
            changes[full] = self._override(value)
        recorder = self._recorder
        given = [recorder.for_each_weight(self._number(x), "without fo.update, the inner rule's p") for x in (p, g)]
        if self._given.setdefault(depth, (recorder.subspace, given[0], given[1]))[0] != recorder.subspace:
            raise rule_error(
                "the inner rule's state was read before fo.update gave it another shape. Read it after this line."
            )
        if changes and recorder.varying_hypers:
            self._rehearse(depth)  # for the range checks of the values that are about to be overridden
        before, self._hyper = self._hyper, self._hyper | changes
        result = self._run_layer(depth, *given)
        self._hyper = before
        return self._expr(result)

    def revise(self, depth: int, revision: Revision) -> None:
        self._slots.revise({layer.prefix for layer in self._layers[depth:]}, revision)

    def read_inner(self, depth: int, name: str) -> Any:
        if name == "t":
            return self.count(depth)
        if full := self._inner_name(depth, name, self._hyper):
            return self._hyper[full]
        self._rehearse(depth)
        if full := self._inner_name(depth, name, self._slots.declared):
            return self._expr(self._slots.current(full))
        known = [*self._hyper, *self._slots.declared]
        problem = f"the inner rule has no hyperparameter or state {name!r}. {suggest(name, known)}"
        raise MissingName(*rule_error(problem).args)

    def _run_layer(self, depth: int, p: Node, g: Node) -> Node:
        layer, recorder, effects = self._layers[depth], self._recorder, self._effects
        self._given[depth] = recorder.subspace, p, g
        arguments: list[object] = [self._expr(p), self._expr(g), State(self, depth)]
        if layer.definition.wraps:
            arguments.append(Inner(self, depth + 1))
        outer_scope, recorder.scope = recorder.scope, layer.name
        function, first = self._functions[depth], len(recorder.frames)
        try:
            with refusing_draws(function, layer.definition.origin):
                returned = function(*arguments, **{n: self._hyper[layer.prefix + n] for n in layer.hyper})
        except Exception as error:
            better = explained(error, layer, self._hyper)
            if better is None:
                raise
            raise better from error
        recorder.scope = outer_scope
        own = {"p": p, "g": g} | variables_of(function, sys._getframe(), islice(recorder.frames, first, None))
        effects.variables |= {layer.prefix + name: node for name, node in own.items()}
        if not isinstance(returned, Expr | Real):
            raise rule_error(
                f"{layer.definition.name} must return the new p, but it returned {type(returned).__name__}. "
                "End each path with a line such as `return p - lr * g`.",
                layer.definition.origin,
            )
        result = self._number(returned)
        if result.shape is not None or recorder.subspace is not None:
            origin, result = result.origin, recorder.for_each_weight(result, "the new p")
            result.origin = origin
        if self._situation.evaluating:
            if depth not in self._asked:
                result = self._evaluation_below(depth, p, g)
            self._evaluations[depth, p] = result
        else:
            self._known.add(depth)
            self._slots.check_reads(layer.prefix)
            if layer.definition.wraps:
                self._rehearse(depth + 1)  # so that its state exists, and its ranges are checked, from the first step
        effects.results[depth] = result
        return result

    def _evaluation_below(self, depth: int, p: Node, g: Node) -> Node:
        """A rule that does not ask `s.evaluating` passes on what the rules inside it decide."""
        if not self._layers[depth].definition.wraps:
            return p
        if self._given.get(depth + 1, self._given[depth])[0] != self._recorder.subspace:
            return p  # the weights that the rules inside have in another shape are not these
        if (depth + 1, p) in self._evaluations:
            return self._evaluations[depth + 1, p]
        for below in range(depth + 1, len(self._layers)):
            self._effects.called.discard(below)
        self._slots.uses = Uses(starts=self._slots.uses.starts)
        return self._run_layer(depth + 1, p, g)

    def _rehearse(self, depth: int) -> None:
        """Run an inner rule only to learn what state it declares."""
        if depth not in self._known:
            recorder, slots = self._recorder, self._slots
            before = self._effects, slots.uses, self._situation, recorder.uses.copy(), recorder.shared.copy()
            self._effects, slots.uses, self._situation = _Effects(), Uses(), replace(self._situation, evaluating=False)
            subspace, p, g = self._given.get(depth) or self._given[depth - 1]
            with recorder.within(subspace):
                self._run_layer(depth, *((self._param, self._grad) if subspace is None else (p, g)))
            self._effects, slots.uses, self._situation, recorder.uses, recorder.shared = before

    def _trace_hyper(self, name: str, value: object) -> object:
        if isinstance(value, tuple):
            return tuple(self._trace_hyper(f"{name}_{i}", item) for i, item in enumerate(value))
        if isinstance(value, float):
            return self._expr(self._recorder.leaf("hyper", next(self._numbers), STEP, name, value))
        if isinstance(value, Input):
            dtype = "bool" if value.dtype == "bool" else "float"
            return self._override(self._expr(self._recorder.inputs.leaf(value.name, dtype, value.shape, name)))
        return value

    def _override(self, value: object) -> object:
        if isinstance(value, tuple | list):
            return tuple(map(self._override, value))
        if isinstance(value, Expr) and value._node.extent != STEP:
            self._recorder.varying_hypers.add(value._node)
        return value

    def _inner_name(self, depth: int, name: str, names: dict[str, Any]) -> str | None:
        return next((full for layer in self._layers[depth:] if (full := layer.prefix + name) in names), None)

    def _count_so_far(self, depth: int) -> Node:
        label = self._layers[depth].prefix + "count"
        return self._recorder.leaf("count", depth, STEP, label, float(self._situation.counts[depth]))

    def _name_nodes(self, result: Node) -> None:
        """Give nodes the user's names, for the emitted code."""
        for slot, node in [*self._slots.uses.stores.items(), ("p", result)]:
            if node.args:
                node.label = node.label or f"{slot}_new"
        for frame in self._recorder.frames:
            for name, value in frame.f_locals.items():
                if isinstance(value, Expr) and value._node.args:
                    value._node.label = value._node.label or name
        for (node, _), copy in self._recorder.inputs.copies.items():
            if copy:
                copy.label = copy.label or node.label

    def _number(self, value: object) -> Node:
        return self._recorder.number(node_of(value, self._recorder))

    def _expr(self, node: Node) -> Expr:
        return Expr(self._recorder, node)
