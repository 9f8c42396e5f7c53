"""Learns AdamW's rate and weight decay by differentiating through twenty of its steps.

A linear classifier is trained on 100 digits, and its loss on 500 others flows back to both hyperparameters.
"""

import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy

import fusedopt.torch as ft

digits = load_digits()
images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
TRAINING, HELD_OUT = slice(100), slice(100, 600)


def held_out_loss(lr: torch.Tensor, weight_decay: torch.Tensor) -> torch.Tensor:
    weight = torch.zeros(64, 10, requires_grad=True).clone()  # autograd lets nothing write to a leaf
    optimizer = ft.AdamW([weight], lr=lr, weight_decay=weight_decay, eps=1e-4, differentiable=True)
    for _ in range(20):
        loss = cross_entropy(images[TRAINING] @ weight.clone(), labels[TRAINING])
        (weight.grad,) = torch.autograd.grad(loss, weight, create_graph=True)
        optimizer.step()
    return cross_entropy(images[HELD_OUT] @ weight, labels[HELD_OUT])


def main(rounds: int = 20) -> list[float]:
    logarithms = torch.tensor([0.005, 1.0]).log().requires_grad_()  # which keeps both above zero
    outer, losses = ft.Adam([logarithms], lr=0.3), []
    for _ in range(rounds):
        lr, weight_decay = logarithms.exp()
        loss = held_out_loss(lr, weight_decay)
        losses.append(loss.item())
        print(f"lr {lr.item():.4f}, weight_decay {weight_decay.item():.4f}: held-out loss {losses[-1]:.3f}")
        (logarithms.grad,) = torch.autograd.grad(loss, logarithms)
        outer.step()
    return losses


if __name__ == "__main__":
    main()
