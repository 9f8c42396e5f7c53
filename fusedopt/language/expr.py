"""The value that a rule computes with. Its operators record nodes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Union, cast

import numpy as np

from . import shaping
from .advice import instead_of
from .errors import rule_error
from .extents import STEP, Shape
from .graph import Node
from .ops import OPS
from .recorder import ACTIVE, Reads, Recorder

Operand = Union["Expr", float]

# What NumPy's ufuncs and functions do when given a traced value; `functions` fills it.
NUMPY_SPELLINGS: dict[object, Callable[..., Any]] = {}


def recorder_for(what: str) -> Recorder:
    recorder = ACTIVE.get()
    if recorder is None:
        raise rule_error(f"{what} works only inside a rule, while an optimizer traces it.")
    return recorder


def node_of(value: object, recorder: Recorder) -> Node:
    if not isinstance(value, Expr):
        return recorder.constant(value)
    if value._recorder is not recorder:
        raise rule_error("this value was kept from an earlier trace. Keep values between steps in the state: s.name.")
    return value._node


def apply(op: str, *operands: object) -> "Expr":
    """Record `op`. Without a traced operand it is plain NumPy, so a rule's helpers work on numbers too."""
    if not any(isinstance(operand, Expr) for operand in operands):
        return cast(Expr, OPS[op].numpy(*operands)[()])
    recorder = recorder_for("A traced value")
    return Expr(recorder, recorder.apply(op, *(node_of(operand, recorder) for operand in operands)))


def record(function: Callable[..., Node], operands: Sequence[object], *options: object) -> "Expr":
    """Record one of `shaping`'s operations."""
    recorder = recorder_for("A matrix function")
    return Expr(recorder, function(recorder, *(node_of(operand, recorder) for operand in operands), *options))


def _binary(op: str, swapped: bool = False) -> Callable[["Expr", Operand], "Expr"]:
    return lambda a, b: apply(op, b, a) if swapped else apply(op, a, b)


def _equality(op: str) -> Callable[..., Any]:
    # A number is never equal to a string or None, which is how a rule tells `decay="auto"` from `decay=0.1`.
    return lambda a, b: NotImplemented if b is None or isinstance(b, str) else apply(op, a, b)


def refused(message: str) -> Callable[..., Any]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise rule_error(message)

    return refuse


