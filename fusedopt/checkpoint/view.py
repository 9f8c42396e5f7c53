"""`opt.state`: the live state arrays and the counts, by name."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..language.rule import suggest
from ..runtime.engine import Engine
from ..runtime.hyper import Group, UnknownName
from ..runtime.tensors import Store, Tensor


def count_names(group: Group) -> list[str]:
    """In the order of the engine's counts: the outermost wrapper first."""
    return [layer.prefix + "step" for layer in group.layers]


def counts_of(engine: Engine, group: Group, tensor: Tensor) -> dict[str, int]:
    return dict(zip(count_names(group), engine.counts.by_tensor[tensor.index].tolist(), strict=False))


def stores_of(engine: Engine, tensor: Tensor) -> dict[str, Store]:
    """The state that a step has used or a load has set."""
    stepped = engine.counts.of(tensor)  # until then, the model's state may be in use by other tensors alone
    return {n: s for n, s in tensor.slots.items() if engine.state.is_used(tensor, s) and (stepped or s.born < 0)}


def shown(engine: Engine, tensor: Tensor, store: Store) -> Any:
    """The live array or, for state in blocks, a read-only copy of the decoded values."""
    backend = engine.backend
    if not store.format.blockwise:
        return backend.array(store.views[0])
    values = store.format.to_values([backend.fetch(backend.array(view)) for view in store.views], tensor.shape)
    values.flags.writeable = False
    return values


class StateView(Mapping[str, Mapping[str, Any]]):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def __getitem__(self, name: str) -> Mapping[str, Any]:
        if name not in self._engine.members:
            raise UnknownName(f"there is no parameter {name!r}. {suggest(str(name), self._engine.members)}")
        return _TensorState(self._engine, *self._engine.members[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._engine.members)

    def __len__(self) -> int:
        return len(self._engine.members)

    def __repr__(self) -> str:
        return repr(dict(self))


class _TensorState(Mapping[str, Any]):
    def __init__(self, engine: Engine, group: Group, tensor: Tensor) -> None:
        self._engine, self._group, self._tensor = engine, group, tensor

    def __getitem__(self, name: str) -> Any:
        engine, tensor = self._engine, self._tensor
        counts, stores = counts_of(engine, self._group, tensor), stores_of(engine, tensor)
        if name in stores:
            return shown(engine, tensor, stores[name])
        if name in counts:
            return counts[name]
        advice = suggest(str(name), self) if engine.counts.of(tensor) else "State is made by the tensor's first step."
        raise UnknownName(f'"{tensor.name}" has no state {name!r}. {advice}')

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __iter__(self) -> Iterator[str]:
        return iter([*count_names(self._group), *stores_of(self._engine, self._tensor)])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return repr(dict(self))
