"""`Optimizer`: any rule as a `torch.optim.Optimizer`."""

import contextlib
import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from .. import inspection
from ..runtime.hyper import hyperparameters_of, is_per_tensor
from ..runtime.interrupts import new_lock, uninterrupted
from ..runtime.keywords import with_values
from ..runtime.options import Options
from ..runtime.report import NOTHING_TO_REPORT, Report
from ..runtime.storage import dtype_names
from . import evaluation, graphs, keys, saving, storage
from .backward import Backward
from .backward_checks import refuse_options
from .binding import SKIPPED, Binding, Groups, Outdated, Setup
from .devices import OutOfMemoryError
from .distributed import enclosing_zero
from .evaluation import TrainingWeights
from .meshes import is_dtensor
from .scaling import unscale_gradients
from .shampoo import keep_blocks
from .wrappers import KeptByOriginal, hand_on, inherits_options, on_original


class Optimizer(torch.optim.Optimizer):
    """Steps CPU and CUDA parameters by `rule`, whose hyperparameters are the keys of `param_groups`.

    Keywords set them. A wrapper's may go by its bare name, here or in a group, if no other has that name.
    A group may name its own `"rule"`. `max_grad_norm` clips all gradients together, in the step, and leaves them as
    they are. With `in_backward`, gradients are applied and freed during `backward()`, and `step()` ends the step.
    With `offload`, the state of CUDA parameters is kept in pinned host memory. With `fused`, a `GradScaler` leaves
    unscaling and skipping to the step. With `capturable`, a step can be captured in a CUDA graph.
    The other options are those of `fusedopt.Optimizer`.
    """

    report: Report  # of the latest step
    grad_scale, found_inf = KeptByOriginal(), KeptByOriginal()  # `GradScaler` sets them for one step

    _given_options: dict[str, Any]  # those that were given, and are not the defaults
    _zero: Callable[[], Any]  # gives the `ZeroRedundancyOptimizer` whose part this is, if any
    _lists_state = True
    _follows_bfloat16 = False  # whether a bfloat16 parameter's state is bfloat16 by default
    _after_load: Mapping[str, Any] = {}  # values that a load gives these keys, whatever the checkpoint says
    _optional_state: tuple[str, ...] = ()  # that a checkpoint of torch's may hold though the next step will not use it

    @inherits_options
    def __init__(
        self,
        params: ParamsT,
        rule: Any,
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
        **hyper: Any,
    ) -> None:
        options = Options.checked(
            state_dtype=state_dtype, rounding=rounding, skip_nonfinite=skip_nonfinite, seed=seed, capturable=capturable
        )
        options = dataclasses.replace(options, follows_bfloat16=self._follows_bfloat16)
        if max_grad_norm is not None and (isinstance(max_grad_norm, bool) or not float(max_grad_norm) > 0):
            raise ValueError(f"max_grad_norm must be above 0, or None for no clipping, not {max_grad_norm!r}.")
        if not isinstance(offload, bool):
            raise TypeError(f"offload must be True or False, not {offload!r}.")
        self._setup = Setup(with_values(rule, hyper), options, None if max_grad_norm is None else float(max_grad_norm))
        self._setup.in_backward, self._setup.offload, self._setup.fused = bool(in_backward), offload, bool(fused)
        self._prepare()
        self._add_groups(params)
        if zero := enclosing_zero(_params_in(self.param_groups)):
            self._zero = weakref.ref(zero)
        keys.check_overridden(self.defaults, self.param_groups)
        if in_backward:
            refuse_options(max_grad_norm, skip_nonfinite, self._zero())
        self._is_made = True
        self._check_groups(self.param_groups)

    def _prepare(self, steps: int | None = None) -> None:
        self.report = NOTHING_TO_REPORT
        self._original = weakref.ref(self)
        self._zero = lambda: None
        self._aside: TrainingWeights | None = None
        self._earlier_steps = steps  # until there is a runtime to count them
        self._lock = new_lock()
        self._binding: Binding | None = None
        self._backward = Backward(self) if self._setup.in_backward else None
        self._listed: set[int] = set()  # the `id` of each parameter that has been added
        self._is_made = self._is_state_out = False

    def _add_groups(self, params: ParamsT) -> None:
        torch.optim.Optimizer.__init__(self, params, hyperparameters_of(self._setup.rule))
        self._is_state_out = False

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether `GradScaler` leaves its work to the step. It will not unscale float16, and must not pass unseen."""
        if self._setup.fused or self._setup.in_backward:
            return True
        return any(p.dtype == torch.float16 and p.requires_grad for p in _params_in(self.param_groups))

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        self._setup.fused = bool(value)

    @property
    @on_original
    def state(self) -> defaultdict[torch.Tensor, Any]:
        """As in torch. Once someone has had it, each step looks for edits."""
        if self._binding:
            self._binding.settle()
        if not self._is_state_out:
            with self._lock:
                if self._binding:
                    self._binding.mirror.show()
                self._is_state_out = True
        return vars(self)["state"]

    @state.setter
    @on_original
    def state(self, state: defaultdict[torch.Tensor, Any]) -> None:
        vars(self)["state"], self._is_state_out = state, True

    @on_original
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch. If the group is refused, nothing changes."""
        if isinstance(param_group, dict):
            whole = {name: getattr(self._setup, name) for name in ("max_grad_norm", "in_backward", "offload")}
            for name, own in (self._setup.options.public | whole).items():
                if name not in self.defaults and dtype_names(param_group.get(name, own)) != own:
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

    def _append(self, group: dict[str, Any]) -> None:
        """torch compares each new group with all others, which takes seconds for thousands. It is shown the first."""
        groups = self.param_groups
        self.param_groups = groups[:1]
        try:
            super().add_param_group(group)
        finally:
            self.param_groups = groups
        added = set(map(id, group["params"]))
        if not added.isdisjoint(self._listed) and any(id(p) in added for own in groups for p in own["params"]):
            raise ValueError("some parameters appear in more than one parameter group")
        keys.read_containers(group, self._setup.rule)
        hand_on(self, group)
        groups.append(group)
        self._listed |= added

    def _check_groups(self, groups: Groups) -> None:
        """A group that can be checked alone joins the others on the next step, so that many are quick to add."""
        if any(len(set(map(id, group["params"]))) != len(group["params"]) for group in groups):
            return  # torch only warns of a parameter that a group lists twice. The step refuses it.
        values = [value for group in groups for name, value in group.items() if name not in ("params", "param_names")]
        is_plain = not any(is_per_tensor(value) for value in values) and not any(map(is_dtensor, groups[0]["params"]))
        if self._binding and is_plain and not self._zero():
            first = len(self._listed) - len(groups[0]["params"])
            runtime = Binding(self._setup, groups, {}, None, self._binding, self._densifies, first).runtime
            runtime.paths_of(runtime.look_ahead())
        else:
            runtime = self._bound().runtime
        if self._backward:
            self._backward.check(runtime)
            self._backward.watch(_params_in(groups))

    def step(self, closure: Callable[[], Any] | None = None, **hyper: Any) -> Any:
        """Update the parameters that have gradients. Returns what `closure` does.

        `hyper` holds for this step only. A value for each element is a dict from parameter, or from name, to tensor.
        """
        return self._uncompiled(closure, hyper)

    @torch.compiler.disable  # not on `step`: torch 2.6 would compile that without its `self`
    def _uncompiled(self, closure: Callable[[], Any] | None, hyper: Mapping[str, Any]) -> Any:
        if not self._backward:
            return self._take(closure, hyper)
        if closure and self._aside:
            self._resume_training(has_gradients=False)
        # Outside the lock: the backward pass of a device runs on another thread, which takes it.
        with torch.enable_grad():
            loss = closure() if closure else None
        self._backward.finish(_params_in(self.param_groups), self._forget_scaler(), hyper)
        return loss

    def _forget_scaler(self) -> bool:
        """Whether one called this step. After an error it would leave its scale here, and multiply the next by that."""
        if is_scaled := hasattr(self, "found_inf"):
            del self.found_inf, self.grad_scale
        return is_scaled

    def accumulating(self) -> contextlib.AbstractContextManager[None]:
        """Within the block `backward()` only adds to `.grad`, as it always does without `in_backward`."""
        return self._backward.accumulating() if self._backward else contextlib.nullcontext()

    def _take(self, closure: Callable[[], Any] | None, hyper: Mapping[str, Any], part: Backward | None = None) -> Any:
        """A whole step, or the `part` of one that a backward pass has ready."""
        with self._lock:
            peers = self._binding and self._binding.peers
            if peers:
                peers.has_voted = False
            try:
                if self._aside:
                    self._resume_training(has_gradients=bool(part) or closure is None)
                loss = None
                if closure is not None:
                    with torch.enable_grad():
                        loss = closure()
                self.report = self._bind_and_step(hyper, part)
                return loss
            except Exception as error:
                self._forget_scaler()
                peers = self._binding and self._binding.peers
                if peers and not peers.has_voted:
                    peers.vote(failed=True)
                if type(error) is MemoryError and any(param.is_cuda for param in _params_in(self.param_groups)):
                    raise OutOfMemoryError(f"CUDA out of memory. {error}") from None
                raise

    def _bind_and_step(self, hyper: Mapping[str, Any], part: Backward | None) -> Report:
        binding = self._binding
        keys.follow_cycled_momentum(self.param_groups, self.defaults)
        if binding and self._is_current(binding):
            binding.follow(self.param_groups)
        else:
            binding = self._bound(anew=True)
        try:
            return self._step_with(self._suited(binding), hyper, part)
        except Outdated:
            return self._step_with(self._suited(self._bound(anew=True)), hyper, part)

    def _step_with(self, binding: Binding, hyper: Mapping[str, Any], part: Backward | None) -> Report:
        scale, skip = self.__dict__.get("grad_scale"), self.__dict__.get("found_inf")
        if skip is not None and getattr(skip, "device", None) not in binding.deciders:
            if skip:
                if binding.peers:
                    binding.peers.vote(skips=True)
                return SKIPPED
            skip = None
        report = binding.step(1.0 if scale is None else scale, skip, self._is_state_out, hyper, part)
        if scale is not None:
            unscale_gradients(_params_in(self.param_groups), scale, skip)
        return report

    def _suited(self, binding: Binding) -> Binding:
        """The binding for the gradients that the parameters have, some of which may be sparse or complex."""
        return binding

    @staticmethod
    def _densifies(group: Mapping[str, Any]) -> bool:
        """Whether a sparse gradient must move the rows that it does not list, too."""
        return False

    def _is_current(self, binding: Binding) -> bool:
        mirror = binding.mirror
        is_edited = self._is_state_out and (mirror.entries is not vars(self)["state"] or mirror.is_edited())
        return not is_edited and not mirror.is_recounted() and binding.holds(self.param_groups)

    def _bound(self, anew: bool = False) -> Binding:
        """The binding, brought up to date with all that may have changed since it was last used."""
        binding = self._binding
        keys.follow_cycled_momentum(self.param_groups, self.defaults)
        if binding and not anew and self._is_current(binding) and binding.has_same_kinds():
            binding.follow(self.param_groups)
            binding.find_memory()
            return binding
        if binding and not self._is_state_out:
            binding.mirror.show()
        binding = self._bind(self.param_groups, vars(self)["state"], self._steps_taken())
        if not self._use(binding, self.param_groups):
            graphs.warn_of_retired()
        return binding

    def _bind(self, groups: Groups, state: dict[Any, Any], steps: int | None) -> Binding:
        if self._binding:
            self._binding.settle()
        binding = Binding(self._setup, groups, state, self._zero(), self._binding, self._densifies)
        binding.mirror.adopt(self._binding.mirror if self._binding else None, steps)
        return binding

    def _use(self, binding: Binding, groups: Groups) -> bool:
        """Returns False if CUDA graphs that hold a step cannot go on."""
        # A distributed checkpoint loads into the state that is there, so that must exist before any step.
        starts = self._starts_state() or any(member.is_distributed for member in binding.members)
        if starts:
            step, trained = binding.runtime.look_ahead(), [m.tensor for m in binding.members if m.param.requires_grad]
            binding.runtime.start_state(step, binding.runtime.paths_of(step, trained))
        with uninterrupted():
            goes_on = graphs.hand_over(self._binding, self.param_groups, binding, groups)
            binding.mirror.show(unused=starts)
            self._binding = binding
        return goes_on

    def _starts_state(self) -> bool:
        return False

    def _steps_taken(self) -> int | None:
        return (self._binding.runtime.counts.steps or None) if self._binding else self._earlier_steps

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
                self._aside.give_way_to({})
                self._aside = None

    def _lend(self) -> TrainingWeights | None:
        """Returns None if the parameters hold the evaluation weights already."""
        with self._lock, uninterrupted():
            if self._aside and self._aside.is_lent:
                return None
            binding = self._bound()
            self._put_back()
            self._aside = aside = TrainingWeights({})
            try:
                aside.lend(binding)
            except BaseException:
                self._put_back()
                raise
            return aside

    def _put_back(self) -> None:
        with self._lock, uninterrupted():
            if self._aside:
                self._aside.put_back()
            self._aside = None

    def _resume_training(self, has_gradients: bool) -> None:
        """Gradients that have been computed must come from the training weights."""
        if self._aside and has_gradients and not self._aside.is_lent and self._aside.are_in_place():
            self._aside = None  # a write would upset a backward pass that is under way
        elif self._aside and (self._aside.is_lent or has_gradients):
            raise RuntimeError(
                "cannot step inside `with opt.evaluating()`, or while the parameters hold evaluation weights. "
                "Leave the block, or call opt.train(), before the forward pass. Nothing was updated."
            )
        self._put_back()

    @on_original
    def kernels(self) -> list[Any]:
        """The kernels of the latest step, or before any of the next: the passes in order, then the small stages."""
        with self._lock:
            return inspection.kernels(self._bound().runtime)

    @on_original
    def explain(self) -> str:
        """The plan of a step, in words."""
        with self._lock:
            return inspection.explain(self._bound().runtime)

    @on_original
    def diagnose(self) -> Any:
        """What would go wrong in a step from the present gradients, such as the first line to give NaN.

        It changes nothing, and returns a string whose `.ok` is true if it found nothing.
        """
        with self._lock:
            return self._suited(self._bound()).diagnose()

    @on_original
    def state_dict(self) -> dict[str, Any]:
        """As in torch: the tensors are the live state, not copies."""

        was_out, binding = True, None

        def note(_: object) -> None:
            nonlocal was_out, binding
            was_out = self._is_state_out
            with contextlib.suppress(Exception):  # what would stop a step must not cost a checkpoint
                for group in self.param_groups:
                    keys.read_containers(group, self._setup.rule)
                binding = self._bound()

        def complete(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            saving.complete(saved, self.param_groups, binding, self._hyper_keys)
            if self._binding:
                saving.spread(saved, self.param_groups, self._binding)
            if self._aside:
                self._aside.add_to(saved, self.param_groups)
            if self._lists_state:
                saving.add_notes(saved, self.param_groups, self._setup.rule, self._steps_taken())
            # What is handed out cannot change what the state is, so steps need not look for edits because of it.
            self._is_state_out = was_out or not binding or bool(binding.peers)
            return storage.with_record(saved, self._setup.options)

        pre, post = self.register_state_dict_pre_hook, self.register_state_dict_post_hook
        with self._lock, pre(note), post(complete, prepend=True):
            return super().state_dict()

    @on_original
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a copy of our state or of `torch.optim`'s. If it does not fit, nothing changes."""

        def shield(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            state = {key: saving.Uncast(own) for key, own in saved["state"].items()}
            groups = [group | {saving.STORAGE: storage.record_in(state_dict)} for group in saved["param_groups"]]
            return saved | {"state": state, "param_groups": groups}

        with self._lock, self.register_load_state_dict_pre_hook(shield):
            super().load_state_dict(state_dict)

    def _load(self, entries: dict[Any, Any], groups: list[dict[str, Any]]) -> None:
        given = {key: own if isinstance(own, saving.Uncast) else saving.Uncast(own) for key, own in entries.items()}
        state = defaultdict(dict, {key: self._converted(own.state) for key, own in given.items()})
        notes = [{key: group.pop(key) for key in saving.NOTES if key in group} for group in groups]
        before = self._setup.options
        try:
            for index, (group, own) in enumerate(zip(groups, self.param_groups, strict=True)):
                saving.fill_in(group, own, self._hyper_keys(own), self.defaults, notes[index], index)
                group |= {name: value for name, value in self._after_load.items() if name in group}
            weights = evaluation.take_from(state, groups, notes)
            keep_blocks(groups, state, self._setup.rule)
            self._setup.options = before.resuming(notes[0].get(saving.STORAGE, {}) if notes else {})
            binding = self._bind(groups, state, saving.steps_in(notes))
            saving.check(binding, groups, self._setup.rule, notes, self._optional_state)
            options = dataclasses.replace(self._setup.options, rounding=binding.runtime.options.rounding)
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot load this state_dict: {error} The optimizer is as it was.") from None
        finally:
            self._setup.options = before
        with uninterrupted():
            goes_on, self._setup.options = self._use(binding, groups), options
            vars(self)["state"], self.param_groups, self._is_state_out = state, groups, False
            if self._aside and self._aside.is_lent:
                self._aside.give_way_to(weights)
            self._aside = TrainingWeights(weights) if weights else None
            if self._backward:
                self._backward.close()
                self._backward.watch(_params_in(groups))  # a load of the model may have swapped them
        if not goes_on:
            graphs.warn_of_retired()

    def _hyper_keys(self, group: Mapping[str, Any]) -> set[str]:
        """The other keys of a group are the user's own."""
        return {*self.defaults, *(hyperparameters_of(group["rule"]) if "rule" in group else ())}

    def _converted(self, state: Any) -> Any:
        """One parameter's state from a checkpoint, in the rule's terms."""
        return state

    def __getstate__(self) -> dict[str, Any]:
        own: dict[str, Any] = {
            "_setup": self._setup,
            "_steps": self._steps_taken(),
            "_given_options": self._given_options,
        }
        if self._aside and self._aside.weights:
            own["_aside"] = TrainingWeights(self._aside.current())
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.keys() == {"state", "param_groups"}:  # torch's `load_state_dict` ends here
            return self._load(state["state"], state["param_groups"])
        if "_setup" not in state:  # as scripts reset the state
            self.state = state.get("state", self.state)
            return torch.optim.Optimizer.__setstate__(self, state)
        self._setup, self._given_options = state["_setup"], {}
        if "_given_options" not in state:  # the first release kept it only where torch does
            self._setup.fused = bool(state["defaults"].get("fused"))
        self._prepare(state["_steps"])
        torch.optim.Optimizer.__setstate__(self, state)
        keep_blocks(self.param_groups, state["state"], self._setup.rule)
        for group in self.param_groups:
            hand_on(self, group)
        self._listed = set(map(id, _params_in(self.param_groups)))
        self._is_made = self._is_state_out = True
        if self._backward:
            self._backward.watch(_params_in(self.param_groups))


def _params_in(groups: Groups) -> list[torch.Tensor]:
    return [param for group in groups for param in group["params"]]
