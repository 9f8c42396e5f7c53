"""What each rank does in `test_sharded_matrices.py`. Each compares its part with a run that it takes on its own."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pytorch import distributed_checks
from pytorch.distributed_checks import assert_alike, gloo_calls, mesh, placed, step_spread, train, train_my_part
from pytorch.twins import noise, params_of
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import fusedopt as fo
import fusedopt.torch as ft


@fo.rule
def own_rule(p, g, s):
    """Mixes values of the shards, of the home and of the model, in both directions."""
    if p.ndim < 2:
        return p - 0.1 * g
    n = p.shape[-1]
    s.init(gram=fo.eye(n), shape=(n, n))
    s.init(trace=1.0, shape=())
    s.init(rows=0.0, per="row")
    s.rows += fo.mean(g**2, per="row")
    s.gram = 0.9 * s.gram + g.mT @ (g / fo.norm(g, per="column"))
    s.trace += fo.sum(fo.diagonal(s.gram))
    s.m = 0.5 * s.m + (g * fo.rsqrt(s.rows)) @ s.gram[::-1] / s.trace
    s.report("gram", s.gram)
    return p - (s.m + p[::-1] + fo.sum(g @ g.mT, per="row") + 0.1 * fo.normal()) / (9 + fo.norm(s.m, per="model"))


@fo.rule
def joining(p, g, s, inner):
    """Joins, scatters and solves with values of the shards and of the home, and runs its inner rule at the home."""
    if p.ndim < 2:
        return inner(p, g)
    top = fo.argsort(fo.sum(abs(g), per="row")[:, 0])[:2]
    change = fo.put(np.zeros_like(p), top, fo.update(inner, fo.take(p, top, 0), fo.take(g, top, 0)), 0)
    both = fo.concatenate([g, fo.triu(p), fo.mean(g, per="column"), fo.arange(p.shape[1])[None]])
    factor = fo.cholesky(both.mT @ both + fo.eye(p.shape[1]))
    return p + change - 0.1 * fo.solve_triangular(factor, fo.tril(g).mT, lower=True).mT


@fo.rule
def cubed(p, g, s):
    return p - g @ g.mT @ g


RULES = {
    "muon": fo.rules.muon(lr=0.05, ns_steps=2),
    "normuon": fo.rules.normuon(ns_steps=2),
    "shampoo": fo.rules.shampoo(lr=0.02, block_size=4, matrix_eps=0.1),
    "soap": fo.rules.soap(lr=0.02, precondition_frequency=2, max_precondition_dim=4),
    "galore": fo.rules.ema(fo.rules.galore(lr=0.05, rank=2, update_proj_gap=2)),
    "own": own_rule(),
    "joining": fo.rules.hyperball(joining(fo.rules.adamw(lr=0.05))),
}


def network():
    """On three ranks its shards are uneven, and its last matrix has fewer rows than there are ranks."""
    return distributed_checks.network().double()


def optimizer_for(model, name):
    matrices, others = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices}, {"params": others, "rule": fo.rules.adamw()}]
    return ft.Optimizer(groups, RULES[name], max_grad_norm=0.5, skip_nonfinite=True)


@functools.cache
def trained_alone(name, steps):
    model = network()
    train(model, optimizer := optimizer_for(model, name), steps)
    return model, optimizer


def fsdp2(name):
    model = fully_shard(network(), mesh=mesh())
    optimizer = optimizer_for(model, name)
    train_my_part(model, optimizer, 4)

    # Whole state, gathered from the homes, goes back to them.
    gathered = StateDictOptions(full_state_dict=True)
    weights, saved = get_state_dict(model, optimizer, options=gathered)
    optimizer = optimizer_for(model, name)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=saved, options=gathered)
    train_my_part(model, optimizer, 2, 4)
    alone, reference = trained_alone(name, 6)
    assert_alike(model.parameters(), alone.parameters(), 1e-9)
    assert dict(optimizer.report) == pytest.approx(dict(reference.report))


def in_backward(name):
    """Each tensor is a bucket of its own, so its shards travel between FSDP2's own collectives."""
    model, alone = network(), network()
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh())
    optimizer = ft.Optimizer(model.parameters(), RULES[name], in_backward=True)
    with mock.patch("fusedopt.torch.backward.hooks.BUCKET_BYTES", 1):
        train_my_part(model, optimizer, 4)
        model(noise((4, 4), 9, torch.float64)).sum().backward()
        assert sum(param.grad is not None for param in model.parameters()) == 1  # the stand-in
        optimizer.step()
    train(alone, reference := ft.Optimizer(alone.parameters(), RULES[name]), 4)
    reference.zero_grad()
    alone(noise((4, 4), 9, torch.float64)).sum().backward()
    reference.step()
    assert_alike(model.parameters(), alone.parameters(), 1e-9)


