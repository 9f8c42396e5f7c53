"""`opt.peek`: the values inside a rule on the coming step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..compiler.plan import is_total
from ..language.extents import MODEL, STEP, TENSOR
from ..language.graph import live
from ..language.rule import suggest
from ..runtime.hyper import UnknownName
from ..runtime.runtime import Runtime
from .reference import Reference
from .shares import shares_of


def peek(runtime: Runtime, name: str, grads: Sequence[Any]) -> dict[str, np.ndarray]:
    """Changes nothing. Bad gradients and hyperparameters raise what they would in a step."""
    with runtime.lock:
        names = [tensor.name for tensor in runtime.tensors if tensor.shard.owner]
        if not isinstance(name, str) or name not in names:
            raise UnknownName(f"there is no parameter {name!r}. {suggest(str(name), names)}")
        shares = shares_of(runtime, grads)
        share = next((share for share in shares if share.tensor.name == name), None)
        if share is None:
            raise ValueError(f'"{name}" has no gradient, so the coming step leaves it alone. Give it one first.')
        variables = share.trace.variables | {"return": share.trace.result}
        nodes = live(variables.values())
        needs_model = any(map(is_total, nodes))
        needs_whole = share.trace.shaped or any(node.op in ("reduce", "size", "uniform", "normal") for node in nodes)
        is_split = any(tensor.shard.axes or not tensor.shard.owner for tensor in runtime.tensors)
        if (needs_model and is_split) or (needs_whole and share.tensor.shard.axes):
            raise ValueError(
                f'cannot peek at "{name}": {share.path.title} needs all of the {"model" if needs_model else "tensor"}, '
                'and other processes hold parts of it. Use s.report(..., per="tensor"), or peek in one process.'
            )
        values = Reference(shares if needs_model else [share], exact=False).values(share, list(variables.values()))
    found = {}
    for (key, node), value in zip(variables.items(), values, strict=True):
        is_number = node.shape is None and node.extent in (STEP, MODEL, TENSOR)
        found[key] = np.array(value.reshape(()) if is_number else value, np.int64 if node.dtype == "index" else None)
    return found
