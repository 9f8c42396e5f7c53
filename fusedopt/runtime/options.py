"""An optimizer's options, and the combinations that have no sound meaning."""

import functools
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .. import formats
from ..language.extents import ELEMENT
from ..language.rule import suggest
from .hyper import Group
from .paths import Path
from .sparse import refuse_partial_starts
from .step import Counts
from .storage import Patterns, dtype_names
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
    # These three count only while `state_dtype` is None.
    follows_bfloat16: bool = False  # whether a bfloat16 parameter's new state is bfloat16, as in torch
    saved_dtype: str | Patterns | None = None  # the `state_dtype` of a loaded run, for state that starts later
    kept: Mapping[tuple[str, str], str | None] | None = None  # the formats of loaded state, by parameter and slot

    @property
    def public(self) -> dict[str, Any]:
        """Those that users set, by name."""
        names = "zero_grads", "skip_nonfinite", "state_dtype", "rounding", "seed", "hogwild", "capturable"
        return {name: getattr(self, name) for name in names}

    @property
    def patterns(self) -> Patterns:
        dtype = self.saved_dtype if self.state_dtype is None else self.state_dtype
        return dtype if isinstance(dtype, Mapping) else {"*": dtype}

    def patterns_for(self, tensor: Tensor, slot: str) -> Patterns:
        """The patterns that choose the format of one slot of a tensor."""
        if self.kept and (kept := self.kept.get((tensor.name, slot))):
            # Unless it was asked for, float32 only says that the state is not narrow: a float64 model's is float64.
            return {"*": None if kept == "float32" and self.saved_dtype is None else kept}
        is_open = self.state_dtype is None and self.saved_dtype is None
        return {"*": "bfloat16"} if is_open and self.follows_bfloat16 and tensor.dtype == "bfloat16" else self.patterns

    @functools.cached_property
    def formats(self) -> set[str | None]:
        """The names of all that `patterns_for` may give."""
        return {*self.patterns.values(), *(self.kept or {}).values(), *["bfloat16"] * self.follows_bfloat16}

    @property
    def narrows(self) -> bool:
        return not self.formats <= {None, "float32", "float64"}

    @property
    def blockwise(self) -> bool:
        """Whether some state may be in blocks."""
        return any(name and formats.FORMATS[name].blockwise for name in self.formats)

    @property
    def record(self) -> dict[str, Any]:
        """What a checkpoint records of them."""
        is_chosen = self.state_dtype is not None or self.saved_dtype is not None
        return {"rounding": self.rounding, "state_dtype": dict(self.patterns) if is_chosen else None}

    def resuming(self, record: Mapping[str, Any]) -> "Options":
        """For a load: `rounding` and `state_dtype` as the checkpoint records them, where they were not given."""
        if not isinstance(record, Mapping):
            raise TypeError(f"its record of options is {type(record).__name__}, not a dict.")
        saved = Options.checked(rounding=record.get("rounding"), state_dtype=record.get("state_dtype"))
        rounding = self.rounding if self.is_rounding_given else saved.rounding
        return replace(self, rounding=rounding, saved_dtype=None if self.hogwild else saved.state_dtype, kept=None)

    def keeping(self, stored: Mapping[tuple[str, str], str | None]) -> "Options":
        """For state that is in these formats, by parameter and slot. It stays so, unless an option says otherwise."""
        rounding = self.rounding
        if not self.is_rounding_given:
            rounding = next((formats.COMPANIONS[s].name for _, s in stored if s in formats.COMPANIONS), rounding)
        if self.hogwild:  # which cannot step blocks
            stored = {key: name for key, name in stored.items() if name and not formats.FORMATS[name].blockwise}
        return replace(self, rounding=rounding, kept=stored if self.state_dtype is None else None)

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
