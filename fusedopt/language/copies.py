"""Tells copies of the weights from other state. Rounding one would round the weights, so they stay wide."""

from collections.abc import Collection, Mapping

from .extents import ELEMENT
from .graph import Node, live

# What a value is: a factor or old state, a multiple of the weights, the weights give or take a step, or something else.
_NEUTRAL, _MULTIPLE, _WEIGHTS, _OTHER = range(4)


def copies_of_weights(stores: Mapping[str, Node], results: Collection[Node]) -> set[str]:
    """The slots that are set to the weights or to an average of them. `results` has each layer's new `p`."""
    kinds: dict[Node, int] = {}
    from_weights: set[Node] = set()
    for node in live(stores.values()):
        if node.op == "param" or not from_weights.isdisjoint(node.args):
            from_weights.add(node)
        is_weights = node.op == "param" or (node in results and node in from_weights)
        kinds[node] = _WEIGHTS if is_weights else _kind(node, [kinds[arg] for arg in node.args])
    return {slot for slot, node in stores.items() if node in results or kinds[node] in (_MULTIPLE, _WEIGHTS)}


def _kind(node: Node, operands: list[int]) -> int:
    if node.extent != ELEMENT or not operands:
        return _OTHER if node.op == "grad" else _NEUTRAL
    if node.op in ("where", "minimum", "maximum", "reshape", "spread"):
        return next((kind for kind in (_WEIGHTS, _MULTIPLE, _OTHER) if kind in operands[-2:]), _NEUTRAL)
    if node.op == "sub" and operands == [_WEIGHTS, _WEIGHTS]:
        return _OTHER  # an update
    if node.op in ("add", "sub"):
        return _WEIGHTS if _WEIGHTS in operands else max(operands)  # a gradient with weight decay is a gradient
    if node.op in ("mul", "div") and sorted(operands) in ([_NEUTRAL, _MULTIPLE], [_NEUTRAL, _WEIGHTS]):
        return _MULTIPLE
    return _OTHER if any(operands) else _NEUTRAL
