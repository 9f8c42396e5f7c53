"""`compare`: a rule beside the torch optimizer that it should equal, and the likely cause if it does not."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch

from ..inspection.dry import checked_shape
from ..language.errors import RuleError
from ..language.extents import Shape
from ..language.rule import Definition, Rule, as_rule, layers_of, title_of
from ..runtime.options import whole_number
from .optimizer import Optimizer

SHAPES: tuple[Shape, ...] = ((16, 24), (24, 16), (33,))
MOST_VALUES = 2**26  # steps times elements: every update is kept, to look for the cause

Make = Callable[[list[torch.Tensor]], Any]


class Difference(AssertionError):
    """Unlike an `assert` of the peer's own, it means that both sides ran."""


def compare(
    rule: Any, make: Make, *, steps: int = 50, shapes: Sequence[Any] | None = None, tolerance: float = 1e-9
) -> float:
    """Run `rule` beside the torch optimizer `make(params)`, in float64 and on the same random gradients.

    Returns the largest difference between their updates of a tensor, relative to the largest element of the peer's.
    One within the rounding of the weights themselves counts as 0.
    Past `tolerance` it raises `AssertionError` with the first step and tensor that differ, and the likely cause.
    `shapes` are those of the parameters: by default two matrices and a vector, less any that either side refuses.
    """
    rule, steps = as_rule(rule), whole_number("steps", steps, 1)
    if not callable(make):
        raise TypeError("make must be a function of the parameters, as in lambda params: torch.optim.Adam(params).")
    if not isinstance(tolerance, Real) or not tolerance >= 0:
        raise ValueError(f"tolerance must be a number, 0 or more, not {tolerance!r}.")
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # torch's NAdam and ASGD keep their scalars in it
    try:
        trial = _Trial(rule, make, steps, _taken(rule, make) if shapes is None else _checked(shapes, steps))
        outcome = trial.run()
        if outcome.worst > tolerance:
            raise Difference(f"{outcome.describe(tolerance)}\n{_cause(trial, outcome, tolerance)}")
        return outcome.worst
    finally:
        torch.set_default_dtype(default)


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


@dataclass(frozen=True)
class _Trial:
    rule: Rule
    make: Make
    steps: int
    shapes: list[Shape]
    gradient_scale: float = 1.0
    zero_weights: bool = False  # before each step

    def run(self) -> "_Outcome":
        ours, _ = self._updates(functools.partial(Optimizer, rule=self.rule))
        return _Outcome(self, ours, *self._updates(self.make))

    def _updates(self, make: Make) -> tuple[list[list[tuple[torch.Tensor, float]]], Any]:
        """By step and tensor, each with the error that reading it off the weights may have."""
        random = torch.Generator().manual_seed(0)

        def drawn() -> list[torch.Tensor]:
            return [torch.randn(shape, generator=random, device="cpu") for shape in self.shapes]

        params: list[torch.Tensor] = [torch.nn.Parameter(weights * (not self.zero_weights)) for weights in drawn()]
        optimizer, updates = make(list(params)), []
        if not hasattr(optimizer, "step"):
            raise TypeError(f"make(params) must return a torch optimizer, not {type(optimizer).__name__}.")
        getattr(optimizer, "train", lambda: None)()  # the schedule-free ones start in evaluation mode
        drifts = drawn()  # on noise alone, momentum and step sizes that grow would stay small
        for _ in range(self.steps):
            for param, drift, noise in zip(params, drifts, drawn(), strict=True):
                param.grad = self.gradient_scale * (0.25 * drift + noise)
                if self.zero_weights:
                    param.detach().zero_()
            before = [param.detach().clone() for param in params]
            optimizer.step()
            updates.append(
                [(p.detach() - b, 2**-50 * float(b.abs().max())) for p, b in zip(params, before, strict=True)]
            )
        return updates, optimizer


class _Outcome:
    def __init__(self, trial: _Trial, ours: list[list[Any]], theirs: list[list[Any]], peer: Any) -> None:
        self.trial, self.peer = trial, peer
        self.pairs = [[(a, b) for (a, _), (b, _) in zip(*own, strict=True)] for own in zip(ours, theirs, strict=True)]
        self.differences = [
            [_difference(a, b, noise) for (a, _), (b, noise) in zip(*own, strict=True)]
            for own in zip(ours, theirs, strict=True)
        ]
        self.worst = max(map(max, self.differences))
        self.moves = any(b.any() for step in self.pairs for _, b in step)

    def first(self, tolerance: float) -> tuple[int, int]:
        return next((t, i) for t, own in enumerate(self.differences) for i, d in enumerate(own) if d > tolerance)

    def describe(self, tolerance: float) -> str:
        step, index = self.first(tolerance)
        ours, theirs = self.pairs[step][index]
        place = [int(i) for i in torch.unravel_index((ours - theirs).abs().nan_to_num(math.inf).argmax(), ours.shape)]
        return (
            f"{title_of(layers_of(self.trial.rule))} differs from {type(self.peer).__name__} on step {step + 1}, in "
            f"tensor {index} of shape {tuple(ours.shape)}, by {self.differences[step][index]:.3g} of the update (the "
            f"tolerance is {tolerance:g}). At {place} the rule moves the weight by {ours[tuple(place)]:.10g}, and the "
            f"peer by {theirs[tuple(place)]:.10g}."
        )

    def factors(self) -> list[float]:
        """Our update over theirs on each step that moves, if each is nearly all of the difference."""
        factors, unexplained = [], []
        for step in self.pairs:
            ours, theirs = (torch.cat([update.flatten() for update in side]) for side in zip(*step, strict=True))
            if theirs.any():
                factors.append(float(ours @ theirs / (theirs @ theirs)))
                unexplained.append(float((ours - factors[-1] * theirs).norm() / theirs.norm()))
        is_all = factors and all(rest < 0.01 * max(abs(f - 1) for f in factors) for rest in unexplained)
        return factors if is_all else []


