"""The step writes the tensors' own memory, wherever that is by now, and on torch's threads."""

import gc
import os
import weakref

import pytest
import torch
from pytorch.twins import (
    assert_alike,
    assert_unchanged,
    give_grads,
    make_params,
    noise,
    params_of,
    run,
    snapshot,
    twins,
)

import fusedopt as fo
import fusedopt.torch as ft


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_each_dtype_is_torchs_wide_step_rounded_once(dtype):
    ours = ft.AdamW(make_params(dtype=dtype), lr=0.1)
    wide = [p.detach().to(torch.float64, copy=True) for p in params_of(ours)]
    run(ours, 1)
    for own, other in zip(params_of(ours), wide, strict=True):
        other.grad = own.grad.double()
    torch.optim.AdamW(wide, lr=0.1).step()
    torch.testing.assert_close(params_of(ours), [p.to(dtype) for p in wide], rtol=torch.finfo(dtype).eps * 4, atol=0)


def test_elements_are_paired_by_index_and_nothing_between_them_is_touched():
    results = []
    for module in (ft, torch.optim):
        buffer = noise((200,), 0)
        params = [buffer[1:24].view(23), buffer[25:65:2], buffer[70:94].view(4, 6).t(), buffer[100:100]]
        params.append(buffer[101:173].view(2, 3, 4, 3).permute(0, 3, 1, 2))
        optimizer = module.Adam(params, lr=0.1)
        for step in range(3):
            give_grads(optimizer, step)
            params[0].grad = torch.tensor(step - 0.5).expand(23)
            optimizer.step()
        results.append(buffer)
    torch.testing.assert_close(*results)


def swap_storage(param):
    param.data = param.data.clone()


def to_channels_last(param):
    param.data = param.data.contiguous(memory_format=torch.channels_last)


def transpose_in_place(param):
    param.data = param.data.transpose(2, 3)


def swap_tensors(param):
    torch.utils.swap_tensors(param, torch.nn.Parameter(param.detach().clone()))


def reallocate(param):
    param.untyped_storage().resize_(2**16)


@pytest.mark.parametrize(
    "change", [swap_storage, to_channels_last, transpose_in_place, swap_tensors, reallocate, torch.Tensor.share_memory_]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_change_of_storage_or_layout_is_followed(change, dtype):
    ours, theirs = twins(shapes=[(2, 3, 4, 4)], dtype=dtype, lr=0.1)
    for optimizer in (ours, theirs):
        (param,) = params_of(run(optimizer, 4))
        change(param)
        run(optimizer, 2, 4)
    assert_alike(ours, theirs)


def test_the_old_storage_is_neither_written_nor_kept_and_nor_are_gradients():
    optimizer = run(ft.AdamW(make_params([(50,)])), 4)
    (param,) = params_of(optimizer)
    old, values = param.detach(), param.detach().clone()
    swap_storage(param)
    run(optimizer, 1)
    assert torch.equal(old, values) and not torch.equal(param, values)
    gone = [weakref.ref(tensor.untyped_storage()) for tensor in (old, param.grad)]
    del old
    optimizer.zero_grad()
    assert [ref() for ref in gone] == [None, None]


def test_a_lazy_clone_keeps_its_values():
    optimizer = run(ft.AdamW(make_params([(50,)])), 3)
    (param,) = params_of(optimizer)
    values, lazy = param.detach().clone(), param.detach()._lazy_clone()
    run(optimizer, 1)
    assert torch.equal(lazy, values) and not torch.equal(param, values)


def test_a_change_of_dtype_is_followed_with_the_state():
    model = torch.nn.ParameterList(make_params([(30,)]))
    ours = run(ft.AdamW(model.parameters(), lr=0.1), 3)
    theirs = run(torch.optim.AdamW(make_params([(30,)]), lr=0.1), 5)
    model.double()
    torch.testing.assert_close(params_of(run(ours, 2, 3))[0].float(), params_of(theirs)[0])
    model.bfloat16()
    assert run(ours, 1, 5).state[model[0]]["exp_avg"].dtype == torch.float32
    torch.testing.assert_close(model[0].float(), params_of(run(theirs, 1, 5))[0], rtol=0.01, atol=0.01)


def to_meta(param):
    torch.utils.swap_tensors(param, torch.empty(9, device="meta"))
    param.grad = torch.empty_like(param)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: p.untyped_storage().resize_(0), "freed or shrunk"),
        (lambda p: p.untyped_storage().resize_(32), "freed or shrunk"),
        (lambda p: p.grad.untyped_storage().resize_(32), "freed or shrunk"),
        (lambda p: setattr(p, "data", p.data[:5]), r"but the parameter has \(5,\)"),
        (lambda p: setattr(p, "data", p.data[:1].expand(9)), "share memory"),
        (lambda p: setattr(p, "data", p.data.double()), "is float32 but the parameter is float64"),
        (lambda p: setattr(p.grad, "data", p.grad.data[:5]), "has shape"),
        (to_meta, "holds no values"),
    ],
)
def test_a_tensor_gone_bad_is_refused_before_any_write(spoil, message):
    good, bad = make_params([(4,), (9,)])
    optimizer = run(ft.AdamW([good, bad]), 4)
    before = good.detach().clone()
    spoil(bad)
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step()
    assert torch.equal(good, before)
    assert optimizer.state_dict()["state"][0]["step"] == 4


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.empty(2)


ODD = {
    "is on the device meta": lambda: torch.empty(2, device="meta"),
    "no memory of its own": fake,
    "must be dense": lambda: torch.eye(2).to_sparse(),
    "Use float32": lambda: torch.zeros(2, dtype=torch.float8_e5m2),
    "lazily conjugated": lambda: torch.ones(2, dtype=torch.complex64).conj(),
}


