"""A torch optimizer's `state_dict`, its loading, and its pickles."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from ..runtime.hyper import hyperparameters_of
from ..runtime.interrupts import uninterrupted
from ..runtime.options import Options
from . import evaluation, keys
from .base import Base
from .evaluation import TrainingWeights
from .params import params_in
from .runtime import Setup
from .state import loading, released, saving
from .state.encoded import with_plain_tensors
from .state.reading import slot_of
from .wrappers import offer_options, on_original


class Checkpointing(Base):
    """Saves and loads the state, the groups, and any training weights that are kept aside."""

    _lists_state = True
    _after_load: Mapping[str, Any] = {}  # values that a load gives these keys, whatever the checkpoint says
    _optional_state: tuple[str, ...] = ()  # that a checkpoint of torch's may hold though the next step will not use it

    @on_original
    def state_dict(self) -> dict[str, Any]:
        """As in torch: the tensors are the live state, not copies."""
        runtime = None

        def inspect(_: object) -> None:
            nonlocal runtime
            with contextlib.suppress(Exception):  # what would stop a step must not cost a checkpoint
                for group in self.param_groups:
                    keys.read_containers(group, self._setup.rule)
                runtime = self._inspected()
                if runtime.inner:
                    runtime.start_state()

        def complete(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            is_sharded = self._runtime and self._runtime.inner  # its state must be cut up whatever else is wrong
            saving.complete(saved, self.param_groups, self._runtime if is_sharded else runtime, self._hyper_keys)
            if self._aside:
                self._aside.add_to(saved, self.param_groups)
            if self._lists_state:
                saving.add_notes(saved, self.param_groups, self._setup.rule, self._steps_taken())
            return saving.with_record(saved, self._setup.options)

        pre, post = self.register_state_dict_pre_hook, self.register_state_dict_post_hook
        with self._lock, pre(inspect), post(complete, prepend=True):
            return super().state_dict()

    @on_original
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a copy of our state or of `torch.optim`'s. If it does not fit, nothing changes."""
        with self._lock, self.register_load_state_dict_pre_hook(lambda _, saved: loading.shielded(saved, state_dict)):
            super().load_state_dict(state_dict)

    def _load(self, entries: dict[Any, Any], groups: list[dict[str, Any]]) -> None:
        """Go on from what torch's `load_state_dict` has matched with our parameters, if all of it fits."""
        given = {key: own.state if isinstance(own, loading.Uncast) else own for key, own in entries.items()}
        state = defaultdict(
            dict, {key: self._converted(dict(own)) if isinstance(own, dict) else own for key, own in given.items()}
        )
        notes = [{key: group.pop(key) for key in saving.NOTES if key in group} for group in groups]
        self._steps_taken()  # the devices must have had their say on the state that is replaced
        try:
            for index, (group, own) in enumerate(zip(groups, self.param_groups, strict=True)):
                if group.get("differentiable") or self._setup.differentiable:  # which is no part of the state
                    group["differentiable"] = self._setup.differentiable
                loading.fill_in(group, own, self._hyper_keys(own), self.defaults, notes[index], index)
                group |= {name: value for name, value in self._after_load.items() if name in group}
            names = [saving.slots_in(map(state.get, group["params"])) for group in groups]
            weights = evaluation.take_from(state, groups)
            released.keep_blocks(groups, state, self._setup.rule)
            record = notes[0].get(saving.STORAGE, {}) if notes else {}
            options = self._setup.options.resuming(record, saving.slots_in(state.values()))
            runtime = self._new_runtime(groups, state, dataclasses.replace(self._setup, options=options))
            loading.take_over(runtime, notes, self._optional_state)
            loading.refuse_lost_state(runtime, notes, names)
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot load this state_dict: {error} The optimizer is as it was.") from None
        self._start_state(runtime)
        with uninterrupted():
            before, self.param_groups = self.param_groups, groups
            vars(self)["state"], self._setup = state, runtime.setup
            if self._aside and self._aside.is_lent:
                self._aside.put_back(but=self._aside.written() | weights.keys())
            self._aside = TrainingWeights(weights, self._setup.differentiable) if weights else None
            if self._backward:
                self._backward.close()
                self._backward.watch(params_in(groups))  # a load of the model may have swapped them
            self._use(runtime, [([], runtime)], groups, state, before)

    def _hyper_keys(self, group: Mapping[str, Any]) -> set[str]:
        """The keys of a group that are hyperparameters. The others are the user's own."""
        return {*self.defaults, *(hyperparameters_of(group["rule"]) if "rule" in group else ())}

    def _converted(self, state: Any) -> Any:
        """One parameter's state from a checkpoint, in the rule's terms."""
        return state

    def __copy__(self) -> Any:
        """As in torch, the copy shares the state. A pickle has int8 and int4 state in other dicts."""
        new = type(self).__new__(type(self))
        new.__setstate__(self.__getstate__() | {"state": self.state})
        return new

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if any(with_plain_tensors(own) is not own for own in state["state"].values()):
            state["state"] = defaultdict(dict, {key: with_plain_tensors(own) for key, own in state["state"].items()})
        weights = self._aside.current() if self._aside else {}
        own = {"_setup": released.plain_setup(self._setup), "_given_options": self._given_options}
        return state | own | {"_steps": self._steps_taken(), "_training_weights": weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.keys() == {"state", "param_groups"}:  # torch's `load_state_dict` ends here
            return self._load(state["state"], state["param_groups"])
        if "_setup" not in state:  # as scripts reset the state
            self.state = state.get("state", self.state)
            return torch.optim.Optimizer.__setstate__(self, state)
        state = dict(released.as_plain_data(state))
        setup, weights = state.pop("_setup"), state.pop("_training_weights")
        self._setup = Setup(**setup | {"options": Options(**setup["options"])})
        self._prepare(state.pop("_steps") or 0)
        torch.optim.Optimizer.__setstate__(self, state)
        released.keep_blocks(self.param_groups, state["state"], self._setup.rule)
        offer_options(self)
        self._listed, self._is_made = set(map(id, params_in(self.param_groups))), True
        self._aside = TrainingWeights(weights, self._setup.differentiable) if weights else None
        if any(slot_of(key) != str(key) for own in state["state"].values() if isinstance(own, dict) for key in own):
            runtime = self._inspected()  # finding int8 or int4 state puts it under torch's keys
            runtime.state.held(step := runtime.look_ahead(), runtime.paths_of(step))
        if self._backward:
            self._backward.watch(params_in(self.param_groups))
