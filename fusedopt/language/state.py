"""The `s` and `inner` that a rule is given: thin faces of the tracer."""

from collections.abc import Callable
from typing import Any, Protocol

from .errors import rule_error
from .expr import Expr, Operand, refused
from .extents import Per, Shape
from .graph import Node
from .trace import Slot

RESERVED = ("t", "step", "init", "report", "evaluating")

Revision = Callable[[str, Slot, Node, Node], tuple[Slot, Node]]


class Tracing(Protocol):
    """What the faces ask of the tracer. `depth` is the rule's place in its nest of wrappers."""

    def count(self, depth: int) -> Expr: ...
    def ask_evaluating(self, depth: int) -> bool: ...
    def init(self, depth: int, name: str, start: object, per: Per, shape: object) -> None: ...
    def read(self, depth: int, name: str) -> Expr: ...
    def assign(self, depth: int, name: str, value: object) -> None: ...
    def assigned(self) -> list[Node]: ...
    def report(self, name: str, value: object, per: str) -> None: ...
    def call_inner(self, depth: int, p: object, g: object, overrides: dict[str, Any]) -> Expr: ...
    def read_inner(self, depth: int, name: str) -> Any: ...
    def revise(self, depth: int, revision: Revision) -> None: ...


def _state_name(name: str) -> str:
    if name in RESERVED:
        advice = "The step count is s.t. " if name in ("t", "step") else ""
        raise rule_error(f"s.{name} is reserved. {advice}Give the state another name.")
    if not name.isidentifier():
        raise rule_error(f"{name!r} cannot name state. Use letters, digits and underscores.")
    return name


class _Face:
    _Face__tracer: Tracing
    _Face__depth: int

    def __init__(self, tracer: Tracing, depth: int) -> None:
        # Mangled, so that these take no name away from the user's state.
        self.__dict__.update(_Face__tracer=tracer, _Face__depth=depth)


class State(_Face):
    """A rule's state. `s.name` starts at zero, and exists once the rule touches it."""

    @property
    def t(self) -> Expr:
        """The steps on which this rule has run for this tensor, from 1."""
        return self._Face__tracer.count(self._Face__depth)

    @property
    def evaluating(self) -> bool:
        """True when `opt.evaluating()` asks for the weights to evaluate with. Nothing is stored then."""
        return self._Face__tracer.ask_evaluating(self._Face__depth)

    def init(self, /, *, per: Per = "element", **starts: Operand | Shape) -> None:
        """Declare state with one value for each `per`, or of the tuple `shape`, and what it starts from."""
        shape = starts.pop("shape") if isinstance(starts.get("shape"), tuple) else None  # else it names state
        for name, start in starts.items():
            self._Face__tracer.init(self._Face__depth, _state_name(name), start, per, shape)

    def report(self, name: str, value: Operand, per: str = "model") -> None:
        """Have `step` return the sum of `value` under `name`: one number, or with `per="tensor"` one for each."""
        self._Face__tracer.report(name, value, per)

    def __getattr__(self, name: str) -> Expr:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._Face__tracer.read(self._Face__depth, _state_name(name))

    def __setattr__(self, name: str, value: Operand) -> None:
        self._Face__tracer.assign(self._Face__depth, _state_name(name), value)

    __getitem__ = __setitem__ = __contains__ = __len__ = refused(
        'the state is not a dict. Write s.m for s["m"]. It starts at zero, or from s.init(m=...), '
        "and s.t == 1 tells the first step."
    )


class Inner(_Face):
    """The rule that a wrapper wraps. Its hyperparameters and state are its attributes."""

    def __call__(self, p: Operand, g: Operand, /, **overrides: Any) -> Expr:
        """Run the inner rule, with `overrides` in place of its hyperparameters, and return its new `p`."""
        return self._Face__tracer.call_inner(self._Face__depth, p, g, overrides)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._Face__tracer.read_inner(self._Face__depth, name)

    def __setattr__(self, name: str, value: object) -> None:
        raise rule_error(f"a wrapper cannot assign inner.{name}. To override it, write inner(p, g, {name}=...).")


def revise_state(inner: Inner, revision: Revision) -> None:
    """Replace each slot that the rules inside have assigned, and its value, by `revision(name, slot, new, old)`."""
    inner._Face__tracer.revise(inner._Face__depth, revision)


def assigned_so_far(s: State) -> list[Node]:
    """The values that the whole nest of rules has given to its state on this step. For tools, not for rules."""
    return s._Face__tracer.assigned()
