"""`fo.check`: every branch of a rule, and its kernels against float64 on awkward sizes and values."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..language.errors import RuleError
from ..language.extents import ELEMENT, Shape
from ..language.graph import live
from ..language.rule import Definition, Rule, as_rule, layers_of, title_of
from ..runtime.hyper import is_per_tensor
from ..runtime.options import Options, one_of
from ..runtime.standalone import Standalone
from ..runtime.tensors import FLOATS
from ..transfer import to_device
from ..trees import flatten
from . import suspects
from .branches import Branches
from .diagnosis import fault_blocks
from .dry import float_name
from .lost_precision import lost_precision
from .reference import Reference
from .shares import Share, shares_of
from .words import Findings, paragraphs, section, table

BACKENDS = ("numpy", "llvm", "opencl", "cuda")
DTYPES = ("float32", "float64", "float16", "bfloat16")

# No elements, one, a vector with a tail, and more than a tile. The last is stored transposed.
SHAPES: tuple[Shape, ...] = ((), (0,), (1,), (17,), (1, 1), (3, 2, 17), (129, 131), (7, 33))
ROUNDINGS = 256  # the error that is allowed, in roundings of the arithmetic, beside one of the store
TIED_SHARE = 0.01
MOST_LATE_PATHS = 8  # that are run; all are traced
NUDGE = 16  # roundings by which a matrix routine's operands are moved, to see how much its results depend on them
_JUMPS = ("sign", "floor", "floordiv")

Counts = tuple[int, ...]  # of each layer, before a step


class Case(NamedTuple):
    name: str
    steps: int
    weights: float  # their typical size
    gradients: float
    zeros: float = 0.0  # the share of the gradients that is zero


# Twelve steps pass the branches that most rules take early on. Zero weights show the error of the update alone.
CASES = (
    Case("ordinary values", 12, 1.0, 1.0),
    Case("zero weights", 3, 0.0, 1.0),
    Case("some zero gradients", 3, 1.0, 1.0, zeros=0.5),
    Case("zero gradients", 3, 1.0, 0.0),
    Case("tiny gradients", 3, 0.0, 1e-12),
    Case("huge gradients", 3, 1.0, 1e12),
)

_OF_EMPTY = (
    "Warning: the rule gives NaN or infinity only if a tensor is empty, as fo.amax of no values is -inf. If your "
    "models may have one, begin the rule with `if not p.size: return p`."
)
_SIMPLEST = Definition(lambda p, g, s: p - g)


class Expected(NamedTuple):
    share: Share
    slot: str | None  # None for the parameter
    before: np.ndarray
    after: np.ndarray
    ties: Any  # the elements that are not judged
    doubt: float  # how far the roundings within matrix routines can move it
    culprit: list[str]  # the line at which the kernels' precision fails, if one was looked for and found


class Miss(NamedTuple):
    error: float
    allowed: float
    where: str
    culprit: Sequence[str] = ()


class Checked(Findings):
    """The table of errors. `worst` is the largest of them."""

    worst: float


def check(rule: Any, *, backends: Sequence[str] | None = None, dtypes: Sequence[Any] = DTYPES) -> Checked:
    """Run `rule` on each back end that is available and in each dtype, and compare every step with float64.

    It also traces the branches that only a late step, another shape or another hyperparameter takes. Returns a report,
    which is a string with `.ok` and `.worst`. What is only suspect, such as a rule that climbs, is a warning in it.
    """
    return check_showing(iter, rule, backends, dtypes)


def check_showing(
    progress: Callable[[list[Any]], Iterable[Any]], rule: Any, backends: Sequence[str] | None, dtypes: Sequence[Any]
) -> Checked:
    import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16"; slow to import)

    rule = as_rule(rule)
    dtypes = [float_name(dtype) for dtype in _several("dtypes", dtypes)]
    for backend in (chosen := BACKENDS if backends is None else _several("backends", backends)):
        one_of("backend", backend, BACKENDS)
    shapes = _shapes_for(rule)
    branches = Branches(layers_of(rule), shapes[-1])
    jumps = [] if branches.faults else branches.late_counts(CASES[0].steps)[:MOST_LATE_PATHS]
    absent = {(b, d): why for b in chosen for d in dtypes if (why := _absence(b, d, branches))}
    runs = [(b, d, case) for b in chosen for d in dtypes if (b, d) not in absent for case in CASES]
    if not runs:
        raise RuntimeError(f"there is nothing to check on: {next(iter(absent.values()))}.")
    misses, faults = _run_all(rule, progress(runs), shapes, jumps)
    warnings = _warnings(rule, branches, jumps)
    if faults and (filled := [shape for shape in shapes if 0 not in shape]) not in ([], shapes):
        with_empty, (misses, faults) = faults, _run_all(rule, progress(runs), filled, jumps)
        for block in [block for line, block in with_empty.items() if line not in faults][:1]:
            warnings += section(_OF_EMPTY, [line.removeprefix("  ") for line in block[1:]])
    broken = [
        section(f"{when}, the rule raises an error:", str(error).split("\n"))
        for when, error in branches.faults.values()
    ]
    return _report(rule, misses, absent, list(faults.values()), broken, warnings)


def _run_all(
    rule: Rule, runs: Iterable[tuple[str, str, Case]], shapes: list[Shape], jumps: list[Counts]
) -> tuple[dict[tuple[str, str], Miss], dict[str, list[str]]]:
    """The worst miss on each back end and dtype, and by line, where NaN or infinity arises even in float64."""
    misses, faults = dict[tuple[str, str], Miss](), dict[str, list[str]]()
    nudges: tuple[int, ...] = ()  # they triple the work, so they are left out until a miss may need an excuse
    for backend, dtype, case in runs:
        run = functools.partial(_run, rule, backend, dtype, case, shapes, faults, jumps if case is CASES[0] else [])
        with np.errstate(all="ignore"):
            found = list(run(nudges))
            if not nudges and any(miss.error > miss.allowed for miss in found):
                found = list(run(nudges := (NUDGE, -NUDGE)))
        found += [misses.get((backend, dtype), Miss(0.0, _allowed(dtype, dtype), ""))]
        misses[backend, dtype] = max(reversed(found), key=lambda miss: miss.error / miss.allowed)
    return misses, faults


def _warnings(rule: Rule, branches: Branches, jumps: list[Counts]) -> list[str]:
    def stepper(weights: list[np.ndarray]) -> Any:
        return functools.partial(_step, _runtime(weights, rule, "numpy"))

    warnings, shapes = suspects.in_the_text(branches), _taken(rule, suspects.PROBES)[0]
    maximizes = any(value is True for name, value in branches.first.hyper.items() if name.endswith("maximize"))
    # A rule may refuse a step past its end, and a broken branch is reported already.
    with np.errstate(all="ignore"), contextlib.suppress(ValueError, RuleError):
        warnings += suspects.in_motion(stepper, shapes, jumps, maximizes) if shapes else []
    return [f"Warning: {warning}" for warning in warnings]


def _runtime(weights: Any, rule: Any, backend: str) -> Standalone:
    return Standalone(flatten(weights), rule, Options(), backend)


def _jump(runtime: Standalone, counts: Counts | None) -> None:
    """As if the steps up to `counts` had been taken. A rule that has not run yet must still start its state."""
    if counts:
        own = runtime.counts.by_tensor
        own[...] = np.where(own > 0, np.maximum(counts, 1), 0)
        runtime.counts.version += 1


def _step(runtime: Standalone, grads: list[np.ndarray], counts: Counts | None) -> None:
    _jump(runtime, counts)
    runtime.step(grads)


def _report(
    rule: Rule,
    misses: dict[tuple[str, str], Miss],
    absent: dict[tuple[str, str], str],
    nonfinite: list[list[str]],
    broken: list[list[str]],
    warnings: list[str],
) -> Checked:
    rows = [["back end", "dtype", "worst error", "allowed", "", "where"]]
    for key, (error, allowed, where, _) in misses.items():
        rows.append([*key, f"{error:.1e}", f"{allowed:.1e}", "ok" if error <= allowed else "FAILED", where])
    rows += [[*key, "", "", "skipped", ""] for key in absent]
    ok = not nonfinite and not broken and all(miss.error <= miss.allowed for miss in misses.values())
    worst = max(miss.error for miss in misses.values())
    outcome = "Passed" if ok else "FAILED: the rule gives NaN or infinity" if nonfinite else "FAILED"
    outcome = "FAILED: a branch of the rule raises an error" if broken else outcome
    failed = [miss for miss in misses.values() if miss.error > miss.allowed and miss.culprit]
    culprits = {
        miss.culprit[0]: section(f"The error in {miss.where}, starts here:", miss.culprit) for miss in failed[::-1]
    }
    text = paragraphs(
        [f"{title_of(layers_of(rule))} against float64. Errors are relative to an array's largest value."],
        table(rows),
        [f"Not checked on {backend}: {why}." for backend, why in dict.fromkeys((b, w) for (b, _), w in absent.items())],
        warnings,
        *reversed(culprits.values()),
        *nonfinite,
        *broken,
        [f"{outcome}. The worst error is {worst:.1e}."],
    )
    report = Checked(text, ok)
    report.worst = worst
    return report


def _several(name: str, values: Any) -> Sequence[Any]:
    values = values if isinstance(values, list | tuple) else [values]
    if not values:
        raise ValueError(f"{name} is empty. Give one or more, or leave it out for all.")
    return values


def _absence(backend: str, dtype: str, branches: Branches) -> str | None:
    if backend not in _LACKS:
        return None
    if lack := _LACKS[backend](dtype, branches):
        return lack
    try:
        param, grad = _placed({name: np.ones(1, np.float32) for name in "pg"}, backend).values()
        _runtime([param], _SIMPLEST, backend).step([grad])
    except RuntimeError as error:
        return f"it cannot build even `p - g` here. {' '.join(str(error).split()).removesuffix('.')}"
    return None


def _opencl_lacks(dtype: str, branches: Branches) -> str | None:
    from ..backends.opencl import devices

    if not devices.all_devices():
        return "no OpenCL device was found"
    lacks_dtype = dtype == "float64" != devices.target_of(devices.default_queue().device).wide
    return "the device has no float64" if lacks_dtype else None


def _cuda_lacks(dtype: str, branches: Branches) -> str | None:
    from ..backends.cuda import driver, libraries

    try:
        driver.driver()
    except RuntimeError:
        return "no NVIDIA driver and GPU were found"
    has_calls = any(trace.shaped for _, trace in branches.paths)
    if has_calls and isinstance(libraries.imported_library(0), libraries.DriverLibrary):
        return "a rule over matrices needs torch's or CuPy's routines. Import one of them first"
    return None


_LACKS = {"opencl": _opencl_lacks, "cuda": _cuda_lacks}


def _placed(tree: dict[str, np.ndarray], backend: str) -> Any:
    if backend != "cuda":
        return to_device(tree) if backend == "opencl" else tree
    from ..backends.cuda import CudaBackend, libraries

    upload = CudaBackend(libraries.imported_library(0)).upload
    return {name: upload(values) for name, values in tree.items()}


def _shapes_for(rule: Rule) -> list[Shape]:
    """A rule with rows and columns refuses a vector, and one that divides by `p.size` an empty tensor."""
    given = {layer.prefix + name: value for layer in layers_of(rule) for name, value in layer.hyper.items()}
    for name in (name for name, value in given.items() if is_per_tensor(value)):
        raise ValueError(f"check makes its own tensors, so {name} must be one value for all of them.")
    shapes, refusals = _taken(rule, SHAPES)
    if not shapes:
        raise refusals[-1]
    return shapes


def _taken(rule: Rule, candidates: Sequence[Shape]) -> tuple[list[Shape], list[Exception]]:
    shapes, refusals = [], list[Exception]()
    for shape in candidates:
        try:
            _runtime([np.zeros(shape, np.float32)], rule, "numpy")
            shapes.append(shape)
        except (RuleError, ValueError) as refusal:
            refusals.append(refusal)
    return shapes, refusals


def _run(
    rule: Rule,
    backend: str,
    dtype: str,
    case: Case,
    shapes: list[Shape],
    faults: dict[str, list[str]],
    jumps: list[Counts],
    nudges: Sequence[int],
) -> Iterator[Miss]:
    """Each step is judged from the optimizer's own state before it, so that errors do not build on each other."""
    random = np.random.default_rng(0)

    def drawn(scale: float, zeros: float = 0.0) -> Any:
        scale = min(max(scale, 1e-5), 1e3) if scale and dtype == "float16" else scale
        tree = {}
        for shape in shapes:
            values = np.where(random.random(shape) < zeros, 0.0, scale * random.normal(size=shape))
            tree[f"shape {shape}"] = values.astype(dtype, order="F" if shape == SHAPES[-1] else "C")
        return _placed(tree, backend)

    runtime = _runtime(drawn(case.weights), rule, backend)
    for step, counts in [*((step + 1, None) for step in range(case.steps)), *((own[0] + 1, own) for own in jumps)]:
        _jump(runtime, counts)
        grads = drawn(case.gradients, case.zeros)
        shares = shares_of(runtime, list(grads.values()))
        if backend == "cuda" and any(share.trace.shaped for share in shares):
            runtime.backend.routines.bfloat16 = False  # such products would hide any smaller error
        exact = Reference(shares, exact=True)
        expected = list(_expected(exact, Reference(shares, exact=False), nudges))
        if not all(np.isfinite(own.after).all() for own in expected):
            for block in fault_blocks(exact)[:1]:
                faults.setdefault(block[1], section(f"With {case.name}, on step {step}, even in float64:", block))
        runtime.step(list(grads.values()))
        is_finite = True
        for own in expected:
            got = own.share.state(own.slot) if own.slot else own.share.weight()
            stored, name = (own.share.tensor.compute, f"s.{own.slot}") if own.slot else (dtype, "p")
            where = f"{name} of {own.share.tensor.name}, step {step}, {case.name}"
            yield Miss(_error(got, own, stored), _allowed(dtype, stored), where, own.culprit)
            is_finite &= bool(np.isfinite(got).all())
        if not is_finite:  # later steps would blame float64 for it
            return


