"""Does random things to our optimizer and to torch's, as trainers do, and compares the two after each."""

import collections
import copy
import pickle

import pytest
import torch
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from pytorch.twins import make_params, noise, params_of, through_a_file

import fusedopt.torch as ft

CLASSES = {
    "AdamW": {},
    "Adam": {"amsgrad": True, "betas": (0.8, 0.7), "weight_decay": 0.1},
    "SGD": {"momentum": 0.9, "dampening": 0.5},
    "NAdam": {},
    "RMSprop": {"momentum": 0.5, "alpha": 0.8},
    "Adafactor": {},
}
SHAPES = [(5, 7), (9,), (5, 7), (3, 2)]


def reassign_data(own, key):
    own[key].data = own[key] * 2


def share(value):
    return value.clone().share_memory_()


def with_gaps(value):
    return torch.stack([value, value], -1)[..., 1]


def transposed(value):
    return value.t().contiguous().t()


# Each doubles an entry, which leaves a count whole and a variance positive.
EDITS = {
    "in place": lambda own, key: own[key].mul_(2),
    "in place through .data": lambda own, key: own[key].data.mul_(2),
    "through NumPy": lambda own, key: own[key].numpy().__imul__(2),
    "by replacing": lambda own, key: own.update({key: own[key] * 2}),
    "by assigning .data": reassign_data,
}
# None changes a value. They are done to ours alone, as torch cannot step all of the results.
MOVES = {
    "to a copy": torch.clone,
    "to float64": torch.Tensor.double,
    "to float32": torch.Tensor.float,
    "to other strides": transposed,
    "to a view with gaps": with_gaps,
    "to shared memory": share,
    "to shared memory in place": torch.Tensor.share_memory_,
}
DELETIONS = {
    "pop": lambda optimizer, param: optimizer.state.pop(param, None),
    "clear": lambda optimizer, param: optimizer.state[param].clear(),
    "an empty dict": lambda optimizer, param: optimizer.state.update({param: {}}),
    "clear all": lambda optimizer, param: optimizer.state.clear(),
    "a new dict for all": lambda optimizer, param: setattr(optimizer, "state", collections.defaultdict(dict)),
}
COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda optimizer: pickle.loads(pickle.dumps(optimizer))}

places = st.sampled_from(range(12))
subsets = st.sampled_from(range(256))  # a bit for each parameter that has no gradient


def one_of(names):
    return st.sampled_from(list(names))


def action(**strategies):
    """A rule that is mostly followed by a step, since a lost edit shows only then, and always by a comparison."""

    def decorate(method):
        def run(self, absent, pauses, **arguments):
            method(self, **arguments)
            if not pauses:
                self.step(absent)
            self.compare(self.looks_at)

        run.__name__ = method.__name__
        return rule(absent=st.just(0) | subsets, pauses=one_of([False, False, True]), **strategies)(run)

    return decorate


