import errno
import os
import pathlib
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest

import fusedopt as fo
from fusedopt import cache

STEP = """
import sys
import numpy as np
import fusedopt as fo

p = np.linspace(-1, 1, 300_000, dtype=np.float32)
opt = fo.Optimizer(p, fo.rules.adam(lr=0.1), threads=int(sys.argv[1]))
sys.stdin.read()
opt.step(p * p - 0.5)
print(fo.cache_info().compiles, int(p.view(np.uint32).sum()))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDOPT_CACHE_DIR", str(tmp_path / "not" / "yet" / "made"))
    fo.clear_cache()
    return cache.folder()


def fetch(name, code=b"code", load=bytes, **options):
    return cache.compiled([name], lambda: code, load, **options)


def from_disk(name, code=b"rebuilt", load=bytes):
    return fetch(name, code, load, scope=object())


def start(threads):
    command = [sys.executable, "-W", "error", "-c", STEP, str(threads)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def finish(process):
    with process:
        process.stdin.close()
        compiles, bits = map(int, process.stdout.read().split())
    assert process.returncode == 0
    return compiles, bits


def test_eight_processes_fill_one_empty_cache_and_a_ninth_with_other_threads_compiles_nothing(folder):
    processes = [start(threads=2) for _ in range(8)]
    for process in processes:
        process.stdin.close()
    compiles, bits = zip(*map(finish, processes), strict=True)
    assert max(compiles) == 1
    assert finish(start(threads=1)) == (0, *set(bits))
    assert {path.suffix for path in folder.iterdir()} == {".kernel"}


def test_a_new_rate_or_length_compiles_nothing_and_a_new_dtype_does():
    def compiles(lr, length, dtype):
        p = np.ones(length, dtype)
        opt = fo.Optimizer(p, fo.rules.sgd(lr=0.25))
        opt.step(np.ones_like(p))
        opt.hyper["lr"] = lr
        opt.step(np.ones_like(p))
        assert (p == 0.75 - lr).all()
        return fo.cache_info().compiles

    assert [compiles(0.5, 100, "f4"), compiles(0.125, 777, "f4"), compiles(0.5, 100, "f8")] == [1, 1, 2]


def test_a_rule_that_moves_in_its_file_is_not_compiled_again(tmp_path):
    for blank_lines in (0, 5):
        path = tmp_path / f"rules_{blank_lines}.py"
        path.write_text("\n" * blank_lines + "def descend(p, g, s):\n    return p - 0.5 * g\n")
        namespace = {}
        exec(compile(path.read_text(), path, "exec"), namespace)
        opt = fo.Optimizer(np.ones(3), fo.rule(namespace["descend"])())
        opt.step(np.ones(3))
        assert f"{path.name}:{blank_lines + 2}   return p - 0.5 * g" in opt.kernels()[0].source
    assert fo.cache_info().compiles == 1


def test_each_level_is_counted():
    assert [fetch("a"), fetch("a", b"rebuilt"), from_disk("a")] == [b"code"] * 3
    fetch("runtime", counted=False)
    assert fo.cache_info()._asdict() == {"hits": 2, "misses": 1, "compiles": 1}


def test_memory_is_shared_within_a_scope_only():
    first, again, other = (fetch("a", load=bytearray, scope=scope) for scope in "xxy")
    assert first is again
    assert first is not other


def test_the_parts_of_a_key_do_not_run_together():
    assert cache.compiled(["ab", "c"], lambda: b"1", bytes) != cache.compiled(["a", "bc"], lambda: b"2", bytes)


def test_a_failed_build_reaches_the_caller_and_leaves_nothing():
    with pytest.raises(ZeroDivisionError):
        cache.compiled(["a"], lambda: 1 / 0, bytes)
    assert (fo.cache_info().compiles, cache.disk_usage(), fetch("a")) == (0, (0, 0), b"code")


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:10], lambda b: b[:-1], lambda b: b + b"\0", lambda b: b[:-1] + b"?"],
    ids=["empty", "torn checksum", "torn code", "longer", "changed"],
)
def test_a_damaged_entry_is_never_loaded_and_is_replaced(folder, damage):
    fetch("a")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    loaded = []
    from_disk("a", load=lambda code: loaded.append(code) or code)
    assert loaded == [b"rebuilt"]
    assert from_disk("a", b"a third time") == b"rebuilt"


def test_an_entry_under_the_name_of_another_is_a_miss(folder):
    fetch("a", b"of a")
    (first,) = folder.iterdir()
    fetch("b", b"of b")
    (second,) = set(folder.iterdir()) - {first}
    first.replace(second)
    assert from_disk("b") == b"rebuilt"


def test_sound_bytes_that_no_longer_load_are_a_miss():
    fetch("a")
    assert from_disk("a", load=lambda code: {b"rebuilt": "loaded"}[code]) == "loaded"


def test_a_process_killed_while_writing_leaves_a_miss_and_a_file_that_can_be_cleared(folder):
    script = """
import os, pathlib
from fusedopt import cache

