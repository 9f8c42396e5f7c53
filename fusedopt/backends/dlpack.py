"""Arrays of any library, as DLPack describes them. No element is copied."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..compiler.layout import dense_strides
from .overlap import reach
from .protocol import ITEMSIZE, Unusable, View

CPU, CUDA = "cpu", "cuda"
IMMUTABLE = ("jax", "jaxlib")  # libraries whose arrays must never be written, though their capsules do not say so

_PLACES = {1: CPU, 2: CUDA, 3: CPU, 13: CUDA, 4: "opencl", 8: "mps", 10: "rocm", 11: CPU, 14: "xpu"}
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}
_TYPES = {name: (_CODES[name.rstrip("0123456789")], 8 * size, 1) for name, size in ITEMSIZE.items()}
_NAMES = {code: name for name, code in _TYPES.items()}
_READ_ONLY, _COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def libraries_of(array: object) -> list[str]:
    """The packages that its class and that class's bases come from."""
    return [kind.__module__.partition(".")[0] for kind in type(array).__mro__]


def is_immutable(array: object) -> bool:
    return any(library in IMMUTABLE for library in libraries_of(array))


def place_of(array: Any) -> tuple[str, int] | None:
    """The kind of memory that it is in, and the device's number. None if it does not speak DLPack."""
    if not hasattr(array, "__dlpack_device__"):
        return None
    try:
        kind, ordinal = array.__dlpack_device__()
    except (BufferError, NotImplementedError, RuntimeError, ValueError) as error:
        raise Unusable(f"is in no memory that can be stepped ({error}). Move it to the CPU or a CUDA GPU.") from None
    return _PLACES.get(kind, f"DLPack type {int(kind)}"), ordinal or 0


def is_on_cuda(array: object) -> bool:
    try:
        return type(array) is not np.ndarray and (place_of(array) or [CPU])[0] == CUDA
    except Unusable:
        return False


def misplaced(place: tuple[str, int], home: str) -> Unusable:
    kind, ordinal = place
    if kind not in (CPU, CUDA):
        return Unusable(
            f"is on a {kind} device, but fusedopt steps such arrays only on the CPU or a CUDA GPU. Move it."
        )
    where = "the CPU" if kind == CPU else f"cuda:{ordinal}"
    return Unusable(f"is on {where}, but the optimizer runs on {home}. Move it there.", TypeError)


def view_of(array: Any, stream: int | None = None) -> View:
    """Holds for as long as `array` lives. On a device, work that is pending on it is put before that of `stream`."""
    source = array.detach() if getattr(array, "requires_grad", False) is True else array
    try:
        try:
            capsule = source.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
        except TypeError:  # the standard's way to meet a library from before 2023
            capsule = source.__dlpack__(stream=stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Unusable(f"cannot be shared through DLPack ({error}). Pass a plain, dense array.", TypeError) from None
    tensor, flags = _open(capsule)
    if flags & _COPIED:
        raise Unusable("is shared through DLPack only as a copy. Pass a plain, dense array.", TypeError)
    if (dtype := _NAMES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        dtype = getattr(array, "dtype", "that is unknown")
        raise Unusable(f"has dtype {dtype}. Use float32, float64, float16 or bfloat16.", TypeError)
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
    address = (tensor.data or 0) + tensor.byte_offset
    view = View(dtype, shape, strides, not (flags & _READ_ONLY or is_immutable(array)), address, address)
    if view.nbytes and not tensor.data:
        raise Unusable("has no memory behind it. Pass a plain, dense array.")
    if "torch" in libraries_of(array):
        _check_tensor(array, view)
    return view


def _check_tensor(tensor: Any, view: View) -> None:
    """What a torch tensor's address, shape and strides do not show."""
    if tensor.is_neg():
        raise Unusable("is a lazily negated view. Use its .resolve_neg().")
    storage = tensor.untyped_storage()
    start = storage.data_ptr()
    if view.nbytes and not (start and view.address + reach(view)[1] <= start + storage.nbytes()):
        raise Unusable("has a storage that was freed or shrunk, and no longer holds all of its elements.")


def as_numpy(view: View, owner: object, dtype: Any = None) -> np.ndarray:
    """A NumPy array at the view's address that keeps `owner` alive. Its elements are raw bytes unless given a dtype."""
    size = ITEMSIZE[view.dtype]
    memory = {"data": (view.address or 8, not view.writable), "shape": view.shape, "typestr": f"|u{size}", "version": 3}
    memory["strides"] = tuple(stride * size for stride in view.strides)
    array = np.asarray(SimpleNamespace(__array_interface__=memory, owner=owner))
    return array if dtype is None else array.view(dtype)


def export(view: View, ordinal: int, **options: Any) -> Any:
    """A capsule for a CUDA device's memory. NumPy makes it, and so keeps `view.base` alive; it reads no element."""
    given = {name: value for name, value in options.items() if value is not None}  # NumPy 2.0 knows only `stream`
    capsule = as_numpy(view, view.base).__dlpack__(**given)
    tensor, _ = _open(capsule)
    tensor.device_type, tensor.device_id = 2, ordinal
    tensor.code, tensor.bits, tensor.lanes = _TYPES[view.dtype]
    return capsule


def _open(capsule: object) -> tuple[_Tensor, int]:
    """The capsule stays unconsumed, so that dropping it gives the tensor back to its library."""
    name = _name_of(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if name == b"dltensor":
        return _Tensor.from_address(_pointer_in(capsule, name)), 0
    if name == b"dltensor_versioned" and (managed := _Versioned.from_address(_pointer_in(capsule, name))).major == 1:
        return managed.tensor, managed.flags
    raise Unusable("gave no DLPack capsule of version 0 or 1. Convert it to another library's array.", TypeError)
