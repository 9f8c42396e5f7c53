"""A format for each parameter and slot."""

import pickle
import warnings

import numpy as np
import pytest
import torch
from support import Backend

import fusedopt as fo
import fusedopt.torch as ft

PATTERNS = {"*embed*/*": "float32", "*/exp_avg": "int4", "*": "int8"}
SHAPES = {"tok_embed": (64, 80), "layer/weight": (65, 67), "layer/bias": (5,)}


def arrays(seed, shapes=SHAPES):
    return {name: np.random.default_rng(seed).normal(size=shape).astype("f") for name, shape in shapes.items()}


def stepped(backend, rule, shapes=SHAPES, steps=3, **options):
    params = backend.put(arrays(0, shapes))
    opt = backend.optimizer(params, rule, **options)
    for step in range(1, steps + 1):
        opt.step(backend.put(arrays(step, shapes)))
    return backend.get(params), opt


def stored(opt, name):
    return {key: value.dtype.name for key, value in opt.state_dict()["state"][name].items() if key != "step"}


@fo.rule
def whitened(p, g, s):
    s.init(left=0.0, shape=(p.shape[0], p.shape[0]))
    s.left = 0.5 * s.left + g @ g.mT
    s.m = 0.5 * s.m + g
    return p - 1e-3 * s.left.mT @ s.m


def test_the_first_match_gives_each_slot_its_format(backend):
    params, opt = stepped(backend, fo.rules.adamw(), state_dtype=PATTERNS)
    assert stored(opt, "tok_embed") == stored(opt, "layer/bias") == {"exp_avg": "float32", "exp_avg_sq": "float32"}
    int4 = {"exp_avg:pairs", "exp_avg:units", "exp_avg:columns"}
    assert set(stored(opt, "layer/weight")) == {*int4, "exp_avg_sq", "exp_avg_sq:headers"}
    assert all(line in opt.explain() for line in ("exp_avg, int4", "exp_avg_sq, int8", "exp_avg, float32"))
    wide, _ = stepped(Backend("numpy"), fo.rules.adamw())
    np.testing.assert_array_equal(params["tok_embed"], wide["tok_embed"])
    moved, error = wide["layer/weight"] - arrays(0)["layer/weight"], params["layer/weight"] - wide["layer/weight"]
    assert 0 < np.linalg.norm(error) < 0.2 * np.linalg.norm(moved)
    oracle, _ = stepped(Backend("numpy"), fo.rules.adamw(), state_dtype=PATTERNS)
    np.testing.assert_array_equal(params["layer/weight"], oracle["layer/weight"])


def test_state_that_no_pattern_names_stays_wide_and_a_name_is_its_own_pattern():
    shapes = {"w[0]": (64, 64), "v": (64, 64)}
    patterns = {"w[0]/exp_avg": "bfloat16", "v/exp_avg": np.float64}
    _, opt = stepped(Backend("numpy"), fo.rules.adam(), shapes, state_dtype=patterns)
    assert stored(opt, "w[0]") == {"exp_avg": "bfloat16", "exp_avg_sq": "float32"}
    assert stored(opt, "v") == {"exp_avg": "float64", "exp_avg_sq": "float32"}


@pytest.mark.parametrize(("state_dtype", "tolerance"), [("bfloat16", 0.01), ("int8", 0.1), ("int4", 0.5)])
def test_state_of_its_own_shape_is_narrow_only_if_it_is_named(state_dtype, tolerance):
    shapes, host = {"w": (67, 70)}, Backend("llvm")
    wide, _ = stepped(host, whitened(), shapes)
    assert stored(stepped(host, whitened(), shapes, state_dtype={"*": state_dtype})[1], "w")["left"] == "float32"
    narrow, opt = stepped(host, whitened(), shapes, state_dtype={"*/left": state_dtype})
    assert f"left, {state_dtype}" in opt.explain() and stored(opt, "w")["m"] == "float32"
    assert opt.state["w"]["left"].shape == (67, 67)
    moved = wide["w"] - arrays(0, shapes)["w"]
    assert 0 < np.linalg.norm(narrow["w"] - wide["w"]) < tolerance * np.linalg.norm(moved)


