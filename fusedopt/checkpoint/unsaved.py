"""Schedules and arrays are not saved, so the optimizer that loads must have been given them again."""

from collections.abc import Container, Iterable

# An older checkpoint does not say whether a missing hyperparameter was a schedule, or is new to the rule since.
_OFTEN_SCHEDULED = ("lr", "betas", "momentum", "weight_decay")


def likely_unsaved(names: Iterable[str], saved: Container[str]) -> list[str]:
    """For a checkpoint that does not list them: those of the rule's `names` that it must have left out."""
    return [name for name in names if name in _OFTEN_SCHEDULED and name not in saved]


def not_given_again(name: str, group: object) -> str:
    """The message for one that the loading optimizer has a plain value for."""
    return (
        f"its {name!r} in the group {group!r} was a schedule or an array, which is not saved, and this optimizer has a "
        f"plain value. Give it the same {name} again. To go on with a number, set that after the load."
    )
