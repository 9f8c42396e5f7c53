"""Why a rule and a peer differ. Each cause is an experiment: change one thing, and run both again."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from ...inspection.late_branches import Turn
from ...language.formula import place_of
from ...language.rule import Definition, Rule, layers_of
from .trial import MARGIN, Mismatch, Outcome, Trial

_AFTER = 20  # steps past the first mismatch, for which an experiment must hold
_LARGE = 1e12
_PARALLEL = 1e-7  # what a factor may leave of an update
_NO_EPS = 1e-60  # a range check may refuse 0

Value = tuple[int, str, Any]  # the depth of a layer, and one of its hyperparameters


def peers_values(peer: Any) -> dict[str, Any]:
    """Its hyperparameters, but for those in which its groups differ."""
    groups = [dict(group) for group in getattr(peer, "param_groups", ())] or [{}]
    found = getattr(peer, "__dict__", {}) | groups[0]
    plain = {name: tuple(x) if isinstance(x, list) else x for name, x in found.items() if _is_plain(x)}
    return {name: x for name, x in plain.items() if all(own.get(name) == groups[0].get(name) for own in groups)}


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(isinstance(item, Real) for item in value)
    return isinstance(value, Real | str)


def is_rounding(mismatch: Mismatch) -> bool:
    """Whether other rounding alone moves the peer about as far."""
    return mismatch.size <= MARGIN * mismatch.rounding < np.inf


class Experiments:
    def __init__(self, trial: Trial, outcome: Outcome, turns: Sequence[Turn]) -> None:
        assert outcome.mismatch
        self._first, self._outcome, self._turns = outcome.mismatch, outcome, turns
        step, index, *_ = self._first
        self._trial = trial.but(steps=min(step + _AFTER, trial.most_steps), counts={}, watched=(step, index))
        self._theirs = peers_values(outcome.peer)
        layers = enumerate(layers_of(trial.rule))
        self._ours = [(depth, name, x) for depth, layer in layers for name, x in layer.hyper.items() if _is_plain(x)]

    def findings(self) -> list[str]:
        found = self._sole_cause() or " ".join(filter(None, [self._factor(), self._term()]))
        if self._first.is_evaluating:
            found = f"Their steps agree so far: only the evaluation weights differ. {found}".rstrip()
        return [*self._new_branches(), found or "No experiment made the difference go away, so its cause is not known."]

    def _sole_cause(self) -> str | None:
        if not np.isfinite(self._first.theirs).all():
            return "The peer gives NaN or infinity."
        if repair := self._repair():
            return repair
        if not np.isfinite(self._first.ours).all():
            return "The rule gives NaN or infinity. fo.check(rule) shows the line."
        if (
            not self._outcome.moves
            and not (again := self._tried(kept_from=self._trial.steps + 1)).moves
            and again.steps
        ):
            return (
                f"The peer does not move the weights in {again.steps} steps. Does make(params) use those it is given?"
            )
        if is_rounding(self._first):
            return (
                f"They cannot be compared here: the peer differs from itself by {self._first.rounding:.3g} when its "
                "inputs change in their last bits. Try other shapes, such as square ones, or a larger eps."
            )
        return self._noise()

    def _tried(self, **changes: Any) -> Outcome:
        try:
            return self._trial.but(**changes).run()
        except Exception:  # either side may refuse an experiment, which must not hide the difference
            return Outcome()

    def _mends(self, **changes: Any) -> bool:
        """An experiment must not only stop the weights, or make them so large that the difference is rounded away."""
        again = self._tried(**changes)
        return not again.mismatch and again.resolution < 0.1 * min(self._first.size, 1)

    def _with(self, values: Sequence[Value]) -> Rule:
        rule = self._trial.rule
        for depth, name, value in values:
            rule = _changed(rule, depth, functools.partial(_with_value, name, value))
        return rule

    def _repair(self) -> str | None:
        """A change to the rule alone, after which they agree."""
        unlike = [(d, name, self._theirs[name]) for d, name, x in self._ours if self._theirs.get(name, x) != x]
        if unlike and (needed := self._fewest(unlike)):
            ours = {(depth, name): x for depth, name, x in self._ours}
            listed = "; ".join(f"{name} is {ours[d, name]!r} here and {x!r} in the peer" for d, name, x in needed)
            return f"They agree with the peer's values: {listed}."
        for depth, name, flag in self._ours:
            if isinstance(flag, bool) and self._mends(rule=self._with([(depth, name, not flag)])):
                return f"They agree if the rule has {name}={not flag}."
        for depth, layer in enumerate(layers := layers_of(self._trial.rule)):
            for sign, shift in (("+", 1), ("-", -1)):
                if self._mends(rule=_changed(self._trial.rule, depth, functools.partial(_shifted, shift))):
                    where = f" in {layer.name}" * (len(layers) > 1)
                    return (
                        f"A count is off by one: they agree with s.t {sign} 1 in place of s.t{where}, which is 1 on "
                        "the first step."
                    )
        return None

    def _fewest(self, values: list[Value]) -> list[Value]:
        """Those that it takes to agree, if any do. One name may also mean two things, so each is tried alone too."""
        if not self._mends(rule=self._with(values)):
            return next(([one] for one in values if len(values) > 1 and self._mends(rule=self._with([one]))), [])
        for value in list(values):
            if (rest := [own for own in values if own != value]) and self._mends(rule=self._with(rest)):
                values = rest
        return values

    def _noise(self) -> str | None:
        step, tensor, before = self._first.step, self._first.tensor, (self._first.ours, self._first.theirs)
        gap = np.linalg.norm(before[0] - before[1])

        def changed(**seeds: int) -> list[bool]:
            """By enough to matter: a peer may also draw lots for work that changes only its rounding."""
            again = self._tried(steps=step, kept_from=step, **seeds).updates
            now = again[0][tensor] if again else before
            return [bool(np.linalg.norm(a - b) > 0.1 * gap) for a, b in zip(now, before, strict=True)]

        if self._first.is_evaluating:
            return None
        if changed(peer_seed=1)[1]:
            return (
                "The peer's update changes with its random seed: it draws noise that the rule does not draw on that "
                "step, in that distribution and size. Only torch's normal, uniform and Bernoulli noise can be shared."
            )
        if changed(rule_seed=1) == [True, False]:
            return "The rule's update changes with its random seed and the peer's does not: only the rule draws noise."
        return None

    def _factor(self) -> str | None:
        """Whether the updates are parallel: as they are, or else without what weight decay and eps add."""
        if self._first.is_evaluating:
            return None
        cleared = {"zero_weights": True, "scale": _LARGE}
        for when, changes in (("The", {}), ("With zero weights and huge gradients, the", cleared)):
            factors = self._factors(**changes)
            if factors is None or np.nanmax(abs(factors - 1)) < 1e-5:
                continue
            other = self._factors(gradient_seed=1, **changes)
            if other is None or not np.allclose(factors, other, 1e-6, 0, equal_nan=True):
                return f"{when} updates are parallel, and their ratio depends on the values, as a norm or a clip does."
            return f"{when} rule's update is the peer's times {_described(factors, self._trial.shapes)}"
        return None

    def _factors(self, **changes: Any) -> np.ndarray | None:
        """Our update over theirs, by step from the first mismatch and by tensor. NaN where neither moves."""
        updates = self._tried(kept_from=self._first.step, same_weights=True, **changes).updates
        factors = np.full((len(updates), len(self._trial.shapes)), np.nan)
        for place in np.ndindex(factors.shape):
            ours, theirs = updates[place[0]][place[1]]
            if ours.any() or theirs.any():
                with np.errstate(all="ignore"):
                    factors[place] = np.vdot(ours, theirs) / np.vdot(theirs, theirs)
                    if not np.linalg.norm(ours - factors[place] * theirs) < _PARALLEL * np.linalg.norm(ours):
                        return None
        is_telling = any(np.prod(shape) > 1 for shape in self._trial.shapes)  # single numbers are always parallel
        return factors if is_telling and not np.isnan(factors).all() else None

    def _term(self) -> str | None:
        """Takes one term out of both sides."""
        mending = []
        for label, (depth, name, value) in sorted(self._zeroed(), key=lambda pair: not _hint(pair[1][1])):
            if self._mends(rule=self._with([(depth, name, value)]), peer_values={name: value}):
                if hint := _hint(name):
                    return f"They agree with {label} at zero on both sides, so look at {hint}."
                mending.append(label)
        if mending:
            return f"They agree with {' or '.join(mending)} at zero on both sides, so look at the terms that use it."
        if self._mends(zero_weights=True):
            return "They agree while the weights are held at zero, so look at the terms that use the weights."
        if self._mends(scale=_LARGE):
            return "They agree on huge gradients, so look at what does not grow with them, such as an eps or noise."
        return None

    def _zeroed(self) -> Iterator[tuple[str, Value]]:
        """Each number that both sides have under one name, as a value that has it at zero."""
        for depth, name, value in self._ours:
            zero = _NO_EPS if "eps" in name else 0.0
            if self._theirs.get(name) != (tuple(value) if isinstance(value, list) else value) or name == "lr":
                continue
            if isinstance(value, float) and value:
                yield name, (depth, name, zero)
            for i, item in enumerate(value if isinstance(value, tuple | list) else ()):
                if item:
                    yield f"{name}[{i}]", (depth, name, (*value[:i], zero, *value[i + 1 :]))

    def _new_branches(self) -> list[str]:
        """Not step 2, on which state is first read back, so that any mistake may first show there."""
        turns = [turn for turn in self._turns if 2 < turn.step == self._outcome.counts[turn.depth]]
        origins = dict.fromkeys(turn.origin for turn in turns if turn.origin)
        lines = [f"  {place_of(origin)}" for origin in origins]
        return ["On that step this line first goes another way:", *lines] if lines else []


def _hint(name: str) -> str | None:
    if re.fullmatch(r"(\w+_)?eps(ilon)?\d?", name):
        return "where eps sits: inside or outside a root or a maximum, and before or after a bias correction"
    return (
        "the weight decay: is it decoupled, and scaled and ordered alike, in both" if name == "weight_decay" else None
    )


def _described(factors: np.ndarray, shapes: Sequence[Any]) -> str:
    moving = {shape: own[~np.isnan(own)] for shape, own in zip(shapes, factors.T, strict=True)}
    moving = {shape: own for shape, own in moving.items() if own.size}
    for own in moving.values():
        if not np.allclose(own, own[0], 1e-6, 0):
            return (
                f"a factor that depends only on the step, and goes from {own[0]:.6g} to {own[-1]:.6g}, as a bias "
                "correction, a warm-up or a schedule does."
            )
    first = next(iter(moving.values()))[0]
    if np.allclose([own[0] for own in moving.values()], first, 1e-6, 0):
        return f"a constant factor, {first:.6g}." + " Check the sign." * bool(first < 0)
    return f"a factor for each shape: {', '.join(f'{own[0]:.6g} for {shape}' for shape, own in moving.items())}."


def _changed(rule: Rule, depth: int, change: Callable[[Rule], Rule]) -> Rule:
    return replace(rule, _inner=_changed(rule._inner, depth - 1, change)) if depth and rule._inner else change(rule)


def _with_value(name: str, value: object, rule: Rule) -> Rule:
    hyper: Mapping[str, Any] = {**rule._hyper, name: value}
    return replace(rule, _hyper=hyper)


def _shifted(shift: int, rule: Rule) -> Rule:
    """The rule with its own count moved."""
    function = rule._definition.function

    @functools.wraps(function)
    def shifted(p: Any, g: Any, s: Any, *inner: Any, **hyper: Any) -> Any:
        class Shifted:
            def __getattr__(self, name: str) -> Any:
                return s.t + shift if name == "t" else getattr(s, name)

            def __setattr__(self, name: str, value: Any) -> None:
                setattr(s, name, value)

        return function(p, g, Shifted(), *inner, **hyper)

    return replace(rule, _definition=Definition(shifted))
