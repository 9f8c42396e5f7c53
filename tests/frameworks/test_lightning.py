"""Lightning's Trainer and Fabric train the same weights with our classes as with torch's."""

import lightning
import pytest
import schedulefree
import torch
from frameworks.common import (
    MAX_NORM,
    SETTINGS,
    assert_drops_in,
    assert_same_training,
    each_class,
    loader,
    loss_of,
    network,
)
from lightning.fabric.plugins import MixedPrecision as FabricPrecision
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision

import fusedopt as fo
import fusedopt.torch as ft

pytestmark = [
    pytest.mark.usefixtures("own_environment"),
    pytest.mark.filterwarnings("ignore:::lightning"),
]


def scaler():
    """Its first steps overflow."""
    return torch.amp.GradScaler("cpu", init_scale=2.0**19)


class Automatic(lightning.LightningModule):
    def __init__(self, make):
        super().__init__()
        self.network, self.make = network(), make

    def training_step(self, batch):
        return loss_of(self.network, batch)

    def configure_optimizers(self):
        optimizer = self.make(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], total_steps=18)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Manual(Automatic):
    def __init__(self, make):
        super().__init__(make)
        self.automatic_optimization, self.scaler = False, scaler()

    def training_step(self, batch):
        wrapper = self.optimizers()
        wrapper.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(self.network, batch)
        self.manual_backward(self.scaler.scale(loss))
        self.scaler.step(wrapper)
        self.scaler.update()
        self.kept = {key for own in wrapper.state.values() for key in own} - {"step"}

    def configure_optimizers(self):
        return self.make(self.parameters())


def trainer_of(**options):
    usual = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return lightning.Trainer(accelerator="cpu", enable_model_summary=False, **usual | options)


@pytest.mark.parametrize(("name", "precision"), [("AdamW", "16-mixed"), ("SGD", "16-mixed"), ("AdamW", "bf16-mixed")])
def test_mixed_precision_clipping_accumulation_a_scheduler_and_a_resume(name, precision, tmp_path):
    def train(library, folder, resume):
        model = Automatic(lambda params: getattr(library, name)(params, **SETTINGS[name]))
        trainer = trainer_of(
            max_epochs=5,
            plugins=MixedPrecision(precision, "cpu", scaler() if precision == "16-mixed" else None),
            gradient_clip_val=MAX_NORM,
            accumulate_grad_batches=2,
            logger=CSVLogger(folder),
            enable_checkpointing=True,
            callbacks=[ModelCheckpoint(folder, "half", every_n_epochs=3), LearningRateMonitor("step", True, True)],
        )
        trainer.fit(model, loader(), ckpt_path=resume and resume / "half.ckpt")
        assert precision != "16-mixed" or trainer.precision_plugin.scaler.get_scale() < scaler().get_scale()
        return model

    assert_drops_in(train, tmp_path)


@each_class
@pytest.mark.parametrize("fused", [None, True])
def test_manual_optimization_with_a_scaler_of_the_users_own(name, fused):
    ours = Manual(lambda params: getattr(ft, name)(params, fused=fused, **SETTINGS[name]))
    theirs = Manual(lambda params: getattr(torch.optim, name)(params, **SETTINGS[name]))
    for model in (ours, theirs):
        trainer_of(max_epochs=2).fit(model, loader())
    assert_same_training(ours, theirs)
    assert ours.kept == theirs.kept != set()
    assert ours.scaler.get_scale() == theirs.scaler.get_scale() < scaler().get_scale()


def test_in_backward_trains_and_refuses_clipping_and_accumulation(monkeypatch):
    monkeypatch.setattr("fusedopt.torch.backward.hooks.BUCKET_BYTES", 64)

    def train(make=lambda params: ft.SGD(params, lr=0.1, in_backward=True), **options):
        trainer_of(max_epochs=2, **options).fit(model := Automatic(make), loader())
        return model

    assert_same_training(train(), train(lambda params: torch.optim.SGD(params, lr=0.1)))
    with pytest.raises(RuntimeError, match=r"one step went unclipped.*gradient_clip_val"):
        train(gradient_clip_val=MAX_NORM)
    with pytest.raises(RuntimeError, match="set Lightning's accumulate_grad_batches"):
        train(accumulate_grad_batches=2)


class ScheduleFree(Automatic):
    def on_validation_start(self):
        self.optimizers().eval()

    def on_train_batch_start(self, *_):
        self.optimizers().train()

    def validation_step(self, batch):
        self.loss = loss_of(self.network, batch).item()

    def configure_optimizers(self):
        return self.make(self.parameters(), lr=0.05)


def test_a_schedule_free_rule_is_validated_and_resumed_through_two_hooks(tmp_path):
    def train(make, epochs, resume=None):
        (trainer := trainer_of(max_epochs=epochs)).fit(
            model := ScheduleFree(make), loader(), loader(), ckpt_path=resume
        )
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return model

    ours = ft.as_class(fo.rules.schedule_free_adamw)
    train(ours, 1)
    resumed, theirs = train(ours, 2, tmp_path / "1.ckpt"), train(schedulefree.AdamWScheduleFree, 2)
    assert_same_training(resumed, theirs)
    assert resumed.loss == pytest.approx(theirs.loss, abs=1e-4)


@each_class
def test_fabric(name, tmp_path):
    def train(library, folder, resume):
        fabric = lightning.Fabric(accelerator="cpu", plugins=FabricPrecision("16-mixed", "cpu", scaling := scaler()))
        model = network()
        optimizer = getattr(library, name)(model.parameters(), **SETTINGS[name])
        wrapped, optimizer = fabric.setup(model, optimizer)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 14)
        parts = {"model": wrapped, "optimizer": optimizer, "schedule": schedule, "scaler": scaling}
        if resume:
            fabric.load(resume, parts)
        for epoch in range(2 if resume else 0, 4):
            for number, batch in enumerate(loader()):
                fabric.backward(loss_of(wrapped, batch) / 2)
                if number % 2:
                    fabric.clip_gradients(wrapped, optimizer, max_norm=MAX_NORM, error_if_nonfinite=False)
                    optimizer.step()
                    optimizer.zero_grad()
                    schedule.step()
            if epoch == 1:
                fabric.save(folder, parts)
        return model

    assert_drops_in(train, tmp_path)
