"""`opt.state`: the live state arrays and the counts, by name."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..backends.protocol import Backend
from ..language.extents import Shape
from ..language.rule import suggest
from ..runtime.hyper import UnknownName
from ..runtime.runtime import Runtime
from ..runtime.standalone import Standalone
from ..runtime.tensors import Store, Tensor


def counts_of(runtime: Runtime, tensor: Tensor) -> dict[str, int]:
    runtime.settle()
    names = runtime.groups[tensor.group].count_names
    return dict(zip(names, runtime.counts.by_tensor[tensor.index].tolist(), strict=False))


def shown(backend: Backend, store: Store, parameter: Shape) -> Any:
    """The live array or, for state in blocks, a read-only copy of the decoded values."""
    if not store.format.blockwise:
        return backend.array(store.views[0])
    arrays = [backend.fetch(backend.array(view)) for view in store.views]
    values = store.format.to_values(arrays, store.slot.shape_for(parameter))
    values.flags.writeable = False
    return values


class StateView(Mapping[str, Mapping[str, Any]]):
    def __init__(self, runtime: Standalone) -> None:
        self._runtime = runtime

    def __getitem__(self, name: str) -> Mapping[str, Any]:
        if name not in self._runtime.named:
            raise UnknownName(f"there is no parameter {name!r}. {suggest(str(name), self._runtime.named)}")
        return _TensorState(self._runtime, self._runtime.named[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._runtime.named)

    def __len__(self) -> int:
        return len(self._runtime.named)

    def __repr__(self) -> str:
        return repr(dict(self))


class _TensorState(Mapping[str, Any]):
    def __init__(self, runtime: Standalone, tensor: Tensor) -> None:
        self._runtime, self._tensor = runtime, tensor

    def __getitem__(self, name: str) -> Any:
        runtime, tensor = self._runtime, self._tensor
        counts, stores = counts_of(runtime, tensor), runtime.state.stores[tensor]
        if name in stores:
            return shown(tensor.backend, stores[name], tensor.shape)
        if name in counts:
            return counts[name]
        advice = suggest(str(name), self) if runtime.counts.of(tensor) else "State is made by the tensor's first step."
        raise UnknownName(f'"{tensor.name}" has no state {name!r}. {advice}')

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __iter__(self) -> Iterator[str]:
        return iter([*counts_of(self._runtime, self._tensor), *self._runtime.state.stores[self._tensor]])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return repr(dict(self))
