"""What to write in place of a habit from torch or NumPy that the rule language lacks."""

import math
from numbers import Real

from .shapes import integers

PUBLIC: set[str] = set()  # the names that the language exports; the package fills it

PER = 'Say what the result has one value for: per="row" reduces the last axis, and per="column" the one before.'
NORMS = (
    "fo.norm is the Euclidean norm of the elements, and its second argument is per, not an order. The spectral norm is "
    "fo.svd(x).S[..., 0], the nuclear norm fo.sum(fo.svd(x).S), the 1-norm fo.sum(abs(x)), and the largest magnitude "
    "fo.amax(abs(x))."
)

_LAST, _INDEX = "along the last axis", "along the last axis, as an index for fo.take. NumPy's flattens x first"
_MEAN_SQUARE = "fo.mean((x - fo.mean(x)) ** 2)"
_BIASED = "for NumPy's. torch's divides the sum by x.size - 1"

# By names, an expression with the very same values, and any words that follow it. The tests evaluate each.
FORMULAS = {
    "abs absolute": ("abs(x)", ""),
    "pow power": ("x ** y", ""),
    "reciprocal": ("1 / x", ""),
    "clamp": ("fo.clip(x, low, high)", ""),
    "clamp_min": ("fo.maximum(x, low)", ""),
    "clamp_max": ("fo.minimum(x, high)", ""),
    "amin": ("-fo.amax(-x)", ""),
    "masked_fill": ("fo.where(mask, value, x)", ""),
    "nan_to_num": ("fo.where(fo.isfinite(x), x, 0)", "if infinities may become 0 too"),
    "any": ("fo.sum(x != 0) > 0", ""),
    "all": ("fo.sum(x == 0) == 0", ""),
    "count_nonzero": ("fo.sum(x != 0)", ""),
    "dot vdot inner": ("fo.sum(x * y)", "for vectors, and x @ y for a product of matrices"),
    "outer": ("x[:, None] * y", ""),
    "var": (_MEAN_SQUARE, _BIASED),
    "std": (f"fo.sqrt({_MEAN_SQUARE})", _BIASED),
    "cosine_similarity": ('fo.sum(x * y, per="row") / (fo.norm(x, per="row") * fo.norm(y, per="row"))', "for rows"),
    "normalize": ('x / fo.maximum(fo.norm(x, per="row"), 1e-12)', "for rows"),
    "sigmoid expit": ("1 / (1 + fo.exp(-x))", ""),
    "softplus": ("fo.maximum(x, 0) + fo.log1p(fo.exp(-abs(x)))", ""),
    "relu": ("fo.maximum(x, 0)", ""),
    "sgn": ("fo.sign(x)", ""),
    "tan": ("fo.sin(x) / fo.cos(x)", ""),
    "atan arctan": ("fo.atan2(x, 1)", ""),
    "hypot": ("fo.sqrt(x**2 + y**2)", ""),
    "exp2": ("2**x", ""),
    "log2": ("fo.log(x) / np.log(2)", ""),
    "log10": ("fo.log(x) / np.log(10)", ""),
    "round rint around": ("fo.floor(x + 0.5)", "if a tie may go up"),
    "trunc fix": ("fo.copysign(fo.floor(abs(x)), x)", ""),
    "numel": ("x.size", "as in p.size"),
    "dim": ("x.ndim", ""),
    "t": ("x.mT", ""),
    "mm bmm": ("x @ y", ""),
    "diag_embed": ("fo.eye(x.shape[-1]) * x[..., None]", ""),
    "trace": ("fo.sum(fo.diagonal(x))", ""),
    "sort": ("fo.take(x, fo.argsort(x), -1)", _LAST),
    "argmax": ("fo.argsort(-x)[..., :1]", _INDEX),
    "argmin": ("fo.argsort(x)[..., :1]", _INDEX),
    "topk": ("fo.take(x, fo.argsort(-x)[..., :k], -1)", f"for the values {_LAST}. The slice is their indices"),
    "kthvalue": ("fo.take(x, fo.argsort(x)[..., k - 1 : k], -1)", _LAST),
    "median": (
        "fo.take(x, fo.argsort(x), -1)[..., (x.shape[-1] - 1) // 2]",
        f"{_LAST}. Of an even number that is the lower middle value, as in torch, where NumPy has the mean of both",
    ),
    "cumsum": ("x @ fo.triu(1 + 0 * fo.eye(x.shape[-1]))", _LAST),
    "flip": ("x[..., ::-1]", _LAST),
    "roll": ("fo.concatenate([x[..., -k:], x[..., :-k]], -1)", _LAST),
    "diff": ("x[..., 1:] - x[..., :-1]", _LAST),
    "svdvals": ("fo.svd(x).S", ""),
    "eigvalsh": ("fo.eigh(x).eigenvalues", ""),
    "inv inverse pinv pinverse": (
        "(vh.mT / sigma[..., None, :]) @ u.mT",
        "after u, sigma, vh = fo.svd(x), at full rank",
    ),
    "solve": ("fo.solve_triangular(r, q.mT @ y)", "after q, r = fo.qr(x)"),
}

