"""fusedopt for PyTorch: torch's optimizers under their own names, a class for each other rule, and `Optimizer`."""

from .catalogue import (
    ADOPT,
    APOLLO,
    CAME,
    KLSOAP,
    LAMB,
    LARS,
    MARS,
    SOAP,
    AdaBelief,
    AdamMini,
    Adan,
    AddSign,
    AdEMAMix,
    ClassicalMomentum,
    Dion2,
    GaLore,
    KerasAdam,
    Lion,
    NorMuon,
    NovoGrad,
    Powerball,
    PowerSign,
    Prodigy,
    ProdigyPlusScheduleFree,
    PSGDKron,
    RowWiseAdagrad,
    ScheduleFreeAdamW,
    ScheduleFreeSGD,
    Scion,
    Shampoo,
    Sophia,
    SPlus,
    StableAdamW,
    WindowGrad,
    Yogi,
)
from .classes import (
    ASGD,
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    AdamW4bit,
    AdamW8bit,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
    SparseAdam,
)
from .compare import compare
from .model_groups import param_groups
from .muon import Muon, MuonWithAdamW
from .optimizer import Optimizer
from .rule_classes import as_class
from .selective import SelectiveAdam

__all__ = [
    "ADOPT", "APOLLO", "ASGD", "CAME", "KLSOAP", "LAMB", "LARS", "MARS", "SGD", "SOAP", "AdEMAMix", "AdaBelief",
    "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamMini", "AdamW", "AdamW4bit", "AdamW8bit", "Adamax", "Adan",
    "AddSign", "ClassicalMomentum", "Dion2", "GaLore", "KerasAdam", "Lion", "Muon", "MuonWithAdamW", "NAdam", "NorMuon",
    "NovoGrad", "Optimizer", "PSGDKron", "PowerSign", "Powerball", "Prodigy", "ProdigyPlusScheduleFree", "RAdam",
    "RMSprop", "RowWiseAdagrad", "Rprop", "SPlus", "ScheduleFreeAdamW", "ScheduleFreeSGD", "Scion", "SelectiveAdam",
    "Shampoo", "Sophia", "SparseAdam", "StableAdamW", "WindowGrad", "Yogi", "as_class", "compare", "param_groups",
]  # fmt: skip
