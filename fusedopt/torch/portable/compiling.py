"""Hands the torch back end's operations to the `torch.compile` that the step was called under, and nothing else."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

COMPILER: ContextVar[Any] = ContextVar("compiler", default=None)  # while a step runs under `torch.compile`

# Python functions that this thread calls go to the compiler that is set, if any. Returns the one that was set before.
_set_compiler: Any = getattr(torch._C._dynamo.eval_frame, "set_eval_frame", lambda _: None)


@functools.partial(torch.compiler.disable, recursive=False)  # which leaves the compiler in place, to be found
def with_compiler(step: Callable[..., Any], *arguments: Any) -> Any:
    """Take a step as plain Python, and keep the compiler for `compiled`."""
    token = COMPILER.set(compiler := _set_compiler(None))
    try:
        return step(*arguments)
    finally:
        COMPILER.reset(token)
        _set_compiler(compiler)


def compiled(function: Callable[..., Any], arrays: Any, graphs: dict[Any, Any], key: object) -> Any:
    """`function(arrays)`, as a flat graph that is recorded once for each key. No number of a step is part of it."""
    from torch.fx.experimental.proxy_tensor import make_fx

    given, structure = tree_flatten(arrays)
    flat = [
        torch.atleast_1d(own.detach()) for own in given
    ]  # dynamo takes a 0-d float64 for a number, and drops writes

    def unflattened(*flat: torch.Tensor) -> Any:
        return function(
            tree_unflatten([x if old.ndim else x[0] for x, old in zip(flat, given, strict=True)], structure)
        )

    if key not in graphs:
        graphs[key] = make_fx(unflattened, tracing_mode="fake")(*flat).forward
    forward, before = graphs[key], _set_compiler(COMPILER.get())
    try:
        return forward(*flat)
    finally:
        _set_compiler(before)
