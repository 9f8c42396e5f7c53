"""Writes docs/catalogue.md, and the type stubs of the torch classes, from the built-in rules' own source.

python tools/catalogue.py
"""

import ast
import inspect
import re
import textwrap
import typing
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path

from fusedopt import rules
from fusedopt.rules import checks, terms
from fusedopt.torch import catalogue
from fusedopt.torch.rule_classes import OPTIONS

PAGE = Path(__file__).parents[1] / "docs" / "catalogue.md"
STUB = Path(__file__).parents[1] / "fusedopt" / "torch" / "catalogue.pyi"
STUB_START = """\
# Written by tools/catalogue.py from the rules' source.

from collections.abc import Mapping

import torch
from torch.optim.optimizer import ParamsT

from .rule_classes import Hyper, RuleClass
"""
FAMILIES = {
    "descent": "Gradient descent",
    "adam_family": "Adam and its descendants",
    "adam_variants": "Recent variants of Adam",
    "adagrad_family": "AdaGrad and its descendants",
    "signs": "Sign rules",
    "layerwise": "Layer-wise rules",
    "self_tuning": "Self-tuning rules",
    "matrix_orthogonal": "Orthogonalized momentum",
    "matrix_preconditioned": "Matrix preconditioners",
    "matrix_fitted": "Fitted preconditioners",
    "matrix_projected": "Projecting wrappers",
    "wrappers": "Wrappers",
}
INTRODUCTION = """\
# Catalogue

<!-- Written by tools/catalogue.py from the rules' source. -->

These rules live in `fo.rules`. Call one with hyperparameters by name. A wrapper takes its inner rule first, and the
outermost wrapper sees the gradient first.

```python
import numpy as np
import fusedopt as fo

weights = np.ones(3, np.float32)
opt = fo.Optimizer(weights, fo.rules.clip_by_global_norm(fo.rules.adamw(lr=0.01), max_norm=1.0))
assert opt.step(np.float32([0, 3, 4]))["grad_norm"] == 5
```

Each rule is tested against the implementation or formula that it names, for 50 steps or more: to 1e-10 of a tensor's
largest value in float64, and to 1e-5 in float32, or up to 1e-3 for a few that amplify rounding. Prodigy and APOLLO are
compared in float64 alone. A value out of range raises a `ValueError` before anything is written.

[Moving from another library](migrating.md) lists where results differ.
[`examples/custom_rules.py`](../examples/custom_rules.py) writes four more rules. Two other examples are
[nanochat's optimizer](../examples/nanochat_optimizer.py) as one rule, and [SAM](../examples/sharpness_aware.py) as two.

The math under each rule is its source, without the range checks. `p` is the parameter, `g` its gradient, `s` the state
and `s.t` the step, from 1; the rule returns the new `p`. Functions such as `lerp` are those of
[the rule language](rules.md), except for three:

- `with_l2(g, p, weight_decay)` is `g + weight_decay * p`.
- `times_square(w, x)` is `w * x**2`, scaled so that it stays finite in float32 where `x**2` alone would not.
- `zeros_like(x)` is NumPy's.
"""


def family_of(definition):
    return definition.__module__.rpartition(".")[2]


def called(node):
    """The name of the function that a statement or expression calls, if that is all it does."""
    call = node.value if isinstance(node, ast.Expr | ast.Assign) else node
    return getattr(call.func, "id", None) if isinstance(call, ast.Call) else None


def is_check(node):
    if isinstance(node, ast.If):
        return all(map(is_check, node.body + node.orelse))
    is_checked = getattr(getattr(checks, called(node) or "", None), "__module__", None) == checks.__name__
    return isinstance(node, ast.Raise) or (is_checked and isinstance(node, ast.Expr))


