"""Reports an optimizer's new kernels: to the `fusedopt` logger, and as files in the folder `FUSEDOPT_DUMP`."""

import hashlib
import logging
import os
import pathlib
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence

from ..backends.protocol import Backend
from ..cache import cache_info
from ..codegen.render import Names
from ..compiler.kernel import Kernel
from ..language.formula import formula, place_of
from ..language.graph import Node
from .paths import Path
from .program import Program
from .step import Step
from .tensors import Tensor

logger = logging.getLogger("fusedopt")

_PURPOSES = {
    "step": "its first step",
    "updates": "the first call of updates",
    "start": "the starting values of its state",
    "clear": "zeroing the gradients of a skipped step",
} | dict.fromkeys(("evaluate", "backup", "restore"), "the evaluation weights")

# What a tensor's kernel was made for: its path, the kernel's notes, and the hyperparameters that are no numbers.
_Use = tuple[Path | None, tuple[str, ...], Mapping[str, object]]


class Journal:
    """Remembers which kernels an optimizer has used, and what for, so as to say why it needs a new one."""

    def __init__(self) -> None:
        self._told: weakref.WeakSet[Kernel] = weakref.WeakSet()
        self._uses: dict[tuple[str, str], _Use] = {}  # the latest, by mode and tensor

    def record(self, build: Callable[[], Program], step: Step, paths: Mapping[Tensor, Path | None]) -> Program:
        """Build a program for tensors on those paths, and report its kernels that are new."""
        folder, logs = os.environ.get("FUSEDOPT_DUMP"), logger.isEnabledFor(logging.INFO)
        if not (folder or logs):
            return build()
        compiles = cache_info().compiles
        program = build()
        new = {call.kernel: call.table.backend for call in program.calls if call.kernel not in self._told}
        self._told.update(new)
        reasons: dict[str, list[Tensor]] = {}
        for entry, (tensor, path) in zip(program.entries, paths.items(), strict=True):
            named, mode = step.settings.values[step.settings.which[tensor.index]].named, entry.pipeline.mode
            notes = next((job.looped.kernel.notes[1:] for job in entry.plan.jobs if job.stage), ())
            now = path, notes, {name: v for name, v in named.items() if isinstance(v, bool | str | None)}
            before, self._uses[mode, tensor.name] = self._uses.get((mode, tensor.name)), now
            for reason in () if before == now else _changes(before, now) if before else [_PURPOSES[mode]]:
                reasons.setdefault(reason, []).append(tensor)
        if new and folder:
            _dump(new, pathlib.Path(os.path.expanduser(folder)))
        if new and logs:
            logger.info(
                "%s needs %d new kernel%s, of which %d had to be compiled: %s",
                ", ".join(dict.fromkeys(entry.pipeline.title for entry in program.entries)),
                len(new),
                "s" * (len(new) != 1),
                cache_info().compiles - compiles,
                "; ".join(f"{reason} ({some_names(own)})" for reason, own in reasons.items())
                or "another set of tensors takes part",
            )
        return program


def some_names(tensors: Sequence[Tensor], most: int = 3) -> str:
    names = ", ".join(f'"{tensor.name}"' for tensor in tensors[:most])
    return names if len(tensors) <= most else f"{names} and {len(tensors) - most:,} more"


def branch(guard: Node, outcome: bool) -> str:
    """A condition that a path depends on, and where the rule tests it."""
    is_ours = guard.origin is None or any(arg.op == "grad_scale" for arg in guard.args)
    where = "" if is_ours or guard.origin is None else f" at {place_of(guard.origin)}"
    return f"{formula(guard)} is {str(outcome).lower()}{where}"


def _changes(before: _Use, now: _Use) -> list[str]:
    (old_path, old_notes, old_static), (path, notes, static) = before, now
    found = [
        f"{name} is now {static[name]!r}" if name in static else f"{name} is now a number"
        for name in {**old_static, **static}
        if old_static.get(name, float) != static.get(name, float)
    ]
    if old_path and path:
        known = {branch(guard, not outcome) for guard, outcome in old_path.trace.guards.items()}
        found += [f"now {text}" for item in path.trace.guards.items() if (text := branch(*item)) in known]
    found += [f"{new}, where it was {old}" for old, new in zip(old_notes, notes, strict=False) if old != new]
    return found or ["a hyperparameter is of another kind"]


def _dump(kernels: Mapping[Kernel, Backend], folder: pathlib.Path) -> None:
    """Write each kernel's source. A file's name follows from its text, so processes can share the folder."""
    try:
        for kernel, backend in (pair for pair in kernels.items() if pair[1].suffix):
            folder.mkdir(parents=True, exist_ok=True)
            source = backend.source(kernel).encode()
            stem = f"{Names().fresh(f'{kernel.name[:24]} {kernel.notes[0]}')}-{hashlib.sha256(source).hexdigest()[:12]}"
            partial = folder / f".{stem}.{os.urandom(8).hex()}"
            partial.write_bytes(source)
            partial.replace(folder / f"{stem}.{backend.suffix}")
    except OSError as error:
        warnings.warn(
            f"fusedopt cannot dump its kernels in {folder} ({error.strerror}). Set FUSEDOPT_DUMP to a folder that it "
            "can write, or unset it.",
            RuntimeWarning,
            stacklevel=1,
        )
