"""What each rank does in the tests of stacks and traffic. Each compares its part with a run of its own."""

import contextlib
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pytorch.distributed_checks import assert_alike, every_reduction, mesh
from pytorch.matrix_checks import own_rule, step, twins
from torch.distributed.tensor import Shard
from torch.utils._python_dispatch import TorchDispatchMode

import fusedopt as fo
import fusedopt.torch as ft


@fo.rule
def whitened(p, g, s, *, mixes_at=0):
    """Keeps a factor for each matrix of a stack. On one step it may read another matrix's."""
    count, _, n = p.shape
    s.init(gram=fo.eye(n), shape=(count, n, n))
    s.gram = 0.9 * s.gram + g.mT @ g
    factor = fo.cholesky(s.gram[::-1] if s.t == mixes_at else s.gram)
    return p - 0.1 * fo.solve_triangular(factor, g.mT, lower=True).mT


@fo.rule
def by_index(p, g, s):
    """Has noise and counts that run along the stack, and others that all its matrices share."""
    count, m, n = p.shape
    rows = (g + fo.normal()).reshape(count * m, n) @ fo.uniform((n, n))
    x = rows.reshape(p.shape) * fo.arange(count)[:, None, None] + fo.arange(m * n).reshape(m, n) + fo.normal((m, n))
    s.report("x", x)
    return p - x / fo.norm(x, per="model") + fo.normal((count, 1, n))


@fo.rule
def cubed(p, g, s, *, lr=0.1):
    return p - lr * (g @ g.mT) @ g - lr * g


@fo.rule
def triangles(p, g, s):
    return p - fo.triu(g, 1) + fo.tril(p) * fo.arange(p.shape[-2])[:, None] / 9


RULES = {
    "muon": fo.rules.muon(lr=0.05, ns_steps=1, flatten=False, split=2),
    "flat muon": fo.rules.muon(lr=0.05, ns_steps=1),
    "dion2": fo.rules.dion2(ns_steps=1, flatten=False, fraction=0.5),
    "hyperball": fo.rules.hyperball(cubed()),
    "rates": cubed(lr=torch.tensor([0.1, 9, 0.2, 9, 0.3, 9, 0.4, 9], dtype=torch.float64)[::2, None, None]),
    "whitened": whitened(),
    "mixing": whitened(mixes_at=2),
    "by index": by_index(),
    "triangles": triangles(),
}


# For a stack of two, of which the other lengths are multiples.
EXPRESSIONS = {
    "apart: moved to the back": lambda g: np.moveaxis(np.moveaxis(g, 0, 2)[::-1] * 2, 2, 0),
    "apart: joined": lambda g: fo.concatenate([g[..., 1:], fo.diagonal(g)[..., None]], 2),
    "apart: decomposed": lambda g: fo.svd(g).S[:, None] + fo.qr(g).Q,
    "reversed": lambda g: g[::-1],
    "transposed": lambda g: g.reshape(2, 16).mT.reshape(g.shape),
    "one matrix": lambda g: g[0] @ g,
    "mean matrix": lambda g: g @ fo.mean(g, per=(1, 2)),
    "rotated": lambda g: fo.concatenate([g[1:], g[:1]]),
    "sorted": lambda g: fo.take(g, fo.argsort(g[:, 0, 0]), 0),
    "one tall matrix": lambda g: fo.qr(g.reshape(8, 4)).Q.reshape(g.shape),
}


def rule_of(math):
    return fo.rule(lambda p, g, s: p - math(g))


@contextlib.contextmanager
def traffic():
    """Lists the bytes that each all-to-all sends to other ranks, and "wait" where the rank waits for one."""
    events, send = [], dist.ProcessGroupGloo.alltoall_base

    def sending(group, inbox, outbox, received, sent, options):
        events.append(sum(sent) - sent[group.rank()])
        work = send(group, inbox, outbox, received, sent, options)
        return mock.Mock(wait=lambda: events.append("wait") or work.wait())

    with mock.patch.object(dist.ProcessGroupGloo, "alltoall_base", sending):
        yield events


