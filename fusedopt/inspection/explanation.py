"""`opt.explain`: the plan of a step, in words."""

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ..backends.protocol import Backend
from ..compiler.buffers import Call, Move, Pass
from ..compiler.plan import NONFINITE, Stage, model_key
from ..language.extents import ELEMENT, MODEL, STEP, TENSOR, canonical, describe
from ..language.formula import formula, place_of
from ..language.graph import Node, live
from ..rules import checks
from ..runtime.batches import LibraryCall
from ..runtime.entries import Entry
from ..runtime.journal import branch, some_names
from ..runtime.paths import Path
from ..runtime.program import Exchange, Program
from ..runtime.runtime import Runtime
from ..runtime.selection import Selection
from ..runtime.tables import KernelCall
from ..runtime.tensors import Store, Tensor
from .calls import call_lines, instruction_line, move_line
from .listing import calls_by_kernel, is_pass
from .words import MOST_ITEMS, Text, counted, paragraphs, section, size, some, table


def explain(runtime: Runtime) -> Text:
    """Of the latest step or, before any, of the next."""
    with runtime.lock:
        selection, tensors = runtime.preview(), [tensor for tensor in runtime.tensors if not tensor.is_idle]
        backends = dict.fromkeys(tensor.backend for tensor in tensors)
        state = _state(runtime, tensors)
        titles = ", ".join(dict.fromkeys(group.title for group in runtime.groups))
        opening = [
            f"{titles}: {counted(len(tensors), 'tensor')}, {counted(_values(tensors), 'value')}.",
            f"The {'latest' if runtime.latest else 'next'} step, with {' and '.join(map(_backend, backends))}.",
        ]
        plans = _plans(selection)
        return Text(
            paragraphs(
                opening,
                *plans[:MOST_ITEMS],
                [f"And {counted(len(plans) - MOST_ITEMS, 'more plan')}."] * (len(plans) > MOST_ITEMS),
                section("Kernels, in the order of kernels():", some(_kernels(selection), 32)),
                section("The program:", some(_instructions(selection), 32)),
                section("Memory:", _memory(runtime, selection, state)),
                section("State that is kept wider than state_dtype asks:", some(_widened(state), 16)),
                section("State that may be larger than it needs to be:", some(_oversized(selection))),
                section("Slow paths:", list(some(_slow_paths(runtime, selection))) or ["none"]),
            )
        )


def _backend(backend: Backend) -> str:
    threads = f", up to {counted(backend.threads, 'thread')}" if hasattr(backend, "threads") else ""
    return f"the {backend.name} back end on {backend.device}{threads}"


def bytes_moved(program: Program) -> float:
    """By the passes of one step. For sparse rows it is the most that the step has room for."""
    return sum(
        job.values * len(own) * call.kernel.bytes_per_element for call in program.calls for job, own in call.work
    )


