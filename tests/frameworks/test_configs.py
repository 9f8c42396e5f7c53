"""Trainer, LightningCLI and Hydra reach Muon with AdamW, and `AdamW8bit`, from a config or with one argument."""

import lightning
import pytest
import torch
from frameworks.common import loader, loss_of
from frameworks.test_trainer import trainer_of
from hydra.utils import instantiate
from lightning.pytorch.cli import LightningCLI
from omegaconf import OmegaConf

import fusedopt as fo
import fusedopt.torch as ft

MUON = {"momentum_buffer", "step"}, {"exp_avg", "exp_avg_sq", "step"}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torch.nn.Sequential(torch.nn.Linear(6, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 3))

    def forward(self, x, labels):
        return {"loss": loss_of(self.network, (x, labels))}

    def training_step(self, batch):
        return loss_of(self.network, batch)

    def train_dataloader(self):
        return loader()


def assert_stepped_by(name, optimizer, model):
    """Two steps were taken at a rate of 0.02, by the rules that were asked for."""
    inner, last = (optimizer.state[model.network[i].weight] for i in (0, 2))
    assert inner["step"] == last["step"] == 2 and optimizer.param_groups[0]["lr"] == 0.02
    if name == "AdamW8bit":
        assert "exp_avg:codes" in optimizer.state_dict()["state"][0]
    else:
        assert (set(inner), set(last)) == MUON


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize("name", ["AdamW8bit", "MuonWithAdamW", "param_groups"])
def test_trainer(name, tmp_path):
    model = Model()
    given = {
        "AdamW8bit": (ft.AdamW8bit, {"lr": 0.02}),
        "MuonWithAdamW": (ft.MuonWithAdamW, {"model": model, "lr": 0.02}),
        "param_groups": (
            ft.Optimizer,
            {"params": ft.param_groups(model, hidden=fo.rules.muon(lr=0.02), other=fo.rules.adamw)},
        ),
    }
    arguments = {"max_steps": 2, "lr_scheduler_type": "constant", "save_steps": 2}
    trainer = trainer_of(model, tmp_path, arguments, optimizer_cls_and_kwargs=given[name])
    trainer.train()
    assert_stepped_by(name, trainer.optimizer, model)


def lightning_cli(*arguments):
    usual = {"max_steps": 2, "accelerator": "cpu", "barebones": True}
    return LightningCLI(Model, None, None, trainer_defaults=usual, args=list(arguments), run=False)


@pytest.mark.usefixtures("own_environment")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["AdamW8bit", "MuonWithAdamW"])
def test_lightning_cli(name, tmp_path):
    arguments = "{lr: 2e-2, betas: [0.8, 0.9], max_grad_norm: 1}"
    (tmp_path / "run.yaml").write_text(f"optimizer: {{class_path: fusedopt.torch.{name}, init_args: {arguments}}}")
    cli = lightning_cli("--config", str(tmp_path / "run.yaml"))
    cli.trainer.fit(cli.model)
    (optimizer,) = cli.trainer.optimizers
    assert_stepped_by(name, optimizer, cli.model)
    assert optimizer.param_groups[-1]["betas"] == (0.8, 0.9) and "grad_norm" in optimizer.report


@pytest.mark.usefixtures("own_environment")
@pytest.mark.filterwarnings("ignore")
def test_lightning_cli_checks_a_rules_arguments_by_its_signature(capsys):
    cli = lightning_cli(
        "--optimizer=fusedopt.torch.SOAP", "--optimizer.precondition_frequency=3", "--optimizer.state_dtype=bfloat16"
    )
    assert cli.model.configure_optimizers().param_groups[0]["precondition_frequency"] == 3
    with pytest.raises(SystemExit):
        lightning_cli("--optimizer=fusedopt.torch.Lion", "--optimizer.momentum=0.9")
    assert "momentum" in capsys.readouterr().err


HYDRA = {
    "AdamW8bit": "{_target_: fusedopt.torch.AdamW8bit, lr: 0.02, betas: [0.8, 0.9]}",
    "MuonWithAdamW": "{_target_: fusedopt.torch.MuonWithAdamW, lr: 0.02, betas: [0.8, 0.9]}",
    "param_groups": """
        _target_: fusedopt.torch.Optimizer
        params:
          _target_: fusedopt.torch.param_groups
          hidden: {_target_: fusedopt.rules.muon, lr: 0.02}
          other: {_target_: fusedopt.rules.adamw, betas: [0.8, 0.9]}
    """,
}


@pytest.mark.parametrize("name", HYDRA)
def test_hydra(name, tmp_path):
    model = Model()
    params = {"model": model} if name == "param_groups" else model.parameters()
    optimizer = instantiate(OmegaConf.create(HYDRA[name]), params=params)
    for _, batch in zip(range(2), loader(), strict=False):
        model.training_step(batch).backward()
        optimizer.step()
    assert_stepped_by(name, optimizer, model)
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    assert torch.load(tmp_path / "optimizer.pt", weights_only=True)["param_groups"][-1]["betas"] == (0.8, 0.9)
