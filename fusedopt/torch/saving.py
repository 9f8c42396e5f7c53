"""What a `state_dict` holds beyond torch's, and the checks that one must pass to be loaded."""

import contextlib
import copy
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from ..checkpoint.unsaved import likely_unsaved, not_given_again
from ..formats import COMPANIONS, coded_format
from ..language.rule import Definition, Rule, as_rule, layers_of, title_of
from ..runtime import options
from .backend import as_array, as_tensor, unsupported
from .binding import Binding, Groups
from .homes import cut_up
from .mirror import slot_of
from .shared_memory import is_shared

# An optimizer that was pickled whole names the class of its options by the module that it was in then.
sys.modules["fusedopt.engine.options"] = options

# Keys of the saved groups of an `Optimizer`, whose state no class describes. A load adds the last.
NOTES = RULE, STATE_NAMES, STEPS, STORAGE = "rule_name", "state_names", "steps_taken", "fusedopt.storage"

_TORCHS_STATE = {
    "acc_delta", "ax", "col_var", "eta", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq",
    "momentum_buffer", "mu", "mu_product", "prev", "row_var", "square_avg", "step_size", "sum", "variance",
}  # fmt: skip


class Uncast:
    """Carries a parameter's state through torch's `load_state_dict`, which would cast it to the parameter's dtype."""

    def __init__(self, state: Any) -> None:
        """Tensors that have come from another process are in shared memory, and must not be stepped there."""
        is_dict = isinstance(state, dict)
        self.state = {key: own.clone() if is_shared(own) else own for key, own in state.items()} if is_dict else state


def is_saved(value: Any, is_hyper: bool = True) -> bool:
    """Rules, schedules and inputs for each element are not: the optimizer that loads keeps its own."""
    if isinstance(value, tuple | list | dict):
        return all(is_saved(item, is_hyper) for item in (value.values() if isinstance(value, dict) else value))
    if hasattr(value, "shape"):
        return not is_hyper or all(size == 1 for size in value.shape)
    return not (callable(value) or isinstance(value, Rule | Definition))


def complete(
    saved: dict[str, Any], groups: Groups, binding: Binding | None, hyper_keys: Callable[[Any], Collection[str]]
) -> None:
    """Finish what torch's `state_dict` has packed."""
    state = saved["state"] = {key: _alias(own) for key, own in saved["state"].items()}
    keys: dict[int, int] = {}
    for group, packed in zip(groups, saved["param_groups"], strict=True):
        keys |= dict(zip(map(id, group["params"]), packed["params"], strict=True))
        hyper = hyper_keys(group)
        for name in [name for name, value in packed.items() if not is_saved(value, name in hyper)]:
            # A flattened distributed checkpoint needs every key, and none looks for an empty dict on the disk.
            packed[name] = {}
    if binding:
        with contextlib.suppress(Exception):  # a schedule that has run out, or a bad rate, must not cost a checkpoint
            for member, names in binding.mirror.unstarted(binding.runtime.begin()).items():
                state[keys[id(member.param)]] |= dict.fromkeys(names)  # `None` tells it from state that was lost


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


def spread(saved: dict[str, Any], groups: Groups, binding: Binding) -> None:
    """Cut up the state that one rank holds for all, as a distributed checkpoint takes plain tensors to be replicas."""
    pairs = zip(groups, saved["param_groups"], strict=True)
    keys = {id(p): key for group, packed in pairs for p, key in zip(group["params"], packed["params"], strict=True)}
    for member in binding.members if binding.peers else ():
        if (own := saved["state"].get(keys.get(id(member.param)))) and (held := binding.mirror.at_home(member)):
            own |= cut_up(member, {key: pair for key, pair in held.items() if key in own})


def _alias(value: Any) -> Any:
    """The runtime's memory in a storage of its own, which `share_memory_` can move without taking the state along."""
    if isinstance(value, dict):
        return {key: _alias(item) for key, item in value.items()}
    is_plain = type(value) is torch.Tensor and value.is_cpu and not unsupported(value)
    is_ours = is_plain and not value.untyped_storage().resizable() and not value.is_shared()
    return as_tensor(as_array(value)) if is_ours else value


