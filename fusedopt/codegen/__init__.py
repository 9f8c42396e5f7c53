"""Writes a kernel as text: LLVM IR or OpenCL C. The loops are laid out in `templates/`."""
