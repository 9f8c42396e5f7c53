"""Compiled code, kept in memory and on disk under a hash of whatever it was made from.

A disk entry is one file: a checksum, then the code. It is written under another name and renamed, so processes share
the folder without a lock. Whatever goes wrong with an entry is a miss.
"""

import collections
import contextlib
import hashlib
import os
import re
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

# Past a limit, the entries that were used longest ago go. Code that an optimizer still holds stays loaded.
MEMORY_ENTRIES = 512
DISK_ENTRIES = 4096
DISK_BYTES = 256 * 2**20

_SHARES = 16  # entries whose names start alike share a part of the limits, so a write looks at few files
_OURS = re.compile(r"[0-9a-f]{64}\.(kernel|[0-9a-f]{16}\.partial)")
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_lock = threading.RLock()
_memory: collections.OrderedDict[tuple[str, Hashable], Any] = collections.OrderedDict()
_counts: collections.Counter[str] = collections.Counter()
_unusable: set[str] = set()


class CacheInfo(NamedTuple):
    hits: int  # found in memory or on disk
    misses: int  # found in neither
    compiles: int  # misses that were then compiled


def cache_info() -> CacheInfo:
    """How this process has come by its kernels, since it started or cleared the cache."""
    with _lock:
        return CacheInfo(*(_counts[name] for name in CacheInfo._fields))


def clear_cache() -> None:
    """Forget every kernel, in memory and on disk, and reset the counters. Other files in the folder stay."""
    with _lock:
        _memory.clear()
        _counts.clear()
    for path in _entries():
        _remove(path)


def folder() -> Path:
    """Raises `OSError` if it would be in a home folder that the user lacks, as in many containers."""
    try:
        if not (named := os.environ.get("FUSEDOPT_CACHE_DIR")):
            import platformdirs  # only here, so that a checkout runs on a Python that lacks it

            named = platformdirs.user_cache_dir("fusedopt")
        return Path(named).expanduser()
    except RuntimeError:
        raise FileNotFoundError("there is no home folder for the cache. Set FUSEDOPT_CACHE_DIR.") from None


def disk_usage() -> tuple[int, int]:
    """The number of files on disk, and of their bytes."""
    entries = _entries()
    return len(entries), sum(status.st_size for status in entries.values())


def compiled(
    key: Sequence[str],
    build: Callable[[], bytes],
    load: Callable[[bytes], T],
    *,
    counted: bool = True,
    scope: Hashable = None,
) -> T:
    """`load(build())`, skipping as much as the cache can.

    `key` holds all that `build` depends on. What `load` returns is shared only within `scope`.
    """
    digest = hashlib.sha256(repr(tuple(key)).encode()).hexdigest()

    def count(event: str) -> None:
        with _lock:
            _counts[event] += counted

    with _lock:
        if (digest, scope) in _memory:
            count("hits")
            _memory.move_to_end((digest, scope))
            return _memory[digest, scope]
    name = f"{digest}.kernel"
    loaded = _read(name, load)
    if loaded is None:
        count("misses")
        code = build()
        count("compiles")
        loaded = load(code)
        _write(name, code)
    else:
        count("hits")
    with _lock:
        kept = _memory.setdefault((digest, scope), loaded)  # another thread may have been quicker
        while len(_memory) > MEMORY_ENTRIES:
            _memory.popitem(last=False)
    return kept


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _read(name: str, load: Callable[[bytes], T]) -> T | None:
    try:
        path = folder() / name
        entry = path.read_bytes()
        checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == _checksum(name, code):
            with contextlib.suppress(OSError):
                os.utime(path)
            return load(code)
    except MemoryError:  # compiling would take more, and LLVM ends the process when it runs out
        raise
    except Exception:  # a driver may refuse even sound bytes, with any error
        pass
    return None


def _write(name: str, code: bytes) -> None:
    try:
        path = folder() / name
    except OSError:
        return _warn_once("~", "the user has no home folder")
    partial = path.with_suffix(f".{os.urandom(8).hex()}.partial")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial.write_bytes(_checksum(name, code) + code)
        partial.replace(path)
    except OSError as error:
        # Windows does not replace a file that is open: another process has just written this entry, and is using it.
        is_in_use = isinstance(error, PermissionError) and os.path.exists(partial) and os.path.isfile(path)
        _remove(partial)
        if not is_in_use:
            _warn_once(str(path.parent), error.strerror)
    else:
        _evict(name[0])


def _warn_once(place: str, cause: str | None) -> None:
    with _lock:
        is_news = place not in _unusable
        _unusable.add(place)
    if is_news:
        warnings.warn(
            f"fusedopt cannot write its cache in {place} ({cause}), so each process compiles its kernels again. "
            "Set FUSEDOPT_CACHE_DIR to a folder that it can write.",
            RuntimeWarning,
            stacklevel=1,
        )


def _evict(initial: str) -> None:
    newest_first = sorted(_entries(initial).items(), key=lambda entry: -entry[1].st_mtime_ns)
    size = 0
    for kept, (path, status) in enumerate(newest_first):
        size += status.st_size
        if kept >= DISK_ENTRIES // _SHARES or size > DISK_BYTES // _SHARES:
            _remove(path)


def _entries(initial: str = "") -> dict[Path, os.stat_result]:
    """Our files, with those that a killed process left partly written. Another process may remove any of them."""
    entries = {}
    with contextlib.suppress(OSError), os.scandir(folder()) as listing:
        for entry in listing:
            if entry.name.startswith(initial) and _OURS.fullmatch(entry.name):
                with contextlib.suppress(OSError):
                    entries[Path(entry.path)] = entry.stat()
    return entries


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _unlock_after_fork() -> None:
    global _lock  # the thread that held it is not in the child
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)
