"""A process that has no memory left to load a kernel is told so, and can go on."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import resource
import numpy as np
import fusedopt as fo
from fusedopt import cache

rule, p, g = fo.rule(lambda p, g, s: p - 3 * g), np.ones(4), np.ones(4)
fo.Optimizer(np.ones(4), rule(), threads=1).step(g)
cache._memory.clear()  # so that the kernel is loaded from disk
opt = fo.Optimizer(p, rule(), threads=1)
holes = [bytearray(1000) for _ in range(40_000)][::200]  # the heap keeps room, so that only the linker lacks it
limits = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (1, limits[1]))
try:
    opt.step(g)
except MemoryError as error:
    print(error)
resource.setrlimit(resource.RLIMIT_AS, limits)
opt.step(g)
print(p)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_no_memory_for_linking_is_a_memory_error_and_the_step_is_not_begun():
    environment = os.environ | {"PYTHONMALLOC": "malloc"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, env=environment, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "no memory left to load a compiled kernel" in done.stdout and "[-2. -2. -2. -2.]" in done.stdout
