"""Checks the arrays of a step. One that is laid out as it was last time is only matched, which is far quicker."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..backends.overlap import find_overlap, reach, unwritable
from ..backends.protocol import ABSENT, UNSEEN, Backend, Unusable, View
from .hyper import Inputs
from .sparse import DeviceIndex, Index, Rows, capacity_for, list_rows
from .tensors import FLOATS, Tensor

MAX_LAYOUTS = 32  # of one tensor's gradient, whose plans are kept


class Arrays:
    """Of one thread's steps. They come as one list: the gradients, the parameters, `inputs`, and any outputs."""

    def __init__(
        self,
        backend: Backend,
        tensors: Sequence[Tensor],
        inputs: Inputs,
        outputs: bool,
        zero_grads: bool,
        lenient: bool = False,
    ) -> None:
        """With `lenient`, a parameter is looked at only when it has a gradient."""
        count = len(tensors)
        self._tensors, self._inputs, self._zero_grads = tensors, inputs, zero_grads
        self._written = [zero_grads] * count + [True] * count + [False] * len(inputs) + [True] * (count * outputs)
        self._matcher = backend.matcher(len(self._written), count * lenient)
        self._layouts: list[Hashable] = [None] * len(self._written)
        self._reaches = np.zeros((2, len(self._written)), np.int64)
        self._presence, self._is_checked, self._used = b"", False, np.zeros(0, np.intp)
        self._indexes: dict[tuple[int, int, bool], Any] = {}
        self.leaves_indices = False  # whether a device checks those that it holds
        self.views: list[View | None] = [None] * len(self._written)  # only their layouts are kept up to date
        self.positions = self._matcher.positions
        self.moves = 0  # grows whenever a position changes
        self.present: list[int] = []  # the tensors with gradients; a new list whenever they or their layouts change
        self.sparse: dict[int, Index | DeviceIndex] = {}
        self.spent: list[Any] = []  # users' gradients that kernels read a copy of, and that must be zeroed too
        self.planned: list[dict[Any, Any]] = [{} for _ in tensors]  # for each tensor, as its arrays are laid out now
        self._by_layouts: dict[int, dict[Hashable, dict[Any, Any]]] = {}  # the same, for layouts that it had before
        self._places: dict[int, dict[tuple[str, Hashable], int]] = {}
        for place, (index, name) in enumerate(inputs, 2 * count):
            self._places.setdefault(index, {})["input", name] = place

    def places(self, index: int) -> dict[tuple[str, Hashable], int]:
        """Where in the list a tensor's arrays are, by their role and name."""
        count = len(self._tensors)
        places: dict[tuple[str, Hashable], int] = {("grad", None): index, ("param", None): count + index}
        if len(self._written) > 2 * count + len(self._inputs):
            places["output", None] = 2 * count + len(self._inputs) + index
        return places | self._places[index] if index in self._places else places

    def receive(self, arrays: list[Any], state: np.ndarray, framework: Any = None) -> None:
        """Puts what kernels will read in place of each unusual gradient in `arrays`. `state` is its spans."""
        was_checked, self._is_checked = self._is_checked, False
        if self._matcher(arrays) or not was_checked:
            self.moves += 1
            self.spent = []
            if unseen := (self.positions == UNSEEN).nonzero()[0].tolist():
                if framework:
                    framework.convert(arrays, unseen)
                for i in unseen:
                    self._look_at(arrays, i)
            is_there = self.positions != ABSENT
            if (presence := is_there.tobytes()) != self._presence:
                self._used = is_there.nonzero()[0]
                self.present = self._used[: presence.count(1, 0, len(self._tensors))].tolist()
                self._presence = presence
            if clash := find_overlap(self.views, self.positions, self._reaches, self._used, self._written, state):
                raise ValueError(
                    f"{' and '.join(map(self._describe, clash))} share memory, so the result would depend on the order "
                    "of the writes. List a tied parameter once, and give each gradient its own array. "
                    "Nothing was updated."
                )
        self._is_checked = True

    def _look_at(self, arrays: list[Any], i: int) -> None:
        tensor = self._owner(i)
        index: Any = None
        is_gradient = i < len(self._tensors)
        if is_gradient and isinstance(arrays[i], np.generic | float):  # arithmetic on a 0-d array gives a scalar
            arrays[i] = np.array(arrays[i], tensor.compute if type(arrays[i]) is float else None)
        if is_gradient and isinstance(arrays[i], Rows):
            arrays[i], listed = list_rows(arrays[i], tensor, self._zero_grads, arrays, self.leaves_indices)
            indices, view, spent = listed
            key = i, capacity_for(indices.shape[0]), isinstance(indices, View)
            if not (index := self._indexes.get(key)):
                index = self._indexes[key] = DeviceIndex(tensor, key[1]) if key[2] else Index(tensor.backend, key[1])
            layout: Hashable = index, view.dtype, view.shape[1:], view.strides
            index.fill(indices)
            self.spent += [spent] * (spent is not None)
        else:
            try:
                view = tensor.backend.view(arrays[i])
            except Unusable as error:
                raise error.kind(f"{self._describe(i)} {error} Nothing was updated.") from None
            layout = view.layout
        if layout != self._layouts[i]:
            self._check(view, i, tensor, sparse=bool(index))
            self._matcher.forget(i)
            self._presence = b""
            self._replan(tensor.index, i, layout)
            self.sparse.pop(i, None)
            self.sparse |= {i: index} if index else {}
        self.views[i], self.positions[i] = view, view.position
        self._reaches[0, i], self._reaches[1, i] = reach(view)
        self._layouts[i] = layout
        if not index:
            self._matcher.expect(i, arrays[i], view)

    def _replan(self, index: int, i: int, layout: Hashable) -> None:
        """A sparse gradient goes back and forth between a few capacities, so what was planned for each is kept."""
        if self.planned[index] or index in self._by_layouts:
            known = self._by_layouts.setdefault(index, {})
            if i != index or len(known) >= MAX_LAYOUTS:
                known.clear()
            else:
                known[self._layouts[i]] = self.planned[index]
            self.planned[index] = known.get(layout, {})

    def _check(self, view: View, i: int, tensor: Tensor, sparse: bool) -> None:
        role, fault = i // len(self._tensors), None
        if role == 1 and (view.dtype, view.shape) != (tensor.dtype, tensor.shape):
            was = f"{tensor.dtype} of shape {tensor.shape}"
            fault = f"was {was}, and is now {view.dtype} of shape {view.shape}. Make a new optimizer."
        elif view.shape != tensor.shape and not sparse and i < 2 * len(self._tensors) + len(self._inputs):
            fault = f"has shape {view.shape} but the parameter has {tensor.shape}."
        elif role == 0 and (view.dtype not in FLOATS or (view.dtype == "float64") != (tensor.dtype == "float64")):
            fault = f'is {view.dtype} but the parameter is {tensor.dtype}. Use .astype("{tensor.dtype}").'
            raise TypeError(f"{self._describe(i)} {fault} Nothing was updated.")
        elif self._written[i]:
            fault = unwritable(view, role == 0)
        if fault:
            raise ValueError(f"{self._describe(i)} {fault} Nothing was updated.")

    def _owner(self, i: int) -> Tensor:
        count = len(self._tensors)
        if i >= 2 * count:
            i -= 2 * count
            i = self._inputs[i][0] if i < len(self._inputs) else i - len(self._inputs)
        return self._tensors[i % count]

    def _describe(self, i: int) -> str:
        count = len(self._tensors)
        if i >= 2 * count + len(self._inputs):
            return "the optimizer's state" if i >= len(self._written) else "an update"
        role = ("the gradient of", "the parameter")[i // count] if i < 2 * count else None
        return f'{role or f"{self._inputs[i - 2 * count][1]} for"} "{self._owner(i).name}"'
