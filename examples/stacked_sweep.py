"""Train 64 small networks at once, each with its own learning rate and betas, and plot the sweep.

python examples/stacked_sweep.py [sweep.svg]
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

import fusedopt as fo

STEPS, BATCH, HIDDEN = 200, 32, 32
RATES = [3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0]
BETAS = [(0, 0.9), (0.5, 0.95), (0.8, 0.98), (0.9, 0.99), (0.95, 0.995), (0.98, 0.998), (0.99, 0.999), (0.995, 0.9995)]

images, labels = load_digits(return_X_y=True)
images, test_images, labels, test_labels = train_test_split(images.astype("float32") / 16, labels, random_state=0)


def forward(params, images):
    hidden = np.maximum(images @ params["w1"] + params["b1"], 0)
    return hidden, hidden @ params["w2"] + params["b2"]


def gradient(params, images, labels):
    hidden, logits = forward(params, images)
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    d_logits = (odds / odds.sum(-1, keepdims=True) - (labels[:, None] == np.arange(10))) / len(images)
    d_hidden = d_logits @ params["w2"].swapaxes(1, 2) * (hidden > 0)
    grads = {"w1": images.T @ d_hidden, "w2": hidden.swapaxes(1, 2) @ d_logits}
    return grads | {"b1": d_hidden.sum(1, keepdims=True), "b2": d_logits.sum(1, keepdims=True)}


@threadpool_limits.wrap(1, "blas")  # for matrices this small, more threads only wait for each other
def train(models, rule, steps=STEPS):
    """Every tensor has one model for each index of its first axis. All start alike and see the same batches."""
    random = np.random.default_rng(0)
    one = {
        "w1": random.standard_normal((64, HIDDEN), "float32") / 8,
        "b1": np.zeros((1, HIDDEN), "float32"),
        "w2": random.standard_normal((HIDDEN, 10), "float32") / HIDDEN**0.5,
        "b2": np.zeros((1, 10), "float32"),
    }
    params = {name: np.stack([p] * models) for name, p in one.items()}
    opt = fo.Optimizer(params, rule)
    for batch in random.integers(len(images), size=(steps, BATCH)):
        opt.step(gradient(params, images[batch], labels[batch]))
    return params


def sweep(steps=STEPS):
    """Each of the three arrays has shape (64, 1, 1), so it broadcasts to all four tensors."""
    grid = np.array([(lr, *betas) for betas in BETAS for lr in RATES])
    lr, beta1, beta2 = grid.T.reshape(3, -1, 1, 1)
    return train(len(grid), fo.rules.adamw(lr=lr, betas=(beta1, beta2)), steps)


def heat_map(accuracy):
    """An SVG picture with a row for each pair of betas and a column for each rate."""

    def text(x, y, words, style=""):
        return f'<text x="{x}" y="{y}" {style}>{words}</text>'

    parts = ['<rect width="660" height="430" fill="white"/>']
    parts += [text(385, 28, f"Held-out digits right after {STEPS} steps of AdamW, in %", 'font-size="16"')]
    parts += [text(385, 415, "learning rate"), text(65, 44, "betas")]
    parts += [text(161 + 64 * j, 390, f"{lr:g}") for j, lr in enumerate(RATES)]
    parts += [text(65, 75 + 40 * i, f"{b1:g}, {b2:g}") for i, (b1, b2) in enumerate(BETAS)]
    for (i, j), share in np.ndenumerate(accuracy):
        x, y, depth = 130 + 64 * j, 50 + 40 * i, share**8  # the power spreads out the good scores
        red, green, blue = (round(light + depth * (dark - light)) for light, dark in [(240, 0), (245, 45), (250, 110)])
        parts += [f'<rect x="{x}" y="{y}" width="62" height="38" fill="rgb({red},{green},{blue})"/>']
        style = f'fill="{"white" if depth > 0.55 else "black"}"' + ' font-weight="bold"' * int(share == accuracy.max())
        parts += [text(x + 31, y + 25, f"{100 * share:.1f}", style)]
    head = 'xmlns="http://www.w3.org/2000/svg" width="660" height="430" font-family="sans-serif" font-size="14"'
    return "\n".join([f'<svg {head} text-anchor="middle">', *parts, "</svg>\n"])


def main(path="sweep.svg"):
    guesses = forward(sweep(), test_images)[1].argmax(-1)
    accuracy = (guesses == test_labels).mean(-1).reshape(len(BETAS), len(RATES))
    i, j = np.unravel_index(accuracy.argmax(), accuracy.shape)
    print(f"the best has lr={RATES[j]} and betas={BETAS[i]}: {accuracy.max():.1%} of {len(test_labels)} held-out right")
    Path(path).write_text(heat_map(accuracy), encoding="utf-8")
    print(f"the plot of all {accuracy.size} is in {path}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
