"""Finds the line at which a step in the kernels' precision parts from the same step in float64."""

from collections.abc import Sequence

import numpy as np

from ..language.formula import formula
from ..language.graph import Node, live
from .reference import Reference
from .shares import Share


def lost_precision(
    exact: Reference, rounded: Reference, share: Share, roots: Sequence[Node], allowed: float
) -> list[list[str]]:
    """For each root, lines on the operation that its error comes from. None if it is within `allowed`.

    It goes back from the root through the operands that are wrong, so an error that does no harm is not blamed.
    """
    nodes = live(roots)
    values = dict(zip(nodes, zip(exact.values(share, nodes), rounded.values(share, nodes), strict=True), strict=True))
    gaps = {node: _gaps(*pair) for node, pair in values.items()}
    errors = {node: float(own.max(initial=0.0)) for node, own in gaps.items()}

    def account(node: Node) -> list[str]:
        if errors[node] <= allowed:
            return []
        while wrong := [arg for arg in node.args if errors[arg] > allowed]:
            node = max(wrong, key=errors.__getitem__)
        wanted, got = (float(own.flat[gaps[node].argmax()]) for own in values[node])
        is_tiny = abs(wanted) < np.finfo(share.compute).smallest_normal
        verb = "overflows" if not np.isfinite(got) else "underflows" if is_tiny else "loses its digits"
        line = [f"{node.origin}   {node.origin.text}".rstrip()] if node.origin else []
        return [*line, f"{formula(node)} {verb} in {share.compute}: it is {got:.6g}, where float64 has {wanted:.6g}"]

    return [account(root) for root in roots]


def _gaps(exact: np.ndarray, rounded: np.ndarray) -> np.ndarray:
    """Relative to the largest exact value. Zero where that is not finite itself."""
    exact, is_finite = exact.astype(np.float64), np.isfinite(exact)
    largest = np.max(abs(exact), initial=0.0, where=is_finite) or 1.0
    with np.errstate(all="ignore"):
        return np.where(is_finite, np.nan_to_num(abs(rounded - exact) / largest, nan=np.inf, posinf=np.inf), 0.0)
