"""The error for a bad rule, and the place in the user's code that it points to."""

import functools
import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple

import numpy as np

_NOT_THE_USERS = (os.path.dirname(__file__) + os.sep, os.path.dirname(np.__file__) + os.sep)


class Origin(NamedTuple):
    """A line of a rule."""

    file: str
    line: int

    @property
    def text(self) -> str:
        """The source line, or nothing where Python keeps none, as in the REPL."""
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class RuleError(Exception):
    """A rule that cannot be compiled. The message gives the line and what to write instead."""

    __module__ = "fusedopt"


class MissingName(RuleError, AttributeError):
    """A name that the inner rule lacks. So a wrapper can ask with `hasattr`, or `getattr` and a default."""


def is_users(frame: FrameType) -> bool:
    is_ours = frame.f_code.co_filename.startswith(_NOT_THE_USERS)
    return not is_ours and not str(frame.f_globals.get("__name__")).startswith("torch.")


def user_frame() -> FrameType:
    """The nearest caller outside the language and the dispatch of NumPy or torch."""
    frame = sys._getframe(1)
    while frame.f_back is not None and not is_users(frame):
        frame = frame.f_back
    return frame


def origin_of(frame: FrameType) -> Origin:
    return _origin(frame.f_code.co_filename, frame.f_lineno)


_origin = functools.lru_cache(1024)(Origin)  # or each node would hold one more object for the garbage collector


def rule_error(message: str, origin: Origin | None = None) -> RuleError:
    """A `RuleError` at `origin`, or at the user's line that is running."""
    origin = origin or origin_of(user_frame())
    return RuleError(f"{origin}: {message}" + (f"\n    {origin.text}" if origin.text else ""))