def resumed(name, folder, first):
    """Three more steps of the run in that folder."""
    model = fully_shard(network(), mesh=mesh())
    optimizer = optimizer_for(model, name)
    if first:
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=f"{folder}/{first}")
        set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    train_my_part(model, optimizer, 3, first)
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=f"{folder}/{first + 3}")
    assert_alike(model.parameters(), trained_alone(name, first + 3)[0].parameters(), 1e-9)


def twins(shapes, on, placements, dtype=torch.float64):
    wholes = [torch.nn.Parameter(noise(shape, i, dtype)) for i, shape in enumerate(shapes)]
    return [torch.nn.Parameter(distribute_tensor(p.detach().clone(), on, placements)) for p in wholes], wholes


def step(optimizer, number):
    for i, param in enumerate(p for group in optimizer.param_groups for p in group["params"]):
        grad = noise(param.shape, 100 * number + i + 50, param.dtype)
        is_sharded = hasattr(param, "placements")
        param.grad = distribute_tensor(grad, param.device_mesh, param.placements) if is_sharded else grad
    optimizer.step()


def two_dimensions(placements):
    placements = [Replicate() if axis is None else Shard(axis) for axis in placements]
    pair = twins([(5, 3), (1, 3), (5, 3), (5, 3), (5, 3)], dist.init_device_mesh("cpu", (2, 2)), placements)
    for params in pair:
        optimizer = ft.Optimizer(params, own_rule)
        for number in range(3):
            step(optimizer, number)
            optimizer.load_state_dict(optimizer.state_dict())
    assert_alike(*pair, 1e-9)


def arrays_as_hyperparameters():
    """Every rank gives all of each array. Along the first axis, one rank's shards are empty."""
    shapes, rates = [(4, 2, 3), (4, 5, 3), (4, 1, 3)], noise((4, 1, 2), 1, torch.float64).abs()[:, :, :1]
    whole = {str(i): noise(shape, 2, torch.float64).abs() for i, shape in enumerate(shapes)}
    adamw = fo.rules.adamw(lr=rates, betas=(torch.tensor([0.0, 0.5, 0.9]), 0.9), weight_decay=whole)
    summed = fo.rule(lambda p, g, s, *, x: p - g * fo.sum(x.reshape(-1) * fo.arange(6)))(x=noise((3, 2), 3).T)
    clipped = fo.rules.qk_clip(fo.rules.muon(lr=rates, ns_steps=1, flatten=False), logits=torch.tensor([50.0, 400.0]))
    for axis, rule in [(0, adamw), (2, adamw), (0, summed), (0, clipped)]:
        pair = twins(shapes, mesh(), [Shard(axis)])
        for params in pair:
            step(optimizer := ft.Optimizer(params, rule), 0)
            step(optimizer, 1)
            assert rule is not adamw or optimizer.diagnose().ok
        assert_alike(*pair, 1e-9)
    optimizer = ft.Optimizer(pair[0], fo.rules.sgd)
    with pytest.raises(ValueError, match=r"is sharded, but has not the parameter's shape. Pass its .full_tensor\(\)"):
        optimizer.step(lr=distribute_tensor(rates.contiguous(), mesh(), [Shard(0)]))
    assert_alike(*pair, 1e-9)


def work_and_traffic():
    """The shapes of the bases that this rank keeps, before and after a group is added, and a step's collectives."""
    pair = twins([(4, 4)] * 3 + [(8, 8), (8, 8), (4, 4), (8, 8), (4, 4), (4, 4), (16, 16)], mesh(), [Shard(0)])
    for params in pair[::-1]:
        optimizer = ft.Optimizer(params[:-1], fo.rules.soap)
        step(optimizer, 0)
        with gloo_calls("alltoall_base") as collective:
            step(optimizer, 1)
        before = [len(optimizer.state[p]["basis_0"]) for p in params[:-1]]
        optimizer.add_param_group({"params": params[-1:]})
        step(optimizer, 2)
    assert_alike(*pair, 1e-9)
    assert before == [len(optimizer.state[p]["basis_0"]) for p in pair[0][:-1]]
    return sorted(filter(None, before)), len(collective)


