"""What each rank does in `test_distributed.py`. Each compares its part with a run that it takes on its own."""

import contextlib
import copy
import functools
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytorch import flat_rules
from pytorch.nccl_checks import (  # noqa: F401
    a_gradient_on_its_way_to_the_host,
    an_error_on_one_gpu,
    an_overflow_on_one_gpu,
    shards_on_gpus,
    zero_on_gpus,
)
from pytorch.twins import give_grads, make_params, noise, params_of, run, through_a_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fusedopt as fo
import fusedopt.torch as ft
from fusedopt.torch.backward import hooks as backward


@fo.rule
def every_reduction(p, g, s):
    s.init(peak=0.0, per="model")
    s.peak = fo.maximum(s.peak, fo.amax(abs(g), per="model"))
    scale = fo.mean(g**2) + fo.mean(abs(g), per="model") + fo.sum(fo.amax(p), per="model") ** 2
    if p.ndim > 1:
        scale += fo.amax(abs(g), per="column") + fo.norm(g, per="row") + fo.sum(g**2, per=-1)
    s.total += g
    return p - s.total / (s.peak + scale) + 0.01 * fo.normal()


# For each, the arguments of ours, then those of the run in one process: torch's where it has the optimizer.
OPTIMIZERS = {
    "AdamW": (ft.AdamW, {"lr": 0.05}, torch.optim.AdamW),
    "clipped AdamW": (ft.AdamW, {"lr": 0.05, "eps": 0.1, "max_grad_norm": 0.05}, ft.AdamW),
    "LAMB": (ft.Optimizer, {"rule": fo.rules.lamb(lr=0.05)}, ft.Optimizer),
    "Adafactor": (ft.Adafactor, {"lr": 0.05}, torch.optim.Adafactor),
    "every reduction": (ft.Optimizer, {"rule": every_reduction()}, ft.Optimizer),
}


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def assert_alike(params, others, tolerance=2e-5):
    torch.testing.assert_close([whole(p) for p in params], list(others), rtol=tolerance, atol=tolerance)


