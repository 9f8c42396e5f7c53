"""The `fusedopt` command."""

import io
import os
import signal
import sys
from collections.abc import Sequence

from ..language.errors import RuleError
from .arguments import parser

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 0, 1 for a check or a comparison that fails, or 2 for bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a rule's lines may hold what the locale cannot spell
    try:
        try:
            options = parser().parse_args(arguments)
            return int(options.run(options) or 0)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        return 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (RuleError, ValueError, TypeError, RuntimeError, OSError, MemoryError) as error:
        print(f"fusedopt: error: {error}", file=sys.stderr)
        return 2
