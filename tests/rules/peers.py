"""Other libraries' optimizers, driven as `Trial` wants."""

from contextlib import contextmanager

import jax
import numpy as np
import optax
import torch


def arrays(tensors):
    return {key: torch.as_tensor(value).detach().numpy().copy() for key, value in tensors.items()}


@contextmanager
def _default_dtype(dtype):
    """torch keeps the scalar state of ASGD and NAdam in its default dtype."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class _Widening(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(value):
            return torch.float64 if value is torch.float32 or value is torch.bfloat16 else value

        function = torch.Tensor.double if function in (torch.Tensor.float, torch.Tensor.bfloat16) else function
        return function(*map(widened, args), **{name: widened(value) for name, value in (kwargs or {}).items()})


@contextmanager
def in_float64():
    """A peer's casts to float32 and bfloat16 give float64, and nothing is compiled."""
    with torch.compiler.set_stance("force_eager"), _default_dtype(torch.float64), _Widening():
        yield


class TorchRun:
    def __init__(self, make, params, **hyper):
        self.params = {key: torch.nn.Parameter(torch.tensor(value)) for key, value in params.items()}
        self.optimizer = make(self.params.values(), **hyper)

    def set_grads(self, grads, layout=torch.as_tensor):
        for key, param in self.params.items():
            param.grad = None if grads[key] is None else layout(torch.tensor(grads[key]))

    def step(self, **hyper):
        self.optimizer.param_groups[0].update(hyper)
        with _default_dtype(torch.float64):
            self.optimizer.step()

    @property
    def weights(self):
        return arrays(self.params)

    @property
    def state(self):
        return {key: arrays(self.optimizer.state[param]) for key, param in self.params.items()}


def torch_peer(make, layout=torch.as_tensor, with_state=True):
    def peer(params, steps):
        run = TorchRun(make, params, **steps[0][1])
        for grads, hyper in steps:
            run.set_grads(grads, layout)
            run.step(**hyper)
            yield {"weights": run.weights} | ({"state": run.state} if with_state else {})

    return peer


def around_torch(step):
    """`step(run, **hyper)` steps torch's Adam, whose gradients are set, and may return reports."""

    def peer(params, steps):
        run = TorchRun(torch.optim.Adam, params, lr=0.01)
        for grads, hyper in steps:
            run.set_grads(grads)
            with torch.no_grad():
                reports = step(run, **hyper) or {}
            yield {"weights": run.weights, "reports": reports}

    return peer


def schedule_free_peer(make):
    def peer(params, steps):
        run = TorchRun(make, params, **steps[0][1])
        run.optimizer.train()
        for grads, hyper in steps:
            run.set_grads(grads)
            run.step(**hyper)
            weights = run.weights
            run.optimizer.eval()
            yield {"weights": weights, "evaluating": run.weights}
            run.optimizer.train()

    return peer


def optax_steps(make, params, steps):
    """The parameters after each step, in float64: in float32, optax's own bias correction is off by 1e-5."""
    static = {key: value for key, value in steps[0][1].items() if isinstance(value, int)}

    @jax.jit
    def step(params, state, grads, hyper):
        updates, state = make(**hyper | static).update(grads, state, params)
        return optax.apply_updates(params, updates), state

    with jax.enable_x64():
        state = make(**steps[0][1]).init(params)
    for grads, hyper in steps:
        with jax.enable_x64():
            params, state = step(params, state, grads, hyper)
        yield jax.tree.map(np.array, params)


def optax_peer(make):
    return lambda params, steps: ({"weights": weights} for weights in optax_steps(make, params, steps))
