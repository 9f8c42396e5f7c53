"""Checks a `state_dict` against an optimizer, and copies its state."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ...checkpoint.unsaved import likely_unsaved, not_given_again
from ...formats import COMPANIONS, coded_format
from ..parts import Parts
from ..runtime import Groups, TorchRuntime
from .counts import new_count
from .foreign import refuse_foreign
from .reading import slot_of
from .saving import RULE, STATE_NAMES, STEPS, STORAGE, is_saved, title_in, unstarted

_TORCHS_STATE = {
    "acc_delta", "ax", "col_var", "eta", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq",
    "momentum_buffer", "mu", "mu_product", "prev", "row_var", "square_avg", "step_size", "sum", "variance",
}  # fmt: skip
_ONLY_WHAT_IT_HAS = "was saved, but is missing. A distributed checkpoint loads only what the optimizer already has:"


class Uncast:
    """Carries a parameter's state through torch's `load_state_dict`, which would cast it to the parameter's dtype."""

    def __init__(self, state: Any) -> None:
        self.state = state


def shielded(saved: dict[str, Any], original: Any) -> dict[str, Any]:
    """The `state_dict` to give torch, through which the state comes uncast, and with the `original`'s options."""
    refuse_foreign(saved)
    metadata = getattr(original, "_metadata", None)
    record = metadata.get("fusedopt", {}) if isinstance(metadata, Mapping) else {}
    state = {key: Uncast(own) for key, own in saved["state"].items()}
    return saved | {"state": state, "param_groups": [group | {STORAGE: record} for group in saved["param_groups"]]}


def fill_in(
    group: dict[str, Any],
    own: Mapping[str, Any],
    hyper: Collection[str],
    defaults: Collection[str],
    note: Mapping[str, Any],
    index: int,
) -> None:
    """Give a saved group what was not saved, from the loading optimizer's `own` group."""
    unsaved = [name for name in (*hyper, "rule") if isinstance(group.get(name), dict) and not group[name]]
    for name in unsaved:
        del group[name]
    # The groups of another kind of optimizer may lack any key but the rate.
    for name in unsaved + likely_unsaved(hyper if RULE in note else ["lr"], group):
        if name != "rule" and name in own and is_saved(own[name]):
            raise ValueError(not_given_again(name, index))
    for name, value in own.items():
        is_lacking = name not in group and (name in defaults or not is_saved(value))
        if name == "params" or is_lacking or not is_saved(value, name in hyper):
            group[name] = value


def take_over(runtime: TorchRuntime, notes: Groups, optional: Collection[str]) -> None:
    """Replace the saved state that a new runtime has by copies. Refuse it if parts are missing or it is another rule's.

    `notes` are what the saved groups say of themselves. State that the next step does not use is kept if the same rule
    saved it, or if it is `optional`. So is what no optimizer of torch's keeps, in a checkpoint that names no rule:
    wrappers such as Lookahead put their own there.
    """
    steps = notes[0].get(STEPS, 0) if notes else 0
    if type(steps) is not int or not 0 <= steps < 2**62:
        raise ValueError(f"its {STEPS!r} is {steps!r}, but must be a whole number from 0 up.")
    runtime.counts.all[-1], runtime.parts, state = steps, Parts(), runtime.state  # the groups are new objects
    runtime.read_counts(params := runtime.parameters())
    paths = runtime.paths_of(step := runtime.look_ahead())
    # A schedule, which may have run out, is asked only if its last value speaks against the checkpoint.
    for tensor, names in (unstarted(runtime, asks=False) and unstarted(runtime, asks=True)).items():
        raise ValueError(f'"{tensor.name}" has no state {names[0]!r}. Was it saved by another kind of optimizer?')
    for tensor in (tensor for tensor in runtime.tensors if tensor.shard.owner and state.of(params, tensor)):
        own, group, counts = state.of(params, tensor), tensor.group, state.count_names[tensor.index]
        if tensor.is_idle:  # its state is checked once it has a gradient
            own.update(copy.deepcopy(own))
            continue
        for name in map(slot_of, own):
            if own.get(name) is not None and (coded := coded_format(name, own)):
                raise ValueError(
                    f'"{tensor.name}" has the state {name!r} both as {coded} and as plain values. A distributed '
                    "checkpoint fills the state that the optimizer already has: give it the saved run's state_dtype."
                )
        slots = state.adopt(step, tensor, paths[tensor], state.slots_of(tensor, paths[tensor]), copies=True)
        if slots.keys() - COMPANIONS.keys() and own.keys().isdisjoint(counts):
            whose = "pytorch_optimizer or Apex" if "step" in runtime.dicts[group] else "another kind of optimizer"
            raise ValueError(f"\"{tensor.name}\" has state but no 'step'. Was it saved by {whose}?")
        is_own = notes[group].get(RULE) == title_in(runtime.dicts[group], runtime.setup.rule)
        for key, value in [(key, value) for key, value in own.items() if key not in slots and key not in counts]:
            if value is None or (name := slot_of(key)) in COMPANIONS:
                del own[key]
            elif name in optional or is_own or not (name in _TORCHS_STATE or RULE in notes[group]):
                own[key] = value.clone() if isinstance(value, torch.Tensor) else value
            elif isinstance(value, torch.Tensor):
                raise ValueError(f'"{tensor.name}" has the state {key!r}, which this rule does not keep.')
        numbers = step.counts.by_tensor[tensor.index, list(counts.values())].tolist()
        state.renew(params, tensor, dict(zip(counts, map(new_count, numbers), strict=False)))


def refuse_lost_state(runtime: TorchRuntime, notes: Groups, found: list[list[str]]) -> None:
    """Raise if a saved group lists state that is not among the names that were `found` for it."""
    narrow = {tensor.group for tensor in runtime.tensors if tensor.is_narrow}
    for group, note in enumerate(notes):
        for name in sorted(set(note.get(STATE_NAMES, ())).difference(found[group])):
            if name not in COMPANIONS:
                advice = "step it until its rule has used all of its state, then load."
            elif group in narrow and not runtime.options.is_rounding_given:
                advice = f'give it rounding="{COMPANIONS[name]}".'
            else:
                continue
            raise ValueError(f"the state {name!r} of group {group} {_ONLY_WHAT_IT_HAS} {advice}")
