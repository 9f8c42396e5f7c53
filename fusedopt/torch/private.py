"""Looks up torch's private names when a feature needs them, so that one that has gone stops only that feature."""

import pkgutil
from typing import Any

import torch


class MissingFromTorch(RuntimeError):
    """This version of torch lacks a private name that a feature needs."""


def private(name: str, feature: str) -> Any:
    """The object of that dotted name, as `pkgutil.resolve_name` takes it."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise MissingFromTorch(
            f"{feature} needs {name.replace(':', '.')}, which torch {torch.__version__} lacks. Upgrade fusedopt, or "
            "use an earlier torch."
        ) from None
