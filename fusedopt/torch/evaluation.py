"""The training weights, kept aside while the parameters hold a rule's evaluation weights, and in checkpoints."""

import contextlib
from collections.abc import Iterator, Set
from typing import Any

import torch

from ..runtime.evaluation import evaluation_paths, write_evaluation_weights
from ..runtime.interrupts import uninterrupted
from .base import Base
from .distributed.meshes import is_dtensor, local_of
from .runtime import Groups, TorchRuntime
from .wrappers import on_original

KEY = "weights:training"  # in a parameter's saved state. No rule's state can have that name.


class Evaluating(Base):
    """Swaps the parameters between the training weights and the evaluation weights."""

    @contextlib.contextmanager
    @on_original
    def evaluating(self) -> Iterator[None]:
        """Within the block the parameters hold the rule's evaluation weights. They are restored exactly after it."""
        is_outermost = not (self._aside and self._aside.is_lent)
        try:
            self._lend()
            yield
        finally:
            if is_outermost:
                self._put_back()

    @on_original
    def eval(self) -> None:
        """Give the parameters the rule's evaluation weights, if it has any, until `train()`."""
        with self._lock:
            if (lent := self._lend()) and not lent.weights:
                self._aside = None

    @on_original
    def train(self) -> None:
        """Put the training weights back, after `eval()` or after loading a `state_dict` that holds them.

        A parameter that has been written since `eval()`, as by loading the model, stays as it is.
        """
        with self._lock, uninterrupted():
            if self._aside and self._aside.weights:
                self._put_back(but=self._aside.written())

    def _lend(self) -> "TrainingWeights | None":
        """Give the parameters the evaluation weights. Returns what they held, or None if they have them already."""
        with self._lock, uninterrupted():
            if self._aside and self._aside.is_lent:
                return None
            runtime = self._inspected()
            self._put_back()
            self._aside = aside = TrainingWeights({}, self._setup.differentiable)
            try:
                aside.lend(runtime)
            except BaseException:
                self._put_back()
                raise
            return aside

    def _put_back(self, but: Set[torch.Tensor] = frozenset()) -> None:
        with self._lock, uninterrupted():
            if self._aside:
                self._aside.put_back(but)
            self._aside = None

    def _resume_training(self, has_gradients: bool) -> None:
        """Before a step: put the training weights back, or refuse gradients that came from other weights."""
        if self._aside and has_gradients and not self._aside.is_lent and self._aside.are_in_place():
            self._aside = None  # a write would upset a backward pass that is under way
        elif self._aside and (self._aside.is_lent or has_gradients):
            raise RuntimeError(
                "cannot step inside `with opt.evaluating()`, or while the parameters hold evaluation weights. "
                "Leave the block, or call opt.train(), before the forward pass. Nothing was updated."
            )
        self._put_back()