_SENTENCES = {
    "add sub mul div neg addcmul addcdiv": "Write arithmetic with operators, and assign it: s.m = b * s.m + g.",
    "subtract multiply divide true_divide negative remainder": "Write arithmetic with operators, as in a / b.",
    "gt ge lt le eq ne greater less logical_and logical_or logical_not": "Write it with operators: (a > 0) & (b != 0).",
    "copy clone detach contiguous zero fill": "A traced value never changes. Assign it: s.last = g, or s.m = 0.",
    "max": "Write fo.maximum(a, b) for the larger of two, or fo.amax(x) for the largest element.",
    "min": "Write fo.minimum(a, b) for the smaller of two, or -fo.amax(-x) for the smallest element.",
    "sum": f"Write fo.sum(x), or fo.sum(x, per=...). {PER}",
    "mean average": f"Write fo.mean(x), or fo.mean(x, per=...). {PER}",
    "amax": f"Write fo.amax(x), or fo.amax(x, per=...). {PER}",
    "norm vector_norm matrix_norm": f"Write fo.norm(x), or fo.norm(x, per=...). {NORMS}",
    "svd": "Write u, sigma, vh = fo.svd(x). It is the reduced decomposition, and torch.svd's V is vh.mT.",
    "eig eigvals": "Only a symmetric matrix has a spelling: values, vectors = fo.eigh(x).",
    "matrix_power": (
        "Write x @ x in a loop. For any power a of a symmetric matrix, write (v * w[..., None, :] ** a) @ v.mT "
        "after w, v = fo.eigh(x)."
    ),
    "astype to type type_as float double dtype": (
        "Leave the cast out: the precision is chosen for you, and a condition is 1 or 0."
    ),
    "bfloat16 half float16": (
        'Leave the cast out. For products in bfloat16, write fo.matmul(a, b, precision="bfloat16"). For narrow state, '
        "give the optimizer a state_dtype."
    ),
    "cpu cuda device": "Leave it out: a rule runs where its parameter is.",
    "view view_as flatten ravel squeeze unsqueeze": "Write x.reshape(...), or add an axis with x[:, None].",
    "expand expand_as broadcast_to": "Leave it out: values broadcast as in NumPy.",
    "transpose permute": "Write x.mT for the last two axes, np.swapaxes(x, a, b), or np.transpose(x, axes).",
    "addmm baddbmm": "Write beta * c + alpha * (a @ b), which is one call of the library.",
    "einsum tensordot": "Write it as products a @ b of reshaped or transposed values, or as fo.sum(a * b, per=...).",
    "diag": "Write fo.diagonal(x), or fo.eye(n) * v for a matrix with v on its diagonal.",
    "take index_select gather take_along_dim": "Write fo.take(x, indices, axis), with indices from fo.argsort.",
    "put scatter index_copy put_along_axis": "Write x = fo.put(x, indices, values, axis), with fo.argsort's indices.",
    "cat concat hstack vstack pad": "Write fo.concatenate(values, axis).",
    "split chunk narrow": "Write slices, such as x[:n] and x[n:].",
    "zeros_like ones_like full_like": "Write a plain number. State starts at zero, or from s.init(m=1.0).",
    "randn randn_like normal": "Write fo.normal(), or mean + std * fo.normal(shape).",
    "rand rand_like uniform": "Write fo.uniform(), or low + (high - low) * fo.uniform(shape).",
    "bernoulli": "Write fo.uniform() < probability.",
    "isnan isinf ceil stack": "Write NumPy's function of that name, as in np.isnan(x).",
    "data grad": "Write p for the weight and g for its gradient.",
    "item": "Leave it out. To see a value, write s.report(name, x).",
} | {names: f"Write {formula}{f', {words}' * bool(words)}." for names, (formula, words) in FORMULAS.items()}
_INSTEAD = {name: advice for names, advice in _SENTENCES.items() for name in names.split()}


