"""The runtime for one arrangement of a torch optimizer's groups. It reads all else from the optimizer on each step."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from ..backends.llvm.runtime import MOST_THREADS
from ..language.rule import Rule, as_rule
from ..rules import clip_by_global_norm
from ..runtime.arrays import GRAD, PARAM, Role
from ..runtime.hyper import Group, hyperparameters_of
from ..runtime.options import Options
from ..runtime.paths import Path
from ..runtime.program import Program
from ..runtime.report import NOTHING_TO_REPORT, Report
from ..runtime.runtime import Runtime
from ..runtime.selection import Selection
from ..runtime.state import fills_of
from ..runtime.step import Step
from ..runtime.tensors import Tensor, whole
from .backward.checks import refuse_totals
from .devices.cpu import as_tensor, unsupported
from .devices.gpu import Devices
from .distributed import zero as zeros
from .distributed.exchange import Links
from .distributed.flattening import Flattening
from .distributed.homes import choose_homes
from .distributed.meshes import is_dtensor, is_elsewhere, local_attribute, local_of
from .distributed.peers import Peers
from .keys import for_one_step, names_of
from .params import Param, kind_of, memory_of, params_in
from .parts import Parts
from .portable.failures import counting_stepped
from .state.counts import new_count
from .state.entries import Entries

Groups = Sequence[dict[str, Any]]

_CUT = "FSDP1, DeepSpeed or Megatron has cut the parameters up, so a report would cover only a part. Use FSDP2."

_grad, _placements = operator.attrgetter("grad"), operator.attrgetter("_spec.placements")


@dataclasses.dataclass
class Setup:
    """What an optimizer was made with, apart from its groups."""

    rule: Rule
    options: Options
    max_grad_norm: float | None
    in_backward: bool = False
    fused: bool = False
    offload: bool = False
    backend: str | None = None
    differentiable: bool = False


class TorchRuntime(Runtime):
    tensors: list[Any]
    state: Entries
    hides_groups = hides_params = False  # whether a trainer shows only some of the groups, or one of many parameters

    def __init__(
        self,
        setup: Setup,
        groups: Groups,
        entries: dict[Any, Any],
        zero: Any,
        earlier: "TorchRuntime | None",
        densifies: Callable[[Mapping[str, Any]], bool],
        first: int = 0,
    ) -> None:
        """`zero` is the `ZeroRedundancyOptimizer` whose part this is, if any. Nothing that is given changes.

        `densifies` says whether a group's sparse gradients are made dense, and `first` is its first parameter's index.
        """
        if not setup.differentiable and any(group.get("differentiable") for group in groups):
            raise ValueError("differentiable holds for the whole optimizer, so a group cannot set it.")
        self.setup, self.dicts, self._densifies, self.in_parts = setup, groups, densifies, setup.in_backward
        self.devices: Devices = (
            earlier.devices if earlier else Devices(setup.offload, setup.backend == "torch", setup.differentiable)
        )
        self.flattening: Flattening = earlier.flattening if earlier else Flattening()
        self.parts: Parts = earlier.parts if earlier else Parts()
        self.captured: dict[tuple[int, str], Any] = {}  # the state that CUDA graphs step
        params, names = params_in(groups), names_of(zero.param_groups if zero else groups, first)
        self.peers = Peers([zero.process_group], True) if zero else Peers.sharing(params)
        group_of = [i for i, group in enumerate(groups) for _ in group["params"]]
        tensors: list[Any] = [self._described(i, names[id(p)].pop(0), group_of[i], p) for i, p in enumerate(params)]
        self.stand_ins = zeros.add_stand_ins(zero, len(groups), tensors, self.devices) if zero else []
        self._gpus = zero and [None if p.is_cpu or unsupported(p) else p.device for p in params_in(zero.param_groups)]
        self._rules = [group.get("rule", setup.rule) for group in groups]
        indices: list[list[int]] = [[] for _ in groups]
        for tensor in tensors:
            indices[tensor.group].append(tensor.index)
        # Traces are kept by a rule's identity, so each rule is wrapped once for all runtimes.
        self._wrapped: dict[Any, Rule] = earlier._wrapped if earlier else {}
        for rule in set(self._rules) - self._wrapped.keys():
            norm = setup.max_grad_norm
            self._wrapped[rule] = as_rule(rule) if norm is None else clip_by_global_norm(rule, max_norm=norm)
        own = [Group(str(i), self._wrapped[rule], indices[i]) for i, rule in enumerate(self._rules)]
        state = Entries(
            tensors,
            own,
            setup.options,
            setup.max_grad_norm is not None,
            self.devices.cpu.matcher,
            earlier and earlier.state.ahead,
        )
        super().__init__(tensors, state, self.devices.cpu, earlier)
        state.entries, self.marks = entries, None
        self._sharded = [i for i, param in enumerate(params) if is_dtensor(param)]
        self._elsewhere = [i for i in self._sharded if is_elsewhere(params[i])]
        self.inner = local_attribute() if self._sharded else None
        self.hyper.read(groups)
        self._connect(params, earlier.tensors if earlier else ())

    def _described(self, index: int, name: str, group: int, param: Any, merged: int = 1) -> Param:
        """One that kernels cannot step is idle, and is refused only once it has a gradient."""
        try:
            if not is_elsewhere(param):
                return Param.of(index, name, group, param, self.devices, self.peers, merged)
        except (TypeError, ValueError):
            pass
        return Param(
            index, name, "float32", (0,), (1,), whole((0,)), self.devices.cpu, group, is_idle=True, kind=kind_of(param)
        )

    def _connect(self, params: list[Any], earlier: Sequence[Param]) -> None:
        """Work out how the tensors' devices and processes work together."""
        tensors = [tensor for tensor in self.tensors if not tensor.is_idle]
        # Totals meet on the first GPU. All ranks must use the same kind of device, so under ZeRO all parameters count.
        places = self._gpus or [None if tensor.device.type == "cpu" else tensor.device for tensor in tensors]
        gpu = next(filter(None, places), None)
        portable = self.devices.portable
        if gpu in portable and gpu.type != "cuda" and None in places and not self.peers:  # it may lack float64
            gpu = None
        hub = (portable.get(gpu) or self.devices.backend_on(gpu)) if gpu else self.devices.cpu
        self._skips_on_gpu = None not in places and not (self.peers and len(set(places)) > 1) and not portable
        if self.peers:
            choose_homes(tensors, params, [group.title for group in self.groups], earlier)
        is_spread = self.peers or len({tensor.backend for tensor in tensors}) > 1
        if self.peers and self.setup.differentiable:
            raise ValueError("differentiable=True needs all parameters whole and in one process.")
        self.links = Links(hub, self.peers) if is_spread else None
        self.asks_others = bool(self.peers)
        self.flattening.check(self, params[: len(self.tensors) - len(self.stand_ins)], {})

    def parameters(self) -> list[Any]:
        return params_in(self.dicts) + self.stand_ins

    def refresh(self, params: list[Any], merged: Mapping[int, int] = {}) -> None:
        """Describe anew the parameters whose dtype, shape or device has changed, or that get other `merged` axes."""
        before, changed = self.tensors.copy(), []
        for old, param in zip(before[: len(before) - len(self.stand_ins)], params, strict=False):
            axes = merged.get(old.index, old.merged)
            if old.is_idle or old.merged != axes or old.kind != kind_of(param):
                new = self._described(old.index, old.name, old.group, param, axes)
                changed += [] if old.is_idle and new.is_idle else [new]
        if changed:
            self.replace(changed)
            self._connect(params, before)

    def describe(self, index: int, param: Any) -> Tensor:
        tensor = self.tensors[index]
        if tensor.shard.owner and (tensor.is_idle or tensor.kind != kind_of(param)):
            self.refresh(self.parameters())
            if (tensor := self.tensors[index]).is_idle:
                Param.of(index, tensor.name, tensor.group, param, self.devices, self.peers)  # says why
        return tensor

    def convert(self, tensor: Any, role: Role, array: Any) -> Any:
        if isinstance(array, np.ndarray) and not tensor.backend.has_kernels:  # a hyperparameter
            return as_tensor(np.array(array))
        if not isinstance(array, torch.Tensor):
            return array
        if role is GRAD:
            return tensor.gradient(array, array.is_sparse and self._densifies(self.dicts[tensor.group]), self.lags)
        if role is not PARAM:
            return local_of(array)
        memory = memory_of(array, tensor.merged)
        tensor.strides = memory.stride()  # which new state follows
        return memory

    def check_paths(self, step: Step, paths: Mapping[Any, Path]) -> None:
        for tensor, path in paths.items():
            if tensor.is_complex and path.trace.shaped:
                raise TypeError(
                    f'{path.title} works on whole matrices of real numbers, but "{tensor.name}" is complex. '
                    "Give it an element-wise rule. Nothing was updated."
                )
            for name, shape in path.trace.inputs.items():
                if shape is not None:
                    at = step.settings.inputs.index(name) * len(self.tensors) + tensor.index
                    tensor.check_broadcast(name, step.settings.arrays[at])
        if self.setup.in_backward:
            refuse_totals(paths.values())
        self.flattening.check(self, step.params[: len(self.tensors) - len(self.stand_ins)], paths)

    def read_counts(self, params: list[Any]) -> None:
        """Read the counts of all tensors. An optimizer that has not stepped goes on from the state it was given."""
        self.settle()
        self.state.read_counts(params, self.counts, range(len(self.tensors)))
        if not self.counts.words[-1] and self.counts.all.any():
            self.counts.all[-1] = self.counts.all.max()
            names = (name for own in self.state.entries.values() if isinstance(own, dict) for name in own)
            if (options := self.options.resuming(self.options.record, names)).rounding != self.options.rounding:
                self.setup.options = options
                self.use(options)

    def start_state(self) -> None:
        """Give each trainable parameter that has no state that of its first step, and counts of 0."""
        step = self.look_ahead()
        trained = [t for t in self.tensors if not t.is_idle and step.params[t.index].requires_grad]
        paths = self.paths_of(step, [t for t in trained if not self.state.of(step.params, t)])
        for tensor, stores in self.started(step, paths).items() if paths else ():
            if stores:
                self.state.dict_of(step.params, tensor).update(
                    {name: new_count(0) for name in self.state.count_names[tensor.index]}
                )
                self.state.keep(step, tensor, stores)
            fills = fills_of(paths[tensor], tensor, step)
            for name, store in stores.items():
                if store.filled is not None:
                    self.state.note_unused(store, fills.get(name, store.filled))

    def step(self, params: list[Any], overrides: Mapping[str, Any], scale: Any = None, skip: Any = None) -> Report:
        """Take a whole step. `scale` and `skip` are a `GradScaler`'s."""
        self.devices.cpu.team.threads = min(torch.get_num_threads(), MOST_THREADS)
        grads, entries, settings, steps = list(map(_grad, params)), self.state.entries, self.hyper.settings, None
        if overrides:
            known = {name for rule in self._rules for name in hyperparameters_of(rule)}
            overrides = for_one_step(overrides, known, {t.name: p for t, p in zip(self.tensors, params, strict=False)})
            settings = self.hyper.read(self.hyper.changed(overrides), keep=False)
        if self.peers or self.inner:
            params, grads = self.with_others(params, grads)
        is_part = bool(params) and (self.hides_groups or self.hides_params or self.flattening.is_cut)
        if entries and (not self.counts.words[-1] or (is_part and settings.varies)):
            self.read_counts(params)
        part = id(self.dicts[0] if self.hides_groups else params[0]) if is_part else None
        if part and self.parts.continues(part, self.hides_groups, self._is_one_behind()):
            steps = self.counts.words[-1] - 1
        if skip is not None:
            skip = bool(skip) if not self._skips_on_gpu else skip.clone() if self.peers else skip
        step = self.begin(params, settings, 1.0 if scale is None else scale, skip, steps)
        self.apply(step, grads)
        if not step.skipped:
            torch.autograd.graph.increment_version(step.stepped)  # autograd must see that what it saved is gone
            self.parts.last = part
        if self.links or self.inner:
            self.after_others(step)
        report = self.end(step) if step.totals or step.skipped or step.verdicts else NOTHING_TO_REPORT
        return report.without_totals(_CUT) if self.flattening.is_cut else report

    def _is_one_behind(self) -> bool:
        return bool(self.counts.by_tensor.max() == self.counts.words[-1] - 1)

    def take_part(self, step: Step, grads: list[Any], ends: bool) -> None:
        """Apply some of a step's gradients."""
        self.devices.cpu.team.threads = min(torch.get_num_threads(), MOST_THREADS)
        self.apply(step, self.with_others(step.params, grads)[1] if self.inner else grads, ends)
        torch.autograd.graph.increment_version(step.stepped)
        self.after_others(step)

    def with_others(self, params: list[Any], grads: list[Any]) -> tuple[list[Any], list[Any]]:
        """Do what other ranks take part in before a step. Returns the parameters and gradients, with any stand-ins."""
        if self.stand_ins:
            zeros.catch_up(self, params + self.stand_ins)
        for i in self._elsewhere:
            grads[i] = None
        present = list(
            itertools.compress(
                self._sharded, map(operator.is_not, map(grads.__getitem__, self._sharded), itertools.repeat(None))
            )
        )
        given, wanted = (list(map(_placements, map(own.__getitem__, present))) for own in (grads, params))
        if given != wanted:  # as with the partial sums that tensor parallelism leaves
            misplaced = list(itertools.compress(present, map(operator.ne, given, wanted)))
            if self.peers:
                self.peers.agree_before_step(["redistribute", misplaced])
            for i in (i for i in misplaced if not self.tensors[i].is_idle):
                grads[i] = grads[i].redistribute(params[i].device_mesh, params[i].placements)
        return params + self.stand_ins, grads + self.stand_ins

    def after_others(self, step: Step) -> None:
        if step.skipped or not self.latest:
            return
        if self.inner:
            torch.autograd.graph.increment_version(
                list(map(getattr, step.stepped, itertools.repeat(self.inner), step.stepped))
            )
        for key, (i, _) in self.latest.program.writers.items():
            self.state.link(step.params, key, writer=self.latest.tensors[i])

    def running(self, step: Step, selection: Selection, given: list[Any]) -> AbstractContextManager[None]:
        block = super().running(step, selection, given)
        return counting_stepped(self, step, selection, block) if selection.program.evaluations else block

    def agree(self, step: Step, program: Program) -> bool:
        assert self.peers and isinstance(self.links, Links)
        goes_on = self.peers.vote([step.skip is None, *self.links.outline(program)], skips=step.skipped)
        if goes_on and step.skip:
            self.peers.all_reduce(step.skip.array, "max")
        return goes_on
