"""A bad tree, array or option is refused by name, and nothing has changed."""

import collections
import copy
import pickle
import types

import numpy as np
import pytest
from runtime.common import HOST, Run, assert_same, momentum, ones, view

import fusedopt as fo


def tree(last=None):
    return {"first": ones(3), "block": [ones(2), {"last": ones(2, 3) if last is None else last}]}


def read_only(array):
    array.flags.writeable = False
    return array


def warmed(backend, **options):
    """Later steps check arrays by a quicker way than the first ones."""
    run = Run(backend, tree(), momentum(), **options)
    run.step(tree(), times=5)
    return run


def test_names_are_paths():
    layer = collections.namedtuple("layer", "weight bias")
    params = {"encoder": [{"weight": ones(1)}, layer(ones(1), None)], 7: (ones(1),), "nothing": {}}
    opt = fo.Optimizer(params, momentum())
    assert list(opt.state) == ["encoder.0.weight", "encoder.1.0", "7.0"]
    assert list(fo.Optimizer(ones(1), momentum()).state) == ["0"]
    opt.step(types.MappingProxyType({"nothing": {}, 7: [ones(1) * 6], "encoder": (None, [ones(1) * 4, None])}))
    assert_same([params["encoder"][0]["weight"], params["encoder"][1].weight, params[7][0]], [[1], [-1], [-2]])


@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        (ones(3, 2), ValueError, r"has shape \(3, 2\) but the parameter has \(2, 3\)"),
        (ones(6), ValueError, "has shape"),
        (ones(1, 3), ValueError, "has shape"),
        (np.ones((2, 3), np.int32), TypeError, "is int32 but the parameter is float32"),
        (np.ones((2, 3), bool), TypeError, "is bool"),
        (np.ones((2, 3)), TypeError, "is float64.*astype"),
    ],
)
def test_a_bad_gradient_in_the_last_place(backend, last, error, message):
    for run in (Run(backend, tree(), momentum()), warmed(backend)):
        for call in (run.opt.step, run.opt.updates, run.opt.bind):
            with run.refuses(error, f'the gradient of "block.1.last" {message}'):
                call(run.put(tree(last)))
    run.step(tree())
    assert run.counts == [6, 6, 6]


@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        (ones(2, 3).astype(">f4"), ValueError, "is byte-swapped"),
        (ones(2, 3).astype(np.complex64), TypeError, "has dtype complex64"),
        (ones(2, 3).astype(object), TypeError, "has dtype object"),
        (np.ma.array(ones(2, 3)), TypeError, "is a masked array"),
        (np.ones((2, 3), "f4,u1")["f0"], ValueError, "has strides that are not whole elements"),
        (memoryview(ones(2, 3)), TypeError, "is of type memoryview"),
        ("text", TypeError, "is of type str"),
        (0, TypeError, "is of type int"),
    ],
)
def test_what_is_no_usable_array_is_refused_in_either_role(last, error, message):
    with pytest.raises(error, match=f'the parameter "block.1.last" {message}'):
        fo.Optimizer(tree(last), momentum())
    run = warmed(HOST)
    with run.refuses(error, f'the gradient of "block.1.last" {message}'):
        run.opt.step(tree(last))


@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        (np.ones(3, int), TypeError, "has dtype int64"),
        (np.float32(1), TypeError, "is a NumPy scalar"),
        (1.0, TypeError, "is of type float"),
        (read_only(ones(3)), ValueError, "is read-only"),
        (np.lib.stride_tricks.as_strided(ones(4), (2, 3), (4, 4)), ValueError, "has elements that share memory"),
    ],
)
def test_a_parameter_must_be_writable_floats(last, error, message):
    with pytest.raises(error, match=f'the parameter "block.1.last" {message}'):
        fo.Optimizer(tree(last), momentum())


@pytest.mark.parametrize("last", [read_only(ones(2, 3)), np.broadcast_to(ones(3), (2, 3))])
def test_zero_grads_needs_gradients_that_it_can_clear(last):
    run, grads = warmed(HOST, zero_grads=True), tree(last)
    with run.refuses(ValueError, 'the gradient of "block.1.last" is read-only, but zero_grads'):
        run.opt.step(grads)
    assert_same(grads, tree())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("backend", ["numpy", "llvm"], indirect=True)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (read_only, "is read-only"),
        (lambda p: setattr(p, "shape", (3, 2)), r"was float32 of shape \(2, 3\)"),
        (lambda p: setattr(p, "dtype", np.int32), "was float32"),
        (lambda p: p.resize(1, refcheck=False), "was float32"),
    ],
)
def test_a_parameter_that_is_changed_in_mid_run_is_noticed(backend, spoil, message):
    run = warmed(backend)
    bound = run.opt.bind(tree())
    bound()
    spoil(run.live["block"][1]["last"])
    for step in (bound, lambda: run.step(tree())):
        with run.refuses(ValueError, f'the parameter "block.1.last" {message}'):
            step()