def instead_of(name: str) -> str:
    """For a function or a method. One that ends in an underscore is torch's in-place form."""
    name = name.removesuffix("_")
    if name in _INSTEAD:
        return _INSTEAD[name]
    if name in PUBLIC:
        return f"It is a function, which gives a new value: write fo.{name}(...)."
    return (
        "No function of the language does that. Build it from arithmetic and those that it has, if you can: sqrt, exp, "
        "log, tanh, atan2, sign, floor, minimum, maximum, where, sum and the rest."
    )


def reduction_instead(name: str, ndim: int, args: tuple[object, ...], options: dict[str, object]) -> str:
    """For a call of NumPy's "sum", "mean", "amax" or "norm" with options, on a value with `ndim` axes."""
    options = (
        dict(zip(("ord", "axis", "keepdims") if name == "norm" else ("axis", "dtype"), args, strict=False)) | options
    )
    order, axis = options.get("ord"), options.get("axis")
    axes = tuple(range(ndim)) if axis is None else integers(axis)
    if (
        options.keys() - {"ord", "axis", "keepdims", "dtype"}
        or axes is None
        or not all(-ndim <= a < ndim for a in axes)
    ):
        return f"Write fo.{name}(x, per=...), with fo.where to leave values out. {PER}"
    axes = tuple(a % ndim for a in axes)

    def over(function: str, x: str, reduced: tuple[int, ...] = axes) -> str:
        kept = tuple(a for a in range(ndim) if a not in reduced)
        return f"fo.{function}({x}, per={kept[0] if len(kept) == 1 else kept})" if kept else f"fo.{function}({x})"

    def extreme(x: str, is_largest: bool) -> str:
        return over("amax", x) if is_largest else "-" + over("amax", f"-{x}")

    if order in (None, "fro") or (order == 2 and len(axes) == 1):
        formula = over(name, "x")
    elif len(axes) == 1 and isinstance(order, Real):
        power = float(order)
        powers = f"{over('sum', f'abs(x) ** {order}')} ** (1 / {order})"
        named = {0.0: over("sum", "x != 0"), 1.0: over("sum", "abs(x)")}
        formula = extreme("abs(x)", power > 0) if math.isinf(power) else named.get(power, powers)
    elif len(axes) == 2 and isinstance(order, Real) and abs(order) in (1, math.inf):
        formula = extreme(over("sum", "abs(x)", (axes[abs(order) != 1],)), float(order) > 0)
    elif sorted(axes) == [ndim - 2, ndim - 1] and order in (2, -2, "nuc"):
        nuclear = f"fo.sum(fo.svd(x).S{', per=' + str(tuple(range(ndim - 2))) if ndim > 2 else ''})"
        return f"Write {nuclear if order == 'nuc' else f'fo.svd(x).S[..., {0 if order == 2 else -1}]'}."
    else:
        return NORMS
    return f"Write {formula}." + " Its per= names the axes that stay. The others get length 1." * (axis is not None)
