"""`orthogonalize`, written in the public language."""

import operator
from collections.abc import Sequence
from typing import Any

from .errors import rule_error
from .expr import Expr, Operand
from .functions import maximum, norm
from .matrices import eye, matmul, shape
from .recorder import MAX_OPERATIONS

Triple = Sequence[Operand]


def orthogonalize(
    x: Expr,
    steps: int = 5,
    coefficients: Triple | Sequence[Triple] = (3.4445, -4.775, 2.0315),
    precision: str | None = "bfloat16",
    *,
    eps: Operand = 1e-7,
) -> Expr:
    """Move the singular values of each matrix towards 1, by Newton-Schulz iterations on its smaller side.

    `x` is divided by its norm, or by `eps` if that is larger. Then each step maps a singular value `s` to
    `a * s + b * s**3 + c * s**5`. `coefficients` is `(a, b, c)`, or one such triple for each step. The defaults are
    Muon's (Jordan 2024), which leave the values between about 0.7 and 1.2.
    """
    own, triples = shape(x), _for_each_step(coefficients, operator.index(steps))
    if len(own) < 2:
        raise rule_error(f"fo.orthogonalize needs 2 or more axes, but this value has shape {own}. Branch on p.ndim.")
    short, long = sorted(own[-2:])
    is_tall = own[-2] > own[-1]
    x = x / maximum(norm(x, per=tuple(range(len(own) - 2))), eps)
    x = x.mT if is_tall else x

    def polynomial(gram: Expr, b: Operand, c: Operand) -> Expr:
        return b * gram + c * matmul(gram, gram.mT, precision)

    while triples:
        a, b, c = triples.pop(0)
        gram = matmul(x, x.mT, precision)
        if triples and long >= 2 * short:
            # The next step needs only the next Gram matrix, which three small products give in place of two long ones.
            # With a third step from the same start, bfloat16's errors grow past 1.3 on a gradient of low rank.
            factor = a * eye(short) + polynomial(gram, b, c)
            gram = matmul(matmul(factor, gram, precision), factor.mT, precision)
            a, b, c = triples.pop(0)
            x = matmul(a * factor + matmul(polynomial(gram, b, c), factor, precision), x, precision)
        else:
            x = a * x + matmul(polynomial(gram, b, c), x, precision)
    return x.mT if is_tall else x


def _for_each_step(coefficients: Any, steps: int) -> list[Triple]:
    def is_triple(value: Any) -> bool:
        return isinstance(value, Sequence) and len(value) == 3 and not any(isinstance(x, Sequence) for x in value)

    if not 0 <= steps < MAX_OPERATIONS:
        raise rule_error(
            f"fo.orthogonalize cannot take {steps:,} steps. Each is unrolled, and a rule has at most "
            f"{MAX_OPERATIONS:,} operations. Muon takes 5 steps."
        )
    if is_triple(coefficients):
        return [coefficients] * steps
    if not isinstance(coefficients, Sequence) or len(coefficients) != steps or not all(map(is_triple, coefficients)):
        raise rule_error(f"coefficients must be a triple, or one for each of the {steps} steps, not {coefficients!r}.")
    return list(coefficients)
