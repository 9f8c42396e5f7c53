"""Range checks. Each is a plain `if`, which NaN fails, and names the hyperparameter and its value."""

from math import inf
from typing import cast

from ..language import where

# A schedule that ends at 0 may round to just below it. torch's schedulers also move the momentum.
_ROUNDING = 1e-12
_SCHEDULED = ("lr", "weight_decay", "momentum", "betas[0]")


def require(holds: object, name: str, value: object, expected: str) -> None:
    if not holds:
        raise ValueError(f"{name} must be {expected}, not {value}.")


def _slack(name: str) -> float:
    return _ROUNDING if name in _SCHEDULED else 0


def at_least(low: float, **values: float) -> None:
    for name, value in values.items():
        require(value >= low - _slack(name), name, value, f"at least {low}")


def positive(**values: float) -> None:
    for name, value in values.items():
        require(value > 0, name, value, "above 0")


def a_number(**values: float) -> None:
    for name, value in values.items():
        require(abs(value) < inf, name, value, "a finite number")


def whole(low: int, **values: float) -> None:
    for name, value in values.items():
        require((value >= low) & (value % 1 == 0), name, value, f"a whole number from {low} up")


def fraction(**values: float) -> None:
    for name, value in values.items():
        require((value >= 0) & (value <= 1), name, value, "from 0 to 1")


def decay_rate(**values: float) -> None:
    for name, value in values.items():
        require((value >= -_slack(name)) & (value < 1), name, value, "at least 0 and below 1")


def one_of(*choices: str | None, **values: str | None) -> None:
    for name, value in values.items():
        require(choices.count(value), name, repr(value), " or ".join(map(repr, choices)))


def checked_rate(lr: float) -> float:
    at_least(0, lr=lr)
    return cast(float, where(lr < 0, 0, lr))


def rounded_rate(lr: float) -> float:
    """0 for a rate that has only rounded to below it. Any other is for its own rule to check."""
    return cast(float, where((lr < 0) & (lr >= -_ROUNDING), 0, lr))


def checked_betas(betas: tuple[float, ...]) -> tuple[float, ...]:
    decay_rate(**{f"betas[{index}]": beta for index, beta in enumerate(betas)})
    return betas


def checked_bounds(low: float | None, high: float | None) -> tuple[float, float]:
    """The bounds, with an infinity for each `None`."""
    low, high = -inf if low is None else low, inf if high is None else high
    require(low <= high, "low", low, f"at most high, which is {high}")
    return low, high


def a_matrix(rule: str, shape: tuple[int, ...]) -> None:
    if len(shape) < 2:
        raise ValueError(
            f"{rule} steps matrices, but this parameter has shape {shape}. Give the others to AdamW in the same "
            f'optimizer: fo.Optimizer(params, {{"blocks.*.weight": fo.rules.{rule}(), "*": fo.rules.adamw()}}), or in '
            f'torch ft.Optimizer([{{"params": matrices, "rule": fo.rules.{rule}()}}, {{"params": others}}], '
            "fo.rules.adamw())."
        )


def newton_schulz(steps: int, coefficients: object, precision: str | None) -> None:
    whole(0, ns_steps=steps)
    require(steps < 100, "ns_steps", steps, "below 100")
    one_of("bfloat16", None, precision=precision)
    if isinstance(coefficients, str) and coefficients == "polar_express":
        return
    is_schedule = isinstance(coefficients, tuple) and all(isinstance(item, tuple) for item in coefficients)
    triples = cast(tuple[object, ...], coefficients) if is_schedule else (coefficients,)
    fits = all(isinstance(triple, tuple) and len(triple) == 3 for triple in triples)
    expected = f'"polar_express", a triple, or one for each of the {int(steps)} steps'
    require(fits and (not is_schedule or len(triples) == steps), "ns_coefficients", repr(coefficients), expected)
    for triple in cast(tuple[tuple[float, ...], ...], triples):
        a_number(**{f"ns_coefficients[{index}]": value for index, value in enumerate(triple)})


def blocks_of(rows: int, split: int | tuple[int, ...] | None) -> None:
    if isinstance(split, tuple):
        for size in split:
            whole(1, split=size)
        require(bool(split) and sum(split) == rows, "split", split, f"sizes that add up to the matrix's {rows} rows")
    elif split is not None:
        require(not isinstance(split, str), "split", repr(split), "a number of blocks, or their sizes")
        whole(1, split=split)
        require(rows % split == 0, "split", split, f"a number that divides the matrix's {rows} rows")
