"""Correct ports and planted mistakes, by which `ft.compare` is measured. tools/verdicts.py runs them all."""

import re
import warnings
from functools import partial
from typing import NamedTuple

import prodigyopt
import pytorch_optimizer
import schedulefree
import torch
from pytorch_optimizer.optimizer.scion import LMONorm

import fusedopt as fo
import fusedopt.torch as ft
from fusedopt.cli.peers import arguments_for, load_peer

# Each cause that `compare` can name, by words of its sentence.
CAUSES = {
    "values": "the peer's values", "flag": "if the rule has", "count": "off by one", "eps": "where eps sits",
    "decay": "the weight decay:", "term": "the terms that use it", "weights": "the terms that use the weights",
    "small": "agree on huge gradients", "constant": "a constant factor", "shape": "a factor for each shape",
    "schedule": "depends only on the step", "norm": "depends on the values", "branch": "goes another way",
    "evaluation": "only the evaluation weights", "peer's noise": "The peer's update changes",
    "rule's noise": "only the rule draws", "rule's NaN": "The rule gives NaN", "peer's NaN": "The peer gives NaN",
    "rounding": "cannot be compared", "idle": "does not move the weights",
}  # fmt: skip


class Case(NamedTuple):
    name: str
    rule: object
    make: object
    causes: set | None = None  # those that are true of the mistake; None for a correct port
    detail: str = ""  # that the message must hold
    options: dict = {}  # noqa: RUF012


