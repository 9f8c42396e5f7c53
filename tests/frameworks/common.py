"""A small task that each framework trains, with one of our classes and with torch's."""

import pytest
import torch

import fusedopt.torch as ft

# Adam hides the scale of the gradients, and SGD shows it.
SETTINGS = {"AdamW": {"lr": 0.01, "weight_decay": 0.1}, "SGD": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}}
MAX_NORM = 0.3  # below that of most of the task's gradients
BATCH = 4

each_class = pytest.mark.parametrize("name", SETTINGS)


def network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.LayerNorm(8), torch.nn.Tanh(), torch.nn.Linear(8, 3))


def examples():
    """Six batches."""
    x = torch.randn(6 * BATCH, 6, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(x, x[:, :3].argmax(1))


def loader():
    return torch.utils.data.DataLoader(examples(), BATCH)


def loss_of(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])


def assert_same_training(ours, theirs):
    """Within what one other rounding of a 16-bit activation can cost, which is far less than the weights have moved."""
    ours, theirs, start = (torch.nn.utils.parameters_to_vector(m.parameters()) for m in (ours, theirs, network()))
    assert (theirs - start).abs().max() > 0.02
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4)


def assert_drops_in(train, folder):
    """`train(library, folder, resume)` gives a model. It saves half way into `folder`, or goes on from `resume`."""
    theirs, ours = train(torch.optim, folder / "torch", None), train(ft, folder / "ours", None)
    assert_same_training(ours, theirs)
    resumed = train(ft, folder / "resumed", folder / "ours")
    torch.testing.assert_close(resumed.state_dict(), ours.state_dict(), rtol=0, atol=0)
    assert_same_training(train(ft, folder / "from torch", folder / "torch"), theirs)
    assert_same_training(train(torch.optim, folder / "to torch", folder / "ours"), theirs)
