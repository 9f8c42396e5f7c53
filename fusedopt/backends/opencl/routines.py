"""Matrix routines for OpenCL, which has no library of them: a tiled product on the device, and the rest on the host."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from ...codegen.render import template
from ..numpy import NumpyBackend
from ..protocol import ITEMSIZE, View
from ..routines import Product, Routines, Run, Triangles, stacks
from . import devices, memory
from .programs import Program, program_of
from .timeline import Timeline

_EACH = 4  # rows, and columns, of a tile that one work-item makes
_RUN = 16  # terms of each sum that are in local memory at once


class OpenclRoutines(Routines):
    def __init__(self, timeline: Timeline, array: Callable[[View], Array]) -> None:
        self._timeline, self._array, self._host = timeline, array, NumpyBackend()
        self._host.threads = os.cpu_count() or 1

    def matmul(
        self, out: View, a: View, b: View, c: View | None = None, precision: str | None = None, symmetric: bool = False,
        triangles: Triangles = (None, None),
    ) -> Product:  # fmt: skip
        queue, number = self._timeline.queue, np.dtype(out.dtype).type
        team = devices.target_of(queue.device).team
        program = _product(queue, out.dtype, 8 if team == 1 else 1 << (team.bit_length() - 1) // 2)
        tile, launches = _EACH * math.isqrt(program.team), []
        for views in stacks([out, a, b, c or out], [2] * 4):
            count, rows, columns = views[0].shape
            arguments: list[Any] = [np.int32(c is not None), np.int32(symmetric)]
            arguments += map(np.int64, [rows, columns, a.shape[-1]])
            for view in views:
                arguments += [view.base, *map(np.int64, [view.address // ITEMSIZE[view.dtype], *view.strides])]
            launches.append((count * -(-rows // tile) * -(-columns // tile), arguments))

        def run(alpha: float = 1.0, beta: float = 1.0) -> None:
            with np.errstate(over="ignore"):
                factors = number(alpha), number(beta)
            for tiles, arguments in launches:
                self._timeline.enqueue(program.launch, tiles, (*factors, *arguments))

        return run

    def decompose(self, kind: str, outs: Sequence[View], x: View) -> Run:
        return self._on_host(lambda *views: self._host.routines.decompose(kind, views[:-1], views[-1]), outs, [x])

    def solve_triangular(self, out: View, a: View, b: View, lower: bool) -> Run:
        return self._on_host(functools.partial(self._host.routines.solve_triangular, lower=lower), [out], [a, b])

    def argsort(self, out: View, x: View) -> Run:
        return self._on_host(self._host.routines.argsort, [out], [x])

    def take(self, out: View, x: View, indices: View) -> Run:
        return self._on_host(self._host.routines.take, [out], [x, indices])

    def put(self, out: View, x: View, indices: View, values: View) -> Run:
        return self._on_host(self._host.routines.put, [out], [x, indices, values])

    def _on_host(self, prepare: Callable[..., Run], outs: Sequence[View], inputs: Sequence[View]) -> Run:
        return functools.partial(self._run_on_host, prepare, outs, inputs)

    def _run_on_host(self, prepare: Callable[..., Run], outs: Sequence[View], inputs: Sequence[View]) -> None:
        views = [*outs, *inputs]
        copies = [
            place.part(0, view.dtype, view.shape, tuple(math.prod(view.shape[i + 1 :]) for i in range(len(view.shape))))
            for view, place in zip(views, self._host.allocate([view.nbytes for view in views]), strict=True)
        ]
        for view, copy in zip(inputs, copies[len(outs) :], strict=True):
            self._host.write(copy, memory.download(self._array(view)))
        prepare(*copies)()
        for view, copy in zip(outs, copies, strict=False):
            if view.nbytes:
                self._upload(self._array(view), self._host.array(copy))

    def _upload(self, array: Array, values: np.ndarray) -> None:
        low, high = memory.span(array)
        raw = np.empty(high - low, np.uint8)
        if raw.size != values.nbytes:  # what lies between the elements must stay
            self._timeline.enqueue(cl.enqueue_copy, raw, array.base_data, src_offset=low)
        np.ndarray(array.shape, array.dtype, raw, 0, array.strides)[...] = values
        self._timeline.enqueue(cl.enqueue_copy, array.base_data, raw, dst_offset=low)


def _product(queue: cl.CommandQueue, dtype: str, side: int) -> Program:
    """For a square of work-items, which is smaller than asked if the device cannot run so many."""
    type_ = {"float32": "float", "float64": "double"}[dtype]
    source = template("opencl/product.cl.j2").render(type=type_, side=side, each=_EACH, run=_RUN)
    program = program_of(queue, source, "a matrix product", side * side, counted=False)
    return _product(queue, dtype, side // 2) if program.most_items < side * side else program