class Expr:
    """A traced value: the elements of an array, a reduction, a hyperparameter or a count."""

    __slots__ = ("_node", "_recorder")

    def __init__(self, recorder: Recorder, node: Node) -> None:
        self._recorder = recorder
        self._node = node

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__ = _binary("mul")
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", True)
    __and__, __rand__ = _binary("and"), _binary("and", True)
    __or__, __ror__ = _binary("or"), _binary("or", True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", True)
    __le__, __ge__ = _binary("le"), _binary("le", True)
    __eq__, __ne__ = _equality("eq"), _equality("ne")

    def __rmul__(self, other: Operand) -> "Expr":
        # Python repeats a sequence by a hyperparameter, as in `[triple] * steps`.
        return NotImplemented if isinstance(other, tuple | list) else apply("mul", other, self)

    def __neg__(self) -> "Expr":
        return apply("neg", self)

    def __pos__(self) -> "Expr":
        return self

    def __abs__(self) -> "Expr":
        return apply("abs", self)

    def __invert__(self) -> "Expr":
        return apply("not", self)

    def __bool__(self) -> bool:
        recorder = recorder_for("A traced value")
        return recorder.decide(node_of(self, recorder))

    __float__ = __complex__ = refused(
        "float() and the math module need a plain number, but this value is traced. "
        "Write fo.sqrt, fo.exp, fo.cos or NumPy's np.sqrt in place of math.sqrt and its kin. For any other function "
        "of the step count, add a hyperparameter and give it a schedule."
    )
    __hash__ = refused("a traced value cannot be a key. Write int(x) for a hyperparameter, or `if x == 3:` to choose.")
    __setitem__ = refused("a traced value never changes. Make a new one with fo.where(condition, a, b).")
    __iter__ = __len__ = refused(
        "a traced value cannot be unpacked or looped over, and has no len(). Index it, as in x[0], combine elements "
        "with fo.sum, fo.mean, fo.amax or fo.norm, and read lengths from x.shape."
    )
    __array__ = refused("a traced value cannot become a NumPy array. Use fo's functions, such as fo.where.")

    def __index__(self) -> int:
        recorder = recorder_for("A traced value")
        return recorder.integer(node_of(self, recorder), whole=True)

    def __int__(self) -> int:
        recorder = recorder_for("A traced value")
        return recorder.integer(node_of(self, recorder), whole=False)

    __trunc__ = __int__

    def __floor__(self) -> int:
        return int(apply("floor", self))

    def __ceil__(self) -> int:
        return -math.floor(-self)

    def __round__(self) -> int:
        above = math.floor(self + 0.5)
        return above - (above % 2 == 1 and bool(self + 0.5 == above))  # a tie goes to the even number

    def __matmul__(self, other: Operand) -> "Expr":
        return record(shaping.matmul, [self, other])

    def __rmatmul__(self, other: Operand) -> "Expr":
        return record(shaping.matmul, [other, self])

    def __getitem__(self, key: object) -> "Expr":
        return record(shaping.index, [self], key)

    def reshape(self, *shape: "int | Sequence[int]") -> "Expr":
        """The same elements, in C order of their indices, in another shape. One length may be -1."""
        return record(shaping.reshape, [self], shape[0] if len(shape) == 1 else shape)

    @property
    def mT(self) -> "Expr":
        """With the last two axes swapped."""
        return record(shaping.matrix_transpose, [self])

    @property
    def T(self) -> "Expr":
        """With all axes reversed."""
        return record(shaping.transpose, [self], range(self.ndim)[::-1])

    @property
    def shape(self) -> Shape:
        """The shape of this value, as `fo.shape` gives it. A reduction keeps its axes, at length 1."""
        return self._recorder.own_shape(self._node)

    @property
    def ndim(self) -> int:
        """The number of this value's axes."""
        return len(self._recorder.own_shape(self._node, Reads.NDIM))

    @property
    def size(self) -> int:
        """The number of this value's elements."""
        return math.prod(self.shape)

    @property
    def eps(self) -> float:
        """The machine epsilon of the parameter's dtype."""
        return self._recorder.eps

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: object) -> Any:
        if method != "__call__" or options:
            raise rule_error(f"np.{ufunc.__name__} traces only as a plain call. Assign its result instead.")
        return self.__array_function__(ufunc, (), inputs, {})

    def __array_function__(self, function: Any, _: object, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
        if function not in NUMPY_SPELLINGS:
            name = function.__name__
            raise rule_error(f"np.{name} is not part of the rule language. {instead_of(name)}")
        return NUMPY_SPELLINGS[function](*args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, _: object, args: tuple[object, ...] = (), kwargs: object = None) -> Any:
        name = getattr(function, "__name__", "").strip("_").removeprefix("linalg_").removeprefix("special_")
        if getattr(function, "__qualname__", "").startswith(("Tensor.", "TensorBase.")):
            raise rule_error("a rule cannot compute with a torch tensor. Use a number, or pass it as a hyperparameter.")
        raise rule_error(f"torch's {name} needs a tensor, but this value is traced. {instead_of(name)}")

    def __format__(self, spec: str) -> str:
        """A hyperparameter prints as its value, so that a range check can quote it."""
        if self._node.shape is not None:
            return f"<a value of shape {self._node.shape}>"
        if self._node.extent != STEP:
            return f"<one value for each {self._recorder.describe(self._node.extent)}>"
        value = self._recorder.values[self._node]
        return format(int(value) if spec.endswith("d") else value, spec)

    def __repr__(self) -> str:
        return format(self)
