"""A wrapper that keeps a rule's noise and decompositions as state, so that a peer can be given the same."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ...language import Expr, Inner, State, rule
from ...language.expr import node_of, recorder_for
from ...language.graph import live
from ...language.shapes import results_of
from ...language.state import assigned_so_far

NOISE, DECOMPOSITIONS = ("normal", "uniform"), ("eigh", "svd", "qr")


class Record(NamedTuple):
    """One draw of noise, or the results of one decomposition."""

    op: str
    values: list[torch.Tensor]


@rule
def compared(p: Expr, g: Expr, s: State, inner: Inner) -> Expr:
    """Each record is state named `op_number_result_shape`, beside state that holds the step that last wrote it."""
    recorder, new = recorder_for("compare"), inner(p, g)
    calls: dict[object, list[Any]] = {}
    for node in live([node_of(new, recorder), *assigned_so_far(s)]):
        if node.op in NOISE:
            calls[node] = [node]
        elif node.op in DECOMPOSITIONS:
            shapes = enumerate(results_of(node.op, recorder.shape_of(node.args[0])))
            calls[node.op, node.args] = [
                recorder.add(node.op, node.args, "float", i, node.extent, x) for i, x in shapes
            ]
    for number, nodes in enumerate(calls.values()):
        for index, node in enumerate(nodes):
            name = f"{node.op}_{number}_{index}_{'p' if node.shape is None else 'x'.join(map(str, node.shape))}"
            starts: dict[str, Any] = {name: 0.0} | ({} if node.shape is None else {"shape": node.shape})
            s.init(**starts)
            s.init(**{f"at_{name}": 0.0}, per="tensor")
            setattr(s, name, Expr(recorder, node))
            setattr(s, f"at_{name}", s.t)
    return new


def records_of(states: Iterable[Mapping[str, Any]], prefix: str, step: int) -> list[Record]:
    """Those of `step`, by tensor and then in the rule's order. `prefix` is that of the wrapper's state."""
    records = []
    for state in states:
        calls = defaultdict[tuple[int, str], dict[str, torch.Tensor]](dict)
        for key in state:
            name = key.removeprefix(f"{prefix}at_")
            if name != key and float(state[key]) == step:
                op, number, index, _ = name.split("_")
                calls[int(number), op][index] = state[prefix + name].clone()
        records += [Record(op, [own[i] for i in sorted(own)]) for (_, op), own in sorted(calls.items())]
    return records
