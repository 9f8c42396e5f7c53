"""A save removes what killed saves have left beside it, and nothing else."""

import errno
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusedopt as fo
from fusedopt.checkpoint import disk

# Stops for good, or until it is told to go on, where it first calls the function that it is given.
CHILD = """
import os, sys
from fusedopt.checkpoint import disk

def pause(*arguments, **options):
    setattr(module, name, function)
    print(flush=True)
    sys.stdin.readline()
    return function(*arguments, **options)

owner, name = sys.argv[2].rsplit(".", 1)
module = eval(owner)
function = getattr(module, name)
with disk.replacing(sys.argv[1]) as draft:
    draft.write_text("of the child")
    setattr(module, name, pause)
"""


def save(path):
    fo.Optimizer(np.zeros(3), fo.rules.sgd(), backend="numpy").save(path)


def paused_save(path, function):
    command = [sys.executable, "-c", CHILD, path, function]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert child.stdout.readline()
    return child


def partial_folder(parent, *files, name=".old.k3j_x9ab.partial", age=0):
    folder = parent / name
    folder.mkdir()
    for file in files:
        (folder / file).touch()
        os.utime(folder / file, (0, time.time() - age))
    return folder


def test_saves_that_are_killed_again_and_again_leave_one_folder_and_a_whole_save_none(tmp_path):
    for number, function in enumerate(["os.fsync", "disk.Path.replace", "os.rmdir", "os.fsync"]):
        with paused_save(tmp_path / f"step-{number}", function) as child:
            child.kill()
        assert len(list(tmp_path.glob(".*.partial"))) == 1
    save(tmp_path / "last")
    assert sorted(os.listdir(tmp_path)) == ["last", "step-2"]


def test_a_save_that_is_under_way_in_another_process_is_left_alone(path):
    with paused_save(path, "os.fsync") as child:
        save(path)
        child.stdin.close()
    assert (child.returncode, path.read_text(), list(path.parent.iterdir())) == (0, "of the child", [path])


def test_many_threads_save_into_one_folder(tmp_path, monkeypatch):
    def write(number):
        with disk.replacing(str(tmp_path / str(number))) as draft:
            draft.write_text(str(number))

    monkeypatch.setattr(os, "fsync", lambda _: None)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(200)))
    write(0)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {str(n): str(n) for n in range(200)}


@pytest.mark.parametrize("moment", ["open", "_lock"])
def test_a_save_whose_new_folder_is_taken_for_abandoned_makes_another(path, monkeypatch, moment):
    module = os if moment == "open" else disk
    function = getattr(module, moment)

    def after_another_save(*arguments):
        monkeypatch.undo()
        save(path.parent / "other")
        return function(*arguments)

    monkeypatch.setattr(module, moment, after_another_save)
    with disk.replacing(str(path)) as draft:
        draft.write_text("whole")
    assert path.read_text() == "whole"
    assert set(os.listdir(path.parent)) == {path.name, "other"}


def test_only_our_own_folders_are_removed(path, tmp_path):
    partial_folder(tmp_path, "draft", ".tmpAb3xYz")  # as the first release left them
    theirs = [
        partial_folder(tmp_path, "draft", "notes.txt", name=".mine.12345678.partial"),
        partial_folder(tmp_path, "draft", name="download.partial"),
    ]
    (tmp_path / ".file.12345678.partial").touch()
    save(path)
    assert set(tmp_path.iterdir()) == {path, *theirs, tmp_path / ".file.12345678.partial"}
    assert [sorted(os.listdir(folder)) for folder in theirs] == [["draft", "notes.txt"], ["draft"]]


def test_without_locks_a_folder_goes_after_a_day(path, tmp_path, monkeypatch):
    def no_locks(_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(disk, "_lock", no_locks)
    partial_folder(tmp_path, "draft", "lock", age=25 * 3600)
    recent = partial_folder(tmp_path, "draft", "lock", name=".new.12345678.partial", age=23 * 3600)
    save(path)
    assert set(tmp_path.iterdir()) == {path, recent}
