"""Getting a rule into a trainer: hyperparameters by name, a class, values for one step, patterns and `diagnose`."""

import copy
import inspect
import pickle
import warnings

import pytest
import torch

import fusedopt as fo
import fusedopt.torch as ft

DECAYED = fo.rules.decoupled_decay(fo.rules.classical_momentum(lr=0.5, momentum=0.0), weight_decay=0.25)
Lion = ft.as_class(fo.rules.lion)


class MyLion(Lion):
    pass


def ones(*shape, dtype=torch.float32):
    param = torch.nn.Parameter(torch.ones(shape or 3, dtype=dtype))
    param.grad = torch.ones_like(param)
    return param


def stepped(optimizer, **hyper):
    optimizer.step(**hyper)
    return [param[0].item() for group in optimizer.param_groups for param in group["params"]]


@pytest.mark.parametrize(
    ("keywords", "weight"),
    [
        ({}, 0.375),
        ({"lr": 1.0}, -0.25),
        ({"weight_decay": 1.0}, 0.0),
        ({"decoupled_decay.weight_decay": 0.0, "weight_decay": 1.0}, 0.5),
    ],
)
def test_a_name_means_the_same_as_a_keyword_in_a_group_in_a_class_and_for_one_step(keywords, weight):
    assert stepped(ft.Optimizer([ones()], DECAYED, **keywords)) == [weight]
    assert stepped(ft.as_class(DECAYED)([ones()], **keywords)) == [weight]
    assert stepped(ft.Optimizer([ones()], DECAYED), **keywords) == [weight]
    grouped = ft.Optimizer([{"params": [ones()], **keywords}], DECAYED)
    assert stepped(grouped) == [weight] and "weight_decay" not in grouped.param_groups[0]


def test_a_keyword_gives_a_hyperparameter_that_has_no_default():
    rule = fo.rule(lambda p, g, s, *, lr: p - lr * g)
    assert stepped(ft.as_class(rule)([ones()], lr=2.0)) == [-1]
    with pytest.raises(TypeError, match="needs a value for 'lr'"):
        ft.Optimizer([ones()], rule)


def test_an_unknown_or_ambiguous_keyword_is_refused():
    with pytest.raises(TypeError, match="Did you mean 'lr'"):
        Lion([ones()], lrr=0.1)
    with pytest.raises(TypeError, match=r"'ema\.decay' or 'ema_2\.decay'"):
        ft.Optimizer([ones()], fo.rules.ema(fo.rules.ema(fo.rules.sgd())), decay=0.5)


def test_a_load_reinterprets_nothing():
    optimizer = ft.Optimizer([ones()], DECAYED)
    saved = optimizer.state_dict()
    saved["param_groups"][0]["weight_decay"] = 1.0
    optimizer.load_state_dict(saved)
    assert stepped(optimizer) == [0.375]


@pytest.mark.parametrize("key", ["weight_decy", "wieght_decay", "weight-decay", "lrs", "beta"])
def test_a_key_one_letter_from_a_hyperparameter_gets_a_warning(key):
    with pytest.warns(UserWarning, match=f"'{key}' is ignored.*Did you mean"):
        ft.AdamW([{"params": [ones()], key: 0.0}])


def test_a_weight_decay_that_the_rule_lacks_gets_a_warning_and_the_users_own_keys_none():
    with pytest.warns(UserWarning, match="decoupled_decay"):
        ft.Optimizer([{"params": [ones()], "weight_decay": 0.1}], fo.rules.rprop)
    with warnings.catch_warnings(action="error"):
        ft.Optimizer([{"params": [ones()], "weight_decay": 0.0, "name": "head", "lr_scale": 2}], fo.rules.rprop)


def test_values_for_one_step_do_not_stay():
    optimizer = ft.SGD([ones()], lr=0.25)
    assert [stepped(optimizer, lr=torch.tensor(1.0)), stepped(optimizer)] == [[0], [-0.25]]
    with pytest.raises(ValueError, match="Did you mean 'lr'"):
        optimizer.step(lrr=1.0)
    assert optimizer.param_groups[0]["lr"] == 0.25 and stepped(optimizer) == [-0.5]


