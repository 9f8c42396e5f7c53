"""Sorts a sparse gradient's indices on the device, with kernels of our own: no library is needed, and none waits."""

from collections.abc import Iterator, Mapping

from ..protocol import ITEMSIZE, View
from .driver import Device
from .launches import Arguments, Ready, utility

FEWEST_KEYS = 64  # a pair for each thread of a warp
MOST_THREADS = 512


def sorting(
    device: Device, indices: View, rows: int, capacity: int, keys: View, index: Mapping[str, int]
) -> list[Ready]:
    """The launches of `StreamBackend.sort_rows`. `keys` is scratch: a power of two of words, `FEWEST_KEYS` or more."""
    count, (listed,), bits = keys.nbytes // 8, indices.shape, capacity.bit_length() - 1
    threads, width = min(count // 2, MOST_THREADS), 8 * ITEMSIZE[indices.dtype]
    conversion = "bitcast" if width == 64 else "zext" if indices.dtype.startswith("u") else "sext"

    def ready(name: str, blocks: int, *words: int, **variables: object) -> Ready:
        return utility(device, name, **variables), blocks, threads, Arguments([keys.address, *words, threads])

    given = indices.address, indices.strides[0], listed, rows, bits
    parts = [index[name] for name in ("row_count", "rows", "starts", "order", "bad")]
    return [
        ready("sort_keys", count // threads, *given, width=width, conversion=conversion),
        *(ready("sort_merge", count // threads // 2, *rounds) for rounds in _rounds(count, threads)),
        ready("sort_rows", 1, listed, bits, count // threads, *parts, most_threads=MOST_THREADS),
    ]


def _rounds(count: int, threads: int) -> Iterator[tuple[int, int, int, int]]:
    """The first and the last round of each launch. Those whose pairs lie within a block share one."""
    run = 2 * threads
    yield 2, 1, run, 1
    while (run := 2 * run) <= count:
        apart = run
        while (apart := apart // 2) > threads:
            yield run, apart, run, apart
        yield run, apart, run, 1
