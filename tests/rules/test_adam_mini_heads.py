"""Adam-mini with one block for each head, beside pytorch_optimizer's, which picks blocks by a layer's name."""

import pytorch_optimizer
import torch
from rules.peers import arrays
from rules.trial import assert_close

import fusedopt as fo

WIDTH, HEADS = 12, 3


def test_each_head_has_its_own_second_moment(backend):
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(WIDTH, WIDTH, bias=False) for name in ("q_proj", "mlp")})
    theirs = dict(model.named_parameters())
    peer = pytorch_optimizer.AdamMini(model, lr=0.01, weight_decay=0.1, num_embeds=WIDTH, num_heads=HEADS)
    ours = backend.put(arrays(theirs))
    opt = backend.optimizer(ours, fo.rules.adam_mini(lr=0.01, weight_decay=0.1, blocks={"q_proj.*": HEADS, "*": 1}))
    for _ in range(50):
        for param in theirs.values():
            param.grad = torch.randn(WIDTH, WIDTH) * torch.arange(1, WIDTH + 1)[:, None]
        opt.step(backend.put(arrays({name: param.grad for name, param in theirs.items()})))
        peer.step()
    assert_close(backend.get(ours), arrays(theirs), 1e-5)
    assert opt.state["q_proj.weight"]["exp_avg_sq"].size == HEADS
