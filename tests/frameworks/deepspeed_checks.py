"""What each rank does in `test_deepspeed.py`."""

import functools
import logging
import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from frameworks.common import examples, loss_of, network
from pytorch.flat_rules import ELEMENT_WISE, REFUSED
from torch.optim.lr_scheduler import ExponentialLR

import fusedopt as fo
import fusedopt.torch as ft

os.environ["DS_ACCELERATOR"] = "cpu"
import deepspeed

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
deepspeed.utils.logger.setLevel(logging.ERROR)

FLATTENED = "DeepSpeed's ZeRO has flattened the parameters"


def engine_for(model, optimizer, stage, offload=False, scheduler=None, **config):
    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    zero |= {"sub_group_size": 5000}  # ZeRO-3 then cuts the wide network's second group in two
    if offload:
        zero["offload_optimizer"], config["zero_force_ds_cpu_optimizer"] = {"device": "cpu"}, False
    config |= {"train_batch_size": 24, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    config = {"gradient_clipping": 0.0} | config
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def train(engine, steps):
    for _ in range(steps):
        inputs, labels = examples()[dist.get_rank() :: dist.get_world_size()]
        engine.backward(loss_of(engine, (inputs.to(next(engine.parameters()).dtype), labels)))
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
    if stage:
        with pytest.raises(KeyError, match=r"DeepSpeed.* has cut the parameters up"):
            ours.report["grad_rms"]


def element_wise(stage):
    for rule in ELEMENT_WISE.values():
        assert_as_one_process(ft.as_class(rule), stage)


def wide_network():
    """Each rank's pieces of its matrices are large enough for int8 and int4 state."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(6, 101), torch.nn.Linear(101, 103), torch.nn.Linear(103, 101), torch.nn.Linear(101, 3)]
    return torch.nn.Sequential(*(part for layer in layers for part in (layer, torch.nn.Tanh())))


def wide_engine(make, stage, offload, bfloat16):
    """With two groups, a scheduler and clipping."""
    optimizer = make(groups_of(model := wide_network(), lr=0.003, weight_decay=0.5))
    scheduler = ExponentialLR(optimizer, 0.8)
    return engine_for(model, optimizer, stage, offload, scheduler, bf16={"enabled": bfloat16}, gradient_clipping=0.1)


def masters(engine):
    """The float32 weights, from all ranks."""
    return torch.cat([deepspeed.utils.safe_get_full_fp32_param(p).flatten() for p in engine.module.parameters()])


def beside_torch(folder, stage, offload, bfloat16, state_dtype, tolerance):
    """`tolerance` is for the distance from torch's weights, over the distance that those moved."""

    def run(make, saves=None, resumes=None):
        engine = wide_engine(make, stage, offload, bfloat16)
        start = masters(engine)
        if resumes:
            engine.load_checkpoint(folder / resumes)
        else:
            train(engine, 2)
        if saves:
            engine.save_checkpoint(folder / saves)
        train(engine, 2)
        return engine.optimizer.optimizer, masters(engine) - start

    def assert_near(moves):
        assert (moves - expected).norm() <= tolerance * expected.norm(), (moves - expected).norm() / expected.norm()

    ours = functools.partial(ft.AdamW, state_dtype=state_dtype)
    expected, (optimizer, moves) = run(torch.optim.AdamW, saves="torch")[1], run(ours, saves="ours")
    assert isinstance(optimizer, ft.AdamW) and expected.abs().max() > 0.005
    assert_near(moves)
    assert {int(own["step"]) for own in optimizer.state.values()} == {4}
    resumed, again = run(ours, resumes="ours")
    torch.testing.assert_close(again, moves, rtol=0, atol=0)
    assert_near(run(ours, resumes="torch")[1])
    if not state_dtype:
        assert_near(run(torch.optim.AdamW, resumes="ours")[1])
    return [bytes_per_weight(own) for own in (optimizer, resumed)]


def bytes_per_weight(optimizer):
    param, own = max(optimizer.state.items(), key=lambda item: item[0].numel())
    buffers = {id(t): t for value in own.values() for t in getattr(getattr(value, "coding", 0), "buffers", [value])}
    return sum(buffer.nbytes for buffer in buffers.values()) / param.numel()


def schedule_in_the_rule(folder, stage):
    """ZeRO calls `step` for each piece, and a schedule must count them all as one step, after a resume too."""
    makers = [
        lambda model: (ft.Optimizer(groups_of(model), fo.rules.sgd(lr=lambda t: 0.5**t, momentum=0.5)), None),
        lambda model: (own := torch.optim.SGD(groups_of(model), 1.0, 0.5), ExponentialLR(own, 0.5)),
    ]
    engines = []
    for make in (makers[0], *makers):
        optimizer, scheduler = make(model := wide_network())
        engines.append(engine_for(model, optimizer, stage, scheduler=scheduler))
    first, resumed, theirs = engines
    train(first, 2), train(theirs, 4)
    first.save_checkpoint(folder), resumed.load_checkpoint(folder)
    train(resumed, 2)
    torch.testing.assert_close(masters(resumed), masters(theirs))


def as_the_manual_says():
    """Runs the page's code, which needs a launcher."""
    page = (Path(__file__).parents[2] / "docs/frameworks.md").read_text()
    code = re.search(r"## DeepSpeed.*?```py\n(.*?)```", page, re.DOTALL)[1]
    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    exec(code, names := {"model": network(), "ft": ft})
    start = masters(names["engine"])
    train(names["engine"], 2)
    assert (masters(names["engine"]) - start).abs().max() == pytest.approx(2e-4, rel=0.05)  # Adam moves by its rate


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
