"""Fine-tunes GPT-2 on a text file with Hugging Face's Trainer, in one of three ways.

    python examples/finetune_gpt2.py book.txt                           # AdamW: only the import differs from torch's
    python examples/finetune_gpt2.py book.txt --optimizer muon          # Muon for the hidden matrices
    python examples/finetune_gpt2.py book.txt --optimizer least-memory  # 4-bit AdamW, stepped during backward

The model is bfloat16, and the optimizer needs no option for that. `--optimizer torch` is torch's fused AdamW, for
comparison, which rounds most updates away unless `--dtype float32`. To interrupt a run and resume it:

    python examples/finetune_gpt2.py book.txt --output run --stop-after 10
    python examples/finetune_gpt2.py book.txt --output run --resume
"""

import argparse
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

import fusedopt as fo
import fusedopt.torch as ft

WEIGHT_DECAY = 0.01


def adamw(model, lr):
    """The import alone: this was `torch.optim.AdamW`."""
    return ft.AdamW, {"lr": lr}


def muon(model, lr):
    """Muon for the blocks' matrices, and AdamW for the rest. Muon's steps are scaled so that both take one rate."""
    hidden = fo.rules.muon(adjust_lr_fn="match_rms_adamw")
    groups = ft.param_groups(model, hidden=hidden, other=fo.rules.adamw, split_qkv=True)
    return ft.Optimizer, {"params": groups, "lr": lr, "weight_decay": WEIGHT_DECAY}


def least_memory(model, lr):
    """About one byte of state for each weight, and each gradient is applied and freed during `backward()`."""
    return ft.AdamW4bit, {"lr": lr, "in_backward": True}


def torchs(model, lr):
    return torch.optim.AdamW, {"lr": lr, "fused": True}


OPTIMIZERS = {"adamw": adamw, "muon": muon, "least-memory": least_memory, "torch": torchs}


class Watch(TrainerCallback):
    """Times the optimizer's steps, and ends the run early, with a checkpoint, if asked to."""

    def __init__(self, stop_after):
        self.stop_after, self.seconds = stop_after, []

    def on_pre_optimizer_step(self, args, state, control, **_):
        self.started = time.perf_counter()

    def on_optimizer_step(self, args, state, control, **_):
        self.seconds.append(time.perf_counter() - self.started)

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.stop_after:
            control.should_save = control.should_training_stop = True


def blocks_of(path, tokenizer, length):
    tokens = tokenizer(path.read_text(encoding="utf-8"), verbose=False)["input_ids"]
    if len(tokens) < length:
        sys.exit(f"{path} has {len(tokens)} tokens, but one block needs {length}.")
    blocks = torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)
    return [{"input_ids": block, "labels": block} for block in blocks]


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="of the weights")
    parser.add_argument("--state-dtype", choices=["float32", "bfloat16", "int8", "int4"], help="of the optimizer")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--block", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--output", help="a folder for checkpoints; without it, none is written")
    parser.add_argument("--stop-after", type=int, help="stop at this step, as an interrupted run would")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in --output")
    options = parser.parse_args(argv)
    if options.optimizer == "torch" and options.state_dtype:
        parser.error("torch's AdamW has no --state-dtype")
    if (options.resume or options.stop_after) and not options.output:
        parser.error("--resume and --stop-after need --output")
    return options


def main(argv=None):
    """Returns the loss of each step, those before a resume too."""
    options = parse(argv)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
    cls, keywords = OPTIMIZERS[options.optimizer](model, options.lr)
    if options.state_dtype:
        keywords["state_dtype"] = options.state_dtype
    in_backward = keywords.get("in_backward", False)
    watch = Watch(options.stop_after)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            output_dir=options.output or scratch,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            weight_decay=WEIGHT_DECAY,
            max_grad_norm=0 if in_backward else 1,  # clipping needs all gradients at once
            logging_steps=1,
            save_strategy="steps" if options.output else "no",
            save_steps=options.steps,
            save_total_limit=1,
            use_cpu=True,
            disable_tqdm=True,
            report_to="none",
        )
        trainer = Trainer(
            model,
            arguments,
            train_dataset=blocks_of(options.text, AutoTokenizer.from_pretrained(options.model), options.block),
            callbacks=[watch],
            optimizer_cls_and_kwargs=(cls, keywords),
        )
        trainer.train(resume_from_checkpoint=options.resume)

    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print("losses:", " ".join(f"{loss:.4f}" for loss in losses))
    if watch.seconds and not in_backward:  # whose work is not done in `step()`
        print(f"median optimizer step: {1000 * statistics.median(watch.seconds):.1f} ms")
    print(f"peak memory: {peak:.0f} MiB")
    return losses


if __name__ == "__main__":
    main()