@pytest.mark.parametrize("by_name", [False, True])
def test_an_input_for_each_element_is_a_dict_by_parameter_or_by_name(by_name):
    named = {"a": ones(), "b": ones(2), "idle": torch.nn.Parameter(torch.ones(2))}
    optimizer = ft.Optimizer(named.items(), fo.rules.sgd)
    rates = {"a": torch.tensor([1.0, 2.0, 3.0]), "b": torch.tensor([0.0, 4.0])}
    optimizer.step(lr=rates if by_name else {named[name]: rate for name, rate in rates.items()})
    for wrong, message in [({named["a"]: 1.0}, 'no value for "b"'), ({ones(): 1.0}, "not a parameter of this")]:
        with pytest.raises(ValueError, match=message):
            optimizer.step(lr=wrong)
    assert [param.tolist() for param in named.values()] == [[0, -1, -2], [1, -3], [1, 1]]


@pytest.mark.parametrize("cls", [Lion, MyLion, ft.as_class(DECAYED)])
def test_a_class_and_its_instances_pickle(cls):
    optimizer = cls([ones()], lr=0.125, max_grad_norm=1.0)
    optimizer.step()
    assert issubclass(cls, ft.Optimizer) and pickle.loads(pickle.dumps(cls)) is cls
    twins = [optimizer, pickle.loads(pickle.dumps(optimizer)), copy.deepcopy(optimizer)]
    for twin in twins:
        twin.param_groups[0]["params"][0].grad = -torch.ones(3)
    assert {type(twin) for twin in twins} == {cls} and len({stepped(twin)[0] for twin in twins}) == 1


def test_a_class_loads_where_it_was_never_made_and_shows_its_arguments():
    function, (rule, _) = pickle.dispatch_table[type(Lion)](Lion)
    assert stepped(function(rule, "elsewhere")([ones()], lr=0.5)) == [0.5]
    arguments = inspect.signature(ft.as_class(DECAYED)).parameters
    assert (arguments["lr"].default, arguments["weight_decay"].default, arguments["seed"].default) == (0.5, 0.25, 0)


@pytest.mark.parametrize("name", ["lr", "weight_decay"])
def test_patterns_under_trainer_say_how_to_get_names_and_then_work(name, tmp_path):
    from transformers import Trainer, TrainingArguments

    def optimizer(**more):
        keywords = {"lr": 0.5, name: {"*.bias": 0.0, "*": 1.0}, **more}
        arguments = TrainingArguments(tmp_path, use_cpu=True, report_to=[])
        return Trainer(model, arguments, optimizer_cls_and_kwargs=(ft.as_class(DECAYED), keywords)).create_optimizer()

    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r'"params": model.named_parameters\(\)'):
        optimizer()
    model[0].weight, model[0].bias = ones(1), ones(1)
    assert stepped(optimizer(params=model.named_parameters())) == ([-0.25, 1] if name == "lr" else [0, 0.5])


def test_patterns_that_every_group_overrides_get_a_warning():
    with pytest.warns(UserWarning, match="apply to nothing"):
        Lion([{"params": [("a.bias", ones())], "weight_decay": 0.0}], weight_decay={"*.bias": 0.1})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_diagnose_finds_the_line_from_loaded_state_and_changes_nothing(dtype):
    @fo.rule
    def fragile(p, g, s):
        s.total += g
        return p - g / s.total

    first, param = ft.Optimizer([("w", ones(dtype=dtype))], fragile), ones(dtype=dtype)
    first.param_groups[0]["params"][0].grad *= 1 + 1j if dtype.is_complex else 1
    first.step()
    optimizer = ft.Optimizer([("w", param)], fragile)
    optimizer.load_state_dict(first.state_dict())
    assert optimizer.diagnose().ok
    param.grad[1] = -1
    found = optimizer.diagnose()
    assert not found.ok and "return p - g / s.total" in found and '"w" at [1' in found
    assert (param == 1).all() and optimizer.state[param]["step"] == 1


def test_diagnose_takes_sparse_gradients_and_names_a_parameter_that_gets_none():
    table, weight = torch.nn.Embedding(9, 2, sparse=True), ones(4)
    frozen = torch.nn.Parameter(torch.ones(2), requires_grad=False)
    optimizer = ft.SGD([("table", table.weight), ("frozen", frozen), ("part", weight.detach()[:2])], lr=0.1)
    (table(torch.tensor([7])) * torch.tensor([1, torch.nan])).sum().backward()
    found = optimizer.diagnose()
    assert '"table": 1 of 2 values, first nan at [7, 1]' in found and '"part"' in found and '"frozen"' not in found
