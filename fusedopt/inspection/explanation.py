"""`opt.explain`: the plan of a step, in words."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Iterator, Sequence

from ..compiler.plan import NONFINITE, Stage, model_key
from ..language.extents import ELEMENT, MODEL, TENSOR, canonical, describe
from ..language.formula import formula, place_of
from ..language.graph import Node, live
from ..rules import checks
from ..runtime.cohorts import Cohort, Path
from ..runtime.engine import Engine, Step
from ..runtime.jobs import Job, Part
from ..runtime.journal import branch, some_names
from ..runtime.program import Program
from ..runtime.tensors import Tensor
from .listing import is_pass, jobs_by_kernel
from .words import MOST_ITEMS, Text, counted, paragraphs, section, size, some, table


def explain(engine: Engine) -> Text:
    """Of the latest step or, before any, of the next."""
    with engine.lock:
        step, backend = engine.preview(), engine.backend
        titles = ", ".join(dict.fromkeys(group.title for group in engine.groups))
        threads = f", up to {counted(backend.threads, 'thread')}" if hasattr(backend, "threads") else ""
        opening = [
            f"{titles}: {counted(len(engine.tensors), 'tensor')}, {counted(_values(engine.tensors), 'value')}.",
            f"The {'latest' if engine.latest else 'next'} step, with the {backend.name} back end on {backend.device}"
            f"{threads}.",
        ]
        plans = _plans(step)
        return Text(
            paragraphs(
                opening,
                *plans[:MOST_ITEMS],
                [f"And {counted(len(plans) - MOST_ITEMS, 'more plan')}."] * (len(plans) > MOST_ITEMS),
                section("Kernels, in the order of kernels():", some(_kernels(step.program), 32)),
                section("Memory:", _memory(engine, step.program)),
                section("State that may be larger than it needs to be:", some(_oversized(step.program))),
                section("Slow paths:", list(some(_slow_paths(engine, step.program))) or ["none"]),
            )
        )


def bytes_moved(program: Program) -> float:
    """By the passes of one step. For sparse rows it is the most that the step has room for."""
    return sum(job.values * job.looped.kernel.bytes_per_element for jobs in program.launches for job in jobs)


def _values(tensors: Sequence[Tensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)


def _plans(step: Step) -> list[list[str]]:
    """Tensors whose plans read alike are listed together, with the hoisted values of the first."""
    alike: dict[object, list[tuple[Part, Cohort]]] = {}
    for part, cohort in zip(step.program.parts, step.cohorts, strict=True):
        assert part.path
        key = (cohort.group, *_stages(part), *_branches(part.path))
        alike.setdefault(key, []).append((part, cohort))
    plans = []
    for members in alike.values():
        part, cohort = members[0]
        assert part.path
        tensors = sorted((tensor for own, _ in members for tensor in own.tensors), key=lambda tensor: tensor.index)
        whose = f' (as for "{part.tensors[0].name}")' if len(members) > 1 else ""
        lines = [
            *_stages(part),
            *section(f"Hoisted out of the loops, once a step in float64{whose}:", _hoisted(part.path, cohort)),
            *section("This plan holds while:", some([[line] for line in _branches(part.path)], 16)),
        ]
        plans.append(section(f"{part.path.title} for {some_names(tensors)}:", lines))
    return plans


def _stages(part: Part) -> Iterator[str]:
    ndim = len(part.tensors[0].shape)
    loaded = {node for stage in part.stages for node in stage.nodes() if node.op == "reduce"}
    for stage in part.stages:
        if stage.extent == ELEMENT:
            arrays = [node.label for node in stage.nodes() if node.extent == ELEMENT and not node.args and node.label]
            title = f"Pass {stage.number} reads {', '.join(arrays) or 'nothing'}:"
        else:
            title = f"A small stage, with one value {_for_each(stage.extent, ndim)}:"
        yield from section(title, _work(stage, loaded, ndim))
    if not part.stages:
        yield "No pass: this step changes nothing."


def _work(stage: Stage, loaded: set[Node], ndim: int) -> Iterator[str]:
    for node in stage.reductions:
        if node.extent == MODEL and model_key(node) == NONFINITE:
            yield "looks for NaN and infinity, as skip_nonfinite must know of them before anything is written"
        elif node in loaded:
            yield f"finds {_spelled(node)} {_for_each(node.extent, ndim)}, which later work must wait for"
            yield from [f"  {place_of(node.origin)}"] if node.origin else []
        else:
            yield f'adds up the report "{node.label}"'
    if stage.temporaries:
        yield f"works out {', '.join(map(_spelled, stage.temporaries))} once, and not for each element"
    if written := ["p"] * (stage.result is not None) + list(stage.stores):
        yield f"writes {', '.join(written)}"
    if stage.clears:
        yield "zeroes g"


def _for_each(extent: int, ndim: int) -> str:
    return "for the model" if extent == MODEL else f"for each {describe(extent, ndim)}"


def _spelled(node: Node, depth: int = 3) -> str:
    return f"{node.label} = {formula(node, depth)}" if node.label else formula(node, depth)


def _hoisted(path: Path, cohort: Cohort) -> Iterator[str]:
    values = [f" = {value:.6g}" for value in cohort.scalars] if cohort.path is path else None  # it may have moved on
    computed = [(node, i) for node, i in path.hoisted.scalars.items() if node.args and node.dtype == "float"]
    return some([[_spelled(node, 6) + (values[i] if values else "")] for node, i in computed], 24)


def _branches(path: Path) -> list[str]:
    """The built-in range checks are left out: on their other side lies an error, not a kernel."""
    guards = path.trace.guards
    return [
        branch(guard, outcome)
        for guard, outcome in guards.items()
        if not (guard.origin and guard.origin.file == checks.require.__code__.co_filename)
        and any(node.op != "const" for node in live([guard]) if not node.args)
    ]


def _kernels(program: Program) -> list[list[str]]:
    blocks = []
    for number, jobs in enumerate(jobs_by_kernel(program)):
        kernel = jobs[0].looped.kernel
        moved = f", {kernel.bytes_per_element:g} bytes an element" * bool(kernel.bytes_per_element)
        title, tensors = f"[{number}] {kernel.name}, {kernel.notes[0]}{moved}", _tensors(jobs)
        users = f"{'shared by' if len(tensors) > 1 else 'used by'} {some_names(tensors, 6)}"
        blocks.append(section(title, [*kernel.notes[1:], users]) if tensors else [title])
    return blocks


def _tensors(jobs: Sequence[Job]) -> list[Tensor]:
    return sorted({job.tensor for job in jobs if job.tensor}, key=lambda tensor: tensor.index)


def _memory(engine: Engine, program: Program) -> list[str]:
    stores = {store: name for tensor in engine.tensors for name, store in tensor.slots.items()}
    state = Counter[str]()
    for store, name in stores.items():
        state[f"  {name}, {store.format}"] += sum(view.nbytes for view in store.views)
    jobs = [job for own in program.launches for job in own]
    is_sparse = any(job.looped.kernel.repeats for job in jobs)
    moved, total, values = bytes_moved(program), state.total(), max(_values(engine.tensors), 1)
    each = (
        "at most, for the listed rows"
        if is_sparse
        else f"{moved / max(_values(_tensors(jobs)), 1):.4g} bytes an element"
    )
    return table(
        [
            ["state", size(total), f"{total / values:.4g} bytes an element"],
            *([name, size(nbytes), ""] for name, nbytes in state.items()),
            ["scratch", size(program.scratch_bytes), ""],
            ["moved a step", size(moved), each],
        ]
    )


def _oversized(program: Program) -> list[list[str]]:
    """State that has a value for each element, though this step's math does not tell the elements apart."""
    found: dict[tuple[str, str], None] = {}
    for part in program.parts:
        assert part.path
        trace, ndim = part.path.trace, len(part.tensors[0].shape)
        for name, node in trace.stores.items():
            if trace.slots[name].extent != ELEMENT or name in trace.starts or name in trace.started:
                continue
            sources = [n for n in live([node], lambda n: n.op == "reduce") if n.op == "reduce" or not n.args]
            others = [n.extent for n in sources if (n.op, n.attr) != ("state", name)]
            is_reset = len(others) == len(sources) and not any(others)
            extent = canonical(functools.reduce(operator.or_, others, TENSOR), ndim)
            if extent != ELEMENT and not is_reset:
                found[name, describe(extent, ndim)] = None
    advice = "If that is so on every step, declare it with s.init(..., per=...)."
    return [[f"s.{n} has a value for each element, but is given only one for each {per}. {advice}"] for n, per in found]


def _slow_paths(engine: Engine, program: Program) -> list[list[str]]:
    reasons: dict[str, list[Job]] = {}
    for job in (job for jobs in program.launches for job in jobs if is_pass(job)):
        if job.layout.slow:
            reasons.setdefault(job.layout.slow, []).append(job)
    lines = [f"{some_names(_tensors(jobs), 6)}: {reason}" for reason, jobs in reasons.items()]
    if engine.backend.name == "numpy":
        lines.append('all tensors: backend="numpy" interprets the kernels, and is meant for debugging')
    if engine.backend.queued:
        buffers = {param.base_data.int_ptr for param in engine.params if param.size}
        if len(buffers) > len({tensor.dtype for tensor in engine.tensors}):
            lines.append(
                f"the parameters lie in {len(buffers):,} buffers, and each costs a launch a pass. "
                "fo.to_device packs a tree into few."
            )
    return [[line] for line in lines]
