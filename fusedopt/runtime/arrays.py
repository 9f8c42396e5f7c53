"""Checks the gradients, parameters and other arrays that a step is given, and finds their positions."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from ..backends.overlap import find_overlap, reach, unwritable
from ..backends.protocol import ABSENT, CHANGED, UNSEEN, Matcher, Unusable, View
from .options import Options
from .sparse import Index, Rows, capacity_for, checked_indices, checked_values
from .tensors import FLOATS, Tensor

Role = tuple[str, str | None]  # what an array is to its tensor, and for an input, the hyperparameter's name
GRAD: Role = "grad", None
PARAM: Role = "param", None
OUTPUT: Role = "output", None


class Owner(Protocol):
    """Whose arrays they are. Both methods are asked only about an array that the matcher does not recognise."""

    tensors: list[Tensor]
    options: Options
    layouts: dict[Hashable, Any]  # an object that stands for each layout so far

    def describe(self, index: int, param: Any) -> Tensor:
        """The tensor for that parameter as it is now: the same object, unless it has changed."""

    def convert(self, tensor: Tensor, role: Role, array: Any) -> Any:
        """The array itself, or another in a form that kernels take."""


class Arrays:
    """The arrays of one thread's steps. They come as one list: for each of `roles`, an array or None for each tensor.

    A tensor takes part if it has an array of the first role. One that is laid out as it was last time is only matched.
    """

    def __init__(self, roles: list[Role], count: int, matcher: type[Matcher], leaves_indices: bool = False) -> None:
        """With `leaves_indices`, a device checks the sparse indices that it holds."""
        self.roles, self.count, self._leaves_indices = roles, count, leaves_indices
        self.positions = np.full(len(roles) * count, ABSENT, np.int64)
        self.reaches = np.zeros((2, len(self.positions)), np.int64)
        self.views: list[View | None] = [None] * len(self.positions)  # only their layouts are kept up to date
        self.layouts: list[Any] = [None] * count  # for each tensor, what stands for the layouts of all its arrays
        self.present: list[int] = []  # those that take part; a new list whenever they or their layouts change
        self.sparse: dict[int, Index] = {}
        self.spent: list[Any] = []  # users' gradients that kernels read a copy of, and that must be zeroed too
        self.version = 0  # grows whenever a position changes
        self._matcher = matcher(self.positions, period=count)
        self._each_layout: list[Hashable] = [None] * len(self.positions)
        self._described: list[Tensor | None] = [None] * count
        self._indexes: dict[tuple[int, int, bool], Index] = {}
        self._is_checked = False

    def receive(self, arrays: list[Any], owner: Owner, params: list[Any]) -> None:
        """Check a step's list, and put what kernels will read in place of each unusual array."""
        was_checked, self._is_checked = self._is_checked, False
        if news := self._matcher.match(arrays) | (0 if was_checked else CHANGED):
            self.version, self.spent = self.version + 1, []
        if news == CHANGED:
            unseen = (self.positions == UNSEEN).nonzero()[0] % (self.count or 1)
            for index in dict.fromkeys(unseen.tolist()):
                self._examine(index, arrays, owner, params[index])
            present = (self.positions[: self.count] != ABSENT).nonzero()[0].tolist()
            self.present = self.present if present == self.present else present
        self._is_checked = True

    def _examine(self, index: int, arrays: list[Any], owner: Owner, param: Any) -> None:
        places = range(index, len(arrays), self.count)
        positions = self.positions[index :: self.count].tolist()
        tensor = owner.describe(index, param) if positions[self.roles.index(PARAM)] == UNSEEN else owner.tensors[index]
        if self._described[index] is not tensor:
            self._described[index] = tensor
            for place in places:
                self._forget(place)
        records = {
            place: self._look_at(tensor, role, place, arrays, owner)
            for role, place, position in zip(self.roles, places, positions, strict=True)
            if position == UNSEEN or (position != ABSENT and self._each_layout[place] is None)
        }
        if self.layouts[index] is None:
            each = zip(self.roles, map(self._each_layout.__getitem__, places), strict=True)
            key = owner.options.rounding, tensor.backend, tensor.shard, *each
            self.layouts[index] = owner.layouts.setdefault(key, object())
        for place, record in records.items():  # last, so that all is done again if this is cut short
            self._matcher.expect(place, record)

    def _forget(self, place: int) -> None:
        self._matcher.expect(place, None)
        self.views[place] = self._each_layout[place] = self.layouts[place % self.count] = None
        self.present = []

    def _look_at(self, tensor: Tensor, role: Role, place: int, arrays: list[Any], owner: Owner) -> Any:
        """Check one array in full. Returns its record, unless kernels get another in its place."""
        given, index, zero_grads = arrays[place], None, owner.options.zero_grads
        try:
            arrays[place] = converted = owner.convert(tensor, role, given)  # which keeps its indices alive
            if role is GRAD and isinstance(converted, Rows):
                indices, shape = checked_indices(converted.indices, tensor, self._leaves_indices)
                index = self._index_for(tensor, indices)
                arrays[place], view, spent = checked_values(converted.values, shape, tensor, zero_grads, arrays)
                self.spent += [spent] * (spent is not None)
            else:
                view = tensor.backend.view(arrays[place])
        except Unusable as error:
            raise error.kind(f"{_name(role, tensor)} {error} Nothing was updated.") from None
        layout: Any = (index.capacity, view.dtype, view.shape[1:], view.strides) if index else view.layout
        if layout != self._each_layout[place]:
            _check(view, tensor, role, zero_grads, sparse=bool(index))
            self._forget(place)
        if index:
            self.sparse[place] = index
        elif role is GRAD:
            self.sparse.pop(place, None)
        self.reaches[0, place], self.reaches[1, place] = reach(view)
        self.views[place], self.positions[place], self._each_layout[place] = view, view.position, layout
        return self._matcher.record(given, view) if arrays[place] is given and not index else None

    def _index_for(self, tensor: Tensor, indices: Any) -> Index:
        key = tensor.index, capacity_for(indices.shape[0]), isinstance(indices, View)
        if (index := self._indexes.get(key)) is None or index.tensor is not tensor:
            index = self._indexes[key] = Index(tensor, *key[1:])
        if self.sparse.get(tensor.index) != index:  # a selection holds the addresses of its indexes
            self.present = []
        index.fill(indices)
        return index

    def assume_gradients(self) -> None:
        """For planning only: add gradients that are laid out as the parameters, which must be the first role, are."""
        self.roles, self.views = [GRAD, *self.roles], self.views[: self.count] + self.views
        self.layouts = [(GRAD, layout) for layout in self.layouts]

    def views_of(self, index: int) -> dict[Role, View]:
        """The layouts of a tensor's arrays."""
        return {role: view for role, view in zip(self.roles, self.views[index :: self.count], strict=True) if view}


