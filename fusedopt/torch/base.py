"""What all parts of a torch optimizer share: its state, and the runtime for its groups as they are now."""

import functools
import itertools
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..runtime.interrupts import new_lock
from ..runtime.report import NOTHING_TO_REPORT, Report
from . import graphs, keys
from .backward.hooks import Backward
from .profiler import FLAG, STATUS
from .runtime import Groups, Setup, TorchRuntime
from .state.encoded import for_reader
from .wrappers import on_original

_PLAIN = {torch.Tensor, torch.nn.Parameter}
# Where torch has no such name, there may always be hooks.
_GLOBAL_HOOKS = [
    getattr(sys.modules["torch.optim.optimizer"], f"_global_optimizer_{w}_hooks", True) for w in ("pre", "post")
]
MAX_RUNTIMES = 16  # kept for a trainer that shows the optimizer some of its groups at a time


class Base(torch.optim.Optimizer):
    """Keeps a runtime for each arrangement of `param_groups`, which trainers may change at any time."""

    report: Report  # of the latest step

    _setup: Setup
    _given_options: dict[str, Any]  # those that were given, and are not the defaults
    _zero: Callable[[], Any]  # gives the `ZeroRedundancyOptimizer` whose part this is, if any
    _is_portable = False  # whether the torch back end steps any of its tensors
    _starts_state = False  # whether state is made before the first step

    @staticmethod
    def profile_hook_step(step: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `step` as torch does only while there is a hook or a profiler: that costs more than a small step."""
        wrapped = torch.optim.Optimizer.profile_hook_step(step)

        @functools.wraps(step)
        def choose(self: Any, *args: Any, **kwargs: Any) -> Any:
            has_hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks or any(_GLOBAL_HOOKS)
            return (wrapped if has_hooks or STATUS[FLAG] else step)(self, *args, **kwargs)

        return choose if FLAG in STATUS else wrapped

    def _prepare(self, steps: int = 0) -> None:
        self.report = NOTHING_TO_REPORT
        self._original = weakref.ref(self)
        self._zero = lambda: None
        self._aside: Any = None  # the `TrainingWeights`, while the parameters may hold others
        self._earlier_steps = steps  # until there is a runtime to count them
        self._lock = new_lock()
        self._runtime: TorchRuntime | None = None
        self._runtimes: list[tuple[list[Any], TorchRuntime]] = []  # with their arrangements of groups; `_runtime` first
        self._backward = Backward(self) if self._setup.in_backward else None
        self._listed: set[int] = set()  # the `id` of each parameter that has been added
        self._is_made, self._most_groups = False, 0

    @property
    @on_original
    def state(self) -> Any:
        """As in torch. Reading it waits for whatever a GPU has yet to decide about it, or to write to the host."""
        if self._runtime:
            self._runtime.settle()
            self._runtime.devices.wait_for_offloaded()
        return for_reader(vars(self)["state"], sys._getframe(2))

    @state.setter
    @on_original
    def state(self, state: defaultdict[torch.Tensor, Any]) -> None:
        vars(self)["state"] = state
        if self._runtime:
            self._runtime.settle()
            self._runtime.state.entries = state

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
        params: list[Any] = []
        arrangement: list[Any] = []
        groups, runtime = self.param_groups, self._runtime
        # DeepSpeed shows some of the groups at a time. Megatron shows them all, but as new dicts on each step.
        is_whole = len(groups) >= self._most_groups
        self._most_groups = len(groups) if is_whole else self._most_groups
        for group in groups:
            params += group["params"]
            arrangement += is_whole or id(group), len(params), id(group.get("rule")), group.get("differentiable")
            arrangement.append(list(group.get("param_names") or ()))  # a copy, as it may be edited in place
            if "max_momentum" in group and "rule" in group:
                keys.follow_cycled_momentum(group, self.defaults)
        arrangement.append(kinds := set(map(type, params)))
        if not kinds <= _PLAIN:  # a `DTensor`'s placements
            arrangement.append(list(map(getattr, params, itertools.repeat("_spec"), itertools.repeat(None))))
        if not runtime or self._runtimes[0][0] != arrangement:
            runtime = self._switch(arrangement, params)
        runtime.dicts, runtime.state.entries = groups, vars(self)["state"]
        runtime.hyper.read(groups)
        if runtime.captured:
            runtime.settle()
            graphs.follow(runtime, runtime, params)
        return runtime, params

    def _switch(self, arrangement: list[Any], params: list[Any]) -> TorchRuntime:
        runtime = next((own for known, own in self._runtimes if known == arrangement), None)
        runtime = runtime or self._new_runtime(self.param_groups, vars(self)["state"])
        runtime.counts.all[-1] = self._steps_taken()
        runtime.hides_groups = len(self.param_groups) < self._most_groups
        if not runtime.hides_groups:
            runtime.parts.listed = {id(group): i for i, group in enumerate(self.param_groups)}
        runtime.hides_params = len(params) == 1 < len(self._listed)
        others = [pair for pair in self._runtimes[: MAX_RUNTIMES - 1] if pair[1] is not runtime]
        self._use(runtime, [(arrangement, runtime), *others], self.param_groups, vars(self)["state"])
        return runtime

    def _use(
        self, runtime: TorchRuntime, runtimes: list[Any], groups: Any, entries: Any, before: Groups | None = None
    ) -> None:
        earlier, runtime.dicts, runtime.state.entries = self._runtime, groups, entries
        if runtime.options is not self._setup.options:
            runtime.use(self._setup.options)
        self._runtime, self._runtimes, self._is_portable = runtime, runtimes, bool(runtime.devices.portable)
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

    @staticmethod
    def _densifies(group: Mapping[str, Any]) -> bool:
        """Whether a sparse gradient must move the rows that it does not list, too."""
        return False
