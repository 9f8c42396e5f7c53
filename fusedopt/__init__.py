"""Write an optimizer as a few lines of math, and run it as one fused kernel on a CPU or a GPU."""

from . import language, rules
from .cache import cache_info, clear_cache
from .inspection import check, emit
from .language import *  # noqa: F403
from .optimizer import Optimizer
from .runtime.sparse import Rows
from .transfer import to_device, to_host

__version__ = "0.1.0"

__all__ = ["Optimizer", "Rows", "cache_info", "check", "clear_cache", "emit", "rules", "to_device", "to_host"]
__all__ += language.__all__