def math_of(function):
    """The lines of its body, without the docstring and the checks."""
    source = inspect.getsource(function)
    definition = ast.parse(source).body[0]
    lines = dict(enumerate(source.splitlines(), 1))
    left_out = set(range(definition.body[0].end_lineno + 1))
    for node in ast.walk(definition):
        if is_check(node):
            left_out.update(range(node.lineno, node.end_lineno + 1))
    text = "\n".join(line[4:] for number, line in lines.items() if number not in left_out)
    text = re.sub(r"(?:checked_rate|rounded_rate|checked_betas)\(([\w.]+)\)", r"\1", text)
    text = re.sub(r"^ *(\w+) = \1\n|^.*checked_bounds.*\n|  # (type|fmt|noqa):.*", "", text, flags=re.MULTILINE)
    return text.strip("\n")


def helpers_of(function, found):
    """The functions of the rules' package that it calls, directly or not, and that the introduction does not cover."""
    for node in ast.walk(ast.parse(inspect.getsource(function))):
        helper = function.__globals__.get(called(node))
        is_own = inspect.isfunction(helper) and helper.__module__.startswith(rules.__name__)
        if is_own and helper.__module__ not in (checks.__name__, terms.__name__) and helper not in found:
            found.append(helper)
            helpers_of(helper, found)
    return found


def entry(definition):
    parameters = inspect.signature(definition).parameters.values()
    arguments = ", ".join(p.name if p.default is p.empty else f"{p.name}={p.default!r}" for p in parameters)
    name, function = definition.__name__, definition.function
    math = "\n\n".join([*(inspect.getsource(helper).strip() for helper in helpers_of(function, [])), math_of(function)])
    # The manual's test runs the blocks that are marked "python", and these are not programs.
    return f"### {name}\n\n`{name}({arguments})`\n\n{inspect.getdoc(definition)}\n\n```py\n{math}\n```\n"


def page():
    definitions = [getattr(rules, name) for name in rules.__all__]
    definitions.sort(key=lambda definition: list(FAMILIES).index(family_of(definition)))
    table, sections = ["| Family | Rules |", "|---|---|"], []
    for family, group in groupby(definitions, family_of):
        members = list(group)
        links = ", ".join(f"[`{member.__name__}`](#{member.__name__})" for member in members)
        table.append(f"| [{FAMILIES[family]}](../fusedopt/rules/{family}.py) | {links} |")
        sections += [f"## {FAMILIES[family]}\n", *map(entry, members)]
    return "\n".join([INTRODUCTION, *table, "", *sections])


def declared(argument):
    """One argument of a constructor, as source."""
    if argument.name in ("self", "params"):
        return "self" if argument.name == "self" else "params: ParamsT"
    patterns = (
        typing.get_args(own)[1] for own in typing.get_args(argument.annotation) if typing.get_origin(own) is Mapping
    )
    is_option = argument.name in {option.name for option in OPTIONS}
    kind = inspect.formatannotation(argument.annotation if is_option else next(patterns))
    kind = kind.replace("collections.abc.", "") if is_option else f"Hyper[{kind}]"
    return f"{argument.name}: {kind} = {'...' if argument.default == float('inf') else repr(argument.default)}"


def stub():
    lines = [STUB_START]
    for name, cls in vars(catalogue).items():
        if getattr(cls, "__module__", None) == catalogue.__name__:
            arguments = list(map(declared, inspect.signature(cls.__init__).parameters.values()))
            arguments.insert(3, "*")  # after `lr`
            text = ", ".join(argument.replace(" ", "\xa0") for argument in arguments) + ","
            text = textwrap.fill(text, 120, initial_indent=8 * " ", subsequent_indent=8 * " ", break_on_hyphens=False)
            summary = textwrap.fill(inspect.getdoc(cls).partition("\n\n")[0], 110, subsequent_indent=4 * " ")
            lines += [
                f'class {name}(RuleClass):\n    """{summary}"""',
                "    def __init__(",
                text,
                "    ) -> None: ...",
                "",
            ]
    return "\n".join(lines).replace("\xa0", " ")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    STUB.write_text(stub(), encoding="utf-8")
