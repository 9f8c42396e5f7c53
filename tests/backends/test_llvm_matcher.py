import gc
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest

import fusedopt as fo
from fusedopt.backends.llvm import LlvmBackend, matcher
from fusedopt.backends.protocol import ABSENT, UNSEEN


def fresh():
    return [np.zeros(()), None, np.zeros(7, ml_dtypes.bfloat16)[::-2], np.zeros((4, 4), np.float32)]


def warm(arrays, period=0):
    """A matcher that expects `arrays`."""
    backend = LlvmBackend()
    records = [array if array is None else backend.matcher.record(array, backend.view(array)) for array in arrays]
    made = backend.matcher(np.zeros(len(arrays), np.int64), records, period)
    assert [bool(made.match(arrays)) for _ in range(2)] == [True, False]

    def match(arrays):
        return bool(made.match(arrays))

    match.positions = made.positions
    return match


def read_only(array):
    array.flags.writeable = False
    return array


def test_new_arrays_of_the_same_layout_have_moved():
    match = warm(arrays := fresh())
    for index in (0, 2, 3):
        others = [*arrays[:index], fresh()[index], *arrays[index + 1 :]]
        assert (match(others), match(others)) == (True, False)
        assert match.positions.tolist() == [ABSENT if array is None else array.ctypes.data for array in others]
        assert match(arrays)


@pytest.mark.parametrize(
    "change",
    [
        lambda a: a.T,
        lambda a: a[:3],
        lambda a: a[:, :3],
        lambda a: a[..., None],
        lambda a: a.ravel(),
        lambda a: a.view(np.int32),
        lambda a: a.view(a.dtype.newbyteorder()),
        lambda a: np.ma.array(a),
        read_only,
        lambda a: a.tolist(),
        lambda a: np.float32(1),
        lambda a: object(),
    ],
)
def test_any_other_layout_or_object_is_unseen(change):
    match = warm(arrays := fresh())
    others = [*arrays[:-1], change(arrays[-1])]
    assert match(others) and match(others)
    assert match.positions.tolist() == [arrays[0].ctypes.data, ABSENT, arrays[2].ctypes.data, UNSEEN]


def test_an_array_may_be_absent_and_come_back_with_its_partner():
    match = warm(arrays := [np.zeros(3) for _ in range(5)], period=2)
    addresses = [array.ctypes.data for array in arrays]
    assert match([arrays[0], None, arrays[2], object(), arrays[4]])
    assert match.positions.tolist() == [addresses[0], ABSENT, addresses[2], ABSENT, addresses[4]]
    assert match(arrays) and match.positions.tolist() == addresses


@pytest.mark.parametrize("change", [lambda a: a[:-1], lambda a: [*a, None], lambda a: [], tuple])
def test_any_other_list_is_refused(change):
    with pytest.raises(TypeError, match="a list with one array for each record"):
        warm(arrays := fresh())(change(arrays))


def test_no_array_is_kept_alive():
    match = warm(arrays := fresh())
    count = sys.getrefcount(arrays)
    match(arrays)
    assert sys.getrefcount(arrays) == count
    reference = weakref.ref(arrays.pop())
    gc.collect()
    assert reference() is None


def test_a_numpy_of_unknown_layout_is_checked_from_python(monkeypatch):
    monkeypatch.setitem(matcher._ARRAY, "dtype", 32)
    monkeypatch.setattr(matcher, "_numpy_function", matcher._numpy_function.__wrapped__)
    assert matcher._numpy_function() is None
    p = np.zeros(3)
    opt = fo.Optimizer(p, fo.rules.sgd(lr=1.0))
    for _ in range(5):
        opt.step(np.ones(3))
    assert p.tolist() == [-5] * 3
