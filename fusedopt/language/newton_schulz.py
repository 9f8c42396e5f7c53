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

# Amsel et al. 2025: each is the best quintic for the range of singular values that the steps before it leave, from
# 0.001 to 1 at first. They are stretched by a margin, so that rounding cannot push a value out of that range.
_POLAR_EXPRESS = [
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
]
_POLAR_EXPRESS_LIMIT = (1.875, -1.25, 0.375)
_MARGIN = 1.01


def orthogonalize(
    x: Expr,
    steps: int = 5,
    coefficients: Triple | Sequence[Triple] | str = (3.4445, -4.775, 2.0315),
    precision: str | None = "bfloat16",
    *,
    eps: Operand = 1e-7,
) -> Expr:
    """Move the singular values of each matrix towards 1, by Newton-Schulz iterations on its smaller side.

    `x` is divided by its norm, or by `eps` if that is larger. Then each step maps a singular value `s` to
    `a * s + b * s**3 + c * s**5`. `coefficients` is `(a, b, c)`, or one such triple for each step. The defaults are
    Muon's (Jordan 2024), which leave the values between about 0.7 and 1.2.

    `coefficients="polar_express"` (Amsel et al. 2025) divides by 1.01 times the norm. Five steps leave each value that
    is over a thousandth of the norm between 0.84 and 1.13, and further steps bring it to 1.
    """
    own, triples = shape(x), _for_each_step(coefficients, operator.index(steps))
    if len(own) < 2:
        raise rule_error(f"fo.orthogonalize needs 2 or more axes, but this value has shape {own}. Branch on p.ndim.")
    short, long = sorted(own[-2:])
    is_tall = own[-2] > own[-1]
    # A schedule such as Polar Express has no room for the rounding that a shared Gram matrix adds in bfloat16: a value
    # that is pushed past its polynomial's range grows without bound.
    may_pair = precision is None or _is_triple(coefficients)
    size = norm(x, per=tuple(range(len(own) - 2)))
    x = x / maximum(_MARGIN * size if isinstance(coefficients, str) else size, eps)
    x = x.mT if is_tall else x

    def polynomial(gram: Expr, b: Operand, c: Operand) -> Expr:
        return b * gram + c * matmul(gram, gram.mT, precision)

    while triples:
        a, b, c = triples.pop(0)
        gram = matmul(x, x.mT, precision)
        if triples and long >= 2 * short and may_pair:
            # The next step needs only the next Gram matrix, which three small products give in place of two long ones.
            # With a third step from the same start, bfloat16's errors grow past 1.3 on a gradient of low rank.
            factor = a * eye(short) + polynomial(gram, b, c)
            gram = matmul(matmul(factor, gram, precision), factor.mT, precision)
            a, b, c = triples.pop(0)
            x = matmul(a * factor + matmul(polynomial(gram, b, c), factor, precision), x, precision)
        else:
            x = a * x + matmul(polynomial(gram, b, c), x, precision)
    return x.mT if is_tall else x


def _is_triple(value: Any) -> bool:
    return isinstance(value, Sequence) and len(value) == 3 and not any(isinstance(x, Sequence) for x in value)


def _for_each_step(coefficients: Any, steps: int) -> list[Triple]:
    if not 0 <= steps < MAX_OPERATIONS:
        raise rule_error(
            f"fo.orthogonalize cannot take {steps:,} steps. Each is unrolled, and a rule has at most "
            f"{MAX_OPERATIONS:,} operations. Muon takes 5 steps."
        )
    if isinstance(coefficients, str) and coefficients == "polar_express":
        stretched: list[Triple] = [(a / _MARGIN, b / _MARGIN**3, c / _MARGIN**5) for a, b, c in _POLAR_EXPRESS]
        return (stretched + [_POLAR_EXPRESS_LIMIT] * steps)[:steps]
    if _is_triple(coefficients):
        return [coefficients] * steps
    if not isinstance(coefficients, Sequence) or len(coefficients) != steps or not all(map(_is_triple, coefficients)):
        raise rule_error(
            f'coefficients must be "polar_express", a triple, or one for each of the {steps} steps, not '
            f"{coefficients!r}."
        )
    return list(coefficients)
