"""The optimizer of Karpathy's nanochat as one rule, which trains a classifier of handwritten digits.

python examples/nanochat_optimizer.py

Hidden matrices get Muon with five refinements: rows of equal length going in, Polar Express, the norm of an orthogonal
matrix coming out, NorMuon's second moment, and cautious weight decay. All else gets AdamW.
"""

import torch
from sklearn.datasets import load_digits

import fusedopt as fo
import fusedopt.torch as ft

# nanochat's Polar Express, whose margin is 2%. `coefficients="polar_express"` has the paper's 1%.
COEFFICIENTS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)


@fo.rule
def nanochat(p, g, s, *, lr=0.02, weight_decay=0.0, momentum=0.95, beta2=0.9, betas=(0.8, 0.95), hidden=True):
    if p.ndim < 2 or not hidden:
        b1, b2 = betas
        s.m, s.v = fo.lerp(g, s.m, b1), fo.lerp(g**2, s.v, b2)
        return (1 - lr * weight_decay) * p - lr / (1 - b1**s.t) * s.m / (fo.sqrt(s.v / (1 - b2**s.t)) + 1e-10)
    rows, columns = p.shape
    neuron = "row" if rows >= columns else "column"
    s.init(v=0.0, per=neuron)
    s.m = fo.lerp(g, s.m, momentum)
    x = fo.lerp(g, s.m, momentum)
    x *= fo.norm(x) / rows**0.5 / fo.maximum(fo.norm(x, per="row"), 1e-6)
    x = fo.orthogonalize(
        x, 5, COEFFICIENTS, eps=1.01 * fo.norm(x) + 1e-6
    )  # it divides by the larger of eps and the norm
    x *= min(rows, columns) ** 0.5 / fo.maximum(fo.norm(x), 1e-6)
    s.v = fo.lerp(fo.mean(x**2, per=neuron), s.v, beta2)
    u = x * fo.rsqrt(fo.maximum(s.v, 1e-10))
    u *= fo.norm(x) / fo.maximum(fo.norm(u), 1e-10)
    return p - lr * max(1, rows / columns) ** 0.5 * (u + weight_decay * (u * p >= 0) * p)


def main(steps=150):
    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images, order = images.float() / 16, torch.randperm(len(labels))
    train, test = order[450:], order[:450]

    first, second, head = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64), torch.nn.Linear(64, 10)
    model = torch.nn.Sequential(first, torch.nn.ReLU(), second, torch.nn.ReLU(), head)
    groups = [{"params": model[:-1].parameters()}, {"params": head.parameters(), "hidden": False, "lr": 0.01}]
    optimizer = ft.Optimizer(groups, nanochat(weight_decay=0.1))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for step in range(steps):
        batch = train[torch.randint(len(train), (128,))]
        loss = torch.nn.functional.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 30 == 0:
            print(f"step {step:3}   loss {loss.item():.4f}")
    print(f"{(model(images[test]).argmax(1) == labels[test]).float().mean():.1%} of {len(test)} held-out digits right")


if __name__ == "__main__":
    main()
