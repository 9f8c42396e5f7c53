"""Interprets kernels with NumPy, for debugging and as an oracle for the compiled back ends.

A tile is evaluated at once, as arrays whose axes are its rows, its vectors and their lanes.
"""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..codegen.render import with_source_lines
from ..compiler.kernel import COLUMN, IDENTITY, REPEAT, ROW, TILE, Kernel, Target, loop_of
from ..formats.base import packed, unpacked
from ..language.graph import Node, live
from ..language.primitives import PRIMITIVES, interpret
from .host import HostBackend
from .protocol import Launch, Mailbox


class NumpyBackend(HostBackend):
    name = "numpy"
    target = Target(vector_bytes=64)

    def prepare(self, launches: Sequence[Launch], table: Mailbox) -> Callable[[], object]:
        return functools.partial(_run, launches, table.words)

    def source(self, kernel: Kernel) -> str:
        lines = [f"# {note}" for note in (kernel.name, *kernel.notes)]
        for remark, node in with_source_lines(kernel.nodes):
            lines += [f"# {remark}"] * bool(remark) + [f"{node!r}" + (f"  # {node.label}" if node.label else "")]
        return "\n".join(lines) + "\n"

    def assembly(self, kernel: Kernel) -> str:
        return "# The NumPy back end interprets its kernels, so there is no machine code.\n"


def _run(launches: Sequence[Launch], table: np.ndarray) -> None:
    for launch in launches:
        kernel = launch.kernel
        loops = {loop: kernel.within(loop) for loop in (TILE, ROW, COLUMN, REPEAT)}
        jobs = table[launch.start :][: launch.jobs * kernel.job_words].reshape(-1, kernel.job_words).tolist()
        for job, end in zip(jobs, [job[0] for job in jobs[1:]] + [launch.tiles], strict=True):
            for number in range(end - job[0]):
                _Tile(kernel, job, number).run(loops)


def _adds_to_itself(store: Node) -> bool:
    value = store.args[1]
    return value.op in IDENTITY and value.args[0].op in ("load_run", "gather") and value.args[0].attr == store.attr


class _Tile:
    def __init__(self, kernel: Kernel, job: list[int], number: int) -> None:
        self._kernel = kernel
        self._addresses, self._fields = job[1:], job[1 + len(kernel.streams) :]
        self._values: dict[Node, Any] = {}
        self._counters: dict[str, Any] = {"tile": np.int64(number)}
        self._repeated: list[Node] = []
        self._running: Any = True  # which rows the loop over repeats is still running for

    def run(self, loops: dict[int, list[Node]]) -> None:
        kernel, values, counters = self._kernel, self._values, self._counters
        self._repeated = loops[REPEAT]
        guard = kernel.guard
        if guard and loop_of(guard) == TILE and not self._test(guard):
            return
        self._evaluate([node for node in loops[TILE] if node.op != "reduce"])
        rows = np.arange(*(values[bound] for bound in kernel.rows)) if kernel.rows else np.arange(1)
        if guard and loop_of(guard) == ROW and len(rows):
            counters["row"] = rows
            rows = rows[self._test(guard)]
        first, end = (values[bound] for bound in kernel.columns)
        counters["row_ahead"] = rows[:, None, None]
        counters.update(row=rows[:, None, None], column=np.arange(first, end, kernel.lanes)[None, :, None])
        counters["active"] = counters["column"] + np.arange(kernel.lanes) < end
        if len(rows):
            self._evaluate([node for node in loops[ROW] + loops[COLUMN] if node.op != "reduce"])
        for node in (node for node in kernel.nodes if node.op == "reduce" and (len(rows) or loop_of(node) == TILE)):
            stream, kind = node.attr
            terms = np.broadcast_to(values.get(node.args[1], 0.0), (len(rows), *counters["active"].shape[1:]))
            axes = (1, 2) if loop_of(node) == ROW else None
            with np.errstate(all="ignore"):
                total = PRIMITIVES[kind].numpy.reduce(terms, axes, initial=IDENTITY[kind], keepdims=True)  # type: ignore[attr-defined]
            self._access(stream, values[node.args[0]], np.ones(total.shape, bool), total)

    def _test(self, guard: Node) -> Any:
        self._evaluate(live([guard]))
        return self._values[guard]

    def _evaluate(self, nodes: list[Node]) -> None:
        interpret(nodes, self._other, self._values)

    def _other(self, node: Node, *operands: Any) -> Any:
        op, lanes = node.op, np.arange(self._kernel.lanes)
        if op in self._counters:
            return self._counters[op]
        if op in ("field", "iota"):
            return np.int64(self._fields[node.attr]) if op == "field" else lanes.astype(node.dtype)
        if op in ("splat", "prefetch"):
            return operands[0]
        if op == "fold":
            return self._fold(node)
        if op.endswith("_packed"):
            pairs = operands[0] + lanes[: len(lanes) // 2], self._counters["active"][..., ::2]
            if op == "load_packed":
                return unpacked(self._access(node.attr, *pairs))
            return self._access(node.attr, *pairs, packed(operands[1] | np.zeros_like(lanes, np.uint8)))
        offsets = operands[0] + lanes if op.endswith("_run") else operands[0]
        mask = True if op in ("load", "store") else self._counters["active"]
        if len(operands) > 1 and _adds_to_itself(node) and not node.args[0].extent & ROW:
            return self._access(node.attr, offsets, mask, self._down_rows(node.args[1]))
        return self._access(node.attr, offsets, mask & self._running, *operands[1:])

    def _down_rows(self, node: Node) -> Any:
        """A column's result, which each row in turn loads, combines with its own term and stores."""
        start, terms, _ = np.broadcast_arrays(*(self._values[arg] for arg in node.args), self._counters["row"])
        return functools.reduce(PRIMITIVES[node.op].numpy, terms, start[0])

    def _fold(self, node: Node) -> Any:
        assert self._kernel.repeats
        first, end = (self._values[bound] for bound in self._kernel.repeats)
        total = np.zeros((), node.dtype)
        for turn in range((end - first).max()):
            self._counters["repeat"], self._running = first + turn, first + turn < end
            self._evaluate(self._repeated)
            total = np.where(self._running, total + self._values[node.args[0]], total)
        self._running = True
        return total

    def _access(self, stream: int, offsets: Any, mask: Any, stored: Any = None) -> Any:
        """Load or store where `mask` holds, through an array that spans just those offsets."""
        dtype = np.dtype(self._kernel.streams[stream].dtype)
        offsets, mask = np.broadcast_arrays(offsets, mask)
        used = offsets[mask]
        low = int(used.min())
        memory = {
            "data": (self._addresses[stream] + low * dtype.itemsize, False),
            "shape": (int(used.max()) - low + 1,),
            "typestr": dtype.str,
            "version": 3,
        }
        elements = np.asarray(SimpleNamespace(__array_interface__=memory))
        if stored is not None:
            elements[used - low] = np.broadcast_to(stored, mask.shape)[mask]
            return 0
        loaded = np.zeros(mask.shape, dtype)
        loaded[mask] = elements[used - low]
        return loaded
