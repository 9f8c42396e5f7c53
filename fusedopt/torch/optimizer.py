"""`Optimizer`: any rule as a `torch.optim.Optimizer`."""

import contextlib
import dataclasses
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from .. import inspection
from ..inspection.words import MOST_ITEMS, Verdict, paragraphs, section, some
from ..runtime.hyper import hyperparameters_of, is_per_tensor
from ..runtime.interrupts import new_lock, uninterrupted
from ..runtime.keywords import with_values
from ..runtime.options import Options
from ..runtime.report import NOTHING_TO_REPORT, Report
from ..runtime.storage import dtype_names
from . import evaluation, graphs, keys
from .backward.checks import refuse_first_steps, refuse_options
from .backward.hooks import Backward
from .devices.gpu import OutOfMemoryError
from .distributed.meshes import is_dtensor
from .distributed.zero import enclosing_zero
from .evaluation import TrainingWeights
from .runtime import Groups, Setup, TorchRuntime
from .scaling import unscale_gradients
from .state import loading, released, saving
from .state.encoded import with_plain_tensors
from .state.reading import slot_of
from .wrappers import KeptByOriginal, hand_on, inherits_options, on_original

_PLAIN = {torch.Tensor, torch.nn.Parameter}
MAX_RUNTIMES = 16  # kept for a trainer that shows the optimizer some of its groups at a time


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
    _starts_state = False  # whether state is made before the first step
    _before_step: Any = None  # a method that gets the runtime and the parameters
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

    def _prepare(self, steps: int = 0) -> None:
        self.report = NOTHING_TO_REPORT
        self._original = weakref.ref(self)
        self._zero = lambda: None
        self._aside: TrainingWeights | None = None
        self._earlier_steps = steps  # until there is a runtime to count them
        self._lock = new_lock()
        self._runtime: TorchRuntime | None = None
        self._runtimes: list[
            tuple[list[Any], TorchRuntime]
        ] = []  # each with its arrangement of groups; `_runtime` first
        self._backward = Backward(self) if self._setup.in_backward else None
        self._listed: set[int] = set()  # the `id` of each parameter that has been added
        self._is_made = False

    def _add_groups(self, params: ParamsT) -> None:
        torch.optim.Optimizer.__init__(self, params, hyperparameters_of(self._setup.rule))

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
        """As in torch. Reading it waits for whatever a GPU has yet to decide about it, or to write to the host."""
        if self._runtime:
            self._runtime.settle()
            self._runtime.devices.wait_for_offloaded()
        return vars(self)["state"]

    @state.setter
    @on_original
    def state(self, state: defaultdict[torch.Tensor, Any]) -> None:
        vars(self)["state"] = state
        if self._runtime:
            self._runtime.settle()
            self._runtime.state.entries = state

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
        if self._runtime and is_plain and not self._zero() and not self._starts_state:
            runtime = self._new_runtime(groups, {}, first=len(self._listed) - len(groups[0]["params"]))
        else:
            runtime = self._inspected()
        runtime.planner.paths_of(runtime.look_ahead())
        if self._backward:
            refuse_first_steps(runtime)
            self._backward.watch(_params_in(groups))
        if runtime is self._runtime:
            self._start_state(runtime)

    def _start_state(self, runtime: TorchRuntime) -> None:
        """A distributed checkpoint loads into the state that is there, so sharded state must exist before any step."""
        if self._starts_state or runtime.inner:
            runtime.start_state()

    def _new_runtime(
        self, groups: Groups, entries: dict[Any, Any], setup: Setup | None = None, first: int = 0
    ) -> TorchRuntime:
        return TorchRuntime(setup or self._setup, groups, entries, self._zero(), self._runtime, self._densifies, first)

    def _current(self) -> tuple[TorchRuntime, list[Any]]:
        """The runtime for the groups as they are now, with their hyperparameters read, and their parameters."""
        groups, params, arrangement, runtime = self.param_groups, list[Any](), list[Any](), self._runtime
        for group in groups:
            params += group["params"]
            arrangement += (
                id(group),
                len(params),
                id(group.get("rule")),
                id(group.get("param_names")),
                group.get("differentiable"),
            )
            if "max_momentum" in group and "rule" in group:
                keys.follow_cycled_momentum(group, self.defaults)
        arrangement.append(kinds := set(map(type, params)))
        if not kinds <= _PLAIN:  # a `DTensor`'s placements
            arrangement.append(list(map(getattr, params, itertools.repeat("_spec"), itertools.repeat(None))))
        if not runtime or self._runtimes[0][0] != arrangement:
            runtime = self._switch(arrangement, params)
        runtime.dicts = groups
        runtime.hyper.read(groups)
        if runtime.captured:
            runtime.settle()
            graphs.follow(runtime, runtime, params)
        return runtime, params

    def _switch(self, arrangement: list[Any], params: list[Any]) -> TorchRuntime:
        runtime = next((own for known, own in self._runtimes if known == arrangement), None)
        runtime = runtime or self._new_runtime(self.param_groups, vars(self)["state"])
        runtime.counts.all[-1] = self._steps_taken()
        others = [pair for pair in self._runtimes[: MAX_RUNTIMES - 1] if pair[1] is not runtime]
        self._use(runtime, [(arrangement, runtime), *others], self.param_groups, vars(self)["state"])
        return runtime

    def _use(
        self, runtime: TorchRuntime, runtimes: list[Any], groups: Any, entries: Any, before: Groups | None = None
    ) -> None:
        earlier, runtime.dicts, runtime.state.entries = self._runtime, groups, entries
        if runtime.options is not self._setup.options:
            runtime.use(self._setup.options)
        self._runtime, self._runtimes = runtime, runtimes
        if earlier and earlier is not runtime:
            earlier.dicts, earlier.state.entries = [], {}  # or it would keep what the user has dropped
            if earlier.captured:
                graphs.follow(earlier, runtime, runtime.parameters(), before)

    def _inspected(self) -> TorchRuntime:
        """The current runtime, with what it knows of every parameter and count brought up to date."""
        runtime, params = self._current()
        runtime.refresh(params)
        runtime.read_counts(params + runtime.stand_ins)
        runtime.devices.wait_for_offloaded()
        return runtime

    def _steps_taken(self) -> int:
        if self._runtime:
            self._runtime.settle()
        return self._runtime.counts.words[-1] if self._runtime else self._earlier_steps

    def step(self, closure: Callable[[], Any] | None = None, **hyper: Any) -> Any:
        """Update the parameters that have gradients. Returns what `closure` does.

        `hyper` holds for this step only. A value for each element is a dict from parameter, or from name, to tensor.
        """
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
                self._backward.finish(_params_in(self.param_groups), self._forget_scaler(), hyper)
                return loss
            with self._lock:
                runtime, params = self._current()
                if self._before_step:
                    self._before_step(runtime, params)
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
            if type(error) is MemoryError and any(param.is_cuda for param in _params_in(self.param_groups)):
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

    @staticmethod
    def _densifies(group: Mapping[str, Any]) -> bool:
        """Whether a sparse gradient must move the rows that it does not list, too."""
        return False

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
            runtime = self._inspected()
            self._put_back()
            self._aside = aside = TrainingWeights({})
            try:
                aside.lend(runtime)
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
            return inspection.kernels(self._inspected())

    @on_original
    def explain(self) -> str:
        """The plan of a step, in words."""
        with self._lock:
            return inspection.explain(self._inspected())

    @on_original
    def diagnose(self) -> Any:
        """What would go wrong in a step from the present gradients, such as the first line to give NaN.

        It changes nothing, and returns a string whose `.ok` is true if it found nothing.
        """
        with self._lock:
            runtime, params = self._inspected(), _params_in(self.param_groups)
            if self._before_step:
                self._before_step(runtime, params)
            found = inspection.diagnose(runtime, [param.grad for param in params] + [None] * len(runtime.stand_ins))
        # A frozen `Parameter` is meant to have none. A bare tensor that needs none is most likely a detached view.
        idle = [(tensor, param) for tensor, param in zip(runtime.tensors, params, strict=False) if param.grad is None]
        lost = [
            [f'"{t.name}"'] for t, param in idle if param.requires_grad or not isinstance(param, torch.nn.Parameter)
        ]
        title = "Parameters that have no gradient, as when they are unused or are detached views:"
        block = section(title, some(lost, 4 * MOST_ITEMS))
        return Verdict(paragraphs([] if found.ok else [found], block), ok=False) if lost else found

    @on_original
    def state_dict(self) -> dict[str, Any]:
        """As in torch: the tensors are the live state, not copies."""
        runtime = None

        def inspect(_: object) -> None:
            nonlocal runtime
            with contextlib.suppress(Exception):  # what would stop a step must not cost a checkpoint
                for group in self.param_groups:
                    keys.read_containers(group, self._setup.rule)
                runtime = self._inspected()
                if runtime.inner:
                    runtime.start_state()

        def complete(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            is_sharded = self._runtime and self._runtime.inner  # its state must be cut up whatever else is wrong
            saving.complete(saved, self.param_groups, self._runtime if is_sharded else runtime, self._hyper_keys)
            if self._aside:
                self._aside.add_to(saved, self.param_groups)
            if self._lists_state:
                saving.add_notes(saved, self.param_groups, self._setup.rule, self._steps_taken())
            return saving.with_record(saved, self._setup.options)

        pre, post = self.register_state_dict_pre_hook, self.register_state_dict_post_hook
        with self._lock, pre(inspect), post(complete, prepend=True):
            return super().state_dict()

    @on_original
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a copy of our state or of `torch.optim`'s. If it does not fit, nothing changes."""
        with self._lock, self.register_load_state_dict_pre_hook(lambda _, saved: loading.shielded(saved, state_dict)):
            super().load_state_dict(state_dict)

    def _load(self, entries: dict[Any, Any], groups: list[dict[str, Any]]) -> None:
        given = {key: own.state if isinstance(own, loading.Uncast) else own for key, own in entries.items()}
        state = defaultdict(
            dict, {key: self._converted(dict(own)) if isinstance(own, dict) else own for key, own in given.items()}
        )
        notes = [{key: group.pop(key) for key in saving.NOTES if key in group} for group in groups]
        self._steps_taken()  # the devices must have had their say on the state that is replaced
        try:
            for index, (group, own) in enumerate(zip(groups, self.param_groups, strict=True)):
                loading.fill_in(group, own, self._hyper_keys(own), self.defaults, notes[index], index)
                group |= {name: value for name, value in self._after_load.items() if name in group}
            weights = evaluation.take_from(state, groups, notes)
            released.keep_blocks(groups, state, self._setup.rule)
            names = (name for own in state.values() if isinstance(own, dict) for name in own)
            options = self._setup.options.resuming(notes[0].get(saving.STORAGE, {}) if notes else {}, names)
            runtime = self._new_runtime(groups, state, dataclasses.replace(self._setup, options=options))
            loading.take_over(runtime, notes, self._optional_state)
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot load this state_dict: {error} The optimizer is as it was.") from None
        self._start_state(runtime)
        with uninterrupted():
            before, vars(self)["state"], self.param_groups, self._setup = (
                self.param_groups,
                state,
                groups,
                runtime.setup,
            )
            if self._aside and self._aside.is_lent:
                self._aside.give_way_to(weights)
            self._aside = TrainingWeights(weights) if weights else None
            if self._backward:
                self._backward.close()
                self._backward.watch(_params_in(groups))  # a load of the model may have swapped them
            self._use(runtime, [([], runtime)], groups, state, before)

    def _hyper_keys(self, group: Mapping[str, Any]) -> set[str]:
        """The other keys of a group are the user's own."""
        return {*self.defaults, *(hyperparameters_of(group["rule"]) if "rule" in group else ())}

    def _converted(self, state: Any) -> Any:
        """One parameter's state from a checkpoint, in the rule's terms."""
        return state

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if any(with_plain_tensors(own) is not own for own in state["state"].values()):
            state["state"] = defaultdict(dict, {key: with_plain_tensors(own) for key, own in state["state"].items()})
        weights = self._aside.current() if self._aside else {}
        own = {"_setup": released.plain_setup(self._setup), "_given_options": self._given_options}
        return state | own | {"_steps": self._steps_taken(), "_training_weights": weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.keys() == {"state", "param_groups"}:  # torch's `load_state_dict` ends here
            return self._load(state["state"], state["param_groups"])
        if "_setup" not in state:  # as scripts reset the state
            self.state = state.get("state", self.state)
            return torch.optim.Optimizer.__setstate__(self, state)
        state = dict(released.as_plain_data(state))
        setup, weights = state.pop("_setup"), state.pop("_training_weights")
        self._setup = Setup(**setup | {"options": Options(**setup["options"])})
        self._prepare(state.pop("_steps") or 0)
        torch.optim.Optimizer.__setstate__(self, state)
        released.keep_blocks(self.param_groups, state["state"], self._setup.rule)
        for group in self.param_groups:
            hand_on(self, group)
        self._listed, self._is_made = set(map(id, _params_in(self.param_groups))), True
        self._aside = TrainingWeights(weights) if weights else None
        if any(slot_of(key) != str(key) for own in state["state"].values() if isinstance(own, dict) for key in own):
            runtime = self._inspected()  # finding int8 or int4 state puts it under torch's keys
            runtime.state.held(step := runtime.look_ahead(), runtime.planner.paths_of(step))
        if self._backward:
            self._backward.watch(_params_in(self.param_groups))


def _params_in(groups: Groups) -> list[torch.Tensor]:
    return [param for group in groups for param in group["params"]]
