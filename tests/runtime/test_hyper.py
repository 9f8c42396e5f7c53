"""Groups, and hyperparameters of every kind."""

import fractions

import numpy as np
import pytest
from ml_dtypes import bfloat16
from runtime.common import HOST, Run, assert_same, floats, momentum, ones, overwrite, whole_numbers

import fusedopt as fo


@fo.rule
def shown(p, g, s, *, x=1.0):
    """The parameter shows the hyperparameter."""
    return g * (x[0] * 10 + x[1] if isinstance(x, tuple) else x)


def model():
    return {"encoder": {"weight": ones(2, 2), "bias": ones(2)}, "head": {"weight": ones(3), "bias": ones(1)}}


def firsts(run):
    return [array.flat[0] for layer in run.params.values() for array in layer.values()]


def test_the_first_pattern_that_matches_wins(backend):
    run = Run(backend, model(), {"head.bias": shown(x=2), "*.bias": shown(x=3), "*": momentum()})
    run.step(model())
    assert firsts(run) == [0.5, 3, 0.5, 2]
    assert list(run.opt.groups) == ["head.bias", "*.bias", "*"]


def test_a_pattern_that_an_earlier_one_hides_gets_no_tensor():
    run = Run(HOST, model(), {"*": shown(x={"*": 2, "head.*": 3}), "*.bias": momentum()})
    run.step(model())
    assert firsts(run) == [2] * 4


def test_a_name_with_brackets_matches_itself():
    run = Run(HOST, {"h[0]": ones(1), "h0": ones(1)}, {"h[0]": shown(x=2), "*": shown(x=3)})
    run.step(run.params)
    assert run.params == {"h[0]": 2, "h0": 3}


@pytest.mark.parametrize(
    ("rules", "error", "message"),
    [
        ({"*.bais": shown(), "*": shown()}, ValueError, r"'\*.bais' in the rules matches no parameter"),
        ({"*.Bias": shown(), "*": shown()}, ValueError, "matches no parameter"),
        ({"*.bias": shown()}, ValueError, 'no pattern in the rules matches "encoder.weight"'),
        ({}, ValueError, "no pattern"),
        ({0: shown()}, TypeError, "patterns"),
        ({"*": None}, TypeError, "expected a rule"),
        (shown(x={"decoder.*": 1, "*": 2}), ValueError, r"'decoder.\*' in x matches no parameter"),
        (shown(x={"*.bias": 1}), ValueError, 'x has no value for "encoder.weight"'),
        (shown(x=ones(2, 2)), ValueError, r'x for "encoder.bias" has shape \(2, 2\) but the parameter has \(2,\)'),
        ({"*.bias": momentum(lr=-1), "*": momentum()}, ValueError, "lr must not be negative, but is -1"),
    ],
)
def test_bad_groups_are_refused_at_once(rules, error, message):
    with pytest.raises(error, match=message):
        fo.Optimizer(model(), rules)


def test_hyper_sets_every_group_and_groups_sets_one(backend):
    run = Run(backend, model(), {"*.bias": shown(x=2), "head.*": shown(x=3), "*": momentum(lr=0)})
    hyper, groups = run.opt.hyper, run.opt.groups
    assert dict(hyper) == {"x": {"*.bias": 2, "head.*": 3}, "lr": 0, "beta": 0.5}
    run.step(model())
    before = fo.cache_info().compiles
    hyper["x"] = 5
    groups["head.*"]["x"] *= 2
    run.step(model())
    assert firsts(run) == [1, 5, 10, 5]
    run.step(model(), x=7)
    assert firsts(run) == [1, 7, 7, 7]
    run.step(model())
    assert firsts(run) == [1, 5, 10, 5]
    assert fo.cache_info().compiles == before
    assert ("x" in hyper, "x" in groups["*"], hyper.get("y")) == (True, False, None)


