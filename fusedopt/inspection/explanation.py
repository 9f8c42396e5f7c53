"""`opt.explain`: the plan of a step, in words."""

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..backends.protocol import Backend
from ..language.errors import Origin
from ..language.extents import ELEMENT, TENSOR, canonical, describe
from ..language.formula import formula, place_of
from ..language.graph import live
from ..rules import checks
from ..runtime.batches import LibraryCall
from ..runtime.journal import branch, some_names
from ..runtime.paths import Path
from ..runtime.program import Program
from ..runtime.runtime import Runtime
from ..runtime.selection import Selection
from ..runtime.tables import KernelCall
from ..runtime.tensors import Store, Tensor
from .listing import calls_by_kernel, is_pass
from .outline import MADE_UP, Block, outline_of, spelled
from .picture import page
from .words import MOST_ITEMS, Text, counted, paragraphs, section, size, some, table
from .work import work_of

MOST_KERNELS, MOST_INSTRUCTIONS = 6, 12  # that are listed one by one
MOST_LINES = 42  # of all plans. Beyond that, they are told by the lines of the rule.


class Explanation(Text):
    """The plan of a step. It is a string, which a notebook shows as a picture."""

    plans: Sequence[tuple[str, list[Block]]] = ()
    in_full: str  # the same, but with every operation even if they do not fit on a screen

    def _repr_html_(self) -> str:
        return page(self.plans, self.in_full)

    def __reduce__(self) -> tuple[Any, ...]:
        return Text, (str(self),)


def explain(runtime: Runtime) -> Explanation:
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
        rest = [
            [f"And {counted(len(plans) - MOST_ITEMS, 'more plan')}."] * (len(plans) > MOST_ITEMS),
            section("Kernels, in the order of kernels():", _kernels(selection)),
            _program(selection),
            section("Memory:", _memory(runtime, selection, state)),
            section("State that is kept wider than state_dtype asks:", some(_widened(state), 16)),
            section("State that may be larger than it needs to be:", some(_oversized(selection))),
            section("Slow paths:", list(some(_slow_paths(runtime, selection))) or ["none"]),
        ]
        told = list(_told(selection, plans[:MOST_ITEMS]))
        has_calls = any(path and path.trace.shaped for path in set(selection.paths))
        shown = (
            told
            if sum(map(len, told)) <= MOST_LINES or not has_calls
            else list(_told_briefly(selection, plans[:MOST_ITEMS]))
        )
    explanation = Explanation(paragraphs(opening, *shown, *rest))
    explanation.in_full = Text(paragraphs(opening, *told, *rest))
    explanation.plans = [(plan.title, plan.blocks) for plan in plans[:MOST_ITEMS]]
    return explanation


def _backend(backend: Backend) -> str:
    threads = f", up to {counted(backend.threads, 'thread')}" if hasattr(backend, "threads") else ""
    return f"the {backend.name} back end on {backend.device}{threads}"


def bytes_moved(program: Program) -> float:
    """By the passes of one step. For sparse rows it is the most that the step has room for."""
    return sum(work_of(call).nbytes for call in program.calls)