class Products(TorchDispatchMode):
    """Adds "product" to the events for each run of matrix products."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.events += ["product"] * ("mm" in operation.__name__ and self.events[-1:] != ["product"])
        return operation(*args, **kwargs or {})


def bytes_sent(name, shapes, axes=(0,), steps=2):
    """Those of the last step."""
    on = mesh() if len(axes) == 1 else dist.init_device_mesh("cpu", (2, 2))
    pair, reports = twins(shapes, on, list(map(Shard, axes))), []
    for params in pair[::-1]:
        optimizer = ft.Optimizer(params, RULES[name], skip_nonfinite=True)
        for number in range(steps):
            with traffic() as events:
                step(optimizer, number)
        reports.append(dict(optimizer.report))
    assert_alike(*pair, 1e-9)
    torch.testing.assert_close(*reports)
    return sum(event for event in events if isinstance(event, int))


def verdicts():
    """The expressions for which a step moves shards."""
    moved = []
    for name, math in EXPRESSIONS.items():
        RULES[name] = rule_of(math)
        moved += [name] * bool(bytes_sent(name, [(2, 4, 4)], steps=1))
    return moved


def on_the_torch_back_end():
    """Shards are uneven or empty, and are cut into pieces. The run in one process has neither shards nor pieces."""
    matrices = [(5, 3), (1, 3), (5, 3), (40, 16)]
    for rule, shapes, axis, options in [
        (fo.rules.monitor(fo.rules.lamb()), matrices, 0, {}),
        (fo.rules.adafactor(), matrices, 1, {}),
        (every_reduction(), matrices, 0, {}),
        (fo.rules.adamw(lr=0.1), [(67, 80)], 0, {"state_dtype": "int4"}),
        (own_rule(), matrices[:3], 0, {}),
        (RULES["whitened"], [(3, 4, 6)], 0, {}),
        (RULES["rates"], [(4, 4, 6)], 0, {}),
    ]:
        pair, reports = twins(shapes, mesh(), [Shard(axis)], torch.float32 if options else torch.float64), []
        for params, piece in zip(pair, (256, 2**18), strict=True):
            optimizer = ft.Optimizer(params, rule, backend="torch", max_grad_norm=9.0, **options)
            with mock.patch("fusedopt.torch.portable.evaluation.PIECE", piece):
                step(optimizer, 0)
                step(optimizer, 1)
            reports.append(dict(optimizer.report))
        assert_alike(*pair, 1e-6 if options else 1e-9)
        torch.testing.assert_close(*reports)

    optimizer = ft.Optimizer(params := twins(matrices[::2], mesh(), [Shard(0)])[0], fo.rules.lamb, backend="torch")
    step(optimizer, 0)
    params[dist.get_rank()].grad = None
    with pytest.raises(RuntimeError, match="would not take the same reductions"):
        optimizer.step()


def narrow_stack():
    """Stochastic rounding and the blocks of int8 state are those of one process."""
    pair = twins([(4, 32, 64)], mesh(), [Shard(0)], torch.bfloat16)
    for params in pair:
        rule = fo.rules.muon(lr=0.05, ns_steps=1, flatten=False, precision=None)
        optimizer = ft.Optimizer(params, rule, rounding="stochastic", state_dtype={"*/momentum_buffer": "int8"})
        for number in range(2):
            step(optimizer, number)
    assert (pair[0][0].full_tensor() != pair[1][0]).float().mean() < 0.01


def at_a_home():
    """Keeps the state of a stack at a home, where older checkpoints have it."""
    return mock.patch("fusedopt.runtime.paths.Path.stays_in_place", return_value=False)


def stack_resumed(folder):
    """State from a home loads in each form that it can be stored in. Returns the shapes that this rank then keeps."""
    (params, wholes), shapes = twins([(4, 3, 5)], mesh(), [Shard(0)]), []
    alone = ft.Optimizer(wholes, whitened)
    step(alone, 0)
    with at_a_home():
        step(old := ft.Optimizer(params, whitened), 0)
        saved, held = old.state_dict(), pickle.dumps(dict(old.state[params[0]]))
    dcp.save(saved["state"][0], checkpoint_id=folder)
    step(filled := ft.Optimizer(twins([(4, 3, 5)], mesh(), [Shard(0)])[0], whitened), 9)
    dcp.load((distributed := filled.state_dict())["state"][0], checkpoint_id=folder)
    forms = [
        saved,
        distributed,
        saved | {"state": {0: pickle.loads(held)}},
        pickle.loads(pickle.dumps(alone.state_dict())),
    ]
    step(alone, 1)
    for form in forms:
        optimizer = ft.Optimizer(own := [torch.nn.Parameter(params[0].detach().clone())], whitened)
        optimizer.load_state_dict(form)
        step(optimizer, 1)
        assert_alike([*own, optimizer.state[own[0]]["gram"]], [*wholes, alone.state[wholes[0]]["gram"]], 1e-9)
        shapes.append(tuple(optimizer.state[own[0]]["gram"].to_local().shape))
    return shapes


def in_waves():
    """What a step does between its collectives, where each home has two matrices and each wave one of those."""
    pair = twins([(4, 6)] * 2 * dist.get_world_size(), mesh(), [Shard(0)])
    for params in pair[::-1]:
        optimizer = ft.Optimizer(params, cubed)
        with mock.patch("fusedopt.runtime.batches.SMALLEST_WAVE", 24):
            step(optimizer, 0)
            step(optimizer, 1)
        with traffic() as events, Products(events):
            step(optimizer, 2)
    assert_alike(*pair, 1e-9)
    return events
