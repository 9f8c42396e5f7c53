"""An optimizer's options, and their checks."""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .. import formats
from ..language.rule import suggest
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
    # These two count only while `state_dtype` is None.
    follows_bfloat16: bool = False  # whether a bfloat16 parameter's new state is bfloat16, as in torch
    saved_dtype: str | Patterns | None = None  # the `state_dtype` of a loaded run, for state that starts later

    @property
    def public(self) -> dict[str, Any]:
        """The options that users set, by name."""
        names = "zero_grads", "skip_nonfinite", "state_dtype", "rounding", "seed", "hogwild", "capturable"
        return {name: getattr(self, name) for name in names}

    @property
    def patterns(self) -> Patterns:
        dtype = self.saved_dtype if self.state_dtype is None else self.state_dtype
        return dtype if isinstance(dtype, Mapping) else {"*": dtype}

    def patterns_for(self, tensor: Tensor, stored: formats.Format | None = None) -> Patterns:
        """The patterns that choose the format of a tensor's new state, or of state that is loaded from `stored`."""
        if self.state_dtype is None and stored and not (self.hogwild and stored.blockwise):
            # Unless it was asked for, float32 only says that the state is not narrow: a float64 model's is float64.
            return {"*": None if stored.name == "float32" and self.saved_dtype is None else stored.name}
        is_open = self.state_dtype is None and self.saved_dtype is None
        return {"*": "bfloat16"} if is_open and self.follows_bfloat16 and tensor.dtype == "bfloat16" else self.patterns

    @property
    def record(self) -> dict[str, Any]:
        """The options that a checkpoint records."""
        is_chosen = self.state_dtype is not None or self.saved_dtype is not None
        return {"rounding": self.rounding, "state_dtype": dict(self.patterns) if is_chosen else None}

    def resuming(self, record: Mapping[str, Any], slots: Iterable[object]) -> "Options":
        """The options after a load: where they were not given, as the checkpoint's record and its `slots` tell."""
        if not isinstance(record, Mapping):
            raise TypeError(f"its record of options is {type(record).__name__}, not a dict.")
        saved = Options.checked(rounding=record.get("rounding"), state_dtype=record.get("state_dtype"))
        companions = (formats.COMPANIONS[slot].name for slot in slots if slot in formats.COMPANIONS)
        rounding = self.rounding if self.is_rounding_given else next(companions, saved.rounding)
        return replace(self, rounding=rounding, saved_dtype=None if self.hogwild else saved.state_dtype)

    @classmethod
    def checked(cls, rounding: str | None = None, state_dtype: Any = None, seed: int = 0, **flags: Any) -> "Options":
        """The options as a user gives them. Raises if any is bad."""
        for name, flag in flags.items():
            if not isinstance(flag, bool | np.bool_):
                raise TypeError(f"{name} must be True or False, not {flag!r}.")
        options = cls(state_dtype=dtype_names(state_dtype), seed=whole_number("seed", seed, 0), **flags)
        for pattern, dtype in options.patterns.items():
            if not isinstance(pattern, str):
                raise TypeError(f'the keys of state_dtype are patterns such as "*/exp_avg", not {pattern!r}.')
            if dtype is not None:
                one_of("state_dtype" if pattern == "*" else f"state_dtype[{pattern!r}]", dtype, STATE_DTYPES)
            if dtype and options.hogwild and formats.FORMATS[dtype].blockwise:
                raise ValueError(
                    f"state_dtype={options.state_dtype!r} cannot be used with hogwild, as a block of such state is "
                    'written as a whole. Use "bfloat16".'
                )
        one_of("rounding", in_force := DEFAULT_ROUNDING if rounding is None else rounding, ROUNDINGS)
        return replace(options, rounding=in_force, is_rounding_given=rounding is not None)


def one_of(name: str, value: object, allowed: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name}={value!r} is not known. {suggest(str(value), allowed)}")


def whole_number(name: str, value: object, least: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be {least} or more, not {value}.")
    return int(value)
