"""The pool, OpenMP teams, forks and exit. Whatever could hang or crash runs in a process of its own."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusedopt as fo
from fusedopt.backends.llvm import LlvmBackend, threads

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np, psutil
import fusedopt as fo

def thread_count():
    return psutil.Process().num_threads()

def counter(size=1_000_003, **options):
    '''Returns what takes some steps, and checks that every element has had each of them once.'''
    p, g = np.zeros(size, np.float32), np.ones(size, np.float32)
    opt = fo.Optimizer(p, fo.rules.sgd(lr=1.0), **options)
    def step(times=1):
        expected = p[0] - times
        for _ in range(times):
            opt.step(g)
        assert (p == expected).all()
    return step

def in_child(work):
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
"""


def run(script, prelude=PRELUDE, output=""):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", prelude + textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (result.returncode, result.stderr, result.stdout) == (0, "", output)


@fo.rule
def reducing(p, g, s):
    s.m = 0.9 * s.m + g / fo.norm(g, per="model")
    return p - s.m * fo.sum(g * p) + fo.mean(g, per="row") + 1e-3 * fo.normal()


def trained(threads, steps=3):
    rng = np.random.default_rng(0)
    params = [rng.standard_normal(shape, np.float32) for shape in [(1101, 1000), *[(3, 17)] * 100, (9, 40_001)]]
    grads = [np.sin(p) for p in params]
    opt = fo.Optimizer(params, reducing(), threads=threads)
    for _ in range(steps):
        opt.step(grads)
    assert np.isfinite(params[0]).all()
    return b"".join(p.tobytes() for p in params)


def test_the_thread_count_changes_no_bit():
    assert len({trained(threads) for threads in (1, 2, 3, 8, 1000)}) == 1


def test_python_threads_that_share_a_kernel_and_the_pool_get_the_same_bits_as_alone():
    with ThreadPoolExecutor(4) as executor:
        assert set(executor.map(trained, [3] * 4, [10] * 4)) == {trained(1, 10)}


def test_two_threads_on_one_optimizer_lose_no_step():
    p, g = np.zeros(500_000, np.float32), np.ones(500_000, np.float32)
    opt = fo.Optimizer(p, fo.rules.sgd(lr=1.0), threads=2)
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(opt.step, [g] * 200))
    assert (p == -200).all()


def test_the_pool_starts_when_needed_does_the_work_parks_and_stays_flat():
    run("""
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        def states():
            return {task: open(f"/proc/self/task/{task}/stat").read().split()[2] for task in workers}

        before = set(os.listdir("/proc/self/task"))
        counter(1000, threads=4)(5)
        counter(threads=1)(5)
        assert thread_count() == len(before)
        step = counter(threads=4)
        step()
        workers = set(os.listdir("/proc/self/task")) - before
        assert len(workers) == 3
        for _ in range(20):  # spinning workers, then parked ones
            step(20)
            while set(states().values()) != {"S"}:
                time.sleep(0.001)

        for number in range(1100):
            if number == 100:
                settled = resident()
            counter(400_000 if number % 20 == 0 else 100, threads=1 + number % 3)(4)
        assert resident() - settled < 12 * 2**20, resident() - settled
        assert thread_count() == len(before) + 3
    """)


def test_forks_and_exit_while_other_threads_step_and_compile():
    run("""
        def step_for_ever(step=counter(threads=3)):
            while True:
                step(50)

        def compile_once(number):
            fo.Optimizer(np.ones(3), fo.rule(lambda p, g, s: p - number * g)()).step(np.ones(3))

        def child():
            before = thread_count()
            step(5)
            assert thread_count() == before + 2
            compile_once(time.time())
            in_child(step)

        step = counter(threads=3)
        step()
        threading.Thread(target=step_for_ever, daemon=True).start()
        for _ in range(5):
            compiler = threading.Thread(target=compile_once, args=[time.time()])
            compiler.start()
            time.sleep(0.01)
            in_child(child)
            compiler.join()

        def compile_for_ever():
            while True:
                compile_once(time.time())

        threading.Thread(target=compile_for_ever, daemon=True).start()
        time.sleep(0.05)
    """)


def test_threads_start_and_kernels_compile_while_the_interpreter_exits():
    script = """
        import atexit

        atexit.register(lambda: (counter(threads=3)(5), print(thread_count() - before)))
        before = thread_count()
    """
    run(script, output="2\n")


