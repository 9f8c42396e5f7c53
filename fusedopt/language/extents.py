"""What a value varies over, as a bit set: a value's extent is the union of its operands'.

Bit 0 marks a value that lives beside the arrays, bit 1 one that differs between tensors, and the bits
above stand for the tensor's axes. `ELEMENT` has every bit, so it needs no rank.
"""

STEP = 0
MODEL = 0b01
TENSOR = 0b11
ELEMENT = -1

Per = str | int | tuple[int, ...]
Shape = tuple[int, ...]


def along(*axes: int) -> int:
    return TENSOR | sum(4 << axis for axis in axes)


def varies(extent: int, axis: int) -> bool:
    return bool(extent & (4 << axis))


def has_axes(extent: int) -> bool:
    """Whether this is a row-like extent: more than one value a tensor, fewer than one an element."""
    return extent > TENSOR


def within(extent: int, other: int) -> bool:
    return extent | other == other


def canonical(extent: int, ndim: int) -> int:
    """A row value times a column value varies by element."""
    return ELEMENT if has_axes(extent) and extent == along(*range(ndim)) else extent


def domain(extent: int, shape: Shape) -> Shape:
    """The shape of such values, with every axis kept so that they broadcast."""
    if extent == ELEMENT:
        return tuple(shape)
    return tuple(size if varies(extent, axis) else 1 for axis, size in enumerate(shape))


def stored_shape(extent: int, shape: Shape) -> Shape:
    """The shape of state of this extent."""
    return () if extent in (MODEL, TENSOR) else domain(extent, shape)


def describe(extent: int, ndim: int | None = None) -> str:
    plain = {STEP: "step", MODEL: "model", TENSOR: "tensor", ELEMENT: "element"}
    if extent in plain:
        return plain[extent]
    axes = [axis for axis in range(extent.bit_length()) if varies(extent, axis)]
    missing = [axis - ndim for axis in range(ndim) if axis not in axes] if ndim else []
    if missing in ([-1], [-2]):
        return "row" if missing == [-1] else "column"
    return "index of axis " + " and ".join(map(str, axes))
