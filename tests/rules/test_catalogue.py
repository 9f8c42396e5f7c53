import inspect
import runpy
from pathlib import Path

import pytest

import fusedopt as fo


def test_the_catalogue_is_current():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "catalogue.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["page"](), "Run python tools/catalogue.py"
    assert tool["STUB"].read_text(encoding="utf-8") == tool["stub"](), "Run python tools/catalogue.py"


@pytest.mark.parametrize("name", fo.rules.__all__)
def test_each_rule_names_what_it_matches(name):
    assert "\n\nMatches " in inspect.getdoc(getattr(fo.rules, name))
