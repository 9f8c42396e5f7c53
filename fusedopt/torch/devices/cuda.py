"""All that touches `torch.cuda`. Tests replace these functions, so that they run without a GPU."""

import contextlib
from collections.abc import Iterator

import torch


def is_available() -> bool:
    return torch.cuda.is_available() and not torch.version.hip


def current_stream(ordinal: int) -> int:
    """The driver's handle of the stream that this thread's work on a device goes to."""
    return torch.cuda.current_stream(ordinal).cuda_stream


def stream_of(tensor: torch.Tensor) -> torch.cuda.Stream:
    """The current stream of its device. Two are equal if they are the same stream."""
    return torch.cuda.current_stream(tensor.device)


@contextlib.contextmanager
def using(stream: torch.cuda.Stream) -> Iterator[None]:
    # Left to itself, `torch.cuda.stream` would end by selecting this thread's earlier device, and so start it.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def is_capturing() -> bool:
    """Whether the work on the current stream goes into a graph."""
    return torch.cuda.is_current_stream_capturing()


def wait_for_stream() -> None:
    """Wait until the work on the current device's current stream is done."""
    torch.cuda.current_stream().synchronize()


def record_stream(tensor: torch.Tensor) -> None:
    """Have torch's allocator hold the tensor's memory back, once freed, until the current stream's work is done."""
    tensor.record_stream(stream_of(tensor))
