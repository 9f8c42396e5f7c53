"""Carries out the instructions that cross devices and processes."""

import functools
import itertools
import math
from collections.abc import Sequence

import torch

from ...backends.protocol import Backend
from ...runtime.batches import Part, Transfer
from ...runtime.program import Exchange, Program, Total
from ...runtime.step import Action
from ...runtime.tables import Evaluate
from ...runtime.tensors import new_arrays
from ..devices.cpu import as_tensor
from ..devices.gpu import copy
from .homes import Rooms, transfer
from .peers import Peers


class Links:
    """Joins the devices and ranks of one optimizer. Totals meet on `hub`: the first GPU, if there is one."""

    def __init__(self, hub: Backend, peers: Peers | None) -> None:
        self._hub, self._peers, self._rooms = hub, peers, dict[int, Rooms]()

    @torch.inference_mode(False)  # or a later step outside that mode could not write its tensors
    def exchange(self, totals: list[Total]) -> Action:
        """Gather the parts of totals on the hub, reduce them over the ranks, and hand them back.

        The host waits for no device unless the hub is the CPU.
        """
        hub, peers = self._hub, self._peers
        # Parts of one kind that take the same route travel in one message.
        parts: dict[tuple[str, tuple[int, ...]], list[tuple[int, torch.Tensor]]] = {}
        for number, total in enumerate(totals):
            routes = peers.routes(total) if peers else [()] * len(total.places)
            if len(routes) > 1 or routes[0]:
                for route, array in zip(routes, total.arrays, strict=True):
                    parts.setdefault((total.kind, route), []).append((number, as_tensor(array)))
        keys = sorted(parts)
        sizes = [[len(part) for _, part in parts[key]] for key in keys]
        rooms = new_arrays(hub, [(hub.target.wide, (sum(own),), (1,)) for own in sizes])
        pieces: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}  # each part of a total, after its place
        reductions: list[Action] = []
        for (kind, route), own, room in zip(keys, sizes, rooms, strict=True):
            message = as_tensor(hub.array(room))
            for (number, part), end in zip(parts[kind, route], itertools.accumulate(own), strict=True):
                pieces.setdefault(number, []).append((message[end - len(part) : end], part))
            if peers and route:
                reductions.append(functools.partial(_all_reduce, peers, kind, route, message))
        for number, ((whole, _), *others) in pieces.items():
            combine = torch.maximum if totals[number].kind == "max" else torch.add
            reductions += [functools.partial(combine, whole, other, out=whole) for other, _ in others]
        inward = _copies(list(itertools.chain(*pieces.values())))
        outward = _copies([(part, own[0][0]) for own in pieces.values() for _, part in own])
        return functools.partial(_run, [*inward, *reductions, *outward])

    def transfer(self, parts: list[Part], wave: int) -> tuple[Action, Action]:
        return transfer(parts, self._rooms.setdefault(wave, {}))

    def all_reduce(self, kind: str, route: tuple[int, ...], values: torch.Tensor) -> None:
        """Take the "max", or else the sum, along those groups of ranks, in place."""
        assert self._peers
        _all_reduce(self._peers, kind, route, values)

    def outline(self, program: Program) -> list[object]:
        """What all ranks must agree on."""
        assert self._peers
        exchanges = [each.totals for each in program.instructions if isinstance(each, Exchange)]
        transfers = [each.outline for each in program.instructions if isinstance(each, Transfer)]
        evaluated = [each for each in program.instructions if isinstance(each, Evaluate) and each.shared]
        transfers += [repr((each.title, each.shared)) for each in evaluated]
        return [*([self._hub.name, *map(self._peers.outline, totals)] for totals in exchanges), *transfers]


def _run(actions: Sequence[Action]) -> None:
    with torch.inference_mode(False):  # or a collective's own thread could not write the tensors
        for action in actions:
            action()


def _all_reduce(peers: Peers, kind: str, route: tuple[int, ...], values: torch.Tensor) -> None:
    if kind != "max":
        return peers.all_reduce(values, kind, route)
    is_nan = values.isnan()  # an all-reduce may drop a NaN, so flags for them travel along
    both = torch.stack([values.masked_fill(is_nan, -math.inf), is_nan.to(values.dtype)])
    peers.all_reduce(both, kind, route)
    values.copy_(both[0].masked_fill(both[1] != 0, math.nan))


def _copies(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> list[Action]:
    """What copies each pair's second tensor into its first: one call for all pairs that are within a device."""
    actions: list[Action] = [functools.partial(copy, *pair) for pair in pairs if pair[0].device != pair[1].device]
    if local := [pair for pair in pairs if pair[0].device == pair[1].device]:  # one of each pair is on the hub
        results, sources = zip(*local, strict=True)
        actions.append(functools.partial(torch._foreach_copy_, results, sources))
    return actions
