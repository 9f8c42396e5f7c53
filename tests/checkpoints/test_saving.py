"""A save replaces the old file only by a whole new one."""

import errno
import os
import signal
import stat
import subprocess
import sys
import threading

import numpy as np
import pytest
from safetensors.numpy import save_file

import fusedopt as fo

SIZE = 1 << 16
CHILD = f"""
import os, resource, signal, sys
import numpy as np
import fusedopt as fo

opt = fo.Optimizer(np.zeros({SIZE}, np.float32), fo.rules.sgd(momentum=1.0), backend="numpy")
for _ in range(2):
    opt.step(np.ones({SIZE}, np.float32))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
exec(sys.argv[2])
try:
    opt.save(sys.argv[1])
except OSError as error:
    print(error.errno, error)
"""
LITTLE_ROOM = f"resource.setrlimit(resource.RLIMIT_FSIZE, ({SIZE}, {SIZE}))"


def counter(steps=0, **options):
    """Each element of its state is the number of its steps."""
    opt = fo.Optimizer(np.zeros(SIZE, np.float32), fo.rules.sgd(momentum=1.0), **{"backend": "numpy"} | options)
    for _ in range(steps):
        opt.step(np.ones(SIZE, np.float32))
    return opt


def steps_in(path):
    opt = counter()
    opt.load(path)
    assert (opt.state["0"]["momentum_buffer"] == opt.state["0"]["step"]).all()
    return opt.state["0"]["step"]


def save_in_a_child(path, trouble):
    counter(1).save(path)
    return subprocess.run([sys.executable, "-c", CHILD, path, trouble], capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("trouble", "killer"),
    [
        (f"signal.signal(signal.SIGXFSZ, signal.SIG_DFL); {LITTLE_ROOM}", "SIGXFSZ"),
        ("os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)", "SIGKILL"),
    ],
    ids=["while writing", "while syncing"],
)
def test_a_killed_process_leaves_the_old_file(path, trouble, killer):
    assert save_in_a_child(path, trouble).returncode == -signal.Signals[killer]
    assert steps_in(path) == 1
    assert len(list(path.parent.glob(f".{path.name}.*.partial"))) == 1
    counter(3).save(path)
    assert steps_in(path) == 3


def test_a_write_without_room_leaves_the_old_file_and_nothing_else(path):
    child = save_in_a_child(path, LITTLE_ROOM)
    assert child.stdout.startswith(f"{errno.EFBIG} ") and f'cannot save "{path}"' in child.stdout, child.stderr
    assert steps_in(path) == 1
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_failure_that_comes_only_with_the_sync_leaves_the_old_file(path, monkeypatch, error):
    """A network file system reports a full disk this late."""

    def fail(descriptor):
        raise error

    counter(1).save(path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)) as raised:
        counter(2).save(path)
    assert getattr(raised.value, "errno", None) == getattr(error, "errno", None)
    assert steps_in(path) == 1
    assert list(path.parent.iterdir()) == [path]


def test_the_file_is_synced_before_it_is_renamed_and_its_folder_after(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, path.exists())))
    counter(1).save(path)
    assert synced == [(path.stat().st_ino, False), (path.parent.stat().st_ino, True)]


@pytest.mark.parametrize("answer", [0, errno.ENOTSUP, errno.EIO], ids=["done", "not on this share", "failed"])
def test_on_macos_the_drive_is_told_to_empty_its_cache(path, monkeypatch, answer):
    def control(descriptor, command):
        flushed.append((command, os.fstat(descriptor).st_ino))
        if answer:
            raise OSError(answer, os.strerror(answer))

    flushed = []
    counter(1).save(path)
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", control)
    if answer == errno.EIO:
        with pytest.raises(OSError, match="cannot save"):
            counter(2).save(path)
        assert steps_in(path) == 1
    else:
        counter(2).save(path)
        assert flushed == [(51, path.stat().st_ino), (51, path.parent.stat().st_ino)]


def test_a_new_file_has_the_usual_permissions_and_an_old_one_keeps_its_own(path, tmp_path):
    (tmp_path / "usual").touch()
    counter(1).save(path)
    assert path.stat().st_mode == (tmp_path / "usual").stat().st_mode
    path.chmod(0o640)
    counter(2).save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_a_link_is_followed(path, tmp_path):
    link = tmp_path / "latest"
    link.symlink_to(path)
    counter(1).save(link)
    assert link.is_symlink() and steps_in(path) == 1


@pytest.mark.parametrize("name", ["plain", "n" * 255, "ü" * 127, "😀" * 63, "a b'$x\n", "\udcff"], ids=range(6))
def test_any_name_that_a_file_can_have_will_do(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    counter(1).save(name)
    assert os.listdir() == [name] and steps_in(name) == 1


def test_only_a_file_is_replaced(path, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"cannot save .*missing"):
        counter(1).save(tmp_path / "missing" / "file")
    (tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError, match=r"cannot save .*folder"):
        counter(1).save(tmp_path / "folder")
    os.mkfifo(path)
    with pytest.raises(OSError, match="Not a regular file"):
        counter(1).save(path)
    assert path.is_fifo() and len(os.listdir(tmp_path)) == 2


def test_a_hogwild_step_that_is_still_writing_does_not_spoil_the_checksums(path, monkeypatch):
    opt = counter(1, hogwild=True)

    def save_late(*arguments):
        opt.state["0"]["momentum_buffer"][...] += 1
        save_file(*arguments)

    monkeypatch.setattr("fusedopt.checkpoint.files.save_file", save_late)
    opt.save(path)
    assert steps_in(path) == 1


def test_a_save_falls_between_the_steps_of_other_threads(path):
    opt, done = counter(1, backend="llvm", threads=1), threading.Event()

    def work():
        step = opt.bind(np.ones(SIZE, np.float32))
        while not done.is_set():
            step()

    workers = [threading.Thread(target=work) for _ in range(2)]
    for worker in workers:
        worker.start()
    try:
        for _ in range(10):
            opt.save(path)
            assert steps_in(path) >= 1
    finally:
        done.set()
        for worker in workers:
            worker.join()
