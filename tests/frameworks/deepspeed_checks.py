"""What each rank does in `test_deepspeed.py`."""

import logging
import os

import pytest
import torch
import torch.distributed as dist
from frameworks.common import examples, loss_of, network
from pytorch.flat_rules import ELEMENT_WISE, REFUSED

import fusedopt as fo
import fusedopt.torch as ft

os.environ["DS_ACCELERATOR"] = "cpu"
import deepspeed

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
deepspeed.utils.logger.setLevel(logging.ERROR)

FLATTENED = "DeepSpeed's ZeRO has flattened the parameters"


def engine_for(model, optimizer, stage, **config):
    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config |= {"train_batch_size": 24, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    return deepspeed.initialize(model=model, optimizer=optimizer, config={"gradient_clipping": 0.0} | config)[0]


def train(engine, steps):
    for _ in range(steps):
        engine.backward(loss_of(engine, examples()[dist.get_rank() :: dist.get_world_size()]))
        engine.step()


def outputs(model):
    with torch.no_grad():
        return model(examples()[:][0])


def groups_of(model, **second):
    return [
        {"params": [p for p in model.parameters() if p.ndim == 1]},
        {"params": [p for p in model.parameters() if p.ndim > 1], **second},
    ]


def assert_as_one_process(make, stage):
    model, alone = network(), network()
    engine, optimizer = engine_for(model, ours := make(groups_of(model)), stage), make(groups_of(alone))
    train(engine, 3)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(alone, examples()[:]).backward()
        optimizer.step()
    assert (outputs(alone) - outputs(network())).abs().max() > 0.01
    torch.testing.assert_close(outputs(engine), outputs(alone))
    assert dict(ours.report) == ({} if stage else pytest.approx(dict(optimizer.report)))


def element_wise(stage):
    for rule in ELEMENT_WISE.values():
        assert_as_one_process(ft.as_class(rule), stage)


def without_zero():
    assert_as_one_process(ft.as_class(fo.rules.lamb(lr=0.05)), 0)


def assert_refused(make, stage, message=FLATTENED):
    model = network()
    engine = engine_for(model, make(model), stage)
    with pytest.raises((ValueError, RuntimeError), match=message):
        train(engine, 1)
    if stage < 3:  # whose parameters are in pieces
        torch.testing.assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)
    assert not any(own.get("step") for own in engine.basic_optimizer.state.values())


def refused(stage, names):
    """The rule is the second group's, which ZeRO shows only after the first has been stepped."""
    for name in names:
        assert_refused(lambda m, name=name: ft.Optimizer(groups_of(m, rule=REFUSED[name]), fo.rules.sgd()), stage)


def options(stage):
    by_name = fo.rules.adamw(weight_decay={"*0*": 0.0, "*": 0.1})  # which also matches the flat parameter, "0"
    assert_refused(lambda m: ft.AdamW(m.parameters(), max_grad_norm=1.0), stage, f"{FLATTENED}.*gradient_clipping")
    assert_refused(lambda m: ft.AdamW(m.parameters(), skip_nonfinite=True), stage)
    assert_refused(lambda m: ft.Muon(groups_of(m)[1:]), stage)
    assert_refused(lambda m: ft.Optimizer(m.named_parameters(), by_name), stage)


def in_backward(stage):
    assert_refused(lambda m: ft.AdamW(m.parameters(), in_backward=True), stage, "in_backward cannot be used with DeepS")


def looked_at_first():
    """The optimizer has met its flat parameter outside any call of DeepSpeed's."""
    model = network()
    engine = engine_for(model, optimizer := ft.Optimizer(model.parameters(), fo.rules.soap()), 2)
    optimizer.explain()
    with pytest.raises(ValueError, match=FLATTENED):
        train(engine, 1)
