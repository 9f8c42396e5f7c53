"""A case is plain data: its repr is a program that repeats it."""

import math
import random
from dataclasses import dataclass, field, replace

from .random_rules import write_rule, write_wrapper
from .storage import INT8_BLOCK

LAYOUTS = ("c", "fortran", "rolled", "strided", "padded", "reversed")
WRAPPERS = ("accumulate", "gate", "average", "clip", "mix", "blend")


@dataclass(frozen=True)
class Tensor:
    shape: tuple
    dtype: str = "float32"
    layout: str = "c"
    group: int = 0


@dataclass(frozen=True)
class Gradient:
    layout: str = "c"
    dtype: str | None = None  # if it is not the parameter's
    rows: tuple | None = None  # the shape of the indices, if it is sparse
    spoiled: str | None = None  # "inf" or "nan", in one element


@dataclass(frozen=True)
class Step:
    grads: dict  # by the tensor's name; the others get None
    call: str = "step"  # or "bind" or "updates"
    grad_scale: float = 1.0
    once: dict = field(default_factory=dict)  # hyperparameters for this step
    from_now: dict = field(default_factory=dict)
    overwrite: bool = False  # the user writes to the weights first
    evaluate: bool = False  # first
    resume: str | None = None  # the twin is first replaced by a new optimizer, through a "file" or a "dict"


@dataclass(frozen=True)
class Group:
    layers: tuple  # names of functions, the outermost first
    lr: str = "number"  # or "schedule" or "named"
    mask: tuple | None = None  # the dtype and layout of an array for each tensor
    k: int = 2


@dataclass(frozen=True)
class Setup:
    backend: str
    threads: int | None = None
    layout: str | None = None  # of all arrays, in place of their own


@dataclass(frozen=True)
class Case:
    seed: int
    source: str
    tensors: dict
    groups: tuple
    steps: tuple
    options: dict
    setup: Setup
    twin: Setup  # must give the same bits
    team: int | None = None  # if set, loops are laid out as for a GPU, with this many threads to a tile


def draw_case(seed, backend, large=False, team=None):
    """A `large` case has a tensor of many tiles. So has one with a `team`, whose threads each take several turns."""
    rng = random.Random(seed)
    reduces, sparse = rng.random() < 0.75, rng.random() < 0.35
    kinds = [kind for kind in rng.sample(WRAPPERS, rng.choice([0, 0, 1, 1, 2, 3])) if rng.random() < 0.9]
    rules = ["first", "second"][: rng.choice([1, 1, 2])]
    functions = [write_rule(rng, name, reduces, not sparse) for name in rules]
    functions += [write_wrapper(rng, kind, reduces, not sparse) for kind in kinds]

    setup, twin = Setup(backend, rng.choice([None, 2, 3, 5])), Setup(backend, rng.choice([1, 1, 4]))
    if not reduces and rng.random() < 0.7:  # only sums depend on the order of the elements
        twin = Setup("llvm" if backend == "numpy" and rng.random() < 0.2 else "numpy", None, rng.choice(LAYOUTS))

    # OpenCL builds slowly, and large arrays are slow in the model.
    count = rng.choice([1, 2] if large or backend == "opencl" else [1, 2, 3, 4])
    groups = tuple(_draw_group(rng, kinds, rules) for _ in range(min(count, rng.choice([1, 1, 2]))))
    options = _draw_options(rng, backend)
    dtypes = rng.choices(["float32", "float32", "float64", "float16", "bfloat16"], k=2)
    tensors, is_interpreted = {}, "numpy" in (backend, twin.backend)
    for i in range(count):
        size = 300_000 if large and not i else 6000 if options.get("state_dtype") == "int8" else None
        size = 400 * team if team and not i else size
        shape = _draw_shape(rng, size or rng.choice([1, 20, 20, 200, 200, 3000, 40_000]), is_interpreted)
        tensors[f"g{i % len(groups)}_t{i}"] = Tensor(shape, rng.choice(dtypes), _draw_layout(rng), i % len(groups))

    usual = {name: _draw_gradient(rng, tensor, sparse, options) for name, tensor in tensors.items()}
    steps = tuple(_draw_step(rng, tensors, usual, sparse, options) for _ in range(3 if large else rng.randint(3, 7)))
    if backend in ("opencl", "cuda") and options.get("zero_grads"):
        steps = tuple(replace(step, grads={k: _clearable(g) for k, g in step.grads.items()}) for step in steps)
    return Case(seed, "\n\n".join(functions), tensors, groups, steps, options, setup, twin, team)


