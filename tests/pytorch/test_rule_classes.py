"""A class for each built-in rule, and the checkpoints of other libraries' classes of the same names."""

import inspect
import pickle

import pytest
import torch
from pytorch.twins import assert_alike, make_params, params_of, run

import fusedopt as fo
import fusedopt.torch as ft
from fusedopt.torch import catalogue

CLASSES = [getattr(ft, name) for name in ft.__all__ if hasattr(catalogue, name)]
OPTIONS = {name for name, p in inspect.signature(ft.Optimizer).parameters.items() if p.kind == p.KEYWORD_ONLY}


def test_every_rule_has_the_class_of_its_name_with_its_arguments_and_defaults():
    classes = {name.lower(): getattr(ft, name) for name in ft.__all__}
    classes["prodigyplus"] = ft.ProdigyPlusScheduleFree
    for rule in (rule for rule in (getattr(fo.rules, name) for name in fo.rules.__all__) if not rule.wraps):
        cls = classes[rule.name.replace("_", "")]
        if cls in CLASSES:
            arguments = inspect.signature(cls).parameters
            assert {
                name: p.default for name, p in arguments.items() if name not in {"params", *OPTIONS}
            } == rule.defaults
            assert arguments.keys() > OPTIONS and cls.__doc__ == rule.__doc__


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.__name__)
def test_a_class_takes_all_that_its_signature_lists_and_pickles_by_name(cls):
    defaults = {
        name: p.default for name, p in inspect.signature(cls).parameters.items() if name not in ("params", "lr")
    }
    copied = pickle.loads(pickle.dumps(cls(make_params([(4, 3)]), 0.125, **defaults)))
    assert type(copied) is cls and copied.param_groups[0]["lr"] == 0.125


def test_a_class_steps_as_its_peer_and_takes_only_the_rate_by_position():
    from pytorch_optimizer import Lion

    assert_alike(*(run(cls(make_params(), 0.1, weight_decay=0.5), 3) for cls in (ft.Lion, Lion)))
    with pytest.raises(TypeError, match="all else by keyword"):
        ft.Lion(make_params(), 0.1, (0.9, 0.99))
    assert ft.APOLLO(make_params(), rank=2).param_groups[0]["apollo.rank"] == 2


@pytest.mark.parametrize(("cls", "dtype", "key"), [(ft.AdamW8bit, "int8", "codes"), (ft.AdamW4bit, "int4", "pairs")])
def test_the_narrow_classes_are_adamw_with_that_state(cls, dtype, key):
    shapes = [(64, 128)]
    ours, plain = run(cls(make_params(shapes), 0.1), 2), run(ft.AdamW(make_params(shapes), 0.1, state_dtype=dtype), 2)
    assert torch.equal(*params_of(ours), *params_of(plain)) and isinstance(ours, torch.optim.AdamW)
    copied = pickle.loads(pickle.dumps(ours))
    assert type(copied) is cls and f"exp_avg:{key}" in copied.state_dict()["state"][0]
    assert inspect.signature(cls).parameters["state_dtype"].default == dtype
    assert "grad_norm" not in run(cls(ft.AdamW(make_params(shapes), max_grad_norm=1.0).param_groups), 1).report


def saved_by(path, **settings):
    module, _, name = path.rpartition(".")
    optimizer = getattr(__import__(module), name)(make_params([(4, 3)]), **settings)
    getattr(optimizer, "train", int)()
    return run(optimizer, 1).state_dict()


def with_state(**state):
    """For libraries that need a GPU or a compiler: the keys that they are known to save."""
    return {"state": {0: state}, "param_groups": [{"params": [0], "lr": 0.1, "betas": (0.9, 0.999)}]}


def torchaos():
    narrow = type("OptimState8bit", (torch.Tensor,), {"__module__": "torchao.optim.subclass_8bit"})
    moment = torch.ones(4, 3).as_subclass(narrow)
    return with_state(step=torch.ones(()), exp_avg=moment, exp_avg_sq=moment)


FOREIGN = {
    "schedulefree": lambda: saved_by("schedulefree.SGDScheduleFree"),
    "pytorch_optimizer": lambda: saved_by("pytorch_optimizer.AdaBelief"),
    "prodigyopt": lambda: saved_by("prodigyopt.Prodigy"),
    "prodigy-plus": lambda: saved_by("prodigyplus.ProdigyPlusScheduleFree"),
    "Transformers": lambda: saved_by("transformers.Adafactor"),
    "bitsandbytes": lambda: with_state(step=1, state1=torch.ones(4, 3), state2=torch.ones(4, 3)),
    "bitsandbytes'": lambda: with_state(step=1, __bnb_optimizer_quant_state__={"state1": torch.ones(4, 3)}),
    "torchao": torchaos,
    "HeavyBall": lambda: with_state(exp_avg_0=torch.ones(4, 3)) | {"heavyball": {}},
    "DeepSpeed": lambda: {"base_optimizer_state": {}, "zero_stage": 2},
    "Lightning": lambda: {"state_dict": {}, "optimizer_states": []},
}


@pytest.mark.parametrize("whose", FOREIGN)
def test_another_librarys_checkpoint_is_refused_by_name(whose):
    saved = FOREIGN[whose]()
    for cls in (ft.AdamW, ft.SGD, ft.ScheduleFreeSGD):
        optimizer = cls(make_params([(4, 3)]), 0.375)
        with pytest.raises(ValueError, match=f"seems to be {whose}"):
            optimizer.load_state_dict(saved)
        assert not optimizer.state and optimizer.param_groups[0]["lr"] == 0.375


def test_a_dict_around_a_checkpoint_is_refused_with_its_keys():
    optimizer = ft.AdamW(make_params())
    with pytest.raises(ValueError, match="Its keys are: 'model', 'optimizer'"):
        optimizer.load_state_dict({"model": {}, "optimizer": optimizer.state_dict()})


@pytest.mark.parametrize("cls", [ft.AdamW, ft.Lion])
def test_our_own_checkpoint_loads_though_a_group_has_another_librarys_key(cls):
    first, second = (cls([{"params": make_params(), "weight_decouple": True}]) for _ in range(2))
    second.load_state_dict(run(first, 1).state_dict())
    assert second.state[params_of(second)[0]]["step"] == 1
