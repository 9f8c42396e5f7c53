"""Runs a peer's code in float64, with the rule's noise and the rule's choice among equally right decompositions."""

import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .recording import DECOMPOSITIONS, Record

_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
_NARROW = tuple(_CASTS.values())
_NORMAL, _UNIFORM = ("randn", "randn_like", "normal", "normal_"), ("rand", "rand_like", "uniform_")
_MOST_DRAWS = 256  # that are remembered
_RESIDUAL = 1e-11  # of a decomposition that the peer can take for its own
_PARALLEL = 0.99  # the least cosine between two vectors that are the same but for sign


class Sharing(TorchFunctionMode):
    """The mode for one peer. It notes which dtypes it has `widened`, and what it has `shared`."""

    def __init__(self, widens: bool) -> None:
        super().__init__()
        self._widens = widens
        self._records: Callable[[], list[Record]] = list
        self._halves = WeakIdKeyDictionary()  # the 16-bit dtype that a tensor would have had
        self._draws: dict[bytes, torch.Tensor] = {}
        self.widened: set[torch.dtype] = set()
        self.shared: set[str] = set()

    def offer(self, records: Callable[[], list[Record]]) -> None:
        """The rule's records of this step. They are read only if the peer draws or decomposes."""
        self._records = functools.cache(records)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if _is_our_own_call():
            return func(*args, **kwargs)
        result = self._in_float64(func, name, args, kwargs) if self._widens else func(*args, **kwargs)
        if name in (*_NORMAL, *_UNIFORM, "bernoulli", "bernoulli_"):
            self._share_noise(name, result, args, kwargs)
        elif (op := name.removeprefix("linalg_")) in DECOMPOSITIONS:
            self._share_vectors(op, args[0] if args else next(iter(kwargs.values())), list(result), name == "svd")
        return result

    def _in_float64(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        asked = _CASTS.get(name) or next((x for x in (*args, *kwargs.values()) if _is_narrow(x)), None)
        if asked is None or name == "view":
            result = func(*args, **kwargs)
            if self._halves and isinstance(result, torch.Tensor) and not (args and result is args[0]):
                dtypes = {self._halves.get(x) for x in args if isinstance(x, torch.Tensor) and x.ndim}
                if len(dtypes) == 1 and None not in dtypes:
                    self._halves[result] = dtypes.pop()
            return result
        self.widened.add(asked)
        kwargs = {key: torch.float64 if _is_narrow(x) else x for key, x in kwargs.items()}
        args = [torch.float64 if _is_narrow(x) else x for x in args]
        result = (torch.Tensor.double if name in _CASTS else func)(*args, **kwargs)
        if not isinstance(result, torch.Tensor):
            return result
        # A cast copies just where it would in a float32 model, as the peer may go on to write in place.
        if args and result is args[0] and self._halves.get(result, torch.float32) != asked:
            result = result.clone()
        if asked != torch.float32:
            self._halves[result] = asked
        return result

    def _share_noise(self, name: str, drawn: torch.Tensor, args: Any, kwargs: dict[str, Any]) -> None:
        """Overwrites what the peer drew."""

        def given(place: int, default: float, *names: str) -> Any:
            return args[place] if place < len(args) else next((kwargs[n] for n in names if n in kwargs), default)

        # A peer that seeds a generator to draw the same noise again must get the same again.
        key = None if "bernoulli" in name else repr((name, drawn.shape, drawn.flatten()[:4].tolist())).encode()
        noise = self._draws.pop(key, None) if key else None
        if noise is None and (noise := self._claim("normal" if name in _NORMAL else "uniform", drawn)) is None:
            return
        if key:
            self._draws[key] = noise
            if len(self._draws) > _MOST_DRAWS:
                del self._draws[next(iter(self._draws))]
        if name in ("normal", "normal_"):
            first = int(name == "normal_")
            noise = given(first, 0.0, "mean") + given(first + 1, 1.0, "std") * noise
        elif name == "uniform_":
            low = given(1, 0.0, "from", "a")
            noise = low + (given(2, 1.0, "to", "b") - low) * noise
        elif "bernoulli" in name:
            is_own = name == "bernoulli" and len(args) < 2 and "p" not in kwargs
            noise = noise < (given(0, 0.5, "input") if is_own else given(1, 0.5, "p"))
        drawn.detach().copy_(noise)
        self.shared.add("noise")

    def _claim(self, op: str, drawn: torch.Tensor) -> torch.Tensor | None:
        """The first draw of the rule's that is left: of the same shape if there is one, else of the same size."""
        records = self._records()
        fits = [i for i, own in enumerate(records) if own.op == op and own.values[0].numel() == drawn.numel()]
        if not fits:
            return None
        (noise,) = records.pop(min(fits, key=lambda i: records[i].values[0].shape != drawn.shape)).values
        is_transposed = noise.shape != drawn.shape and noise.ndim == 2 and noise.mT.shape == drawn.shape
        return (noise.mT if is_transposed else noise).reshape(drawn.shape)

    def _share_vectors(self, op: str, x: torch.Tensor, results: list[torch.Tensor], has_v: bool) -> None:
        """Overwrites the peer's `results`. `torch.svd` has V where `torch.linalg.svd` has its transpose."""
        ours = [Record(own.op, one) for own in self._records() if own.op in DECOMPOSITIONS for one in _unbatched(*own)]
        if not ours or x.dtype != torch.float64 or not all(result.numel() for result in results):
            return
        results = [results[0], results[1], results[2].mT] if has_v else results
        for index in torch.cartesian_prod(*map(torch.arange, (1, *x.shape[:-2]))).reshape(-1, x.ndim - 1).tolist():
            matrix, *theirs = (whole.detach()[tuple(index[1:])] for whole in (x, *results))
            if op != "eigh":  # of a full decomposition, the part that the reduced one has
                side = min(matrix.shape)
                theirs = [theirs[0][:, :side], *(own[:side] for own in theirs[1:])]
            same = next(filter(None, (_refitted(op, matrix, theirs, own.values) for own in ours if own.op == op)), None)
            for target, values in zip(theirs, same or _aligned(op, theirs, ours), strict=True):
                target.copy_(values)
        self.shared.add("decompositions")


def _is_our_own_call() -> bool:
    """The peer may be one of our optimizers, or wrap one, and its kernels must get the dtypes that they ask for."""
    frame: FrameType | None = sys._getframe(2)
    while frame and str(frame.f_globals.get("__name__")).startswith("torch."):
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__")) if frame else ""
    return module.startswith("fusedopt.") and not module.startswith(__name__.rpartition(".")[0])


def _is_narrow(value: object) -> bool:
    return isinstance(value, torch.dtype) and value in _NARROW


def _unbatched(op: str, results: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    batch = results[-1].ndim - 2
    return map(list, zip(*(own.reshape(-1, *own.shape[batch:]) for own in results), strict=True))


def _refitted(op: str, x: torch.Tensor, theirs: list[torch.Tensor], ours: list[torch.Tensor]) -> list[Any] | None:
    """The peer's results with the rule's vectors, if those decompose the peer's `x` too. That covers null spaces."""
    options = [ours, [ours[2].mT, ours[1], ours[0].mT]] if op == "svd" else [ours]
    for own in (own for own in options if [a.shape for a in own] == [b.shape for b in theirs]):
        if op == "qr":
            new = [own[0], (own[0].mT @ x).triu()]
            product = new[0] @ new[1]
        else:
            at = int(op == "svd")
            # Values that are only rounding error must be the same rounding error.
            values = own[at] if (own[at] - theirs[at]).norm() <= _RESIDUAL * theirs[at].norm() else theirs[at]
            new = [own[0], values, own[2]] if op == "svd" else [values, own[1]]
            product = own[0] * values @ own[2] if op == "svd" else own[1] * values @ own[1].mT
        if (product - x).norm() <= _RESIDUAL * x.norm():
            return new
    return None


def _vectors(op: str, results: list[torch.Tensor]) -> list[torch.Tensor]:
    """As columns."""
    return [results[0], results[2].mT] if op == "svd" else [results[op == "eigh"]]


def _aligned(op: str, theirs: list[torch.Tensor], ours: list[Record]) -> list[torch.Tensor]:
    """The peer's results with the signs of like vectors of the rule's, which it may have found in another way."""
    pairs = [(a, b) for own in ours for a in _vectors(*own) for b in _vectors(op, theirs) if len(a) == len(b)]
    if not pairs:
        return theirs
    cosines = torch.cat([a.mT @ b for a, b in pairs]).nan_to_num()
    signs = torch.where(cosines.gather(0, cosines.abs().argmax(0, keepdim=True))[0] < -_PARALLEL, -1.0, 1.0)
    if op == "eigh":
        return [theirs[0], theirs[1] * signs]
    return [theirs[0] * signs, *theirs[1:-1], theirs[-1] * signs[:, None]]
