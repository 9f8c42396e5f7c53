"""One run of a rule and a peer, step by step on the same gradients, until they differ."""

import contextlib
import functools
import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ...language.extents import Shape
from ...language.rule import Rule, layers_of
from ..optimizer import Optimizer
from .recording import compared, records_of
from .sharing import Sharing

Make = Callable[[list[torch.Tensor]], Any]

MOST_STEPS = 20_000
MOST_EXCUSED = 1e-5  # of an update, as the peer's own rounding
MARGIN = 30  # on the effect of rounding, as one sample of it may be small
_EARLY = 30  # steps on each of which the evaluation weights are compared; after them, on every tenth


class Change(NamedTuple):
    """How one tensor's weights move in a step, or on evaluation."""

    values: np.ndarray
    floor: float  # the error that reading them off the weights may have
    unit: float  # what a difference is relative to


class Mismatch(NamedTuple):
    step: int
    tensor: int
    is_evaluating: bool
    size: float
    ours: np.ndarray
    theirs: np.ndarray
    rounding: float  # how far the peer is from itself with other rounding, if that was tried


@dataclass
class Outcome:
    steps: int = 0
    worst: float = 0.0
    excused: float = 0.0  # the largest difference that was put down to rounding
    moves: bool = False  # the peer's weights
    resolution: float = math.inf  # the least difference that rounding would let show, in what is watched
    mismatch: Mismatch | None = None
    counts: list[int] = field(default_factory=list)  # of the rule's layers, at the end
    updates: list[list[tuple[np.ndarray, np.ndarray]]] = field(default_factory=list)  # the last ones, if kept
    peer: Any = None
    sharing: Any = None
    evaluated: bool = False
    only_rule_evaluates: bool = False


class _Side:
    def __init__(self, weights: list[np.ndarray]) -> None:
        self.params: list[torch.Tensor] = [torch.nn.Parameter(torch.tensor(own, device="cpu")) for own in weights]
        self.optimizer: Any = None

    def weights(self) -> list[np.ndarray]:
        return [param.detach().numpy().copy() for param in self.params]

    def put(self, weights: list[np.ndarray]) -> None:
        for param, own in zip(self.params, weights, strict=True):
            param.detach().numpy()[...] = own

    def change(self, grads: list[np.ndarray]) -> list[Change]:
        for param, grad in zip(self.params, grads, strict=True):
            param.grad = torch.tensor(grad, device="cpu")
        before = self.weights()
        self.step()
        return _changes(before, self.weights())

    def step(self) -> None:
        self.optimizer.step()

    def evaluation(self) -> list[Change]:
        before = self.weights()
        with self.optimizer.evaluating():
            return _changes(before, self.weights())


class _Peer(_Side):
    def __init__(self, weights: list[np.ndarray], trial: "Trial") -> None:
        super().__init__(weights)
        self._trial, self._steps, self.sharing = trial, 0, Sharing(trial.widens)

    def step(self) -> None:
        self._steps += 1
        seed = 2 * self._steps + self._trial.peer_seed
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        with self.sharing:
            if self.optimizer is None:  # only now, as it may draw the noise of the rule's first step when it is made
                self.optimizer = self._made()
            self.optimizer.step()

    def _made(self) -> Any:
        optimizer = self._trial.make(list(self.params))
        if not hasattr(optimizer, "step"):
            raise TypeError(f"make(params) must return a torch optimizer, not {type(optimizer).__name__}.")
        for name, value in self._trial.peer_values.items():
            holders: list[Any] = [*getattr(optimizer, "param_groups", ()), vars(optimizer)]
            for holder in holders:
                if name in holder:
                    holder[name] = value
        getattr(optimizer, "train", lambda: None)()  # the schedule-free ones start in evaluation mode
        return optimizer

    @property
    def evaluates(self) -> bool:
        return all(callable(getattr(self.optimizer, name, None)) for name in ("eval", "train"))

    def evaluation(self) -> list[Change]:
        before = self.weights()
        with self.sharing:
            self.optimizer.eval()
        changes = _changes(before, self.weights())
        with self.sharing:
            self.optimizer.train()
        self.put(before)  # the way back may round
        return changes


