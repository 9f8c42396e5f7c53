"""Sharpness-aware minimization (SAM, Foret et al. 2021) as two rules, which train a classifier of handwritten digits.

python examples/sharpness_aware.py

SAM takes two gradients a step, and a rule never runs the model. So one rule climbs to the worst weights nearby, and a
second, given the gradient there, steps from where the first began.
"""

import autograd
import autograd.numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fusedopt as fo


@fo.rule
def climb(p, g, s, *, rho=0.05):
    s.start = p
    return p + rho / (fo.norm(g, per="model") + 1e-12) * g


@fo.rule
def descend(p, g, s, inner, *, start=0.0):
    return inner(start, g)


def sam(params, rule, rho=0.05):
    """Gives the function that takes one step. Its argument finds the gradients at the current weights."""
    up, down = fo.Optimizer(params, climb(rho=rho)), fo.Optimizer(params, descend(rule))

    def step(gradients):
        up.step(gradients())
        down.step(gradients(), **{"descend.start": {name: up.state[name]["start"] for name in params}})

    return step


def logits(params, images):
    return np.tanh(images @ params["hidden"] + params["bias"]) @ params["head"]


def loss(params, images, labels):
    scores = logits(params, images)
    return np.mean(np.log(np.sum(np.exp(scores), axis=1)) - scores[np.arange(len(labels)), labels])


def main(steps=300):
    images, labels = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(images / 16, labels, random_state=0)
    random = np.random.default_rng(0)
    params = {"hidden": random.normal(0, 0.125, (64, 64)), "bias": np.zeros(64), "head": np.zeros((64, 10))}
    step, gradient = sam(params, fo.rules.adamw(lr=0.01)), autograd.grad(loss)
    for number in range(steps):
        batch = random.integers(len(labels), size=64)
        step(lambda batch=batch: gradient(params, images[batch], labels[batch]))
        if number % 60 == 0:
            print(f"step {number:3}   loss {loss(params, images, labels):.4f}")
    accuracy = np.mean(logits(params, test_images).argmax(axis=1) == test_labels)
    print(f"{accuracy:.1%} of {len(test_labels)} held-out digits right")


if __name__ == "__main__":
    main()
