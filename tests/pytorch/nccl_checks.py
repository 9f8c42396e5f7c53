"""What each rank does with CUDA parameters, on the simulated driver. Gloo poses as NCCL, and takes no CPU tensor."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytorch.gpus import Simulated, on
from pytorch.posing import posing
from pytorch.twins import give_grads, make_params, noise, params_of, run
from simulator import machine
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard

import fusedopt as fo
import fusedopt.torch as ft

SHAPES = [(7, 4), (7,), (2, 7)]  # on three ranks, shards are uneven or empty


@fo.rule
def polar(p, g, s):
    u, _, vh = fo.svd(g)
    return p - 0.1 * u @ vh


RULES = {
    "polar": polar,
    "clipped AdamW": fo.rules.clip_by_global_norm(fo.rules.adamw(lr=0.05, eps=0.1), max_norm=0.05),
    "Adafactor": fo.rules.adafactor(lr=0.05),
    "Prodigy": fo.rules.prodigy(d0=0.1),
}


@contextlib.contextmanager
def posing_as_nccl():
    def all_reduce(tensor, *arguments, original=dist.all_reduce):
        assert tensor.is_cuda, "NCCL takes no CPU tensor"
        original(tensor, *arguments)

    with posing(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
        patch.setattr(dist, "all_reduce", all_reduce)
        patch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))  # `broadcast` asks
        yield f"cuda:{dist.get_rank() % 2}"


def my_rows(whole):
    size = -(-len(whole) // dist.get_world_size())
    return whole.detach()[size * dist.get_rank() :][:size]


def sharded(whole, device):
    """On a mesh of GPUs. As FSDP2 does under `CPUOffloadPolicy`, it leaves a shard for the CPU there."""
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, "cuda")
    layout = {"shape": whole.shape, "stride": whole.stride()}
    spec = DTensor.from_local(my_rows(whole).to("meta"), mesh, [Shard(0)], **layout)._spec
    return DTensor(my_rows(whole).to(device, copy=True), spec, requires_grad=False)


def step_beside(optimizer, alone, step, within=contextlib.nullcontext):
    for param, other in zip(params_of(optimizer), params_of(run(alone, 1, step)), strict=True):
        param.grad = sharded(other.grad, param.device)
    with within():
        optimizer.step()


def assert_shards_alike(optimizer, alone):
    mine = [param.detach().to_local().cpu() for param in params_of(optimizer)]
    torch.testing.assert_close(mine, list(map(my_rows, params_of(alone))), rtol=2e-5, atol=2e-5)


def a_gradient_on_its_way_to_the_host():
    """As older FSDP2 does under `CPUOffloadPolicy`: queue the copy, and call the hooks at once."""
    with posing_as_nccl(), mock.patch("fusedopt.torch.backward.hooks.BUCKET_BYTES", 1):
        param = torch.nn.Parameter(sharded(torch.zeros(6), "cpu"))
        optimizer = ft.SGD([param], lr=1.0, in_backward=True)
        param.grad = sharded(torch.zeros(6), "cpu")
        target = param.grad.to_local().numpy()
        machine.current_stream(machine.current.ordinal).enqueue(lambda: target.fill(1))
        for hook in param._post_accumulate_grad_hooks.values():
            hook(param)
        optimizer.step()
        assert param.detach().to_local().tolist() == [-1, -1]


def shards_on_gpus(name, offloaded):
    """`offloaded` is "parameters", as under `CPUOffloadPolicy`, "state" or None."""
    with posing_as_nccl() as device:
        device = "cpu" if offloaded == "parameters" else device
        params = [torch.nn.Parameter(sharded(param, device)) for param in make_params(SHAPES)]
        first, second = (ft.Optimizer(params, RULES[name], offload=offloaded == "state") for _ in range(2))
        alone = ft.Optimizer(make_params(SHAPES), RULES[name])
        for step in range(2):
            step_beside(first, alone, step)
        second.load_state_dict(first.state_dict())
        for step in range(2, 5):
            step_beside(second, alone, step, Simulated().without_waiting if step > 3 else contextlib.nullcontext)
        assert_shards_alike(second, alone)
        if name == "clipped AdamW":
            found, expected = (each.state_dict()["state"][0]["exp_avg"] for each in (second, alone))
            assert found.to_local().is_cpu == bool(offloaded)
            torch.testing.assert_close(found.to_local().cpu(), my_rows(expected))


def an_overflow_on_one_gpu(name):
    """The attribute is one that a `GradScaler` sets. Of two matrices, one rank is the home of neither."""
    with posing_as_nccl() as device:
        params = [torch.nn.Parameter(sharded(param, device)) for param in make_params(SHAPES[::2])]
        optimizer, alone = (ft.Optimizer(own, RULES[name], fused=True) for own in (params, make_params(SHAPES[::2])))
        for step in range(3):
            optimizer.found_inf = torch.tensor(0.0, device=device)
            step_beside(optimizer, alone, step)
            optimizer.found_inf = torch.tensor(float(dist.get_rank() == 1), device=device)
            with Simulated().without_waiting(step > 0 and name != "polar"):
                optimizer.step()
            assert optimizer.report.skipped
        assert_shards_alike(optimizer, alone)


def zero_on_gpus(name):
    """The last rank has nothing to step."""
    with posing_as_nccl() as device:
        optimizer = ZeroRedundancyOptimizer(on(device, SHAPES[:2]), optimizer_class=ft.Optimizer, rule=RULES[name])
        give_grads(run(optimizer, 3), 3)
        with Simulated().without_waiting():
            optimizer.step()
        alone = run(ft.Optimizer(make_params(SHAPES[:2]), RULES[name]), 4)
        torch.testing.assert_close([param.detach().cpu() for param in params_of(optimizer)], params_of(alone))


def an_error_on_one_gpu():
    with posing_as_nccl() as device:
        optimizer = ZeroRedundancyOptimizer(on(device, SHAPES), optimizer_class=ft.AdamW, max_grad_norm=1.0)
        run(optimizer, 1)
        if dist.get_rank() == 1:
            (param,) = params_of(optimizer.optim)
            param.grad.data = noise(param.shape, 0)
        with pytest.raises((RuntimeError, ValueError), match="is on cpu" if dist.get_rank() == 1 else "on rank 1"):
            optimizer.step()
