"""`opt.profile`, and the names in `torch.profiler`."""

import itertools
import re
import time

import numpy as np
import pytest
import torch

import fusedopt as fo
import fusedopt.torch as ft
from fusedopt.rules import adamw, clip_by_global_norm


@fo.rule
def whitening(p, g, s):
    gram = g @ g.mT
    return p - gram @ g


def test_it_counts_each_pass_of_the_steps_inside_which_give_the_same_bits(backend):
    grads, rule = backend.put([np.linspace(1, 2, 100, dtype=np.float32)]), clip_by_global_norm(adamw())
    params, others = (backend.put([np.ones(100, np.float32)]) for _ in range(2))
    opt, plain = (backend.optimizer(own, rule, skip_nonfinite=True) for own in (params, others))
    step = opt.bind(grads)
    step()
    with opt.profile() as profile:
        step(), opt.step(grads)
    step()
    for _ in range(4):
        plain.step(grads)
    assert backend.get(params)[0].tobytes() == backend.get(others)[0].tobytes()
    passes = [(row.name, row.runs, row.nbytes) for row in profile.rows if row.nbytes]
    title = "clip_by_global_norm(adamw)"
    assert profile.steps == 2 and passes == [(f"{title}, pass 1", 2, 800), (f"{title}, pass 2", 2, 5600)]
    assert all(row.seconds > 0 for row in profile.rows) and 0 < profile.python_seconds < profile.seconds
    assert re.search(r"pass 1 +1 .* GB/s\n.*grad_norm = norm\(g(.*\n)*Python +[\d.,]+ [mu]s +\d+%$", str(profile))


def test_products_have_their_lines_and_flops():
    opt = fo.Optimizer([np.ones((4, 6)), np.ones((4, 6))], whitening)
    with opt.profile() as profile:
        assert str(profile) == "No step ran in the block."
        with pytest.raises(RuntimeError, match="being profiled already"), opt.profile():
            pass
        opt.step([np.ones((4, 6)), np.ones((4, 6))])
    products = [(row.lines[0].text, row.flops) for row in profile.rows if row.name == "whitening, matmul"]
    assert products == [("gram = g @ g.mT", 2 * 2 * 4 * 4 * 6), ("return p - gram @ g", 2 * 2 * 4 * 4 * 6)]
    assert "GFLOP/s" in str(profile)


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_closures_time_is_not_the_steps(in_backward, monkeypatch):
    weight, ticks = torch.nn.Parameter(torch.ones(8)), itertools.count()
    optimizer = ft.AdamW([weight], in_backward=in_backward)
    monkeypatch.setattr("fusedopt.torch.backward.hooks.BUCKET_BYTES", 1)
    monkeypatch.setattr(time, "perf_counter", ticks.__next__)

    def closure():
        weight.sum().backward()
        return sum(itertools.islice(ticks, 10_000))

    with optimizer.profile() as profile:
        assert optimizer.step(closure) and optimizer.step(closure)
    assert profile.steps == 2 and [row.runs for row in profile.rows] == [2]
    assert 0 < profile.python_seconds < profile.seconds < 5000


def test_torchs_profiler_shows_the_passes_by_name():
    weight = torch.nn.Parameter(torch.ones(8))
    weight.grad, optimizer = torch.ones(8), ft.AdamW([weight], max_grad_norm=1.0)
    optimizer.step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        optimizer.step()
    assert {f"fusedopt: clip_by_global_norm(adamw), pass {n}" for n in (1, 2)} <= {e.name for e in profile.events()}
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(torch.profiler, "record_function")
        optimizer.step()
