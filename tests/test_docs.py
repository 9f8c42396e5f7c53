"""The manual's code runs, its links lead somewhere, and its limits are the code's."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import simulator
from compiler.test_elementary import ULPS, WAVES
from pytorch.posing import posing

from fusedopt import cache, trees
from fusedopt.cli.arguments import parser
from fusedopt.language import recorder
from fusedopt.runtime import paths, planner, selection

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def python_blocks(page):
    """Each is padded, so that a traceback gives the page's own lines."""
    text = page.read_text(encoding="utf-8")
    return ["\n" * text.count("\n", 0, m.start(2)) + m[2] for m in FENCED.finditer(text) if m[1] == "python"]


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture
def posing_cuda(monkeypatch):
    with posing():
        monkeypatch.setattr("torch.cuda.CUDAGraph", simulator.Graph)
        monkeypatch.setattr("torch.cuda.graph", lambda graph: graph)
        yield


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name)
def test_the_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch, request, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    if page.name == "gpu.md":
        request.getfixturevalue("posing_cuda")
        monkeypatch.setitem(sys.modules, "cupy", simulator.cupy)
    namespace = {"__name__": "__main__"}
    for block in python_blocks(page):
        exec(compile(block, str(page), "exec"), namespace)
    if page.name in ("debugging.md", "tutorial.md"):
        logged = [f"{record.levelname}:{record.name}:{record.getMessage()}" for record in caplog.records]
        printed = plain(" ".join([capsys.readouterr().out, *logged]))
        for language, shown in FENCED.findall(page.read_text(encoding="utf-8")):
            assert language not in ("text", "c") or plain(shown) in printed


def plain(output):
    """Without what depends on where the code was, on the kernel cache, and on the width of the page."""
    return " ".join(re.sub(r"\S+\.(py|md):\d+|\d+ had to be compiled", "", output).split())


def test_the_commands_in_the_manual_are_well_formed():
    blocks = "".join(block for page in PAGES for _, block in FENCED.findall(page.read_text(encoding="utf-8")))
    lines = re.findall(r"^fusedopt ([a-z]+ [^&#\n]*)", blocks, re.MULTILINE)
    assert len(lines) > 10 and all(parser().parse_args(shlex.split(line)).run for line in lines)


def test_the_command_line_page_has_every_option():
    (commands,) = (action.choices for action in parser()._actions if action.choices)
    options = {
        action.option_strings[0] for own in commands.values() for action in own._actions if action.option_strings
    }
    text = prose(ROOT / "docs" / "command-line.md")
    assert set(re.findall(r"`(--[a-z-]+)", text)) == options - {"-h", "--clear"}
    assert all(f"`{command}" in text for command in commands)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_within_the_project_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_stated_limits_and_errors_are_those_of_the_code():
    stated = dict(re.findall(r"^\| (.*) \| ([\d,.]+) \|$", prose(ROOT / "docs" / "limits.md"), re.MULTILINE))
    assert {what: float(number.replace(",", "")) for what, number in stated.items()} == {
        "Operations in one path through a rule, its wrappers included": recorder.MAX_OPERATIONS,
        "Branches taken in one path": recorder.MAX_OPERATIONS,
        "Levels of a parameter tree": trees.MAX_DEPTH,
        "Kernels in memory": cache.MEMORY_ENTRIES,
        "Files in the cache folder": cache.DISK_ENTRIES,
        "MiB in the cache folder": cache.DISK_BYTES / 2**20,
        "Paths that an optimizer keeps for one kind of tensor": paths.MAX_PATHS,
        "Programs that it keeps ready": selection.MAX_PROGRAMS,
        "Layouts that it keeps plans for, beside its parameters' own": planner.MAX_LAYOUTS,
        **{f"`{'**' if name == 'power' else name}`": ulps for name, ulps in (ULPS | WAVES).items()},
    }
