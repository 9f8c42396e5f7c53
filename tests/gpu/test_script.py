"""tools/test-gpu.sh, on the simulator."""

import importlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from fusedopt.codegen import nvptx

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the script is for Linux")

TOOLS = Path(__file__).parents[2] / "tools"
ABSENT = (
    *("accelerate", "expecttest", "hypothesis", "jax", "lightning", "optax", "platformdirs", "psutil", "pyopencl"),
    *("pytorch_optimizer", "schedulefree", "scipy", "sklearn", "timm", "transformers", "xdist"),
)


@pytest.fixture
def script(tmp_path):
    """Runs it in another folder, on a Python that lacks those packages. Returns its exit status and its report."""

    def run(*arguments, absent=ABSENT):
        (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
        given = {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"}
        given["PYTEST_ADDOPTS"] = "-k side_stream"  # the other tests run in this suite anyway
        command = [TOOLS / "test-gpu.sh", "--limit", "400", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | given, capture_output=True, check=False)
        return done.returncode, (tmp_path / "gpu-report.txt").read_text()

    return run


@pytest.fixture
def part(monkeypatch):
    """Imports one of the script's modules."""
    monkeypatch.syspath_prepend(TOOLS)
    monkeypatch.setattr(sys, "argv", ["part", "--simulator"])
    return lambda name: importlib.import_module(f"gpucheck.{name}")


def endings(report):
    return dict(re.findall(r"^(\w+) +\d+ s  (.*)", report.partition("## Summary")[2], re.MULTILINE))


def test_every_part_runs_and_passes(script):
    status, report = script("--simulator")
    assert endings(report) == dict.fromkeys(["machine", "tests", "bits", "checks", "benchmark"], "passed"), report
    assert status == 0
    assert "cuda:0 (simulated): compute capability 9.0" in report
    assert "follows_its_work[simulated] PASSED" in report
    for case in ("rule yogi", "int8 state, bfloat16 weights", "float16 weights, kahan rounding", "another thread"):
        assert f"\n{case} ... ok\n" in report
    assert re.search(r"^(\d+) of \1 cases were timed", report, re.MULTILINE)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_fails_and_says_so(script):
    status, report = script("bits")
    assert (status, endings(report)) == (1, {"machine": "FAILED: exit status 1", "bits": "not run, as machine failed"})
    assert "torch finds no CUDA GPU" in report


def test_a_missing_dependency_is_named(script):
    status, report = script(absent=("llvmlite", "torch"))
    assert status == 1
    assert re.search(r"cannot import llvmlite \(.*\), torch \(", report)


def test_all_parts_together_have_under_eight_minutes(part):
    assert sum(seconds + 1 for seconds in part("report").LIMITS.values()) < 8 * 60


def test_a_part_that_fails_crashes_or_hangs_is_reported_and_the_next_still_runs(part, tmp_path):
    report, file = part("report"), tmp_path / "report.txt"
    commands = {
        "first": ("true", 60),
        "fails": ("echo a complaint >&2; exit 3", 60),
        "crashes": ("kill -KILL $$", 60),
        "hangs": ("sleep 600 & echo child $!; wait", 2),
        "last": ("echo the end", 60),
    }
    parts = [report.Part(name, ["sh", "-c", command], seconds) for name, (command, seconds) in commands.items()]
    assert not report.run_all(parts, file, os.environ)
    text = file.read_text()
    assert endings(text) == {
        "first": "passed",
        "fails": "FAILED: exit status 3",
        "crashes": "FAILED: ended by signal 9, Killed",
        "hangs": "FAILED: stopped at its limit of 2 s",
        "last": "passed",
    }
    child = int(re.search(r"## fails\s+a complaint.*## hangs\s+child (\d+).*## last\s+the end", text, re.DOTALL)[1])
    for _ in range(600):
        if has_ended(child):
            break
        time.sleep(0.1)
    assert has_ended(child)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_wrong_kernels_fail_the_bits_and_the_checks(part, monkeypatch, capsys):
    render, checks = nvptx.render, part("checks")
    monkeypatch.setattr(nvptx, "render", lambda *given, **named: render(*given, **named).replace("fsub", "fadd"))
    cases = {name: case for name, case in part("bits").cases(99) if name in ("rule sgd", "rule muon")}
    assert not part("cases").run_cases(cases | {"thread": lambda: checks.checked(checks.another_thread)})
    printed = capsys.readouterr().out
    for words in ("0 of 3 passed", "the bits of the weights", "the weights differ", "torch's fused AdamW passes"):
        assert words in printed
