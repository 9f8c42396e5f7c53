"""A small transformer that predicts the next character of Python's own language reference."""

import math
from functools import cache
from pydoc_data.topics import topics

import numpy as np
import torch
from torch.nn import functional

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 64, 4, 2, 32, 16
VOCABULARY = 128
HIDDEN = ("qkv", "mix", "up", "down")
EVALUATION_WINDOWS = 512


@cache
def windows():
    """Runs of characters to train on, and others held out. Topics quote each other, so repeated paragraphs go."""
    paragraphs = dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    held_out = [text for n, text in enumerate(paragraphs) if n % 10 == 0]
    training = [text for n, text in enumerate(paragraphs) if n % 10]
    training, held_out = (
        torch.tensor(list("\n".join(part).encode("ascii", "ignore"))).unfold(0, CONTEXT + 1, 1)
        for part in (training, held_out)
    )
    return training, held_out[:: len(held_out) // EVALUATION_WINDOWS][:EVALUATION_WINDOWS]


def first_weights(rng):
    shapes = {"tokens": (VOCABULARY, WIDTH), "positions": (CONTEXT, WIDTH), "head": (WIDTH, VOCABULARY)}
    block = {"qkv": (WIDTH, 3 * WIDTH), "mix": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    shapes |= {f"{name}{layer}": shape for layer in range(LAYERS) for name, shape in block.items()}
    gains = {f"gain{n}": np.ones(WIDTH) for n in range(2 * LAYERS + 1)}
    return gains | {name: rng.normal(0, 0.05, shape) for name, shape in shapes.items()}


def loss(w, batch):
    """A transformer's cross entropy on each next character, in nats."""

    def norm(x, n):
        return functional.layer_norm(x, (WIDTH,), w[f"gain{n}"])

    x = functional.embedding(batch[:, :-1], w["tokens"]) + w["positions"]
    for n in range(LAYERS):
        q, k, v = (norm(x, 2 * n) @ w[f"qkv{n}"]).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2) @ w[f"mix{n}"]
        x = x + functional.gelu(norm(x, 2 * n + 1) @ w[f"up{n}"]) @ w[f"down{n}"]
    return functional.cross_entropy((norm(x, 2 * LAYERS) @ w["head"]).flatten(0, 1), batch[:, 1:].flatten())


def rate(step, steps):
    """As a share of the peak."""
    return min(1, 20 * (step + 1) / steps) * (0.55 + 0.45 * math.cos(math.pi * step / steps))
