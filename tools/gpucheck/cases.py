"""What the parts share: the GPU, real or simulated, and a loop that runs named cases on it."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pytorch.real_gpu import Real


def is_simulated() -> bool:
    return "--simulator" in sys.argv


@contextlib.contextmanager
def gpu() -> Iterator[Any]:
    """In the block, torch's "cuda" is the GPU under test."""
    if not is_simulated():
        yield Real()
        return
    from pytorch.gpus import Simulated
    from pytorch.posing import posing

    with posing():
        yield Simulated()


def run_cases(cases: Mapping[str, Callable[[], str | None]]) -> bool:
    """Prints a line for each, with the remark that it returns. Returns whether all passed."""
    failed = []
    for name, case in cases.items():
        print(f"{name} ... ", end="", flush=True)
        try:
            print(f"ok {case() or ''}".strip())
        except Exception:
            failed.append(name)
            print(f"FAILED\n{traceback.format_exc()}")
    print(f"\n{len(cases) - len(failed)} of {len(cases)} passed", *(f"FAILED {name}" for name in failed), sep="\n")
    return not failed
