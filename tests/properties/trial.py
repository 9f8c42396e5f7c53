"""Takes a case's steps, and holds each against the model, and against a twin that must give the same bits."""

import contextlib
import re
from collections import Counter
from unittest import mock

import numpy as np

from fusedopt.backends.llvm import runtime
from fusedopt.backends.numpy import NumpyBackend
from fusedopt.backends.opencl import devices
from fusedopt.compiler.kernel import Target

from . import intervals
from .intervals import ELEMENT, MODEL, WIDE, shape_of, widened
from .model import Given, Layer, Model, report_totals, shared_key
from .storage import SINGLE, full_weight, gap, narrowed, rounded
from .subject import Subject, gradient_of, mask_of, named_rate, schedule, weights_of


# Threads share even small work, which they would otherwise leave to one.
@mock.patch.multiple(runtime, THREADED_FROM=0, _BYTES_PER_THREAD=1)
def run_case(case):
    """Raises if fusedopt is wrong. Returns a tally of what was checked."""
    with _as_for_a_gpu(case.team) if case.team else contextlib.nullcontext():
        return _run(case)


@contextlib.contextmanager
def _as_for_a_gpu(team):
    """OpenCL runs real teams. The interpreter takes a tile at once, so it shows the tiles and their partial sums."""
    target = Target(16, team=team)
    with mock.patch.object(devices, "target_of", lambda _: target), mock.patch.object(NumpyBackend, "target", target):
        yield


def _run(case):
    if case.options.get("hogwild") and case.options.get("state_dtype") == "int8":
        with _refused("int8.*hogwild"):
            Subject(case, case.setup)
        return Counter(["refused"])
    trial = _Trial(case)
    for number, step in enumerate(case.steps):
        try:
            trial.take(number, step)
        except Exception as error:
            error.add_note(f"at step {number}")
            raise
    return trial.tally


@contextlib.contextmanager
def _refused(reason):
    try:
        yield
    except ValueError as error:
        if not re.search(reason, str(error)):
            raise
    else:
        raise AssertionError(f"not refused for {reason}")


def assert_same_bits(first, second, what):
    """Of arrays or dicts of them. All NaNs count as one."""
    if isinstance(first, dict):
        assert first.keys() == second.keys(), f"{what}: {sorted(first)} against {sorted(second)}"
        for key in first:
            assert_same_bits(first[key], second[key], f"{what} [{key}]")
        return
    first, second = np.asarray(first), np.asarray(second)
    assert (first.dtype, first.shape) == (second.dtype, second.shape), f"{what}: another dtype or shape"
    a, b = first.astype(np.float64), second.astype(np.float64)
    wrong = (a.view(np.uint64) != b.view(np.uint64)) & ~(np.isnan(a) & np.isnan(b))
    assert not wrong.any(), f"{what}: {wrong.sum()} of {a.size} differ, first {a[wrong][0]!r} and {b[wrong][0]!r}"


