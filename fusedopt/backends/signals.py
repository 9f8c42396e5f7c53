"""The system's record of how a signal is handled, which Python can neither read nor leave alone.

It holds what `faulthandler.register`, `signal.siginterrupt` and libraries in C have set.
"""

import contextlib
import ctypes
import signal
import sys
from collections.abc import Iterable, Iterator
from typing import Any

if sys.platform == "win32":
    _signal = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("signal", ctypes.cdll.ucrtbase))
    _SIG_GET = 2

    def action_of(number: int) -> Any:
        return _signal(number, _SIG_GET)

    def set_action(number: int, action: Any, _: None) -> None:
        _signal(number, action)

else:
    _Action = ctypes.c_int64 * 32  # room for any system's `struct sigaction`
    set_action = ctypes.PyDLL(None).sigaction

    def action_of(number: int) -> Any:
        action = _Action()
        set_action(number, None, action)
        return action


@contextlib.contextmanager
def keeping_handlers(but: Iterable[int] = ()) -> Iterator[None]:
    """Undoes what a library that is loaded in the block does to the handlers of signals."""
    actions = {int(number): action_of(int(number)) for number in set(signal.Signals).difference(but)}
    try:
        yield
    finally:
        for number, action in actions.items():
            set_action(number, action, None)
