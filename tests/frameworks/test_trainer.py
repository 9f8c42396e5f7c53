"""Transformers' Trainer trains the same weights with our classes as with torch's."""

import pytest
import schedulefree
import torch
from frameworks.common import BATCH, MAX_NORM, SETTINGS, assert_drops_in, each_class, examples, loss_of, network
from transformers import Trainer, TrainingArguments

import fusedopt as fo
import fusedopt.torch as ft

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = network()

    def forward(self, x, labels):
        return {"loss": loss_of(self.network, (x, labels))}


def trainer_of(model, folder, arguments, **options):
    data = [{"x": x, "labels": label} for x, label in examples()]
    usual = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    usual |= {"per_device_train_batch_size": BATCH, "num_train_epochs": 4, "max_grad_norm": MAX_NORM}
    arguments = TrainingArguments(folder, **usual | arguments)
    return Trainer(model, arguments, train_dataset=data, eval_dataset=data, **options)


@each_class
@pytest.mark.parametrize("given", ["a class", "an instance"])
def test_mixed_precision_clipping_accumulation_a_scheduler_and_a_resume(name, given, tmp_path):
    def train(library, folder, resume):
        model, make = Classifier(), getattr(library, name)
        arguments = {"bf16": True, "gradient_accumulation_steps": 2, "lr_scheduler_type": "cosine", "warmup_steps": 2}
        arguments |= {"weight_decay": 0.1, "save_steps": 5, "eval_strategy": "epoch"}
        if given == "a class":  # Trainer then makes the groups: one with decay, and one without
            options = {"optimizer_cls_and_kwargs": (make, dict(SETTINGS[name]))}
        else:
            options = {"optimizers": (make(model.parameters(), **SETTINGS[name]), None)}
        trainer_of(model, folder, arguments, **options).train(resume and str(resume / "checkpoint-5"))
        return model

    assert_drops_in(train, tmp_path)


def test_in_backward_logs_the_true_norm_and_refuses_clipping_and_accumulation(tmp_path, monkeypatch):
    monkeypatch.setattr("fusedopt.torch.backward.hooks.BUCKET_BYTES", 64)

    def train(make, options, **arguments):
        arguments |= {"max_steps": 3, "logging_steps": 1, "save_strategy": "no"}
        trainer = trainer_of(Classifier(), tmp_path, arguments, optimizer_cls_and_kwargs=(make, {"lr": 0.1} | options))
        trainer.train()
        return [line["grad_norm"] for line in trainer.state.log_history[:3]], trainer.model.state_dict()

    ours, theirs = train(ft.SGD, {"in_backward": True}, max_grad_norm=0), train(torch.optim.SGD, {}, max_grad_norm=0)
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
    with pytest.raises(RuntimeError, match=r"one step went unclipped.*Trainer's max_grad_norm to 0"):
        train(ft.SGD, {"in_backward": True})
    with pytest.raises(RuntimeError, match="Trainer's gradient_accumulation_steps to 1"):
        train(ft.SGD, {"in_backward": True}, max_grad_norm=0, gradient_accumulation_steps=2)


@pytest.mark.parametrize("evaluates_at", [4, 5], ids=["saved after evaluating", "saved while training"])
def test_a_schedule_free_rule_is_evaluated_as_the_authors_package_is_and_resumes_exactly(evaluates_at, tmp_path):
    def train(make, folder, resume=None):
        arguments = {"lr_scheduler_type": "constant", "save_steps": 12, "eval_strategy": "steps"}
        options = {"optimizer_cls_and_kwargs": (make, {"lr": 0.05})}
        trainer = trainer_of(Classifier(), folder, arguments | {"eval_steps": evaluates_at}, **options)
        trainer.train(resume)
        trainer.optimizer.train()
        losses = [line["eval_loss"] for line in trainer.state.log_history if "eval_loss" in line]
        return losses, trainer.model.state_dict()

    ours = ft.as_class(fo.rules.schedule_free_adamw)
    losses, weights = train(ours, tmp_path / "ours")
    assert len(losses) >= 4
    theirs = train(schedulefree.AdamWScheduleFree, tmp_path / "theirs")
    torch.testing.assert_close((losses, weights), theirs, rtol=0, atol=1e-4)
    resumed = train(ours, tmp_path / "resumed", str(tmp_path / "ours/checkpoint-12"))
    torch.testing.assert_close(resumed, (losses, weights), rtol=0, atol=0)
