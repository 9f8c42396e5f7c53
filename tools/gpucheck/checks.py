"""What `fusedopt.torch.AdamW` must do on a GPU, as torch's fused AdamW does. It needs no test packages.

Expected values are those of torch's AdamW on the CPU. A check that fails is run again with torch's fused AdamW, which
tells a fault of ours from one of the check or the machine.
"""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from pytorch.twins import give_grads, make_params, noise, params_of, run
from torch.nn import Parameter

import fusedopt.torch as ft

from .cases import gpu, is_simulated, run_cases

SHAPES = [(37,), (0, 3), (24, 260), (), (5000,)]
Maker = Callable[..., torch.optim.Optimizer]


def twins(make: Maker, **options: Any) -> tuple[Any, Any]:
    """The optimizer under test, and torch's on the CPU."""
    params = [Parameter(param.detach().to("cuda")) for param in make_params(SHAPES)]
    return make(params, **{"lr": 0.1} | options), torch.optim.AdamW(make_params(SHAPES), lr=0.1)


def assert_close(found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], tolerance: float = 1e-5) -> None:
    found, expected = ([tensor.detach().cpu() for tensor in own] for own in (found, expected))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def assert_twins(tested: Any, reference: Any) -> None:
    assert_close(params_of(tested), params_of(reference))
    assert int(tested.state_dict()["state"][0]["step"]) == int(reference.state_dict()["state"][0]["step"])


def fresh_gradients_and_no_wait(device: Any, make: Maker) -> None:
    (tested, reference), kept = twins(make), []
    for step in range(6):
        kept += [param.grad for param in params_of(tested)]  # so that the next ones are elsewhere
        give_grads(tested, step)
        with device.without_waiting(step >= 3):
            tested.step()
    assert_twins(tested, run(reference, 6))


def side_stream(device: Any, make: Maker) -> None:
    tested, reference = twins(make)
    grads = [param.grad.to("cuda") for param in params_of(run(reference, 2))]
    for param in params_of(run(tested, 1)):
        param.grad.fill_(torch.nan)
    device.synchronize()
    with device.side_stream():
        for param, grad in zip(params_of(tested), grads, strict=True):
            param.grad.copy_(grad)
        tested.step()
    device.synchronize()
    assert_twins(tested, reference)


def another_thread(device: Any, make: Maker) -> None:
    tested, reference = twins(make)
    thread = device.Thread(target=run, args=(tested, 1))
    thread.start()
    thread.join()
    assert_twins(tested, run(reference, 1))


def graph_with_a_scheduler(device: Any, make: Maker) -> None:
    tested, reference = twins(make, lr=torch.tensor(0.1, device="cuda"), capturable=True)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8) for optimizer in (tested, reference)]
    steps = device.captured(run(tested, 1).step), run(reference, 1).step
    for schedule, step in zip(schedules, steps, strict=True):
        for _ in range(5):
            schedule.step()
            step()
    assert_twins(tested, reference)


def grad_scaler_skips_without_waiting(device: Any, make: Maker) -> None:
    (tested, reference), scaler = twins(make, fused=True), torch.amp.GradScaler("cuda", init_scale=4.0)
    for step in range(6):
        overflows = step in (1, 4)
        give_grads(tested, step)
        for param in params_of(tested):
            param.grad = scaler.scale(param.grad * (torch.inf if overflows else 1))
        with device.without_waiting(step >= 3):
            scaler.step(tested)
        scaler.update()
        run(reference, not overflows, step)
    assert_twins(tested, reference)


def odd_offsets_and_checkpoints(device: Any, make: Maker) -> None:
    """Three steps, of which the middle one is ours. The values around the parameters must stay."""
    expected = noise((9001,), 0)
    found = expected.to("cuda")
    params, others = ([Parameter(flat[1:4100]), Parameter(flat[4100:-1])] for flat in (found, expected))
    for param, other in zip(params, others, strict=True):
        grad = noise((len(param) + 1,), 1)
        param.grad, other.grad = grad.to("cuda")[1:], grad[1:]
    tested, torchs, reference = make(params, lr=0.1), *(torch.optim.AdamW(own, lr=0.1) for own in (params, others))
    torchs.step()
    for source, optimizer in [(torchs, tested), (tested, torchs)]:
        optimizer.load_state_dict(source.state_dict())
        optimizer.step()
    for _ in range(3):
        reference.step()
    assert_close([found], [expected])


def more_than_four_billion_values(device: Any, make: Maker) -> str | None:
    length = 2**12 + 17 if is_simulated() else 2**32 + 17
    try:
        param = Parameter(torch.zeros(length, dtype=torch.bfloat16, device="cuda"))
        param.grad = torch.ones_like(param)
        make([param], lr=1.0, betas=(0.5, 0.75)).step()  # all exact in bfloat16, however it is rounded
    except torch.OutOfMemoryError:
        return "(not checked: it needs 35 GB of the GPU's memory)"
    assert param.min() == param.max() == -1
    return None


def fsdp2_with_and_without_offload(device: Any, make: Maker) -> None:
    from torch.distributed import fsdp

    def trained(make: Maker, model: Any, place: str) -> list[torch.Tensor]:
        optimizer = make(model.parameters(), lr=0.1, eps=0.1)
        for step in range(2):
            optimizer.zero_grad()
            model(noise((2, 64), step).to(place)).square().sum().backward()
            optimizer.step()
        return [model.weight, optimizer.state_dict()["state"][0]["exp_avg"]]

    def layer() -> torch.nn.Module:
        torch.manual_seed(0)
        return torch.nn.Linear(64, 64)

    place, backend = ("cpu", "gloo") if is_simulated() else ("cuda", "nccl")  # FSDP2 cannot use the simulated GPU
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        for policy in (fsdp.CPUOffloadPolicy(pin_memory=place == "cuda"), fsdp.OffloadPolicy()):
            model = fsdp.fully_shard(layer().to(place), mesh=dist.init_device_mesh(place, (1,)), offload_policy=policy)
            found = [own.to_local() for own in trained(make, model, place)]
            assert_close(found, trained(torch.optim.AdamW, layer(), "cpu"), 1e-3)  # the gradients round otherwise
    finally:
        dist.destroy_process_group()


CHECKS = [
    fresh_gradients_and_no_wait,
    side_stream,
    another_thread,
    graph_with_a_scheduler,
    grad_scaler_skips_without_waiting,
    odd_offsets_and_checkpoints,
    fsdp2_with_and_without_offload,
    more_than_four_billion_values,
]


def checked(check: Callable[[Any, Maker], str | None]) -> str | None:
    def attempt(make: Maker) -> str | None:
        with gpu() as device:
            return check(device, make)

    try:
        return attempt(ft.AdamW)
    except Exception as error:
        try:
            attempt(partial(torch.optim.AdamW, fused=True))
        except Exception as other:
            error.add_note(f"torch's fused AdamW fails this check too: {other!r}")
        else:
            error.add_note("torch's fused AdamW passes this check.")
        raise


if __name__ == "__main__":
    sys.exit(not run_cases({check.__name__.replace("_", " "): partial(checked, check) for check in CHECKS}))
