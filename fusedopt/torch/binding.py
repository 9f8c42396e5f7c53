"""A runtime for an optimizer's parameter groups as they are now. When they change, it is replaced."""

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import inspection
from ..compiler.shard import Shard
from ..inspection.words import MOST_ITEMS, Verdict, paragraphs, section, some
from ..language.containers import builtin
from ..language.rule import Rule, as_rule, layers_of, title_of
from ..rules import clip_by_global_norm
from ..runtime.batches import Transfer
from ..runtime.hyper import Group, hyperparameters_of
from ..runtime.options import Options
from ..runtime.paths import Path
from ..runtime.program import Combine, Exchange, Program
from ..runtime.replays import refusal
from ..runtime.report import Report
from ..runtime.runtime import Runtime
from ..runtime.tensors import Tensor
from .backend import unsupported
from .backward import Backward
from .devices import Devices
from .distributed import Disagreement, Peers
from .exchange import Combination
from .flattening import Flattening
from .homes import Homes, choose_homes
from .keys import for_one_step
from .members import Idle, Member, kind_of
from .meshes import is_dtensor, is_elsewhere, local_of
from .mirror import Mirror
from .storage import options_for

Groups = Sequence[dict[str, Any]]

SKIPPED = Report({}, True)

_grad = operator.attrgetter("grad")


@dataclass
class Setup:
    """What an optimizer was made with, apart from its groups. Pickles hold it, so a new field needs a default."""

    rule: Rule
    options: Options
    max_grad_norm: float | None
    merged: dict[Any, int] = field(default_factory=dict)  # parameters whose first axes kernels see as one
    in_backward: bool = False
    fused: bool = False
    offload: bool = False


class Outdated(Exception):
    """A parameter that has a gradient is of another kind than the binding was made for. Nothing has been written."""


