"""The built-in rules and wrappers, written in the same language as a user's."""

from .adagrad_family import adadelta, adafactor, adagrad, came, rmsprop, rowwise_adagrad, windowgrad
from .adam_family import adabelief, adam, adamax, adamw, adan, ademamix, keras_adam, nadam, radam, sparse_adam, yogi
from .adam_variants import adam_mini, adopt, mars, sophia, stable_adamw
from .descent import asgd, classical_momentum, powerball, sgd
from .layerwise import lamb, lars, novograd
from .matrix_fitted import psgd_kron
from .matrix_orthogonal import dion2, muon, normuon, scion
from .matrix_preconditioned import galore, kl_soap, shampoo, soap, splus
from .matrix_projected import apollo
from .self_tuning import prodigy, prodigy_plus, schedule_free_adamw, schedule_free_sgd
from .signs import addsign, lion, powersign, rprop
from .wrappers import (
    accumulate,
    adaptive_clip,
    cautious,
    cautious_decay,
    clip_by_global_norm,
    clip_by_running_norm,
    clip_by_value,
    decoupled_decay,
    ema,
    gradient_noise,
    grokfast,
    hold,
    hyperball,
    lookahead,
    masked,
    monitor,
    penalize,
    project,
    qk_clip,
)

__all__ = [
    "accumulate", "adabelief", "adadelta", "adafactor", "adagrad", "adam", "adam_mini", "adamax", "adamw", "adan",
    "adaptive_clip", "addsign", "ademamix", "adopt", "apollo", "asgd", "came", "cautious", "cautious_decay",
    "classical_momentum", "clip_by_global_norm", "clip_by_running_norm", "clip_by_value", "decoupled_decay", "dion2",
    "ema", "galore", "gradient_noise", "grokfast", "hold", "hyperball", "keras_adam", "kl_soap", "lamb", "lars", "lion",
    "lookahead", "mars", "masked", "monitor", "muon", "nadam", "normuon", "novograd", "penalize", "powerball",
    "powersign", "prodigy", "prodigy_plus", "project", "psgd_kron", "qk_clip", "radam", "rmsprop", "rowwise_adagrad",
    "rprop", "schedule_free_adamw", "schedule_free_sgd", "scion", "sgd", "shampoo", "soap", "sophia", "sparse_adam",
    "splus", "stable_adamw", "windowgrad", "yogi",
]  # fmt: skip
