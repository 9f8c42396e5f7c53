"""Recognizes the checkpoints of other libraries' optimizers, so that the error can say whose one is."""

from collections.abc import Mapping
from typing import Any

import torch

from .saving import RULE

_AFRESH = "Its state is not ours to read: load the model's weights alone, and start this optimizer afresh."
_DEEPSPEED = "DeepSpeed's", "Load it with the engine's load_checkpoint, which hands the optimizer its part."
# A key of a dict that holds more than an optimizer's `state_dict`, whose that is, and what to do.
_OUTER = {
    "base_optimizer_state": _DEEPSPEED,
    "fp32_flat_groups": _DEEPSPEED,
    "fp32_groups_flat": _DEEPSPEED,
    "fp32_groups": _DEEPSPEED,
    "ds_version": _DEEPSPEED,
    "fp32_from_fp16_params": ("Megatron's", "Load it through Megatron's optimizer, which hands this one its part."),
    "optimizer_states": ("Lightning's", 'Pass it to trainer.fit as ckpt_path, or load its ["optimizer_states"][0].'),
}
# Keys that a library's checkpoint has, at the top, in a group or in the state. The first row that fits wins.
_MARKS = [
    ({"__bnb_optimizer_quant_state__"}, "bitsandbytes'"),
    ({"state1"}, "bitsandbytes'"),
    ({"train_mode", "d0"}, "prodigy-plus-schedule-free's"),
    ({"train_mode", "weight_sum", "k"}, "schedulefree's"),
    ({"weight_decouple"}, "pytorch_optimizer's"),
    ({"d_numerator", "d_max"}, "prodigyopt's"),
    ({"heavyball"}, "HeavyBall's"),
    ({"projector", "update_proj_gap"}, "galore_torch's or apollo_torch's"),
    ({"RMS", "relative_step"}, "Transformers' or fairseq's Adafactor's"),
]


def refuse_foreign(saved: Mapping[str, Any]) -> None:
    """Raise if it is no `state_dict` of torch's form, or if its state is another library's."""
    if isinstance(saved.get("state"), Mapping) and "param_groups" in saved:
        whose, advice = _library(saved), _AFRESH
    else:
        keys = ", ".join(map(repr, list(saved)[:6])) or "none"
        advice = f"it lacks 'state' or 'param_groups'. Its keys are: {keys}. Pass what optimizer.state_dict() gave."
        whose, advice = next((_OUTER[key] for key in _OUTER if key in saved), (None, advice))
        if not whose:
            raise ValueError(f"cannot load this state_dict: {advice} The optimizer is as it was.")
    if whose:
        if whose.startswith(("schedulefree", "prodigy-plus")):
            advice += " Those weights are the ones to keep only if they were saved after optimizer.eval()."
        raise ValueError(f"cannot load this state_dict: it seems to be {whose}. {advice} The optimizer is as it was.")


def _library(saved: Mapping[str, Any]) -> str | None:
    states = [own for own in saved["state"].values() if isinstance(own, Mapping) and own]
    if any(type(value).__module__.startswith("torchao.") for own in states for value in own.values()):
        return "torchao's"
    keys = set[Any]().union(saved, *states, *saved["param_groups"])
    # Ours may have such keys too, as the user's own. Only we count in float64.
    is_ours = RULE in keys or any(getattr(own.get("step"), "dtype", None) == torch.float64 for own in states)
    return next((whose for marks, whose in _MARKS if marks <= keys), None) if states and not is_ours else None
