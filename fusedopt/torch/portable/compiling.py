"""Hands the torch back end's operations to the `torch.compile` that the step was called under, and nothing else."""

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_structure, tree_unflatten

# Python functions that this thread calls go to the compiler that is set, if any. Returns the one that was set before.
set_compiler: Any = getattr(torch._C._dynamo.eval_frame, "set_eval_frame", lambda _: None)


@contextlib.contextmanager
def compiling(backends: Collection[Any], compiler: Any) -> Iterator[None]:
    """Within the block, those back ends hand their graphs to that compiler."""
    for backend in backends:
        backend.compiler = compiler
    try:
        yield
    finally:
        for backend in backends:
            backend.compiler = None


def compiled(function: Callable[..., Any], compiler: Any, graphs: dict[Hashable, Any], key: Hashable) -> Any:
    """`function` of tensors, as a flat graph that is recorded once for each key. No number of a step is part of it."""

    def call(*arguments: Any) -> Any:
        from torch.fx.experimental.proxy_tensor import make_fx

        flat = [tensor.detach() for tensor in tree_leaves(arguments)]
        if key not in graphs:
            structure, apart = tree_structure(arguments), [tensor.detach() for tensor in flat]
            graphs[key] = make_fx(lambda *own: function(*tree_unflatten(own, structure)), tracing_mode="fake")(*apart)
        forward, before = graphs[key].forward, set_compiler(compiler)
        try:
            return forward(*flat)
        finally:
            set_compiler(before)

    return call