class Binding:
    """It is the runtime's `Framework`."""

    def __init__(
        self,
        setup: Setup,
        groups: Groups,
        state: dict[Any, Any],
        zero: Any,
        earlier: "Binding | None",
        densifies: Callable[[Mapping[str, Any]], bool],
        first: int = 0,
    ) -> None:
        """`zero` is the `ZeroRedundancyOptimizer` whose part this is, if any. Nothing that is given changes.

        `densifies` says whether a group's sparse gradients are made dense, and `first` is its first parameter's index.
        """
        self._groups, self._densifies = groups, densifies
        self._listed = [list(group["params"]) for group in groups]
        self._rules = [group.get("rule") for group in groups]
        self.devices: Devices = earlier.devices if earlier else Devices(setup.offload)
        names = _names(zero.param_groups if zero else groups, first)
        self.peers = Peers([zero.process_group], True) if zero else Peers.sharing(itertools.chain(*self._listed))
        self.members: list[Member] = []
        self.idle: list[Idle] = []
        for group, params in enumerate(self._listed):
            for param in params:
                name, merged = names[id(param)].pop(0), setup.merged.get(param, 1) if setup.merged else 1
                if is_elsewhere(param):
                    continue
                try:
                    self.members.append(Member(len(self.members), name, param, group, self.devices, self.peers, merged))
                except (TypeError, ValueError):
                    if param.grad is not None:
                        raise
                    self.idle.append(Idle(name, param, group, kind_of(param)))
        self.unusual = [member for member in self.members if not member.is_plain]
        self._params = [member.param for member in self.members]
        before = earlier.members if earlier and earlier.mirror.entries is state else ()
        was = {id(member.param): member.tensor.dtype for member in before}
        cast = {m.name for m in self.members if was.get(id(m.param), m.tensor.dtype) != m.tensor.dtype}
        options = options_for(setup.options, {member.name: member.param for member in self.members}, state, cast)
        self._start_runtime(setup, options, zero, earlier)
        self.flattening: Flattening = earlier.flattening if earlier else Flattening()
        self.flattening.check(self.runtime, self._params, {})
        self.mirror: Mirror = Mirror(self.runtime, self.members, state, setup.max_grad_norm is not None)
        self._starting: list[int] = []  # the tensors whose state the latest step may have brought into use
        self._stepped: tuple[Program | None, list[torch.Tensor]] = None, []  # and the parameters that it writes

    def _start_runtime(self, setup: Setup, options: Options, zero: Any, earlier: "Binding | None") -> None:
        tensors, arrays = [member.tensor for member in self.members], [member.memory() for member in self.members]
        # A rank that has nothing to step in a group still joins its reductions, through an empty stand-in.
        for i, group in enumerate(zero.param_groups[: len(self._groups)] if zero else ()):
            for param in group["params"][:1]:
                shape = tuple(param.shape) or (1,)
                device = "cpu" if unsupported(param) else param.device
                arrays.append(empty := torch.empty((0, *shape[1:]), dtype=torch.float32, device=device))
                shard = Shard(shape, (0,) * len(shape), (), owner=False, is_home=False)
                layout = "float32", (0, *shape[1:]), empty.stride(), shard
                tensors.append(Tensor(len(tensors), f"<{len(tensors)}>", *layout, self.devices.backend_of(empty), i))
        # Totals meet on the first GPU. All ranks must use the same kind of device, so under ZeRO all parameters count.
        everyones = [param for group in zero.param_groups for param in group["params"]] if zero else arrays
        gpu = next((param for param in everyones if param.is_cuda and not unsupported(param)), None)
        self._hub = self.devices.cpu if gpu is None else self.devices.backend_of(gpu)
        is_spread = self.peers or any(tensor.backend is not self._hub for tensor in tensors)
        places = {param.device for param in everyones}
        self._is_mixed = gpu is not None and any(at.type != "cuda" for at in places)
        # The GPUs on which a flag can skip a step unseen by the host. Ranks share it through the hub.
        self.deciders = set() if gpu is None or self._is_mixed or (self.peers and len(places) > 1) else places
        self._skip: torch.Tensor | None = None  # that flag, in the step that is being taken
        self.combine: Combine | None = functools.partial(Combination, self._hub, self.peers) if is_spread else None
        self._stand_ins, self._has_caught_up = arrays[len(self.members) :], False
        rules = [as_rule(group.get("rule", setup.rule)) for group in self._groups]
        if self.peers:
            choose_homes(self.members, [title_of(layers_of(own)) for own in rules], earlier.members if earlier else ())
        self.transfer = Homes(self.members).prepare
        self.defaults = list(map(hyperparameters_of, rules))
        self._followed: list[dict[str, Any]] = [{} for _ in rules]  # the values that the runtime has
        self._followed = list(map(self._changes, self._groups, self.defaults, self._followed))
        if setup.max_grad_norm is not None:
            rules = [clip_by_global_norm(rule, max_norm=setup.max_grad_norm) for rule in rules]
        groups = [
            Group(str(i), rule, [], given) for i, (rule, given) in enumerate(zip(rules, self._followed, strict=True))
        ]
        for tensor in tensors:
            groups[tensor.group].tensors.append(tensor)
        for idle in self.idle:
            groups[idle.group].absent.append(idle.name)
        # Through a proxy, so that dropping the optimizer frees its state at once.
        self.runtime: Runtime = Runtime(
            tensors[0].backend if tensors else self._hub,
            arrays,
            tensors,
            groups,
            options,
            weakref.proxy(self),
            earlier.runtime if earlier else None,
        )

    def holds(self, groups: Groups) -> bool:
        """Whether the groups still have the same rules and parameters."""
        if len(groups) != len(self._listed):
            return False
        for group, params, rule in zip(groups, self._listed, self._rules, strict=True):
            now = group["params"]
            if len(now) != len(params) or group.get("rule") is not rule or not all(map(operator.is_, now, params)):
                return False
        return True

    def has_same_kinds(self) -> bool:
        """Whether the parameters still have their dtypes, shapes, devices and placements."""
        everyone: list[Member | Idle] = [*self.members, *self.idle]
        return all(kind_of(each.param) == each.kind for each in everyone)

    def follow(self, groups: Groups) -> None:
        """Take up the hyperparameters, which schedulers replace or write in place, and torch's number of threads."""
        self._groups, self.devices.cpu.threads = groups, torch.get_num_threads()
        changes = list(map(self._changes, groups, self.defaults, self._followed))
        if any(changes):
            self.runtime.hyper.set_by_group(
                {g: own for g, own in zip(self.runtime.groups, changes, strict=True) if own}
            )
            for followed, own in zip(self._followed, changes, strict=True):
                followed |= own

    @staticmethod
    def _changes(group: Mapping[str, Any], defaults: dict[str, Any], followed: dict[str, Any]) -> dict[str, Any]:
        if group.get("differentiable"):
            raise ValueError(DIFFERENTIABLE)
        changes: dict[str, Any] = {}
        for name, default in defaults.items():
            value, before = group.get(name, default), followed.get(name, changes)
            if value is not before and not _same(value := _plain(builtin(value, default)), before):
                changes[name] = value
        return changes

    def find_memory(self) -> None:
        """The runtime holds plain parameters themselves. Of the others it holds views, which do not follow a swap."""
        for member in self.unusual:
            self.runtime.params[member.tensor.index] = member.memory()

    def gradients(self) -> list[Any]:
        return list(map(_grad, self._params))

    def settle(self) -> None:
        """Before anyone looks at `optimizer.state`."""
        self.mirror.settle()
        self.devices.wait_for_offloaded()

    def step(self, scale: Any, skip: Any, shows: bool, hyper: Mapping[str, Any], part: Backward | None) -> Report:
        """With `shows`, state that comes into use is put in `optimizer.state` at once. May raise `Outdated`.

        `scale` and `skip` are a `GradScaler`'s. `skip` is None unless the step can be skipped on the device.
        """
        if self._is_mixed and any(backend.is_capturing() for backend in self.devices.cuda.values()):
            raise refusal("its parameters are not all on one CUDA device.")
        self._skip = skip.clone() if skip is not None and self.peers else skip
        grads = part.gradients(self._params) if part else self.gradients()
        if self.idle and any(idle.param.grad is not None for idle in self.idle):
            raise Outdated
        if hyper:
            hyper = _plain(
                for_one_step(hyper, {name for own in self.defaults for name in own}, [*self.members, *self.idle])
            )
        if self.unusual and not self._convert_unusual(grads):
            return SKIPPED
        if self.peers and self._stand_ins:
            with contextlib.suppress(Disagreement):
                if self._has_caught_up:
                    return self._step(grads, scale, shows, hyper, part)
                if not self.peers.vote(["catch up"]):
                    return SKIPPED
            # After a load or a new group, a rank may lack what others know from the tensors that they step.
            progress = self.peers.gather(self.mirror.progress())
            self.peers.has_voted = False
            self.mirror.catch_up(progress)
            self._has_caught_up = True
        return self._step(grads, scale, shows, hyper, part)

    def _convert_unusual(self, grads: list[Any]) -> bool:
        """Make them real, local and dense. Returns whether the step goes on."""
        members = [member for member in self.unusual if grads[member.tensor.index] is not None]
        if any(kind_of(member.param) != member.kind for member in members):
            raise Outdated
        if self.peers and (misplaced := [m.tensor.index for m in members if m.is_misplaced(m.param.grad)]):
            if not self.peers.vote(["redistribute", misplaced]):
                return False
            self.peers.has_voted = False
        for member in members:
            i = member.tensor.index
            grads[i], self.runtime.params[i] = self._gradient(member, grads[i]), member.memory()
        return True

    def _gradient(self, member: Member, grad: Any) -> Any:
        return member.gradient(grad, self._densifies(self._groups[member.tensor.group]))

    def _step(self, grads: list[Any], scale: Any, shows: bool, hyper: Mapping[str, Any], part: Any) -> Report:
        try:
            runtime, skip = self.runtime, self._skip
            report = part.apply(runtime, grads) if part else runtime.step(grads + self._stand_ins, scale, hyper, skip)
        finally:
            self.mirror.follow_counts()
            if shows and self._starting:
                self.mirror.show(members=[self.members[i] for i in self._starting if i < len(self.members)])
        if not report.was_skipped_on_host:  # autograd must see that what it saved is gone
            if self._stepped[0] is not (latest := self.runtime.latest) and latest:
                count = len(self._params)  # stand-ins come after them
                self._stepped = latest, [self._params[i] for i in latest.scalars.indices if i < count]
            views = [self.runtime.params[m.tensor.index] for m in self.unusual if grads[m.tensor.index] is not None]
            torch.autograd.graph.increment_version(self._stepped[1] + views if views else self._stepped[1])
        return report.without_totals() if self.flattening.is_cut else report

    def diagnose(self) -> Any:
        self.settle()
        pairs = zip(self.members, self.gradients(), strict=True)
        grads = [grad if grad is None else self._gradient(member, grad) for member, grad in pairs]
        present = [member.tensor for member, grad in zip(self.members, grads, strict=True) if grad is not None]
        self.mirror.load(self.runtime.paths_of(self.runtime.look_ahead(), present))
        names = _names(self._groups, 0)
        # A frozen `Parameter` is meant to have none. A bare tensor that needs none is most likely a detached view.
        idle = [p for p in itertools.chain(*self._listed) if p.grad is None]
        lost = [names[id(p)][0] for p in idle if p.requires_grad or not isinstance(p, torch.nn.Parameter)]
        found = inspection.diagnose(self.runtime, grads + [None] * len(self._stand_ins))
        title = "Parameters that have no gradient, as when they are unused or are detached views:"
        block = section(title, some([[f'"{name}"'] for name in lost], 4 * MOST_ITEMS))
        return Verdict(paragraphs([] if found.ok else [found], block), ok=False) if lost else found

    def convert(self, arrays: list[Any], places: list[int]) -> None:
        for role, i in (divmod(place, len(self.runtime.tensors)) for place in places):
            if role < 2 and i < len(self.members) and (member := self.members[i]).is_plain:
                if role and kind_of(member.param) != member.kind:
                    raise Outdated
                if not role and (arrays[i].is_sparse or arrays[i].is_neg()):
                    arrays[i] = self._gradient(member, arrays[i])

    def load_state(self, paths: Mapping[Tensor, Path]) -> None:
        for member in (member for member in self.unusual if member.param.is_complex() and member.tensor in paths):
            if (path := paths[member.tensor]).trace.shaped:
                raise TypeError(
                    f'{path.title} works on whole matrices of real numbers, but "{member.name}" is complex. '
                    "Give it an element-wise rule. Nothing was updated."
                )
        self.flattening.check(self.runtime, self._params, paths)
        self.mirror.load(paths)

    def agree(self, program: Program) -> bool:
        self._starting = [entry.index for entry in program.unstarted]
        if not (peers := self.peers):
            return True
        exchanges = (each.totals for each in program.instructions if isinstance(each, Exchange))
        transfers = [each.outline for each in program.instructions if isinstance(each, Transfer)]
        outlines = [[self._hub.name, *map(peers.outline, totals)] for totals in exchanges]
        goes_on = peers.vote([self._skip is None, *outlines, *transfers])
        if goes_on and self._skip is not None:
            peers.all_reduce(self._skip, "max")
        return goes_on


