"""Every built-in rule, and all else that an optimizer does, gives the CPU's results on the simulated driver."""

import numpy as np
import pytest
from gpu.common import SHAPES, Pair, noise, number
from rules.trial import bound

import fusedopt as fo


@pytest.mark.parametrize("name", fo.rules.__all__)
def test_a_rule_gives_the_cpus_results_around_steps_that_the_device_skips(name):
    pair = Pair(bound(name), {"a": (5, 7)})
    for step in range(4):
        pair.step(pair.put(pair.grads(step)), 1.0, None, number(step in (0, 2)))
        if step not in (0, 2):
            pair.host.step(pair.grads(step))
    pair.assert_same()


def test_a_skipped_product_does_not_reach_the_state():
    @fo.rule
    def gram(p, g, s):
        s.init(left=0.0, last=0.0, shape=(5, 5))
        s.left = 0.5 * s.left + g @ g.mT
        s.last = g @ g.mT
        return p - s.left @ g

    pair = Pair(gram, {"a": (5, 7)})
    pair.both(0)
    assert not pair.step(pair.put(pair.grads(1)), 1.0, None, number(1)).was_skipped_on_host
    pair.assert_same()


def test_a_checkpoint_or_a_diagnosis_right_after_a_step_that_is_still_undecided(tmp_path):
    pair = Pair(fo.rules.schedule_free_adamw(lr=0.1), skip_nonfinite=True, state_dtype="int8")
    pair.both(0)
    pair.opt.save(tmp_path / "state")
    pair.both(1)
    bad = {name: np.nan * noise(shape, 0) for name, shape in SHAPES.items()}
    assert str(pair.opt.diagnose(pair.put(bad))) == str(pair.host.diagnose(bad))
    pair.both(2)
    with pair.opt.evaluating(), pair.host.evaluating():
        pair.assert_same()
    pair.both(3)
    for opt in (pair.opt, pair.host):
        opt.load(tmp_path / "state")
    pair.both(4)
    pair.assert_same()
    assert pair.opt.state["a"]["step"] == 2
