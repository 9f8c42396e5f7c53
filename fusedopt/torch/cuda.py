"""All that touches `torch.cuda`. Tests replace these functions, so that they run without a GPU."""

import torch


def current_stream(ordinal: int) -> int:
    """The driver's handle of the stream that this thread's work on a device goes to."""
    return torch.cuda.current_stream(ordinal).cuda_stream


def record_stream(tensor: torch.Tensor) -> None:
    """Once the tensor is freed, torch's allocator holds its memory back until the current stream's work is done."""
    tensor.record_stream(torch.cuda.current_stream(tensor.device))