def network():
    """On three ranks, its first layer has uneven shards and its last has empty ones."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Tanh(), torch.nn.Linear(7, 2))


def train(model, optimizer, steps, first=0, rank=0, ranks=1):
    for step in range(first, first + steps):
        optimizer.zero_grad()
        model(noise((12, 4), step, next(model.parameters()).dtype)[rank::ranks]).square().mean().backward()
        optimizer.step()


def train_my_part(model, optimizer, steps, first=0):
    train(model, optimizer, steps, first, dist.get_rank(), dist.get_world_size())


def mesh():
    return dist.init_device_mesh("cpu", (dist.get_world_size(),))


def fsdp2(name):
    ours, options, peer = OPTIMIZERS[name]
    model, alone = fully_shard(network(), mesh=mesh()), network()
    optimizer, reference = ours(model.parameters(), **options), peer(alone.parameters(), **options)
    train_my_part(model, optimizer, 3)
    train(alone, reference, 3)
    assert_alike(model.parameters(), alone.parameters())

    # Whole state, from the run in one process or gathered from the shards, is cut up again.
    optimizer.load_state_dict(reference.state_dict())
    gathered = StateDictOptions(full_state_dict=True)
    saved = get_optimizer_state_dict(model, optimizer, options=gathered)
    optimizer = ours(model.parameters(), **options)
    set_optimizer_state_dict(model, optimizer, saved, options=gathered)
    train_my_part(model, optimizer, 2, 3)
    train(alone, reference, 2, 3)
    assert_alike(model.parameters(), alone.parameters())
    return [tuple(p.to_local().shape) for p in model.parameters()]


def fsdp2_with_a_warm_up():
    """Rprop starts its step sizes from the rate of the first step, though sharded state exists before it."""
    model, alone = fully_shard(network(), mesh=mesh()), network()
    for module, own, steps in [(ft, model, train_my_part), (torch.optim, alone, train)]:
        optimizer = module.Rprop(own[0].parameters(), lr=0.1)
        optimizer.add_param_group({"params": own[2].parameters()})
        torch.optim.lr_scheduler.LinearLR(optimizer)
        steps(own, optimizer, 3)
    assert_alike(model.parameters(), alone.parameters())


def consolidated(optimizer):
    for rank in range(dist.get_world_size()):
        optimizer.consolidate_state_dict(rank)
        if rank == dist.get_rank():
            saved = copy.deepcopy(optimizer.state_dict())
    return saved


def zero(name):
    """The second group has one tensor, so all ranks but one have nothing in it, and the last has nothing at all."""
    ours, options, peer = OPTIMIZERS[name]
    if name == "every reduction":
        options = {"rule": fo.rules.clip_by_global_norm(every_reduction()), "skip_nonfinite": True}

    def groups(model):
        return [{"params": [model[0].weight]}, {"params": [model[2].weight]}]

    def wrapped(model):
        return ZeroRedundancyOptimizer(groups(model), optimizer_class=ours, **options)

    model, alone = torch.nn.parallel.DistributedDataParallel(network()), network()
    optimizer = wrapped(model.module)
    train_my_part(model, optimizer, 3)
    saved, optimizer = consolidated(optimizer), wrapped(model.module)
    optimizer.load_state_dict(saved)
    train_my_part(model, optimizer, 2, 3)
    train(alone, peer(groups(alone), **options), 5)
    assert_alike(model.parameters(), alone.parameters())
    return len(params_of(optimizer.optim))


COUNTING_RULES = {
    "starts from the weights": fo.rules.ema(fo.rules.prodigy(d0=0.1)),
    "reduces on some steps": fo.rules.accumulate(fo.rules.clip_by_global_norm(fo.rules.sgd(lr=0.1)), k=2),
    "has a schedule": fo.rules.sgd(lr=lambda step: 1 / (1 + step)),
}


def zero_with_a_counting_rule(name):
    """It resumes from a file and gains a group, each on an odd step. The last rank has nothing until then."""
    make = functools.partial(ft.Optimizer, rule=COUNTING_RULES[name])
    torch.set_default_dtype(torch.float64)
    try:
        optimizer = ZeroRedundancyOptimizer(make_params([(5, 7), (9,)]), optimizer_class=make)
    finally:
        torch.set_default_dtype(torch.float32)
    saved = consolidated(run(optimizer, 3))
    saved = saved if name == "has a schedule" else through_a_file(saved)
    optimizer = ZeroRedundancyOptimizer(params_of(optimizer), optimizer_class=make)
    optimizer.load_state_dict(saved)
    alone = run(make(make_params([(5, 7), (9,)])), 3)
    for each in (optimizer, alone):
        run(each, 2, 3).add_param_group({"params": make_params([(3,)])})
        run(each, 4, 5)
    assert_alike(params_of(optimizer), params_of(alone))


def ddp_with_stochastic_rounding():
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 300).bfloat16())
    start = model.module.weight.clone()
    torch.manual_seed(dist.get_rank())
    train_my_part(model, ft.AdamW(model.parameters(), lr=1e-4), 4)
    is_large = start.abs() > 0.25  # rounding to nearest would never move these
    assert 0 < (model.module.weight != start)[is_large].float().mean() < 0.9
    return model.module.weight.tolist()


def spread(tensor, on, placements):
    tensor = tensor.clone()
    return tensor if placements is None else distribute_tensor(tensor, on, placements, src_data_rank=None)


def step_spread(optimizer, alone, step):
    give_grads(alone, step)
    for own, other in zip(params_of(optimizer), params_of(alone), strict=True):
        own.grad = spread(other.grad, getattr(own, "device_mesh", None), getattr(own, "placements", None))


def placed(on, placements, shapes, make, dtype=torch.float32):
    alone = make(make_params(shapes, dtype))
    params = [spread(p.detach(), on, at) for p, at in zip(params_of(alone), placements, strict=True)]
    return make([torch.nn.Parameter(p) for p in params]), alone


def mixed_placements(replicas):
    """Split along either axis, replicated and plain parameters, in one optimizer, on each of `replicas` meshes."""
    on = dist.init_device_mesh("cpu", (replicas, dist.get_world_size() // replicas))
    placements = [[Replicate(), at] for at in (Shard(0), Shard(1), Replicate())] + [None]
    optimizer, alone = placed(
        on, placements, [(5, 3), (3, 5), (2, 2), (3,)], lambda p: ft.Optimizer(p, every_reduction)
    )
    for step in range(3):
        step_spread(optimizer, alone, step)
        replicated = params_of(optimizer)[2]
        replicated.grad = DTensor.from_local(replicated.grad.to_local() / on.size(1), on, [Replicate(), Partial()])
        optimizer.step()
        alone.step()
    assert_alike(params_of(optimizer), params_of(alone))
    if replicas == 1:  # the others must not start to add up the partial gradient
        optimizer.param_groups[0]["differentiable"] = dist.get_rank() == 0
        with pytest.raises((ValueError, RuntimeError), match=r"failed on rank 0|differentiable"):
            optimizer.step()


def several_meshes(name):
    """A 2 x 2 mesh, its two sub-meshes, all ranks in a row, and a 2 x 2 mesh of other pairs of ranks."""
    ours, options, _ = OPTIMIZERS[name]
    grid = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    crossed = dist.DeviceMesh("cpu", [[0, 3], [1, 2]])
    layouts = [
        (grid, [Shard(0), Shard(1)]),
        (grid, [Shard(0), Shard(0)]),
        (grid["tp"], [Shard(1)]),
        (grid["dp"], [Shard(0)]),
        (grid, [Replicate(), Replicate()]),
        (mesh(), [Shard(1)]),
        (crossed, [Replicate(), Shard(0)]),
        (None, None),
        (grid, [Shard(1), Shard(0)]),  # two ranks have no rows of it
    ]
    for chosen in (layouts[2:4], layouts):
        alone = ours(make_params([(5, 3)] * (len(chosen) - 1) + [(1, 3)]), **options)
        params = [spread(p.detach(), *layout) for p, layout in zip(params_of(alone), chosen, strict=True)]
        params = [torch.nn.Parameter(p) for p in params]
        optimizer = ours(params, **options)
        for step in range(3):
            step_spread(optimizer, alone, step)
            optimizer.step()
            alone.step()
            optimizer.load_state_dict((alone if step else optimizer).state_dict())
        assert_alike(params, params_of(alone))


def trouble_on_one_of_two_meshes():
    """Rank 3 shares no group with rank 0."""
    grid = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    params = [torch.nn.Parameter(spread(torch.zeros(4), grid[name], [Shard(0)])) for name in ("dp", "tp")]
    optimizer, is_culprit = ft.SGD(params, skip_nonfinite=True), dist.get_rank() == 3
    for param in params:
        param.grad = torch.ones_like(param)
    params[0].grad.to_local()[0] = float("inf") if is_culprit else 1
    optimizer.step()
    assert optimizer.report.skipped
    optimizer.param_groups[0]["lr"] = -1.0 if is_culprit else 1.0
    with pytest.raises((ValueError, RuntimeError), match="lr must" if is_culprit else "failed on rank 3"):
        optimizer.step()
    assert not any(param.to_local().any() for param in params)


def a_mesh_of_other_ranks():
    param = torch.nn.Parameter(spread(torch.zeros(4), dist.DeviceMesh("cpu", [0, 1]), [Shard(0)]))
    optimizer = ft.SGD([param], lr=1.0, max_grad_norm=1.0)
    param.grad = spread(torch.ones(4), param.device_mesh, param.placements)
    optimizer.step()
    return param.to_local().tolist()


def fsdp2_over_tensor_parallelism(name, folder):
    def wide():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 10), torch.nn.Tanh(), torch.nn.Linear(10, 3))

    ours, options, peer = OPTIMIZERS[name]
    grid = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model, alone = parallelize_module(wide(), grid["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()}), wide()
    fully_shard(model, mesh=grid["dp"])
    optimizer, reference = ours(model.parameters(), **options), peer(alone.parameters(), **options)
    part = grid.get_local_rank("dp"), 2
    train(model, optimizer, 2, 0, *part)
    dist.checkpoint.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)
    optimizer = ours(model.parameters(), **options)
    saved = get_optimizer_state_dict(model, optimizer)
    dist.checkpoint.load(saved, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, saved)
    train(model, optimizer, 2, 2, *part)
    train(alone, reference, 4)
    assert_alike(model.parameters(), alone.parameters())
    optimizer.load_state_dict(reference.state_dict())
    train(model, optimizer, 1, 4, *part)
    train(alone, reference, 1, 4)
    assert_alike(model.parameters(), alone.parameters())
    return [type(at).__name__ for at in model[0].weight.placements]


def fsdp1(use_orig_params):
    def trained(strategy, make=functools.partial(ft.AdamW, lr=0.05, eps=0.1), **options):  # noqa: B008
        model = FullyShardedDataParallel(
            network(), sharding_strategy=strategy, device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        train_my_part(model, make(model.parameters(), **options), 2)
        alone = network()
        train(alone, make(alone.parameters(), **options), 2)
        torch.testing.assert_close(model(noise((3, 4), 0)), alone(noise((3, 4), 0)))

    trained(ShardingStrategy.FULL_SHARD)
    trained(ShardingStrategy.NO_SHARD, max_grad_norm=0.05)
    flattened = functools.partial(pytest.raises, ValueError, match="FullyShardedDataParallel has flattened")
    for options in ({"max_grad_norm": 0.05}, {"skip_nonfinite": True}):
        with flattened():
            trained(ShardingStrategy.FULL_SHARD, **options)
    for rule in flat_rules.ELEMENT_WISE.values():
        trained(ShardingStrategy.FULL_SHARD, ft.as_class(rule))
    for make in [ft.Muon, *map(ft.as_class, flat_rules.REFUSED.values())]:
        with flattened():
            trained(ShardingStrategy.FULL_SHARD, make)
    # Without shards, only `use_orig_params` keeps the shapes.
    with contextlib.nullcontext() if use_orig_params else flattened():
        trained(ShardingStrategy.NO_SHARD, ft.Adafactor)
    for strategy in (ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD):
        with pytest.raises(RuntimeError, match="in_backward cannot be used with FullyShardedDataParallel"):
            trained(strategy, in_backward=True)


def fsdp1_after_the_optimizer():
    model = network()
    optimizer = ft.Optimizer(model.parameters(), fo.rules.soap())
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    with pytest.raises(ValueError, match="FullyShardedDataParallel has flattened"):
        train_my_part(model, optimizer, 1)
    torch.testing.assert_close(model(noise((3, 4), 0)), network()(noise((3, 4), 0)))


def without_torchs_private_names():
    def train_plainly():
        train(model := network(), ft.AdamW(model.parameters(), max_grad_norm=1.0), 1)

    with pytest.MonkeyPatch.context() as patch:
        wrapped = FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
        patch.delattr("torch.distributed.fsdp._common_utils._is_fsdp_flattened")
        train_plainly()
        with pytest.raises(RuntimeError, match=r"FullyShardedDataParallel needs .*_is_fsdp_flattened, which torch"):
            ft.AdamW(wrapped.parameters(), max_grad_norm=1.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.distributed.fsdp._common_utils.FSDP_FLATTENED", "_renamed")
        wrapped = FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
        with pytest.raises(ValueError, match="FullyShardedDataParallel has flattened"):
            ft.AdamW(wrapped.parameters(), max_grad_norm=1.0)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_init_local_optimizer", "_partition_parameters"):
            patch.delattr(ZeroRedundancyOptimizer, name)
        train_plainly()
        patch.setattr(ZeroRedundancyOptimizer, "_init_local_optimizer", lambda _: train_plainly(), raising=False)
        with pytest.raises(RuntimeError, match=r"ZeroRedundancyOptimizer needs .*_partition_parameters, which torch"):
            ZeroRedundancyOptimizer(network().parameters(), optimizer_class=ft.AdamW)


def an_optimizer_made_while_zero_works():
    """Neither in ZeRO's constructor nor in its step is an optimizer for other tensors a part of it."""

    def step_another():
        (param,) = make_params([(4,)])
        start, param.grad = param.detach().clone(), torch.ones(4)
        ft.SGD([param], lr=1.0, max_grad_norm=1.0).step()
        torch.testing.assert_close(param.detach(), start - 0.5)

    def make(params):
        step_another()
        return ft.SGD(params)

    ZeroRedundancyOptimizer(make_params([(5, 7), (9,)]), optimizer_class=make).step(step_another)


