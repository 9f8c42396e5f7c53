"""`examples/finetune_gpt2.py` on a tiny GPT-2 that is made here, so that nothing is downloaded."""

import functools
import runpy
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

EXAMPLE = Path(__file__).parents[2] / "examples/finetune_gpt2.py"


@pytest.fixture(scope="module")
def finetune(tmp_path_factory):
    """It learns its own source, byte by byte."""
    folder = tmp_path_factory.mktemp("model")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.ByteLevelBPETokenizer({byte: i for i, byte in enumerate(alphabet)}, [])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": 257, "n_positions": 32, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=256, eos_token_id=256)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    main = runpy.run_path(str(EXAMPLE))["main"]
    common = [str(EXAMPLE), "--model", str(folder), "--steps", "10", "--block", "32", "--lr", "0.01"]
    return lambda *flags: main([*common, *map(str, flags)])


@pytest.mark.parametrize(("state_dtype", "tolerance"), [("float32", 1e-4), ("int8", 1e-2)])
def test_the_loss_follows_torchs_and_a_resumed_run_is_the_unbroken_one(
    finetune, state_dtype, tolerance, tmp_path, capsys
):
    finetune = functools.partial(finetune, "--dtype", "float32")
    theirs, ours = finetune("--optimizer", "torch"), finetune("--state-dtype", state_dtype)
    assert ours == pytest.approx(theirs, rel=tolerance)
    assert ours[-1] < 0.9 * ours[0]
    assert finetune("--state-dtype", state_dtype, "--output", tmp_path, "--stop-after", 4) == ours[:4]
    saved = torch.load(tmp_path / "checkpoint-4/optimizer.pt", weights_only=True)
    assert ("exp_avg:codes" in saved["state"][0]) == (state_dtype == "int8")
    assert finetune("--state-dtype", state_dtype, "--output", tmp_path, "--resume") == ours
    printed = capsys.readouterr().out
    assert "median optimizer step" in printed and "peak memory" in printed


def test_it_learns_in_bfloat16_with_no_options_where_torchs_class_stalls(finetune, tmp_path):
    """At this rate most updates are under half of the gap between bfloat16 weights."""
    finetune = functools.partial(finetune, "--lr", "3e-5", "--steps", 40)
    still, exact = finetune("--lr", 0), finetune("--optimizer", "torch", "--dtype", "float32")
    theirs, ours = finetune("--optimizer", "torch"), finetune()

    def gain(losses):
        return sum(still[20:]) - sum(losses[20:])

    assert gain(ours) == pytest.approx(gain(exact), rel=0.1)
    assert gain(theirs) < 0.6 * gain(exact)
    finetune("--output", tmp_path, "--stop-after", 4)
    saved = torch.load(tmp_path / "checkpoint-4/optimizer.pt", weights_only=True)
    assert saved["state"][0]["exp_avg"].dtype == torch.bfloat16
    assert finetune("--output", tmp_path, "--resume") == ours


@pytest.mark.parametrize(("optimizer", "key"), [("muon", "momentum_buffer"), ("least-memory", "exp_avg:pairs")])
def test_muon_and_the_least_memory_learn_and_resume(finetune, optimizer, key, tmp_path):
    finetune = functools.partial(finetune, "--optimizer", optimizer, "--output", tmp_path)
    first = finetune("--stop-after", 4)
    saved = torch.load(tmp_path / "checkpoint-4/optimizer.pt", weights_only=True)
    assert key in saved["state"][0]
    losses = finetune("--resume")
    assert losses[:4] == first and losses[-1] < 0.9 * losses[0]
