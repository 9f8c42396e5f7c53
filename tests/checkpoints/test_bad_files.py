"""What cannot be loaded gets a ValueError with the file and the cause, and the optimizer is as it was."""

import json
import os
import pickle
import re
import struct

import numpy as np
import pytest
from checkpoints.common import NUMPY, Run, assert_same_bits, assert_same_run, every_extent, noisy, normal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import fusedopt as fo

SHAPES = {"first": (2, 3), "last": (4, 3)}


def saver(shapes=SHAPES, rule=noisy, **options):
    return Run(NUMPY, normal(shapes), rule, seed=9, **options).steps(5, 6, 7).opt


def assert_refused(load, *phrases, backend=NUMPY, shapes=SHAPES, rule=None):
    run, twin = (Run(backend, normal(shapes), rule or noisy(lr=0.5)).steps(0) for _ in range(2))
    with pytest.raises(ValueError, match=r"The optimizer is as it was\.$") as refusal:
        load(run.opt)
    assert all(phrase in str(refusal.value) for phrase in phrases), refusal.value
    assert_same_bits(run.opt.state_dict(), twin.opt.state_dict())
    assert_same_run(run.steps(1), twin.steps(1))


def assert_file_refused(path, *phrases, **how):
    assert_refused(lambda opt: opt.load(path), f'"{path}"', *phrases, **how)


def rewrite(path, *, tensors=None, metadata=None):
    """A value of None removes its key."""
    with safe_open(path, "numpy") as file:
        parts = [load_file(path) | (tensors or {}), file.metadata() | (metadata or {})]
    tensors, metadata = ({key: value for key, value in part.items() if value is not None} for part in parts)
    save_file(tensors, path, metadata)


@pytest.mark.parametrize("length", [0, 5, 8, 100, -50, -1])
def test_a_truncated_file(path, length):
    saver().save(path)
    path.write_bytes(path.read_bytes()[:length])
    assert_file_refused(path, "cut short")


@pytest.mark.parametrize(
    "content",
    [b"not a checkpoint at all", b"PK\3\4" + bytes(99), bytes(999), struct.pack("<Q", 2**63) + b"{}"],
    ids=["text", "zip", "zeros", "endless header"],
)
def test_a_file_that_is_not_safetensors(path, content):
    path.write_bytes(content)
    assert_file_refused(path, "not a safetensors file")


def test_a_pickle_is_not_run(path, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path.write_bytes(pickle.dumps(Marker()))
    assert_file_refused(path, "not a safetensors file")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_a_file_of_weights(path, metadata):
    save_file(normal(SHAPES), path, metadata)
    assert_file_refused(path, "Does it hold weights?")


def test_a_newer_format_whatever_else_it_has_changed(path):
    save_file({}, path, {"fusedopt.format": "4"})
    assert_file_refused(path, "format 4", "Upgrade")


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"first": (2, 3)}, 'nothing for the parameter "last"'),
        (SHAPES | {"more": (1,)}, 'state for "more"'),
        (SHAPES | {"last": (3, 4)}, '"last" had shape (3, 4) there, but has (4, 3)'),
    ],
)
def test_other_tensors_or_shapes(path, shapes, cause):
    saver(shapes).save(path)
    assert_file_refused(path, cause)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (fo.rules.adamw(), '"first" was stepped by adamw there, but is by noisy'),
        (fo.rules.ema(noisy()), '"first" was stepped by ema(noisy)'),
        ({"last": fo.rules.sgd(), "*": noisy()}, '"last" was stepped by sgd'),
        ({"last": noisy(), "*": noisy()}, "\"last\" was in the group 'last'"),
    ],
)
def test_another_rule_or_other_groups(path, rule, cause):
    saver(rule=rule).save(path)
    assert_file_refused(path, cause)


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda s: s.init(m=0.0), "\"first\" had the state ['m'] there, but the rule keeps ['m', 'v']"),
        (lambda s: s.init(m=0.0, v=0.0, w=0.0), "\"first\" had the state ['m', 'v', 'w']"),
        (lambda s: s.init(m=0.0, v=0.0, per="row"), "'m' of \"first\" had another extent"),
    ],
)
def test_a_rule_of_the_same_name_with_other_state(path, declare, cause):
    @fo.rule
    def noisy(p, g, s):
        declare(s)
        return p

    saver(rule=noisy).save(path)
    assert_file_refused(path, cause)


def test_a_rule_of_the_same_name_with_other_hyperparameters(path):
    @fo.rule
    def noisy(p, g, s, *, gain=1.0):
        return p

    saver(rule=noisy).save(path)
    assert_file_refused(path, "'gain', which noisy does not take")


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"last/v": None}, "'v' of \"last\" is missing"),
        ({"last/v": np.zeros(3, np.float32)}, "'v' of \"last\" has shape (3,), but must have (4, 3)"),
        ({"last/v": np.zeros((4, 3), np.int32)}, "'v' of \"last\" is I32"),
        ({"last/v": np.zeros((4, 3), np.uint8)}, "'v' of \"last\" is uint8"),
        ({"last/v": np.zeros((4, 3), np.uint8), "last/v:headers": np.zeros(0, np.uint8)}, "must have (1,)"),
        ({"last/w": np.zeros((4, 3), np.float32)}, "'w', which is not among its slots"),
        ({"last/step": np.zeros((), np.float32)}, "\"last\" has a damaged 'step'"),
        ({"stray": np.zeros(1, np.float32)}, "not a parameter here"),
    ],
)
def test_arrays_that_are_not_what_the_metadata_says(path, tensors, cause):
    saver().save(path)
    rewrite(path, tensors=tensors)
    assert_file_refused(path, cause)


