#!/bin/sh
# Runs the tests of the CPU back end and of the PyTorch adapter that need no driver, no other tool and nothing of Linux.
# The arguments are the command that starts a Python which has fusedopt[torch], hypothesis, psutil and pytest.
set -eu
cd "$(dirname "$0")/.."

"$@" -m pytest -q -p no:cacheprovider -p portable \
    tests/backends/test_llvm_kernels.py tests/backends/test_llvm_matcher.py tests/backends/test_llvm_threads.py \
    tests/checkpoints tests/runtime tests/test_cache.py tests/test_recorded_bits.py \
    tests/pytorch/test_matcher.py tests/pytorch/test_state.py tests/pytorch/test_tensors.py
