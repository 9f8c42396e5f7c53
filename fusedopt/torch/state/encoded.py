"""int8 and int4 state as a tensor of the parameter's shape: reading it decodes, and writing it in place encodes."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ...checkpoint.converting import converted
from ...formats import FORMATS, Format
from ...language.trace import Slot
from ..devices.cpu import as_tensor
from ..distributed.meshes import local_of
from ..params import Param


def suffixes_of(format: Format) -> list[str]:
    """The suffix of each buffer's key in a `state_dict`. Under the bare name, torch would load codes as values."""
    return [buffer.suffix or ":codes" for buffer in format.buffers]


class Coding(NamedTuple):
    """One slot's codes and scales, and what it takes to decode them."""

    param: Param
    slot: Slot
    format: Format
    buffers: Sequence[torch.Tensor]


class Encoded(torch.Tensor):
    """Narrow state that acts as a float tensor.

    Each buffer is an attribute, named by its suffix, where a step finds it. A view has `_view` in their place.
    """

    coding: Coding
    _view: Callable[[torch.Tensor], Any] | None = None  # takes it from the decoded whole

    @staticmethod
    def __new__(cls, coding: Coding, like: torch.Tensor | None = None) -> "Encoded":
        like, first = _outline(coding) if like is None else like, local_of(coding.buffers[0])
        device = first.untyped_storage().device if first.is_cpu or first.is_cuda else first.device
        with torch.inference_mode(False):  # a view of an ordinary tensor must be one too
            new: Encoded = torch.Tensor._make_wrapper_subclass(
                cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
            )
        return new

    def __init__(self, coding: Coding, like: torch.Tensor | None = None) -> None:
        self.coding = coding
        vars(self).update(zip(suffixes_of(coding.format), coding.buffers, strict=True) if like is None else ())

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if function.is_view and isinstance(first, Encoded):
            # In inference mode those that may copy, such as `to` and `reshape`, come here undecided.
            if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            return first._viewed(lambda whole: function(whole, *args[1:], **kwargs), function)
        decoded: dict[int, torch.Tensor] = {}

        def read(own: Encoded) -> torch.Tensor:
            if id(own.coding) not in decoded:
                decoded[id(own.coding)] = _decode(own.coding)
            return own._view(decoded[id(own.coding)]) if own._view else decoded[id(own.coding)]

        result = function(*tree_map_only(Encoded, read, args), **tree_map_only(Encoded, read, kwargs))
        schema = function._schema.arguments
        given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        written = [
            given[own.name] for own in schema if own.name in given and own.alias_info and own.alias_info.is_write
        ]
        changed = _codings(written)
        if function.namespace == "c10d":  # a collective does not say what it writes, and writes it later
            for work in (own for own in tree_leaves(result) if isinstance(own, torch.ScriptObject)):
                torch.distributed.Work.unbox(work).wait()
            changed = [own for own in _codings(args) if not torch.equal(decoded[id(own)], _decode(own))]
        for coding in changed:
            _encode(coding, decoded[id(coding)])
        return written[0] if len(written) == 1 and isinstance(result, torch.Tensor) else result

    def _viewed(self, take: Callable[[torch.Tensor], Any], function: Any) -> Any:
        if function is torch.ops.aten.detach.default and not self._view:
            return Encoded(self.coding)
        before = self._view or (lambda whole: whole)

        def part(like: torch.Tensor, i: int | None) -> Encoded:
            view = Encoded(self.coding, like)
            view._view = lambda whole: take(before(whole)) if i is None else take(before(whole))[i]
            return view

        likes = take(before(_outline(self.coding)))
        return part(likes, None) if isinstance(likes, torch.Tensor) else [part(own, i) for i, own in enumerate(likes)]

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """As in torch. It stays encoded unless its dtype changes."""
        buffers, probe = self.coding.buffers, local_of(self.coding.buffers[0]).new_empty(0, dtype=self.dtype)
        if (moved := probe.to(*args, **kwargs)).dtype != self.dtype or self._view:
            return self.clone().to(*args, **kwargs)
        copies = [own.to(moved.device, copy=True) for own in buffers] if moved is not probe else None
        return Encoded(self.coding._replace(buffers=copies)) if copies else self

    def cpu(self, *_: Any, **__: Any) -> torch.Tensor:
        return self.to("cpu")

    def cuda(self, device: Any = None, *_: Any, **__: Any) -> torch.Tensor:
        return self.to("cuda" if device is None else device)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if values.shape != _outline(self.coding).shape:
            raise ValueError("int8 or int4 state cannot take another shape through .data. Replace its entry instead.")
        if not isinstance(values, Encoded) or values._view:  # new buffers, as the old `.data` must keep its values
            copies = [own.to(values.device, copy=True) for own in self.coding.buffers]
            values = Encoded(self.coding._replace(buffers=copies)).copy_(values.detach())
        torch.Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        self.__dict__ = vars(values).copy()

    def share_memory_(self) -> "Encoded":
        warn_of_copy("int8 or int4 state")
        return self

    def numpy(self, *, force: bool = False) -> np.ndarray:
        values = self.clone().numpy(force=force)
        values.flags.writeable = False  # as a write would be lost
        return values

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        raise BufferError("int8 or int4 state has no memory of values to share. Export its .clone().")

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.to(copy=True)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.coding.format} {self.clone()!r}"


