"""What to write in place of a habit from torch or NumPy that the rule language lacks."""

PUBLIC: set[str] = set()  # the names that the language exports; the package fills it

_BY_NAMES = {
    "abs absolute": "Write abs(x).",
    "pow power": "Write x ** y.",
    "add sub mul div neg addcmul addcdiv": "Write arithmetic with operators, and assign it: s.m = b * s.m + g.",
    "copy clone detach zero fill": "A traced value never changes. Assign it: s.last = g, or s.m = 0.",
    "max": "Write fo.maximum(a, b) for the larger of two, or fo.amax(x) for the largest element.",
    "min amin": "Write fo.minimum(a, b) for the smaller of two, or -fo.amax(-x) for the smallest element.",
    "clamp clamp_min clamp_max": "Write fo.clip(x, low, high).",
    "masked_fill nan_to_num": "Write fo.where(condition, a, b).",
    "any all count_nonzero": "Count the elements with fo.sum(condition).",
    "dot vdot": "Write fo.sum(a * b).",
    "std var": "The variance is fo.mean((x - fo.mean(x)) ** 2).",
    "sigmoid": "Write 1 / (1 + fo.exp(-x)).",
    "atan arctan": "Write fo.atan2(x, 1).",
    "log2 log10": "Write fo.log(x) / np.log(base).",
    "numel": "Write p.size.",
    "dim": "Write p.ndim.",
    "astype to float double dtype": "Leave the cast out: the precision is chosen for you, and a condition is 1 or 0.",
    "view flatten ravel squeeze unsqueeze": "Write x.reshape(...), or add an axis with x[:, None].",
    "transpose permute t": "Write x.mT for the last two axes, or np.transpose(x, axes).",
    "mm bmm addmm einsum": "Write a @ b. A sum such as 0.9 * c + a @ b is one call of the library.",
    "diag": "Write fo.diagonal(x), or fo.eye(n) * v for a matrix with v on its diagonal.",
    "sort index_select gather flip": "Write fo.take(x, fo.argsort(x), -1) to sort, and x[..., ::-1] to reverse.",
    "inv pinv solve matrix_power eig": "Build it from fo.eigh, fo.svd, fo.qr, or fo.cholesky and fo.solve_triangular.",
    "cat concat hstack vstack pad": "Write fo.concatenate(values, axis).",
    "scatter index_copy put_along_axis": "Write x = fo.put(x, indices, values, axis), with indices from fo.argsort.",
    "topk": "Write fo.argsort(-x)[..., :k] for the indices, and fo.take for the values.",
    "subtract multiply divide true_divide negative reciprocal remainder": "Write arithmetic with operators: 1 / x.",
    "gt ge lt le eq ne greater less logical_and logical_or logical_not": "Write it with operators: (a > 0) & (b != 0).",
    "zeros_like ones_like full_like": "Write a plain number. State starts at zero, or from s.init(m=1.0).",
    "randn_like rand_like bernoulli": "Write fo.normal() or fo.uniform().",
    "vector_norm": "Write fo.norm(x).",
    "sgn": "Write fo.sign(x).",
    "relu": "Write fo.maximum(x, 0).",
    "softplus": "Write fo.log1p(fo.exp(x)).",
    "isnan isinf ceil": "Write NumPy's function of that name, as in np.isnan(x).",
    "data grad": "Write p for the weight and g for its gradient.",
    "item": "Leave it out. To see a value, write s.report(name, x).",
}
_INSTEAD = {name: advice for names, advice in _BY_NAMES.items() for name in names.split()}

PER = 'Say what the result has one value for: per="row" reduces the last axis, and per="column" the one before.'


def instead_of(name: str) -> str:
    """For a function or a method. One that ends in an underscore is torch's in-place form."""
    name = name.removesuffix("_")
    if name in PUBLIC:
        return f"It is a function, which gives a new value: write fo.{name}(...)."
    return _INSTEAD.get(
        name,
        "Build it from arithmetic and fo's functions: sqrt, exp, log, tanh, atan2, sign, floor, minimum, maximum, "
        "where, sum and the rest.",
    )
