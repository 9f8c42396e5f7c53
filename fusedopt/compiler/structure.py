"""Finds the square matrices of a trace that are symmetric or triangular, which halves the work of a product."""

from collections.abc import Sequence

from ..language.extents import Shape
from ..language.graph import Node
from ..language.ops import OPS
from ..language.shapes import shape_of

_LONGEST_CHAIN = 8  # of the factors of a product that are followed, as each squaring would double them
_ELEMENTWISE = {*OPS, "spread"}
_OPPOSITE = {"upper": "lower", "lower": "upper"}

Chain = tuple[tuple[Node, bool], ...]  # the factors of a product, and whether each is transposed


class Structure:
    """What holds in exact arithmetic for the last two axes of each value, whatever the inputs are.

    Polynomials in one symmetric matrix commute, so their product is symmetric. That is not used where the back end
    `rounds` a product to bfloat16, after which its factors are too far from commuting.
    """

    def __init__(self, nodes: Sequence[Node], parameter: Shape, rounds: bool) -> None:
        self.symmetric: set[Node] = set()
        self.triangles: dict[Node, str] = {}  # "upper" or "lower": where the values that may not be zero are
        self._parameter, self._rounds = parameter, rounds
        self._chains: dict[Node, Chain] = {}
        self.variables: dict[Node, Node | None] = {}  # the matrix that each is a polynomial in; None for the identity
        for node in nodes:
            if node.op == "matmul":
                self._product(node)
            elif is_transposed(node):
                self._transpose(node)
            elif node.op in ("eq", "le") and (side := _side_of_diagonal(*node.args)):
                if node.op == "eq":
                    self.symmetric.add(node)
                else:
                    self.triangles[node] = side
            elif node.op in _ELEMENTWISE and any(arg in self.symmetric or arg in self.triangles for arg in node.args):
                self._elementwise(node)

    def _chain(self, node: Node) -> Chain:
        return self._chains.get(node) or ((node, False),)

    def _reversed(self, chain: Chain) -> Chain:
        return tuple([(node, not flipped and node not in self.symmetric) for node, flipped in chain[::-1]])

    def _transpose(self, node: Node) -> None:
        (source,) = node.args
        self._chains[node] = self._reversed(self._chain(source))
        if source in self.symmetric:
            self.symmetric.add(node)
        if source in self.variables:
            self.variables[node] = self.variables[source]
        if source in self.triangles:
            self.triangles[node] = _OPPOSITE[self.triangles[source]]

    def _product(self, node: Node) -> None:
        a, b = node.args
        chain = self._chain(a) + self._chain(b)
        commutes = not (self._rounds and node.attr) and self._is_polynomial(node, node.args)
        if commutes or chain == self._reversed(chain):
            self.symmetric.add(node)
            self.variables.setdefault(node, node)
        elif len(chain) <= _LONGEST_CHAIN:
            self._chains[node] = chain
        self._keep_triangle(node, node.args)

    def _elementwise(self, node: Node) -> None:
        matrices = [arg for arg in node.args if shape_of(arg, self._parameter)[-2:] not in ((), (1,), (1, 1))]
        if matrices and self.symmetric.issuperset(matrices):
            self.symmetric.add(node)
            is_sum = node.op in ("add", "sub", "neg", "spread") and len(matrices) == len(node.args)
            is_multiple = node.op == "mul" and len(matrices) == 1
            if node.op == "where" and _is_identity(*node.args):
                self.variables[node] = None
            elif not ((is_sum or is_multiple) and self._is_polynomial(node, matrices)):
                self.variables[node] = node
        elif node.op == "where" and _is_zero(node.args[2]):
            self._keep_triangle(node, node.args[:1])
        elif node.op in ("add", "sub", "neg", "spread", "where"):
            self._keep_triangle(node, node.args[-2:])

    def _is_polynomial(self, node: Node, terms: Sequence[Node]) -> bool:
        """Whether the terms are polynomials in one matrix. If so, `node` is noted as another."""
        if not all(term in self.variables for term in terms):
            return False
        variables = {self.variables[term] for term in terms} - {None}
        if len(variables) > 1:
            return False
        self.variables[node] = next(iter(variables), None)
        return True

    def _keep_triangle(self, node: Node, sources: Sequence[Node]) -> None:
        side = self.triangles.get(sources[0])
        if side and all(self.triangles.get(source) == side for source in sources):
            self.triangles[node] = side


def is_transposed(node: Node) -> bool:
    """Whether it is `x.mT`."""
    return node.op == "transpose" and node.attr == (*range(len(node.attr) - 2), len(node.attr) - 1, len(node.attr) - 2)


def _side_of_diagonal(a: Node, b: Node) -> str | None:
    """The triangle in which `a <= b`, if they are the row and the column of each entry of a square matrix."""
    for rows, columns, side in ((a, b, "upper"), (b, a, "lower")):
        is_pair = columns.op == "arange" and rows.op == "reshape" and rows.args == (columns,)
        if is_pair and rows.shape == (columns.attr, 1) and columns.attr > 1:
            return side
    return None


def _is_zero(node: Node) -> bool:
    return node.op == "const" and node.attr == 0


def _is_identity(condition: Node, inside: Node, outside: Node) -> bool:
    """Whether `where` of these is a multiple of it."""
    is_diagonal = condition.op == "eq" and bool(_side_of_diagonal(*condition.args))
    return is_diagonal and inside.op == "const" and _is_zero(outside)
