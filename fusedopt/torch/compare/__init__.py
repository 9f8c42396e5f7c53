"""`compare`: a rule beside the torch optimizer that it should equal, and the cause if it does not."""

import contextlib
import functools
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch

from ...inspection.dry import checked_shape
from ...inspection.late_branches import LateBranches
from ...inspection.words import counted, section
from ...language.errors import RuleError
from ...language.extents import Shape
from ...language.rule import Rule, as_rule, layers_of, title_of
from ...runtime.options import whole_number
from ..optimizer import Optimizer
from .causes import Experiments, is_rounding, peers_values
from .trial import MOST_STEPS, Make, Mismatch, Outcome, Trial, borrowed_globals

SHAPES: tuple[Shape, ...] = ((16, 24), (24, 16), (33,))
SCALES = (1.0, 1e-8, 1e4)
MOST_VALUES = 2**26  # steps times elements
LEAST_STEPS = 120
LATER_STEPS = (20, 1_000)  # the least and the most, at each scale but the first

# The names of a peer's hyperparameters that count steps. The rule may lack the branch that one of them stands for.
_OF_STEPS = re.compile(r"steps|iters|warm_?up|freq|period|interval|gap|every|after|until|^(k|t0|t_\w+|T\w*)$")


class Difference(AssertionError):
    """Unlike an `assert` of the peer's own, it means that both sides ran."""


class Agreement(float):
    """The largest relative difference. It prints as a report of what was tried, and `untried` lists what was not."""

    untried: list[str]
    _lines: list[str]

    def __repr__(self) -> str:
        return "\n".join([*self._lines, *section("Not tried:", self.untried)])


def compare(
    rule: Any,
    make: Make,
    *,
    steps: int | None = None,
    shapes: Sequence[Any] | None = None,
    tolerance: float = 1e-9,
    scales: Sequence[float] = SCALES,
) -> Agreement:
    """Run `rule` beside the torch optimizer `make(params)`, in float64, on the same gradients and the same noise.

    Returns the largest difference between their updates or evaluation weights, relative to the peer's update. It is a
    float that prints what was tried and what was not. Past `tolerance` it raises `AssertionError` with the first step
    and tensor that differ, and with the cause if an experiment shows one.

    By default it runs until each branch on the count has been taken. `shapes` are those of the parameters: by default
    two matrices and a vector, less any that either side refuses. There is one run for each of the `scales`, which are
    the sizes of the gradients.
    """
    rule, steps = as_rule(rule), None if steps is None else whole_number("steps", steps, 1)
    if not callable(make):
        raise TypeError("make must be a function of the parameters, as in lambda params: torch.optim.Adam(params).")
    if not isinstance(tolerance, Real) or not tolerance >= 0:
        raise ValueError(f"tolerance must be a number, 0 or more, not {tolerance!r}.")
    if not isinstance(scales, Sequence) or not scales or not all(_is_size(scale) for scale in scales):
        raise ValueError(f"scales must be a list of numbers above 0, such as [1, 1e-8], not {scales!r}.")
    with borrowed_globals():
        shapes = _taken(rule, make) if shapes is None else _checked(shapes, steps or LEAST_STEPS)
        return _Comparison(Trial(rule, make, shapes, float(tolerance), 1), steps).run(scales)


def _is_size(value: Any) -> bool:
    return isinstance(value, Real) and 0 < float(value) < math.inf


def _checked(shapes: Sequence[Any], steps: int) -> list[Shape]:
    if not isinstance(shapes, Sequence) or not shapes or not all(isinstance(shape, Sequence) for shape in shapes):
        raise ValueError(f"shapes must be a list of shapes, such as [(16, 24), (33,)], not {shapes!r}.")
    checked = [checked_shape(shape) for shape in shapes]
    if steps * sum(map(math.prod, checked)) > MOST_VALUES:
        raise ValueError(f"steps times elements must be at most {MOST_VALUES:,}. Give smaller shapes, or fewer steps.")
    return checked


def _taken(rule: Rule, make: Make) -> list[Shape]:
    shapes = []
    for shape in SHAPES:
        with contextlib.suppress(RuleError, ValueError, LookupError):
            for side in (functools.partial(Optimizer, rule=rule), make):
                side([torch.nn.Parameter(torch.ones(shape, device="cpu"))])
            shapes.append(shape)
    # A `make` that gives each tensor its own group takes no tensor alone. Any other error comes again in the run.
    return shapes or list(SHAPES)


def _past(step: int) -> int:
    """Far enough for a branch's effects to show, and for a short period to come round again."""
    return step + min(step, 250) + 10


