"""What trainers and libraries do to `optimizer.state` and `param_groups` between steps."""

import copy
from collections import OrderedDict, defaultdict

import pytest
import torch
import torch.distributed as dist
from pytorch.twins import noise, run

import fusedopt as fo
import fusedopt.torch as ft

SHAPE = (64, 128)


def zeros():
    return torch.nn.Parameter(torch.zeros(4))


def moves(optimizer, *params):
    """How far a step with gradients of one for just these parameters moves each."""
    optimizer.zero_grad()
    before = [param[0].item() for param in params]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    return [old - param[0].item() for old, param in zip(before, params, strict=True)]


def narrow():
    param = torch.nn.Parameter(noise(SHAPE, 0))
    optimizer = run(ft.AdamW([param], state_dtype="int8"), 2, 0)
    return optimizer, optimizer.state[param]


def test_narrow_state_can_be_viewed_and_copied_in_inference_mode():
    moment = narrow()[1]["exp_avg"]
    before = moment.clone()
    with torch.inference_mode():
        assert torch.equal(moment.detach().reshape(-1), before.reshape(-1))
        wide = moment.double()
        moment[8:].zero_()
    assert torch.equal(wide, before.double())
    assert moment[:8].any() and not moment[8:].any()
    assert moment[8:].storage_offset() == before[8:].storage_offset()


def test_a_collective_writes_to_narrow_state():
    moment = narrow()[1]["exp_avg"]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        before, received = moment.clone(), torch.empty(SHAPE)
        dist.all_gather([received], moment)
        assert torch.equal(received, before) and torch.equal(moment, before)
        dist.scatter(moment, [torch.full(SHAPE, 0.5)], async_op=True).wait()
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(moment.clone(), torch.full(SHAPE, 0.5), rtol=0.02, atol=0)


def test_setting_the_data_of_narrow_state_leaves_the_old_data_alone():
    optimizer, state = narrow()
    moment = state["exp_avg"]
    kept, before = moment.data, moment.clone()
    moment.data = torch.zeros(SHAPE)
    assert not moment.any()
    run(optimizer, 1, 2)
    assert moment.any() and torch.equal(kept, before)
    moment.data = kept
    assert torch.equal(moment, before)


def test_narrow_state_lends_no_memory():
    optimizer, state = narrow()
    with pytest.raises(BufferError, match="clone"):
        torch.from_dlpack(state["exp_avg"])
    hollow = torch.empty(0)
    hollow.data = state["exp_avg"]
    state["exp_avg"] = hollow
    with pytest.raises(ValueError, match="no memory"):
        run(optimizer, 1, 2)


def test_a_shallow_copy_shares_narrow_state():
    (first, shared), (second, expected) = narrow(), narrow()
    run(copy.copy(first), 1, 2), run(second, 1, 2)
    assert shared["step"] == 3 and torch.equal(shared["exp_avg"], expected["exp_avg"])


@pytest.mark.parametrize("reset", [setattr, lambda optimizer, *pair: vars(optimizer).update([pair])])
def test_state_can_be_reset_to_ordered_dicts(reset):
    optimizer = ft.SGD([param := zeros()], lr=1.0, momentum=0.5)
    moves(optimizer, param)
    reset(optimizer, "state", defaultdict(OrderedDict, {param: OrderedDict()}))
    assert moves(optimizer, param) == [1.0]
    assert "momentum_buffer" in list(optimizer.state[param])


def test_names_that_are_edited_in_place_are_followed():
    a, b = zeros(), zeros()
    optimizer = ft.Optimizer([("a", a), ("b", b)], fo.rules.sgd(lr={"a": 1.0, "b": 2.0}))
    assert moves(optimizer, a, b) == [1.0, 2.0]
    for key in ("params", "param_names"):
        optimizer.param_groups[0][key].reverse()
    assert moves(optimizer, a, b) == [1.0, 2.0]


def test_a_schedule_goes_on_beside_entries_of_a_wrapper():
    a, b = zeros(), zeros()
    optimizer = ft.Optimizer([a, b], fo.rules.sgd(lr=lambda steps: steps + 1.0))
    optimizer.state["wrapper"] = {}
    assert [moves(optimizer, param) for param in (a, b, a, b)] == [[1.0], [2.0], [3.0], [4.0]]


@pytest.mark.parametrize("edit", [lambda x: x.data.fill_(3), lambda x: setattr(x, "data", torch.full((4,), 3.0))])
def test_state_that_is_made_before_the_first_step_keeps_a_write_through_data(edit):
    optimizer = ft.Adagrad([param := zeros()], lr=1.0, initial_accumulator_value=0.1)
    edit(optimizer.state[param]["sum"])
    assert moves(optimizer, param) == [0.5]
