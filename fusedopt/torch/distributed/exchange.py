"""Carries out the instructions that cross devices and processes."""

import itertools
import math
from collections.abc import Sequence

import torch

from ...backends.protocol import Backend
from ...runtime.batches import Part, Transfer
from ...runtime.program import Exchange, Program, Total
from ...runtime.step import Action
from ...runtime.tensors import new_arrays
from ..devices.cpu import as_tensor
from ..devices.gpu import copy
from .homes import Rooms, transfer
from .peers import Peers

_Copies = dict[tuple[torch.device, torch.device], tuple[list[torch.Tensor], list[torch.Tensor]]]


class Links:
    """Joins the devices and ranks of one optimizer. Totals meet on `hub`: the first GPU, if there is one."""

    def __init__(self, hub: Backend, peers: Peers | None) -> None:
        self._hub, self._peers, self._rooms = hub, peers, dict[int, Rooms]()

    def exchange(self, totals: list[Total]) -> Action:
        return Combination(self._hub, self._peers, totals)

    def transfer(self, parts: list[Part], wave: int) -> tuple[Action, Action]:
        return transfer(parts, self._rooms.setdefault(wave, {}))

    def outline(self, program: Program) -> list[object]:
        """What all ranks must agree on."""
        assert self._peers
        exchanges = [each.totals for each in program.instructions if isinstance(each, Exchange)]
        transfers = [each.outline for each in program.instructions if isinstance(each, Transfer)]
        return [*([self._hub.name, *map(self._peers.outline, totals)] for totals in exchanges), *transfers]


class Combination:
    """Gathers the parts of totals on one device, reduces them over ranks, and hands them back.

    The host waits for no device unless `hub`, where the parts meet, is the CPU.
    """

    @torch.inference_mode(False)  # or a later step outside that mode could not write its tensors
    def __init__(self, hub: Backend, peers: Peers | None, totals: Sequence[Total]) -> None:
        self._peers = peers
        parts: dict[tuple[str, tuple[int, ...]], list[tuple[int, torch.Tensor]]] = {}
        for number, total in enumerate(totals):
            routes = peers.routes(total) if peers and total.is_split else [()] * len(total.places)
            if len(routes) > 1 or routes[0]:
                for route, array in zip(routes, total.arrays, strict=True):
                    parts.setdefault((total.kind, route), []).append((number, as_tensor(array)))
        # Parts that take the same route travel together.
        keys = sorted(parts)
        sizes = [[len(part) for _, part in parts[key]] for key in keys]
        rooms = new_arrays(hub, [(hub.target.wide, (sum(own),), (1,)) for own in sizes])
        self._messages = {key: as_tensor(hub.array(room)) for key, room in zip(keys, rooms, strict=True)}
        places: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for key, own in zip(keys, sizes, strict=True):
            for (number, part), piece in zip(parts[key], self._messages[key].split(own), strict=True):
                places.setdefault(number, []).append((piece, part))
        self._several = [(totals[n].kind, [piece for piece, _ in own]) for n, own in places.items() if len(own) > 1]
        self._inward = _by_device(list(itertools.chain(*places.values())))
        self._outward = _by_device([(part, own[0][0]) for own in places.values() for _, part in own])

    def __call__(self) -> None:
        with torch.inference_mode(False):  # nor could a collective's own thread
            _copy(self._inward)
            for (kind, route), values in self._messages.items():
                if self._peers and route:
                    _all_reduce(self._peers, kind, route, values)
            for kind, (whole, *others) in self._several:
                for other in others:
                    (torch.maximum if kind == "max" else torch.add)(whole, other, out=whole)
            _copy(self._outward)


def _all_reduce(peers: Peers, kind: str, route: tuple[int, ...], values: torch.Tensor) -> None:
    if kind != "max":
        return peers.all_reduce(values, kind, route)
    is_nan = values.isnan()  # an all-reduce may drop a NaN, so flags for them travel along
    both = torch.stack([values.masked_fill(is_nan, -math.inf), is_nan.to(values.dtype)])
    peers.all_reduce(both, kind, route)
    values.copy_(both[0].masked_fill(both[1] != 0, math.nan))


def _by_device(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> _Copies:
    copies: _Copies = {}
    for result, source in pairs:
        results, sources = copies.setdefault((result.device, source.device), ([], []))
        results.append(result)
        sources.append(source)
    return copies


def _copy(copies: _Copies) -> None:
    for (device, other), (results, sources) in copies.items():
        if device == other:
            torch._foreach_copy_(results, sources)
        else:
            for result, source in zip(results, sources, strict=True):
                copy(result, source)
