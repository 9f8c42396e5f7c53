"""Every format, rounding and kind of noise gives the bits that it gave when `tools/record_bits.py` recorded them."""

import json
import platform
import runpy
from pathlib import Path

import llvmlite.binding
import pytest

TOOL = runpy.run_path(str(Path(__file__).parents[1] / "tools" / "record_bits.py"))
CASES, RECORD = TOOL["CASES"], json.loads(TOOL["RECORD"].read_text())
X86_FEATURES = ("sse2", "avx2,f16c", "avx512f,avx512bw,avx512dq,avx512vl")


@pytest.mark.parametrize("name", CASES)
def test_the_bits_are_as_recorded_on_each_vector_width(name, monkeypatch):
    if platform.machine() not in ("x86_64", "AMD64"):
        assert CASES[name].digest() == RECORD[name]
        return
    present = llvmlite.binding.get_host_cpu_features()
    for features in (each for each in X86_FEATURES if all(map(present.get, each.split(",")))):
        monkeypatch.setenv("FUSEDOPT_CPU_FEATURES", features)
        assert CASES[name].digest() == RECORD[name], features
