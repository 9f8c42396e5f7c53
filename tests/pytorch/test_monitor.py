"""`monitor` under the torch classes."""

import copy

import pytest
import torch
from pytorch.gpus import on
from pytorch.twins import noise

import fusedopt.torch as ft
from fusedopt.rules import accumulate, adamw, monitor
from fusedopt.torch.backward import hooks


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Tanh(), torch.nn.Linear(7, 2))


def train(model, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        model(noise((12, 4), seed)).square().mean().backward()
        optimizer.step()


def rms(tensor):
    return pytest.approx(tensor.detach().cpu().double().square().mean().sqrt().item(), rel=1e-5)


def test_the_torch_back_end_reports_and_is_profiled_too():
    model = network()
    optimizer = ft.Optimizer(model.named_parameters(), monitor(adamw()), backend="torch")
    with optimizer.profile() as profile:
        train(model, optimizer, [0])
    assert optimizer.report["grad_rms"] == {name: rms(param.grad) for name, param in model.named_parameters()}
    assert "in torch's operations" in str(profile) and "An evaluation with no kernel reads p" in optimizer.explain()


def test_in_backward_joins_the_reports_of_all_buckets(monkeypatch):
    monkeypatch.setattr(hooks, "BUCKET_BYTES", 16)
    model, twin = network(), network()
    train(model, optimizer := ft.Optimizer(model.named_parameters(), monitor(adamw()), in_backward=True), [0])
    twin(noise((12, 4), 0)).square().mean().backward()
    assert optimizer.report["grad_rms"] == {name: rms(param.grad) for name, param in twin.named_parameters()}


@pytest.mark.parametrize(
    "rules",
    [(adamw(), monitor(adamw())), (accumulate(monitor(adamw())), accumulate(adamw()))],
    ids=["added", "removed from within"],
)
def test_a_state_dict_resumes_to_the_same_bits_and_counts(rules):
    model = network()
    train(model, first := ft.Optimizer(model.parameters(), rules[0], max_grad_norm=0.1), range(3))
    other = copy.deepcopy(model)
    second = ft.Optimizer(other.parameters(), rules[1], max_grad_norm=0.1)
    second.load_state_dict(first.state_dict())
    train(model, first, range(3, 6))
    train(other, second, range(3, 6))
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(second.state_dict()["state"], first.state_dict()["state"], rtol=0, atol=0)
    assert second.state_dict()["param_groups"] == first.state_dict()["param_groups"]


def test_a_gpu_is_not_waited_for_until_a_report_is_read(gpu):
    params = on("cuda", [(5, 7), (3,)])
    optimizer = ft.Optimizer(params, monitor(adamw()))
    for step in range(4):
        for param in params:
            param.grad = noise(param.shape, step).to(param.device)
        with gpu.without_waiting(step == 3):
            optimizer.step()
    assert optimizer.report["grad_rms"] == {str(i): rms(param.grad) for i, param in enumerate(params)}
