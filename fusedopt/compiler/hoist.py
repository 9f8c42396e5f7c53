"""A trace's step-wide math, which the host does once a step in float64, in generated Python functions."""

import functools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import numpy as np

from ..language.extents import STEP
from ..language.graph import Node, live
from ..language.ops import OPS
from ..language.recorder import Reads
from ..language.trace import Trace

_WORDS = {"add": "{}_plus_{}", "sub": "{}_minus_{}", "mul": "{}_times_{}", "div": "{}_over_{}", "neg": "minus_{}"}
# NumPy gives Python's bits for these. Its other functions are its own, and differ from one CPU to the next.
_EXACT = {"add", "sub", "mul", "div", "neg", "abs", "sqrt", "where", "lt", "le", "eq", "ne", "and", "or", "xor", "not"}


class Hoisted:
    """Each of its two functions gives None on another path.

    `prepare(hyper, grad_scale)` does all that needs no count, such as range checks, and so holds for many steps.
    `evaluate(prepared, counts, first_count)` does the rest, and gives the `scalars`.
    """

    def __init__(self, trace: Trace) -> None:
        roots = [trace.result, trace.grad, *trace.stores.values(), *trace.starts.values()]
        roots += [*trace.shared, *(node for _, node in trace.reports)]
        nodes = live(roots, lambda node: node.extent == STEP)
        exponents = {node.args[1] for node in nodes if node.op == "pow" and node.extent != STEP}
        # A rule that reads the shape has constants made from it. Passing them in lets all shapes share their code.
        self._inline = exponents if trace.reads == Reads.SHAPE else set(nodes)
        wanted = [node for node in nodes if node.extent == STEP and not self.is_literal(node)]
        self.scalars = {node: i for i, node in enumerate(dict.fromkeys([*wanted, *trace.fills.values()]))}
        self._guards, self.nodes = trace.guards, live([*trace.guards, *self.scalars])
        self.prepare, self.evaluate = compile_on_host(self.nodes, trace.guards, list(self.scalars))

    def is_literal(self, node: Node) -> bool:
        return node.op == "const" and node in self._inline

    def evaluate_rows(self, hyper: np.ndarray, counts: np.ndarray, firsts: np.ndarray, grad_scale: float) -> Any:
        """`evaluate` for many rows at once, with the same bits. What is alike in all of them stays a Python number."""
        known: dict[Node, Any] = {}
        with np.errstate(all="ignore"):
            for node in self.nodes:
                operands = [known[arg] for arg in node.args]
                if node.op in ("hyper", "count"):
                    each = hyper[node.attr] if node.op == "hyper" else counts[firsts + node.attr] + 0.0
                    value = each[0].item() if each.tobytes() == each[:1].tobytes() * len(each) else each
                elif not operands:
                    value = grad_scale if node.op == "grad_scale" else node.attr
                elif np.ndarray not in map(type, operands):
                    value = OPS[node.op].on_host(*operands)
                elif node.op in _EXACT:
                    value = OPS[node.op].numpy(*operands)
                else:
                    columns = (x.tolist() if type(x) is np.ndarray else [x] * len(firsts) for x in operands)
                    value = np.array(list(map(OPS[node.op].on_host, *columns)))
                known[node] = value
                if node in self._guards:
                    differs = value != self._guards[node]
                    if differs.any() if type(value) is np.ndarray else differs:
                        return None
        table = np.empty((len(firsts), len(self.scalars)))
        for node, column in self.scalars.items():
            table[:, column] = known[node]
        return table


def label_of(node: Node, depth: int = 3) -> str:
    """The user's name for a step-wide value, or one that spells a short formula."""
    if node.op == "const":
        return {1.0: "one", 2.0: "two"}.get(node.attr, "constant")
    if node.label or not depth:
        return node.label or "hoisted"
    operands = [label_of(arg, depth - 1) for arg in node.args]
    spelled = _WORDS[node.op].format(*operands) if node.op in _WORDS else "_".join([node.op, *operands])
    return spelled if len(spelled) <= 40 and "hoisted" not in spelled else "hoisted"


def compile_on_host(nodes: list[Node], guards: dict[Node, bool], outputs: list[Node]) -> list[Callable[..., Any]]:
    """The text holds only numbered names, so nothing of the user's is ever run as code."""
    early, late, counted, constants = list[str](), list[str](), set[Node](), {}
    for node in nodes:
        name, operands = f"v{node.index}", [f"v{arg.index}" for arg in node.args]
        counted |= {node} if node.op == "count" or not counted.isdisjoint(node.args) else set()
        lines = late if node in counted else early
        if node.op == "const":
            constants[name] = node.attr
        elif node.op in OPS:
            op = OPS[node.op]
            spelled = op.infix.format(*operands) if op.total and op.infix else f"op_{node.op}({', '.join(operands)})"
            lines.append(f"{name} = {spelled}")
        else:
            leaves = {"hyper": "hyper[{}]", "count": "counts[first + {}] + 0.0", "grad_scale": "grad_scale"}
            lines.append(f"{name} = {leaves[node.op].format(node.attr)}")
        if node in guards:
            lines.append(f"if {'not ' * guards[node]}{name}: return None")
    used = {*outputs, *(arg for node in counted for arg in node.args)}
    passed = _tuple([node for node in nodes if node in used and node not in counted and node.op != "const"])
    functions = {
        "prepare(hyper, grad_scale)": [*early, f"return {passed}"],
        "evaluate(prepared, counts, first)": [f"{passed} = prepared", *late, f"return {_tuple(outputs)}"],
    }
    text = ""
    for head, lines in functions.items():
        body = "".join(f"\n        {line}" for line in lines)
        text += (
            f"def {head}:\n    try:{body}\n    except (ArithmeticError, ValueError):\n        return careful_{head}\n"
        )
    code = _compiled(text)
    # Python's own functions are quick, but raise where NumPy gives infinity or NaN.
    careful: dict[str, Any] = constants | {f"op_{name}": op.on_host for name, op in OPS.items()}
    exec(code, careful)
    quick = careful | {f"op_{name}": op.python for name, op in OPS.items() if op.python}
    quick |= {f"careful_{name}": careful[name] for name in ("prepare", "evaluate")}
    exec(code, quick)
    return [quick["prepare"], quick["evaluate"]]


@functools.lru_cache(64)
def _compiled(text: str) -> CodeType:
    """A rule's traces for all shapes have one text, with other constants."""
    return compile(text, "<fusedopt step-wide math>", "exec")


def _tuple(nodes: Sequence[Node]) -> str:
    return f"({''.join(f'v{node.index}, ' for node in nodes)})"
