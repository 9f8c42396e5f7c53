"""An optimizer's state as users see it, copy it, save it and load it."""

from .files import load, save
from .record import state_dict
from .restore import load_state_dict
from .view import StateView

__all__ = ["StateView", "load", "load_state_dict", "save", "state_dict"]
