"""Tells of an optimizer's new kernels: to the `fusedopt` logger, and as files in the folder `FUSEDOPT_DUMP`."""

import hashlib
import logging
import os
import pathlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..backends.protocol import Backend
from ..cache import cache_info
from ..codegen.render import Names
from ..compiler.kernel import Kernel
from ..language.formula import formula, place_of
from ..language.graph import Node
from .cohorts import Path
from .hyper import Settings
from .program import Program
from .tensors import Tensor

logger = logging.getLogger("fusedopt")

_SUFFIXES = {"llvm": "ll", "opencl": "cl"}
_PURPOSES = {
    "step": "its first step",
    "updates": "the first call of updates",
    "start": "the starting values of its state",
    "clear": "zeroing the gradients of a skipped step",
}


class _Use(NamedTuple):
    """What a tensor's kernel was made for."""

    path: Path | None
    notes: tuple[str, ...]
    static: dict[str, object]


class Journal:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._told: weakref.WeakSet[Kernel] = weakref.WeakSet()
        self._uses: dict[tuple[str, Tensor], _Use] = {}  # the latest, by mode

    def record(self, build: Callable[[], Program], settings: Settings) -> Program:
        compiles = cache_info().compiles
        program = build()
        kernels = dict.fromkeys(jobs[0].looped.kernel for jobs in program.launches)
        new = [kernel for kernel in kernels if kernel not in self._told]
        self._told.update(new)
        changed = self._update(program, settings)
        if new and (folder := os.environ.get("FUSEDOPT_DUMP")) and self._backend.name in _SUFFIXES:
            _dump(self._backend, new, pathlib.Path(os.path.expanduser(folder)))
        if new and logger.isEnabledFor(logging.INFO):
            reasons: dict[str, list[Tensor]] = {}
            for (mode, tensor), (before, now) in changed.items():
                for reason in _changes(before, now) if before else [_PURPOSES.get(mode, "the evaluation weights")]:
                    reasons.setdefault(reason, []).append(tensor)
            logger.info(
                "%s needs %d new kernel%s, of which %d had to be compiled: %s",
                ", ".join(dict.fromkeys(part.path.title if part.path else part.mode for part in program.parts)),
                len(new),
                "s" * (len(new) != 1),
                cache_info().compiles - compiles,
                "; ".join(f"{reason} ({some_names(own)})" for reason, own in reasons.items())
                or "another set of tensors takes part",
            )
        return program

    def _update(self, program: Program, settings: Settings) -> dict[tuple[str, Tensor], tuple[_Use | None, _Use]]:
        """The uses that differ from the tensor's last, before and now."""
        notes = {job.tensor: job.looped.kernel.notes[1:] for jobs in program.launches[::-1] for job in jobs}
        static: dict[Tensor, dict[str, object]] = {}
        for group, values in settings.values.items():
            fixed: dict[str, object] = {n: v for n, v in values.items() if isinstance(v, bool | str | None)}
            static |= dict.fromkeys(group.tensors, fixed)
        changed = {}
        for part in program.parts:
            for tensor in part.tensors:
                before, now = (
                    self._uses.get((part.mode, tensor)),
                    _Use(part.path, notes.get(tensor, ()), static[tensor]),
                )
                if before != now:
                    changed[part.mode, tensor], self._uses[part.mode, tensor] = (before, now), now
        return changed


def some_names(tensors: Sequence[Tensor], most: int = 3) -> str:
    names = ", ".join(f'"{tensor.name}"' for tensor in tensors[:most])
    return names if len(tensors) <= most else f"{names} and {len(tensors) - most:,} more"


def branch(guard: Node, outcome: bool) -> str:
    """A condition that a path depends on, and where the rule tests it."""
    is_ours = guard.origin is None or any(arg.op == "grad_scale" for arg in guard.args)
    where = "" if is_ours or guard.origin is None else f" at {place_of(guard.origin)}"
    return f"{formula(guard)} is {str(outcome).lower()}{where}"


def _changes(before: _Use, now: _Use) -> list[str]:
    def differences() -> Iterator[str]:
        for name in before.static | now.static:
            if before.static.get(name, float) != now.static.get(name, float):
                yield f"{name} is now {now.static[name]!r}" if name in now.static else f"{name} is now a number"
        if before.path and now.path:
            known = {branch(guard, not outcome) for guard, outcome in before.path.trace.guards.items()}
            yield from (f"now {text}" for item in now.path.trace.guards.items() if (text := branch(*item)) in known)
        yield from (
            f"{new}, where it was {old}" for old, new in zip(before.notes, now.notes, strict=False) if old != new
        )

    return list(differences()) or ["a hyperparameter is of another kind"]


def _dump(backend: Backend, kernels: Sequence[Kernel], folder: pathlib.Path) -> None:
    """A file's name follows from its text, so many processes and runs can share the folder."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for kernel in kernels:
            source = backend.source(kernel).encode()
            stem = f"{Names().fresh(f'{kernel.name[:24]} {kernel.notes[0]}')}-{hashlib.sha256(source).hexdigest()[:12]}"
            partial = folder / f".{stem}.{os.urandom(8).hex()}"
            partial.write_bytes(source)
            partial.replace(folder / f"{stem}.{_SUFFIXES[backend.name]}")
    except OSError as error:
        warnings.warn(
            f"fusedopt cannot dump its kernels in {folder} ({error.strerror}). Set FUSEDOPT_DUMP to a folder that it "
            "can write, or unset it.",
            RuntimeWarning,
            stacklevel=1,
        )