class SideBySide(RuleBasedStateMachine):
    def __init__(self, name):
        super().__init__()
        self.name, self.seed, self.both = name, 100, []
        for module in (ft, torch.optim):
            params = make_params(SHAPES)
            groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.02}]
            self.both.append(getattr(module, name)(groups, lr=0.05, **CLASSES[name]))

    @initialize(looks_at=one_of(["state", "state_dict", "weights"]), absent=subsets)
    def start(self, looks_at, absent):
        """A look at the state could mend it, so some runs compare only the weights until they end."""
        self.looks_at = looks_at
        self.step(absent)

    def teardown(self):
        self.step(0)
        self.compare("state_dict")
        self.compare("state")

    def each(self, place):
        """Each optimizer, with its parameter at that place."""
        return [(own, params_of(own)[place % len(params_of(own))]) for own in self.both]

    def keys(self, own):
        """torch's SGD has no count, but keeps ours if it loads one."""
        return sorted(key for key in own if (self.name, key) != ("SGD", "step"))

    def step(self, absent):
        self.seed += 100
        for optimizer in self.both:
            for i, param in enumerate(params_of(optimizer)):
                param.grad = None if absent >> i & 1 else noise(param.shape, self.seed + i)
            optimizer.step()

    def compare(self, looks_at):
        def seen(optimizer):
            params = params_of(optimizer)
            found = {(i, "weight"): param.detach() for i, param in enumerate(params)}
            if looks_at == "state":
                state = {i: optimizer.state.get(param, {}) for i, param in enumerate(params)}
            else:
                state = optimizer.state_dict()["state"] if looks_at == "state_dict" else {}
            return found | {(i, key): own[key] for i, own in state.items() for key in self.keys(own)}

        ours, theirs = map(seen, self.both)
        assert ours.keys() == theirs.keys()
        for key, value in theirs.items():
            tolerance = 0 if key[1] == "step" else 2e-5
            assert ours[key].shape == value.shape, key
            assert torch.allclose(ours[key].double(), value.double(), tolerance, tolerance), (key, ours[key], value)

    @action(subsets=st.lists(subsets, max_size=3))
    def take_steps(self, subsets):
        for absent in subsets:
            self.step(absent)

    @action(place=places, lr=one_of([0.01, 0.0, 0.1]))
    def change_a_rate(self, place, lr):
        for optimizer in self.both:
            optimizer.param_groups[place % len(optimizer.param_groups)]["lr"] = lr

    @action(shape=one_of(SHAPES))
    def add_a_group(self, shape):
        for optimizer in self.both:
            optimizer.add_param_group({"params": [torch.nn.Parameter(noise(shape, self.seed))], "lr": 0.03})

    @action(stage=one_of([2, 3]), subset=subsets)
    def show_one_group_at_a_time(self, stage, subset):
        """DeepSpeed's ZeRO-2 takes the other groups out of the list, and ZeRO-3 empties them."""
        wholes = [(own, own.param_groups, [group["params"] for group in own.param_groups]) for own in self.both]
        for shown in range(len(self.both[0].param_groups)):
            for optimizer, groups, lists in wholes:
                if stage == 2:
                    optimizer.param_groups = [groups[shown]]
                else:
                    for i, group in enumerate(groups):
                        group["params"] = lists[i] if i == shown else []
            self.step(subset >> shown)
        for optimizer, groups, lists in wholes:
            optimizer.param_groups = groups
            for group, params in zip(groups, lists, strict=True):
                group["params"] = params

    @action(place=places, entry=places, how=one_of(EDITS))
    def edit_an_entry(self, place, entry, how):
        for optimizer, param in self.each(place):
            if keys := self.keys(own := optimizer.state.get(param, {})):
                EDITS[how](own, keys[entry % len(keys)])

    @action(place=places, count=one_of([1, 7, 0, 1000]), in_place=st.booleans())
    def set_a_count(self, place, count, in_place):
        for optimizer, param in self.each(place):
            if "step" in self.keys(own := optimizer.state.get(param, {})):
                own["step"] = own["step"].fill_(count) if in_place else torch.tensor(float(count))

    @action(place=places, how=one_of(MOVES))
    def move_state(self, place, how):
        optimizer, param = self.each(place)[0]
        own = optimizer.state.get(param, {})
        own.update({key: MOVES[how](value) for key, value in own.items()})

    @action(place=places, how=one_of(DELETIONS))
    def delete_state(self, place, how):
        for optimizer, param in self.each(place):
            DELETIONS[how](optimizer, param)

    @action(sources=one_of([(1, 0), (0, 1), (0, 0), (1, 1)]), rewinds=st.booleans(), anew=st.booleans())
    def load(self, sources, rewinds, anew):
        saved = [through_a_file(optimizer.state_dict()) for optimizer in self.both]
        if rewinds:
            self.step(0)
        if anew:
            groups = [[{"params": list(group["params"])} for group in own.param_groups] for own in self.both]
            self.both = [type(own)(new, **CLASSES[self.name]) for own, new in zip(self.both, groups, strict=True)]
        for optimizer, source in zip(self.both, sources, strict=True):
            optimizer.load_state_dict(copy.deepcopy(saved[source]))

    @action(how=one_of(COPIES))
    def go_on_with_a_copy(self, how):
        """The originals take another step, which must not reach the copies."""
        copies = list(map(COPIES[how], self.both))
        self.step(0)
        self.compare("weights")
        self.both = copies

    @action(place=places, added=one_of([2, 0]), how=one_of(["with its state", "without state", "through .data"]))
    def swap_a_parameter(self, place, added, how):
        def longer(value, rows):
            return torch.cat([value, value[:added]]) if value.shape[:1] == (rows,) else value

        for optimizer, old in self.each(place):
            rows, own, old.grad = len(old), optimizer.state.pop(old, {}), None
            values = longer(old.detach(), rows)
            if how == "through .data":
                new, old.data = old, values
            else:
                new = torch.nn.Parameter(values)
                for group in optimizer.param_groups:
                    group["params"][:] = [new if param is old else param for param in group["params"]]
            if own and how != "without state":
                optimizer.state[new] = {key: longer(value, rows) for key, value in own.items()}


@pytest.mark.parametrize("name", CLASSES)
def test_whatever_is_done_to_both_leaves_ours_like_torchs(name):
    machine = seed(name)(lambda: SideBySide(name))
    # Shrinking would take minutes, and a failure lists at most 20 actions without it.
    run_state_machine_as_test(
        machine, settings=settings(max_examples=10, stateful_step_count=20, phases=[Phase.generate])
    )
