"""A tensor's plan as a short list of operations: its loops folded, and its arrays named after the rule's variables."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from ..compiler.buffers import Buffer, Call, Factor, Move, Pass, Ref
from ..compiler.plan import NONFINITE, Stage, is_total, model_key
from ..compiler.strides import is_dense
from ..language.errors import Origin
from ..language.extents import ELEMENT, MODEL, STEP, describe
from ..language.formula import formula, name_of
from ..language.graph import Node
from ..language.shapes import ROUTINES, base_of
from ..language.trace import PerTensor, Trace
from ..runtime.entries import Entry

LONGEST_BODY, SHORTEST_LOOP = 16, 4  # in operations

MADE_UP = re.compile(rf"(value|total|product|{'|'.join(ROUTINES)})(_\d+)?")  # the compiler's names for buffers
_ASSIGNED = re.compile(r"(?:s\.)?(\w+)(?:, \w+)* [-+*/]?= ")

Work = Stage | Call | Move


@dataclass
class Operation:
    """A pass, a small stage, a library call or a move between processes."""

    kind: str  # "pass", "stage", "call" or "move"
    title: str
    detail: str
    lines: list[Origin]
    routine: str = ""  # of a call
    reads: list[str] = field(default_factory=list)  # of the parameter, the gradient, the state and the inputs
    writes: list[str] = field(default_factory=list)
    takes: dict[Hashable, str] = field(default_factory=dict)  # the arrays in scratch memory, with their names
    leaves: dict[Hashable, str] = field(default_factory=dict)


@dataclass
class Block:
    """One operation, or the body of a loop."""

    key: Hashable  # equal for blocks that differ only in sizes, numbers and transposes
    operations: list[Operation]
    loop: str = ""  # how often it runs, in words
    rounds: int = 1


def outline_of(entry: Entry, trace: Trace) -> list[Block]:
    work: list[Work] = []
    for stage in entry.pipeline.stages:
        phases = entry.plan.phases.get(stage)
        work += [each for phase in phases for each in (*phase.before, phase.call) if each] if phases else [stage]
    teller = _Teller(trace, len(entry.plan.kind.shape))
    return [teller.block(rounds) for rounds in _folded(work)]


def spelled(node: Node, depth: int = 3) -> str:
    text = re.sub(r"\d+\.\d{7,}", lambda digits: f"{float(digits[0]):.6g}", formula(node, depth))
    return f"{node.label} = {text}" if node.label else text


def _folded(work: list[Work]) -> Iterator[list[list[Work]]]:
    """The rounds of each loop. Work outside any is a single round of one."""
    keys = [(_key(each), [ref.shape for ref in each.inputs] if isinstance(each, Call) else None) for each in work]
    at = 0
    while at < len(work):
        best = 1, 1
        for body in range(1, LONGEST_BODY + 1):
            rounds = 1
            while keys[at + rounds * body :][:body] == keys[at : at + body] and at + body < len(keys):
                rounds += 1
            if rounds > 1 and body * rounds >= max(SHORTEST_LOOP, best[0] * best[1] + 1):
                own = [work[at + i * body :][:body] for i in range(rounds)]
                best = (body, rounds) if _is_loop(own, work[at + body * rounds :]) else best
        body, rounds = best
        yield [work[at + i * body :][:body] for i in range(rounds)]
        at += body * rounds


def _is_loop(rounds: list[list[Work]], after: list[Work]) -> bool:
    """Whether the rounds are wired alike, and later work needs only the last. Like work on other arrays is no loop."""
    taken, left = ([[array for each in own for array in ends(each)] for own in rounds] for ends in (_taken, _left))
    for i in range(1, len(rounds)):
        # An array is the same in both rounds, or is made at the same place in each, or in the round before each.
        earlier = dict(zip(left[i], left[i - 1], strict=False))
        if len(taken[i]) != len(taken[i - 1]) or any(
            earlier.get(now, now) != then and now not in left[i - 1]
            for then, now in zip(taken[i - 1], taken[i], strict=True)
        ):
            return False
    return {array for own in left[:-1] for array in own}.isdisjoint(array for each in after for array in _taken(each))


def _key(work: Work) -> Hashable:
    if isinstance(work, Stage):
        state = frozenset(node.attr for node in work.nodes() if node.op == "state")
        return tuple(_lines(work)), state, tuple(work.stores), work.result is None, len(work.reductions)
    if isinstance(work, Call):
        return work.op, work.node.origin, work.symmetric, len(work.inputs), *work.options.values()
    return work.gathers


def _lines(stage: Stage) -> list[Origin]:
    made = [*stage.reductions, *(stage.buffers.values() if isinstance(stage, Pass) else ())]
    return list(dict.fromkeys(node.origin for node in made if node.origin and node.args and not _is_check(node)))


def _is_check(node: Node) -> bool:
    return is_total(node) and model_key(node) == NONFINITE


def _array(made: Buffer | Node) -> Hashable:
    """What tells an array in scratch memory from the others."""
    own = (made.total or made) if isinstance(made, Buffer) else made
    return model_key(own) if isinstance(own, Node) and is_total(own) else own


def _taken(work: Work) -> list[Hashable]:
    if isinstance(work, Stage):
        return [_array(n.attr.buffer if n.op == "load" else n) for n in work.nodes() if n.op == "load" or work.loads(n)]
    return [_array(ref.buffer) for ref in (work.inputs if isinstance(work, Call) else [work.source])]


def _left(work: Work) -> list[Hashable]:
    if isinstance(work, Stage):
        buffers = [access.buffer for access in work.buffers] if isinstance(work, Pass) else []
        return [*map(_array, work.reductions), *work.temporaries, *buffers]
    return [_array(ref.buffer) for ref in (work.outputs if isinstance(work, Call) else [work.target])]


class _Teller:
    """Describes work in its order. An array that the rule has no name for is `x.1`, on the line that assigns `x`."""

    def __init__(self, trace: Trace, ndim: int) -> None:
        self._ndim, self._reports = ndim, dict(trace.reports)
        own = [(name.rpartition(".")[2], node) for name, node in trace.variables.items()]
        self._variables = {base_of(node): name for name, node in own if name.isidentifier()}
        self._names: dict[Hashable, str] = {}
        self._numbers, self._uses = Counter[str](), Counter[str]()

    def block(self, rounds: Sequence[list[Work]]) -> Block:
        """A loop is told by its last round, whose values are those that the rule's variables end up with."""
        *earlier, last = rounds
        key = len(rounds), *map(_key, last)
        if not earlier:
            return Block(key, [self._told(last[0])])
        for each in last:
            self._name_outputs(each)
        same = {a: b for x, y in zip(earlier[-1], last, strict=True) for a, b in zip(_left(x), _left(y), strict=False)}
        self._names |= {array: self._names[final] for array, final in same.items() if final in self._names}
        # What the first round takes from before the loop, in place of each array that a round hands to the next.
        first = {
            carried: start
            for x, y in zip(earlier[0], last, strict=True)
            for start, carried in zip(_taken(x), _taken(y), strict=False)
            if carried in same and carried in self._names and start in self._names
        }
        operations = list(map(self._told, last))
        for told in operations:  # from outside, the loop takes what its first round does
            told.takes = {first.get(array, array): name for array, name in told.takes.items()}
        given = ", ".join(f"{self._names[carried]} = {self._names[start]}" for carried, start in first.items())
        return Block(
            key, operations, f"{len(rounds)} times{', from ' * bool(given)}{given} (the last is shown)", len(rounds)
        )

    def _name(self, made: Buffer | Node, node: Node, label: str | None) -> None:
        if _array(made) in self._names:
            return
        if label and not MADE_UP.fullmatch(label):
            name = re.sub(r"_\d+$", "", label) if label != node.label else label
        else:
            name = self._variables.get(node, "")
        if name:  # a variable may hold several arrays in turn
            self._uses[name] += 1
            name += f"#{self._uses[name]}" * (self._uses[name] > 1)
        else:
            text = node.origin.text if node.origin else ""
            stem = found[1] if (found := _ASSIGNED.match(text)) else "result" if text.startswith("return") else "value"
            self._numbers[stem] += 1
            name = f"{stem}.{self._numbers[stem]}"
        self._names[_array(made)] = name

    def _name_outputs(self, work: Work) -> None:
        if isinstance(work, Move):
            self._names[_array(work.target.buffer)] = self._called(work.source.buffer)
        elif isinstance(work, Call):
            for ref in work.outputs:
                self._name(ref.buffer, work.node, ref.buffer.label)
        else:
            for node in (node for node in (*work.reductions, *work.temporaries) if not self._is_final(node)):
                self._name(node, node, node.label)
            for access, node in work.buffers.items() if isinstance(work, Pass) else ():
                self._name(access.buffer, node, access.buffer.label)

    def _is_final(self, node: Node) -> bool:
        """Whether it is a total that only the caller reads."""
        return _is_check(node) or (is_total(node) and model_key(node) in self._reports)

    def _called(self, buffer: Buffer) -> str:
        return self._names.get(_array(buffer), buffer.label)

    def _told(self, work: Work) -> Operation:
        self._name_outputs(work)
        if isinstance(work, Move):
            way = "from all processes to the matrix's home" if work.gathers else "from its home to all processes"
            told = Operation("move", "Move", f"{self._called(work.source.buffer)} {way}", [])
        else:
            told = self._call(work) if isinstance(work, Call) else self._stage(work)
        told.takes, told.leaves = (
            {a: self._names[a] for a in own if a in self._names} for own in (_taken(work), _left(work))
        )
        return told

    def _call(self, call: Call) -> Operation:
        names = [self._called(ref.buffer) + ".mT" * _is_transposed(ref) for ref in call.inputs]
        shapes = [" x ".join(map(str, ref.shape)) for ref in call.inputs]
        if call.op == "matmul":
            text = " + ".join(
                [f"{_times(call.alpha)}{names[0]} @ {names[1]}", *(_times(call.beta) + c for c in names[2:])]
            )
            notes = [" by ".join(shapes[:2]), *["symmetric"] * call.symmetric]
            notes += [f"{name} is {side} triangular" for name, side in zip(names, call.triangles, strict=False) if side]
            notes += ["stored as bfloat16"] * (call.outputs[0].buffer.dtype == "bfloat16")
        else:
            text, notes = f"{call.op}({', '.join(names)})", [shapes[0], *(n for n, on in call.options.items() if on)]
        results = ", ".join(self._called(ref.buffer) for ref in call.outputs)
        origin = call.node.origin
        return Operation(
            "call", "Call", f"{results} = {text} ({', '.join(notes)})", [origin] if origin else [], call.op
        )

    def _stage(self, stage: Stage) -> Operation:
        nodes = [node for node in stage.nodes() if not node.args and node.extent != STEP]
        loads = {node.attr.buffer.label: self._called(node.attr.buffer) for node in nodes if node.op == "load"}
        reads = list(dict.fromkeys(n.label for n in nodes if n.label and n.op in ("param", "grad", "state", "input")))
        scales = [f"the scales of {slot}'s columns" for slot in stage.columns if stage.extent != ELEMENT]
        writes = ["p"] * (stage.result is not None) + [*stage.stores, *scales]
        buffers = [self._called(access.buffer) for access in stage.buffers] if isinstance(stage, Pass) else []
        does = [
            *["looks for NaN and infinity before anything is written"] * any(map(_is_check, stage.reductions)),
            _listed("finds", [self._found(n, loads, stage) for n in stage.reductions if not self._is_final(n)]),
            _listed("reports", [_report(n) for n in stage.reductions if self._is_final(n) and not _is_check(n)]),
            _listed("works out", list(map(spelled, stage.temporaries))),
            _listed("leaves", list(dict.fromkeys(buffers))) + " in scratch memory" * bool(buffers),
            _listed("writes", writes),
            "zeroes g" * stage.clears,
        ]
        if stage.extent == ELEMENT or (isinstance(stage, Pass) and stage.shape):
            kind, title = "pass", f"Pass {stage.number}" if stage.number else "An evaluation with no kernel"
            title += f" reads {', '.join(dict.fromkeys([*reads, *loads.values()]))}" * bool(reads or loads)
        else:
            kind, title = "stage", f"A small stage, with one value {self._for_each(stage.extent)}"
        return Operation(
            kind, title, "; ".join(filter(None, does)), _lines(stage), "", reads, writes + ["g"] * stage.clears
        )

    def _found(self, node: Node, loads: dict[str, str], stage: Stage) -> str:
        text = re.sub(r"\w+", lambda word: loads.get(word[0], word[0]), spelled(node))
        text = f"{self._names[_array(node)]} = {text}" if isinstance(stage, Pass) and not node.label else text
        is_shaped = isinstance(node.attr[1], tuple)
        return f"{text} {f'in shape {node.attr[1]}' if is_shaped else self._for_each(node.attr[1])}"

    def _for_each(self, extent: int) -> str:
        return "for the model" if extent == MODEL else f"for each {describe(extent, self._ndim)}"


def _listed(verb: str, items: Sequence[str]) -> str:
    return f"{verb} {', '.join(items)}" if items else ""


def _report(node: Node) -> str:
    key = model_key(node)
    return f'"{key.name if isinstance(key, PerTensor) else key}"'


def _is_transposed(ref: Ref) -> bool:
    """From how it is stored."""
    swapped = [(*own[:-2], *own[:-3:-1]) for own in (ref.shape, ref.strides)]
    return not is_dense(ref.shape, ref.strides) and is_dense(*swapped)


def _times(factor: Factor) -> str:
    names = [
        f"{n.attr:.5g}" if n.op == "const" else f"({name_of(n)})" if n.args and not n.label else name_of(n)
        for n in factor.times
    ]
    return "-" * (factor.sign < 0) + "".join(f"{name} * " for name in names)
