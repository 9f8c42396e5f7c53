"""DDP, ZeRO and FSDP2 on one rank of NCCL, which needs a real GPU. The same checks run on gloo and the CPU."""

import sys

import pytest
import torch
import torch.distributed as dist
from pytorch.gpus import real
from pytorch.twins import noise
from torch.distributed import fsdp
from torch.distributed.optim import ZeroRedundancyOptimizer

import fusedopt.torch as ft

HYPER = {"lr": 0.1, "eps": 0.1}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=real)])
def device(request, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo0" if sys.platform == "darwin" else "lo")
    backend = "nccl" if request.param == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield request.param
    dist.destroy_process_group()


def layer(device):
    torch.manual_seed(0)
    return torch.nn.Linear(8, 6).to(device)


def train(model, optimizer, device, clips=False):
    for step in range(3):
        optimizer.zero_grad()
        model(noise((4, 8), step).to(device)).square().sum().backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


def expected():
    """The weight and its first moment, from torch on the CPU."""
    model = layer("cpu")
    train(model, optimizer := torch.optim.AdamW(model.parameters(), **HYPER), "cpu", clips=True)
    return model.weight.detach(), optimizer.state[model.weight]["exp_avg"]


def test_ddp_with_zero(device):
    model = torch.nn.parallel.DistributedDataParallel(layer(device))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optimizer_class=ft.AdamW, max_grad_norm=0.5, **HYPER)
    train(model, optimizer, device)
    optimizer.consolidate_state_dict()
    found = model.module.weight.detach().cpu(), optimizer.state_dict()["state"][0]["exp_avg"].cpu()
    torch.testing.assert_close(found, expected())


@pytest.mark.parametrize("offloaded", [None, "parameters", "state"])
def test_fsdp2(device, offloaded):
    policy = fsdp.CPUOffloadPolicy(pin_memory=device == "cuda") if offloaded == "parameters" else fsdp.OffloadPolicy()
    model = fsdp.fully_shard(layer(device), mesh=dist.init_device_mesh(device, (1,)), offload_policy=policy)
    optimizer = ft.AdamW(model.parameters(), max_grad_norm=0.5, offload=offloaded == "state", **HYPER)
    train(model, optimizer, device)
    moment = optimizer.state_dict()["state"][0]["exp_avg"].to_local()
    assert moment.device.type == ("cpu" if offloaded else device)
    torch.testing.assert_close((model.weight.to_local().detach().cpu(), moment.cpu()), expected())