@pytest.mark.parametrize(
    ("pattern", "advice"),
    [
        ("*/exp_avgs", "Did you mean 'exp_avg'"),
        ("*/momentum", "There are: exp_avg, exp_avg_sq"),
        ("tok_embd/*", "Did you mean 'tok_embed'"),
        ("exp_avg", "PARAMETER/SLOT"),
        ("*embed", "PARAMETER/SLOT"),
    ],
)
def test_a_pattern_that_matches_nothing_gets_a_warning(pattern, advice):
    with pytest.warns(UserWarning, match=f"in state_dtype matches no state.*{advice}"):
        fo.Optimizer(arrays(0), fo.rules.adam(), state_dtype={pattern: "int8"})


def test_a_pattern_that_an_earlier_one_hides_gets_a_warning():
    with pytest.warns(UserWarning, match="embed.* matches no state.*'\\*' takes \"tok_embed/exp_avg\".*before it"):
        fo.Optimizer(arrays(0), fo.rules.adam(), state_dtype={"*": "int8", "*embed*/*": "float32"})


@pytest.mark.parametrize(
    ("state_dtype", "options", "error", "message"),
    [
        ({"*/exp_avg": "int3"}, {}, ValueError, r"state_dtype\['\*/exp_avg'\]='int3'.*int4"),
        ({"*": {"*": "int8"}}, {}, ValueError, "is not known"),
        ({0: "int8"}, {}, TypeError, "patterns such as"),
        ({"*/exp_avg": "int4"}, {"hogwild": True}, ValueError, "int4.*hogwild"),
    ],
)
def test_bad_patterns_are_refused(state_dtype, options, error, message):
    with pytest.raises(error, match=message):
        fo.Optimizer(arrays(0), fo.rules.adam(), state_dtype=state_dtype, **options)


def test_a_checkpoint_resumes_under_the_same_patterns_and_converts_under_others(tmp_path):
    host, path = Backend("llvm"), tmp_path / "opt.safetensors"
    params, opt = stepped(host, fo.rules.adamw(), state_dtype=PATTERNS)
    opt.save(path)
    resumed, other = (fo.Optimizer(params, fo.rules.adamw(), state_dtype=own) for own in (PATTERNS, None))
    resumed.load(path)
    other.load(path)
    np.testing.assert_array_equal(other.state["layer/weight"]["exp_avg"], opt.state["layer/weight"]["exp_avg"])
    resumed.step(arrays(4))
    unbroken, _ = stepped(host, fo.rules.adamw(), steps=4, state_dtype=PATTERNS)
    for name in SHAPES:
        np.testing.assert_array_equal(params[name], unbroken[name])


def named_parameters():
    return [(name, torch.nn.Parameter(torch.from_numpy(values))) for name, values in arrays(0).items()]


def torch_step(opt, seed):
    params = (param for group in opt.param_groups for param in group["params"])
    for param, grad in zip(params, arrays(seed).values(), strict=True):
        param.grad = torch.from_numpy(grad)
    opt.step()


def test_torchs_classes_take_patterns_over_the_names_of_parameters():
    patterns = PATTERNS | {"*embed*/*": torch.float32}
    first, *rest = named_parameters()
    with warnings.catch_warnings(action="error"):
        opt = ft.AdamW([first], state_dtype=patterns)
        opt.add_param_group({"params": rest})
        for seed in (1, 2):
            torch_step(opt, seed)
        opt = pickle.loads(pickle.dumps(opt))
        torch_step(opt, 3)
    expected, _ = stepped(Backend("numpy"), fo.rules.adamw(), state_dtype=PATTERNS)
    np.testing.assert_array_equal(opt.param_groups[1]["params"][0].detach(), expected["layer/weight"])


def test_parameters_without_names_get_the_warning_once():
    opt = ft.AdamW([param for _, param in named_parameters()], state_dtype=PATTERNS)
    with pytest.warns(UserWarning, match="named_parameters") as caught:
        for seed in (1, 2):
            torch_step(opt, seed)
    assert len(caught) == 1
