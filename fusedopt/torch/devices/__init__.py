"""The back ends, on torch's tensors, threads and streams."""