def test_unknown_names_are_refused_and_an_update_is_all_or_nothing():
    run = Run(HOST, model(), {"*.bias": shown(), "*": momentum()})
    opt = run.opt
    for call, message in [
        (lambda: opt.hyper["bta"], "Did you mean 'beta'"),
        (lambda: opt.hyper.update(lr=9.0, bta=0.1), "Did you mean 'beta'"),
        (lambda: opt.hyper.update(lr=9.0, beta=np.nan), "beta is NaN"),
        (lambda: opt.groups["*.bias"].update(lr=9.0), "no hyperparameter 'lr'"),
        (lambda: opt.groups["bias"], r"Did you mean '\*.bias'"),
        (lambda: run.step(model(), lr=9.0, rate=1.0), "no hyperparameter 'rate'"),
    ]:
        with run.refuses(ValueError, message):
            call()
    with pytest.raises(TypeError, match="cannot be removed"):
        del opt.hyper["lr"]
    run.step(model())
    assert (opt.hyper["lr"], firsts(run)) == (0.5, [0.5, 1, 0.5, 1])


def test_a_range_check_in_the_last_group_comes_before_any_write(backend):
    run = Run(backend, model(), {"encoder.*": momentum(), "*": momentum()}, zero_grads=True)
    run.step(model())
    grads = run.put(model())
    for bad in (-2.0, lambda _: -2.0, {"head.bias": -2.0, "*": 1.0}):
        run.opt.groups["*"]["lr"] = bad
        with run.refuses(ValueError, "lr must not be negative, but is -2"):
            run.opt.step(grads)
    run.opt.step(grads, lr=0.5)
    assert firsts(run) == [-0.25] * 4


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (np.nan, ValueError, "lr is NaN"),
        (np.float32("nan"), ValueError, "lr is NaN"),
        ("0.1", ValueError, "lr of momentum must be a number, not '0.1'"),
        (None, ValueError, "lr of momentum must be a number"),
        ((0.1, 0.2), ValueError, "lr of momentum must be a number"),
        (1j, TypeError, "lr cannot be of type complex"),
        (np.complex64(1j), TypeError, "lr cannot be of type complex"),
        ({0.1}, TypeError, "lr cannot be of type set"),
        (lambda _: np.nan, ValueError, "lr is NaN"),
        (lambda _: None, TypeError, "the schedule of lr returned NoneType"),
        (lambda _: ones(3), TypeError, "the schedule of lr returned ndarray"),
        (lambda _: 1 / 0, ZeroDivisionError, "division"),
        (ones(4), ValueError, 'lr for "0" has shape'),
        (np.array(["a", "b", "c"]), TypeError, 'lr for "0" has dtype'),
    ],
)
def test_a_bad_value_changes_nothing(value, error, message):
    run = Run(HOST, ones(3), momentum())
    run.step(ones(3))
    with run.refuses(error, message):
        run.step(ones(3), lr=value)
    run.step(ones(3))
    assert_same(run.params, ones(3) * -0.25)


def test_numbers_of_any_type_and_sequences_of_them_never_compile():
    run = Run(HOST, ones(1), shown())
    run.step(ones(1), x=(1, 1))
    run.step(ones(1))
    before = fo.cache_info().compiles
    numbers = [0, 1, 2, -0.0, np.inf, np.int64(3), np.float16(4), bfloat16(5), fractions.Fraction(1, 4), np.array(6.0)]
    for value, expected in [*zip(numbers, numbers, strict=True), ((2, 3.0), 23), ([4, np.float32(5)], 45)]:
        run.step(ones(1), x=value)
        assert run.params.tobytes() == floats(expected).tobytes()
    assert fo.cache_info().compiles == before


def test_bools_strings_and_none_are_static():
    @fo.rule
    def choosing(p, g, s, *, mode=None):
        if mode is None or isinstance(mode, bool | str):
            return {None: 1, True: 2, False: 3, "a": 4, "b": 5}[mode]
        return 100 * mode

    run = Run(HOST, ones(1), choosing())
    for mode, expected in [(None, 1), (True, 2), (1, 100), (False, 3), (0, 0), (np.True_, 2), ("a", 4), ("b", 5)] * 2:
        run.step(ones(1), mode=mode)
        assert run.params == expected