def _clearable(grad):
    """A device refuses to clear values whose index axes do not join into one."""
    return replace(grad, layout="c") if len(grad.rows or ()) > 1 else grad


def _draw_group(rng, kinds, rules):
    layers = (*(kind for kind in kinds if rng.random() < 0.85), rng.choice(rules))
    mask = (rng.choice(["float32", "float64", "bool", "int16", "float16"]), _draw_layout(rng))
    lr = rng.choice(["number", "number", "schedule", "named"])
    return Group(layers, lr, mask if rng.random() < 0.2 else None, rng.choice([2, 3]))


def _draw_options(rng, backend):
    choices = {
        "zero_grads": [True, None, None],
        "skip_nonfinite": [True, None, None],
        "state_dtype": [None, None, None, "float32", "float64", "bfloat16", "int8"],
        "rounding": [None, "nearest", "nearest", "stochastic", "kahan", "master"],
        "seed": [None, 7],
        "hogwild": [None] * 9 + [backend in ("numpy", "llvm") or None],
    }
    return {name: value for name, values in choices.items() if (value := rng.choice(values)) is not None}


def _draw_shape(rng, size, is_interpreted):
    """About `size` elements, over axes of any proportions."""
    ndim = rng.choice([0, 1, 2] if size == 1 else [1, 1, 2, 2, 2, 2, 3, 3, 4, 5])
    if is_interpreted and size > 3000:
        ndim = min(ndim, 2)  # more axes can make thousands of tiles, and the interpreter takes them one by one
    shares = [rng.random() ** 2 + 1e-3 for _ in range(ndim)]
    shape = [max(1, round(size ** (share / sum(shares)))) for share in shares]
    if shape and size > 1:
        longest = shape.index(max(shape))
        shape[longest] = math.ceil(size * rng.uniform(0.8, 1.3) * shape[longest] / math.prod(shape))
        shape[-1] = -(-shape[-1] // 16) * 16 if shape[-1] > 8 and rng.random() < 0.2 else shape[-1]
    if shape and size < 1000 and rng.random() < 0.1:
        shape[rng.randrange(ndim)] = 0
    return tuple(shape)


def _draw_layout(rng):
    return rng.choice(["c"] * 4 + list(LAYOUTS))


def _draw_gradient(rng, tensor, sparse, options):
    layouts = [tensor.layout, tensor.layout, _draw_layout(rng), _draw_layout(rng)]
    layout = "broadcast" if rng.random() < 0.05 and not options.get("zero_grads") else rng.choice(layouts)
    is_mixed = tensor.dtype != "float64" and rng.random() < 0.15
    dtype = rng.choice(["float32", "float16", "bfloat16"]) if is_mixed else None
    rows = None
    if sparse and tensor.shape and rng.random() < 0.6:
        most = min(2 * tensor.shape[0], 40_000)
        rows = rng.choice([(rng.randint(0, most),)] * 3 + [(min(most, 3),), (2, rng.randint(0, most // 2))])
    splits_blocks = options.get("state_dtype") == "int8" and math.prod(tensor.shape[1:]) % INT8_BLOCK
    return Gradient(layout, dtype, None if splits_blocks else rows)


def _draw_step(rng, tensors, usual, sparse, options):
    grads = {}
    for name, tensor in tensors.items():
        grad = usual[name] if rng.random() < 0.85 else _draw_gradient(rng, tensor, sparse, options)
        if rng.random() < (0.12 if options.get("skip_nonfinite") else 0.005):
            grad = Gradient(grad.layout, grad.dtype, grad.rows, rng.choice(["inf", "nan"]))
        if rng.random() < 0.88:
            grads[name] = grad
    call = rng.choice(["step"] * 12 + ["bind", "updates"])
    changes = [{}] * 8 + [{"gain": 0.25}, {"gain": 1.5}, {"flag": False}, {"betas": (0.7, 0.1)}]
    return Step(
        grads,
        call,
        grad_scale=rng.choice([1.0] * 6 + [3.0, 128.0]) if call == "step" else 1.0,
        once=rng.choice(changes) if call == "step" else {},
        from_now=rng.choice(changes),
        overwrite=rng.random() < 0.08 and options.get("rounding") != "kahan",
        evaluate=rng.random() < 0.12,
        resume=rng.choice([None] * 4 + ["file", "dict"]),
    )