def _values(tensors: Sequence[Tensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)


def _plans(selection: Selection) -> list[list[str]]:
    """Tensors whose plans read alike are listed together, with the hoisted values of the first."""
    alike: dict[object, list[int]] = {}
    texts: dict[object, tuple[str, ...]] = {}
    entries, scalars, plans = selection.program.entries, selection.scalars, []
    for i, (tensor, path, entry) in enumerate(zip(selection.tensors, selection.paths, entries, strict=True)):
        assert path
        if (key := (path, len(tensor.shape), entry.plan.kind.placement)) not in texts:
            texts[key] = (*_stages(entry), *_branches(path))
        alike.setdefault((tensor.group, texts[key]), []).append(i)
    for own in alike.values():
        path, cases = selection.paths[own[0]], {scalars.case_of[i] for i in own}
        assert path
        whose = f' (as for "{selection.tensors[own[0]].name}")' if len(cases) > 1 else ""
        hoisted = _hoisted(path, scalars.numbers[scalars.offsets[scalars.case_of[own[0]]] :])
        lines = [
            *_stages(entries[own[0]]),
            *section(f"Hoisted out of the loops, once a step in float64{whose}:", hoisted),
            *section("This plan holds while:", some([[line] for line in _branches(path)], 16)),
        ]
        plans.append(section(f"{path.title} for {some_names(_in_order(selection, own))}:", lines))
    return plans


def _stages(entry: Entry) -> Iterator[str]:
    ndim, stages = len(entry.plan.kind.shape), entry.pipeline.stages
    work = [each for stage in stages for each in _taken_apart(entry, stage)]
    loaded = {model_key(n) or n for each in work if isinstance(each, Stage) for n in each.nodes() if n.op == "reduce"}
    yield from some([_described(each, loaded, ndim) for each in work], 48)
    if not stages:
        yield "No pass: this step changes nothing."


def _taken_apart(entry: Entry, stage: Stage) -> list[Stage | Call | Move]:
    phases = entry.plan.phases.get(stage)
    return [each for phase in phases for each in (*phase.before, phase.call) if each] if phases else [stage]


def _described(work: Stage | Call | Move, loaded: set[object], ndim: int) -> list[str]:
    if not isinstance(work, Stage):
        return call_lines(work) if isinstance(work, Call) else [move_line(work)]
    if work.extent == ELEMENT or (isinstance(work, Pass) and work.shape):
        leaves = [node for node in work.nodes() if not node.args and (node.extent == ELEMENT or isinstance(work, Pass))]
        leaves = [node for node in leaves if node.extent != STEP]
        title = f"Pass {work.number} reads {', '.join(node.label for node in leaves if node.label) or 'nothing'}:"
    else:
        title = f"A small stage, with one value {_for_each(work.extent, ndim)}:"
    return section(title, _work(work, loaded, ndim))


def _work(stage: Stage, loaded: set[object], ndim: int) -> Iterator[str]:
    for node in stage.reductions:
        if node.extent == MODEL and model_key(node) == NONFINITE:
            yield "looks for NaN and infinity, as skip_nonfinite must know of them before anything is written"
        elif (model_key(node) or node) in loaded or node.extent != MODEL:
            is_shaped = isinstance(node.attr[1], tuple)
            each = f"in shape {node.attr[1]}" if is_shaped else _for_each(node.attr[1], ndim)
            yield f"finds {_spelled(node)} {each}, which later work must wait for"
            yield from [f"  {place_of(node.origin)}"] if node.origin else []
        else:
            yield f'adds up the report "{node.label}"'
    if stage.temporaries:
        yield f"works out {', '.join(map(_spelled, stage.temporaries))} once, and not for each element"
    if isinstance(stage, Pass) and stage.buffers:
        yield f"leaves {', '.join(access.buffer.label for access in stage.buffers)} in scratch memory"
    scales = [f"the scales of {slot}'s columns" for slot in stage.columns if stage.extent != ELEMENT]
    if written := ["p"] * (stage.result is not None) + [*stage.stores, *scales]:
        yield f"writes {', '.join(written)}"
    if stage.clears:
        yield "zeroes g"


def _for_each(extent: int, ndim: int) -> str:
    return "for the model" if extent == MODEL else f"for each {describe(extent, ndim)}"


def _spelled(node: Node, depth: int = 3) -> str:
    return f"{node.label} = {formula(node, depth)}" if node.label else formula(node, depth)


def _hoisted(path: Path, values: Sequence[float]) -> Iterator[str]:
    computed = [(node, i) for node, i in path.hoisted.scalars.items() if node.args and node.dtype == "float"]
    return some([[f"{_spelled(node, 6)} = {values[i]:.6g}"] for node, i in computed], 24)


def _branches(path: Path) -> list[str]:
    """The built-in range checks are left out: on their other side lies an error, not a kernel."""
    guards = path.trace.guards
    return [
        branch(guard, outcome)
        for guard, outcome in guards.items()
        if not (guard.origin and guard.origin.file == checks.require.__code__.co_filename)
        and any(node.op != "const" for node in live([guard]) if not node.args)
    ]


def _kernels(selection: Selection) -> list[list[str]]:
    blocks = []
    for number, calls in enumerate(calls_by_kernel(selection.program)):
        kernel = calls[0].kernel
        moved = f", {kernel.bytes_per_element:g} bytes an element" * bool(kernel.bytes_per_element)
        title, tensors = f"[{number}] {kernel.name}, {kernel.notes[0]}{moved}", _tensors(selection, calls)
        users = f"{'shared by' if len(tensors) > 1 else 'used by'} {some_names(tensors, 6)}"
        blocks.append(section(title, [*kernel.notes[1:], users]) if tensors else [title])
    return blocks


def _instructions(selection: Selection) -> list[list[str]]:
    program = selection.program
    numbers = {call: number for number, calls in enumerate(calls_by_kernel(program)) for call in calls}
    lines = [f"Scalars: the hoisted values, in {counted(len(selection.scalars.cases), 'row')}"]
    for i, each in enumerate(program.instructions):
        lines += ["Unless a gradient is not finite:"] * (i == program.writes_from and program.checks_gradients)
        if isinstance(each, KernelCall):
            lines.append(f"Kernel [{numbers[each]}]")
        elif isinstance(each, Exchange):
            lines.append(f"Exchange: {counted(len(each.totals), 'total')}")
        elif isinstance(each, LibraryCall):
            lines.append(instruction_line(each))
        else:
            lines.append(f"Transfer: {counted(len(each.moves), 'value')} between the shards and their homes")
    lines.append("Commit: advances the counts")
    runs = [(line, len(list(run))) for line, run in itertools.groupby(lines)]
    return [
        [
            line
            if times == 1
            else f"{line}, in {times:,} launches"
            if line.startswith("Kernel")
            else f"{line}, {times:,} times"
        ]
        for line, times in runs
    ]


def _tensors(selection: Selection, calls: Sequence[KernelCall]) -> list[Tensor]:
    return _in_order(selection, (i for call in calls for job, own in call.work if job.stage for i in own))


def _in_order(selection: Selection, numbers: Iterable[int]) -> list[Tensor]:
    return [selection.tensors[i] for i in sorted(set(numbers))]


def _state(runtime: Runtime, tensors: Sequence[Tensor]) -> list[tuple[Tensor, str, Store, str | None]]:
    """Each slot that there is or, before any step, will be, with the reason if it is wider than was asked."""
    step, last = runtime.look_ahead(), runtime.planner.last_paths
    paths = {tensor: last[tensor.index] for tensor in tensors if last[tensor.index]}
    stores = runtime.state.held(step, paths)[0] if runtime.latest else runtime.planner.outline(step, paths)
    slots = {}
    for tensor, name, store in ((tensor, *item) for tensor, own in stores.items() for item in own.items()):
        stored = store.format if store.format.blockwise and runtime.options.state_dtype else None
        _, (format, why) = runtime.state.choice_for(step, tensor, paths[tensor], name, store.slot, stored)
        key = runtime.state.key_of(tensor, name, store.slot)
        slots[key] = tensor, name, store, why if format.name == store.format.name else None
    return list(slots.values())


def _memory(runtime: Runtime, selection: Selection, slots: Sequence[tuple[Tensor, str, Store, object]]) -> list[str]:
    program, state = selection.program, Counter[str]()
    for _, name, store, _ in slots:
        state[f"  {name}, {store.format}"] += sum(view.nbytes for view in store.views)
    is_sparse = any(call.kernel.repeats for call in program.calls)
    moved, total, values = bytes_moved(program), state.total(), max(_values(runtime.tensors), 1)
    each = (
        "at most, for the listed rows"
        if is_sparse
        else f"{moved / max(_values(_tensors(selection, program.calls)), 1):.4g} bytes an element"
    )
    return table(
        [
            ["state", size(total), f"{total / values:.4g} bytes an element"],
            *([name, size(nbytes), ""] for name, nbytes in state.items()),
            ["scratch", size(sum(own.scratch_bytes for own in program.tables)), ""],
            ["moved a step", size(moved), each],
        ]
    )


def _widened(slots: Sequence[tuple[Tensor, str, Store, str | None]]) -> list[list[str]]:
    found: dict[tuple[str, str, str], list[Tensor]] = {}
    for tensor, name, store, why in slots:
        if why:
            found.setdefault((name, store.format.name, why), []).append(tensor)
    return [[f"{name} is {format} for {some_names(own, 3)}: {why}."] for (name, format, why), own in found.items()]


def _oversized(selection: Selection) -> list[list[str]]:
    """State that has a value for each element, though this step's math does not tell the elements apart."""
    found: dict[tuple[str, str], None] = {}
    pairs = zip(selection.paths, selection.tensors, strict=True)
    for trace, ndim in dict.fromkeys((path.trace, len(tensor.shape)) for path, tensor in pairs if path):
        for name, node in trace.stores.items():
            if not trace.slots[name].is_like_parameter or name in trace.starts or name in trace.started:
                continue
            sources = [n for n in live([node], lambda n: n.op == "reduce") if n.op == "reduce" or not n.args]
            if any(n.shape is not None for n in live([node])):
                continue
            others = [n.extent for n in sources if (n.op, n.attr) != ("state", name)]
            is_reset = len(others) == len(sources) and not any(others)
            extent = canonical(functools.reduce(operator.or_, others, TENSOR), ndim)
            if extent != ELEMENT and not is_reset:
                found[name, describe(extent, ndim)] = None
    advice = "If that is so on every step, declare it with s.init(..., per=...)."
    return [[f"s.{n} has a value for each element, but is given only one for each {per}. {advice}"] for n, per in found]


def _slow_paths(runtime: Runtime, selection: Selection) -> list[list[str]]:
    reasons: dict[str, list[int]] = {}
    for job, own in (item for call in selection.program.calls for item in call.work):
        if is_pass(job) and job.layout.slow:
            reasons.setdefault(job.layout.slow, []).extend(own)
    lines = [f"{some_names(_in_order(selection, own), 6)}: {reason}" for reason, own in reasons.items()]
    if runtime.backend.name == "numpy":
        lines.append('all tensors: backend="numpy" interprets the kernels, and is meant for debugging')
    if runtime.backend.name == "opencl":
        buffers = {param.base_data.int_ptr for param in runtime.parameters() if param.size}
        if len(buffers) > len({tensor.dtype for tensor in runtime.tensors}):
            lines.append(
                f"the parameters lie in {len(buffers):,} buffers, and each costs a launch a pass. "
                "fo.to_device packs a tree into few."
            )
    return [[line] for line in lines]