DIFFERENTIABLE = (
    "differentiable=True is not supported: fusedopt.torch steps tensors in place, outside autograd. "
    "Leave it out, or use torch.optim."
)


def _plain(value: Any) -> Any:
    """What cannot change in place: a tensor of one element is its number. A larger one is an input, and is held.

    So is a number on a GPU, which kernels read there.
    """
    if isinstance(value, tuple | list):
        items = tuple(map(_plain, value))
        return value if type(value) is tuple and all(map(operator.is_, items, value)) else items
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if is_dtensor(value) and value.numel() != 1:
        return local_of(value)
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        return value
    if value.is_cuda and value.is_floating_point() and not is_dtensor(value):
        return value.detach().view(())
    return value.item()


def _same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return list(a) == list(b) and all(map(_same, a.values(), b.values()))
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, torch.Tensor) and not a.ndim and not b.ndim:
        return a.data_ptr() == b.data_ptr() and a.dtype == b.dtype
    return a is b or (isinstance(a, int | float | str) and a == b)


def _names(groups: Groups, first: int) -> dict[int, list[str]]:
    """For each parameter, a name of its own each time that it is listed: the user's, or its index in a checkpoint."""
    names: dict[int, list[str]] = {}
    taken: set[str] = set()
    for group in groups:
        given = group.get("param_names", ())
        for i, param in enumerate(group["params"]):
            name = str(given[i] if len(given) == len(group["params"]) else first + len(taken))
            while name in taken:
                name += f"#{len(taken)}"
            taken.add(name)
            names.setdefault(id(param), []).append(name)
    return names