def judge(case):
    """One word for how `compare` did, and what it said."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of branches that are out of reach
            said = repr(ft.compare(case.rule, case.make, **case.options))
    except AssertionError as difference:
        said = str(difference)
        named = {cause for cause, words in CAUSES.items() if words in said}
        if case.causes is None:
            return "false alarm", said
        if named - case.causes or case.detail not in said:
            return "wrong cause", said
        return "explained" if named else "unexplained", said
    return "agreed" if case.causes is None else "miss", said


def peer(update, **defaults):
    """A torch optimizer that takes `update(p, g, state, **hyper)` from each weight. `state["t"]` counts from 1."""

    class Peer(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, defaults)

        @torch.no_grad()
        def step(self):
            (group,) = self.param_groups
            for p in group["params"]:
                self.state[p]["t"] = self.state[p].get("t", 0) + 1
                p -= update(p, p.grad, self.state[p], **{name: group[name] for name in defaults})

    return Peer


# The catalogue


def _normuon(params, **hyper):
    groups = [{"params": [p], "use_muon": p.ndim > 1} for p in params]
    return pytorch_optimizer.NorMuon([own | ({} if own["use_muon"] else hyper) for own in groups], **hyper)


class _Mars(pytorch_optimizer.MARS):
    """With `eps` where the catalogue says that `mars` has it."""

    apply_ams_bound = staticmethod(partial(pytorch_optimizer.MARS.apply_ams_bound, exp_avg_sq_eps=0.0))

    def optimize_mixed(self, *given):
        return super().optimize_mixed(*given[:-1], given[-1] * (1 - given[5][1] ** given[9]) ** 0.5)

    def optimize_1d(self, *given):
        return super().optimize_1d(*given[:-1], given[-1] * (1 - given[4][1] ** given[5]) ** 0.5)


def _scion_arguments():
    return arguments_for(pytorch_optimizer.SCION, fo.rules.scion(), {"norm_type": LMONorm.AUTO})


def _sparse_adam(params):
    optimizer = torch.optim.SparseAdam(params)
    optimizer.register_step_pre_hook(lambda *_: [setattr(p, "grad", p.grad.to_sparse()) for p in params] and None)
    return optimizer


# Where the catalogue's entry says that the two are spelled differently: the rule's hyperparameters, and the peer.
_SPELLED = {
    "galore": (
        {"rank": 4},
        partial(pytorch_optimizer.GaLore, rank=4, update_proj_gap=200, scale=0.25, projection_type="std"),
    ),
    "mars": ({}, partial(_Mars, foreach=False)),
    "normuon": ({}, partial(_normuon, lr=0.02, weight_decay=0.0, eps=1e-10)),
    "psgd_kron": (
        {"precondition_frequency": 2},
        partial(pytorch_optimizer.Kron, pre_conditioner_update_probability=0.5),
    ),
    "scion": ({}, lambda params: pytorch_optimizer.SCION(params, **_scion_arguments())),
    "shampoo": (
        {
            "lr": 0.1,
            "betas": (0.0, 0.9),
            "shampoo_beta": 1.0,
            "precondition_frequency": 1,
            "graft": False,
            "matrix_eps": 0.01,
        },
        lambda params: pytorch_optimizer.Shampoo([p for p in params if p.ndim > 1], lr=0.1, matrix_eps=0.01),
    ),
    "sparse_adam": ({}, _sparse_adam),
}
# These peers need more than parameters and gradients: a model with names, and estimates of the Hessian.
NOT_DRIVEN = ("adam_mini", "sophia")


def catalogue():
    """Each built-in rule whose entry begins by saying that it matches a torch optimizer that the tests install."""
    for name in fo.rules.__all__:
        definition = getattr(fo.rules, name)
        found = re.search(
            r"Matches `((torch\.optim|pytorch_optimizer|prodigyopt|schedulefree)\.[A-Z]\w+)`", definition.__doc__
        )
        if found and not definition.wraps and name not in NOT_DRIVEN:
            hyper, make = _SPELLED.get(name, ({}, None))
            rule, other = definition(**hyper), load_peer(found[1])
            yield Case(name, rule, make or partial(other, **arguments_for(other, rule, {})))


@fo.rule
def shortened(p, g, s, inner):
    return p + 0.99 * fo.update(inner, p, g)


@fo.rule
def tiring(p, g, s, inner):
    return p + fo.where(s.t > 150, 0.999, 1) * fo.update(inner, p, g)


def planted_in(case):
    """Mistakes that any rule can be given. One matrix shows them, and is quicker."""
    case = case._replace(options={"shapes": [(6, 8)]})
    yield case._replace(name=f"{case.name}: 1% short", rule=shortened(case.rule), causes={"constant"})
    yield case._replace(
        name=f"{case.name}: 0.1% short after step 150",
        rule=tiring(case.rule),
        causes={"constant", "branch"},
        detail="on step 151,",
    )


# Ports of peers that cast, draw noise or decompose


def _half_momentum(p, g, state):
    m = state.setdefault("m", torch.zeros_like(p, dtype=torch.bfloat16))
    wide = m.float().lerp_(g.to(torch.float32), 0.1)
    m.copy_(wide)
    return wide.mul_(0.01).add_(g.half().mul_(1e-3)) + 1e-3 * g  # each cast is a copy, which is then written


@fo.rule
def half_momentum(p, g, s):
    s.m = fo.lerp(s.m, g, 0.1)
    return p - 0.01 * s.m - 2e-3 * g


def _langevin(p, g, state, lr):
    return lr * g + torch.empty_like(p).normal_(0.0, (2 * lr) ** 0.5)


@fo.rule
def langevin(p, g, s, *, lr=0.01, slip=""):
    noise = {"silent": 0, "uniform": fo.uniform()}.get(slip, fo.normal())
    return p - lr * g - fo.sqrt((1 if slip == "cold" else 2) * lr) * noise


def _dropping(p, g, state):
    if state["t"] == 1:
        state["m"] = torch.nn.init.uniform_(torch.empty_like(p), -1, 1)
    state["m"] = 0.9 * state["m"] + g * torch.bernoulli(torch.full_like(g, 0.7))
    return 0.01 * state["m"] * torch.rand(())


@fo.rule
def dropping(p, g, s):
    s.init(m=2 * fo.uniform() - 1)
    s.m = 0.9 * s.m + g * (fo.uniform() < 0.7)
    return p - 0.01 * s.m * fo.uniform(())


def _sketched(p, g, state):
    """It keeps a seed, and draws its projection again on each step."""
    seed = torch.Generator().manual_seed(1000 * len(g) + (state["t"] - 1) // 7)
    r = torch.randn(3, len(g), generator=seed, dtype=torch.float32)
    return 0.01 * r.T @ (r @ g)


@fo.rule
def sketched(p, g, s):
    s.init(r=0.0, shape=(p.shape[0], 3))
    if s.t % 7 == 1:
        s.r = fo.normal((p.shape[0], 3))
    return p - 0.01 * s.r @ (s.r.mT @ g)


def _subspace(p, g, state):
    """Its momentum outlives each basis, so the signs of the vectors matter."""
    if state["t"] % 5 == 1:
        state["basis"] = torch.svd(g.float()).V[:, :3]
    state["m"] = 0.9 * state.get("m", 0) + g @ state["basis"]
    return 0.01 * state["m"] @ state["basis"].T


@fo.rule
def subspace(p, g, s, *, way="svd"):
    rows, columns = p.shape
    s.init(basis=0.0, shape=(columns, 3))
    s.init(m=0.0, shape=(rows, 3))
    if s.t % 5 == 1:
        vectors = fo.eigh(g.mT @ g).eigenvectors[:, ::-1] if way == "eigh" else fo.svd(g.mT).U
        s.basis = vectors[:, 1:4] if way == "second" else vectors[:, :3]
    s.m = 0.9 * s.m + g @ s.basis
    return p - 0.01 * s.m @ s.basis.mT


def _polar(p, g, state):
    q, _ = torch.linalg.qr(g.reshape(2, -1, 4).to(dtype=torch.float32))
    return 0.01 * q.reshape(p.shape)


@fo.rule
def gravity(p, g, s, *, lr=0.01, alpha=0.01, beta=0.9):
    s.init(v=alpha / lr * fo.normal())
    decay = (beta * s.t + 1) / (s.t + 2)
    s.v = decay * s.v + (1 - decay) * g / (1 + (g * fo.amax(abs(g))) ** 2)
    return p - lr * s.v


# Rules with mistakes


@fo.rule
def adamw(p, g, s, *, lr=0.01, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.1, slip=""):
    b1, b2 = betas
    t = s.t + {"ahead": 1, "behind": -1}.get(slip, 0)
    if slip == "coupled":
        g, weight_decay = g + weight_decay * p, 0
    if slip == "clipped":
        g = fo.clip(g, -100, 100)
    s.m = b1 * s.m + (1 - b1) * g
    s.v = b2 * s.v + (1 - b2) * (s.m if slip == "square of m" else g) ** 2
    m, v = (s.m, s.v) if slip == "biased" else (s.m / (1 - b1**t), s.v / (1 - b2**t))
    root = fo.sqrt(v + eps) if slip == "inside" else fo.sqrt(v) + eps
    root = (fo.sqrt(s.v) + eps) / fo.sqrt(1 - b2**t) if slip == "before" else root
    root = fo.maximum(fo.sqrt(v), eps) if slip == "maximum" else root
    if slip == "late if" and s.t >= 300 and p.ndim == 1:
        m = g
    m = fo.where(s.t == 400, g, m) if slip == "late where" else m
    m = m * fo.minimum(1, 200 / s.t) if slip == "late minimum" else m
    m = m * 0.5 ** (s.t // 250) if slip == "late floor" else m
    if slip == "decay after":
        return (1 - lr * weight_decay) * (p - lr * m / root)
    return p - lr * ({"half": 0.5, "climbs": -1}.get(slip, 1) * m / root + weight_decay * p)


@fo.rule
def adamax(p, g, s, *, lr=0.002, betas=(0.9, 0.999), eps=1e-8):
    """The tutorial's, with `eps` outside the maximum."""
    b1, b2 = betas
    s.m = b1 * s.m + (1 - b1) * g
    s.u = fo.maximum(b2 * s.u, abs(g))
    return p - lr / (1 - b1**s.t) * s.m / (s.u + eps)