def _outline(coding: Coding) -> torch.Tensor:
    """A tensor like the decoded whole, with no memory."""
    param, slot = coding.param, coding.slot
    shape = param.outer_shape if slot.shape is None else param.shape_of(slot)
    return torch.empty(shape, dtype=torch.complex64 if param.is_complex else torch.float32, device="meta")


def _codings(arguments: Any) -> list[Coding]:
    return list({id(own.coding): own.coding for own in tree_leaves(arguments) if isinstance(own, Encoded)}.values())


def _decode(coding: Coding) -> torch.Tensor:
    param, slot, format, buffers = coding
    parts = [local_of(own).to("cpu", copy=True).numpy() for own in buffers]
    values = as_tensor(format.to_values(parts, param.shape_of(slot))).contiguous().to(local_of(buffers[0]).device)
    return param.outward(values, slot, FORMATS["float32"].buffers[0])


def _encode(coding: Coding, values: torch.Tensor) -> None:
    param, slot, format, buffers = coding
    local = (values if slot.shape is not None else param.inward(values, slot, "the state")).numpy(force=True)
    arrays = converted([local], None, format, local.shape, None, param.across if param.shard.axes else None)
    for buffer, array in zip(map(local_of, buffers), arrays, strict=True):
        buffer.copy_(as_tensor(array).view(buffer.shape))


def with_plain_tensors(own: Any) -> Any:
    """One parameter's state with a key for each buffer of what is encoded. It is the same dict if nothing is."""
    if not isinstance(own, Mapping) or (type(own) is dict and Encoded not in map(type, own.values())):
        return own
    plain: dict[str, Any] = {}
    for key, value in own.items():
        if isinstance(value, Encoded) and not value._view:
            plain |= {f"{key}{suffix}": vars(value)[suffix] for suffix in suffixes_of(value.coding.format)}
        else:
            plain[key] = value.clone() if isinstance(value, Encoded) else value
    return plain


def for_reader(state: Any, frame: FrameType) -> Any:
    """`optimizer.state`, for the code that reads it in that frame.

    To unflatten a checkpoint, `torch.distributed.checkpoint` looks up the keys that it finds in `optimizer.state`, and
    has no hook. So it alone is shown the keys of a `state_dict`. Should it go unrecognized, the load is refused.
    """
    while frame.f_code.co_name == "state" and frame.f_back:  # a wrapper's property, such as accelerate's
        frame = frame.f_back
    is_checkpointing = frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict"
    return _AsSaved(state) if is_checkpointing else state


class _AsSaved(Mapping[Any, Any]):
    def __init__(self, state: Any) -> None:
        self._state = state

    def __getitem__(self, param: torch.Tensor) -> Any:
        return with_plain_tensors(self._state[param])

    def __iter__(self) -> Iterator[Any]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)


def warn_of_copy(what: str) -> None:
    warnings.warn(
        f"{what} is in shared memory, but each process will step a copy of its own. To be shared, it must be a CPU "
        "parameter's, dense, and float64, float32 or bfloat16.",
        stacklevel=2,
    )