@dataclass(frozen=True)
class Trial:
    rule: Rule
    make: Make
    shapes: list[Shape]
    tolerance: float
    steps: int  # at least
    counts: Mapping[int, int] = field(default_factory=dict)  # by depth: it goes on until the layers have run so often
    most_steps: int = MOST_STEPS
    scale: float = 1.0  # of the gradients
    widens: bool = True
    excuses_rounding: bool = False  # a second peer, whose inputs differ in their last bits, shows how much
    # What the experiments change:
    zero_weights: bool = False  # before each step
    same_weights: bool = False  # the rule is given the peer's before each step
    watched: tuple[int, int] = (1, 0)  # from this step, this tensor
    peer_values: Mapping[str, Any] = field(default_factory=dict)
    gradient_seed: int = 0
    rule_seed: int = 0
    peer_seed: int = 0
    kept_from: int | None = None  # the step from which it keeps the updates, and does not stop at a mismatch

    def run(self) -> Outcome:
        with np.errstate(all="ignore"):
            return self._run()

    def _run(self) -> Outcome:
        draws, jitter = np.random.default_rng(self.gradient_seed), np.random.default_rng(2)

        def drawn(scale: float = 1.0) -> list[np.ndarray]:
            return [scale * draws.standard_normal(shape) for shape in self.shapes]

        def jittered(arrays: list[np.ndarray]) -> list[np.ndarray]:
            return [own * (1 + 2.0**-52 * jitter.uniform(-2, 2, own.shape)) for own in arrays]

        # Tiny gradients get tiny weights, whose rounding and decay would otherwise hide them.
        weights, rule = drawn(min(self.scale, 1.0)), compared(self.rule)
        ours, peers = _Side(weights), [_Peer(weights, self) for _ in range(1 + self.excuses_rounding)]
        ours.optimizer, (own, *layers) = Optimizer(ours.params, rule, seed=self.rule_seed), layers_of(rule)
        outcome, roundings = Outcome(sharing=peers[0].sharing), dict[tuple[int, bool], float]()
        drifts = drawn(0.25)  # on noise alone, momentum and step sizes that grow would stay small

        def states() -> Iterator[Mapping[str, Any]]:
            return (ours.optimizer.state[param] for param in ours.params)

        def counts() -> list[int]:
            return [max(int(state.get(f"{layer.prefix}step", 0)) for state in states()) for layer in layers]

        for step in range(1, self.most_steps + 1):
            grads = [self.scale * (drift + noise) for drift, noise in zip(drifts, drawn(), strict=True)]
            for side in (ours, *peers) if self.zero_weights else ():
                side.put([np.zeros(shape) for shape in self.shapes])
            if self.same_weights:
                ours.put(peers[0].weights())
            updates = [ours.change(grads)]
            for peer in peers:
                peer.sharing.offer(functools.partial(records_of, states(), own.prefix, step))
                if peer is not peers[0]:
                    peer.put(jittered(peer.weights()))
                updates.append(peer.change(grads if peer is peers[0] else jittered(grads)))
            outcome.steps, outcome.peer = step, peers[0].optimizer
            outcome.moves = outcome.moves or any(change.unit != 0 for change in updates[1])
            if step >= self.watched[0] and (watched := updates[1][self.watched[1]]).unit:
                outcome.resolution = min(outcome.resolution, watched.floor / watched.unit)
            is_last = step >= self.steps and all(counts()[depth] >= n for depth, n in self.counts.items())
            if self.kept_from is not None:
                if step >= self.kept_from:
                    outcome.updates.append([(a.values, b.values) for a, b in zip(*updates[:2], strict=True)])
            else:
                self._judge(outcome, roundings, updates, False)
                if not outcome.mismatch and peers[0].evaluates and (step <= _EARLY or step % 10 == 0 or is_last):
                    offsets = [side.evaluation() for side in (ours, *peers)]
                    offsets[1] = [
                        a._replace(unit=max(a.unit, b.unit)) for a, b in zip(offsets[1], updates[1], strict=True)
                    ]
                    self._judge(outcome, roundings, offsets, True)
                    outcome.evaluated = True
            if is_last or outcome.mismatch:
                break
        outcome.counts = counts()
        outcome.only_rule_evaluates = not peers[0].evaluates and any(change.unit for change in ours.evaluation())
        return outcome

    def _judge(
        self, outcome: Outcome, roundings: dict[tuple[int, bool], float], sides: list[list[Change]], evaluating: bool
    ) -> None:
        for index, (ours, theirs, *twin) in enumerate(zip(*sides, strict=True)):
            size, key = _difference(ours, theirs), (index, evaluating)
            rounding = roundings[key] = max([roundings.get(key, 0.0), *(_difference(x, theirs) for x in twin)])
            if size <= self.tolerance:
                outcome.worst = max(outcome.worst, size)
            elif size <= min(MARGIN * rounding, MOST_EXCUSED):
                outcome.excused = max(outcome.excused, size)
            elif not outcome.mismatch:
                outcome.mismatch = Mismatch(
                    outcome.steps, index, evaluating, size, ours.values, theirs.values, rounding
                )

    def but(self, **changes: Any) -> "Trial":
        return replace(self, **changes)


def _changes(before: list[np.ndarray], after: list[np.ndarray]) -> list[Change]:
    pairs = [(np.asarray(new - old), old) for old, new in zip(before, after, strict=True)]
    return [Change(change, 2**-50 * _largest(old), _largest(change)) for change, old in pairs]


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0.0))


def _difference(ours: Change, theirs: Change) -> float:
    gap = _largest(ours.values - theirs.values)
    if not math.isfinite(gap):
        return math.inf
    return gap / (theirs.unit or ours.unit) if gap > theirs.floor else 0.0


@contextlib.contextmanager
def borrowed_globals() -> Iterator[None]:
    """A peer's code reads these, and they are as they were after the block."""
    default, python, numpy = torch.get_default_dtype(), random.getstate(), np.random.get_state()
    torch.set_default_dtype(torch.float64)  # torch's NAdam and ASGD keep their scalars in it
    try:
        with torch.random.fork_rng(devices=[]), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.set_default_dtype(default)
        random.setstate(python)
        np.random.set_state(numpy)
