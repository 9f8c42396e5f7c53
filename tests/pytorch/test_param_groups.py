"""`param_groups` on torch's and Transformers' models, against `torch.optim` on the matrices that it should find."""

import copy

import pytest
import torch
import transformers
from torch import nn

import fusedopt as fo
import fusedopt.torch as ft

RULES = {"hidden": fo.rules.muon(lr=0.02), "other": fo.rules.adamw(lr=0.01, weight_decay=0.1)}
SIZES = {"vocab_size": 11, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}


def made(kind, **sizes):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES | sizes))


def names_in(model, **more):
    return {group["name"]: [name for name, _ in group["params"]] for group in ft.param_groups(model, **RULES | more)}


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions, self.scale = nn.Parameter(torch.ones(1, 5, 4)), nn.Parameter(torch.ones(4, 1, 1))
        self.head = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 1, bias=False))
        self.patch_embed = nn.Conv2d(3, 4, 2, bias=False)
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3, bias=False))
        self.norm = nn.LayerNorm((5, 4), bias=False)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.attention = nn.MultiheadAttention(4, 2, bias=False)


def test_each_kind_of_parameter_finds_its_group():
    model = Vision()
    assert names_in(model, split_qkv=True) == {
        "hidden": ["head.0.weight", "conv.parametrizations.weight.original1", "attention.out_proj.weight"],
        "hidden/split_3": ["attention.in_proj_weight"],
        "other": ["positions", "head.1.weight", "patch_embed.weight"],
        "vectors": ["scale", "conv.parametrizations.weight.original0", "norm.weight"],
    }
    assert names_in(model, output=model.attention.out_proj)["other"][1:] == [
        "patch_embed.weight",
        "attention.out_proj.weight",
    ]


def test_a_weight_that_is_tied_to_an_embedding_or_the_output_is_not_hidden_and_is_listed_once():
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)), nn.Embedding(4, 4), nn.Linear(4, 4, False))
    model[0].weight, model[1].weight = model[3].weight, model[4].weight
    assert names_in(model) == {"hidden": ["2.weight"], "other": ["0.weight", "1.weight"]}


def test_a_wrapper_that_renames_parameters_hides_no_layer():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    found = names_in(checkpoint_wrapper(nn.Sequential(nn.Linear(2, 2, False), nn.Linear(2, 2, False))))
    assert found["hidden"][0].endswith("0.weight") and found["other"][0].endswith("1.weight")


def test_a_keyword_reaches_every_rule_but_gives_vectors_no_decay():
    groups = ft.param_groups(Vision(), hidden=fo.rules.lion, other=fo.rules.decoupled_decay(fo.rules.rprop))
    hidden, other, vectors = ft.Optimizer(groups, weight_decay=0.5).param_groups
    key = "decoupled_decay.weight_decay"
    assert (hidden["weight_decay"], other[key], vectors[key]) == (0.5, 0.5, 0)


def test_gpt2_is_stepped_as_torch_steps_its_transposed_and_split_matrices():
    model = made("gpt2", n_positions=8)
    twin, matrices = dict(copy.deepcopy(model).named_parameters()), {}
    for name in (name for name, param in twin.items() if ".h." in name and param.ndim == 2):
        blocks = twin[name].detach().T.chunk(3 if "c_attn" in name else 1)
        matrices[name] = [nn.Parameter(block.contiguous()) for block in blocks]
    vectors = {"params": [param for param in twin.values() if param.ndim == 1], "weight_decay": 0}
    tables = {"params": [twin["transformer.wte.weight"], twin["transformer.wpe.weight"]]}
    ours = ft.Optimizer(ft.param_groups(model, **RULES, split_qkv=True))
    theirs = [torch.optim.Muon([block for own in matrices.values() for block in own], lr=0.02)]
    theirs += [torch.optim.AdamW([vectors, tables], lr=0.01, weight_decay=0.1)]
    generator = torch.Generator().manual_seed(0)
    for _ in range(2):
        for name, param in model.named_parameters():
            twin[name].grad = param.grad = torch.randn(param.shape, generator=generator)
            for i, block in enumerate(own := matrices.get(name, [])):
                block.grad = param.grad.T.chunk(len(own))[i].contiguous()
        for optimizer in (ours, *theirs):
            optimizer.step()
    for name, param in model.named_parameters():
        expected = torch.cat(matrices[name]).T if name in matrices else twin[name]
        torch.testing.assert_close(param, expected, rtol=0, atol=1e-3 if name in matrices else 1e-6)


