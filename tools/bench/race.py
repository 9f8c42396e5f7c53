"""Times optimizers in turns, once their results agree, and states the outcome as figures."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

OURS = "fusedopt"
CHECKED_STEPS = 3
SAMPLE = 4096  # values compared from each tensor
TURN = 0.01  # seconds: quick steps are timed in batches of about this long
REST = 0.01  # before each turn, so that the last entrant's threads have stopped spinning


@dataclass
class Entrant:
    step: Callable[[], object]
    weights: Callable[[], Sequence[Any]] | None = None  # None if it is not meant to give our results
    traffic: float = 0  # bytes moved in a step
    refresh: Callable[[], object] = tuple  # puts back gradients that a step overwrites
    prepare: Callable[[], object] | None = None  # runs before every step, and is not timed


@dataclass
class Figure:
    """One comparison. The ratio is theirs over ours, so above 1 is always good."""

    work: str
    against: str
    ours: float | None
    theirs: float | None
    goal: float | None = None
    unit: str = "ms"
    note: str = ""
    gigabytes_per_second: float | None = None
    ratio: float | None = field(init=False)
    verdict: str = field(init=False)

    def __post_init__(self) -> None:
        self.ratio = None if self.ours is None or self.theirs is None else self.theirs / max(self.ours, 1e-9)
        if self.ratio is None:
            self.verdict = "cannot run"
        else:
            self.verdict = "" if self.goal is None else "met" if self.ratio >= self.goal else "missed"


@dataclass
class Outcome:
    work: str
    milliseconds: dict[str, float]
    absent: dict[str, str]  # why each could not run
    traffic: float

    def figure(self, against: str, goal: float | None = None) -> Figure:
        ours = self.milliseconds[OURS]
        speed = self.traffic / ours / 1e6 if self.traffic else None
        theirs, note = self.milliseconds.get(against), self.absent.get(against, "")
        return Figure(self.work, against, ours, theirs, goal, note=note, gigabytes_per_second=speed)

    def figures(self, goals: Mapping[str, float], otherwise: float | None = None) -> Iterator[Figure]:
        for name in (name for name in [*self.milliseconds, *self.absent] if name != OURS):
            yield self.figure(name, goals.get(name, otherwise))


def race(
    work: str, makers: Mapping[str, Callable[[], Entrant]], seconds: float = 3.0, tolerance: float = 2e-3
) -> Outcome:
    """Ours comes first. `tolerance` is for the distance between two results, over the distance that ours moved."""
    entrants, absent, moves = {}, {}, {}
    for name, make in makers.items():
        try:
            entrant = make()
            start = _sample(entrant)
            for _ in range(CHECKED_STEPS):
                entrant.refresh()
                _timed(entrant.step, 1, entrant.prepare)
        except Exception as error:
            if name == OURS:
                raise
            absent[name] = f"{type(error).__name__}: {error}".splitlines()[0][:100]
            continue
        entrants[name], moves[name] = entrant, _sample(entrant) - start
        if entrant.weights:
            distance = np.linalg.norm(moves[name] - moves[OURS]) / np.linalg.norm(moves[OURS])
            if not distance <= tolerance:
                raise AssertionError(f"{work}: the results of {name} are {distance:.2g} from ours")
    prepares = {name: entrant.prepare for name, entrant in entrants.items() if entrant.prepare}
    times = in_turns({name: entrant.step for name, entrant in entrants.items()}, seconds, prepares)
    return Outcome(work, times, absent, entrants[OURS].traffic)


def in_turns(
    steps: Mapping[str, Callable[[], object]], seconds: float, prepares: Mapping[str, Callable[[], object]] = {}
) -> dict[str, float]:
    """The median milliseconds of each, over five rounds or more."""
    batches = {name: max(1, round(TURN / _timed(step, 1, prepares.get(name)))) for name, step in steps.items()}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    order, end = list(steps), time.perf_counter() + seconds
    gc.collect()
    while len(samples[order[0]]) < 5 or time.perf_counter() < end:
        for name in order:
            time.sleep(REST)
            if batches[name] > 1:
                _timed(steps[name], 1, prepares.get(name))  # brings its arrays back into the cache
            samples[name].append(_timed(steps[name], batches[name], prepares.get(name)))
            batches[name] = max(1, round(TURN / samples[name][-1]))
        order = order[1:] + order[:1]
    return {name: 1e3 * statistics.median(own) for name, own in samples.items()}


def _timed(step: Callable[[], object], times: int, prepare: Callable[[], object] | None = None) -> float:
    if prepare:
        total = 0.0
        for _ in range(times):
            prepare()
            total += _timed(step, 1)
        return total / times
    start = time.perf_counter()
    for _ in range(times):
        step()
    return (time.perf_counter() - start) / times


def _sample(entrant: Entrant) -> np.ndarray:
    flats = [np.asarray(array).reshape(-1) for array in entrant.weights()] if entrant.weights else [np.zeros(1)]
    return np.concatenate([flat[:: flat.size // SAMPLE + 1].astype(np.float64) for flat in flats])
