"""`fo.Optimizer` on torch's CUDA tensors, on the simulated driver."""

import simulator
import torch
from pytorch.twins import noise

import fusedopt as fo


def test_state_comes_from_torchs_allocator_and_the_step_joins_its_stream(simulated):
    weight, twin = noise((5, 7), 0).to("cuda:1"), torch.nn.Parameter(noise((5, 7), 0))
    ours, theirs = fo.Optimizer({"w": weight}, fo.rules.adamw(lr=0.1)), torch.optim.AdamW([twin], lr=0.1)
    with simulator.Stream(1):
        for step in range(5):
            twin.grad = noise((5, 7), step + 1)
            grad = twin.grad.to("cuda:1")
            with simulator.no_waiting():
                ours.step({"w": grad})
            theirs.step()
        assert ours.state["w"]["exp_avg"].device == weight.device
        torch.testing.assert_close(ours.state["w"]["exp_avg"].cpu(), theirs.state[twin]["exp_avg"])
        torch.testing.assert_close(weight.cpu(), twin.detach())


def test_check_takes_torchs_memory_and_routines(gpu):
    @fo.rule
    def narrow(p, g, s):
        if p.shape != (7, 33):
            raise ValueError("one shape is enough")
        return p - fo.matmul(g, g.T @ fo.sign(g), precision="bfloat16")

    assert fo.check(narrow, backends="cuda", dtypes="float32").ok