def _difference(ours: torch.Tensor, theirs: torch.Tensor, noise: float) -> float:
    gap = float((ours - theirs).abs().max())
    if not math.isfinite(gap):
        return math.inf
    return gap / (float(theirs.abs().max()) or float(ours.abs().max())) if gap > noise else 0.0


def _cause(trial: _Trial, outcome: _Outcome, tolerance: float) -> str:
    """Each cause is an experiment: change one thing, and see whether the difference goes."""

    def mends(**changes: Any) -> bool:
        again = _tried(replace(trial, **changes))
        return bool(again and again.moves and again.worst <= max(tolerance, 1e-4 * min(outcome.worst, 1)))

    step, index = outcome.first(tolerance)
    if not outcome.moves:
        return "The peer never moves the weights. Does make(params) use the parameters that it is given?"
    if not outcome.pairs[step][index][1].isfinite().all():
        return "The peer gives NaN or infinity."
    for shift, rule in _recounted(trial.rule):
        if mends(rule=rule):
            return (
                f"A count is off by one: they agree with s.t {shift} 1 in place of s.t, which is 1 on the first step."
            )
    if not outcome.pairs[step][index][0].isfinite().all():
        return "The rule gives NaN or infinity. fo.check(rule) shows the line."
    unlike, rule = _with_peers_values(trial.rule, outcome.peer)
    values = f" These hyperparameters differ: {unlike}." if unlike else ""
    cleared = _tried(replace(trial, zero_weights=True, gradient_scale=1e8))
    factors = outcome.factors() or (cleared.factors() if cleared and cleared.worst > 1e-6 else [])
    if factors and max(factors) - min(factors) < 0.01 * abs(factors[0] - 1):
        hint = "Check the sign." if factors[0] < 0 else "Look for a scale that one side lacks, such as 1 - beta."
        return f"The rule's update is the peer's times a constant factor, {factors[0]:.6g}.{values or f' {hint}'}"
    if unlike and mends(rule=rule):
        return f"They agree with the peer's values.{values}"
    if mends(zero_weights=True):
        return f"They agree while the weights are zero, so look at the weight decay: is it decoupled in both?{values}"
    if mends(gradient_scale=1e8):
        return (
            "They agree on very large gradients, so look at where eps sits: inside or outside the square root, and "
            f"before or after the bias correction.{values}"
        )
    if factors:
        return (
            f"The directions agree, but the ratio of their sizes goes from {factors[0]:.6g} to {factors[-1]:.6g}. "
            f"Look for a bias correction, a warm-up or a schedule that one side lacks.{values}"
        )
    if outcome.worst < 1e-5:
        return f"That is as small as float32's rounding. If the peer works in float32, give tolerance=1e-5.{values}"
    where = ("the formula, and how the state starts", "how the state is carried on", "what changes at that time")
    rounding = " Or the peer rounds to 16 bits, and needs a larger tolerance." * (not step and outcome.worst < 0.05)
    return f"It is none of the usual causes. Look at {where[min(step, 2)]}.{rounding}{values}"


def _tried(trial: _Trial) -> _Outcome | None:
    try:
        return trial.run()
    except Exception:  # either side may refuse an experiment, which must not hide the difference
        return None


def _with_peers_values(rule: Rule, peer: Any) -> tuple[str, Rule]:
    """The hyperparameters that have one name on both sides and two values, and the rule with the peer's."""
    if rule._inner is not None:
        unlike, inner = _with_peers_values(rule._inner, peer)
        return unlike, replace(rule, _inner=inner)
    group = getattr(peer, "defaults", {})
    theirs = {name: tuple(value) if isinstance(value, list) else value for name, value in group.items()}
    changes = {
        name: theirs[name]
        for name, value in rule._hyper.items()
        if all(isinstance(own, Real | tuple) for own in (value, theirs.get(name))) and value != theirs[name]
    }
    unlike = "; ".join(f"{name} is {rule._hyper[name]} here and {value} in the peer" for name, value in changes.items())
    return unlike, replace(rule, _hyper={**rule._hyper, **changes})


def _recounted(rule: Rule) -> Iterator[tuple[str, Rule]]:
    """The rule with the count of one layer one higher, or one lower."""
    for sign, shift in (("+", 1), ("-", -1)):
        yield sign, replace(rule, _definition=_shifted(rule._definition, shift))
    for sign, inner in _recounted(rule._inner) if rule._inner else ():
        yield sign, replace(rule, _inner=inner)


def _shifted(definition: Definition, shift: int) -> Definition:
    @functools.wraps(definition.function)
    def shifted(p: Any, g: Any, s: Any, *inner: Any, **hyper: Any) -> Any:
        class Shifted:
            def __getattr__(self, name: str) -> Any:
                return s.t + shift if name == "t" else getattr(s, name)

            def __setattr__(self, name: str, value: Any) -> None:
                setattr(s, name, value)

        return definition.function(p, g, Shifted(), *inner, **hyper)

    return Definition(shifted)
