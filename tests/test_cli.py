"""The `fusedopt` command."""

import contextlib
import os
import pty
import re
import subprocess
import sys
import sysconfig

import pytest
import simulator

import fusedopt as fo
from fusedopt.backends.cuda import driver
from fusedopt.cli import main, timing

RULES = """\
import fusedopt as fo
print("loading")

@fo.rule
def tiger(p, g, s, *, lr=1e-3):
    return p - lr * g / abs(g)  # déjà vu

if __name__ == "__main__":
    raise SystemExit("training")
"""
MODULE = [sys.executable, "-m", "fusedopt"]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, status=0):
        try:
            code = main(arguments)
        except SystemExit as stop:
            code = stop.code
        printed = capsys.readouterr()
        assert code == status, printed
        return printed

    return run


def test_list_help_and_version(run):
    assert re.findall(r"^  (\w+)  +\w", run("list").out, re.MULTILINE).count("adamw") == 1
    assert re.search(r"Wrappers:\n  accumulate", run("list").out)
    assert all(name in run("--help").out for name in ("list", "emit", "explain", "check", "bench", "devices", "cache"))
    assert "--shape" in run("emit", "--help").out
    assert run("--version").out == f"fusedopt {fo.__version__}\n"


def test_emit_gives_what_the_function_does(run):
    rule = fo.rules.ema(fo.rules.adamw(amsgrad=True, betas=(0.5, 0.6)), decay=0.5)
    settings = ["--set", "amsgrad=true", "--set", "betas=0.5,0.6", "--set", "decay=.5", "--wrap", "ema"]
    printed = run("emit", "adamw", "--target", "opencl", "--dtype", "float16", "--shape", "3x5", *settings)
    assert printed == (fo.emit(rule, "opencl", "float16", (3, 5)), "")
    assert re.search(r"sqrtps|fsqrt", run("emit", "adamw", "--target", "asm").out)
    assert run("emit", "ema").out == fo.emit(fo.rules.ema(fo.rules.sgd))


def test_explain_needs_no_memory(run):
    text = run("explain", "adamw", "--shape", "(100000, 100000)", "--state-dtype", "bfloat16", "--set", "lr=0.2").out
    assert re.search(r"state +40.0 GB", text) and "step_size = lr / (1 - betas_0 ** t) = 2\n" in text


def test_check_sets_the_exit_status(run, tmp_path):
    (tmp_path / "rules.py").write_text(RULES, encoding="utf-8")
    quick = "--backend", "llvm", "--dtype", "float32"
    passed = run("check", "sgd", *quick)
    assert "Passed" in passed.out and not passed.err
    assert "rules.py:6   return p - lr * g / abs(g)" in run("check", "rules.py:tiger", *quick, status=1).out


@pytest.mark.parametrize("name", ["llvm", "opencl"])
def test_bench_counts_the_bytes(run, name):
    printed = run("bench", "adamw", "--shape", "1000", "--steps", "2", "--backend", name)
    assert re.search(r"moves +28.0 kB", printed.out) and re.search(r"share of memory speed +\d+%", printed.out)
    assert not printed.err


def test_bench_compares_with_as_many_bytes_as_a_later_step_moves(run, monkeypatch):
    moved, call = [], timing._Runner.__call__
    monkeypatch.setattr(timing._Runner, "__call__", lambda self: moved.append(call(self)) or moved[-1])
    run("bench", "sgd", "--set", "momentum=0.9", "--shape", "700", "--steps", "1")
    assert [nbytes for _, nbytes in moved[-2:]] == [20 * 700] * 2  # the first step does not read the buffer


def test_devices(run):
    assert re.search(r"^llvm +the CPU.*\n(.*\n)*opencl .*the default", run("devices").out)


def test_devices_lists_each_gpu_or_says_why_not(run, monkeypatch):
    simulator.install()
    assert re.search(r"^cuda +cuda:1 \(simulated\): compute capability 7.5$", run("devices").out, re.MULTILINE)
    monkeypatch.setattr(driver.driver(), "process", -1)
    assert re.search(r"^cuda +no device: .* forked", run("devices").out, re.MULTILINE)


