"""Threads that take turns, threads that do not, and processes that share their weights."""

import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from runtime.common import HOST, Run, assert_same, floats, momentum, ones, whole_numbers

import fusedopt as fo
from fusedopt.backends import numpy as interpreter

THREADS = 4
on_the_cpu = pytest.mark.parametrize("backend", ["numpy", "llvm"], indirect=True)


@pytest.fixture(autouse=True)
def restless_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def together(work, threads=THREADS):
    gate = threading.Barrier(threads, timeout=60)

    def start(number):
        gate.wait()
        return work(number)

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(start, range(threads)))


def test_without_hogwild_steps_take_turns_and_none_is_lost(backend):
    run = Run(backend, ones(5000), momentum(lr=1.0, beta=0.0))
    together(lambda i: run.step(ones(5000) * i, times=50))
    assert_same((run.params, run.counts), (ones(5000) - 50 * sum(range(THREADS)), [50 * THREADS]))


def test_threads_with_their_own_optimizers_get_the_bits_of_running_alone(backend):
    def train(seed):
        p, g = np.random.default_rng(seed).standard_normal((2, 3000), np.float32)
        run = Run(backend, p, momentum(lr=0.01 * seed, beta=0.9))
        run.step(g, times=30)
        return run.params

    assert_same(together(train), [train(seed) for seed in range(THREADS)])


def test_the_number_of_threads_changes_no_bit_of_any_reduction():
    @fo.rule
    def reducing(p, g, s):
        s.report("total", g)
        return sum(fo.sum(g, per=per) for per in ("row", "column", "tensor", "model"))

    def result(threads):
        run = Run(HOST, grads, reducing(), threads=threads)
        return dict(run.step(grads)), run.params

    grads = [np.random.default_rng(0).standard_normal(shape) for shape in [(1100, 1000), (3, 70_000), (5, 7)]]
    for threads in (2, 3, 7):
        assert_same(result(threads), result(1))


@on_the_cpu
def test_hogwild_threads_on_their_own_rows_lose_nothing(backend):
    """Batches differ in size and rate, so a call that used another's index or scalars would show."""
    run = Run(backend, np.zeros((THREADS * 50, 19), np.float32), momentum(beta=0.0), hogwild=True)

    def work(i):
        random, added = np.random.default_rng(i), np.zeros(run.live.shape)
        for seed in range(60):
            rows = random.integers(50, size=random.integers(40)) * THREADS + i
            values = whole_numbers((len(rows), 19), seed)
            run.opt.step(fo.Rows(rows, values), lr=i + 1)
            np.subtract.at(added, rows, (i + 1) * values)
        return added

    added = sum(together(work))
    assert_same((run.params, run.counts), (added, [60 * THREADS]))


@on_the_cpu
def test_each_hogwild_call_has_its_own_count_and_its_own_sums(backend):
    @fo.rule
    def telling(p, g, s):
        s.report("t", s.t)
        s.report("total", fo.sum(g, per="model"))
        return p - g / fo.norm(g) if s.t % 3 else p

    run = Run(backend, ones(20_000), telling(), hogwild=True)
    reports = together(lambda i: [run.step(ones(20_000) * (i + 1)) for _ in range(40)])
    assert [{report["total"] for report in own} for own in reports] == [{20_000 * (i + 1)} for i in range(THREADS)]
    assert sorted(report["t"] for report in itertools.chain(*reports)) == list(range(1, 40 * THREADS + 1))


def test_hogwild_counts_stay_exact_among_absent_skipped_and_bound_steps():
    run = Run(HOST, [ones(9), ones(9)], momentum(), hogwild=True, skip_nonfinite=True)
    trees = [[ones(9), ones(9)], [ones(9), None], [None, fo.Rows([3], ones(1))], [ones(9), ones(9) * np.inf]]
    steps = [run.opt.bind(grads) for grads in trees]
    skipped = together(lambda i: sum(steps[(i + n) % 4]().skipped for n in range(200)))
    assert (run.counts, skipped) == ([100 * THREADS] * 2, [50] * THREADS)
    assert np.isfinite(run.params).all()


def test_hogwild_calls_are_inside_their_kernels_at_the_same_time(monkeypatch):
    inside, local, launch = threading.Barrier(2, timeout=60), threading.local(), interpreter._run

    def meet_then_launch(*arguments):
        if local.is_warm:
            inside.wait()
        launch(*arguments)

    def work(i):
        for local.is_warm in (False, True):
            opt.step(fo.Rows([i], ones(1)))

    monkeypatch.setattr(interpreter, "_run", meet_then_launch)
    p = ones(2)
    opt = fo.Optimizer(p, momentum(), hogwild=True, backend="numpy")
    together(work, threads=2)
    assert_same(p, floats(-0.25, -0.25))


def test_hogwild_is_refused_on_a_device():
    with pytest.raises(ValueError, match="hogwild works only on the CPU"):
        fo.Optimizer(fo.to_device(ones(3)), momentum(), hogwild=True)


WORKER = """
import sys
import numpy as np
import fusedopt as fo

table, own = np.load(sys.argv[1], mmap_mode="r+"), int(sys.argv[2])
opt = fo.Optimizer(table, fo.rules.sgd(lr=1.0), hogwild=True)
print("ready", flush=True)
sys.stdin.read()
for _ in range(500):
    opt.step(fo.Rows(range(own, len(table), 2), np.full((len(table) // 2, 5), own + 1, "float32")))
print(opt.state["0"]["step"])
"""


def test_processes_step_one_table_in_shared_memory_each_with_its_own_optimizer(tmp_path):
    np.save(tmp_path / "table.npy", np.zeros((40, 5), np.float32))
    table = np.load(tmp_path / "table.npy", mmap_mode="r")
    commands = [[sys.executable, "-c", WORKER, table.filename, str(own)] for own in range(2)]
    workers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for command in commands]
    assert [worker.stdout.readline().rstrip() for worker in workers] == [b"ready"] * 2
    assert together(lambda own: int(workers[own].communicate(timeout=120)[0]), threads=2) == [500, 500]
    assert_same(table, np.tile(floats([-500], [-1000]), (20, 5)))