def _expected(exact: Reference, rounded: Reference, nudges: Sequence[int]) -> Iterator[Expected]:
    decided, has_calls = set(), any(share.trace.shaped for share in exact.shares)
    nudged = [Reference(exact.shares, True, nudge) for nudge in nudges if has_calls]
    for share in exact.shares:
        trace, ties = share.trace, _ties(share, exact, rounded)
        roots = [trace.result, *trace.stores.values()]
        (result, *stored), *others = (reference.values(share, roots) for reference in (exact, *nudged))
        doubts = [_doubt(*values) for values in zip([result, *stored], *others, strict=True)]
        allowed = ROUNDINGS * FLOATS[share.compute]
        lines = lost_precision(exact, rounded, share, roots, allowed) if nudges else [[] for _ in roots]
        yield Expected(share, None, share.weight(), result, ties, doubts[0], lines[0])
        for slot, values, doubt, line in zip(trace.stores, stored, doubts[1:], lines[1:], strict=True):
            if (key := share.runtime.state.key_of(share.tensor, slot, trace.slots[slot])) not in decided:
                decided.add(key)
                own = trace.slots[slot].is_like_parameter and ties
                yield Expected(share, slot, np.array(share.state(slot)), values, own, doubt, line)


def _doubt(exact: np.ndarray, *nudged: np.ndarray) -> float:
    """A null space has no one basis, for one, so a library may give any."""
    differences = [abs(values - exact) for values in nudged]
    return max((4 * float(np.max(each, initial=0.0, where=np.isfinite(each))) for each in differences), default=0.0)


