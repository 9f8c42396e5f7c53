"""The rules that match optax, or their authors' package."""

import optax
import prodigyopt
import schedulefree
from rules.peers import optax_peer, schedule_free_peer, torch_peer
from rules.trial import Trial, on_every_backend


def against_optax(name, make, **hyper):
    def with_optax_names(lr, betas=(), **rest):
        return make(lr, **dict(zip(("b1", "b2", "b3"), betas, strict=False)), **rest)

    return Trial(name, optax_peer(with_optax_names), hyper, peer_dtype="float64")


def decayed_yogi(lr, weight_decay, **hyper):
    return optax.chain(optax.scale_by_yogi(**hyper), optax.add_decayed_weights(weight_decay), optax.scale(-lr))


def classical_momentum(lr, momentum, nesterov):
    return optax.chain(optax.scale(-lr), optax.trace(momentum, nesterov))


def windowgrad(lr, rho, eps):
    return optax.rmsprop(lr, decay=rho, eps=eps, eps_in_sqrt=True)


def against_prodigyopt(fixed=(), **hyper):
    # Its step size amplifies rounding, so only float64 can be compared.
    return Trial("prodigy", torch_peer(prodigyopt.Prodigy, with_state=False), hyper, fixed, dtypes=("float64",))


SCHEDULE_FREE = schedule_free_peer(schedulefree.AdamWScheduleFree)
TRIALS = [
    against_optax("lion", optax.lion, lr=0.01, weight_decay=0.1),
    against_optax("adabelief", optax.adabelief),
    against_optax("yogi", decayed_yogi),
    against_optax("adan", optax.adan),
    against_optax("ademamix", optax.contrib.ademamix),
    against_optax("lamb", optax.lamb, lr=0.01),
    against_optax("lars", optax.lars),
    against_optax("lars", optax.lars, nesterov=True, weight_decay=0.1),
    against_optax("novograd", optax.novograd),
    against_optax("classical_momentum", classical_momentum),
    against_optax("classical_momentum", classical_momentum, nesterov=True),
    against_optax("windowgrad", windowgrad),
    Trial("schedule_free_adamw", SCHEDULE_FREE, peer_dtype="float64"),
    Trial("schedule_free_adamw", SCHEDULE_FREE, {"warmup_steps": 10, "r": 0.5}, peer_dtype="float64"),
    against_prodigyopt(growth_rate=1.2),
    against_prodigyopt(lr=0.5, use_bias_correction=True, safeguard_warmup=True, decouple=False, weight_decay=0.01),
    against_prodigyopt(betas=(0.0, 0.99), weight_decay=0.01, growth_rate=1.2, fixed=("betas",)),
]


@on_every_backend(TRIALS)
def test_weights_match_the_reference(trial, backend, dtype):
    trial.check(backend, dtype)
