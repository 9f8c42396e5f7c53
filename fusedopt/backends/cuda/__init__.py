"""Steps arrays in the memory of CUDA devices. The driver is loaded when the first such array is seen."""

from .backend import CudaBackend

__all__ = ["CudaBackend"]
