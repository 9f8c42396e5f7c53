"""An engine for an optimizer's parameter groups as they are now. When they change, it is replaced."""

import contextlib
import itertools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..backends.protocol import Unusable
from ..language.rule import Rule, as_rule
from ..rules import clip_by_global_norm
from ..runtime.engine import Engine, Step
from ..runtime.feed import Feed
from ..runtime.hyper import Group
from ..runtime.options import Options
from ..runtime.report import Report
from ..runtime.tensors import Shard, Tensor
from .backend import TorchBackend
from .distributed import Disagreement, Peers, is_dtensor, local_of
from .members import Member, kind_of
from .mirror import Mirror

Groups = Sequence[dict[str, Any]]

SKIPPED = Report({}, True)

_grad = operator.attrgetter("grad")


@dataclass
class Setup:
    """What an optimizer was made with, apart from its groups."""

    rule: Rule
    options: Options
    max_grad_norm: float | None
    merged: dict[Any, int] = field(default_factory=dict)  # parameters whose first axes kernels see as one


class _Engine(Engine):
    peers: Peers | None = None

    def _take(self, step: Step, feed: Feed, arrays: list[Any]) -> Report:
        """Comes after all that can fail and before any write, which is when the ranks must agree."""
        if self.peers:
            calls: list[Any] = step.program.reading + step.program.writing
            exchanges = [call.args for call in calls if getattr(call, "func", None) == self.peers.combine]
            if not self.peers.vote([(kind, list(map(len, totals))) for kind, totals in exchanges]):
                return SKIPPED
        return super()._take(step, feed, arrays)


class Binding:
    def __init__(
        self, setup: Setup, groups: Groups, state: dict[Any, Any], zero: Any, earlier: "Binding | None"
    ) -> None:
        """`zero` is the `ZeroRedundancyOptimizer` whose part this is, if any. Nothing that is given changes."""
        self._listed = [list(group["params"]) for group in groups]
        self._rules = [group.get("rule") for group in groups]
        names = _names(zero.param_groups if zero else groups)
        try:
            self.peers = Peers(zero.process_group) if zero else Peers.sharing(itertools.chain(*self._listed))
        except Unusable as error:
            raise error.kind(f"a parameter {error}") from None
        owner = bool(zero) or not self.peers or self.peers.is_first
        self.members: list[Member] = []
        self.homes: list[int] = []  # the group of each member
        for home, params in enumerate(self._listed):
            # torch lets frozen integer parameters through, as they can have no gradient.
            for param in (p for p in params if p.is_floating_point() or p.is_complex() or p.grad is not None):
                name = names[id(param)].pop(0)
                self.members.append(Member(len(self.members), name, param, owner, setup.merged.get(param, 1)))
                self.homes.append(home)
        self._params = [member.param for member in self.members]
        self._unusual = [i for i, member in enumerate(self.members) if not member.is_plain]
        self._start_engine(setup, groups, zero, earlier)
        self.is_plain = not (self._unusual or self.peers)  # whether the engine can take all tensors as they are
        self.mirror = self.engine.state = Mirror(self.engine, self.members, state, setup.max_grad_norm is not None)
        self._shown_steps: weakref.WeakSet[Step] = weakref.WeakSet()
        self._stepped: tuple[Step | None, list[torch.Tensor]] = None, []  # a step, and the parameters that it writes

    def _start_engine(self, setup: Setup, groups: Groups, zero: Any, earlier: "Binding | None") -> None:
        tensors, arrays = [member.tensor for member in self.members], [member.memory() for member in self.members]
        by_group: list[list[Tensor]] = [[] for _ in groups]
        for home, tensor in zip(self.homes, tensors, strict=True):
            by_group[home].append(tensor)
        # A rank that has nothing to step in a group still joins its reductions, through an empty stand-in.
        for own, group in zip(by_group, zero.param_groups if zero else (), strict=False):
            for param in group["params"][:1]:
                shape = tuple(param.shape) or (1,)
                arrays.append(empty := torch.empty((0, *shape[1:]), dtype=torch.float32, device="cpu"))
                shard = Shard(shape, (0,) * len(shape), (), False)
                own.append(Tensor(len(tensors), f"<{len(tensors)}>", "float32", (0, *shape[1:]), empty.stride(), shard))
                tensors.append(own[-1])
        self._stand_ins = arrays[len(self.members) :]
        self._has_caught_up = False
        self._hyper: list[_Hyper] = []
        for i, (group, own) in enumerate(zip(groups, by_group, strict=True)):
            rule = as_rule(group.get("rule", setup.rule))
            whole = rule if setup.max_grad_norm is None else clip_by_global_norm(rule, max_norm=setup.max_grad_norm)
            hyper = _Hyper(Group(str(i), whole, own), setup.max_grad_norm is not None)
            hyper.group.given.update(hyper.changes(group))
            hyper.accept()
            if earlier and i < len(earlier._rules) and earlier._rules[i] is self._rules[i]:
                hyper.group.functions = earlier._hyper[i].group.functions  # with the values that they captured then
            self._hyper.append(hyper)
        self._backend, combine = TorchBackend(), self.peers.combine if self.peers else None
        self.engine = _Engine(self._backend, arrays, tensors, [h.group for h in self._hyper], setup.options, combine)
        self.engine.peers = self.peers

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
        """Whether the parameters still have their dtypes, shapes and placements."""
        return all(kind_of(member.param) == member.kind for member in self.members)

    def follow(self, groups: Groups) -> None:
        """Take up what may change between any two steps."""
        for hyper, group in zip(self._hyper, groups, strict=True):
            if changes := hyper.changes(group):
                self.engine.hyper.set_by_group({hyper.group: changes})
                hyper.accept()
        self.find_memory()
        self._backend.threads = torch.get_num_threads()

    def find_memory(self) -> None:
        """The engine holds plain parameters themselves. Of the others it holds views, which do not follow a swap."""
        for i in self._unusual:
            self.engine.params[i] = self.members[i].memory()

    def gradients(self) -> list[Any]:
        return list(map(_grad, self._params))

    def convert_and_step(self, densifies: Callable[[int], bool], scale: float, shows: bool) -> Report:
        """`densifies` says, of a group's index, whether its sparse gradients are made dense."""
        grads = self.gradients()
        if self.peers and (misplaced := [m.tensor.index for m in self.members if m.is_misplaced(m.param.grad)]):
            if not self.peers.vote([("redistribute", misplaced)]):
                return SKIPPED
            self.peers.has_voted = False
        for i, (member, grad) in enumerate(zip(self.members, grads, strict=True)):
            if grad is not None and (grad.is_sparse or not member.is_plain):
                grads[i], self.is_plain = member.gradient(grad, densifies(self.homes[i])), False
        if self.peers and self._stand_ins:
            with contextlib.suppress(Disagreement):
                if self._has_caught_up:
                    return self.step(grads, scale, shows)
                if not self.peers.vote([("catch up", ())]):
                    return SKIPPED
            # After a load or a new group, a rank may lack what others know from the tensors that they step.
            progress = self.peers.gather(self.mirror.progress())
            self.peers.has_voted = False
            self.mirror.catch_up(progress)
            self._has_caught_up = True
        return self.step(grads, scale, shows)

    def step(self, grads: list[Any], scale: float, shows: bool) -> Report:
        """With `shows`, state that comes into use is put in `optimizer.state` at once."""
        try:
            report = self.engine.step(grads + self._stand_ins, scale)
        finally:
            self.mirror.show_counts()
            latest = self.engine.latest
            if shows and latest and latest not in self._shown_steps:  # only a program's first step brings any
                self.mirror.show()
                self._shown_steps.add(latest)
        if not report.skipped:  # autograd must see that what it saved is gone
            if self._stepped[0] is not latest:
                self._stepped = latest, [p for p, grad in zip(self._params, grads, strict=False) if grad is not None]
            views = [self.engine.params[i] for i in self._unusual if grads[i] is not None]
            torch.autograd.graph.increment_version(self._stepped[1] + views if views else self._stepped[1])
        return report