class _Comparison:
    def __init__(self, trial: Trial, steps: int | None) -> None:
        self._layers, self._steps = layers_of(trial.rule), steps
        self._untried: list[str] = []
        self._trial, peer = self._runnable(trial)
        self._most = steps or min(MOST_STEPS, MOST_VALUES // max(1, sum(map(math.prod, trial.shapes))))
        self._late = LateBranches(self._layers, trial.shapes, MOST_STEPS)
        self._most = steps or min([self._most, *(turn.step - 1 for turn in self._late.refusals)])
        self._periods = {
            name: int(value)
            for name, value in peers_values(peer).items()
            if _OF_STEPS.search(name) and _is_size(value) and value > 1 and value == int(value)
        }

    def _runnable(self, trial: Trial) -> tuple[Trial, Any]:
        """A peer may insist on a dtype. If it fails either way, that error is the one to show."""
        with contextlib.suppress(Exception):
            return trial, trial.run().peer
        peer = (trial := trial.but(widens=False)).run().peer
        self._untried.append("The peer in float64 throughout: it fails if its casts are widened.")
        return trial, peer

    def run(self, scales: Sequence[float]) -> Agreement:
        outcomes: dict[float, Outcome] = {}
        for scale in scales:
            least, most = (LEAST_STEPS, self._most) if not outcomes else LATER_STEPS
            try:
                trial, outcome = self._run(self._planned(float(scale), least, min(most, self._most)))
            except torch.linalg.LinAlgError:
                if not outcomes:
                    raise
                self._untried.append(f"Gradients near {scale:g}: a decomposition of the peer's fails on them.")
                continue
            if not outcome.mismatch:
                outcomes[scale] = outcome
            elif outcomes and (why := _why_unjudged(outcome.mismatch)):
                self._untried.append(f"Gradients near {scale:g}, from step {outcome.mismatch.step}: {why}.")
            else:
                raise Difference("\n".join(self._account(trial, outcome, list(outcomes))))
        if not any(outcome.moves for outcome in outcomes.values()):
            raise ValueError("neither side moved the weights, so nothing was compared. Check lr, or give more steps.")
        return self._agreement(outcomes)

    def _planned(self, scale: float, least: int, most: int) -> Trial:
        if self._steps:
            return self._trial.but(scale=scale, steps=most, most_steps=most)
        counts = {turn.depth: _past(turn.step) for turn in self._late.turns if turn.step <= most}
        least = max([least, *(_past(step) for step in self._periods.values() if step <= most)])
        return self._trial.but(scale=scale, steps=min(least, most), counts=counts, most_steps=most)

    def _run(self, trial: Trial) -> tuple[Trial, Outcome]:
        outcome = trial.run()
        if not outcome.mismatch:
            return trial, outcome
        again = (careful := trial.but(excuses_rounding=True)).run()
        return careful if again.excused else trial, again

    def _account(self, trial: Trial, outcome: Outcome, passed: list[float]) -> Iterator[str]:
        assert outcome.mismatch
        step, index, is_evaluating, size, ours, theirs, _ = outcome.mismatch
        with np.errstate(all="ignore"):
            gaps = np.nan_to_num(abs(ours - theirs), nan=math.inf, posinf=math.inf)
        place = tuple(map(int, np.unravel_index(gaps.argmax(), ours.shape)))
        when = f"when evaluated after step {step}" if is_evaluating else f"on step {step}"
        yield (
            f"{title_of(self._layers)} differs from {type(outcome.peer).__name__} {when}, in tensor {index} of shape "
            f"{ours.shape}, by {size:.3g} of the update (the tolerance is {trial.tolerance:g}). At {list(place)} the "
            f"rule moves the weight by {ours[place]:.10g}, and the peer by {theirs[place]:.10g}."
        )
        if passed:
            yield f"That is on gradients near {trial.scale:g}. They agree on those near {_listed(passed)}."
        yield from Experiments(trial, outcome, self._late.turns).findings()
        if not trial.widens:
            yield "The peer fails if its casts are widened, so its own rounding may need a larger tolerance."

    def _agreement(self, outcomes: dict[float, Outcome]) -> Agreement:
        first, every = next(iter(outcomes.values())), outcomes.values()
        result = Agreement(max(outcome.worst for outcome in every))
        runs = (f"{counted(own.steps, 'step')} of gradients near {scale:g}" for scale, own in outcomes.items())
        lines = [f"They agree for {_listed(list(runs))}. The largest relative difference is {result:.1e}."]
        lines += ["Their evaluation weights agree too."] * first.evaluated
        if widened := sorted({str(dtype).removeprefix("torch.") for own in every for dtype in own.sharing.widened}):
            lines.append(f"The peer's casts to {_listed(widened)} were widened to float64.")
        if shared := sorted({what for own in every for what in own.sharing.shared}):
            lines.append(f"The peer was given the rule's {_listed(shared)}.")
        if excused := max(outcome.excused for outcome in every):
            lines.append(f"Differences of up to {excused:.1e} count as 0: other rounding moves the peer about as far.")
        missed = [turn for turn in self._late.turns if turn.step > first.counts[turn.depth]]
        late = list({turn.origin: f"The branch at {turn.origin}, from step {turn.step:,}." for turn in missed}.values())
        late += ["Any other branch on the count: the search for them did not finish."] * (not self._late.is_complete)
        if late and not self._steps:
            warnings.warn(f"compare stopped after {first.steps:,} steps. Not tried: {' '.join(late)}", stacklevel=4)
        result._lines, result.untried = lines, [*late, *self._untried, *self._left_out(first)]
        return result

    def _left_out(self, first: Outcome) -> Iterator[str]:
        for name, step in self._periods.items():
            if step > first.steps:
                yield f"What the peer does from step {step:,}, its {name}."
        if first.only_rule_evaluates:
            yield "The rule's evaluation weights: the peer has no eval() and train()."
        hyper = {layer.prefix + name: x for layer in self._layers for name, x in layer.hyper.items()}
        if idle := [f"{name}={x!r}" for name, x in hyper.items() if x is None or (isinstance(x, Real) and not x)]:
            yield f"The terms that are switched off by {_listed(idle)}."
        yield f"Shapes other than {_listed(self._trial.shapes)}."
        yield "Other or changing hyperparameters, and gradients that are zero, missing or sparse."


def _why_unjudged(mismatch: Mismatch) -> str | None:
    if not np.isfinite(mismatch.theirs).all():
        return "the peer gives NaN or infinity"
    return "other rounding alone moves the peer as far as the rule is from it" if is_rounding(mismatch) else None


def _listed(items: Sequence[Any]) -> str:
    *most, last = (f"{item:g}" if isinstance(item, float) else str(item) for item in items)
    return f"{', '.join(most)} and {last}" if most else last
