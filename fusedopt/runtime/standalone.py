"""The runtime behind `fusedopt.Optimizer`, which keeps its parameters, its state and its counts itself."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..backends import backend_for
from ..backends.dlpack import is_immutable
from ..backends.protocol import Backend, Unusable
from ..compiler.layout import dense_strides
from ..language.rule import as_rule
from ..language.trace import Slot
from .arrays import GRAD, Role
from .hyper import Group, by_pattern, is_per_tensor
from .interrupts import uninterrupted
from .keywords import by_full_name
from .options import Options
from .paths import Path
from .report import Report
from .runtime import Runtime
from .sparse import Rows, capacity_for, checked_indices
from .state import State, Stores
from .step import Counts, Step
from .tensors import FLOATS, Outline, Request, Store, Tensor, new_arrays, whole


class OwnState(State):
    """State that only a step or a load can change, so it need not be looked for again."""

    def __init__(self, tensors: Sequence[Tensor], groups: Sequence[Group], options: Options) -> None:
        super().__init__(groups, options)
        self.stores: Stores = {tensor: {} for tensor in tensors}

    def dict_of(self, params: list[Any], tensor: Tensor) -> dict[str, Any]:
        return self.stores[tensor]

    def find(self, step: Step, tensor: Tensor, path: Path) -> dict[str, Store]:
        return self.stores[tensor]

    def find_shared(self, step: Step, tensor: Tensor, name: str, slot: Slot) -> Store | None:
        key = self.key_of(tensor, name, slot)
        found = ((other, own[name]) for other, own in self.stores.items() if name in own)
        return next((store for other, store in found if self.key_of(other, name, store.slot) == key), None)

    def allocate(self, requests: Sequence[Request]) -> list[Store]:
        outlines = [outline for request in requests for outline in request.outlines()]
        views = iter(new_arrays(requests[0].tensor.backend, outlines) if requests else ())
        return [
            Store(slot, format, tuple(itertools.islice(views, len(format.buffers))), 0.0)
            for *_, slot, format in requests
        ]

    def keep(self, step: Step, tensor: Tensor, stores: Mapping[str, Store]) -> None:
        self.stores[tensor] |= {name: Store(*store[:3]) for name, store in stores.items()}


class Standalone(Runtime):
    state: OwnState

    def __init__(
        self,
        arrays: Mapping[str, Any],
        rule: Any,
        options: Options,
        backend: Backend | str | None = None,
        threads: int | None = None,
    ) -> None:
        """For parameters by name, all in one place, and a rule or a dict of patterns to rules. Checks all of them."""
        first = next(iter(arrays))
        try:
            backend = backend if isinstance(backend, Backend) else backend_for(arrays[first], backend, threads)
        except Unusable as error:
            raise error.kind(f'the parameter "{first}" {error}') from None
        if options.hogwild and backend.queued:
            raise ValueError("hogwild works only on the CPU: steps on a device's queue take turns. Leave it out.")
        if "float64" in options.patterns.values() and backend.target.wide != "float64":
            raise ValueError(f'state_dtype="float64" needs float64, which {backend.device} lacks. Use "float32".')
        tensors = [_describe(backend, i, name, array) for i, (name, array) in enumerate(arrays.items())]
        super().__init__(tensors, OwnState(tensors, _grouped(rule, tensors), options), backend)
        self.params, self.named = list(arrays.values()), {tensor.name: tensor for tensor in tensors}
        self.evaluators: set[object] = set()  # see evaluation.py
        self.backups: list[Any] | None = None  # the training weights, while the parameters hold others
        self._step_lock = contextlib.nullcontext() if options.hogwild else self.lock
        self.hyper.read([{}] * len(self.groups))
        self.check_arrays(step := self.look_ahead())
        self.paths_of(step)
        self.check_patterns(step)

    def parameters(self) -> list[Any]:
        return self.params

    def convert(self, tensor: Tensor, role: Role, array: Any) -> Any:
        if role is GRAD and isinstance(array, np.generic | float):  # arithmetic on a 0-d array gives a scalar
            return np.array(array, tensor.compute if type(array) is float else None)
        return array

    def step(
        self, grads: list[Any], grad_scale: Any = 1.0, overrides: Mapping[str, Any] | None = None, skip: Any = None
    ) -> Report:
        """Take a whole step, with `overrides` in force for it alone."""
        with self._step_lock:
            if overrides and not overrides.keys() <= self.groups[0].defaults.keys():
                overrides = by_full_name(overrides, {name for group in self.groups for name in group.defaults})
            settings = self.hyper.read(self.hyper.changed(overrides), keep=False) if overrides else self.hyper.settings
            self.apply(step := self.begin(self.params, settings, grad_scale, skip), grads)
            return self.end(step)

    def check(self, grads: list[Any]) -> None:
        """Raise what a step from `grads` would."""
        step = self.begin(self.params, self.hyper.settings)
        step.is_trial = True
        self.apply(step, grads)

    def updates(self, grads: list[Any]) -> list[Any]:
        """Step the state alone, and give what would have been added to each parameter."""
        if self.options.is_rounding_given and self.options.rounding != "nearest":
            raise ValueError(
                f'updates writes no weights, so it cannot use rounding="{self.options.rounding}". Leave the option out '
                'for the unrounded change, or give rounding="nearest".'
            )
        with self.lock:
            outlines, rows = dict[Tensor, Outline](), {}
            for tensor, grad in zip(self.tensors, grads, strict=True):
                if isinstance(grad, Rows):
                    indices = np.asarray(checked_indices(grad.indices, tensor, stays=False)[0], np.int64)
                    rows[tensor] = np.unique(indices, return_counts=True)[0]  # quicker than without the counts
                    shape = capacity_for(len(indices)), *tensor.shape[1:]
                    outlines[tensor] = tensor.compute, shape, dense_strides(shape)
                elif grad is not None:
                    outlines[tensor] = tensor.compute, tensor.shape, dense_strides(tensor.shape, tensor.strides)
            views = dict(zip(outlines, new_arrays(self.backend, list(outlines.values())), strict=True))
            outputs = [self.backend.array(views[tensor]) if tensor in views else None for tensor in self.tensors]
            self.apply(self.begin(self.params, self.hyper.settings), grads, True, outputs)
            for tensor, listed in rows.items():
                values = self.backend.array(views[tensor]._replace(shape=(len(listed), *tensor.shape[1:])))
                outputs[tensor.index] = Rows(listed, values)
            return outputs

    def set_hyper(self, changes: Mapping[str, Any], groups: Sequence[Group]) -> None:
        """Set all of these hyperparameters in those of `groups` that have them, or none."""
        with self.lock:
            dicts = self.hyper.changed(changes, groups)
            if any(map(is_per_tensor, changes.values())):
                step = self.look_ahead(settings=self.hyper.read(dicts, keep=False))
                self.check_arrays(step)
                if step.settings.inputs:  # only the rule knows which shapes fit
                    self.paths_of(step)
            self.hyper.read(dicts)

    def resume(self, stores: Stores, counts: Counts, dicts: Sequence[Mapping[str, Any]], options: Options) -> None:
        """Go on from other state, counts, hyperparameters and options, all of which have been checked."""
        with self.lock, uninterrupted():
            self.settle()
            self.hyper.read(dicts)
            self.state.stores, self.counts.all[:] = stores, counts.all
            self.latest = None
            self.use(options)


def _describe(backend: Backend, index: int, name: str, array: object) -> Tensor:
    if is_immutable(array):
        raise TypeError(
            f'the parameter "{name}" is a JAX array, which is immutable and so cannot be stepped in place. '
            "Keep the parameters in NumPy, torch or CuPy arrays. JAX arrays serve as gradients."
        )
    try:
        view = backend.view(array)
    except Unusable as error:
        raise error.kind(f'the parameter "{name}" {error}') from None
    if view.dtype not in FLOATS:
        raise TypeError(f'the parameter "{name}" has dtype {view.dtype}. Use float32, float64, float16 or bfloat16.')
    return Tensor(index, name, view.dtype, view.shape, view.strides, whole(view.shape), backend)


def _grouped(rule: Any, tensors: list[Tensor]) -> list[Group]:
    """`rule` is one for all tensors, or a dict of patterns to rules."""
    rules = rule if isinstance(rule, Mapping) else {"*": rule}
    members = by_pattern(list(rules), [tensor.name for tensor in tensors])
    for group, indices in enumerate(members):
        for index in indices:
            tensors[index].group = group
    return [Group(pattern, as_rule(rules[pattern]), own) for pattern, own in zip(rules, members, strict=True)]
