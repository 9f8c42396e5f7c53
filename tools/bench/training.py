"""The peak memory and the time of a whole training step: forward, backward and AdamW, each in a process of its own."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from .entrants import PARAMS, as_tensor
from .memory import MEGABYTE, peak_of
from .models import Shapes, count, filled
from .race import Figure
from .storage import STORAGE

WIDTH, HEADS = 768, 12
LAYER: Shapes = [(WIDTH,), (3 * WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH,), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)]
TOKENS = 2  # so that activations, which no optimizer can shrink, are too small to count
STEPS = 8  # the first allocates the state, and is not timed
BYTES = "bytes a parameter"

INT8, INT4 = "bfloat16, residual, int8 state", "bfloat16, stochastic, int4 state"
GOALS = {INT8: 5.2, INT4: 3.2}  # with in_backward


class Model(NamedTuple):
    layers: int
    vocabulary: int
    is_tied: bool

    @property
    def shapes(self) -> Shapes:
        return [(self.vocabulary, WIDTH)] * (1 if self.is_tied else 2) + LAYER * self.layers


DEEP = Model(20, 4096, is_tied=False)  # its largest tensor is 2% of it, as in a language model of 7 billion
DEEPER = DEEP._replace(layers=60)  # a bucket and the largest gradient are no larger, so they count for less
GPT2 = Model(12, 50257, is_tied=True)  # here that is 31%


class Setup(NamedTuple):
    weights: str
    make: Callable[..., Any]
    is_mixed: bool = False
    is_hooked: bool = False  # torch's recipe for a step in backward: an optimizer and a hook for each parameter


class Cost(NamedTuple):
    peak: float  # in bytes a parameter
    whole: float  # in milliseconds
    optimizer: float


def _loss(params: list[Any], model: Model) -> Any:
    import torch
    from torch.nn.functional import cross_entropy, embedding, gelu, linear, rms_norm, scaled_dot_product_attention

    tables, tokens = 1 if model.is_tied else 2, torch.arange(TOKENS + 1)
    x = embedding(tokens[:-1], params[0])
    for first in range(tables, len(params), len(LAYER)):
        gain, qkv, mix, second_gain, up, down = params[first : first + len(LAYER)]
        q, k, v = linear(rms_norm(x, (WIDTH,), gain), qkv).unflatten(-1, (3, HEADS, -1)).permute(1, 2, 0, 3)
        x = x + linear(scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1).flatten(1), mix)
        x = x + linear(gelu(linear(rms_norm(x, (WIDTH,), second_gain), up)), down)
    return cross_entropy(linear(x, params[tables - 1]), tokens[1:])


def _step(optimizer: Any, *_: object) -> None:
    optimizer.step()
    optimizer.zero_grad()


def _train(setup: Setup, model: Model, steps: int, times: list[tuple[float, float]]) -> None:
    import torch

    params = [torch.nn.Parameter(as_tensor(array)) for array in filled(model.shapes, PARAMS, setup.weights)]
    optimizer = None if setup.is_hooked else setup.make(params)
    hooks = [p.register_post_accumulate_grad_hook(partial(_step, setup.make([p]))) for p in params if setup.is_hooked]
    for _ in range(steps):
        start = time.perf_counter()
        with torch.autocast("cpu", enabled=setup.is_mixed):
            loss = _loss(params, model)
        loss.backward()
        middle = time.perf_counter()
        if optimizer:
            optimizer.step()
        stepped = time.perf_counter()
        if optimizer:
            optimizer.zero_grad()
        times.append((time.perf_counter() - start, stepped - middle))
        if not loss.isfinite():
            raise AssertionError(f"the loss is {loss} with {setup}")
    for hook in hooks:  # or the parameters would keep each other alive
        hook.remove()


def _measure(setup: Setup, model: Model) -> Cost:
    times: list[tuple[float, float]] = []
    _train(setup, model._replace(layers=1), 2, [])  # loads and compiles everything
    megabytes = peak_of(lambda: _train(setup, model, STEPS, times))
    whole, optimizer = (1e3 * statistics.median(each) for each in zip(*times[1:], strict=True))
    return Cost(megabytes * MEGABYTE / count(model.shapes), whole, optimizer)


def cost(setup: Setup, model: Model = DEEP) -> Cost:
    """Forking saves seconds of imports. It is safe because this process computes nothing, so has no threads."""
    import torch._dynamo  # noqa: F401

    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(_measure, setup, model).result()


def ours(name: str, in_backward: bool = False) -> Setup:
    import fusedopt.torch

    storage = STORAGE[name]
    return Setup(storage.weights, partial(fusedopt.torch.AdamW, in_backward=in_backward, **storage.options))


def _figures(work: str, against: str, mine: Cost, theirs: Cost, in_backward: bool) -> Iterator[Figure]:
    work += ", in_backward" * in_backward
    against += ", in hooks" * in_backward
    yield Figure(f"{work}: peak", against, mine.peak, theirs.peak, unit=BYTES)
    yield Figure(f"{work}: whole step", against, mine.whole, theirs.whole)
    if not in_backward:
        yield Figure(f"{work}: step()", against, mine.optimizer, theirs.optimizer)


def training() -> Iterator[Figure]:
    import torch

    fused = partial(torch.optim.AdamW, fused=True)
    for in_backward in (False, True):
        peers = {  # by the weights of ours that each stands beside
            "float32": ("torch fused, float32", Setup("float32", fused, is_hooked=in_backward)),
            "bfloat16": ("torch fused, mixed precision", Setup("float32", fused, True, in_backward)),
        }
        theirs = {weights: cost(setup) for weights, (_, setup) in peers.items()}
        for name, storage in STORAGE.items():
            mine = cost(ours(name, in_backward))
            yield from _figures(name, peers[storage.weights][0], mine, theirs[storage.weights], in_backward)
            if in_backward and name in GOALS:
                for model, peak in {DEEP: mine.peak, DEEPER: cost(ours(name, True), DEEPER).peak}.items():
                    work = f"{count(model.shapes) / 1e6:.0f}M parameters, {name}, in_backward: peak"
                    yield Figure(work, "the goal", peak, GOALS[name], 1, BYTES)
    within, after = (cost(ours(INT4, in_backward), GPT2).peak for in_backward in (True, False))
    yield Figure(f"GPT-2 small, {INT4}, in_backward: peak", "without in_backward", within, after, unit=BYTES)


def against_torchao() -> Iterator[Figure]:
    from torchao.optim import AdamW4bit, AdamW8bit

    for name, peer in {"bfloat16, stochastic, int8 state": AdamW8bit, INT4: AdamW4bit}.items():
        for in_backward in (False, True):
            theirs = cost(Setup("bfloat16", partial(peer, bf16_stochastic_round=True), is_hooked=in_backward))
            yield from _figures(name, f"torchao {peer.__name__}", cost(ours(name, in_backward)), theirs, in_backward)
