"""Chooses how an optimizer stores its state and rounds its weights, where its options leave that open."""

import dataclasses
from collections import OrderedDict
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch

from ..formats import coded_format
from ..runtime.options import DEFAULT_ROUNDING, Options

_NAMES = {
    torch.float64: "float64", torch.complex128: "float64", torch.float32: "float32", torch.complex64: "float32",
    torch.float16: "float32", torch.complex32: "float32", torch.bfloat16: "bfloat16",
}  # fmt: skip


def options_for(
    options: Options, params: Mapping[str, torch.Tensor], state: Mapping[Any, Any], cast: Container[str]
) -> Options:
    """The options under which `state` keeps the formats that it has. `params` are the parameters by name.

    The state of those that have been `cast` to another dtype since the last step is as wide as their math instead.
    """
    if options.follows_bfloat16 and not any(param.dtype == torch.bfloat16 for param in params.values()):
        options = dataclasses.replace(options, follows_bfloat16=False)  # which saves an analysis of the rule
    stored = {(name, slot): kept for name, param in params.items() for slot, kept in _formats_in(state.get(param))}
    return options.keeping(stored | {key: "float32" for key in stored if key[0] in cast})


def _formats_in(entry: Any) -> Iterator[tuple[str, str | None]]:
    """Each slot in one parameter's state, with the name of its format."""
    for key, value in entry.items() if isinstance(entry, dict) else ():
        if isinstance(key, str) and isinstance(value, torch.Tensor):
            slot = key.partition(":")[0]
            coded = coded_format(slot, entry) if slot != key else None
            yield slot, coded.name if coded else _NAMES.get(value.dtype)


def with_record(saved: dict[str, Any], options: Options) -> dict[str, Any]:
    """A `state_dict` that also records its storage options, unless they are the defaults.

    They go in `_metadata`, as a module's versions do. A distributed checkpoint would demand a new key of older saves.
    """
    if options.record == {"rounding": DEFAULT_ROUNDING, "state_dtype": None}:
        return saved
    recorded = OrderedDict(saved)
    vars(recorded)["_metadata"] = {"fusedopt": options.record}
    return recorded


def record_in(saved: Any) -> Any:
    """What `with_record` recorded, or an empty dict."""
    metadata = getattr(saved, "_metadata", None)
    return metadata.get("fusedopt", {}) if isinstance(metadata, Mapping) else {}
