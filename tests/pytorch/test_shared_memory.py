"""State in shared memory is stepped where it is, so that processes can train one model together."""

import os
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from pytorch.twins import assert_alike, make_params, params_of, run, twins

import fusedopt as fo
import fusedopt.torch as ft


def shared(optimizer):
    for param in params_of(optimizer):
        param.share_memory_()
        own = {"step": torch.zeros(1), "exp_avg": torch.zeros_like(param), "exp_avg_sq": torch.zeros_like(param)}
        optimizer.state[param] = {key: value.share_memory_() for key, value in own.items()}
    return optimizer


def tensors_of(optimizer):
    return [value for own in optimizer.state.values() for _, value in sorted(own.items())]


def in_a_child(function):
    if not (child := os.fork()):
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_the_users_own_tensors_are_updated_as_in_torch(dtype):
    ours, theirs = twins("Adam", [(5, 7), (2, 3, 1, 4), ()], dtype, lr=0.1)
    for optimizer in (ours, theirs):
        param = params_of(optimizer)[1]
        param.data = param.data.contiguous(memory_format=torch.channels_last)
    given = tensors_of(shared(ours))
    run(shared(theirs), 3)
    run(ours, 2).add_param_group({"params": []})
    run(ours, 1, 2)
    assert_alike(ours, theirs)
    assert all(now is before for now, before in zip(tensors_of(ours), given, strict=True))
    torch.testing.assert_close(given, tensors_of(theirs))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", ["Adam", "Adagrad"])
def test_processes_that_take_turns_match_torchs(name):
    ours, theirs = twins(name, lr=0.1)
    for optimizer in (ours, theirs):
        if name == "Adam":
            shared(optimizer)
        else:
            optimizer.share_memory()
            for param in params_of(optimizer):
                param.share_memory_()
        for first in (0, 3):
            run(optimizer, 1, first)
            in_a_child(lambda optimizer=optimizer, first=first: run(optimizer, 2, first + 1))
        run(optimizer, 1, 6)
    assert_alike(ours, theirs)
    assert [int(own["step"]) for own in ours.state.values()] == [7 if name == "Adam" else 3] * 3


@pytest.mark.parametrize("name", ["NAdam", "ASGD", "Adafactor"])
def test_an_optimizer_that_is_sent_to_a_process_shares_its_state_with_it(name):
    ours, theirs = (run(optimizer, 1) for optimizer in twins(name, lr=0.1))
    ours.zero_grad()
    worker = pickle.loads(ForkingPickler.dumps(ours))
    for step, optimizer in enumerate([worker, ours, ours, worker], 1):
        run(optimizer, 1, step)
    assert_alike(ours, run(theirs, 4, 1))


@pytest.mark.parametrize("moves", [(2, 2, 2), (0, 3, 0), (-1, -1, -1)])
@pytest.mark.parametrize("max_grad_norm", [None, 1e6])
def test_counts_that_others_have_moved_are_followed(moves, max_grad_norm):
    ours, theirs = ft.Adam(make_params(), lr=0.1, max_grad_norm=max_grad_norm), torch.optim.Adam(make_params(), lr=0.1)
    for optimizer in (ours, theirs):
        for own, move in zip(run(shared(optimizer), 2).state.values(), moves, strict=True):
            own["step"] += move
        run(optimizer, 2, 2)
    assert_alike(ours, theirs)
    assert [int(own["step"]) for own in ours.state.values()] == [4 + move for move in moves]


def test_state_of_a_narrower_dtype_than_usual_stays_in_it():
    ours, theirs = twins("NAdam", lr=0.1)
    for own in run(theirs, 1).state.values():
        for value in own.values():
            value.share_memory_()
    for param, other in zip(params_of(run(ours, 1)), params_of(theirs), strict=True):
        ours.state[param] = {key: value.clone().share_memory_() for key, value in theirs.state[other].items()}
    torch.testing.assert_close(tensors_of(run(ours, 2, 1)), tensors_of(run(theirs, 2, 1)))


def test_a_load_copies_what_is_shared():
    source = run(shared(ft.Adam(make_params())), 1)
    before = [value.clone() for value in tensors_of(source)]
    heir = ft.Adam(make_params())
    heir.load_state_dict(source.state_dict())
    run(heir, 1)
    torch.testing.assert_close(tensors_of(source), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "spoil", [torch.Tensor.half, lambda state: state[:1].expand(5, 7)], ids=["float16", "expanded"]
)
def test_what_cannot_be_stepped_in_place_is_copied_with_a_warning(spoil):
    ours, theirs = twins("Adam", lr=0.1)
    own = shared(ours).state[params_of(ours)[0]]
    own["exp_avg"] = given = spoil(own["exp_avg"]).share_memory_()
    with pytest.warns(UserWarning, match="'exp_avg' is in shared memory, but each process will step a copy"):
        run(ours, 2)
    assert_alike(ours, run(theirs, 2))
    assert not given.any()


def test_state_in_blocks_gets_the_warning_too():
    with pytest.warns(UserWarning, match="each process will step a copy"):
        ft.Adagrad(make_params([(4096,)]), state_dtype="int8").share_memory()


def test_state_of_the_model_is_shared_like_any_other():
    ours, alone = (run(ft.Optimizer(make_params(), fo.rules.prodigy), 1) for _ in range(2))
    given = [value.share_memory_() for value in tensors_of(ours)]
    torch.testing.assert_close(run(ours, 3, 1) and given, tensors_of(run(alone, 3, 1)), rtol=0, atol=0)
