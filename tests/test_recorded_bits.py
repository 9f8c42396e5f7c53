"""Every rule, wrapper, format and rounding gives the bits that it gave when `tools/record_bits.py` recorded them."""

import json
import platform
import runpy
from pathlib import Path

import llvmlite.binding
import pytest

TOOL = runpy.run_path(str(Path(__file__).parents[1] / "tools" / "record_bits.py"))
CASES, FEATURES, RECORD = TOOL["CASES"], TOOL["FEATURES"], json.loads(TOOL["RECORD"].read_text())

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="the record is of x86-64")


def widths_for(name):
    """A rule runs on this CPU's widest vectors. Loops and formats differ with the width, so they run on each."""
    present = llvmlite.binding.get_host_cpu_features()
    widths = [features for features in FEATURES if all(present.get(feature) for feature in features.split(","))]
    return widths[-1:] if name.startswith(("rule/", "float64/")) else widths


@pytest.mark.parametrize("name", CASES)
def test_the_bits_are_as_recorded(name):
    for features in widths_for(name):
        assert CASES[name].digest(features) == RECORD[name][FEATURES.index(features)], features