def test_cache_shows_and_clears_only_its_own_files(run, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDOPT_CACHE_DIR", str(tmp_path))
    (tmp_path / f"{'0' * 64}.kernel").write_bytes(bytes(1500))
    (tmp_path / "notes.txt").touch()
    assert run("cache").out == f"1 kernel (1.5 kB) in {tmp_path}\n"
    assert run("cache", "clear").out.startswith("Removed 1 kernel")
    assert os.listdir(tmp_path) == ["notes.txt"]


@pytest.mark.parametrize(
    "content",
    [
        RULES.encode("utf-8-sig"),
        RULES.replace("\n", "\r\n").encode(),
        RULES.replace("import fusedopt as fo\nprint", "# coding: latin-1\nimport fusedopt as fo; print").encode(
            "latin-1"
        ),
    ],
    ids=["byte-order mark", "CRLF", "declared encoding"],
)
def test_rule_files_are_read_as_python_reads_them(run, tmp_path, content):
    path = tmp_path / "mes règles: v2" / "my rules.py"
    path.parent.mkdir()
    path.write_bytes(content)
    printed = run("emit", f"{path}:tiger")
    assert "my rules.py:6   return p - lr * g / abs(g)  # déjà vu\n" in printed.out
    assert printed.err == "loading\n" and printed.out == run("emit", str(path)).out


def test_modules_neighbours_and_bound_rules(run, tmp_path):
    (tmp_path / "cli_neighbour.py").write_text(RULES, encoding="utf-8")
    (tmp_path / "train.py").write_text("from cli_neighbour import *\nbound = fo.rules.hold(tiger(lr=0.5), steps=0)")
    assert run("emit", "cli_neighbour:tiger").out.startswith("; tiger")
    assert run("emit", "train.py:bound").out.startswith("; hold(tiger)")


@pytest.mark.parametrize(
    ("arguments", "text", "message"),
    [
        ("emit adamx", "", "Did you mean 'adamax'"),
        ("emit AdamW", "", "Did you mean 'adamw'"),
        ("emit missing.py:tiger", "", "cannot read missing.py: No such file"),
        ("emit no_such_module:tiger", "", "No module named 'no_such_module'"),
        ("emit :tiger", "", "names no file or module"),
        ("emit r.py:tigre", RULES, "Did you mean 'tiger'"),
        ("emit r.py:f", "def f(p, g, s): return p", "@fo.rule"),
        ("emit r.py:f", "\ndef f(:", r"r.py:2: SyntaxError: .*\n    def f\(:"),
        ("emit r.py:f", "import json\njson.loads('')", "r.py:2: JSONDecodeError"),
        ("emit r.py:f", "raise SystemExit(0)", "exits as it loads"),
        ("emit r.py:tiger", RULES.replace("abs(g)", "(g if g else 1)"), "r.py:6: .*fo.where"),
        ("emit adamw --set lr", "", "NAME=VALUE"),
        ("emit adamw --set lr=-1", "", "lr must be at least 0"),
        ("emit adamw --set lr=0,1", "", "lr of adamw must be a number"),
        ("emit adamw --set beta=1", "", "Did you mean 'betas'"),
        ("emit adamw --set amsgrad=no", "", "true or false"),
        ("emit adamw --shape 3,-1", "", "sizes of 1 or more"),
        ("emit adamw --target cuda", "", "invalid choice"),
        ("emit adamw --wrap sgd", "", "needs a wrapper"),
        ("bench adamw --steps 0", "", "whole number"),
        ("bench adamw --shape 1000000,1000000", "", "smaller --shape"),
        ("", "", "required"),
    ],
)
def test_bad_input_gets_one_message(run, tmp_path, arguments, text, message):
    (tmp_path / "r.py").write_text(text, encoding="utf-8")
    printed = run(*arguments.split(), status=2)
    assert not printed.out and printed.err.count("fusedopt: error: ") == 1
    assert re.search(message, printed.err)


def test_emit_imports_nothing_heavy_and_is_quiet_in_a_closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    command = [os.path.join(sysconfig.get_path("scripts"), "fusedopt"), "emit", "adamw"]
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, check=True, env=environment)
    os.close(writer)
    assert all(line.startswith("import time:") for line in done.stderr.splitlines())
    assert not {"pyopencl", "torch", "pygments", "tqdm"} & set(done.stderr.split())


def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "", "TQDM_NCOLS": "60", "TQDM_NROWS": "20"}
    shown = b""
    with subprocess.Popen([*MODULE, *arguments], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(ours, 65536):
                shown += chunk
    os.close(ours)
    return shown


def test_a_terminal_gets_colour_and_progress():
    assert b"\x1b[" in on_a_terminal("emit", "sgd")
    assert b"0%|" in on_a_terminal("bench", "sgd", "--shape", "100", "--steps", "1")
