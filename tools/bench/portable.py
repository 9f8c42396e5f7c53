"""The torch back end, forced on the CPU."""

from collections.abc import Iterator
from functools import partial

from .entrants import torch_like
from .isolation import isolated
from .memory import MEGABYTE, peak_of
from .models import MODELS, count
from .race import OURS, Figure, race

FOREACH = "torch foreach"


def speed() -> Iterator[Figure]:
    import torch

    import fusedopt.torch

    ours = partial(fusedopt.torch.AdamW, backend="torch")
    for model in ("GPT-2 small", "1,000 tensors of 256"):
        optimizers = {OURS: ours, FOREACH: partial(torch.optim.AdamW, foreach=True)}
        makers = {name: partial(torch_like, MODELS[model], make) for name, make in optimizers.items()}
        yield race(f'AdamW with backend="torch", {model}', makers).figure(FOREACH, 0.8)


def _temporaries(state_dtype: str | None) -> float:
    import fusedopt.torch

    make = partial(fusedopt.torch.AdamW, backend="torch", state_dtype=state_dtype)
    entrant = torch_like(MODELS["GPT-2 small"], make)
    entrant.step()
    return peak_of(entrant.step)


def memory() -> Iterator[Figure]:
    largest = 4 * max(count([shape]) for shape in MODELS["GPT-2 small"]) / MEGABYTE
    for state_dtype in (None, "int8", "int4"):
        work = f'Temporaries of AdamW with backend="torch" and {state_dtype or "float32"} state, GPT-2 small'
        yield Figure(work, "four times the largest tensor", isolated(_temporaries, state_dtype), 4 * largest, 1, "MB")
