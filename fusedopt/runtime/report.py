"""What `step` returns."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ..language.rule import suggest
from .hyper import UnknownName

Fetch = Callable[[], np.ndarray]


class Report(Mapping[str, float]):
    """The totals of a step's reports, read from the device when asked for. After a skipped step they are NaN."""

    __slots__ = ("_totals", "_verdicts", "was_skipped_on_host")

    def __init__(self, totals: Mapping[str, Sequence[Fetch]], skipped: bool, verdicts: Sequence[Fetch] = ()) -> None:
        self._totals, self._verdicts, self.was_skipped_on_host = totals, verdicts, skipped

    @property
    def skipped(self) -> bool:
        """Whether `skip_nonfinite` or a gradient scaler skipped the step. It may wait for the device."""
        return self.was_skipped_on_host or any(fetch()[0] for fetch in self._verdicts)

    def without_totals(self) -> "Report":
        """Tells only whether the step was skipped."""
        return Report({}, self.was_skipped_on_host, self._verdicts)

    def __getitem__(self, name: str) -> float:
        if name not in self._totals:
            raise UnknownName(f"this step has no report {name!r}. {suggest(str(name), self._totals)}")
        parts = [float(fetch()[0]) for fetch in self._totals[name]]  # one for each part of the step
        return sum(parts[1:], parts[0]) if parts and not (self._verdicts and self.skipped) else math.nan

    def __iter__(self) -> Iterator[str]:
        return iter(self._totals)

    def __len__(self) -> int:
        return len(self._totals)

    def __repr__(self) -> str:
        return f"Report({dict(self)}, skipped={self.skipped})"


NOTHING_TO_REPORT = Report({}, False)
