"""What `step` returns."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ..language.rule import suggest
from .hyper import UnknownName


class Report(Mapping[str, float]):
    """The totals of a step's reports, read from the device when asked for. After a skipped step they are NaN."""

    __slots__ = ("_skipped", "_totals")

    def __init__(self, totals: Mapping[str, Sequence[Callable[[], np.ndarray]]], skipped: bool) -> None:
        self._totals = totals
        self._skipped = skipped

    @property
    def skipped(self) -> bool:
        """Whether `skip_nonfinite` skipped the step."""
        return self._skipped

    def __getitem__(self, name: str) -> float:
        if name not in self._totals:
            raise UnknownName(f"this step has no report {name!r}. {suggest(str(name), self._totals)}")
        parts = [float(fetch()[0]) for fetch in self._totals[name]]  # one for each part of the step
        return sum(parts[1:], parts[0]) if parts else math.nan

    def __iter__(self) -> Iterator[str]:
        return iter(self._totals)

    def __len__(self) -> int:
        return len(self._totals)

    def __repr__(self) -> str:
        return f"Report({dict(self)}, skipped={self._skipped})"


NOTHING_TO_REPORT = Report({}, False)
