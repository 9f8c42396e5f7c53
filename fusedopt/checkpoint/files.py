"""A record as a safetensors file: the arrays are its tensors, and all else is JSON in its metadata."""

import json
import os
import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
from safetensors.numpy import save_file

from ..backends.host import dtype_named
from ..runtime.standalone import Standalone
from . import disk
from .record import record
from .restore import Misfit, check_format, refusing, restore

_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "U8": "uint8", "I8": "int8"}
_PARTS = {part: f"fusedopt.{part}" for part in ("format", "seed", "steps", "options", "groups", "tensors", "counts")}
_CHECKSUMS = "fusedopt.checksums"


def save(runtime: Standalone, path: str | os.PathLike[str]) -> None:
    path = os.fsdecode(path)
    # Hogwild steps write without the lock, and an array must not change between its checksum and its write.
    copy = True if runtime.options.hogwild else None
    with runtime.lock:
        arrays, metadata = _taken_apart(record(runtime, lambda array: np.array(array, order="C", copy=copy)))
        try:
            with disk.replacing(path) as draft:
                save_file(arrays, draft, metadata)
        except (OSError, safetensors.SafetensorError) as error:
            raise _not_saved(path, error) from None


def load(runtime: Standalone, path: str | os.PathLike[str]) -> None:
    path = os.fsdecode(path)
    disk.permissions(path)
    open(path, "rb").close()  # safetensors reports a file that may not be read as missing
    with runtime.lock, refusing(f'"{path}"'):
        try:
            # A mapped file would count as memory in full, and would crash the process if it were cut short meanwhile.
            with safetensors.safe_open(path, "numpy", backend="pread") as file:
                restore(runtime, _read(file))
        except safetensors.SafetensorError as error:
            raise Misfit(f"it is cut short, or is not a safetensors file ({error}).") from None


def _taken_apart(saved: dict[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    state = saved["state"]
    saved["counts"] = {name: {k: v for k, v in own.items() if isinstance(v, int)} for name, own in state.items()}
    arrays = {f"{name}/{k}": v for name, own in state.items() for k, v in own.items() if not isinstance(v, int)}
    metadata = {key: _json(saved[part]) for part, key in _PARTS.items()}
    return arrays, metadata | {_CHECKSUMS: _json({key: _checksum(value) for key, value in (metadata | arrays).items()})}


def _json(value: object) -> str:
    """Python's `Infinity` is not JSON, but a number too large for a float is."""
    text = json.dumps(value, separators=(",", ":"))
    return re.sub(r'("(?:[^"\\]|\\.)*")|Infinity', lambda match: match[1] or "1e999", text)


def _checksum(value: str | np.ndarray) -> int:
    return zlib.crc32(value.encode() if isinstance(value, str) else value.reshape(-1).view(np.uint8).data)


def _not_saved(path: str, error: Exception) -> OSError:
    """With the number of the system's error, which safetensors gives only in words."""
    quoted = re.search(r"\(os error (\d+)\)", str(error))
    number = error.errno if isinstance(error, OSError) else quoted and int(quoted[1])
    cause = getattr(error, "strerror", None) or (os.strerror(number) if number else error)
    message = f'cannot save "{path}": {cause}. Any earlier file is as it was.'
    return OSError(number, message) if number else OSError(message)


class _Unread:
    """An array that stays in the file until it is needed."""

    def __init__(self, file: Any, key: str, checksums: Mapping[str, Any]) -> None:
        self._file, self._key, self._checksums = file, key, checksums
        header = file.get_slice(key)
        self.shape, self.dtype = tuple(header.get_shape()), _DTYPES.get(header.get_dtype(), header.get_dtype())

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        dtype_named(self.dtype)  # safetensors needs NumPy to know bfloat16 by name
        values: np.ndarray = self._file.get_tensor(self._key)
        _verify(self._key, values, self._checksums)
        return values


def _verify(key: str, value: str | np.ndarray, checksums: Mapping[str, Any]) -> None:
    if _checksum(value) != checksums.get(key):
        raise Misfit(f'it is damaged: "{key}" does not match its checksum, so it has changed since it was saved.')


def _read(file: Any) -> dict[str, Any]:
    metadata = file.metadata() or {}
    if _PARTS["format"] not in metadata:
        raise Misfit("it is a safetensors file, but no fusedopt optimizer saved it. Does it hold weights?")
    try:
        check_format(version := json.loads(metadata[_PARTS["format"]]))
        parts = {part: key for part, key in _PARTS.items() if part != "options" or version >= 3}
        checksums = json.loads(metadata[_CHECKSUMS])
        for key in parts.values():
            _verify(key, metadata[key], checksums)
        saved = {part: json.loads(metadata[key]) for part, key in parts.items()}
        state = saved["state"] = {name: dict(own) for name, own in saved.pop("counts").items()}
    except Misfit:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Misfit(f"its metadata is damaged ({type(error).__name__}: {error}).") from None
    for key in file.keys():  # noqa: SIM118 (it is not a dict)
        name, _, slot = key.rpartition("/")
        state.setdefault(name, {})[slot] = _Unread(file, key, checksums)
    return saved
