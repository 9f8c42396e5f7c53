"""The CUDA benchmark. It fails if results disagree or nothing can be timed, and not for a missed goal."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from unittest import mock

import torch
from bench import cuda, report
from bench.entrants import FUSED

from .cases import gpu, is_simulated


@contextlib.contextmanager
def scaled_down() -> Iterator[None]:
    """For the simulator, whose times mean nothing. Other packages' kernels cannot run on it."""
    shapes = {name: [(70, 64), (9,)] for name in cuda.SHAPES}
    cases = [case._replace(peers=tuple(peer for peer in case.peers if peer == cuda.COPY)) for case in cuda.CASES]
    with gpu() as device, mock.patch.multiple(cuda, SHAPES=shapes, CASES=cases, SECONDS=0, COPIED_VALUES=64):
        answers = {"is_available": lambda: True, "get_device_name": lambda: "the simulator"}
        with mock.patch.multiple(torch.cuda, synchronize=device.synchronize, **answers):
            yield


def main() -> None:
    timed = 0
    print(report.table([]))
    with scaled_down() if is_simulated() else contextlib.nullcontext():
        for figure in cuda.cuda():
            print(report.table([dataclasses.asdict(figure)]).splitlines()[-1])
            timed += figure.against == FUSED and figure.ratio is not None
    print(f"\n{timed} of {len(cuda.CASES)} cases were timed against {FUSED}")
    sys.exit(not timed)


if __name__ == "__main__":
    main()
