"""Rules for the tests of flattened parameters: those that must work there, and those that must be refused."""

import fusedopt as fo


@fo.rule
def decays_matrices(p, g, s):
    """On a vector it takes an element-wise path, and no total gives it away."""
    return p - 0.1 * g - (0.1 * p if p.ndim > 1 else 0)


@fo.rule
def divides_by_size(p, g, s):
    return p - g / p.size


@fo.rule
def normalizes_later(p, g, s):
    return p - 0.1 * (g / fo.norm(g) if s.t > 1000 else g)


@fo.rule
def factors_if_asked(p, g, s, *, factored=False):
    """It has a number for each tensor too, but the same for all."""
    s.init(rate=1.0, per="tensor")
    s.rate = 0.5 * s.rate
    return p - s.rate * (fo.mean(g, per="row") if factored else g)


ELEMENT_WISE = {
    "momentum": fo.rules.sgd(lr=0.1, momentum=0.9),
    "nadam": fo.rules.nadam(lr=0.05, eps=0.1),
    "reporting": fo.rules.clip_by_value(fo.rules.sgd(lr=0.1), low=-10.0, high=10.0),
    "unfactored": factors_if_asked(),
}
BUILT_IN = ["soap", "shampoo", "normuon", "galore", "muon", "lamb", "adafactor", "prodigy"]
REFUSED = {name: getattr(fo.rules, name)() for name in BUILT_IN} | {
    "decays matrices": decays_matrices(),
    "divides by size": divides_by_size(),
    "normalizes later": normalizes_later(),
    "factored": factors_if_asked(factored=True),
    "noise": fo.rules.gradient_noise(fo.rules.sgd()),
    "clipped": fo.rules.clip_by_global_norm(fo.rules.sgd()),
}
