"""The torch back end, forced on the CPU."""

from collections.abc import Iterator
from functools import partial

from .entrants import torch_like
from .memory import MEGABYTE, peak_of
from .models import MODELS, Shapes
from .race import OURS, Figure, race

FOREACH = "torch foreach"


def speed() -> Iterator[Figure]:
    import torch

    import fusedopt.torch

    ours = partial(fusedopt.torch.AdamW, backend="torch")
    models = {name: MODELS[name] for name in ("GPT-2 small", "1,000 tensors of 256")}
    models["1,000 tensors of 100 lengths"] = [(206 + i % 100,) for i in range(1000)]
    for model, shapes in models.items():
        optimizers = {OURS: ours, FOREACH: partial(torch.optim.AdamW, foreach=True)}
        makers = {name: partial(torch_like, shapes, make) for name, make in optimizers.items()}
        yield race(f'AdamW with backend="torch", {model}', makers).figure(FOREACH, 0.8)


def _temporaries(shapes: Shapes, state_dtype: str | None) -> float:
    import fusedopt.torch

    entrant = torch_like(shapes, partial(fusedopt.torch.AdamW, backend="torch", state_dtype=state_dtype))
    entrant.step()
    return peak_of(entrant.step)


def memory() -> Iterator[Figure]:
    """Narrow state is slow here, so it gets a small model, of which four times as much must take no more."""
    import torch

    torch.set_num_threads(1)  # each operation gets fresh pages, over which threads would only wait for each other
    title, limit = 'Temporaries of AdamW with backend="torch"', 2**25 / MEGABYTE
    yield Figure(f"{title}, GPT-2 small", "32 MiB", _temporaries(MODELS["GPT-2 small"], None), limit, 1, "MB")
    for state_dtype in ("int8", "int4"):
        one, four = (_temporaries([(1024, 768), (768,)] * depth, state_dtype) for depth in (1, 4))
        work = f"{title} and {state_dtype} state, four layers of 1,024 x 768"
        yield Figure(work, "32 MiB", four, limit, 1, "MB")
        yield Figure(work, "one such layer", four, one, 0.9, "MB")