@fo.rule
def momentum(p, g, s, *, lr=0.1, momentum=0.9, slip=""):
    s.m = momentum * s.m + (1 - momentum if slip == "damped" else 1) * g
    scale = {"aspect": (p.shape[0] / p.shape[-1]) ** 0.5, "normalized": 1 / fo.norm(s.m)}.get(slip, 1)
    return p - lr * scale * (fo.sqrt(s.m) if slip == "root" else s.m) - (1e-3 * p if slip == "shrinks" else 0)


@fo.rule
def evaluated(p, g, s, inner, *, slip=""):
    if s.evaluating:
        return p if slip == "none" or (slip == "late" and s.t > 200) else inner.z if slip == "z" else inner(p, g)
    return inner(p, g)


@fo.rule
def stalling(p, g, s, *, lr=0.1):
    return p if s.t == 90 else p - lr * g


def _in_threes(p, g, state):
    state["sum"] = state.get("sum", 0) + g
    return 0 * g if state["t"] % 3 else 0.1 * state.pop("sum") / 3


def _restarting(p, g, state, restart_interval):
    state["m"] = 0.9 * state.get("m", 0) * (state["t"] % restart_interval != 0) + g
    return 0.1 * state["m"]


ADAMW = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
LANGEVIN, FREE = peer(_langevin, lr=0.01), schedulefree.AdamWScheduleFree
MATRICES = {"shapes": [(6, 8), (8, 6)]}
FREE_RULE = fo.rules.schedule_free_adamw()

