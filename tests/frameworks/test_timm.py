"""timm's factory, scheduler and scaler train the same weights with our classes as with torch's.

timm's models need torchvision, which has no build for the torch that is tested. Its optimizers do not. So its packages
are entered without running their `__init__`, which import every model. All the code that runs is timm's own.
"""

import dataclasses
import importlib
import importlib.util
import sys
from types import SimpleNamespace

import pytest
import torch
from frameworks.common import MAX_NORM, SETTINGS, assert_drops_in, assert_same_training, loader, loss_of, network

import fusedopt.torch as ft

# timm's names for torch's classes
NAMES = ["sgd", "momentum", "adam", "adamw", "adadelta", "adagrad", "adamax", "nadam", "radam", "rmsprop"]


@pytest.fixture(scope="module")
def timm():
    before = set(sys.modules)
    for name in ("timm", "timm.layers", "timm.models", "timm.utils"):
        if name not in sys.modules:
            sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    sys.modules["timm.layers"].use_reentrant_ckpt = importlib.import_module("timm.layers.config").use_reentrant_ckpt
    sys.modules["timm.models"].group_parameters = importlib.import_module("timm.models._manipulate").group_parameters
    optim, scheduler, utils = map(importlib.import_module, ("timm.optim", "timm.scheduler", "timm.utils.cuda"))
    yield SimpleNamespace(optim=optim, scheduler=scheduler, utils=utils)
    for name in set(sys.modules) - before:
        if name.partition(".")[0] == "timm":
            del sys.modules[name]


def create(timm, library, model, name, **options):
    """From a registry of timm's own entries, with the class of `library` in the place of torch's."""
    info, registry = timm.optim.get_optimizer_info(name.rpartition("_")[2]), timm.optim.OptimizerRegistry()
    assert info.opt_class is getattr(torch.optim, info.opt_class.__name__)
    registry.register(dataclasses.replace(info, opt_class=getattr(library, info.opt_class.__name__)))
    return registry.create_optimizer(model, name, **options)


@pytest.mark.parametrize(("name", "like"), [("adamw", "AdamW"), ("sgd", "SGD"), ("lookahead_adamw", "AdamW")])
def test_mixed_precision_clipping_accumulation_a_scheduler_and_a_resume(timm, name, like, tmp_path):
    def train(library, folder, resume):
        model = network()
        model.group_matcher = lambda coarse: {"stem": r"^0\.", "blocks": r"^([12])\."}
        optimizer = create(timm, library, model, name, layer_decay=0.75, **SETTINGS[like])
        assert len({group["lr_scale"] for group in optimizer.param_groups}) == 3
        schedule = timm.scheduler.CosineLRScheduler(optimizer, 14, warmup_t=2, t_in_epochs=False)
        parts = [model, optimizer, schedule, scaler := timm.utils.NativeScaler("cpu")]
        for part, saved in zip(parts, torch.load(resume), strict=True) if resume else ():
            part.load_state_dict(saved)
        for epoch in range(2 if resume else 0, 4):
            for number, batch in enumerate(loader(), 6 * epoch):
                with torch.autocast("cpu", torch.float16):
                    loss = loss_of(model, batch) / 2
                scaler(loss, optimizer, MAX_NORM, parameters=model.parameters(), need_update=number % 2)
                if number % 2:
                    optimizer.zero_grad()
                    schedule.step_update(number // 2 + 1)
            if epoch == 1:
                torch.save([part.state_dict() for part in parts], folder)
        return model

    if "lookahead" in name:  # timm does not save its slow weights, so no class resumes it exactly
        assert_same_training(train(ft, tmp_path / "ours", None), train(torch.optim, tmp_path / "torch", None))
    else:
        assert_drops_in(train, tmp_path)


@pytest.mark.parametrize("name", NAMES)
def test_each_of_its_names_for_a_class_of_torchs(timm, name):
    def train(library):
        model = network()
        optimizer = create(
            timm, library, model, name, lr=1.0 if name == "adadelta" else 0.05, weight_decay=0.05, eps=1e-4
        )
        assert type(optimizer).__module__.startswith(library.__name__)
        for batch in [*loader()] * 2:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
        return model

    assert_same_training(train(ft), train(torch.optim))
