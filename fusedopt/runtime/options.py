"""An optimizer's options, and the combinations that have no sound meaning."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import formats
from ..language.extents import ELEMENT
from ..language.rule import suggest
from .hyper import Group
from .paths import Path
from .sparse import refuse_partial_starts
from .step import Counts
from .storage import Patterns, dtype_names, refuse_partial_blocks
from .tensors import Tensor

STATE_DTYPES, ROUNDINGS = tuple(formats.FORMATS), tuple(formats.ROUNDINGS)
DEFAULT_ROUNDING = "stochastic"


@dataclass(frozen=True)
class Options:
    """An optimizer's options. Pickles hold them, so a new field's default must give the earlier behaviour."""

    zero_grads: bool = False
    skip_nonfinite: bool = False
    state_dtype: str | Patterns | None = None
    rounding: str = "nearest"  # the one in force
    seed: int = 0
    hogwild: bool = False
    capturable: bool = False  # whether a step on a CUDA device can go into a graph
    is_rounding_given: bool = True

    @property
    def public(self) -> dict[str, Any]:
        """Those that users set, by name."""
        names = "zero_grads", "skip_nonfinite", "state_dtype", "rounding", "seed", "hogwild", "capturable"
        return {name: getattr(self, name) for name in names}

    @property
    def patterns(self) -> Patterns:
        return self.state_dtype if isinstance(self.state_dtype, Mapping) else {"*": self.state_dtype}

    def patterns_for(self, tensor: Tensor, slot: str) -> Patterns:
        """The patterns that choose the format of one slot of a tensor."""
        return self.patterns

    @property
    def narrows(self) -> bool:
        return not set(self.patterns.values()) <= {None, "float32", "float64"}

    @property
    def blockwise(self) -> bool:
        """Whether some state may be in blocks."""
        return any(name and formats.FORMATS[name].blockwise for name in self.patterns.values())

    @classmethod
    def checked(cls, rounding: str | None = None, **given: Any) -> "Options":
        in_force = DEFAULT_ROUNDING if rounding is None else rounding
        options = vars(cls(**given, rounding=in_force, is_rounding_given=rounding is not None))
        for name in ("zero_grads", "skip_nonfinite", "hogwild", "capturable"):
            if not isinstance(options[name], bool | np.bool_):
                raise TypeError(f"{name} must be True or False, not {options[name]!r}.")
        options["state_dtype"] = dtype_names(options["state_dtype"])
        for pattern, dtype in cls(**options).patterns.items():
            if not isinstance(pattern, str):
                raise TypeError(f'the keys of state_dtype are patterns such as "*/exp_avg", not {pattern!r}.')
            if dtype is not None:
                one_of("state_dtype" if pattern == "*" else f"state_dtype[{pattern!r}]", dtype, STATE_DTYPES)
        one_of("rounding", options["rounding"], ROUNDINGS)
        options["seed"] = whole_number("seed", options["seed"], 0)
        if options["hogwild"] and cls(**options).blockwise:
            raise ValueError(
                f"state_dtype={options['state_dtype']!r} cannot be used with hogwild, as a block of such state is "
                'written as a whole. Use "bfloat16".'
            )
        return cls(**options)


def one_of(name: str, value: object, allowed: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name}={value!r} is not known. {suggest(str(value), allowed)}")


def whole_number(name: str, value: object, least: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be {least} or more, not {value}.")
    return int(value)


def refuse_unsound(tensor: Tensor, group: Group, path: Path, sparse: bool, options: Options, counts: Counts) -> None:
    sharded = bool(tensor.shard.axes)
    if options.blockwise and sparse:
        refuse_partial_blocks(tensor, path, options.patterns)
    if sparse and sharded:
        raise ValueError(f'"{tensor.name}" is sharded, so its gradient must be dense. Nothing was updated.')
    if path.trace.shaped and (sparse or options.hogwild):
        what = f'Rows, which "{tensor.name}" got' if sparse else "hogwild"
        raise ValueError(
            f"{group.title} works on whole matrices ({path.trace.shaped}), so it cannot be used with {what}. "
            "Give such tensors an element-wise rule. Nothing was updated."
        )
    if sparse:
        refuse_partial_starts(tensor, path.trace)
    ran, so_far = path.trace.ran, counts.by_tensor[tensor.index]
    for depth, layer in enumerate(group.layers[:-1] if sparse else ()):
        waits = ran[depth] and (not ran[depth + 1] or so_far[depth] != so_far[depth + 1])
        if waits and any(n.startswith(layer.prefix) and s.extent == ELEMENT for n, s in path.trace.slots.items()):
            raise ValueError(
                f'{layer.definition.name} cannot be used with Rows, which "{tensor.name}" got: it gathers state over '
                "several steps, and only the rows of the last would be applied. Join the batches' indices and values "
                "into one Rows instead. Nothing was updated."
            )