def _ties(share: Share, exact: Reference, rounded: Reference) -> Any:
    """The elements at which a sign or a comparison is too close to call. Many of them are the rule's fault."""
    nodes = live([share.trace.result, *share.trace.stores.values()])
    nodes = [node for node in nodes if node.extent == ELEMENT and node.shape in (None, share.shape)]
    jumps = [node for node in nodes if (node.dtype == "bool" or node.op in _JUMPS)]
    ties = np.any([a != b for a, b in zip(exact.values(share, jumps), rounded.values(share, jumps), strict=True)], 0)
    return ties if ties.sum() <= max(1, TIED_SHARE * ties.size) else False


def _allowed(dtype: str, stored: str) -> float:
    return ROUNDINGS * FLOATS["float64" if dtype == "float64" else "float32"] + FLOATS[stored]


def _error(got: np.ndarray, expected: Expected, stored: str) -> float:
    """What the format cannot hold is no error: a weight that overflows, and what lies below its normal numbers."""
    got, wanted = got.astype(np.float64), expected.after
    overflows = np.isinf(got) & (got == (wanted if expected.slot else wanted.astype(stored).astype(np.float64)))
    difference = np.nan_to_num(abs(got - wanted), nan=math.inf, posinf=math.inf)
    smallest = float(np.finfo("float32" if stored == "bfloat16" else stored).smallest_normal)
    excused = expected.ties | overflows | (np.isnan(got) & np.isnan(wanted))
    difference = np.where(excused | (difference < smallest), 0.0, difference)
    arrays = (wanted, expected.before.astype(np.float64), got)
    largest = max(np.max(abs(x), initial=0.0, where=np.isfinite(x)) for x in arrays)
    error = float(difference.max() / largest) if difference.any() else 0.0
    is_unsure = error > _allowed(expected.share.tensor.dtype, stored) and difference.max() <= expected.doubt
    return 0.0 if is_unsure else error
