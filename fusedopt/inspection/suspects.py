"""What `fo.check` warns of: a rule that runs, but is hardly the one that was meant."""

import ast
import dis
import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..language.errors import Origin
from ..language.extents import Shape
from ..language.formula import place_of
from ..language.graph import Node, live
from ..language.trace import Trace
from .branches import MOST_TRACES, Branches, hyperparameters_in
from .turning import condition_key, numbers_in

PROBES: tuple[Shape, ...] = ((600,), (24, 25), (6, 10, 10))
STEPS = 16  # from the start, and from each late branch
_NUDGE = 1e-6

# Given weights, it gives what steps them in place, from their gradients and any counts to jump to first.
Stepper = Callable[[list[np.ndarray]], Callable[[list[np.ndarray], Sequence[int] | None], object]]


def in_the_text(branches: Branches) -> list[str]:
    unreached = list(_unreached(branches))
    warnings = [*_unused(branches, is_sure=branches.is_complete and not unreached and not branches.faults)]
    warnings += _unread([traced for _, traced in branches.paths]) if not branches.faults else []
    if not branches.is_complete:
        return [*warnings, f"the rule has too many branches. The search for them ended after {MOST_TRACES:,} traces."]
    return warnings + ([] if branches.faults else [*_unwritten(branches), *unreached[:1]])


def _outputs(traced: Trace) -> list[Node]:
    return [traced.result, *traced.stores.values(), *traced.fills.values(), *(node for _, node in traced.reports)]


def _unread(traces: list[Trace]) -> list[str]:
    """A name that is mistyped where it is assigned makes a sound rule, but not the one that was meant."""
    read = {node.attr for traced in traces for node in live(_outputs(traced)) if node.op == "state"}
    return [
        f"s.{name} is written, but none of the rule's steps reads it. Check its name."
        for name in sorted({name for traced in traces for name in traced.stores} - read)
    ]


def _unwritten(branches: Branches) -> list[str]:
    """The tracer lets evaluation read any state, as only steps assign it. A mistyped name gives zeros there."""
    known = {name for at, traced in branches.paths for name in (traced.fills if at.evaluating else traced.slots)}
    read = {node.attr for _, traced in branches.paths for node in live([traced.result]) if node.op == "state"}
    return [
        f"s.{name} is read while evaluating, but no step assigns it, so it is zero. Check its name."
        for name in sorted(read - known)
    ]


def _unused(branches: Branches, is_sure: bool) -> Iterator[str]:
    """A range check is no use. Unless all paths are known, only a name that the rule never mentions is unused."""
    used = set()
    turned = {(condition_key(node), way) for _, traced in branches.paths for node, way in traced.guards.items()}
    for situation, traced in branches.paths:
        keys = {node: condition_key(node) for node in traced.guards}
        checks = {
            n
            for n, way in traced.guards.items()
            if keys[n] in branches.range_checks and (keys[n], not way) not in turned
        }
        used |= hyperparameters_in([*_outputs(traced), *keys.keys() - checks], situation.hyper)
    numbers = numbers_in(branches.first.hyper)
    for layer in branches.layers:
        code = layer.definition.function.__code__
        mentioned = {name for op in dis.get_instructions(code) if "LOAD" in op.opname for name in _names(op.argval)}
        for name in layer.hyper:
            own = [place for place in numbers if place[0] == layer.prefix + name]
            idle = [place for place in own if place not in used and is_sure]
            if (name in code.co_varnames and name not in {*mentioned, *code.co_cellvars}) or (own and idle == own):
                idle = [(layer.prefix + name,)]
            for full, *indices in idle:
                spelled = full + "".join(f"[{index}]" for index in indices)
                yield f"the hyperparameter {spelled} is never used: no value of it changes a step."


def _names(operand: object) -> Sequence[object]:
    return operand if isinstance(operand, tuple) else [operand]


def _unreached(branches: Branches) -> Iterator[str]:
    for function in dict.fromkeys(layer.definition.function for layer in branches.layers):
        try:
            lines, start = inspect.getsourcelines(function.__code__)
            definition = ast.parse(textwrap.dedent("".join(lines))).body[0]
        except (OSError, SyntaxError):  # typed at a prompt, or a lambda in the middle of a line
            continue
        file = function.__code__.co_filename
        for statement in ast.walk(definition) if isinstance(definition, ast.FunctionDef) else ():
            if isinstance(statement, ast.Assign | ast.AugAssign | ast.Return):
                span = range(start + statement.lineno - 1, start + (statement.end_lineno or statement.lineno))
                if not any((file, line) in branches.lines for line in span):
                    place = place_of(Origin(file, span[0]))
                    yield f"no step, shape or hyperparameter was found that reaches this line:\n  {place}"


def in_motion(stepper: Stepper, shapes: list[Shape], jumps: list[Any], maximizes: bool) -> list[str]:
    """Steps a model beside two twins: one with its weights nudged, and one with its gradients turned around."""
    random = np.random.default_rng(0)
    weights = [random.normal(size=shape) * 10 ** random.uniform(-2, 1, shape) for shape in shapes]
    grads = [random.normal(size=shape) for shape in shapes]
    stepper(weights)(grads, None)  # a rule that keeps its weights on a sphere may first have far to move them
    nudged, turned = [w + _NUDGE for w in weights], [w.copy() for w in weights]
    runs = [(stepper(weights), grads), (stepper(nudged), grads), (stepper(turned), [-g for g in grads])]
    gaps, heights = [np.full(shape, _NUDGE) for shape in shapes], np.zeros(len(shapes))
    for jump in [None, *jumps]:
        first, rises = jump[0] + 1 if jump else 1, []
        for step in range(first, first + STEPS):
            for run, own in runs:
                run(own, jump if step == first else None)
            if not all(abs(w).max() < 1e6 for w in weights):  # the nudge is lost in rounding
                return []
            before, gaps = gaps, [a - b for a, b in zip(nudged, weights, strict=True)]
            for shape, old, new in zip(shapes, before, gaps, strict=True):
                # A few weights may all reach a bound at once.
                if np.count_nonzero(old) > 20 and not (abs(new - old) < abs(old) / 2).any():
                    return [
                        f"on step {step}, for shape {shape}, the result does not follow the old weights. Does the "
                        "rule return the update? It must return the new weight, as in `return p - lr * update`."
                    ]
            last, heights = (
                heights,
                np.array([np.vdot(a - b, g) for a, b, g in zip(weights, turned, grads, strict=True)]),
            )
            rises.append(heights - last)
        # Lookahead steps back now and then, so a climb must hold for most steps, and in all.
        for shape, rise in zip(shapes, np.transpose(rises), strict=True):
            if not maximizes and rise.sum() > 1e-12 and np.sign(rise).sum() > 0:
                return [
                    f"the rule climbs: from step {first}, for shape {shape}, it moves the weights along the gradient, "
                    "so the loss goes up. Check its signs: a step of descent is `p - lr * g`."
                ]
    return []
