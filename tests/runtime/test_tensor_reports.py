"""Reports with `per="tensor"`, and `monitor`."""

import math

import numpy as np
import pytest

import fusedopt as fo
from fusedopt.rules import accumulate, adamw, ema, gradient_noise, monitor, muon, sgd

SHAPES = {"matrix": (70, 300), "vector": (5,), "scalar": (), "empty": (0, 3)}


def randoms(seed, shapes=SHAPES):
    random = np.random.default_rng(seed)
    return {name: np.asarray(random.normal(size=shape), np.float32) for name, shape in shapes.items()}


def rms(arrays):
    sizes = {name: np.linalg.norm(np.float64(x).ravel()) / max(x.size, 1) ** 0.5 for name, x in arrays.items()}
    return pytest.approx(sizes, rel=1e-5, abs=0)


def test_monitor_gives_each_tensors_sizes_in_one_pass_and_a_report_keeps_its_step(backend):
    params, expected, reports = backend.put(randoms(0)), [], []
    opt = backend.optimizer(params, monitor(adamw(lr=0.1)))
    for seed, absent in [(1, None), (2, "vector")]:
        before, grads = backend.get(params), randoms(seed) | {"scalar": np.array(1e-15, np.float32)}
        reports.append(opt.step(backend.put({name: None if name == absent else g for name, g in grads.items()})))
        grads.pop(absent, None)
        moved = {name: backend.get(params)[name] - before[name] for name in grads}
        expected.append(
            {"grad_rms": rms(grads), "update_rms": rms(moved), "weight_rms": rms({n: before[n] for n in grads})}
        )
    assert list(map(dict, reports)) == expected
    assert opt.kernels()[0].bytes_per_element == 28 and "Pass 2" not in opt.explain()


def test_sparse_gradients_are_reported_over_their_rows_and_a_skipped_step_gives_nan(backend):
    start, values = randoms(0, {"w": (50, 8)}), randoms(1, {"w": (3, 8)})["w"]
    opt = backend.optimizer(backend.put(start), monitor(sgd(lr=0.5)), skip_nonfinite=True)
    report = opt.step({"w": fo.Rows(np.array([7, 2, 7]), values)})
    summed = np.stack([values[1], values[0] + values[2]])
    assert report["grad_rms"] == rms({"w": summed}) and report["update_rms"] == rms({"w": summed / 2})
    assert report["weight_rms"] == rms({"w": start["w"][[2, 7]]})
    report = opt.step({"w": fo.Rows(np.array([7, 2, 7]), values * np.inf)})
    assert report.skipped and math.isnan(report["weight_rms"]["w"])


def test_a_value_of_any_extent_is_added_up_over_its_tensor():
    @fo.rule
    def telling(p, g, s):
        s.report("positive", g > 0, per="tensor")
        s.report("rows", fo.amax(g, per="row"), per="tensor")
        s.report("count", s.t, per="tensor")
        s.report("share", fo.norm(g) / fo.norm(g, per="model"), per="tensor")
        s.report("all", g > 0)
        return p

    grads = [np.float32([[3, 0], [0, -4]]), np.float32([[12, 0]])]
    assert dict(fo.Optimizer([g * 0 for g in grads], telling).step(grads)) == {
        "positive": {"0": 1, "1": 1},
        "rows": {"0": 3, "1": 12},
        "count": {"0": 1, "1": 1},
        "share": pytest.approx({"0": 5 / 13, "1": 12 / 13}),
        "all": 2,
    }


def test_a_long_tensor_keeps_four_digits_and_a_norm_keeps_its_range():
    @fo.rule
    def with_norm(p, g, s, inner):
        s.report("norm", fo.norm(1e-30 * g), per="tensor")
        return inner(p, g)

    grad = np.full(1000**2, 0.3, np.float32)
    report = fo.Optimizer(np.zeros_like(grad), with_norm(monitor(sgd))).step(grad)
    assert report["grad_rms"]["0"] == pytest.approx(0.3, rel=1e-4)
    assert report["norm"]["0"] == pytest.approx(3e-28, rel=1e-6, abs=0)


def test_a_rule_over_matrices_is_monitored_beside_one_that_is_not():
    shapes = {"a": (4, 6), "b": (4, 6), "bias": (4,)}
    params, grads = randoms(0, shapes), randoms(1, shapes)
    report = fo.Optimizer(params, {"bias": sgd(), "*": monitor(muon(lr=0.1))}).step(grads)
    assert report["update_rms"] == rms({name: params[name] - randoms(0, shapes)[name] for name in "ab"})


@pytest.mark.parametrize("watched", [0, 1], ids=["added", "removed"])
def test_a_checkpoint_resumes_to_the_same_bits_with_or_without_monitor(watched, tmp_path):
    def make(params, is_watched):
        wrap = monitor if is_watched else lambda rule: rule
        return fo.Optimizer(params, wrap(ema(accumulate(gradient_noise(adamw(lr=0.1))))))

    params = randoms(0, shapes := {"w": (9,)})
    first = make(params, watched)
    for seed in range(3):
        first.step(randoms(seed, shapes))
    first.save(tmp_path / "saved")
    second = make(copied := {"w": params["w"].copy()}, not watched)
    second.load(tmp_path / "saved")
    for opt in (first, second):
        opt.step(randoms(3, shapes))
    assert copied["w"].tobytes() == params["w"].tobytes()
    np.testing.assert_equal(first.state_dict(), second.state_dict())


def test_mistakes_in_a_report_are_refused_before_any_write():
    def reporting(per):
        return fo.rule(lambda p, g, s: (s.report("size", g, per=per), p - g)[1])

    with pytest.raises(fo.RuleError, match='per="model" or per="tensor", not \'row\''):
        fo.Optimizer(np.ones(2), reporting("row"))
    with pytest.raises(fo.RuleError, match="'grad_rms' is reported twice"):
        fo.Optimizer(np.ones(2), monitor(ema(monitor(sgd))))
    opt = fo.Optimizer(params := [np.ones(2), np.ones(2)], {"0": reporting("tensor"), "1": reporting("model")})
    with pytest.raises(ValueError, match="only some tensors report 'size'"):
        opt.step([np.ones(2), np.ones(2)])
    assert np.all(np.equal(params, 1))