@pytest.mark.parametrize("message", ODD)
def test_a_parameter_that_cannot_be_stepped_is_refused_only_once_it_has_a_gradient(message):
    odd, (good,) = ODD[message](), make_params([(3,)])
    start, good.grad = good.detach().clone(), torch.ones(3)
    optimizer = ft.Optimizer([("odd", odd), ("good", good)], fo.rules.ema(fo.rules.sgd(lr={"odd": 0.0, "*": 1.0})))
    optimizer.step()
    with optimizer.evaluating():
        optimizer.load_state_dict(optimizer.state_dict())
    odd.grad = odd.clone()
    with pytest.raises((TypeError, ValueError), match=f'the parameter "odd" .*{message}'):
        optimizer.step()
    assert torch.equal(good, start - 1)


@pytest.mark.parametrize("name", ["AdamW", "Adagrad", "Rprop"])
def test_frozen_parameters_may_be_anything(name):
    freed, tied = torch.ones(4), torch.ones(4)
    frozen = [torch.zeros(2, dtype=torch.float8_e4m3fn), torch.ones(1).expand(5), freed, tied, tied[1:]]
    freed.untyped_storage().resize_(0)
    ours, theirs = twins(name, **{"initial_accumulator_value": 0.5} if name == "Adagrad" else {})
    ours.add_param_group({"params": frozen})
    for step in range(2):
        for own, other in zip(params_of(ours), params_of(run(theirs, 1, step)), strict=False):
            own.grad = other.grad
        ours.step()
    torch.testing.assert_close(params_of(ours)[:3], params_of(theirs))


@pytest.mark.parametrize("resumes", [False, True])
def test_a_lazy_module_trains_with_an_optimizer_that_was_made_before_its_first_forward(resumes):
    both = []
    for module in (ft, torch.optim):
        torch.manual_seed(0)
        model = torch.nn.LazyLinear(2)
        optimizer = module.AdamW(model.parameters(), lr=0.1)
        optimizer.step()
        if resumes:
            optimizer.load_state_dict(run(torch.optim.AdamW(make_params([(2, 3), (2,)]), lr=0.1), 2).state_dict())
        for step in range(3):
            optimizer.zero_grad()
            model(noise((4, 3), step)).square().sum().backward()
            optimizer.step()
        both.append(optimizer)
    assert_alike(*both)


def test_an_integer_parameter_that_becomes_a_float_is_trained():
    param = torch.nn.Parameter(torch.arange(3), requires_grad=False)
    optimizer = ft.SGD([param], lr=1.0)
    optimizer.step()
    param.data = param.data.float()
    param.grad = torch._neg_view(torch.ones(3))
    optimizer.step()
    assert param.tolist() == [1, 2, 3]


def test_a_parameter_listed_twice_is_refused_by_both_names():
    (param,) = make_params([(3,)])
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = ft.SGD([("a", param), ("b", param)])
    with pytest.raises(ValueError, match='"a" and the parameter "b" share memory'):
        run(optimizer, 1)


def test_a_sparse_index_out_of_range_is_refused():
    optimizer = run(ft.SparseAdam(make_params([(4,)])), 1)
    before = snapshot(optimizer)
    params_of(optimizer)[0].grad = torch.sparse_coo_tensor([[1, 4]], [1.0, 1.0], (4,), check_invariants=False)
    with pytest.raises(ValueError, match="index 4 is out of range"):
        optimizer.step()
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_autograd_sees_that_a_saved_parameter_was_written(dtype):
    stepped, idle = make_params([(3,), (3,)], dtype)
    stepped.grad = torch.ones_like(stepped)
    spoiled, intact = ((p * p).abs().sum() for p in (stepped, idle))
    ft.SGD([stepped, idle]).step()
    intact.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoiled.backward()


def test_a_mask_is_held_by_reference_and_not_saved():
    @fo.rule
    def masked(p, g, s, *, mask=1.0):
        return p - mask * g

    param, mask = torch.zeros(3), torch.tensor([True, False, False])
    param.grad = torch.ones(3)
    optimizer = ft.Optimizer([param], masked(mask=[mask]))
    optimizer.step()
    assert optimizer.state_dict()["param_groups"][0]["mask"] == {}
    optimizer.load_state_dict(optimizer.state_dict())
    mask[1] = True
    optimizer.step()
    assert param.tolist() == [-2, -1, 0]


def test_large_steps_run_on_torchs_team_and_follow_its_size():
    def threads():
        return set(os.listdir("/proc/self/task"))

    optimizer, alone = (run(ft.AdamW(make_params([(2**18,)]), max_grad_norm=1.0), 1) for _ in range(2))
    run(alone, 1, 1)
    give_grads(optimizer, 1)
    torch.set_num_threads(2)
    torch.ones(2**20).sum()  # whatever ran earlier, the team is now small
    torch.set_num_threads(5)
    before = threads()
    optimizer.step()
    ours = threads() - before
    assert ours, "the team has grown for the step"
    torch.ones(2**20).sum()
    assert threads() - before == ours, "torch needs no others, so they were its own"
    assert_alike(optimizer, alone, tolerance=0)


def test_a_dropped_optimizer_frees_its_state():
    optimizer = run(ft.AdamW(make_params()), 2)
    state = weakref.ref(optimizer.state[params_of(optimizer)[0]]["exp_avg"])
    optimizer.add_param_group({"params": make_params([(2,)])})
    del optimizer
    gc.collect()
    assert state() is None