class TrainingWeights:
    """Copies of the training weights, and what tells whether the parameters have been written since."""

    def __init__(self, weights: dict[torch.Tensor, torch.Tensor], differentiable: bool) -> None:
        """If `differentiable`, the parameters get their history back with their values."""
        self.weights, self._differentiable = weights, differentiable
        self.is_lent = False  # if not, they come from a checkpoint, and the parameters may hold anything
        self._marks: dict[torch.Tensor, _Mark] = {}  # of the evaluation weights

    def lend(self, runtime: TorchRuntime) -> None:
        """Copy the parameters, and write the evaluation weights into them."""
        step, paths = evaluation_paths(runtime, [t for t in runtime.tensors if t.shard.owner and not t.is_idle])
        if params := [step.params[tensor.index] for tensor in paths]:
            self.weights = {param: self._copy_of(param) for param in params}
            write_evaluation_weights(runtime, step, paths)
            torch.autograd.graph.increment_version(params)
        self._marks, self.is_lent = {param: _Mark(param) for param in params}, True

    def put_back(self, but: Set[torch.Tensor] = frozenset()) -> None:
        """Write the training weights into the parameters, except into the set `but`."""
        pairs = [(param, weights) for param, weights in self.weights.items() if param not in but]
        for param, weights in pairs:
            if param.shape != weights.shape:
                raise ValueError(
                    f"a parameter of shape {tuple(weights.shape)} was changed to {tuple(param.shape)} while it held "
                    "evaluation weights. Change it back, and call train() first."
                )
        for param, weights in pairs:
            with self._recording(param):
                param.copy_(weights)

    def _copy_of(self, param: torch.Tensor) -> torch.Tensor:
        with self._recording(param):
            return param.clone() if self._differentiable else param.detach().clone()

    def _recording(self, param: torch.Tensor) -> Any:
        is_followed = self._differentiable and not (param.is_leaf and param.requires_grad)
        return torch.inference_mode(False) if is_followed else torch.no_grad()  # the first turns grad mode on too

    def are_in_place(self) -> bool:
        """Whether the parameters hold the training weights."""
        return all(torch.equal(param, own.to(param.device, param.dtype)) for param, own in self.weights.items())

    def written(self) -> set[torch.Tensor]:
        """The parameters that have been given other weights since they were lent."""
        changed = {param for param, mark in self._marks.items() if mark.has_other_values(param)}
        # A load also writes those that it leaves equal. Alone, such a write is no load, and would lose the weights.
        return changed and changed | {param for param, mark in self._marks.items() if param._version != mark.version}

    def current(self) -> dict[torch.Tensor, torch.Tensor]:
        """The weights that training would go on from."""
        return self.weights | {param: self._copy_of(param) for param in self.written()}

    def add_to(self, saved: dict[str, Any], groups: Groups) -> None:
        """Put the training weights in a `state_dict`, beside each parameter's state."""
        weights = self.current()
        for group, packed in zip(groups, saved["param_groups"], strict=True):
            for param, key in zip(group["params"], packed["params"], strict=True):
                if param in weights:
                    saved["state"][key] = saved["state"].get(key, {}) | {KEY: weights[param]}


class _Mark:
    """What tells later whether a parameter has been written."""

    def __init__(self, param: torch.Tensor) -> None:
        self.version, self._shape = param._version, param.shape
        self._memory = local_of(param.detach())
        self._checksum = _checksum(self._memory)  # a write through `.data` leaves the version as it is

    def has_other_values(self, param: torch.Tensor) -> bool:
        """Whether the parameter was given other values. A move to another device or dtype, and back, gives none."""
        now, then = local_of(param.detach()), self._memory
        if param.shape != self._shape:
            return False  # which `put_back` refuses
        if now.data_ptr() == then.data_ptr() or not torch.equal(_checksum(then), self._checksum):
            return int(_checksum(now)) != int(self._checksum)
        casts = [then.dtype] if then.is_complex() else [then.dtype, torch.float32, torch.float16, torch.bfloat16]
        return not any(torch.equal(now, then.to(dtype).to(now)) for dtype in casts)


def _checksum(values: torch.Tensor) -> torch.Tensor:
    values = torch.view_as_real(values) if values.is_complex() else values
    bits = values.view(getattr(torch, f"int{8 * values.element_size()}"))
    return (bits ^ (bits >> 32) if bits.dtype == torch.int64 else bits).sum(dtype=torch.int64)


def take_from(state: dict[Any, Any], groups: Groups) -> dict[torch.Tensor, torch.Tensor]:
    """Remove the training weights from loaded state, and return copies of them."""
    found = {}
    for index, group in enumerate(groups):
        for param in (p for p in group["params"] if isinstance(state.get(p), dict) and KEY in state[p]):
            weights = state[param].pop(KEY)
            is_whole = isinstance(weights, torch.Tensor) and not weights.is_meta and weights.layout == torch.strided
            if not is_whole or weights.shape != param.shape or weights.is_complex() != param.is_complex():
                raise ValueError(f"its {KEY!r} in group {index} do not fit a parameter of shape {tuple(param.shape)}.")
            found[param] = _placed_as(param, weights.clone() if weights.grad_fn else weights.detach().clone())
            if not state[param]:
                del state[param]
    return found


def _placed_as(param: Any, weights: Any) -> torch.Tensor:
    if is_dtensor(param) and not is_dtensor(weights):
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(weights, param.device_mesh, param.placements)
    if is_dtensor(weights) and not (is_dtensor(param) and param.device_mesh == weights.device_mesh):
        raise ValueError(f"its {KEY!r} are not sharded as their parameter is. Pass their .full_tensor().")
    return weights
