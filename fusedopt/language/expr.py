"""The value that a rule computes with. Its operators record nodes."""

from collections.abc import Callable
from typing import Any, NoReturn, Union, cast

import numpy as np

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
    """A traced number: an element, a reduction, a hyperparameter or a count."""

    __slots__ = ("_node", "_recorder")

    def __init__(self, recorder: Recorder, node: Node) -> None:
        self._recorder = recorder
        self._node = node

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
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
        "Write fo.sqrt, fo.exp, fo.log or NumPy's np.sqrt in place of math.sqrt and its kin. For any other function "
        "of the step count, such as a cosine, add a hyperparameter and give it a schedule."
    )
    __int__ = __index__ = __round__ = __trunc__ = __floor__ = __ceil__ = __hash__ = refused(
        "int(), round(), range() and indexing need a plain integer, but this value is traced. Write fo.floor(x) "
        "to round, `if x == 3:` to choose, or give a loop a fixed length from a constant or a closure."
    )
    __getitem__ = __setitem__ = __iter__ = __len__ = __matmul__ = __rmatmul__ = refused(
        "a traced value is one number, so it cannot be indexed, unpacked or multiplied as a matrix. "
        "Mask with fo.where, combine elements with fo.sum, fo.mean, fo.amax or fo.norm, and read sizes from p.shape."
    )
    __array__ = refused("a traced value cannot become a NumPy array. Use fo's functions, such as fo.where.")

    @property
    def shape(self) -> Shape:
        """The shape of the parameter."""
        return self._recorder.read(Reads.SHAPE)

    @property
    def ndim(self) -> int:
        return len(self._recorder.read(Reads.NDIM))

    @property
    def size(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64))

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
        if self._node.extent != STEP:
            return f"<one value for each {self._recorder.describe(self._node.extent)}>"
        value = self._recorder.values[self._node]
        return format(int(value) if spec.endswith("d") else value, spec)

    def __repr__(self) -> str:
        return format(self)