def test_a_schedule_is_asked_once_a_step_for_the_number_of_unskipped_steps(backend):
    asked = []

    def schedule(steps):
        asked.append(steps)
        return 10 + steps

    run = Run(backend, [ones(1), ones(2)], {"0": shown(x=schedule), "1": shown(x=schedule)}, skip_nonfinite=True)
    asked.clear()
    for grads in ([ones(1), ones(2)], [ones(1), None], [floats(np.inf), None], [ones(1), ones(2)]):
        run.step(grads)
    assert asked == [0, 1, 2, 2]
    assert {type(steps) for steps in asked} == {int}
    assert_same(run.params, [floats(12), floats(12, 12)])


def test_schedules_may_stand_in_tuples_and_dicts_and_give_tuples_or_0d_arrays():
    values = {"0": (lambda t: t, 1), "1": lambda t: (t, t), "2": lambda t: np.array(t / 2), "*": 7}
    run = Run(HOST, list(ones(4, 1)), shown(x=values))
    run.step(list(ones(4, 1)), times=4)
    assert run.params == [31, 33, 1.5, 7]


def test_each_tensor_may_have_its_own_value(backend):
    run = Run(backend, model(), shown(x={"head": {"bias": 2}, "*.bias": 3, "encoder.weight": 4, "*": 5}))
    run.step(model())
    assert firsts(run) == [4, 3, 5, 2]
    before = fo.cache_info().compiles
    for x, expected in [({"head.*": 6, "*": 7}, [7, 7, 6, 6]), ({"*.bias": 6, "*": 7}, [7, 6, 7, 6]), (8, [8] * 4)]:
        run.step(model(), x=x)
        assert firsts(run) == expected
    run.step(model())
    assert (firsts(run), fo.cache_info().compiles) == ([4, 3, 5, 2], before)


def test_an_array_is_an_input_that_is_held_by_reference_and_never_saved(backend):
    mask = backend.put(floats(1, 0, 2))
    run = Run(backend, {"a": ones(3), "b": ones(3)}, shown(x={"a": mask, "b": 4}))
    grads = {"a": ones(3) * 2, "b": ones(3)}
    run.step(grads, times=4)
    assert_same(run.params, {"a": floats(2, 0, 4), "b": ones(3) * 4})
    overwrite(mask, [3, 2, 1])
    run.step(grads)
    assert_same(run.params["a"], floats(6, 4, 2))
    run.step(grads, x={"a": 5, "b": mask})
    assert_same(run.params, {"a": ones(3) * 10, "b": floats(3, 2, 1)})
    run.opt.hyper["x"] = backend.put(floats(7, 8, 9))
    run.opt.load_state_dict(Run(backend, grads, shown(x=mask)).opt.state_dict())
    run.step(grads)
    assert_same(run.params["b"], floats(7, 8, 9))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int64, np.float16, bfloat16, np.float64])
def test_an_input_may_have_any_real_dtype_and_layout(dtype):
    x = whole_numbers((19, 3)).astype(dtype).T
    x[0] = 0
    run = Run(HOST, [ones(3, 19)], shown(x=[x]))
    run.step([ones(3, 19)])
    assert_same(run.params, [x])


def test_boolean_and_integer_inputs_on_every_back_end(backend):
    rule = fo.rule(lambda p, g, s, *, keep, level: fo.where(~keep | (level < -6), level, g))
    keep, level = whole_numbers(37) > 0, whole_numbers(37, seed=1, dtype=np.int16)
    run = Run(backend, ones(37), rule(keep=backend.put(keep), level=backend.put(level)))
    run.step(ones(37) / 2)
    assert_same(run.params, np.where(~keep | (level < -6), level, 0.5))


def test_a_range_check_lets_an_array_through_but_a_real_branch_on_one_is_refused():
    run = Run(HOST, ones(2), momentum(lr=floats(1, 2)))
    run.step(ones(2))
    assert_same(run.params, floats(0, -1))
    with pytest.raises(fo.RuleError, match=r"fo\.where"):
        fo.Optimizer(ones(2), fo.rule(lambda p, g, s, *, x: p if x else g)(x=ones(2)))


def test_an_input_must_not_overlap_what_is_written_or_change_shape():
    run, mask = Run(HOST, ones(4), shown()), ones(4)
    with run.refuses(ValueError, 'the parameter "0" and x for "0" share memory'):
        run.step(ones(4), x=run.live[::-1])
    run.opt.hyper["x"] = mask
    run.step(ones(4), times=5)
    mask.resize(2, refcheck=False)
    with run.refuses(ValueError, 'x for "0" has shape'):
        run.step(ones(4))