def sharded_stochastic_rounding():
    def make(params):
        return ft.AdamW(params, rounding="stochastic", state_dtype="bfloat16")

    optimizer, alone = placed(mesh(), [[Shard(0)], [Shard(1)]], [(20, 9)] * 2, make, torch.bfloat16)
    for step in range(3):
        step_spread(optimizer, alone, step)
        optimizer.step()
        alone.step()
    assert_alike(params_of(optimizer), params_of(alone), tolerance=0)


# Rows of whole blocks, rows that are padded, an empty shard on three ranks, a cut within the rows, and no rows.
NARROW_SHAPES = [(65, 64), (35, 3, 7, 7), (2, 2049), (4, 35, 32), (4100,)]


def narrow_optimizers(state_dtype):
    placements = [[Shard(int(len(shape) == 3))] for shape in NARROW_SHAPES]
    return placed(mesh(), placements, NARROW_SHAPES, lambda params: ft.AdamW(params, state_dtype=state_dtype))


def decoded(optimizer):
    """The whole of its state, by way of an optimizer in one process."""
    saved = optimizer.state_dict()
    saved["state"] = {i: {key: whole(value) for key, value in own.items()} for i, own in saved["state"].items()}
    wide = ft.AdamW(make_params(NARROW_SHAPES), state_dtype="float32")
    wide.load_state_dict(saved)
    return list(wide.state_dict()["state"].values())