def test_ctrl_c_in_a_compile_leaves_garbage_that_is_safe_to_collect():
    run("""
        import gc
        import llvmlite.binding as llvm

        p, rate = np.ones(3), time.time()
        opt = fo.Optimizer(p, fo.rule(lambda p, g, s: p - rate * g))
        emit = llvm.TargetMachine.emit_object

        def interrupted():
            try:
                opt.step(np.ones(3))
            except KeyboardInterrupt as error:
                cycle = error  # as a notebook keeps its last traceback

        llvm.TargetMachine.emit_object = lambda *_: signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for _ in range(3):
            interrupted()
            gc.collect()
        llvm.TargetMachine.emit_object = emit
        opt.step(np.ones(3))
        assert (p == 1 - rate).all()
    """)


def test_a_child_forked_after_opencl_was_used_is_refused_it_and_keeps_the_cpu():
    run("""
        def refused(action, *arguments):
            try:
                action(*arguments)
            except RuntimeError as error:
                return "forked" in str(error)

        def on_device():
            p, g = fo.to_device([np.zeros(3, np.float32), np.ones(3, np.float32)])
            opt = fo.Optimizer(p, fo.rules.sgd(lr=1.0))
            opt.step(g)
            assert (fo.to_host(p) == -1).all()
            return opt, p, g

        def child():
            assert refused(opt.step, g) and refused(fo.to_host, p) and refused(fo.to_device, np.ones(3))
            assert opt.state["0"]["step"] == 1
            counter(threads=2)()

        in_child(on_device)  # importing fusedopt has not touched the driver
        opt, p, g = on_device()
        in_child(child)
        for _ in range(100):  # and the parent exits with work in its queue
            opt.step(g)
    """)


def test_torchs_openmp_team_is_used_and_resized_but_not_after_a_fork():
    run("""
        import torch
        from fusedopt.backends.llvm import LlvmBackend

        made, init = [], LlvmBackend.__init__
        LlvmBackend.__init__ = lambda self, *args, **options: (init(self, *args, **options), made.append(self))[0]
        step = counter(threads=3)
        torch.set_num_threads(3)
        torch.ones(1_000_000).exp()
        assert made[-1].use_openmp_of(torch.__file__)
        before = thread_count()
        step(20)
        assert thread_count() == before
        made[-1].threads = 5
        step(20)
        assert thread_count() == before + 2
        torch.set_num_threads(5)
        torch.ones(1_000_000).exp()
        assert thread_count() <= before + 2 + 2  # setting the count may grow torch's other pool, but not the team
        in_child(lambda: step(5))
    """)


def test_llvmlite_pocl_and_torch_load_in_any_order():
    script = """
        import itertools, os, sys

        def llvm():
            import fusedopt as fo, numpy as np
            p = np.ones(9, np.float32)
            fo.Optimizer(p, fo.rules.sgd(lr=0.25)).step(p.copy())
            assert (p == 0.75).all()

        def opencl():
            import pyopencl as cl
            newest = max(cl.get_platforms(), key=lambda platform: platform.version)
            context = cl.Context(newest.get_devices()[:1])
            cl.Program(context, "kernel void fill(global int *a) { a[0] = 1; }").build()

        def torch():
            import torch
            assert torch.ones(3).sum() == 3

        def each_order(left):
            '''Orders that start alike share a process up to there, which spares most of the imports.'''
            for first in left:
                if not (child := os.fork()):
                    first()
                    each_order(left - {first})
                    os._exit(0)
                assert os.waitpid(child, 0)[1] == 0

        each_order({llvm, opencl, torch})
    """
    run(script, prelude="import os; os.environ['POCL_DEVICES'] = 'basic'\n")


def test_without_an_openmp_runtime_the_pool_is_kept(monkeypatch):
    monkeypatch.setattr("threadpoolctl.ThreadpoolController._load_libraries", lambda self: None)
    assert not LlvmBackend().use_openmp_of("/no/such/library")


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {}, 16),
        ("0::/a/b", {"a/b/cpu.max": "max 100000\n"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000\n", "a/cpu.max": "250000 100000\n"}, 3),
        ("0::/outside/the/container", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/", {"cpu.max": "6400000 100000\n"}, 16),
        ("3:cpuset:/\n2:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "400\n", "cpu/a/cpu.cfs_period_us": "100\n"}, 4),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
    ],
)
def test_default_threads_follow_affinity_and_quota(tmp_path, monkeypatch, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(threads, "_CGROUPS", tmp_path)
    monkeypatch.setattr(threads, "_MEMBERSHIP", tmp_path / "membership")
    assert LlvmBackend().threads == expected