def add_notes(saved: dict[str, Any], groups: Groups, rule: Rule, steps: int | None) -> None:
    for group, packed in zip(groups, saved["param_groups"], strict=True):
        names = {slot_of(str(name)) for key in packed["params"] for name in saved["state"].get(key, ())}
        packed |= {RULE: _title(group, rule), STATE_NAMES: sorted(names), STEPS: steps or 0}


def steps_in(notes: Groups) -> int | None:
    """What schedules count by. Without it, that is the largest count of a parameter."""
    steps = notes[0].get(STEPS, 0) if notes else 0
    if type(steps) is not int or not 0 <= steps < 2**62:
        raise ValueError(f"its {STEPS!r} is {steps!r}, but must be a whole number from 0 up.")
    return steps or None


def _title(group: dict[str, Any], rule: Rule) -> str:
    return title_of(layers_of(as_rule(group.get("rule", rule))))


def check(binding: Binding, groups: Groups, rule: Rule, notes: Groups, optional: Collection[str]) -> None:
    """Refuse state that has parts missing or is another rule's. `notes` are what the saved groups say of themselves.

    State that the next step does not use is kept if the same rule saved it, or if it is `optional`. So is what
    no optimizer of torch's keeps, in a checkpoint that names no rule: wrappers such as Lookahead put their own there.
    """
    mirror = binding.mirror
    is_own = [note.get(RULE) == _title(group, rule) for note, group in zip(notes, groups, strict=True)]
    # A schedule, which may have run out, is asked only if its last value speaks against the checkpoint.
    missing = mirror.unstarted(binding.runtime.look_ahead()) and mirror.unstarted(binding.runtime.begin())
    for member, names in missing.items():
        raise ValueError(f'"{member.name}" has no state {names[0]!r}. Was it saved by another kind of optimizer?')
    found: list[set[str]] = [set() for _ in notes]
    for member in binding.members:
        home, own, counts = member.tensor.group, mirror.entries.get(member.param, {}), mirror.count_names(member)
        found[home].update(slot_of(str(key)) for key in own)
        for name in (name for name in map(slot_of, map(str, own)) if own.get(name) is not None):
            if coded := coded_format(name, own):
                raise ValueError(
                    f'"{member.name}" has the state {name!r} both as {coded} and as plain values. A distributed '
                    "checkpoint fills the state that the optimizer already has: give it the saved run's state_dtype."
                )
        if member.tensor.slots.keys() - COMPANIONS.keys() and own.keys().isdisjoint(counts):
            raise ValueError(f"\"{member.name}\" has state but no 'step'. Was it saved by another kind of optimizer?")
        for key, value in list(own.items()):
            name = slot_of(str(key))
            if name in member.tensor.slots or name in counts:
                continue
            if value is None or name in COMPANIONS:
                del own[key]
            elif name in optional or is_own[home] or not (name in _TORCHS_STATE or RULE in notes[home]):
                own[key] = value.clone() if isinstance(value, torch.Tensor) else value
            elif isinstance(value, torch.Tensor):
                raise ValueError(f'"{member.name}" has the state {key!r}, which this rule does not keep.')
    for idle in binding.idle:  # its state is checked once it has a gradient
        if isinstance(kept := mirror.entries.get(idle.param), dict):
            kept.update(copy.deepcopy(kept))
            found[idle.group].update(slot_of(str(key)) for key in kept)
    narrow = {member.tensor.group for member in binding.members if member.tensor.is_narrow}
    for home, note in enumerate(notes):
        for name in sorted(COMPANIONS.keys() & set(note.get(STATE_NAMES, ())) - found[home]):
            if home in narrow and not binding.runtime.options.is_rounding_given:
                raise ValueError(
                    f"the state {name!r} of group {home} was saved, but is missing. A distributed checkpoint loads "
                    f'only what the optimizer already has: give it rounding="{COMPANIONS[name]}".'
                )
        for name in sorted(set(note.get(STATE_NAMES, ())) - found[home] - COMPANIONS.keys()):
            raise ValueError(
                f"the state {name!r} of group {home} was saved, but is missing. A distributed checkpoint loads only "
                "what the optimizer already has: step it until its rule has used all of its state, then load."
            )
