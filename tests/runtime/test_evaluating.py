"""What the runtime must keep straight around `with opt.evaluating()`."""

import threading

import numpy as np
import pytest
from runtime.common import HOST, Run, assert_same, floats, ones

import fusedopt as fo


@fo.rule
def doubled(p, g, s):
    return 2 * p if s.evaluating else p - g


def test_the_last_block_to_close_restores_the_weights(backend):
    run = Run(backend, floats(3), doubled())
    first, second = run.opt.evaluating(), run.opt.evaluating()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert run.params == 6
    assert run.params == 3


def test_a_thread_that_opens_a_block_while_another_is_opening_one_keeps_no_second_copy():
    weights, seen, other = floats(3), [], []

    def evaluate():
        with opt.evaluating():
            seen.append(weights[0])

    def schedule(_):
        """Runs while a block opens."""
        for thread in other[:1] if threading.current_thread() is threading.main_thread() else ():
            thread.start()
            thread.join(0.1)  # it gets as far as the lock
        return 2.0

    opt = fo.Optimizer(weights, fo.rule(lambda p, g, s, *, by=schedule: by * p if s.evaluating else p))
    other.append(threading.Thread(target=evaluate))
    with opt.evaluating():
        other[0].join()
    assert (seen, weights[0]) == ([6], 3)


def test_weights_that_could_not_be_restored_are_kept_and_never_stepped_past():
    run = Run(HOST, floats(3), doubled())
    with pytest.raises(ValueError, match="read-only"), run.opt.evaluating():
        run.live.flags.writeable = False
    run.live.flags.writeable = True
    with run.refuses(RuntimeError, "evaluating"):
        run.step(ones(1))
    with run.opt.evaluating():
        assert run.params == 6
    assert run.params == 3


def test_a_shape_that_evaluation_is_first_to_read_splits_later_steps(backend):
    @fo.rule
    def sized(p, g, s):
        return p * p.size if s.evaluating else p - g * (p.size if s.t > 1 else 1)

    run = Run(backend, [np.zeros(2, np.float32), np.zeros(5, np.float32)], sized())
    run.step([ones(2), ones(5)])
    with run.opt.evaluating():
        pass
    run.step([ones(2), ones(5)])
    assert_same(run.params, [-3 * ones(2), -6 * ones(5)])
