"""The quick checks of a step's tensors, one field at a time."""

import sys
import weakref

import numpy as np
import pytest
import torch
from pytorch.twins import assert_alike, run, twins

from fusedopt.backends.protocol import ABSENT, CHANGED, MOVED, UNSEEN, Lookup
from fusedopt.torch.devices import cpu, matcher


def base(shape=(4, 4)):
    return torch.zeros(shape, dtype=torch.float16)


@pytest.fixture(params=["TensorMatcher", "AnyMatcher"])
def matcher_for(request, monkeypatch):
    """The second is for a torch whose objects are laid out in another way."""

    def make(arrays, period=0):
        where = cpu.TorchBackend()
        assert where.matcher.__name__ == request.param
        records = [array if array is None else where.matcher.record(array, where.view(array)) for array in arrays]
        made = where.matcher(np.zeros(len(arrays), np.int64), records, period)
        assert [made.match(arrays) for _ in range(2)] == [MOVED if all(a is not None for a in arrays) else CHANGED, 0]

        def match(arrays):
            return made.match(arrays)

        match.positions, match.expect = made.positions, made.expect
        return match

    if request.param == "AnyMatcher":
        monkeypatch.setattr(matcher, "_layout", lambda: None)
    return make


def shrunk():
    tensor = torch.zeros(20, dtype=torch.float16)[4:].view(4, 4)
    tensor.untyped_storage().resize_(39)
    return tensor


def test_new_addresses_are_stored(matcher_for):
    arrays = [base(), None, base((0, 3)), base(()), base((1, 2, 1, 2, 1, 2, 3))]
    match = matcher_for(arrays)
    arrays[0], arrays[4] = torch.zeros(20, dtype=torch.float16)[4:].view(4, 4), arrays[4].clone()
    assert (match(arrays), match(arrays)) == (MOVED, 0)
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
    "a subclass": lambda: base().as_subclass(type("Other", (torch.Tensor,), {})),
}


@pytest.mark.parametrize("other", OTHERS)
def test_any_other_difference_is_seen(matcher_for, other):
    match = matcher_for([None, base()])
    assert match([None, OTHERS[other]()])
    assert match.positions.tolist() == [ABSENT, UNSEEN]


def test_a_storage_that_is_freed_under_the_same_tensor_is_seen_at_each_step(matcher_for):
    arrays = [base(), base()]
    match = matcher_for(arrays)
    arrays[1].untyped_storage().resize_(0)
    assert (match(arrays), match(arrays)) == (CHANGED, CHANGED)
    assert match.positions.tolist() == [arrays[0].data_ptr(), UNSEEN]


def test_a_parameter_is_absent_with_its_gradient_and_no_tensor_is_kept(matcher_for):
    arrays = [base(), base(), base(), base(), base(), base()]
    match, dropped = matcher_for(arrays, period=2), weakref.ref(arrays[0])
    arrays[0] = None
    match.expect(5, None)
    assert match(arrays) and dropped() is None
    assert match.positions.tolist() == [ABSENT, arrays[1].data_ptr(), ABSENT, arrays[3].data_ptr(), ABSENT, UNSEEN]


def test_a_torch_of_unknown_layout_steps_alike_under_autocast_too(monkeypatch):
    monkeypatch.setattr(matcher, "_layout", lambda: None)
    pair = [run(optimizer, 4) for optimizer in twins()]
    with torch.autocast("cpu"):
        assert_alike(*(run(optimizer, 2, 4) for optimizer in pair))


@pytest.mark.parametrize("lacking", ["_neg_view", "_C._dispatch_keys"])
def test_a_private_function_that_is_gone_is_an_unknown_layout(monkeypatch, lacking):
    monkeypatch.delattr(f"torch.{lacking}")
    assert matcher._layout.__wrapped__() is None


class Box:
    def __init__(self, inside):
        self.inside = inside


@pytest.mark.parametrize("kind", [matcher.TensorMatcher, matcher.AnyMatcher])
def test_arrays_are_looked_up_in_dicts_and_attributes(kind):
    keys, arrays = [base(), base(), base()], [base() for _ in range(3)]
    record = kind.record(base(), cpu.view_of(base()))
    plain, boxed = Lookup("a", (), record), Lookup("b", ("inside", "inside"), record, 2)
    made = kind(np.zeros(6, np.int64), [plain, plain, plain, boxed, None, boxed], 3)
    dicts = {keys[1]: {"a": arrays[1]}, keys[0]: {"a": arrays[0], "b": Box(Box(arrays[2]))}}
    found, references = [array.data_ptr() for array in arrays], sys.getrefcount(arrays[2])
    assert [made.look_up([1, 1, None, "more"], keys, dicts) for _ in range(2)] == [CHANGED, 0]
    assert made.positions.tolist() == [found[0], found[1], ABSENT, found[2], ABSENT, ABSENT]
    after = sys.getrefcount(arrays[2])
    assert after == references

    dicts[keys[1]]["a"] = arrays[0]
    assert made.look_up([1, 1, None], keys, dicts) == MOVED
    others = [{"a": None, "b": Box(None)}, {"a": 1.0, "b": arrays[2]}, {"a": base().t(), "b": Box(Box(3))}]
    for own in [{}, *others, {"b": Box(Box(arrays[2])), "c": 0, "d": 0}, 7, None]:
        dicts[keys[0]] = own
        assert made.look_up([1, 1, 1], keys, dicts) == CHANGED
        assert made.positions.tolist() == [UNSEEN, found[0], UNSEEN, UNSEEN, ABSENT, UNSEEN]
