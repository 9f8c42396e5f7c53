"""The native check of a step's tensors, one field at a time."""

import pytest
import torch
from pytorch.twins import assert_alike, run, twins

from fusedopt.backends.protocol import ABSENT, UNSEEN
from fusedopt.torch import backend, matcher


def base(shape=(4, 4)):
    return torch.zeros(shape, dtype=torch.float16)


def matcher_for(arrays):
    where = backend.TorchBackend()
    match = where.matcher(len(arrays), 0)
    for place, array in enumerate(arrays):
        if array is not None:
            match.expect(place, array, where.view(array))
    assert [match(arrays) for _ in range(4)][-1] is False, "this torch's objects are laid out as expected"
    return match


def shrunk():
    tensor = torch.zeros(20, dtype=torch.float16)[4:].view(4, 4)
    tensor.untyped_storage().resize_(39)
    return tensor


def test_new_addresses_are_stored():
    arrays = [base(), None, base((0, 3)), base(()), base((1, 2, 1, 2, 1, 2, 3))]
    match = matcher_for(arrays)
    arrays[0], arrays[4] = torch.zeros(20, dtype=torch.float16)[4:].view(4, 4), arrays[4].clone()
    assert (match(arrays), match(arrays)) == (True, False)
    assert match.positions.tolist() == [ABSENT if array is None else array.data_ptr() for array in arrays]


OTHERS = {
    "no tensor": lambda: base().numpy(),
    "dtype": lambda: base().bfloat16(),
    "rank": lambda: base((4, 4, 1)),
    "shape": lambda: base((5, 4)),
    "strides": lambda: base().t(),
    "device": lambda: base().to("meta"),
    "sparse": lambda: base().to_sparse(),
    "negated": lambda: torch._neg_view(base()),
    "a byte short": shrunk,
}


@pytest.mark.parametrize("other", OTHERS)
def test_any_other_difference_is_seen(other):
    match = matcher_for([None, base()])
    assert match([None, OTHERS[other]()])
    assert match.positions.tolist() == [ABSENT, UNSEEN]


def test_a_torch_of_unknown_layout_is_checked_from_python(monkeypatch):
    monkeypatch.setattr(matcher, "_layout", lambda: None)
    monkeypatch.setattr(matcher, "_function", matcher._function.__wrapped__)
    assert_alike(*(run(optimizer, 5) for optimizer in twins()))
