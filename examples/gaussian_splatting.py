"""Fit 2D Gaussians to a picture, one window at a time. Only the Gaussians in the window are stepped.

python examples/gaussian_splatting.py [--state-dtype int8] [--output splats.png]
"""

import argparse
import math

import torch
from PIL import Image, ImageDraw
from tqdm import trange

import fusedopt.torch as ft

RATES = {"centers": 1e-3, "log_sizes": 2e-2, "angles": 3e-2, "opacities": 3e-2, "colors": 1e-2}
WAVES = 4  # along each axis. A color is a sum of 16 waves over the picture, as in 3D it is one of 16 harmonics


def draw(size):
    """A house under the sun, as (size, size, 3) values from 0 to 1."""
    picture = Image.new("RGB", (400, 400))
    pen = ImageDraw.Draw(picture)
    for y in range(400):
        pen.line([0, y, 400, y], (70 + y // 2, 140 + y // 4, 230))
    pen.ellipse([270, 40, 360, 130], "gold")
    pen.ellipse([-150, 270, 550, 600], "forestgreen")
    pen.rectangle([80, 200, 220, 320], "ivory")
    pen.polygon([60, 200, 150, 120, 240, 200], "firebrick")
    pen.rectangle([105, 250, 140, 320], "saddlebrown")
    pen.rectangle([165, 230, 200, 265], "navy")
    pixels = bytearray(picture.resize((size, size), Image.Resampling.LANCZOS).tobytes())
    return torch.frombuffer(pixels, dtype=torch.uint8).reshape(size, size, 3) / 255


def scatter(count, target):
    """Round Gaussians at random places, each with the color that the picture has there."""
    centers, colors = torch.rand(count, 2), torch.zeros(count, WAVES**2, 3)
    colors[:, 0] = target[(centers * len(target)).long().unbind(1)]
    values = {
        "centers": centers,
        "log_sizes": torch.full((count, 2), math.log(1 / count**0.5)),
        "angles": math.pi * torch.rand(count),
        "opacities": torch.zeros(count),
        "colors": colors,
    }
    return {name: torch.nn.Parameter(value) for name, value in values.items()}


def render(splats, points):
    """The colors at `points`, and which Gaussians reach the box around them."""
    reach = 3 * splats["log_sizes"].amax(1, keepdim=True).exp()
    visible = ((splats["centers"] + reach > points.amin(0)) & (splats["centers"] - reach < points.amax(0))).all(1)
    centers, log_sizes, angles, opacities, colors = (splats[name][visible] for name in RATES)
    x, y = (points[:, axis, None] - centers[:, axis] for axis in (0, 1))
    cos, sin, (long, wide) = angles.cos(), angles.sin(), (-log_sizes).exp().T
    distances = ((cos * x + sin * y) * long) ** 2 + ((cos * y - sin * x) * wide) ** 2
    weights = opacities.sigmoid() * (torch.exp(-0.5 * distances.clamp(max=9)) - math.exp(-4.5)) ** 2
    weights = weights / (weights.sum(1, keepdim=True) + 1e-8)
    across, down = torch.cos(math.pi * points.T[:, :, None] * torch.arange(WAVES))
    waves = (across[:, :, None] * down[:, None, :]).reshape(-1, WAVES**2, 1)
    waves[:, 1:] /= WAVES**2  # they only tint the first, which is constant
    return ((weights @ colors.flatten(1)).unflatten(1, (-1, 3)) * waves).sum(1), visible


@torch.no_grad()
def densify_and_prune(splats, optimizer, pull):
    """Drop the faintest twentieth, and split the quarter whose centers are pulled hardest."""
    strength = splats["opacities"].sigmoid() * splats["log_sizes"].sum(1).exp()
    kept = strength.argsort(descending=True)[: len(pull) - len(pull) // 20]
    kept = kept[pull[kept].argsort(descending=True)]
    parents = kept[: len(kept) // 4]
    shift = 0.5 * splats["log_sizes"][parents].exp().amin(1, keepdim=True) * torch.randn(len(parents), 2)
    splats["log_sizes"][parents] -= math.log(1.2)
    for group in optimizer.param_groups:
        name, (old,) = group["name"], group["params"]
        new = torch.cat([old[kept], old[parents] + (shift if name == "centers" else 0)])
        splats[name] = group["params"][0] = torch.nn.Parameter(new)
        # The state is edited as that of torch's own optimizers is, whatever format it is stored in.
        optimizer.state[splats[name]] = {
            key: value if key == "step" else torch.cat([value[kept], value[parents]])
            for key, value in optimizer.state.pop(old).items()
        }
    return len(pull) - len(kept), len(parents)


def fit(state_dtype=None, size=96, window=24, count=128, steps=1200, rounds=6):
    """Returns the picture, its fit, and the optimizer."""
    torch.manual_seed(0)
    target = draw(size)
    splats = scatter(count, target)
    places = (torch.cartesian_prod(*2 * [torch.arange(size)]).reshape(size, size, 2) + 0.5) / size
    groups = [{"params": [splats[name]], "lr": lr, "name": name} for name, lr in RATES.items()]
    optimizer = ft.SelectiveAdam(groups, eps=1e-15, betas=(0.9, 0.99), state_dtype=state_dtype)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    pull, every = torch.zeros(count), steps // (rounds + 2)
    for step in (progress := trange(1, steps + 1)):
        corner = (torch.randint(size + window, (2,)) - window).clamp(0, size - window).tolist()
        part = tuple(slice(start, start + window) for start in corner)
        colors, visible = render(splats, places[part].flatten(0, 1))
        torch.nn.functional.mse_loss(colors, target[part].flatten(0, 1)).backward()
        pull += splats["centers"].grad.norm(dim=1)
        optimizer.step(visible)
        optimizer.zero_grad()
        schedule.step()
        if step % every == 0 and step <= rounds * every:
            pruned, split = densify_and_prune(splats, optimizer, pull)
            pull = torch.zeros(len(splats["centers"]))
            progress.write(f"step {step}: pruned {pruned} and split {split}, which leaves {len(pull)}")
    with torch.no_grad():
        return target, render(splats, places.flatten(0, 1))[0].reshape(target.shape).clamp(0, 1), optimizer


def main(arguments=None, **settings):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--state-dtype", choices=["float32", "bfloat16", "int8"], default="float32")
    parser.add_argument("--output", default="splats.png", help="gets the picture, with the fit on its right")
    options = parser.parse_args(arguments)
    target, fitted, optimizer = fit(options.state_dtype, **settings)
    both = Image.fromarray((255 * torch.cat([target, fitted], 1)).round().byte().numpy())
    both.resize((4 * both.width, 4 * both.height), Image.Resampling.NEAREST).save(options.output)
    stored = sum(value.nbytes for own in optimizer.state_dict()["state"].values() for value in own.values())
    print(f"{-10 * math.log10((fitted - target).square().mean()):.1f} dB PSNR, with {stored} bytes of state")
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
