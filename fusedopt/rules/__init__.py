"""The built-in rules and wrappers, written in the same language as a user's."""

from .adagrad_family import adadelta, adafactor, adagrad, came, rmsprop, rowwise_adagrad, windowgrad
from .adam_family import adabelief, adam, adamax, adamw, adan, ademamix, keras_adam, nadam, radam, sparse_adam, yogi
from .adam_variants import adam_mini, adopt, mars, sophia, stable_adamw
from .descent import asgd, classical_momentum, powerball, sgd
from .layerwise import lamb, lars, novograd
from .matrix_orthogonal import muon, normuon
from .matrix_preconditioned import galore, shampoo, soap
from .self_tuning import prodigy, schedule_free_adamw, schedule_free_sgd
from .signs import addsign, lion, powersign, rprop
from .wrappers import (
    accumulate,
    adaptive_clip,
    cautious,
    clip_by_global_norm,
    clip_by_value,
    decoupled_decay,
    ema,
    gradient_noise,
    grokfast,
    hold,
    lookahead,
    penalize,
    project,
)

__all__ = [
    "accumulate", "adabelief", "adadelta", "adafactor", "adagrad", "adam", "adam_mini", "adamax", "adamw", "adan",
    "adaptive_clip", "addsign", "ademamix", "adopt", "asgd", "came", "cautious", "classical_momentum",
    "clip_by_global_norm", "clip_by_value", "decoupled_decay", "ema", "galore", "gradient_noise", "grokfast", "hold",
    "keras_adam", "lamb", "lars", "lion", "lookahead", "mars", "muon", "nadam", "normuon", "novograd", "penalize",
    "powerball", "powersign", "prodigy", "project", "radam", "rmsprop", "rowwise_adagrad", "rprop",
    "schedule_free_adamw", "schedule_free_sgd", "sgd", "shampoo", "soap", "sophia", "sparse_adam", "stable_adamw",
    "windowgrad", "yogi",
]  # fmt: skip
