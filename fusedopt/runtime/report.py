"""What `step` returns."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ..language.rule import suggest
from .hyper import UnknownName


class Report(Mapping[str, float]):
    """The totals of a step's reports, read from the device when asked for. After a skipped step they are NaN."""

    __slots__ = ("_skipped", "_totals")

    def __init__(self, totals: Mapping[str, Callable[[], np.ndarray] | None], skipped: bool) -> None:
        self._totals = totals
        self._skipped = skipped

    @property
    def skipped(self) -> bool:
        """Whether `skip_nonfinite` skipped the step."""
        return self._skipped

    def __getitem__(self, name: str) -> float:
        if name not in self._totals:
            raise UnknownName(f"this step has no report {name!r}. {suggest(str(name), self._totals)}")
        fetch = self._totals[name]
        return float(fetch()[0]) if fetch else math.nan

    def __iter__(self) -> Iterator[str]:
        return iter(self._totals)

    def __len__(self) -> int:
        return len(self._totals)

    def __repr__(self) -> str:
        return f"Report({dict(self)}, skipped={self._skipped})"


NOTHING_TO_REPORT = Report({}, False)