@pytest.mark.parametrize("text", [None, "", "[]", "null", "[" * 100_000], ids=["gone", "empty", "list", "null", "deep"])
@pytest.mark.parametrize("part", ["tensors", "checksums"])
def test_damaged_metadata(path, part, text):
    saver().save(path)
    rewrite(path, metadata={f"fusedopt.{part}": text})
    assert_file_refused(path, "damaged")


def test_damage_that_shows_only_as_the_last_array_is_read(backend, path):
    """As when a copy into a file of the full length has stopped early."""
    saver().save(path)
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    assert_file_refused(path, '"last/v" does not match its checksum', backend=backend)


def test_no_changed_byte_loads(path):
    saver({"w": (2,)}).save(path)
    whole, opt = path.read_bytes(), saver({"w": (2,)})
    for position in range(len(whole)):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        with pytest.raises(ValueError, match=re.escape(str(path))):
            opt.load(path)


def test_metadata_that_others_add_is_ignored(path):
    saver().save(path)
    rewrite(path, metadata={"epoch": json.dumps(3)})
    opt = fo.Optimizer(normal(SHAPES), noisy())
    opt.load(path)
    assert_same_bits(opt.state_dict(), saver().state_dict())


def test_what_is_not_a_file_gets_an_os_error(path, tmp_path):
    opt = saver()
    with pytest.raises(FileNotFoundError, match=path.name):
        opt.load(path)
    with pytest.raises(IsADirectoryError):
        opt.load(tmp_path)
    os.mkfifo(path)
    with pytest.raises(OSError, match="Not a regular file"):
        opt.load(path)


@pytest.mark.parametrize("saved", [None, [], {}, {"state": {}, "param_groups": []}], ids=str)
def test_what_is_not_a_state_dict(saved):
    assert_refused(lambda opt: opt.load_state_dict(saved), "does not come from a fusedopt optimizer")


def changed(saved, keys, value):
    *above, last = keys
    part = saved
    for key in above:
        part = part[key]
    part[last] = value
    return saved


@pytest.mark.parametrize(
    ("keys", "value", "cause"),
    [
        ("format", 0, "format 0"),
        ("seed", -1, "'seed' of -1"),
        ("steps", 2**63, "'steps' of"),
        ("state last step", 1.5, "\"last\" has a damaged 'step'"),
        ("state last step", True, "'step' of True"),
        ("state last v", [1.0], "is list, not an array"),
        ("tensors last slots v per", [2], "which this tensor does not have"),
        ("tensors last slots rounding.master", {"per": "tensor"}, "one value for each element"),
        ("groups * hyper lr", float("nan"), "lr is NaN"),
        ("groups * hyper lr", 10**400, "do not suit the rule"),
        ("groups * hyper lr", print, "not a plain value"),
        ("groups * hyper betas", (0.9,), "betas of noisy must be 2 values"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_state_dict_with_a_bad_value(keys, value, cause):
    saved = changed(saver().state_dict(), keys.split(), value)
    assert_refused(lambda opt: opt.load_state_dict(saved), "this state_dict", cause)


def test_a_hyperparameter_out_of_range():
    saved = changed(saver(rule=fo.rules.adam).state_dict(), ["groups", "*", "hyper", "lr"], -1.0)
    assert_refused(lambda opt: opt.load_state_dict(saved), "do not suit the rule", "lr", rule=fo.rules.adam)


def test_shared_state_that_differs_between_tensors():
    saved = changed(saver(rule=every_extent).state_dict(), ["state", "last", "shared"], np.array(0.5))
    assert_refused(lambda opt: opt.load_state_dict(saved), "share the state 'shared'", rule=every_extent)


def places(part, above=()):
    for key, value in part.items():
        yield (*above, key)
        yield from places(value, (*above, key)) if isinstance(value, dict) else ()


@pytest.mark.parametrize("junk", [None, "x", -1, [[]], {"x": {}}, np.zeros((2, 2))], ids=repr)
def test_junk_in_any_place_is_refused_or_harmless(junk):
    source = saver({"w": (2, 3)})
    opt, good = saver({"w": (2, 3)}), pickle.dumps(source.state_dict())
    for keys in places(source.state_dict()):
        try:
            opt.load_state_dict(changed(pickle.loads(good), keys, junk))
        except ValueError as error:
            assert str(error).startswith("cannot load"), keys
        else:
            assert keys[-1] in ("lr", "next") or (keys[-1], junk) == ("state_dtype", None), keys
            assert_same_bits(opt.state_dict()["state"], source.state_dict()["state"])
            opt.load_state_dict(pickle.loads(good))