class _Hyper:
    """Reads a parameter group's hyperparameters, which schedulers replace or write in place."""

    def __init__(self, group: Group, is_clipped: bool) -> None:
        self.group = group
        layers = group.layers[is_clipped:]
        self._defaults = {layer.prefix + name: value for layer in layers for name, value in layer.hyper.items()}
        self._accepted: dict[str, Any] = {}
        self._read: dict[str, Any] = {}

    def changes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if given.get("differentiable"):
            raise ValueError(DIFFERENTIABLE)
        self._read = changes = {}
        for name, default in self._defaults.items():
            value, before = given.get(name, default), self._accepted.get(name, self)
            if value is not before and not _same(value := _plain(value), before):
                changes[name] = value
        return changes

    def accept(self) -> None:
        self._accepted |= self._read


DIFFERENTIABLE = (
    "differentiable=True is not supported: fusedopt.torch steps CPU tensors in place, outside autograd. "
    "Leave it out, or use torch.optim."
)


def _plain(value: Any) -> Any:
    """What cannot change in place: a tensor of one element is its number. A larger one is an input, and is held."""
    if isinstance(value, tuple | list):
        items = tuple(map(_plain, value))
        return value if type(value) is tuple and all(map(operator.is_, items, value)) else items
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if is_dtensor(value) and value.numel() != 1:
        return local_of(value)
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def _same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return list(a) == list(b) and all(map(_same, a.values(), b.values()))
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b or (isinstance(a, int | float | str) and a == b)


def _names(groups: Groups) -> dict[int, list[str]]:
    """For each parameter, a name of its own each time that it is listed: the user's, or its index in a checkpoint."""
    names: dict[int, list[str]] = {}
    taken: set[str] = set()
    for group in groups:
        given = group.get("param_names", ())
        for i, param in enumerate(group["params"]):
            name = str(given[i] if len(given) == len(group["params"]) else len(taken))
            while name in taken:
                name += f"#{len(taken)}"
            taken.add(name)
            names.setdefault(id(param), []).append(name)
    return names