def saved_in_the_background(folder):
    """Rank 0 starts to save before the steps and the others after them, so its save is under way throughout."""
    make = functools.partial(ft.Optimizer, rule=own_rule, max_grad_norm=0.5)
    optimizer, alone = placed(mesh(), [[Shard(0)]] * 2, [(5, 3), (7,)], make, torch.float64)
    saved = {"weight": params_of(optimizer)[0].detach().clone()}
    saving = dcp.async_save(saved, checkpoint_id=folder) if dist.get_rank() == 0 else None
    for number in range(3):
        step_spread(optimizer, alone, number)
        optimizer.step()
        alone.step()
    optimizer.state_dict()  # cuts up the state that lives at a home
    (saving or dcp.async_save(saved, checkpoint_id=folder)).result()
    assert_alike(params_of(optimizer), params_of(alone), 1e-9)
    dcp.load(loaded := {"weight": torch.zeros_like(saved["weight"])}, checkpoint_id=folder)
    assert_alike([loaded["weight"]], [noise((5, 3), 0, torch.float64)], 0)


def muon_in_bfloat16():
    pair = twins([(7, 16), (16, 7), (2, 5)], mesh(), [Shard(0)], torch.float32)
    for params in pair:
        with mock.patch("fusedopt.torch.devices.cpu.is_cpu_fast_in_bfloat16", return_value=True):
            optimizer = ft.Muon(params, lr=0.1)
            for number in range(3):
                step(optimizer, number)
        assert "stored as bfloat16" in optimizer.explain()
    assert_alike(*pair, 1e-6)


def a_missing_gradient_on_one_rank():
    params, wholes = twins([(5, 3), (4, 6)], mesh(), [Shard(0)])
    optimizer = ft.Optimizer(params, cubed)
    for param in params[dist.get_rank() == 1 :]:
        param.grad = param.detach().clone()
    with pytest.raises(RuntimeError, match="Nothing was updated"):
        optimizer.step()
    assert_alike(params, wholes, 0)


def in_several_rounds():
    pair = twins([(5, 3)] * 4, mesh(), [Shard(0)])
    for params in pair:
        optimizer = ft.Optimizer(params, own_rule)
        with mock.patch("fusedopt.runtime.batches.SCRATCH_LIMIT", 1):
            step(optimizer, 0)
            step(optimizer, 1)
    assert_alike(*pair, 1e-9)


def a_nan_on_one_rank():
    params, wholes = twins([(5, 3)], mesh(), [Shard(0)])
    optimizer = ft.Optimizer(params, cubed, skip_nonfinite=True)
    params[0].grad = params[0].detach().clone()
    params[0].grad.to_local()[0, 0] = float("nan") if dist.get_rank() == 1 else 1.0
    found = optimizer.diagnose()
    assert 'For "0" only the gradient was checked' in found
    optimizer.step()
    assert_alike(params, wholes, 0)
    return found.ok, optimizer.report.skipped


def zero(name):
    """There are more ranks than matrices."""
    model, alone = torch.nn.parallel.DistributedDataParallel(network()), network()
    make = functools.partial(ft.Optimizer, rule=RULES[name], max_grad_norm=0.5)
    optimizer = ZeroRedundancyOptimizer([model.module[0].weight, model.module[2].weight], optimizer_class=make)
    train_my_part(model, optimizer, 4)
    train(alone, make([alone[0].weight, alone[2].weight]), 4)
    assert_alike(model.parameters(), alone.parameters(), 1e-9)


def int8_momentum():
    def make(params):
        return ft.Optimizer(
            params, fo.rules.muon(ns_steps=1, precision=None), state_dtype={"*/momentum_buffer": "int8"}
        )

    optimizer, alone = placed(mesh(), [[Shard(0)]], [(65, 64)], make)
    for step in range(3):
        step_spread(optimizer, alone, step)
        optimizer.step()
        alone.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert_alike(params_of(optimizer), params_of(alone), tolerance=1e-6)
    return sorted(optimizer.state_dict()["state"][0])