@pytest.mark.parametrize(
    ("block", "error", "message"),
    [
        ([ones(2), {}], ValueError, 'no gradient for "block.1.last"'),
        ([ones(2), {"lost": ones(2, 3)}], ValueError, '"block.1.last".*no parameter for the gradient "block.1.lost"'),
        ([ones(2), collections.defaultdict(list, lost=ones(2, 3))], ValueError, 'no gradient for "block.1.last"'),
        ([ones(2)], ValueError, 'no gradient for "block.1"'),
        ([*tree()["block"], ones(1)], ValueError, 'no parameter for the gradient "block.2"'),
        ([ones(2), ones(2, 3)], TypeError, 'a dict at "block.1"'),
        ({0: ones(2), 1: None}, TypeError, 'a list or tuple at "block"'),
        (ones(2, 2), TypeError, 'a list or tuple at "block"'),
        ([[ones(2)], None], TypeError, 'the gradient of "block.0" is of type list'),
    ],
)
def test_a_mismatched_tree(block, error, message):
    run = warmed(HOST)
    with run.refuses(error, message):
        run.opt.step({"first": ones(3), "block": block})


def test_trees_that_cannot_be_named():
    endless = []
    endless.append(endless)
    for params, message in [
        ({}, "no parameters"),
        ([None], "no parameters"),
        ({"a.b": ones(1), "a": {"b": ones(1)}}, 'both named "a.b"'),
        (endless, "contain itself"),
    ]:
        with pytest.raises(ValueError, match=message):
            fo.Optimizer(params, momentum())


def cuts(backend, *slices):
    buffer = backend.put(ones(12))
    return [view(backend, buffer, lambda a, part=part: a[part]) for part in slices]


@pytest.mark.parametrize("slices", [np.s_[:, :], np.s_[:7, 6:], np.s_[:, 4:5], np.s_[::2, 1::3], np.s_[5::-1, 5:]])
def test_parameters_that_overlap_are_both_named(backend, slices):
    a, b = cuts(backend, *slices)
    with pytest.raises(ValueError, match='"a" and the parameter "b" share memory'):
        backend.optimizer({"a": a, "other": backend.put(ones(2)), "b": b}, momentum())


def test_interleaved_views_of_one_buffer_are_fine(backend):
    a, b, g = cuts(backend, *np.s_[::3, 1::3, 2::3])
    backend.optimizer([a, b], momentum()).step([g, g])
    assert_same(backend.get([a, b, g]), [ones(4) / 2, ones(4) / 2, ones(4)])


def test_a_gradient_that_overlaps_what_is_written_is_refused_even_after_good_steps(backend):
    a, b, shifted, g, h = cuts(backend, *np.s_[:3, 3:6, 4:7, 6:9, 9:])
    opt = backend.optimizer({"a": a, "b": b}, momentum(), zero_grads=True)
    for _ in range(5):
        opt.step({"a": g, "b": h})
    before = backend.get([a, b])
    for bad, message in [
        (b, 'gradient of "b" and the parameter "b"'),
        (a, 'gradient of "b" and the parameter "a"'),
        (shifted, 'gradient of "b" and the parameter "b"'),
        (g, 'gradient of "a" and the gradient of "b"'),
        (opt.state["a"]["m"], 'gradient of "b" and the optimizer\'s state'),
    ]:
        for _ in range(2):
            with pytest.raises(ValueError, match=message):
                opt.step({"a": g, "b": bad})
    assert_same((backend.get([a, b]), opt.state["a"]["step"]), (before, 5))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"zero_grads": "yes"}, TypeError, "zero_grads"),
        ({"skip_nonfinite": 1}, TypeError, "skip_nonfinite"),
        ({"state_dtype": "float16"}, ValueError, "state_dtype='float16'"),
        ({"rounding": "nearst"}, ValueError, "Did you mean 'nearest'"),
        ({"seed": 1.5}, TypeError, "seed"),
        ({"seed": -1}, ValueError, "seed"),
        ({"threads": 0}, ValueError, "threads"),
        ({"threads": True}, TypeError, "threads"),
        ({"backend": "metal"}, ValueError, "backend='metal'"),
        ({"hogwild": True, "state_dtype": "int8"}, ValueError, "int8.*hogwild"),
    ],
)
def test_a_bad_option(options, error, message):
    with pytest.raises(error, match=message):
        fo.Optimizer(ones(1), momentum(), **options)


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy])
def test_an_optimizer_is_not_copied(duplicate):
    with pytest.raises(TypeError, match="state_dict"):
        duplicate(fo.Optimizer(ones(1), momentum()))