PORTS = [
    Case("adamw", adamw(), ADAMW),
    Case("state in bfloat16", half_momentum, peer(_half_momentum)),
    Case("normal noise", langevin, LANGEVIN),
    Case("uniform and Bernoulli noise", dropping, peer(_dropping)),
    Case("noise that starts state", gravity, pytorch_optimizer.Gravity),
    Case("noise from a kept seed", sketched, peer(_sketched), options=MATRICES),
    Case("singular vectors of the transpose", subspace(), peer(_subspace), options=MATRICES),
    Case("eigenvectors for singular vectors", subspace(way="eigh"), peer(_subspace), options=MATRICES),
    Case(
        "a batch of QRs",
        fo.rule(lambda p, g, s: p - 0.01 * fo.qr(g.reshape(2, -1, 4)).Q.reshape(p.shape)),
        peer(_polar),
        options=MATRICES,
    ),
    Case(
        "Muon whose cast protects its momentum",
        fo.rules.muon(nesterov=False),
        partial(torch.optim.Muon, nesterov=False),
        options=MATRICES,
    ),
    Case("evaluation weights", evaluated(FREE_RULE), FREE),
    Case("an inner rule that runs less often", fo.rules.accumulate(fo.rules.sgd(lr=0.1), k=3), peer(_in_threes)),
]