def refuse_overlap(
    pairs: Sequence[tuple[Role, Tensor]],
    views: Sequence[View | None],
    positions: np.ndarray,
    reaches: np.ndarray,
    zero_grads: bool,
) -> None:
    """Raise if one of these arrays, each of which has a role for a tensor, is written and overlaps another."""
    if clash := find_overlap(views, positions, reaches, [_is_written(role, zero_grads) for role, _ in pairs]):
        raise ValueError(
            f"{' and '.join(_name(*pairs[i]) for i in clash)} share memory, so the result would depend on the order of "
            "the writes. List a tied parameter once, and give each gradient its own array. Nothing was updated."
        )


def _is_written(role: Role, zero_grads: bool) -> bool:
    return role[0] != "input" and (role is not GRAD or zero_grads)


def _name(role: Role, tensor: Tensor) -> str:
    words = {"grad": "the gradient of", "param": "the parameter", "output": "the update of", "input": f"{role[1]} for"}
    return words.get(role[0], f"the optimizer's state {role[1]!r} of") + f' "{tensor.name}"'


def _check(view: View, tensor: Tensor, role: Role, zero_grads: bool, sparse: bool) -> None:
    fault = None
    if role is PARAM and (view.dtype, view.shape) != (tensor.dtype, tensor.shape):
        was = f"{tensor.dtype} of shape {tensor.shape}"
        fault = f"was {was}, and is now {view.dtype} of shape {view.shape}. Make a new optimizer."
    elif view.shape != tensor.shape and not sparse and role is not OUTPUT and role[0] != "input":
        fault = f"has shape {view.shape} but the parameter has {tensor.shape}."
    elif role is GRAD and (view.dtype not in FLOATS or (view.dtype == "float64") != (tensor.dtype == "float64")):
        fault = f'is {view.dtype} but the parameter is {tensor.dtype}. Use .astype("{tensor.dtype}").'
        raise TypeError(f"{_name(role, tensor)} {fault} Nothing was updated.")
    elif _is_written(role, zero_grads):
        fault = unwritable(view, role is GRAD)
    if fault:
        raise ValueError(f"{_name(role, tensor)} {fault} Nothing was updated.")
