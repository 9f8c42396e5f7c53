"""Looks up torch's private names when a feature needs them, so that one that has gone stops only that feature."""

import pkgutil
from typing import Any

import torch


class MissingFromTorch(RuntimeError):
    """This version of torch lacks a private name that a feature needs."""

    def __init__(self, feature: str, name: str) -> None:
        super().__init__(
            f"{feature} needs {name}, which torch {torch.__version__} lacks. Upgrade fusedopt, or use an earlier torch."
        )

    def __reduce__(self) -> Any:
        return RuntimeError, self.args


def private(name: str, feature: str) -> Any:
    """The object of that dotted name, as `pkgutil.resolve_name` takes it."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise MissingFromTorch(feature, name.replace(":", ".")) from None
