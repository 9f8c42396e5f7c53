"""What `step` returns."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..backends.protocol import ITEMSIZE
from ..language.rule import suggest
from ..language.trace import PerTensor
from .hyper import UnknownName
from .tables import Evaluation, Table
from .tensors import Tensor

Fetch = Callable[[], Any]  # gives an array of one total, or a dict with a number for each tensor


class Report(Mapping[str, Any]):
    """A step's reports, read from the device when asked for. After a skipped step their numbers are NaN.

    Each is a number or, if it was made with `per="tensor"`, a dict from parameter name to number.
    """

    __slots__ = ("_totals", "_verdicts", "_why_empty", "was_skipped_on_host")

    def __init__(
        self, totals: Mapping[str, Sequence[Fetch]], skipped: bool, verdicts: Sequence[Fetch] = (), why_empty: str = ""
    ) -> None:
        self._totals, self._verdicts, self.was_skipped_on_host, self._why_empty = totals, verdicts, skipped, why_empty

    @property
    def skipped(self) -> bool:
        """Whether `skip_nonfinite` or a gradient scaler skipped the step. It may wait for the device."""
        return self.was_skipped_on_host or any(fetch()[0] for fetch in self._verdicts)

    def without_totals(self, why: str) -> "Report":
        """Tells only whether the step was skipped, and gives that reason to whoever asks for more."""
        return Report({}, self.was_skipped_on_host, self._verdicts, why)

    def __getitem__(self, name: str) -> Any:
        if name not in self._totals:
            raise UnknownName(
                f"this step has no report {name!r}. {self._why_empty or suggest(str(name), self._totals)}"
            )
        parts = [fetch() for fetch in self._totals[name]]  # one for each part of the step
        if not (dicts := [part for part in parts if isinstance(part, dict)]):
            numbers = [float(part[0]) for part in parts]
            return sum(numbers[1:], numbers[0]) if numbers and not self.skipped else math.nan
        if len(dicts) < len(parts):
            raise _mixed(name, "")
        merged = {tensor: number for part in dicts for tensor, number in part.items()}
        return dict.fromkeys(merged, math.nan) if self.skipped else merged

    def __iter__(self) -> Iterator[str]:
        return iter(self._totals)

    def __len__(self) -> int:
        return len(self._totals)

    def __repr__(self) -> str:
        return f"Report({dict(self)}, skipped={self.skipped})"


class TensorReports:
    """Where a program leaves its reports with `per="tensor"` on one back end: side by side, so one copy takes all."""

    def __init__(self, table: Table, parts: Mapping[Hashable, Sequence[tuple[Any, Table, int, Any]]]) -> None:
        """`parts` has, for each total's key, the stage, the table, the number and the sum of each tensor."""
        self._table, self._size, word = table, 0, ITEMSIZE[table.backend.target.wide]
        self._runs: dict[str, tuple[int, list[int]]] = {}  # each report's first place, and its tensors
        for key in (key for key in parts if isinstance(key, PerTensor)):
            if key.name in parts:
                raise _mixed(key.name, " Nothing was updated.")
            nodes = {i: each.node for _, own, i, each in parts[key] if own is table}
            self._runs[key.name] = self._size, sorted(nodes)
            for place, i in enumerate(sorted(nodes), self._size):
                table.parts[i, nodes[i]] = table.scratch_bytes + place * word
            self._size += len(nodes)
        self._offset = table.reserve(self._size * word)
        self.gather = None  # what puts them there, if no kernel does
        if isinstance(table, Evaluation) and self._size:
            own = [part for part, at in table.parts.items() if at >= self._offset]
            self.gather = table.total(None, None, self._offset, own)

    @functools.cached_property
    def _view(self) -> Any:
        return self._table.view(self._offset, self._size)

    def add_to(self, totals: dict[str, list[Fetch]], tensors: Sequence[Tensor], skipped: bool) -> None:
        """Keep the numbers that the program's `tensors` have just left, without waiting for them."""
        if self._size:
            fetch = functools.partial(np.empty, self._size) if skipped else self._table.backend.fetch_later(self._view)
            for name, run in self._runs.items():
                totals.setdefault(name, []).append(functools.partial(_by_name, fetch, tensors, *run))


def _by_name(fetch: Fetch, tensors: Sequence[Tensor], first: int, numbers: Sequence[int]) -> dict[str, float]:
    values = fetch()[first : first + len(numbers)].tolist()
    return {tensors[i].name: value for i, value in zip(numbers, values, strict=True) if tensors[i].shard.owner}


def _mixed(name: str, outcome: str) -> ValueError:
    return ValueError(f'only some tensors report {name!r} with per="tensor". Give the two reports two names.{outcome}')


NOTHING_TO_REPORT = Report({}, False)
