"""`Optimizer`: any rule as a `torch.optim.Optimizer`."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from .. import inspection
from ..inspection.words import MOST_ITEMS, Findings, paragraphs, section, some
from ..runtime.hyper import hyperparameters_of, is_per_tensor
from ..runtime.options import Options
from ..runtime.storage import dtype_names
from . import graphs, keys
from .backward.checks import refuse_first_steps, refuse_options
from .backward.hooks import Backward
from .checkpointing import Checkpointing
from .devices.gpu import OutOfMemoryError
from .distributed.meshes import is_dtensor
from .distributed.zero import enclosing_zero
from .evaluation import Evaluating
from .group_rules import is_taken, params_and_rule
from .params import params_in
from .portable.compiling import with_compiler
from .profiler import FLAG, STATUS, toggle
from .runtime import Groups, Setup, TorchRuntime
from .scaling import unscale_gradients
from .wrappers import KeptByOriginal, inherits_options, on_original


class Optimizer(Checkpointing, Evaluating):
    """Steps parameters by `rule`, whose hyperparameters are the keys of `param_groups`.

    Keywords set them. A wrapper's may go by its bare name, here or in a group, if no other has that name.
    A group may name its own `"rule"`. If all do, as those of `param_groups` do, leave `rule` out. It may also be a dict
    of patterns over the parameters' names to rules. In both cases a keyword goes to every rule that takes it.

    `max_grad_norm` clips all gradients together, in the step, and leaves them as they are.
    With `in_backward`, gradients are applied and freed during `backward()`, and `step()` ends the step.
    With `offload`, the state of CUDA parameters is kept in pinned host memory. With `fused`, a `GradScaler` leaves
    unscaling and skipping to the step. With `capturable`, a step can be captured in a CUDA graph.
    With `backend="torch"`, torch's own operations take the place of kernels, as they do for any tensor that no kernel
    can reach. With `differentiable`, they do too, and autograd records the step.
    The other options are those of `fusedopt.Optimizer`.
    """

    grad_scale, found_inf = KeptByOriginal(), KeptByOriginal()  # `GradScaler` sets them for one step

    _follows_bfloat16 = False  # whether a bfloat16 parameter's state is bfloat16 by default
    _before_step: Any = None  # a method that gets the runtime and the parameters

    @inherits_options
    def __init__(
        self,
        params: ParamsT,
        rule: Any = None,
        *,
        state_dtype: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None = None,
        rounding: str | None = None,
        skip_nonfinite: bool = False,
        max_grad_norm: float | None = None,
        seed: int = 0,
        in_backward: bool = False,
        fused: bool | None = None,
        offload: bool = False,
        capturable: bool = False,
        backend: str | None = None,
        differentiable: bool = False,
        **hyper: Any,
    ) -> None:
        options = Options.checked(
            state_dtype=state_dtype, rounding=rounding, skip_nonfinite=skip_nonfinite, seed=seed, capturable=capturable
        )
        options = dataclasses.replace(options, follows_bfloat16=self._follows_bfloat16)
        norm: Any = max_grad_norm  # a tensor that is learned stays one
        norm = norm if norm is None or getattr(norm, "requires_grad", False) else float(norm)
        if norm is not None and (isinstance(max_grad_norm, bool) or not norm > 0):
            raise ValueError(f"max_grad_norm must be above 0, or None for no clipping, not {max_grad_norm!r}.")
        if not isinstance(offload, bool):
            raise TypeError(f"offload must be True or False, not {offload!r}.")
        if backend is not None and is_taken("backend", params, rule):
            hyper["backend"], backend = backend, None
        if backend not in (None, "torch"):
            raise ValueError(f'backend must be "torch", or None for kernels where they can run, not {backend!r}.')
        if in_backward and differentiable:
            raise ValueError("in_backward steps leaves, which differentiable=True cannot write. Leave one of them out.")
        params, rule = params_and_rule(params, rule, hyper)
        self._setup = Setup(rule, options, norm)
        self._setup.in_backward, self._setup.offload, self._setup.fused = bool(in_backward), offload, bool(fused)
        self._setup.backend, self._setup.differentiable = backend, bool(differentiable)
        self._prepare()
        self._add_groups(params)
        if zero := enclosing_zero(params_in(self.param_groups)):
            self._zero = weakref.ref(zero)
        keys.check_overridden(self.defaults, self.param_groups)
        if in_backward:
            refuse_options(max_grad_norm, skip_nonfinite, self._zero())
        self._is_made = True
        self._check_groups(self.param_groups)

    def _add_groups(self, params: ParamsT) -> None:
        torch.optim.Optimizer.__init__(self, params, hyperparameters_of(self._setup.rule))

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether `GradScaler` leaves its work to the step. It will not unscale float16, and must not pass unseen."""
        if self._setup.fused or self._setup.in_backward:
            return True
        return any(p.dtype == torch.float16 and p.requires_grad for p in params_in(self.param_groups))

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        self._setup.fused = bool(value)

    @on_original
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. If the group is refused, nothing changes."""
        if isinstance(param_group, dict):
            whole = {
                name: getattr(self._setup, name) for name in ("max_grad_norm", "in_backward", "offload", "backend")
            }
            for name, own in (self._setup.options.public | whole).items():
                if name in param_group and name not in self.defaults and dtype_names(param_group[name]) != own:
                    raise ValueError(f"{name} holds for the whole optimizer, so a group cannot set it.")
            hyper = hyperparameters_of(param_group.get("rule", self._setup.rule))
            keys.refuse_other_algorithm(param_group, self._setup.rule)
            keys.read_keys(param_group, hyper, self.defaults)
            for name, value in hyper.items() if "rule" in param_group else ():
                param_group.setdefault(name, value)
        with self._lock:
            self._append(param_group)
            try:
                if self._is_made:
                    self._check_groups(self.param_groups[-1:])
            except BaseException:
                self.param_groups.pop()
                raise
            self._most_groups = max(self._most_groups, len(self.param_groups))

    def _append(self, group: dict[str, Any]) -> None:
        """torch compares each new group with all others, which takes seconds for thousands. It is shown the first."""
        groups = self.param_groups
        self.param_groups = groups[:1]
        if self._setup.differentiable:  # or torch would take only leaves
            self.defaults["differentiable"] = True
        try:
            super().add_param_group(group)
        finally:
            self.param_groups = groups
        added = set(map(id, group["params"]))
        if not added.isdisjoint(self._listed) and any(id(p) in added for own in groups for p in own["params"]):
            raise ValueError("some parameters appear in more than one parameter group")
        keys.read_containers(group, self._setup.rule)
        groups.append(group)
        self._listed |= added

    def _check_groups(self, groups: Groups) -> None:
        """A group that can be checked alone joins the others on the next step, so that many are quick to add."""
        if any(len(set(map(id, group["params"]))) != len(group["params"]) for group in groups):
            return  # torch only warns of a parameter that a group lists twice. The step refuses it.
        values = [value for group in groups for name, value in group.items() if name not in ("params", "param_names")]
        is_plain = not any(is_per_tensor(value) for value in values) and not any(map(is_dtensor, groups[0]["params"]))
        if self._runtime and is_plain and not self._zero() and not self._starts_state:
            runtime = self._new_runtime(groups, {}, first=len(self._listed) - len(groups[0]["params"]))
        else:
            runtime = self._inspected()
        runtime.paths_of(runtime.look_ahead())
        if self._backward:
            refuse_first_steps(runtime)
            self._backward.watch(params_in(groups))
        if runtime is self._runtime:
            self._start_state(runtime)

    def step(self, closure: Callable[[], Any] | None = None, **hyper: Any) -> Any:
        """Update the parameters that have gradients. Returns what `closure` does.

        `hyper` holds for this step only. A value for each element is a dict from parameter, or from name, to tensor.
        """
        if self._is_portable and torch.compiler.is_compiling():
            return with_compiler(self._take, closure, hyper)
        return self._take(closure, hyper)

    @torch.compiler.disable  # not on `step`: torch 2.6 would compile that without its `self`
    def _take(self, closure: Callable[[], Any] | None, hyper: Mapping[str, Any], part: Backward | None = None) -> Any:
        """A whole step, or the `part` of one that a backward pass has ready."""
        loss = None
        if self._runtime and self._runtime.peers:
            self._runtime.peers.has_voted = False
        try:
            if self._aside:
                self._resume_training(has_gradients=closure is None)
            if closure is not None:  # outside the lock: a device's backward pass runs on another thread
                with torch.enable_grad():
                    loss = closure()
            if self._backward and not part:
                self._backward.finish(params_in(self.param_groups), self._forget_scaler(), hyper)
                return loss
            with self._lock:
                runtime, params = self._current()
                if self._before_step:
                    self._before_step(runtime, params)
                if (FLAG in STATUS and STATUS[FLAG]) != (FLAG in runtime.observers):
                    toggle(runtime.observers)
                scale, skip = vars(self).get("grad_scale"), vars(self).get("found_inf")
                self.report = part.apply(runtime, params) if part else runtime.step(params, hyper, scale, skip)
                if runtime.replays and runtime.replays.backend.is_capturing():
                    graphs.note(runtime, params)
                if scale is not None and not self.report.was_skipped_on_host:
                    unscale_gradients(params, scale, skip)
            return loss
        except Exception as error:
            self._forget_scaler()
            if self._runtime and self._runtime.peers and not self._runtime.peers.has_voted:
                self._runtime.peers.vote(failed=True)
            if type(error) is MemoryError and any(param.is_cuda for param in params_in(self.param_groups)):
                raise OutOfMemoryError(f"CUDA out of memory. {error}") from None
            raise

    def _forget_scaler(self) -> bool:
        """Whether one called this step. After an error it would leave its scale here, and multiply the next by that."""
        if is_scaled := hasattr(self, "found_inf"):
            del self.found_inf, self.grad_scale
        return is_scaled

    def accumulating(self) -> contextlib.AbstractContextManager[None]:
        """Within the block `backward()` only adds to `.grad`, as it always does without `in_backward`."""
        return self._backward.accumulating() if self._backward else contextlib.nullcontext()

    @on_original
    def kernels(self) -> list[Any]:
        """The kernels of the latest step, or before any of the next: the passes in order, then the small stages."""
        with self._lock:
            return inspection.kernels(self._inspected())

    @on_original
    def explain(self) -> str:
        """The plan of a step, in words. A notebook shows it as a picture."""
        with self._lock:
            return inspection.explain(self._inspected())

    @on_original
    def profile(self) -> contextlib.AbstractContextManager[inspection.Profile]:
        """Time each pass, call and transfer of the steps in a `with` block. Print what it gives."""
        with self._lock:
            return inspection.profile(self._inspected(), self, "_take")

    def _coming_step(self) -> tuple[TorchRuntime, list[Any], list[Any]]:
        """Its runtime, parameters and gradients."""
        runtime, params = self._inspected(), params_in(self.param_groups)
        if self._before_step:
            self._before_step(runtime, params)
        return runtime, params, [param.grad for param in params] + [None] * len(runtime.stand_ins)

    @on_original
    def peek(self, name: str | torch.Tensor) -> dict[str, Any]:
        """Each variable of the rule, as a NumPy array, on the coming step of one parameter. It changes nothing.

        Give the parameter or its name, after `backward()`.
        """
        with self._lock:
            runtime, params, grads = self._coming_step()
            if isinstance(name, torch.Tensor):
                names = [tensor.name for tensor, param in zip(runtime.tensors, params, strict=False) if param is name]
                if not names:
                    raise ValueError("that tensor is not a parameter of this optimizer. Give one, or its name.")
                name = names[0]
            return inspection.peek(runtime, name, grads)

    @on_original
    def diagnose(self) -> Any:
        """What would go wrong in a step from the present gradients, such as the first line to give NaN.

        It changes nothing, and returns a string whose `.ok` is true if it found nothing.
        """
        with self._lock:
            runtime, params, grads = self._coming_step()
            found = inspection.diagnose(runtime, grads)
        # A frozen `Parameter` is meant to have none. A bare tensor that needs none is most likely a detached view.
        idle = [(tensor, param) for tensor, param in zip(runtime.tensors, params, strict=False) if param.grad is None]
        lost = [
            [f'"{t.name}"'] for t, param in idle if param.requires_grad or not isinstance(param, torch.nn.Parameter)
        ]
        title = "Parameters that have no gradient, as when they are unused or are detached views:"
        block = section(title, some(lost, 4 * MOST_ITEMS))
        return Findings(paragraphs([] if found.ok else [found], block), ok=False) if lost else found
