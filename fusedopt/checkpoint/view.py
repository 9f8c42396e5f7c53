"""`opt.state`: the live state arrays and the counts, by name."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..language.rule import suggest
from ..runtime.hyper import Group, UnknownName
from ..runtime.runtime import Runtime
from ..runtime.tensors import Store, Tensor


def count_names(group: Group) -> list[str]:
    """In the order of the runtime's counts: the outermost wrapper first."""
    return [layer.prefix + "step" for layer in group.layers]


def counts_of(runtime: Runtime, tensor: Tensor) -> dict[str, int]:
    return dict(
        zip(count_names(runtime.groups[tensor.group]), runtime.counts.by_tensor[tensor.index].tolist(), strict=False)
    )


def stores_of(runtime: Runtime, tensor: Tensor) -> dict[str, Store]:
    """The state that a step has used or a load has set."""
    stepped = runtime.counts.of(tensor)  # until then, the model's state may be in use by other tensors alone
    return {n: s for n, s in tensor.slots.items() if runtime.state.is_used(tensor, s) and (stepped or s.born < 0)}


def shown(tensor: Tensor, store: Store) -> Any:
    """The live array or, for state in blocks, a read-only copy of the decoded values."""
    backend = store.backend
    if not store.format.blockwise:
        return backend.array(store.views[0])
    values = store.format.to_values(
        [backend.fetch(backend.array(view)) for view in store.views], store.slot.shape_for(tensor.shape)
    )
    values.flags.writeable = False
    return values


class StateView(Mapping[str, Mapping[str, Any]]):
    def __init__(self, runtime: Runtime) -> None:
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
    def __init__(self, runtime: Runtime, tensor: Tensor) -> None:
        self._runtime, self._tensor = runtime, tensor

    def __getitem__(self, name: str) -> Any:
        runtime, tensor = self._runtime, self._tensor
        counts, stores = counts_of(runtime, tensor), stores_of(runtime, tensor)
        if name in stores:
            return shown(tensor, stores[name])
        if name in counts:
            return counts[name]
        advice = suggest(str(name), self) if runtime.counts.of(tensor) else "State is made by the tensor's first step."
        raise UnknownName(f'"{tensor.name}" has no state {name!r}. {advice}')

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __iter__(self) -> Iterator[str]:
        return iter([*counts_of(self._runtime, self._tensor), *stores_of(self._runtime, self._tensor)])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return repr(dict(self))