@pytest.mark.parametrize(
    ("kind", "sizes", "split"),
    [
        ("phi3", {"num_key_value_heads": 2, "intermediate_size": 8}, (16, 8, 8)),
        ("phi3", {"num_key_value_heads": 1, "intermediate_size": 8, "head_dim": 8}, (32, 8, 8)),
        ("gpt_bigcode", {}, (16, 4, 4)),
        ("gpt_neox", {"intermediate_size": 8}, 12),
    ],
)
def test_a_fused_projection_is_split_by_the_config(kind, sizes, split):
    groups = ft.param_groups(made(kind, **sizes), **RULES, split_qkv=True)
    assert [(group["split"], len(group["params"])) for group in groups if "split" in group] == [(split, 1)]


@pytest.mark.parametrize(("kind", "group"), [("mixtral", "hidden/stacked"), ("gpt_oss", "hidden/stacked/transposed")])
def test_experts_are_a_stack_and_their_biases_are_vectors(kind, group):
    found = names_in(made(kind, num_local_experts=2, num_experts_per_tok=1, intermediate_size=4, num_key_value_heads=2))
    assert [name.rpartition(".")[2] for name in found[group]] == ["gate_up_proj", "down_proj"]
    assert found["other"] == ["model.embed_tokens.weight", "lm_head.weight"]
    assert not any("bias" in name for own in found.keys() - {"vectors"} for name in found[own])


@pytest.mark.parametrize(
    "rule",
    [
        fo.rules.muon(precision=None, split=2),
        fo.rules.normuon(precision=None, split=(4, 2)),
        fo.rules.dion2(precision=None, fraction=0.5),
        fo.rules.scion(precision=None),
        fo.rules.scion(norm_type="row"),
    ],
    ids=["muon", "normuon", "dion2", "scion", "scion by rows"],
)
def test_a_transposed_stack_gets_the_steps_of_its_matrices(rule):
    grad = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0))
    stack, matrices = nn.Parameter(torch.zeros(2, 4, 6)), [nn.Parameter(torch.zeros(6, 4)) for _ in grad]
    stack.grad, matrices[0].grad, matrices[1].grad = grad, *grad.mT.contiguous()
    ft.Optimizer([{"params": [stack], "flatten": False, "transposed": True}, {"params": matrices}], rule, lr=1).step()
    assert stack.abs().max() > 0.1
    torch.testing.assert_close(stack.mT, torch.stack(matrices), rtol=0, atol=1e-4)


def flattened():
    layer = nn.Linear(2, 2)
    layer.weight.data = torch.ones(4)
    return layer


@pytest.mark.parametrize(
    ("model", "more", "message"),
    [
        (lambda: Vision().parameters(), {}, "the model itself"),
        (lambda: Vision().requires_grad_(False), {}, "no parameter that requires"),
        (lambda: nn.LazyLinear(3), {}, "Run the model once"),
        (flattened, {}, "flattened"),
        (Vision, {"output": nn.Linear(1, 1)}, "a module of the model"),
        (Vision, {"split_qkv": True, "hidden": fo.rules.soap}, "has `split`"),
        (lambda: nn.Linear(2, 2), {"split_qkv": True}, "no trainable fused"),
        (lambda: nn.ModuleDict({"qkv": nn.Linear(4, 8), "head": nn.Linear(4, 4)}), {"split_qkv": True}, "qkv.weight"),
    ],
)
def test_what_cannot_be_divided_is_refused(model, more, message):
    with pytest.raises((TypeError, ValueError), match=message):
        names_in(model(), **more)


def test_muon_with_adamw_takes_only_what_leads_to_the_whole_model():
    model = Vision()
    for params in (model, model.parameters(), model.named_parameters()):
        optimizer = ft.MuonWithAdamW(params, 0.5, adamw_lr=0.25, max_grad_norm=1.0)
        for own in (optimizer, type(optimizer)(optimizer.param_groups)):
            assert [group["lr"] for group in own.param_groups] == [0.5, 0.25, 0.25]
    next(begun := model.parameters())
    parts = begun, model.parameters(recurse=False), (p for p in model.parameters())
    for params in (*parts, list(model.parameters()), ft.param_groups(model, **RULES)):
        with pytest.raises(TypeError, match="needs the model"):
            ft.MuonWithAdamW(params)