MISTAKES = [
    Case("half the step", adamw(slip="half"), ADAMW, {"constant"}, "factor, 0.5."),
    Case("the wrong sign", adamw(slip="climbs"), ADAMW, {"constant"}, "Check the sign"),
    Case("another lr", adamw(lr=0.03), ADAMW, {"values"}, "lr is 0.03 here and 0.01 in the peer."),
    Case("other betas", adamw(betas=(0.8, 0.999)), ADAMW, {"values"}, "betas is (0.8, 0.999) here"),
    Case("another eps", adamw(eps=1e-12), ADAMW, {"values"}, "eps is 1e-12 here"),
    Case("eps under the root", adamw(slip="inside"), ADAMW, {"eps"}, "on step 1, in tensor 0 of shape (16, 24)"),
    Case("eps before the correction", adamw(slip="before"), ADAMW, {"eps"}),
    Case("eps as a bound", adamw(slip="maximum"), ADAMW, {"eps"}),
    Case("a tiny eps as a bound", adamw(slip="maximum", eps=1e-15), partial(ADAMW, eps=1e-15), {"eps"}, "near 1e-08."),
    Case("eps outside AdaMax's maximum", adamax, torch.optim.Adamax, {"eps"}),
    Case("a count from 2", adamw(slip="ahead"), ADAMW, {"count"}, "s.t - 1 in place"),
    Case("a count from 0", adamw(slip="behind"), ADAMW, {"count"}, "s.t + 1 in place"),
    Case("coupled decay", adamw(slip="coupled"), ADAMW, {"decay"}),
    Case("decay after the step", adamw(slip="decay after"), ADAMW, {"decay", "constant"}, "the weight decay:"),
    Case("no bias correction", adamw(slip="biased"), ADAMW, {"schedule"}),
    Case("the square of the momentum", adamw(slip="square of m"), ADAMW, {"term"}, "betas[0] at zero"),
    Case("a high clip", adamw(slip="clipped"), ADAMW, set(), "near 10000."),
    Case("an if on step 300", adamw(slip="late if"), ADAMW, {"branch", "term"}, "on step 300, in tensor 2"),
    Case("a where on step 400", adamw(slip="late where"), ADAMW, {"branch", "term"}, "on step 400,"),
    Case("a minimum from step 201", adamw(slip="late minimum"), ADAMW, {"branch", "schedule"}, "on step 201,"),
    Case("a floor from step 250", adamw(slip="late floor"), ADAMW, {"branch", "constant"}, "on step 250,"),
    Case("an inner rule's step 90", fo.rules.accumulate(stalling, k=3), peer(_in_threes), {"branch"}, "on step 270,"),
    Case("a restart that only the peer has", momentum, peer(_restarting, restart_interval=200), set(), "on step 200,"),
    Case("damped momentum", momentum(slip="damped"), SGD, {"constant", "term"}, "factor, 0.1."),
    Case("a scale by shape", momentum(slip="aspect"), SGD, {"shape"}, "1.22474 for (24, 16), 1 for (33,)"),
    Case("a normalized step", momentum(slip="normalized"), SGD, {"norm"}),
    Case("a hidden decay", momentum(slip="shrinks"), SGD, {"weights"}),
    Case("a root of a negative", momentum(slip="root"), SGD, {"rule's NaN"}),
    Case(
        "no Nesterov", fo.rules.sgd(lr=0.1, momentum=0.9), partial(SGD, nesterov=True), {"values"}, "nesterov is False"
    ),
    Case(
        "a flag that the peer lacks",
        fo.rules.sgd(lr=0.1, momentum=0.9, nesterov=True),
        peer(_restarting, restart_interval=10**6),
        {"flag"},
        "nesterov=False",
    ),
    Case("Prodigy's d_coef", fo.rules.prodigy(d_coef=2.0), prodigyopt.Prodigy, {"values"}, "d_coef is 2.0"),
    Case("no evaluation weights", evaluated(FREE_RULE, slip="none"), FREE, {"evaluation"}),
    Case("evaluation at z", evaluated(FREE_RULE, slip="z"), FREE, {"evaluation"}),
    Case(
        "evaluation after step 200", evaluated(FREE_RULE, slip="late"), FREE, {"evaluation", "branch"}, "after step 210"
    ),
    Case("no noise", langevin(slip="silent"), LANGEVIN, {"peer's noise"}),
    Case("uniform noise for normal", langevin(slip="uniform"), LANGEVIN, {"peer's noise"}),
    Case("too little noise", langevin(slip="cold"), LANGEVIN, {"small"}),
    Case("noise that the peer lacks", langevin, partial(torch.optim.SGD, lr=0.01), {"rule's noise"}),
    Case("the wrong singular vectors", subspace(way="second"), peer(_subspace), set(), options=MATRICES),
    Case(
        "four steps of Newton-Schulz",
        fo.rules.muon(ns_steps=4),
        torch.optim.Muon,
        {"values"},
        "ns_steps is 4",
        MATRICES,
    ),
    Case(
        "a coefficient's last digit",
        fo.rules.muon(ns_coefficients=(3.4445, -4.775, 2.0316)),
        torch.optim.Muon,
        {"values"},
        "",
        MATRICES,
    ),
]