def narrow_state(state_dtype, first, folder):
    """Two steps, from the checkpoint in `folder` if they are not the first. Returns the weights."""
    optimizer, alone = narrow_optimizers(state_dtype)
    model = torch.nn.ParameterList(params_of(optimizer))
    saved = {"model": model.state_dict(), "optimizer": get_optimizer_state_dict(model, optimizer)}
    if first:
        dist.checkpoint.load(saved, checkpoint_id=f"{folder}/{first}")
        set_optimizer_state_dict(model, optimizer, saved["optimizer"])
    for step in (first, first + 1):
        step_spread(optimizer, alone, step)
        optimizer.step()
    saved["optimizer"] = get_optimizer_state_dict(model, optimizer)
    dist.checkpoint.save(saved, checkpoint_id=f"{folder}/{first + 2}")
    return [whole(param).detach().numpy() for param in model]


def narrow_state_beside_one_process(state_dtype, tolerance):
    optimizer, alone = narrow_optimizers(state_dtype)
    wide = run(torch.optim.AdamW(make_params(NARROW_SHAPES)), 3).state_dict()["state"]
    for step in range(3):
        step_spread(optimizer, alone, step)
        optimizer.step()
        alone.step()
    assert_alike(params_of(optimizer)[::3], params_of(alone)[::3], tolerance=0)  # which have the same blocks
    for own, exact in zip(decoded(optimizer), wide.values(), strict=True):
        for slot in ("exp_avg", "exp_avg_sq"):
            assert 0 < (own[slot] - exact[slot]).norm() < tolerance * exact[slot].norm()

    optimizer.load_state_dict(alone.state_dict())
    for i, (own, other) in enumerate(zip(decoded(optimizer), decoded(alone), strict=True)):
        for slot in ("exp_avg", "exp_avg_sq"):
            assert (own[slot] - other[slot]).norm() <= (i % 3 > 0) * tolerance * other[slot].norm()
    return [{key: tuple(value.shape) for key, value in own.items()} for own in optimizer.state_dict()["state"].values()]


