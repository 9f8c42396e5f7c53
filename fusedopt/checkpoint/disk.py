"""Replaces a file only by a whole one that has reached the disk.

The new file is written in a hidden folder beside the old one, which the writer keeps locked. The system drops the lock
of a process that is killed, so a later save can tell what was abandoned, and removes it.
"""

import contextlib
import errno
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path

_PARTIAL = re.compile(r"\..+\.[a-z0-9_]{8}\.partial", re.DOTALL)
_CONTENTS = re.compile(r"lock|draft|\.tmp\w{6}")  # the last is safetensors' own
_ABANDONED_AFTER = 24 * 3600  # seconds without a write, where the file system has no locks
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY)

if sys.platform == "win32":
    import msvcrt

    _FOLDER_MODE = 0o777  # with 0o700, the file would keep the folder's private access list
    _LOCK_FLAGS = os.O_TEMPORARY  # an open file cannot be removed, but can be told to go when it is closed

    def _lock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

    def _sync(descriptor: int) -> None:
        os.fsync(descriptor)

else:
    import fcntl

    _FOLDER_MODE = 0o700
    _LOCK_FLAGS = os.O_NOFOLLOW

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _sync(descriptor: int) -> None:
        os.fsync(descriptor)
        if hasattr(fcntl, "F_FULLFSYNC"):  # macOS's fsync leaves the data in the drive's cache
            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise


@contextlib.contextmanager
def replacing(path: str) -> Iterator[Path]:
    """Gives a path to write. When the block ends, that file takes the place and the permissions of `path`.

    safetensors also writes and then renames. But it does not sync, so a power cut can cost both files; it makes the
    file private; and it would replace a link or a device.
    """
    target = Path(os.path.realpath(path))
    _remove_abandoned(target.parent)
    with _new_folder(target) as folder:
        draft = folder / "draft"
        draft.touch()
        mode = permissions(target if os.path.lexists(target) else draft)
        yield draft
        with draft.open("r+b") as file:
            _sync(file.fileno())
        with contextlib.suppress(OSError):  # not every file system has permissions
            draft.chmod(mode)
        draft.replace(target)
    with contextlib.suppress(OSError):  # nor can every one sync a folder
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def permissions(path: str | Path) -> int:
    """Raises `OSError` for all but a regular file."""
    mode = os.stat(path).st_mode
    if not stat.S_ISREG(mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "Not a regular file", os.fspath(path))
    return stat.S_IMODE(mode)


@contextlib.contextmanager
def _new_folder(target: Path) -> Iterator[Path]:
    while True:  # until it is locked, another save may take it for abandoned
        folder = target.parent / f".{target.name[:50]}.{os.urandom(4).hex()}.partial"
        folder.mkdir(_FOLDER_MODE)
        with _owning(folder, is_new=True) as is_ours:
            if is_ours:
                yield folder
                return


def _remove_abandoned(parent: Path) -> None:
    """Those of any name, since most runs number their checkpoints."""
    with contextlib.suppress(OSError):
        for name in filter(_PARTIAL.fullmatch, os.listdir(parent)):
            folder = parent / name
            with contextlib.suppress(OSError):
                if not folder.is_symlink() and all(map(_CONTENTS.fullmatch, os.listdir(folder))):
                    with _owning(folder, is_new=False):
                        pass


@contextlib.contextmanager
def _owning(folder: Path, is_new: bool) -> Iterator[bool]:
    """Whether nobody else has the folder. If so, it is locked within the block, and removed after it."""
    with contextlib.ExitStack() as stack:
        stack.callback(_remove_if_empty, folder)  # Windows and NFS keep the lock's file until it is closed
        try:
            descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT | _LOCK_FLAGS, 0o600)
        except FileNotFoundError:
            is_ours = False
        else:
            stack.callback(os.close, descriptor)
            is_ours = _acquire(descriptor, folder, is_new)
        if is_ours:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield is_ours


def _acquire(descriptor: int, folder: Path, is_new: bool) -> bool:
    try:
        _lock(descriptor)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # no locks here
        return is_new or all(time.time() - path.stat().st_mtime > _ABANDONED_AFTER for path in folder.iterdir())
    return (folder / "lock").exists()  # its last owner may have removed it since we opened it


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
