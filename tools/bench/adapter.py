"""The PyTorch adapter: steps alone, and whole training loops."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .dense import NOISE
from .entrants import DEFAULT, FUSED, torch_like
from .models import MODELS
from .race import OURS, Entrant, Figure, race


def adapter() -> Iterator[Figure]:
    import torch

    import fusedopt.torch

    fused = partial(torch.optim.AdamW, fused=True)
    for model, fresh, goal in [
        ("1,000 tensors of 256", False, 10),
        ("1,000 tensors of 256", True, 10),
        ("784-128-10 MLP", False, NOISE),
        ("GPT-2 small", False, 0.95),
    ]:
        optimizers = {OURS: fusedopt.torch.AdamW, FUSED: fused}
        makers = {name: partial(torch_like, MODELS[model], make, fresh=fresh) for name, make in optimizers.items()}
        yield race(f"fusedopt.torch.AdamW, {model}{', fresh gradients' * fresh}", makers).figure(FUSED, goal)

    shapes = MODELS["1,000 tensors of 256"]
    makers = {name: partial(torch_like, shapes, partial(_with_state_read, make)) for name, make in optimizers.items()}
    yield race("fusedopt.torch.AdamW, 1,000 tensors of 256, after .state was read", makers).figure(FUSED, 10)

    makers = {name: partial(_step_in_a_loop, make) for name, make in optimizers.items()}
    yield race("The step in a 784-128-10 MLP's loop, with a new rate and new gradients", makers).figure(FUSED, 1.5)

    after = "without in_backward"
    makers = {OURS: partial(_deep_loop, in_backward=True), after: partial(_deep_loop, in_backward=False)}
    yield race("Whole loop, 200 layers of 256 x 256, in_backward", makers, 8).figure(after, 1)

    clipped = partial(fusedopt.torch.AdamW, max_grad_norm=1.0)
    for label, mine, peer, theirs, goal in [
        ("AdamW", fusedopt.torch.AdamW, FUSED, partial(_loop, fused), NOISE),
        ("AdamW with max_grad_norm", clipped, "clip_grad_norm_, then torch fused", partial(_loop, fused, 1.0), 1),
        ("NAdam", fusedopt.torch.NAdam, DEFAULT, partial(_loop, torch.optim.NAdam), 1),
    ]:
        makers = {OURS: partial(_loop, mine), peer: theirs}
        yield race(f"Whole loop, 13M-weight transformer, {label}", makers, 5, tolerance=0.05).figure(peer, goal)


def _with_state_read(make: Callable[..., Any], params: list[Any]) -> Any:
    """An optimizer whose state has been looked at, as a logger does."""
    optimizer = make(params)
    optimizer.step()
    assert optimizer.state[params[0]]["step"] == 1
    return optimizer


def _step_in_a_loop(make: Callable[..., Any]) -> Entrant:
    """Only the step is timed. A scheduler and both passes over 64 examples run before it, and cool the caches."""
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(784, 128), torch.nn.Tanh(), torch.nn.Linear(128, 10))
    optimizer, random = make(model.parameters()), torch.Generator().manual_seed(0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99999)

    def prepare() -> None:
        if next(model.parameters()).grad is not None:
            scheduler.step()
        optimizer.zero_grad()
        inputs, labels = torch.randn(64, 784, generator=random), torch.randint(10, (64,), generator=random)
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()

    return Entrant(optimizer.step, lambda: [param.detach() for param in model.parameters()], prepare=prepare)


def _deep_loop(in_backward: bool) -> Entrant:
    """Forward, backward and step on 32 examples. The layers are residual, so that no gradient vanishes."""
    import torch

    import fusedopt.torch

    torch.manual_seed(0)
    layers, inputs = torch.nn.ModuleList(torch.nn.Linear(256, 256) for _ in range(200)), torch.randn(32, 256)
    optimizer = fusedopt.torch.AdamW(layers.parameters(), lr=1e-5, in_backward=in_backward)

    def step() -> None:
        optimizer.zero_grad()
        values = inputs
        for layer in layers:
            values = torch.add(values, layer(values), alpha=0.05)
        values.square().mean().backward()
        optimizer.step()

    return Entrant(step, lambda: [param.detach() for param in layers.parameters()])


def _loop(make: Callable[..., Any], clip: float | None = None) -> Entrant:
    """Forward, backward and step on 128 tokens."""
    import torch

    torch.manual_seed(0)
    layers = [torch.nn.TransformerEncoderLayer(512, 8, dropout=0.0, batch_first=True) for _ in range(4)]
    model, inputs, targets = torch.nn.Sequential(*layers), torch.randn(2, 64, 512), torch.randn(2, 64, 512)
    optimizer = make(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()

    return Entrant(step, lambda: [param.detach() for param in model.parameters() if param.ndim > 1])