class _Trial:
    def __init__(self, case):
        self.case, self.options, self.model, self.tally = case, case.options, Model(), Counter()
        self.subject, self.twin = Subject(case, case.setup), Subject(case, case.twin)
        self.functions, self.hyper = {"fo": intervals}, {}
        exec(compile(case.source, "<generated>", "exec"), self.functions)

    def take(self, number, step):
        if step.resume:
            self.twin.resume(step.resume)
            self.tally["resumed"] += 1
        self.hyper |= step.from_now
        grads = {name: gradient_of(self.case, name, grad, number) for name, grad in step.grads.items()}
        for subject in (self.subject, self.twin):
            subject.opt.hyper.update(step.from_now)
            subject.load_gradients(step, grads)
            for name, placed in subject.params.items() if step.overwrite else ():
                placed.write(weights_of(self.case, name, number))
        self.weights, self.state = self.subject.weights(), self.subject.state()
        if step.evaluate:
            self.evaluate()
        with np.errstate(all="ignore"):
            given = {name: self.given(name, step.once, *grads[name], step.grad_scale) for name in grads}
            outcomes = self.model.predict(given)
        if reasons := self.refusals(step, given, outcomes):
            for subject in (self.subject, self.twin):
                with _refused("|".join(reasons)):
                    subject.take(step)
            self.tally["refused"] += 1
            self.check_still(grads, cleared=False)
            return
        result, twin_result = self.subject.take(step), self.twin.take(step)
        is_finite = all(np.isfinite(values).all() for values, _ in grads.values())
        skipped = not is_finite and self.options.get("skip_nonfinite", False)
        if step.call != "updates":
            assert result.skipped == twin_result.skipped == skipped, "skipped"
            assert_same_bits(dict(result), dict(twin_result), "the twin's report")
        if skipped:
            self.tally["skipped"] += 1
            self.check_still(grads, self.options.get("zero_grads"))
        else:
            with np.errstate(all="ignore"):
                self.check_step(step, given, outcomes, result)
            self.check_gradients(grads, self.options.get("zero_grads"))
        assert_same_bits(self.subject.weights(), self.twin.weights(), "the twin's weights")
        assert_same_bits(self.started(self.subject.state()), self.started(self.twin.state()), "the twin's state")

    def layers(self, name, once):
        group = self.case.groups[self.case.tensors[name].group]
        lr = {"number": 0.1, "schedule": schedule(self.model.steps), "named": named_rate(name)}[group.lr]
        hyper = {"lr": lr, "k": group.k, "mask": mask_of(self.case, name) if group.mask else 1.0} | self.hyper | once
        *wrappers, rule = (self.functions[layer] for layer in group.layers)
        layers = [Layer(wrapper, wrapper.__kwdefaults__, f"{wrapper.__name__}.") for wrapper in wrappers]
        return [*layers, Layer(rule, rule.__kwdefaults__ | hyper, "")]

    def given(self, name, once, values=None, indices=None, scale=1.0):
        stored, state = self.weights[name], self.state[name]
        precision = WIDE if stored.dtype == np.float64 else SINGLE
        given = Given(self.layers(name, once), full_weight(stored, state), precision, state)
        if values is None:
            return given
        grad, rows, slack = values.astype(np.float64), None, 0
        if indices is not None:
            rows, places, repeats = np.unique(indices.ravel(), return_inverse=True, return_counts=True)
            terms = grad.reshape(indices.size, *stored.shape[1:])
            grad, size = np.zeros((2, len(rows), *stored.shape[1:]))
            np.add.at(grad, places, terms)
            np.add.at(size, places, abs(terms))
            slack = (size.T * (repeats - 1)).T * float(precision.eps)
        return given._replace(grad=widened((grad - slack) / scale, (grad + slack) / scale, precision, 2), rows=rows)

    def refusals(self, step, given, outcomes):
        sparse = [name for name in given if given[name].rows is not None]
        reasons = {
            r"accumulate.*Rows": any("accumulate." in outcomes[name].ran for name in sparse),
            r"updates.*nearest": step.call == "updates" and self.options.get("rounding", "nearest") != "nearest",
        }
        return [reason for reason, applies in reasons.items() if applies]

    def started(self, state):
        """Whether state shows before a rule has used it is left open."""
        return {
            name: {key: x for key, x in own.items() if (name, key) in self.model.slots or key.endswith("step")}
            for name, own in state.items()
        }

    def check_still(self, grads, cleared):
        assert_same_bits(self.weights, self.subject.weights(), "weights that must not move")
        assert_same_bits(self.started(self.state), self.started(self.subject.state()), "state that must not move")
        self.check_gradients(grads, cleared)

    def check_gradients(self, grads, cleared):
        for name, (values, _) in grads.items():
            expected = np.zeros_like(values) if cleared else values
            assert_same_bits(expected, self.subject.grads[name].read(), f"the gradient [{name}]")

    def evaluate(self):
        with self.subject.opt.evaluating():
            shown = self.subject.weights()
        for name, stored in self.weights.items():
            with np.errstate(all="ignore"):
                weight = self.model.evaluation_weight(name, self.given(name, {}))
                if weight is None:
                    assert_same_bits(stored, shown[name], f"the evaluation weight [{name}]")
                else:
                    self.within(shown[name], *rounded(weight.low, weight.high, stored.dtype), "evaluation", name)
        self.check_still({}, False)

    def check_step(self, step, given, outcomes, result):
        weights, state = self.subject.weights(), self.subject.state()
        for name, outcome in outcomes.items():
            self.check_state(name, given[name], outcome, state[name])
            if step.call == "updates":
                self.check_update(name, given[name], outcome.weight, *result[name])
            else:
                self.check_weight(name, given[name].rows, outcome.weight, weights[name], state[name])
        for name in [name for name in weights if name not in outcomes or step.call == "updates"]:
            assert_same_bits(self.weights[name], weights[name], f"a weight that must not move [{name}]")
        for (name, key), slot in self.model.slots.items():
            if slot.level != MODEL and (name not in outcomes or key not in outcomes[name].stores):
                assert_same_bits(self.state[name][key], state[name][key], f"state that must not move [{name} {key}]")
        if step.call != "updates":
            totals = report_totals(outcomes)
            assert set(result) == set(totals), f"reports: {sorted(result)} against {sorted(totals)}"
            for label, bounds in totals.items():
                self.within(np.array([result[label]]), *bounds, "report", label)

        self.model.commit(outcomes)
        self.tally["steps"] += 1
        for (name, key), slot in self.model.slots.items():
            if slot.level == MODEL:
                self.model.shared[shared_key(self.layers(name, {}), key)] = state[name][key]
        for name in weights:
            for layer in self.layers(name, {}):
                count, expected = state[name][layer.prefix + "step"], self.model.counts[name, layer.prefix]
                assert count == expected, f"the count [{name} {layer.prefix}step] is {count}, not {expected}"

    def check_state(self, name, given, outcome, state):
        shape, rows = given.weight.shape, given.rows
        starts = self.model.starts_of_all_rows(name, given) if rows is not None and outcome.starts else {}
        for key, value in (outcome.starts | outcome.stores).items():
            slot, held = outcome.slots[key], state[key]
            expected_shape = shape_of(slot.axes, shape) if slot.axes else ()
            assert held.shape == expected_shape, f"the shape of state [{name} {key}] is {held.shape}"
            parts = [(held, value.low, value.high)]
            if rows is not None and 0 in slot.axes:
                parts = [(held[rows], value.low, value.high)]
                others = np.setdiff1d(np.arange(shape[0]), rows)
                if key in starts:
                    parts.append((held[others], starts[key].low[others], starts[key].high[others]))
                else:
                    assert_same_bits(self.state[name][key][others], held[others], f"unlisted state [{name} {key}]")
            for part, *bounds in parts:
                low, high = (np.reshape(bound, part.shape) for bound in bounds)
                if slot.level == ELEMENT and slot.from_constant:
                    low, high = narrowed(low, high, self.options.get("state_dtype"), held.size)
                self.within(part, low, high, "state", f"{name} {key}")

    def check_weight(self, name, rows, weight, stored, state):
        rounding = self.options.get("rounding", "stochastic") if stored.itemsize == 2 else None
        full, bounds = (
            full_weight(stored, state),
            rounded(weight.low, weight.high, stored.dtype, rounding == "stochastic"),
        )
        if rows is not None:
            assert_same_bits(*(np.delete(w, rows, 0) for w in (self.weights[name], stored)), f"unlisted rows [{name}]")
            stored, full = stored[rows], full[rows]
        self.within(stored, *bounds, "weight", name)
        if rounding in ("master", "kahan"):
            slack = 0 * bounds[0] + (gap(abs(full), stored.dtype) * 2.0**-8 if rounding == "kahan" else 0)
            self.within(full, *widened(weight.low - slack, weight.high + slack, SINGLE), "full weight", name)

    def check_update(self, name, given, weight, rows, update):
        old = given.weight
        if given.rows is not None:
            assert np.array_equal(rows, given.rows), f"the rows of the update [{name}]"
            old = old[rows]
        dtype = self.weights[name].dtype
        is_unrounded = dtype.itemsize == 2 and "rounding" not in self.options
        low, high = rounded(weight.low, weight.high, np.dtype("float32") if is_unrounded else dtype)
        self.within(update, *widened(low - old, high - old, given.precision), "update", name)

    def within(self, actual, low, high, kind, name):
        assert actual.shape == np.shape(low), f"the shape of the {kind} [{name}] is {actual.shape}"
        actual, known = actual.astype(np.float64), np.isfinite(low) & np.isfinite(high)
        wrong = known & ~((low <= actual) & (actual <= high))
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist()) if wrong.ndim else ()
            raise AssertionError(
                f"the {kind} [{name}]: {wrong.sum()} of {wrong.size} are out of bounds, first at {at}: "
                f"{actual[at]} is not from {low[at]} to {high[at]}"
            )
        if actual.size:
            self.tally["arrays"] += 1
            self.tally["tight arrays"] += bool(np.mean(known & (high - low <= 0.02 * abs(actual))) > 0.9)
