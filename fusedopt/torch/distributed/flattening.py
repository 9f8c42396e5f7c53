"""Refuses a rule that would go wrong on parameters that DeepSpeed's ZeRO, FSDP1 or Megatron has flattened and cut.

They hand the optimizer plain vectors, which tell neither the real shapes nor which ranks hold the rest.
"""

import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...language.elementwise import Need, needs_of, needs_on_any_step
from ...language.rule import title_of
from ...language.trace import Situation
from ...runtime.hyper import is_per_tensor
from ...runtime.paths import Path
from ...runtime.runtime import Runtime
from ...runtime.tensors import FLOATS, Tensor
from ..instances import Instances, holding
from ..private import MissingFromTorch, private

_KEEP_SHAPES = ("deepspeed.runtime.engine", "deepspeed.runtime.fp16.unfused_optimizer")  # they step without ZeRO
_BY_NAME = Need("has a hyperparameter that differs between parameters or elements")
_SKIPS = Need("looks at all gradients for skip_nonfinite", is_of_model=True)


class Flattener(NamedTuple):
    """A framework that flattens parameters."""

    name: str
    advice: str
    cuts: bool = True  # whether a step sees only a part of the model
    joins: bool = True  # whether one vector holds several parameters, which so lose their names


_CLIP = "To clip, leave out max_grad_norm and"
DEEPSPEED = Flattener("DeepSpeed's ZeRO", f'{_CLIP} set "gradient_clipping" in DeepSpeed\'s config.')
FSDP1 = Flattener("FullyShardedDataParallel", f"{_CLIP} call the model's own clip_grad_norm_.")
MEGATRON = Flattener("Megatron's optimizer", f"{_CLIP} set Megatron's clip_grad.")


class Flattening:
    """What one optimizer's rules need of their parameters.

    It remembers every group, because ZeRO shows them one at a time, and the refusal must come before the first.
    """

    def __init__(self) -> None:
        self.is_cut = False  # if so, a step's reports would cover only a part of the model
        self._rules: dict[object, tuple[Any, Situation, bool]] = {}  # layers, a first step, and if by name
        self._needs: dict[object, list[Need]] = {}
        self._wrappers = Instances()

    def check(self, runtime: Any, params: Sequence[Any], paths: Mapping[Tensor, Path]) -> None:
        """Raise if a rule needs what flattening has lost. Call it when the groups change, and with new `paths`."""
        if is_under_deepspeed(params):
            flattened = dict.fromkeys(range(len(params)), DEEPSPEED)
        elif runtime.dicts and "cpu_optimizer_cls" in runtime.dicts[0]:  # a key of `HybridDeviceOptimizer`
            flattened = dict.fromkeys(range(len(params)), MEGATRON)
        else:
            flattened = flattened_by_fsdp1(params, self._wrappers)
        keys = {} if paths and not flattened else self._remember(runtime)
        for index, flattener in flattened.items():
            if (tensor := runtime.tensors[index]).is_idle:
                continue
            self.is_cut |= flattener.cuts
            for key in self._rules if flattener is DEEPSPEED else [keys[tensor.group]]:
                layers, situation, is_by_name = self._rules[key]
                if key not in self._needs:
                    flat = replace(situation, name=tensor.name, shape=tensor.shape)
                    self._needs[key] = needs_on_any_step(layers, [layer.definition.function for layer in layers], flat)
                needs = self._needs[key] + [_SKIPS] * runtime.options.skip_nonfinite
                _refuse(layers, needs + [_BY_NAME] * (flattener.joins and is_by_name), flattener)
            if path := paths.get(tensor):
                _refuse(runtime.groups[tensor.group].layers, needs_of(path.trace), flattener)

    def _remember(self, runtime: Runtime) -> dict[int, object]:
        """Note the rule of each group that has parameters, and return its key. Groups that trace alike share one."""
        keys: dict[int, object] = {}
        settings = runtime.hyper.settings
        for i, group in enumerate(runtime.groups):
            for tensor in [runtime.tensors[at] for at in group.indices if not runtime.tensors[at].is_idle][:1]:
                is_by_name = any(map(is_per_tensor, group.given.values()))
                key = keys[i] = group.rule, settings.values[settings.which[tensor.index]].form, is_by_name
                if key not in self._rules:
                    named, counts = runtime.look_ahead().values_for(tensor).named, [0] * len(group.layers)
                    self._rules[key] = group.layers, Situation("", (), FLOATS[tensor.dtype], named, counts), is_by_name
        return keys


def is_under_deepspeed(params: Sequence[Any]) -> bool:
    """Whether ZeRO is the caller. It leaves no mark on the vectors that it puts in place of a group's parameters."""
    if "deepspeed" not in sys.modules or any(p.ndim != 1 or isinstance(p, torch.nn.Parameter) for p in params):
        return False
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("deepspeed."):
        frame = frame.f_back
    return frame is not None and frame.f_globals["__name__"] not in _KEEP_SHAPES


def flattened_by_fsdp1(params: Sequence[Any], wrappers: Instances) -> dict[int, Flattener]:
    """How FSDP1 has flattened each of the parameters that it has, by index in `params`."""
    if not (vectors := {i: param for i, param in managed_by_fsdp1(params, wrappers).items() if param.ndim == 1}):
        return {}
    fsdp = sys.modules["torch.distributed.fsdp"]
    owners = holding(wrappers.of(fsdp.FullyShardedDataParallel), vectors.values())
    cuts = {owner.sharding_strategy for owner in owners} != {fsdp.ShardingStrategy.NO_SHARD}
    kinds = {i: FSDP1._replace(cuts=cuts, joins=isinstance(p, fsdp.FlatParameter)) for i, p in vectors.items()}
    return {i: kind for i, kind in kinds.items() if kind.cuts or kind.joins}


def managed_by_fsdp1(params: Sequence[Any], wrappers: Instances) -> dict[int, Any]:
    """The parameters that FSDP1 has wrapped, by index in `params`."""
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    if not hasattr(fsdp, "FullyShardedDataParallel") or not torch.distributed.is_initialized():
        return {}
    try:
        is_managed = private("torch.distributed.fsdp._common_utils:_is_fsdp_flattened", FSDP1.name)
    except MissingFromTorch:
        if holding(wrappers.of(fsdp.FullyShardedDataParallel), params):
            raise
        return {}
    return {i: param for i, param in enumerate(params) if is_managed(param)}


def refusal(title: str, need: Need, flattener: Flattener) -> ValueError:
    return ValueError(
        f"{title} {need.what}, but {flattener.name} has flattened the parameters"
        f"{' and cut them into shards' * flattener.cuts}. Use an element-wise rule, such as AdamW or Lion, or shard "
        f"the model with fully_shard, under which every rule works. {(flattener.advice + ' ') * need.is_of_model}"
        "Nothing was updated."
    )


def _refuse(layers: Any, needs: list[Need], flattener: Flattener) -> None:
    for need in needs:
        if flattener.cuts or not need.is_of_model:
            raise refusal(title_of(layers), need, flattener)