pathlib.Path.replace = lambda *_: os._exit(9)
cache.compiled(["a"], lambda: b"code", bytes)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    assert fetch("a", b"rebuilt") == b"rebuilt"
    assert cache.disk_usage()[0] == 2
    fo.clear_cache()
    assert not list(folder.iterdir())


@pytest.mark.parametrize("fault", ["under a file", "read-only", "full"])
def test_steps_run_with_one_warning_when_the_folder_is_unusable(folder, monkeypatch, fault):
    def write_bytes(path, _):  # modes do not bind root, and a test cannot fill the disk
        if fault == "full":
            path.touch()
        number = errno.ENOSPC if fault == "full" else errno.EROFS
        raise OSError(number, os.strerror(number))

    if fault == "under a file":
        folder.parent.parent.touch()
    else:
        monkeypatch.setattr(pathlib.Path, "write_bytes", write_bytes)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype in (np.float32, np.float64):
            p = np.ones(5, dtype)
            fo.Optimizer(p, fo.rules.sgd(lr=0.25)).step(np.ones_like(p))
            assert (p == 0.75).all()
    (warning,) = caught
    assert str(folder) in str(warning.message)
    assert "FUSEDOPT_CACHE_DIR" in str(warning.message)
    assert cache.disk_usage() == (0, 0)


HOMELESS = """
import os, pwd, warnings

def no_entry(user):
    raise KeyError(user)

pwd.getpwuid = pwd.getpwnam = no_entry
import numpy as np
import fusedopt as fo

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for dtype in (np.float32, np.float64):
        p = np.ones(5, dtype)
        opt = fo.Optimizer(p, fo.rules.sgd(lr=0.25))
        opt.step(np.ones_like(p))
        assert (p == 0.75).all()
    fo.clear_cache()
    opt.save("saved")
print(*(warning.message for warning in caught), sep="\\n")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="has no password file")
@pytest.mark.parametrize("own", [{}, {"FUSEDOPT_CACHE_DIR": "~/kernels"}], ids=["the default", "one under ~"])
def test_steps_run_with_one_warning_for_a_user_without_a_home(tmp_path, own):
    bare = {k: v for k, v in os.environ.items() if k not in ("HOME", "XDG_CACHE_HOME", "FUSEDOPT_CACHE_DIR")}
    ran = subprocess.run([sys.executable, "-c", HOMELESS], env=bare | own, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    (warning,) = ran.stdout.splitlines()
    assert "no home folder" in warning and "FUSEDOPT_CACHE_DIR" in warning
    assert os.listdir(tmp_path) == ["saved"]  # and no folder called "~"


def test_an_entry_that_another_process_has_open_is_left_without_a_warning(folder, monkeypatch):
    def refuse(*_):  # as Windows does
        raise PermissionError(errno.EACCES, "Access is denied")

    fetch("a")
    monkeypatch.setattr(pathlib.Path, "replace", refuse)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert from_disk("a", load=lambda code: {b"rebuilt": "loaded"}[code]) == "loaded"
    assert len(list(folder.iterdir())) == 1


def test_clearing_empties_both_levels_and_leaves_other_files(folder):
    fetch("a")
    (folder / "notes.kernel").write_text("mine")
    assert cache.disk_usage() == (1, 32 + len(b"code"))
    fo.clear_cache()
    assert [path.name for path in folder.iterdir()] == ["notes.kernel"]
    assert fo.cache_info() == (0, 0, 0)
    assert fetch("a", b"rebuilt") == b"rebuilt"


def test_an_optimizer_keeps_its_code_when_the_cache_is_cleared():
    p = np.ones(40)
    opt = fo.Optimizer(p, fo.rules.sgd(lr=0.25))
    for _ in range(4):
        opt.step(np.ones(40))
        fo.clear_cache()
        fo.Optimizer(np.ones(40), fo.rules.adam()).step(np.ones(40))  # would take the place of freed code
    assert (p == 0).all()


def test_memory_evicts_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setattr(cache, "MEMORY_ENTRIES", 2)
    a, b, _, _ = (fetch(name, load=bytearray) for name in "abac")
    assert fetch("a", load=bytearray) is a
    assert fetch("b", load=bytearray) is not b


@pytest.mark.parametrize(("limit", "value", "most"), [("DISK_ENTRIES", 48, 48), ("DISK_BYTES", 64_000, 48)])
def test_the_disk_stays_within_its_limits_and_keeps_what_is_used(folder, monkeypatch, limit, value, most):
    monkeypatch.setattr(cache, limit, value)
    code = bytes(1000)
    for number in range(120):
        for path in folder.glob("*"):  # the file system's clock is coarse
            os.utime(path, (0, path.stat().st_mtime - 1))
        from_disk("often", code)
        fetch(str(number), code)
    assert most / 2 < cache.disk_usage()[0] <= most
    assert fo.cache_info().compiles == 121


def test_threads_that_miss_together_end_with_one_object():
    barrier, results = threading.Barrier(4), []

    def build():
        barrier.wait(30)
        return b"code"

    threads = [
        threading.Thread(target=lambda: results.append(cache.compiled(["a"], build, bytearray))) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [id(result) for result in results] == [id(results[0])] * 4