def wide_shards_become_the_int4_of_one_process():
    """Each rank's rows are of another size, so the scales of the columns come out alike only if they are shared."""
    shapes, sizes = [(65, 64)], torch.logspace(-6, 0, 65)[:, None] * torch.logspace(0, -6, 64)
    found = []
    for state_dtype in ("float32", "int4"):
        pair = placed(mesh(), [[Shard(0)]], shapes, lambda params, own=state_dtype: ft.AdamW(params, state_dtype=own))
        found.append(pair)
    (wide, wide_alone), (narrow, narrow_alone) = found
    (param,), (single,) = params_of(wide), params_of(wide_alone)
    single.grad = sizes * torch.randn(shapes[0], generator=torch.manual_seed(0))
    param.grad = distribute_tensor(single.grad, param.device_mesh, param.placements)
    for source, target in ((wide, narrow), (wide_alone, narrow_alone)):
        source.step()
        target.load_state_dict(source.state_dict())
    own, expected = (each.state_dict()["state"][0] for each in (narrow, narrow_alone))
    assert "exp_avg:columns" in own
    torch.testing.assert_close({key: whole(value) for key, value in own.items()}, expected, rtol=0, atol=0)


def narrow_state_under(name):
    """How far the update of rows that are padded is from that of one process with wide state, as a share of it."""
    shapes, rule = [(50, 83)], getattr(fo.rules, name)()
    named = {"*/[em]*": "int8"}
    optimizer, _ = placed(mesh(), [[Shard(0)]], shapes, lambda params: ft.Optimizer(params, rule, state_dtype=named))
    alone = ft.Optimizer(make_params(shapes), rule)
    for step in range(3):
        step_spread(optimizer, alone, step)
        optimizer.step()
        alone.step()
    (own,), (exact,), (start,) = params_of(optimizer), params_of(alone), make_params(shapes)
    return ((whole(own) - exact).norm() / (exact - start).norm()).item()


