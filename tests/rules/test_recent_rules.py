"""The recent rules and wrappers, beside pytorch_optimizer, optax and schedulefree."""

import functools

import numpy as np
import optax
import pytorch_optimizer
import schedulefree
import torch
from pytorch_optimizer.base.optimizer import BaseOptimizer
from pytorch_optimizer.optimizer.grokfast import gradfilter_ema
from rules.peers import TorchRun, around_torch, arrays, optax_peer, schedule_free_peer
from rules.trial import Trial, assert_close, on_every_backend, problem

import fusedopt as fo


def package_peer(make, spelled=lambda run, **hyper: hyper):
    """`spelled(run, **hyper)` gives a group's keys for our hyperparameters, and sets those that are attributes."""

    def peer(params, steps):
        run = TorchRun(make, params, foreach=False)
        for grads, hyper in steps:
            run.set_grads(grads)
            run.step(**spelled(run, **hyper))
            yield {"weights": run.weights}

    return peer


def optax_adopt(lr, betas, eps, weight_decay, decouple, clip_power):
    clipping = {"use_clipping": False} if clip_power is None else {"clip_value_fn": lambda n: n**clip_power}
    scale = optax.contrib.scale_by_adopt(*betas, eps, **clipping)
    if not decouple:
        return optax.chain(optax.add_decayed_weights(weight_decay), scale, optax.scale(-lr))
    decay = optax.conditionally_transform(optax.add_decayed_weights(weight_decay), lambda step: step > 0)
    return optax.chain(scale, decay, optax.scale(-lr))


class Mars(pytorch_optimizer.MARS):
    apply_ams_bound = staticmethod(functools.partial(BaseOptimizer.apply_ams_bound, exp_avg_sq_eps=0.0))

    # It adds eps before the bias correction, and its authors after.
    def optimize_mixed(self, *given):
        return super().optimize_mixed(*given[:-1], given[-1] * (1 - given[5][1] ** given[9]) ** 0.5)

    def optimize_1d(self, *given):
        return super().optimize_1d(*given[:-1], given[-1] * (1 - given[4][1] ** given[5]) ** 0.5)


def as_came(run, eps, clip_threshold, **hyper):
    (run.optimizer.eps1, run.optimizer.eps2), run.optimizer.clip_threshold = eps, clip_threshold
    return hyper


def as_sophia_h(lr, rho, eps, weight_decay, betas):
    return {"lr": lr / rho, "p": rho, "eps": eps / rho, "weight_decay": weight_decay * rho, "betas": betas}


def sophia_h(params, steps):
    run = TorchRun(pytorch_optimizer.SophiaH, params, foreach=False)
    for grads, hyper in steps:
        hyper = dict(hyper)
        hessian = hyper.pop("hessian")
        run.set_grads(grads)
        run.optimizer.param_groups[0].update(as_sophia_h(**hyper))
        run.optimizer.step(hessian=[torch.full_like(p, hessian) for p in run.params.values()])
        yield {"weights": run.weights}


def adam_mini_blocks(params, steps):
    """The package picks blocks by name and keeps float32 state, so this calls its step for heads on our own."""
    weights, states = {key: torch.tensor(value) for key, value in params.items()}, {}
    for t, (grads, hyper) in enumerate(steps, 1):
        lr, (b1, b2) = hyper["lr"], hyper["betas"]
        for key, p in weights.items():
            zeros = torch.zeros_like(p).view(hyper["blocks"] or len(p), -1)
            state = states.setdefault(key, {"m": zeros, "head": len(zeros), "v_mean": zeros[:, 0].clone()})
            p.mul_(1 - lr * hyper["weight_decay"])
            rest = lr, b1, b2, 1 - b1**t, (1 - b2**t) ** 0.5, hyper["eps"]
            pytorch_optimizer.AdamMini.step_attn_proj(
                p.view(-1), torch.tensor(grads[key]), state, zeros.shape[1], *rest
            )
        yield {"weights": arrays(weights)}


@around_torch
def masked(run, eps):
    before = [p.clone() for p in run.params.values()]
    run.step()
    for p, old in zip(run.params.values(), before, strict=True):
        step = old - p
        moving = (step * p.grad > 0).sum().item()
        BaseOptimizer.apply_cautious(step, p.grad)
        p.copy_(old - step * (moving + 1) / max(moving, eps * p.numel()))


@around_torch
def filtered(run, alpha, lamb):
    model = torch.nn.ParameterDict(run.params)
    run.averages = gradfilter_ema(model, getattr(run, "averages", None), alpha, lamb)
    run.step()


def clipped_by_unit(clipping, eps):
    def clip(grads, params):
        def one(key):
            axes = tuple(range(params[key].ndim > 1, params[key].ndim))
            return optax.adaptive_grad_clip(clipping, eps, axes).update(grads[key], (), params[key])[0]

        return {key: one(key) for key in grads}

    return optax.chain(optax.stateless(clip), optax.adam(0.01))


def against(name, peer, fixed=(), **hyper):
    return Trial(name, peer, hyper, fixed, peer_dtype="float64")


TRIALS = [
    against("adam_mini", adam_mini_blocks, ("blocks",)),
    against("adam_mini", adam_mini_blocks, ("blocks",), blocks=1),
    against("adopt", optax_peer(optax_adopt)),
    against("adopt", optax_peer(optax_adopt), ("clip_power",), decouple=True, weight_decay=0.1, clip_power=None),
    against("mars", package_peer(Mars)),
    against("mars", package_peer(Mars), optimize_1d=True),
    against("sophia", sophia_h, hessian=10.0),
    against("stable_adamw", package_peer(pytorch_optimizer.StableAdamW)),
    against("came", package_peer(pytorch_optimizer.CAME, as_came)),
    against("schedule_free_sgd", schedule_free_peer(schedulefree.SGDScheduleFree), warmup_steps=10, r=0.5),
    against("cautious", masked),
    against("grokfast", filtered),
    against("adaptive_clip", optax_peer(clipped_by_unit), clipping=1.0),
]


@on_every_backend(TRIALS)
def test_weights_match_the_reference(trial, backend, dtype):
    trial.check(backend, dtype)


def test_sophia_takes_an_estimate_of_either_sign_on_some_steps(backend):
    params, grads = problem("float64", 12)
    params = {"matrix": params["matrix"]}
    hyper = {"lr": 0.01, "rho": 0.04, "eps": 1e-12, "weight_decay": 0.1, "betas": (0.9, 0.8)}
    run = TorchRun(pytorch_optimizer.SophiaH, params, update_period=5, foreach=False, **as_sophia_h(**hyper))
    params = backend.put(params)
    opt = backend.optimizer(params, fo.rules.sophia(**hyper))
    for step, tree in enumerate(grads):
        grad = {"matrix": tree["matrix"]}
        estimate = None if step % 5 else {"matrix": 50 + 100 * grads[step - 1]["matrix"]}
        opt.step(backend.put(grad), **({"hessian": backend.put(estimate)} if estimate else {}))
        run.set_grads(grad)
        run.optimizer.step(hessian=estimate and [torch.tensor(estimate["matrix"])])
    assert_close(backend.get(params), run.weights, 1e-10)


def test_cautious_keeps_the_sign_of_a_change_too_small_for_its_weight():
    weights = np.float32([1e6, 1e6, 0, 0])
    fo.Optimizer(weights, fo.rules.cautious(fo.rules.sgd(lr=2**-10))).step(np.float32([1, -1, 1, 0]))
    np.testing.assert_allclose(weights, [1e6, 1e6, -(2**-10) / 0.75, 0])
