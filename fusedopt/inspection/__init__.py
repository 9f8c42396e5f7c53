"""Seeing what a rule became and what it does. Nothing here is on the way of a normal step."""

from .checking import check
from .diagnosis import diagnose
from .emitting import emit
from .explanation import explain
from .listing import kernels
from .peeking import peek
from .profiling import Profile, profile

__all__ = ["Profile", "check", "diagnose", "emit", "explain", "kernels", "peek", "profile"]