def trouble_on_one_rank():
    """After each kind of trouble, no rank has moved and all can go on."""

    def make(params):
        return ft.Optimizer(params, fo.rules.lamb(lr=0.1), skip_nonfinite=True)

    optimizer, alone = placed(mesh(), [[Shard(0)]] * 2, [(6, 2), (3,)], make)
    is_culprit, group, param = dist.get_rank() == 1, optimizer.param_groups[0], params_of(optimizer)[1]
    for step, trouble in enumerate(["infinity", "found_inf", "bad rate", "closure", "no gradient"]):
        step_spread(optimizer, alone, step)
        if trouble in ("infinity", "found_inf"):
            if trouble == "infinity" and is_culprit:
                param.grad.to_local().fill_(float("inf"))
            optimizer.found_inf = torch.tensor(float(trouble == "found_inf" and is_culprit))
            optimizer.step()
            del optimizer.found_inf
            assert optimizer.report.skipped
        elif trouble == "no gradient":
            param.grad = None if is_culprit else param.grad
            with pytest.raises(RuntimeError, match="would not take the same reductions"):
                optimizer.step()
        else:
            group["lr"] = -1.0 if is_culprit and trouble == "bad rate" else 0.1
            error, message = (ValueError, "lr must|literal") if is_culprit else (RuntimeError, "failed on rank 1")
            with pytest.raises(error, match=message):
                optimizer.step(lambda bad=is_culprit and trouble == "closure": int("x" if bad else "1"))
            group["lr"] = 0.1
        step_spread(optimizer, alone, step)
        optimizer.step()
        alone.step()
        assert_alike(params_of(optimizer), params_of(alone))


@contextlib.contextmanager
def gloo_calls(*names):
    """Lists the calls of those methods on gloo groups that were opened outside of torch's own functions."""
    calls = []

    def noting(name):
        method = getattr(dist.ProcessGroupGloo, name)
        return lambda *arguments: calls.append(name) or method(*arguments)

    with mock.patch.multiple(dist.ProcessGroupGloo, **{name: noting(name) for name in names}):
        yield calls


def votes():
    """A failure on each rank in turn reaches all. Returns what a plain step sends."""
    optimizer, alone = placed(mesh(), [[Shard(0)]], [(8,)], ft.AdamW)
    step_spread(optimizer, alone, 0)
    optimizer.step()
    for culprit in range(dist.get_world_size()):
        fails = dist.get_rank() == culprit
        with pytest.raises(ZeroDivisionError) if fails else pytest.raises(RuntimeError, match=f"on rank {culprit}"):
            optimizer.step((lambda: 1 / 0) if fails else None)
    with gloo_calls("send", "allreduce") as calls:
        optimizer.step()
    alone.step()
    alone.step()
    assert_alike(params_of(optimizer), params_of(alone))
    return calls


def nan_reaches_every_shard():
    rule = fo.rule(lambda p, g, s: p - fo.amax(g))
    for culprit in range(dist.get_world_size()):
        optimizer, _ = placed(mesh(), [[Shard(0)]], [(6,)], lambda params: ft.Optimizer(params, rule))
        (param,) = params_of(optimizer)
        param.grad = torch.ones_like(param)
        param.grad.to_local()[0] = float("nan") if dist.get_rank() == culprit else 0
        optimizer.step()
        assert param.to_local().isnan().all()


