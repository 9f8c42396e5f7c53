"""Steps captured in a CUDA graph of the simulated driver."""

import gc
import warnings

import numpy as np
import pytest
import simulator
from gpu.common import Pair, noise, number
from runtime.common import momentum
from simulator import cupy

import fusedopt as fo

ADAMW = fo.rules.adamw(lr=0.1)


class Captured(Pair):
    def __init__(self, rule, *shapes, warm_up=1, **options):
        super().__init__(rule, *shapes, **{"capturable": True} | options)
        self.buffers = self.put(self.grads(0))
        for step in range(warm_up):
            self.both(step)

    def capture(self, *more):
        with simulator.Graph() as self.graph:
            self.report = self.step(self.buffers, *more)
        return self

    def replay(self, seed):
        for name, values in self.grads(seed).items():
            self.buffers[name][...] = values
        with simulator.no_waiting():
            self.graph.replay()

    def refuses(self, error, words, *more):
        with pytest.raises(error, match=words):
            self.capture(*more)
        self.graph.replay()
        self.assert_same(1e-6)


def test_replays_follow_the_count_the_rate_the_scale_and_the_flag():
    pair = Captured(fo.rules.clip_by_global_norm(ADAMW, max_norm=2.0))
    lr, scale, found = number(0.5), number(1), number(0)
    pair.opt.hyper["lr"] = lr
    pair.capture(scale, None, found).assert_same(1e-6)
    for step in range(5):
        lr[...], scale[...], found[...] = 0.5**step, step + 1, step == 2
        pair.replay(step)
        assert pair.report.skipped == (step == 2)
        if step != 2:
            expected = pair.host.step(pair.grads(step), lr=0.5**step, grad_scale=step + 1)
            assert dict(pair.report) == pytest.approx(dict(expected))
    pair.assert_same(1e-6)
    assert pair.opt.state["a"]["step"] == 5


def test_each_replay_has_its_own_noise():
    @fo.rule
    def noisy(p, g, s):
        return p - g * s.t + fo.normal()

    pair = Captured(noisy, dtype="bfloat16", rounding="stochastic").capture()
    for step in range(3):
        pair.replay(step), pair.host.step(pair.grads(step))
    pair.assert_same()


def test_steps_of_some_tensors_and_a_second_graph_between_replays():
    pair = Captured(ADAMW).capture()
    first = pair.graph
    for step in range(3):
        pair.replay(step), pair.host.step(pair.grads(step))
        pair.both(step, ["b"])
        pair.graph = first if step else pair.capture().graph
    pair.assert_same(1e-6)
    assert [own["step"] for own in pair.opt.state.values()] == [4, 7]


def test_a_capture_right_after_a_load_or_a_step_that_was_skipped():
    pair = Captured(ADAMW, warm_up=0)
    pair.host.step(pair.grads(0))
    for name, values in pair.expected.items():
        pair.params[name][...] = values
    pair.opt.load_state_dict(pair.host.state_dict())
    for _ in range(2):
        pair.capture().replay(1), pair.host.step(pair.grads(1))
        pair.step(pair.buffers, 1.0, None, number(1))
    pair.assert_same(1e-6)


def test_sparse_gradients_and_a_bad_index_in_a_replay():
    pair, values = Captured(ADAMW, {"a": (20, 3)}), noise((4, 3), 0)
    indices = cupy.zeros(4, "int64")
    pair.buffers = {"a": fo.Rows(indices, cupy.asarray(values))}
    pair.capture()
    for rows in ([1, 2, 1, 19], [0, 20, 1, 1], [7, 7, 7, 3]):
        indices[...] = rows
        pair.graph.replay()
        if 20 not in rows:
            pair.host.step({"a": fo.Rows(rows, values)})
    with pytest.warns(RuntimeWarning, match='a replay .* skipped its step, as the index at place 1 for "a"'):
        pair.assert_same(1e-6)


@pytest.mark.parametrize(("last", "reads", "count"), [(-1, False, 1), (-1, True, 1), (0.25, False, 0)])
def test_a_run_that_ends_on_a_skipped_replay_warns_once(last, reads, count):
    pair, lr = Captured(ADAMW), number(0.5)
    pair.opt.hyper["lr"] = lr
    pair.step(pair.buffers)
    pair.capture()
    lr[...] = last
    pair.graph.replay()
    pair.params["a"].get()  # waits for the replay
    gc.collect()
    with warnings.catch_warnings(record=True, action="always") as seen:
        if reads:
            pair.opt.state_dict()
        del pair
        gc.collect()
    assert sum("as lr failed" in str(own.message) for own in seen) == count


def test_matrix_products_are_captured():
    pair, lr = Captured(fo.rules.muon, {"a": (6, 8)}), number(0.5)
    pair.opt.hyper["lr"] = lr
    pair.capture()
    lr[...] = 0.25
    pair.replay(1), pair.host.step(pair.grads(1), lr=0.25)
    pair.assert_same(1e-4)


@fo.rule
def warming(p, g, s, *, lr=0.5, steps=3.0):
    if s.t <= steps:
        return p
    return p - lr * g


class TestRefusals:
    def test_without_capturable(self):
        Captured(ADAMW, capturable=False).refuses(RuntimeError, "capturable=True")

    def test_before_there_is_state(self):
        pair = Captured(ADAMW, warm_up=0)
        pair.refuses(RuntimeError, "\"a\" has no state 'exp_avg' yet")
        pair.both(0)
        pair.assert_same(1e-6)

    def test_what_only_the_host_knows(self):
        pair = Captured(momentum)
        pair.refuses(RuntimeError, "whether to skip it is known on the host", 1.0, None, False)
        pair.opt.hyper["lr"] = lambda step: 0.5
        pair.refuses(RuntimeError, "lr is computed on the host")

    @pytest.mark.parametrize("steps", [3, 123_457])
    def test_a_branch_on_the_count_that_has_not_settled(self, steps):
        Captured(warming(steps=steps)).refuses(fo.RuleError, r"(?s)warming cannot be captured.*if s.t <= steps")

    def test_but_not_one_that_has(self):
        pair = Captured(warming, warm_up=3).capture()
        pair.replay(0), pair.host.step(pair.grads(0))
        pair.assert_same()

    def test_a_branch_that_comes_round(self):
        Captured(fo.rules.lookahead(momentum)).refuses(fo.RuleError, "depends on the count")

    def test_a_branch_on_a_number_that_the_device_holds(self):
        pair = Captured(warming, warm_up=3)
        pair.opt.hyper["steps"] = number(3)
        pair.refuses(fo.RuleError, r"(?s)to choose a branch.*if s.t <= steps")

    def test_a_decomposition_even_outside_a_capture(self):
        @fo.rule
        def orthogonal(p, g, s):
            return p - fo.qr(g)[0]

        pair = Captured(orthogonal, {"a": (4, 4)}, warm_up=0)
        with pytest.raises(ValueError, match="orthogonal uses qr, which waits for the device"):
            pair.step(pair.buffers)
        np.testing.assert_equal(pair.params["a"].get(), pair.expected["a"])