def test_an_edit_in_place_that_would_be_missed_is_an_error():
    opt = fo.Optimizer(model(), {"*.bias": shown(x={"*": 1}), "*": shown(x=[1, 2])})
    for hyper, key in [(opt.groups["*.bias"], "*"), (opt.groups["*"], 0), (opt.hyper, "*")]:
        with pytest.raises(TypeError):
            hyper["x"][key] = 5


@pytest.mark.parametrize("later", [False, True])
def test_an_edit_of_a_given_dict_or_list_reaches_neither_steps_nor_checkpoints(later):
    given = {"layer": {"a": [1, 2]}}
    run = Run(HOST, {"layer": {"a": ones(1)}}, shown() if later else shown(x=given))
    if later:
        run.opt.hyper["x"] = given
    given["layer"]["a"][0] = 7
    with pytest.raises(TypeError):
        run.opt.hyper["x"]["layer"]["a"] = 5
    assert run.opt.hyper["x"] == {"layer": {"a": (1, 2)}}
    for _ in range(2):
        run.step({"layer": {"a": ones(1)}})
        assert run.params["layer"]["a"] == 12
        run.opt.load_state_dict(run.opt.state_dict())


def test_hyper_tells_whether_groups_share_a_tree_of_arrays():
    opt = fo.Optimizer([ones(2), ones(2)], {"0": shown(), "1": shown()})
    opt.hyper["x"] = arrays = (ones(2), ones(2))
    assert opt.hyper["x"][1] is arrays[1]
    opt.groups["1"]["x"] = (ones(2), ones(2))
    assert list(opt.hyper["x"]) == ["0", "1"]


def test_a_value_that_contains_itself_is_refused():
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match="x is more than 100 levels deep"):
        fo.Optimizer(ones(1), shown(x=endless))


def test_a_0d_array_beside_the_parameters_is_a_rate_or_a_scale(backend):
    rate, scale = backend.put([np.array(3, np.float32), np.array(2, np.float32)])
    run = Run(backend, ones(2), momentum(lr=rate))
    run.step(ones(2) * 4, grad_scale=scale)
    assert_same(run.params, floats(-5, -5))


def test_an_input_is_not_taken_for_the_output_of_earlier_updates(backend):
    run = Run(backend, ones(3), momentum(beta=0))
    grad = run.put(floats(1, 2, 3))
    run.opt.updates(grad)
    run.opt.step(grad, lr=grad)
    assert_same(run.params, floats(0, -3, -8))


def test_tensors_are_told_apart_by_values_that_python_calls_equal():
    @fo.rule
    def telling(p, g, s, *, x):
        return 7 if x is True else fo.copysign(g, x)

    run = Run(HOST, [ones(1)] * 4, telling(x={"0": 0.0, "1": -0.0, "2": True, "3": 1.0}))
    run.step([ones(1)] * 4)
    assert [p[0] for p in run.params] == [1, -1, 7, 1]


def test_a_new_number_leaves_the_other_hyperparameters_as_they_are():
    @fo.rule
    def scaled(p, g, s, *, pair=(1.0, 2.0), lr=1.0, boost=1.0, last=1.0):
        return p - lr * boost * last * (pair[0] + pair[1]) * g

    params = {name: np.zeros(1) for name in "abc"}
    opt = fo.Optimizer(params, {"c": scaled(lr=lambda t: 5.0), "*": scaled(boost={"a": 2.0, "b": 3.0})})
    grads = {name: np.ones(1) for name in params}
    opt.hyper["last"] = 7.0
    opt.step(grads, last=0.5)
    opt.groups["*"]["lr"] = 10.0
    opt.step(grads)
    assert [-p[0] for p in params.values()] == [3 * 2 * 70.5, 3 * 3 * 70.5, 3 * 5 * 7.5]
    with pytest.raises(ValueError, match="last is NaN"):
        opt.hyper["last"] = float("nan")
    assert opt.hyper["last"] == 7.0