def refusals():
    summed = torch.nn.Parameter(DTensor.from_local(torch.zeros(4), mesh(), [Partial()]))
    optimizer, summed.grad = ft.AdamW([summed]), torch.ones_like(summed)
    with pytest.raises(ValueError, match="must hold one block"):
        optimizer.step()
    on = mesh()
    rows, columns = (ft.AdamW([torch.nn.Parameter(spread(torch.zeros(4, 4), on, [Shard(i)]))]) for i in (0, 1))
    with pytest.raises(ValueError, match="not sharded as its parameter is"):
        rows.load_state_dict(columns.state_dict())


def example(steps, checkpoint=None):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/train_fsdp2.py"))["train"](steps, checkpoint)


def in_backward():
    """Under FSDP2 it has the bits of an ordinary step. DDP and ZeRO average too late for it."""
    outcomes = []
    for options in ({}, {"in_backward": True}):
        model = network()
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh())
        with mock.patch.object(backward, "BUCKET_BYTES", 1):
            train_my_part(model, ft.Optimizer(model.parameters(), fo.rules.lamb(lr=0.05), **options), 3)
        outcomes.append([whole(param) for param in model.parameters()])
    assert_alike(*outcomes, tolerance=0)
    assert all(param.grad is None for param in model.parameters())

    rule, alone = fo.rules.prodigy_plus(d0=0.01), network()
    train(alone, ft.Optimizer(alone.parameters(), rule), 5)
    with mock.patch.object(backward, "BUCKET_BYTES", 1):
        model = fully_shard(network(), mesh=mesh())
        train_my_part(model, ft.Optimizer(model.parameters(), rule, in_backward=True), 5)
    assert_alike(map(whole, model.parameters()), alone.parameters())

    for steps_before in (0, 1):
        optimizer = ft.AdamW((model := network()).parameters(), in_backward=True)
        train(model, optimizer, steps_before)
        before = copy.deepcopy(model)
        refused = pytest.raises(RuntimeError, match="in_backward cannot be used with DistributedDataParallel")
        with refused, mock.patch.object(backward, "BUCKET_BYTES", 1):
            train_my_part(torch.nn.parallel.DistributedDataParallel(model), optimizer, 1)
        assert_alike(model.parameters(), before.parameters(), tolerance=0)
    with pytest.raises(ValueError, match="in_backward cannot be used with ZeroRedundancyOptimizer"):
        ZeroRedundancyOptimizer(model.parameters(), optimizer_class=ft.AdamW, in_backward=True)


def clipping_in_backward():
    model, alone = network(), network()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh())
    optimizer = ft.SGD(model.parameters(), lr=0.0, in_backward=True)
    alone(noise((3, 4), 0)).sum().backward()
    expected = torch.cat([param.grad.flatten() for param in alone.parameters()]).norm()
    for limit in (1.01 * expected, 0.99 * expected):
        with mock.patch.object(backward, "BUCKET_BYTES", 1):
            model(noise((3, 4), 0)).sum().backward()
        torch.testing.assert_close(whole(torch.nn.utils.clip_grad_norm_(model.parameters(), limit)), expected)
        with contextlib.nullcontext() if limit > expected else pytest.raises(RuntimeError, match="unclipped"):
            optimizer.step()


def monitored(how, rule):
    """Returns the names of the tensors that this rank reports on."""
    model, alone, rule = network(), network(), fo.rules.monitor(getattr(fo.rules, rule)(lr=0.05))
    model = model if how == "zero" else fully_shard(model, mesh=mesh())
    params = [param for param in model.parameters() if param.ndim == 2]
    if how == "zero":
        optimizer = ZeroRedundancyOptimizer(params, ft.Optimizer, rule=rule)
    else:
        optimizer = ft.Optimizer(params, rule, in_backward=how == "in backward")
    others = [param for param in alone.parameters() if param.ndim == 2]
    reference = ft.Optimizer(others, rule)
    (train if how == "zero" else train_my_part)(model, optimizer, 2)
    train(alone, reference, 1)
    before = [param.detach().clone() for param in others]
    train(alone, reference, 1, 1)
    report = getattr(optimizer, "optim", optimizer).report
    for name in report.get("grad_rms", ()):
        param, old = others[int(name)], before[int(name)]
        for key, values in {"grad_rms": param.grad, "update_rms": param.detach() - old, "weight_rms": old}.items():
            assert report[key][name] == pytest.approx(values.double().square().mean().sqrt().item(), rel=1e-4)
    return sorted(report.get("grad_rms", ()))


