"""What goes into tracing a rule, and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .errors import Origin
from .extents import ELEMENT, Shape, stored_shape
from .graph import Node
from .recorder import Reads


@dataclass(frozen=True)
class Input:
    """Stands for a hyperparameter, or an item of one, that is an array."""

    name: str  # as in "lr" or "betas[0]"
    dtype: str
    shape: Shape | None  # None for the parameter's, so that tensors of all shapes share a trace


@dataclass(frozen=True)
class PerTensor:
    """The key of a report that has a number for each tensor. Any other report's key is its name."""

    name: str


@dataclass(frozen=True)
class Situation:
    """One tensor on one step."""

    name: str
    shape: Shape
    eps: float
    hyper: Mapping[str, Any]  # a float, an `Input`, a static value or a tuple of those, by full name
    counts: Sequence[int]  # of each layer, before this step
    grad_scale: float = 1.0
    evaluating: bool = False


@dataclass(frozen=True)
class Slot:
    """A piece of state."""

    extent: int
    narrowable: bool
    shape: Shape | None = None  # from `s.init(shape=...)`. The extent is then `ELEMENT`, of this shape
    linear: bool = False  # whether only its absolute error matters, as it goes into a matrix product
    harm: tuple[str, str] | None = None  # the narrowest format that is sound for it, and why no narrower one is
    among_matrices: bool = False  # whether its rule works on whole matrices, on any path
    condition: int | None = None  # under `fo.when`, the extent of the conditions on which it changes
    is_cut: bool = False  # whether its own shape is a stack's, and sharded along the first axis as the parameter is

    @property
    def is_like_parameter(self) -> bool:
        """Whether it has a value for each of the parameter's elements."""
        return self.extent == ELEMENT and self.shape is None

    def shape_for(self, parameter: Shape) -> Shape:
        return stored_shape(self.extent, parameter) if self.shape is None else self.shape


@dataclass(frozen=True, eq=False)
class Trace:
    """One path through a rule."""

    param: Node
    grad: Node  # divided by `grad_scale`
    result: Node
    slots: dict[str, Slot]
    fills: dict[str, Node]  # step-wide starting values
    starts: dict[str, Node]  # other starting values, on the step that takes them
    started: dict[str, Origin]  # state with such a start, on the later steps: it must exist by then
    stores: dict[str, Node]
    reports: list[tuple[str | PerTensor, Node]]
    shared: list[Node]  # reductions across the model: other tensors may need them, even where this path does not
    guards: dict[Node, bool]  # the trace holds while each of these step-wide conditions has this outcome
    ran: tuple[bool, ...]  # by layer
    reads: Reads
    inputs: dict[str, Shape | None]  # the shape of each `Input`
    shape: Shape  # of the parameter that it was traced for
    shaped: Origin | None  # the first line that gave a value a shape of its own, if any did
    variables: dict[str, Node] = field(default_factory=dict)  # the last value of each, by its name in the rule
