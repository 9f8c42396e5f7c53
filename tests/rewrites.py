"""Runs a graph rewrite on NumPy arrays, with no optimizer around it."""

from fusedopt.language.graph import Graph, live
from fusedopt.language.primitives import interpret
from fusedopt.language.values import leaf


def evaluate(function, *arrays):
    """The array of the value that `function` returns, or a list if it returns several."""
    graph = Graph()
    result = function(*(leaf(graph, "input", array.dtype.name, n) for n, array in enumerate(arrays)))
    several = isinstance(result, tuple | list)
    roots = [value.node for value in (result if several else [result])]
    values = interpret(live(roots), lambda node: arrays[node.attr])
    return [values[root] for root in roots] if several else values[roots[0]]
