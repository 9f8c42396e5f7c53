"""`Optimizer`: binds a tree of arrays to rules, on the back end where the arrays live."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any

from . import checkpoint, inspection, trees
from .backends import BACKENDS
from .language.rule import suggest
from .runtime.evaluation import evaluating
from .runtime.hyper import Group, UnknownName, alike, having
from .runtime.options import Options, one_of, whole_number
from .runtime.report import Report
from .runtime.standalone import Standalone


class Optimizer:
    """Steps `params`, an array or nested dicts, lists and tuples of arrays, in place.

    `rule` is a rule, or a dict of glob patterns to rules in which the first match wins.
    """

    def __init__(
        self,
        params: Any,
        rule: Any,
        *,
        zero_grads: bool = False,
        skip_nonfinite: bool = False,
        state_dtype: Any = None,
        rounding: str | None = None,
        seed: int = 0,
        threads: int | None = None,
        hogwild: bool = False,
        backend: str | None = None,
    ) -> None:
        options = Options.checked(
            zero_grads=zero_grads,
            skip_nonfinite=skip_nonfinite,
            state_dtype=state_dtype,
            rounding=rounding,
            seed=seed,
            hogwild=hogwild,
        )
        leaves = {name: leaf for name, leaf in trees.flatten(params).items() if leaf is not None}
        if not leaves:
            raise ValueError("there are no parameters. Give an array, or dicts, lists and tuples of arrays.")
        if backend is not None:
            one_of("backend", backend, tuple(BACKENDS))
        # Under hogwild the user's threads already fill the cores.
        threads = whole_number("threads", threads, 1) if threads is not None else 1 if hogwild else None
        self._runtime = Standalone(leaves, rule, options, backend, threads)
        self._read = trees.reader(params)
        self._outline = trees.map_leaves(lambda leaf: leaf is not None, params)

    def step(self, grads: Any, /, *, grad_scale: float = 1.0, **hyper: Any) -> Report:
        """Update the parameters from `grads / grad_scale`, with `hyper` in force for this step only.

        A `None` gradient skips its tensor. Returns the totals of the rule's reports, a mapping with `.skipped`.
        """
        return self._runtime.step(self._read(grads), grad_scale, hyper)

    def updates(self, grads: Any) -> Any:
        """Advance the state, leave the parameters alone, and return the change that the rule makes to them."""
        updates = iter(self._runtime.updates(self._read(grads)))
        return trees.map_leaves(lambda is_param: next(updates) if is_param else None, self._outline)

    def bind(self, grads: Any) -> Callable[[], Report]:
        """Check `grads` now, and return what steps from those same buffers each time that it is called."""
        leaves = self._read(grads)
        self._runtime.check(leaves)
        return functools.partial(self._runtime.step, leaves)

    def evaluating(self) -> AbstractContextManager[None]:
        """Within the block the parameters hold the rule's evaluation weights. They are restored exactly after it."""
        return evaluating(self._runtime)

    @property
    def hyper(self) -> MutableMapping[str, Any]:
        """The hyperparameters. Setting one sets it in every group that has it."""
        return Hyper(self._runtime, self._runtime.groups)

    @property
    def groups(self) -> Mapping[str, MutableMapping[str, Any]]:
        """Each group's hyperparameters, by its pattern."""
        return _Groups({group.label: Hyper(self._runtime, [group]) for group in self._runtime.groups})

    @property
    def state(self) -> Mapping[str, Mapping[str, Any]]:
        """For each parameter's name, its live state arrays and its counts."""
        return checkpoint.StateView(self._runtime)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, the counts, the seed and the plain hyperparameters."""
        return checkpoint.state_dict(self._runtime)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`. If it does not fit, nothing changes."""
        checkpoint.load_state_dict(self._runtime, saved)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write what `state_dict` holds as a safetensors file. An old file is replaced only by a whole new one."""
        checkpoint.save(self._runtime, path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Continue from a file that `save` wrote. If it does not fit, nothing changes."""
        checkpoint.load(self._runtime, path)

    def kernels(self) -> list[Any]:
        """The kernels of the latest step, or before any of the next: the passes in order, then the small stages."""
        return inspection.kernels(self._runtime)

    def explain(self) -> str:
        """The plan of a step, in words. A notebook shows it as a picture."""
        return inspection.explain(self._runtime)

    def profile(self) -> AbstractContextManager[inspection.Profile]:
        """Time each pass, call and transfer of the steps in a `with` block. Print what it gives."""
        return inspection.profile(self._runtime, self._runtime, "step", "apply")

    def peek(self, name: str, grads: Any) -> dict[str, Any]:
        """Each variable of the rule, as a NumPy array, on the coming step of one parameter. It changes nothing."""
        return inspection.peek(self._runtime, name, self._read(grads))

    def diagnose(self, grads: Any) -> Any:
        """What would go wrong in a step from `grads`, such as the first line to give NaN. Changes nothing."""
        return inspection.diagnose(self._runtime, self._read(grads))

    def __repr__(self) -> str:
        runtime = self._runtime
        rules = ", ".join(dict.fromkeys(group.title for group in runtime.groups))
        return f"<Optimizer: {rules} on {len(runtime.tensors)} tensors, {runtime.backend.name} back end>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            "an Optimizer cannot be pickled or copied. Make a new one, and give it this one's state_dict()."
        )


class Hyper(MutableMapping[str, Any]):
    """The hyperparameters of some groups. Where groups differ, a name gives a dict of their patterns to the values."""

    def __init__(self, runtime: Standalone, groups: Sequence[Group]) -> None:
        self._runtime, self._groups = runtime, groups

    def __getitem__(self, name: str) -> Any:
        values = {group.label: group.given[name] for group in having(name, self._groups)}
        first = next(iter(values.values()))
        # Only setting the name is followed, so an edit in place must not seem to work.
        return first if all(alike(first, value) for value in values.values()) else MappingProxyType(values)

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, other: Any = (), /, **more: Any) -> None:
        """Set all of them, or none."""
        self._runtime.set_hyper(dict(other, **more), self._groups)

    def __delitem__(self, name: str) -> None:
        raise TypeError(f"the rule needs {name!r}, so it cannot be removed. Set it to another value.")

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(name for group in self._groups for name in group.given))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))


class _Groups(Mapping[str, Hyper]):
    def __init__(self, groups: dict[str, Hyper]) -> None:
        self._groups = groups

    def __getitem__(self, pattern: str) -> Hyper:
        if pattern not in self._groups:
            raise UnknownName(f"there is no group {pattern!r}. {suggest(str(pattern), self._groups)}")
        return self._groups[pattern]

    def __iter__(self) -> Iterator[str]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def __repr__(self) -> str:
        return repr(self._groups)
