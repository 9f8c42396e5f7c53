"""fusedopt for PyTorch: torch's optimizers under their own names, and `Optimizer` for any rule."""

from .classes import (
    ASGD,
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
    SparseAdam,
)
from .compare import compare
from .muon import Muon
from .optimizer import Optimizer
from .rule_classes import as_class
from .selective import SelectiveAdam

__all__ = [
    "ASGD", "SGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam", "Optimizer", "RAdam",
    "RMSprop", "Rprop", "SelectiveAdam", "SparseAdam", "as_class", "compare",
]  # fmt: skip