def peeked_and_profiled():
    """Returns the names of the profile's rows."""
    model = fully_shard(network(), mesh=mesh())
    rules = {"0.weight": fo.rules.muon(ns_steps=1), "0.bias": fo.rules.lamb(), "*": fo.rules.sgd(lr=0.5)}
    optimizer = ft.Optimizer(model.named_parameters(), rules)
    with optimizer.profile() as profile:
        train_my_part(model, optimizer, 1)
    weight = model[2].weight
    expected = weight.to_local().detach() - 0.5 * weight.grad.to_local()
    torch.testing.assert_close(torch.from_numpy(optimizer.peek("2.weight")["return"]), expected)
    for name in ("0.weight", "0.bias"):
        with pytest.raises(ValueError, match="needs all of the tensor, and other processes hold parts"):
            optimizer.peek(name)
    assert "Move" in optimizer.explain().in_full and "<svg" in optimizer.explain()._repr_html_()
    return [row.name for row in profile.rows if row.nbytes]


def saved_while_evaluating(folder):
    """A distributed checkpoint loads only what is there, so the optimizer that loads it calls `eval()` too."""

    def start():
        model = fully_shard(network(), mesh=mesh())
        return model, ft.Optimizer(model.parameters(), rule)

    def everything(model, optimizer):
        optimizer.eval()
        return {"model": model.state_dict(), "optimizer": get_optimizer_state_dict(model, optimizer)}

    rule, alone = fo.rules.schedule_free_adamw(lr=0.05), network()
    reference = ft.Optimizer(alone.parameters(), rule)
    train(alone, reference, 3)
    train_my_part(*(first := start()), 3)
    dist.checkpoint.save(everything(*first), checkpoint_id=folder)
    with reference.evaluating():
        assert_alike(first[0].parameters(), alone.parameters())
        unsharded = copy.deepcopy(reference.state_dict())
    train(alone, reference, 2, 3)

    model, optimizer = start()
    dist.checkpoint.load(saved := everything(model, optimizer), checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, saved["optimizer"])
    first[1].load_state_dict(unsharded)
    for pair in (first, (model, optimizer)):
        pair[1].train()
        train_my_part(*pair, 2, 3)
        assert_alike(pair[0].parameters(), alone.parameters())


@fo.rule
def noisy(p, g, s, *, lr=0.1, eps=0.0):
    s.total += g * g
    return p - lr * g / (fo.sqrt(s.total) + eps) + 0.01 * fo.uniform()


def shards_on_the_torch_back_end():
    model, alone = fully_shard(network()), network()
    options = {"lr": 0.05, "eps": 0.1, "max_grad_norm": 0.05, "skip_nonfinite": True}
    train_my_part(model, ft.Optimizer(model.named_parameters(), noisy, backend="torch", **options), 3)
    train(alone, ft.Optimizer(alone.named_parameters(), noisy, **options), 3)
    assert_alike(model.parameters(), alone.parameters())

    # Small tensors are joined, but a sum over those that all ranks have whole must not travel with the shards'.
    ours, theirs = (make_params([(4, 3), (5,), (6, 2), (3,)]) for _ in range(2))
    ours[::2] = [torch.nn.Parameter(distribute_tensor(own.detach(), mesh(), [Shard(0)])) for own in ours[::2]]
    for seed, (param, other) in enumerate(zip(ours, theirs, strict=True)):
        other.grad = noise(other.shape, seed)
        param.grad = other.grad if seed % 2 else distribute_tensor(other.grad, mesh(), [Shard(0)])
    ft.SGD(ours, lr=1.0, max_grad_norm=0.5, backend="torch").step()
    ft.SGD(theirs, lr=1.0, max_grad_norm=0.5).step()
    assert_alike(ours, theirs)

    ours, theirs = (make_params([(4, 3), (3, 5)]) for _ in range(2))  # one rank has no part
    options = {"rule": fo.rules.monitor(fo.rules.muon(precision=None, eps=1.0)), "max_grad_norm": 0.1}
    run(ZeroRedundancyOptimizer(ours, ft.Optimizer, backend="torch", **options), 2)
    assert_alike(ours, params_of(run(ft.Optimizer(theirs, **options), 2)))