def _values(tensors: Sequence[Tensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)


class _Plan(NamedTuple):
    title: str
    blocks: list[Block]  # of the first of its tensors
    tensors: list[int]


def _plans(selection: Selection) -> list[_Plan]:
    """Tensors share a plan if theirs differ only in sizes, numbers and transposes."""
    alike: dict[object, tuple[list[Block], list[int]]] = {}
    known: dict[object, list[int]] = {}
    for i, (tensor, path) in enumerate(zip(selection.tensors, selection.paths, strict=True)):
        entry = selection.program.entries[i]
        if (kind := (tensor.group, path, len(tensor.shape), entry.plan.kind.placement)) not in known:
            assert path
            blocks = outline_of(entry, path.trace)
            branches = [(guard.origin, outcome) for guard, outcome in path.trace.guards.items()]
            key = path.title, tensor.group, *(block.key for block in blocks), *dict.fromkeys(branches)
            known[kind] = alike.setdefault(key, (blocks, []))[1]
        known[kind].append(i)
    plans = []
    for blocks, own in alike.values():
        tensors, path = _in_order(selection, own), selection.paths[own[0]]
        assert path
        has_sizes = path.trace.shaped and len({tensor.shard.shape for tensor in tensors}) > 1
        title = f"{path.title} for {some_names(tensors)}" + f', with the sizes of "{tensors[0].name}"' * bool(has_sizes)
        plans.append(_Plan(title, blocks, own))
    return plans


def _told(selection: Selection, plans: Sequence[_Plan]) -> Iterator[list[str]]:
    """Nothing is said twice: not a line of the rule, nor what a plan has in common with the one before it."""
    scalars, quoted, said = selection.scalars, set[Origin](), set[tuple[str, ...]]()
    for before, (title, blocks, own) in zip([None, *plans], plans, strict=False):
        path, cases = selection.paths[own[0]], {scalars.case_of[i] for i in own}
        assert path
        earlier = before.blocks if before and before.title.split()[0] == title.split()[0] else []
        head = _common(blocks, earlier)
        tail = _common(blocks[head:][::-1], earlier[head:][::-1])
        lines = [f"As above, for the first {counted(_length(blocks[:head]), 'operation')}."] * bool(head)
        lines += [line for block in blocks[head : len(blocks) - tail] for line in _block(block, quoted)]
        lines += [f"As above, for the last {counted(_length(blocks[-tail:]), 'operation')}."] * bool(tail)
        lines += ["No pass: this step changes nothing."] * (not blocks)
        whose = f' (as for "{selection.tensors[own[0]].name}")' if len(cases) > 1 else ""
        hoisted = _hoisted(path, scalars.numbers[scalars.offsets[scalars.case_of[own[0]]] :])
        lines += section(f"Hoisted out of the loops, once a step in float64{whose}:", hoisted)
        conditions = tuple(_branches(path, set()))
        holds = section("This plan holds while:", some([[line] for line in _branches(path, quoted)]))
        lines += ["It holds under the same conditions."] * bool(holds) if conditions in said else holds
        said = {conditions}
        yield section(f"{title}:", lines)


def _told_briefly(selection: Selection, plans: Sequence[_Plan]) -> Iterator[list[str]]:
    """What each line of the rule takes. A later plan of the same rule gets only its totals."""
    seen = set[str]()
    for title, blocks, own in plans:
        path, by_line = selection.paths[own[0]], dict[Origin | None, Counter[str]]()
        assert path
        for rounds, each in ((block.rounds, each) for block in blocks for each in block.operations):
            by_line.setdefault(next(iter(each.lines), None), Counter())[each.routine or each.kind] += rounds
        lines = [f"In all: {_tally(sum(by_line.values(), Counter()))}"]
        if path.title not in seen:
            lines += table([[_tally(counts), place_of(origin)] for origin, counts in by_line.items() if origin])
            lines += section("This plan holds while:", some([[line] for line in _branches(path, by_line)]))
        seen.add(path.title)
        yield section(f"{title}:", lines)
    yield ["To see each pass and call, print explain().in_full."]


def _tally(counts: Counter[str]) -> str:
    plurals = {"pass": "passes", "stage": "stages", "move": "moves"}
    return ", ".join(counted(number, kind, plurals.get(kind, kind)) for kind, number in counts.items())


def _common(blocks: Sequence[Block], others: Sequence[Block]) -> int:
    """How many start both lists, if they are enough to be worth leaving out."""
    pairs = itertools.takewhile(lambda pair: pair[0].key == pair[1].key, zip(blocks, others, strict=False))
    return count if (count := len(list(pairs))) > 2 else 0


def _length(blocks: Sequence[Block]) -> int:
    return sum(len(block.operations) for block in blocks)


def _block(block: Block, quoted: set[Origin]) -> list[str]:
    lines = []
    for each in block.operations:
        lines += [f"{each.title}: {each.detail}", *(f"  {place_of(line)}" for line in each.lines if line not in quoted)]
        quoted.update(each.lines)
    return section(f"{block.loop}:", lines) if block.loop else lines


def _hoisted(path: Path, values: Sequence[float]) -> Iterator[str]:
    computed = [(node, i) for node, i in path.hoisted.scalars.items() if node.args and node.dtype == "float"]
    return some([[f"{spelled(node, 6)} = {values[i]:.6g}"] for node, i in computed])


def _branches(path: Path, quoted: Container[Origin | None]) -> Iterator[str]:
    """Range checks are left out: on their other side lies an error, not a kernel. So is an unused `grad_scale`."""
    for guard, outcome in path.trace.guards.items():
        sources, origin = {node.op for node in live([guard]) if not node.args} - {"const"}, guard.origin
        is_built_in = origin and origin.file == checks.require.__code__.co_filename
        if sources and not is_built_in and (sources != {"grad_scale"} or outcome) and not path.is_range_check(guard):
            text = branch(guard, outcome)
            if origin and "..." in formula(guard):
                names = sorted({node.label for node in live([guard]) if node.label and not node.args})
                text = f"the outcome for {', '.join(names)} is the same at {place_of(origin)}"
            yield text.removesuffix(f"   {origin.text}") if origin in quoted and origin else text


def _kernels(selection: Selection) -> list[str]:
    """By the dtypes and options that they are made for."""
    kernels, by_key = calls_by_kernel(selection.program), dict[str, list[tuple[int, list[KernelCall]]]]()
    for number, calls in enumerate(kernels):
        if calls[0].work[0][0].stage:
            by_key.setdefault(f"{calls[0].kernel.name}, {calls[0].kernel.notes[1]}", []).append((number, calls))
    lines = []
    for key, own in list(by_key.items())[:MOST_ITEMS]:
        if len(kernels) > MOST_KERNELS:
            lines.append(f"{key}: {counted(len(own), 'kernel')}, {_users(selection, [c for _, cs in own for c in cs])}")
            continue
        lines.append(key)
        for number, calls in own:
            kernel = calls[0].kernel
            moved = [f"{kernel.bytes_per_element:g} bytes an element"] * bool(kernel.bytes_per_element)
            lines.append(
                f"  [{number}] {', '.join([kernel.notes[0], *moved, *kernel.notes[2:]])}, {_users(selection, calls)}"
            )
    others = [f"[{number}]" for number, calls in enumerate(kernels) if not calls[0].work[0][0].stage]
    lines += [f"and {len(by_key) - MOST_ITEMS:,} more keys"] * (len(by_key) > MOST_ITEMS)
    return lines + [f"{', '.join(others)} bookkeeping between passes"] * bool(others)


def _users(selection: Selection, calls: Sequence[KernelCall]) -> str:
    tensors = _tensors(selection, calls)
    return f"{'shared by' if len(tensors) > 1 else 'used by'} {some_names(tensors, 3)}"


def _program(selection: Selection) -> list[str]:
    """Its instructions in order or, if they are many, how many there are of each kind."""
    program = selection.program
    numbers = {call: number for number, calls in enumerate(calls_by_kernel(program)) for call in calls}
    lines = [f"Scalars: the hoisted values, in {counted(len(selection.scalars.cases), 'row')}"]
    batches: dict[str, list[int]] = {}
    for i, each in enumerate(program.instructions):
        lines += ["Unless a gradient is not finite:"] * (i == program.writes_from and program.checks_gradients)
        kind = "Kernel" if isinstance(each, KernelCall) else type(each).__name__
        kind = f"Call {next(iter(each.calls.values())).op}" if isinstance(each, LibraryCall) else kind
        batches.setdefault(kind, []).append(len(each.calls) if isinstance(each, LibraryCall) else 0)
        lines.append(
            f"Kernel [{numbers[each]}]" if isinstance(each, KernelCall) else _batched(kind, batches[kind][-1:])
        )
    runs = [_repeated(line, len(list(run))) for line, run in itertools.groupby([*lines, "Commit: advances the counts"])]
    if len(runs) <= MOST_INSTRUCTIONS:
        return section("The program:", runs)
    kinds = [_repeated(_batched(kind, own), len(own)) for kind, own in batches.items()]
    return section("The program, in all:", ["; ".join(kinds[i : i + 3]) for i in range(0, len(kinds), 3)])


def _batched(kind: str, sizes: Sequence[int]) -> str:
    smaller = f" or as few as {min(sizes):,}" * (min(sizes) < max(sizes))
    return f"{kind}, a batch of {counted(max(sizes), 'tensor')}{smaller}" if sizes[0] else kind


def _repeated(line: str, times: int) -> str:
    return line if times == 1 else f"{line}, {times:,} times"


def _tensors(selection: Selection, calls: Sequence[KernelCall]) -> list[Tensor]:
    return _in_order(selection, (i for call in calls for job, own in call.work if job.stage for i in own))


def _in_order(selection: Selection, numbers: Iterable[int]) -> list[Tensor]:
    return [selection.tensors[i] for i in sorted(set(numbers))]


def _state(runtime: Runtime, tensors: Sequence[Tensor]) -> list[tuple[Tensor, str, Store, str | None]]:
    """Each slot that there is or, before any step, will be, with the reason if it is wider than was asked."""
    step, last = runtime.look_ahead(), runtime.last_paths
    paths = {tensor: last[tensor.index] for tensor in tensors if last[tensor.index]}
    stores = runtime.state.held(step, paths)[0] if runtime.latest else runtime.outline(step, paths)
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
            made_up = {o.label for o in job.looped.streams if o.role == "buffer" and MADE_UP.fullmatch(o.label)}
            words = ["a scratch array" if word in made_up else word for word in job.layout.slow.split()]
            reasons.setdefault(" ".join(words), []).extend(own)
    lines = [f"{some_names(_in_order(selection, own), 6)}: {reason}" for reason, own in reasons.items()]
    if evaluated := [tensor for tensor in selection.tensors if not tensor.backend.has_kernels]:
        lines.append(f"{some_names(evaluated, 6)}: the torch back end evaluates the rule, with no fused kernel")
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
