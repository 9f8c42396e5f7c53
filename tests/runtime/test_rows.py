"""Sparse gradients: the same rule, on the listed rows only."""

import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16
from runtime.common import HOST, Run, assert_same, floats, momentum, normalized, ones, overwrite, whole_numbers

import fusedopt as fo


class Model:
    """`momentum` on sparse rows, in NumPy."""

    def __init__(self, p):
        self.p, self.m = p.astype(np.float64), np.zeros(p.shape)

    def step(self, indices, values):
        indices, g = np.array(indices, int), np.zeros(self.p.shape)
        np.add.at(g, indices, np.array(values, np.float64).reshape(indices.shape + g.shape[1:]))
        rows = np.unique(indices)
        self.m[rows] = 0.5 * self.m[rows] + g[rows]
        self.p[rows] -= 0.5 * self.m[rows]


def follows_the_model(backend, table, batches):
    run, model = Run(backend, table, momentum()), Model(table)
    for indices, values in batches:
        run.opt.step(fo.Rows(indices, backend.put(values) if backend.name == "opencl" else values))
        model.step(indices, values)
    assert_same((run.params, run.state["0"]), (model.p, {"step": len(batches), "m": model.m}))


@pytest.mark.parametrize("row", [(), (1,), (3,), (16,), (67,), (2, 5), (0,), (20_001,)])
def test_only_listed_rows_and_their_state_change(backend, row):
    batches = [[7, 2, 7, 0, 7], [9], [], [2, 2], [9] * 17, list(range(10)) * 4, [[1, 3], [3, 5], [0, 9]], 4]
    values = [whole_numbers(np.shape(indices) + row, seed) for seed, indices in enumerate(batches)]
    follows_the_model(backend, whole_numbers((10, *row)), list(zip(batches, values, strict=True)))


def test_batches_of_many_sizes_up_to_several_threads(backend):
    rng = np.random.default_rng(0)
    sizes = [15, 16, 17, 1, 33, 64, 65, 0, 128, 3000, 5, 9000, 16]
    batches = [(rng.zipf(1.2, n) % 5000, whole_numbers((n, 67), n)) for n in sizes]
    follows_the_model(backend, whole_numbers((5000, 67)), batches)


@pytest.mark.parametrize("rows", [1, 2, 17, 2**11 + 1, 2**16 + 1])
def test_indices_of_any_number_of_digits_are_sorted(backend, rows):
    rng = np.random.default_rng(0)
    listed = [np.append(rng.integers(rows, size=n), [rows - 1, 0]).repeat(2) for n in (6, 100, 1100)]
    batches = [(rng.permutation(own), whole_numbers(own.shape, seed)) for seed, own in enumerate(listed)]
    follows_the_model(backend, np.zeros(rows, np.float32), batches)


def test_a_batch_size_that_comes_back_is_not_planned_again(backend, monkeypatch):
    made, entry = [], fo.runtime.planner.Entry
    monkeypatch.setattr(fo.runtime.planner, "Entry", lambda *given: made.append(given) or entry(*given))
    batches = [(np.arange(size) % 50, whole_numbers((size, 3))) for size in (3, 300, 40) * 3]
    follows_the_model(backend, ones(50, 3), batches)
    assert len(made) == 3


def test_indices_and_values_come_in_any_form():
    values = whole_numbers((4, 3))
    typed = [np.array([5, 0, 5, 2], dtype) for dtype in ("i1", "u1", "i2", "u4", "u8", ">i4")]
    forms = [*typed, (5, 0, 5, 2), range(4), np.arange(8)[::-2], np.broadcast_to(3, 4)]
    batches = [(indices, values) for indices in forms]
    odd = [values.tolist(), np.asfortranarray(values), values[::-1], np.broadcast_to(values[0], (4, 3))]
    batches += [([1, 2, 1, 7], other) for other in [*odd, values.astype(np.float16), values.astype(bfloat16)]]
    batches += [(np.array([[1, 2], [3, 1]]).T, values.reshape(2, 2, 3).transpose(1, 0, 2)), ([], [])]
    follows_the_model(HOST, np.asfortranarray(whole_numbers((8, 3))), batches)


def test_a_device_takes_indices_and_values_from_either_side():
    table = fo.to_device(np.zeros((4, 3), np.float32))
    opt = fo.Optimizer(table, momentum(beta=0.0), zero_grads=True)
    for indices in (np.array([3, 1, 3]), fo.to_device(np.array([3, 1, 3], np.int32))):
        for values in (ones(3, 3), fo.to_device(ones(3, 3))):
            opt.step(fo.Rows(indices, values))
            assert not fo.to_host(values).any()
    assert_same(fo.to_host(table)[:, 0], floats(0, -2, 0, -4))


def test_repeats_are_summed_in_the_order_given_before_the_rule_sees_them(backend):
    rng = np.random.default_rng(0)
    indices, values = rng.integers(3, size=500), rng.standard_normal((500, 5), np.float32)
    run, g = Run(backend, np.zeros((3, 5), np.float32), momentum()), np.zeros((3, 5), np.float32)
    run.step(fo.Rows(indices, values))
    np.add.at(g, indices, values)
    assert_same(run.state["0"]["m"], g)


def test_sparse_and_dense_gradients_mix_in_a_step_and_over_time(backend):
    run, model = Run(backend, [ones(4, 3), ones(4, 3)], momentum()), [Model(ones(4, 3)), Model(ones(4, 3))]
    dense, sparse = (range(4), ones(4, 3)), ([2, 2], ones(2, 3))
    for batch in [(sparse, dense), (dense, dense), (sparse, sparse), (dense, sparse), (sparse, None)] * 2:
        run.step([b and (fo.Rows(*b) if b is sparse else b[1]) for b in batch])
        for own, given in zip(model, batch, strict=True):
            given and own.step(*given)
    assert_same((run.params, run.counts), ([own.p for own in model], [10, 8]))


@fo.rule
def everything(p, g, s, *, mask):
    s.init(rows=2.0, per="row")
    s.init(columns=0.0, per="column")
    s.report("elements", p * 0 + 1)
    s.rows += fo.mean(g, per="row")
    s.columns += fo.mean(g, per="column")
    return mask * p + s.rows + s.columns + fo.mean(p) + fo.amax(p, per="model") + fo.mean(s.rows)


def test_reductions_and_inputs_see_only_the_listed_rows(backend):
    table, mask, values = whole_numbers((3, 9, 4))
    table[0], rows = 1000, [2, 5]
    sparse = Run(backend, table, everything(mask=backend.put(mask)))
    dense = Run(HOST, table[rows], everything(mask=mask[rows]))
    for _ in range(2):
        report = sparse.step(fo.Rows([5, 2, 5], values[:3]))
        assert report == dense.step(np.array([values[1], values[0] + values[2]])) == {"elements": 8}
    table[rows], kept = dense.params, np.full((9, 1), 2.0)
    kept[rows] = dense.state["0"]["rows"]
    assert_same((sparse.params, sparse.state["0"]), (table, dense.state["0"] | {"rows": kept}))
    assert sparse.step(fo.Rows([], ones(0, 4))) == {"elements": 0}
    assert_same((sparse.params, sparse.state["0"]), (table, dense.state["0"] | {"rows": kept, "step": 3}))


def test_state_starts_for_rows_that_the_first_step_does_not_list(backend):
    table = whole_numbers((4, 3))
    run = Run(backend, table, normalized())
    run.step(fo.Rows([1], ones(1, 3)))
    run.step(fo.Rows([3], ones(1, 3)))
    assert_same((run.state["0"]["start"], run.params), (table, table - floats(0, 1, 0, 2)[:, None]))


@pytest.mark.parametrize("wrap", [lambda rule: rule, fo.rules.clip_by_value], ids=["bare", "wrapped"])
@pytest.mark.parametrize(("over", "per"), [("element", "element"), ("row", "row"), ("tensor", "element")])
def test_state_of_rows_starts_only_from_a_dense_gradient(over, per, wrap):
    @fo.rule
    def first_gradient(p, g, s):
        s.init(v=fo.mean(g * g, per=over), per=per)
        return p - g / s.v

    run = Run(HOST, ones(4, 3), wrap(first_gradient()))
    with run.refuses(ValueError, "'v' of \"0\" starts from the first gradient, but that is sparse"):
        run.step(fo.Rows([1], ones(1, 3)))
    run.step(ones(4, 3) / 2)
    run.step(fo.Rows([2], ones(1, 3)))
    assert_same(run.params[:, 0], floats(-1, -1, -5, -1))


def test_state_that_all_rows_share_starts_from_the_listed_ones():
    @fo.rule
    def first_gradient(p, g, s):
        s.init(v=fo.mean(g, per="column"), per="column")
        return p - s.v

    run = Run(HOST, ones(4, 3), first_gradient())
    run.step(fo.Rows([1], ones(1, 3) * 3))
    run.step(fo.Rows([2], ones(1, 3)))
    assert_same(run.params[:, 0], floats(1, -2, -2, 1))


def test_noise_follows_the_row_and_not_its_place_in_the_batch():
    rule = fo.rule(lambda p, g, s: fo.uniform())
    dense, sparse = (Run(HOST, ones(9, 20), rule()) for _ in range(2))
    dense.step(ones(9, 20))
    sparse.step(fo.Rows([7, 3], ones(2, 20)))
    assert_same(sparse.params[[3, 7]], dense.params[[3, 7]])


def test_clipping_scaling_skipping_and_clearing_cover_sparse_gradients(backend):
    rule = fo.rules.clip_by_global_norm(momentum(lr=1.0), max_norm=2.5)
    run = Run(backend, [np.zeros((3, 2), np.float32), floats(0)], rule, skip_nonfinite=True, zero_grads=True)
    for spoiled in ([[np.nan, 0], [0, 0]], [[3e38, 0], [3e38, 0]], [[2, 0], [4, 0]]):
        grads = run.put([fo.Rows([2, 2], floats(*spoiled)), floats(8)])
        report = run.opt.step(grads, grad_scale=2)
        assert report.skipped == (spoiled[0][0] != 2)
        assert not np.any(backend.get(grads[0].values)) | np.any(backend.get(grads[1]))
    assert (report["grad_norm"], run.counts) == (5, [1, 1])
    np.testing.assert_allclose([*run.params[0].flat, *run.params[1]], [0, 0, 0, 0, -1.5, 0, -2], rtol=1e-6)


def test_updates_of_rows_are_rows(backend):
    run = Run(backend, ones(9, 3), momentum())
    updates = run.opt.updates(run.put(fo.Rows([7, 2, 7], ones(3, 3))))
    run.opt.updates(run.put(fo.Rows([1], ones(1, 3))))
    assert list(updates.indices) == [2, 7]
    assert_same((backend.get(updates.values), run.params), (floats([-0.5] * 3, [-1] * 3), ones(9, 3)))


def test_a_bound_step_reads_and_checks_its_indices_each_time(backend):
    run, indices = Run(backend, ones(3, 3), momentum()), np.array([0])
    rows = run.put(fo.Rows(indices, ones(1, 3)))
    bound = run.opt.bind(rows)
    bound()
    indices[0] = 2
    overwrite(rows.values, 4)
    bound()
    assert_same(run.params[:, 0], floats(0.5, 1, -1))
    indices[0] = 3
    with run.refuses(ValueError, "index 3 is out of range"):
        bound()


@pytest.mark.parametrize(
    ("indices", "values", "message"),
    [
        ([0, 4], ones(2, 3), 'index 4 is out of range for "table"'),
        ([0, -1], ones(2, 3), 'index -1 is out of range for "table"'),
        (np.array([0, -128], np.int8), ones(2, 3), "index -128 "),
        (np.array([0, 2**64 - 1], np.uint64), ones(2, 3), f"index {2**64 - 1} "),
        ([0, 2**32], ones(2, 3), f"index {2**32} "),
        ([0, 2**70], ones(2, 3), '"table"'),
        ([0.0, 1.0], ones(2, 3), '"table" are float64, but must be integers'),
        ([True, False], ones(2, 3), '"table" are bool'),
        ([[0, 1], [2]], ones(3, 3), '"table"'),
        (None, ones(3), '"table"'),
        ([0, 1], ones(3, 3), r'"table" have shape \(3, 3\).*need \(2, 3\)'),
        ([0, 1], ones(2, 1), '"table" have shape'),
        ([[0, 1]], ones(2, 3), '"table" have shape'),
        ([], ones(1, 3), '"table" have shape'),
        ([], [[1.0, 2.0, 3.0]], '"table" have shape'),
        ([0, 1], [[1.0, 2.0, 3.0], [1.0]], '"table"'),
    ],
)
def test_bad_rows_change_nothing_anywhere(backend, indices, values, message):
    run = Run(backend, {"first": ones(4, 3), "table": ones(4, 3)}, momentum())
    good = run.put(fo.Rows([1, 2], ones(2, 3)))
    for _ in range(2):
        with run.refuses(ValueError, message):
            run.opt.step({"first": good, "table": fo.Rows(indices, values)})
        run.opt.step({"first": good, "table": good})
    assert_same(run.params["table"][:, 0], floats(1, -0.25, -0.25, 1))


def test_values_must_be_floats_apart_from_the_table():
    run = Run(HOST, {"table": ones(4, 3), "scale": ones()}, momentum())
    for _ in range(4):
        run.opt.step({"table": fo.Rows([0, 1], ones(2, 3)), "scale": None})
    with run.refuses(ValueError, 'the gradient of "table" and the parameter "table" share memory'):
        run.opt.step({"table": fo.Rows([0, 1], run.live["table"][2:]), "scale": None})
    with run.refuses(TypeError, '"table" is int64'):
        run.opt.step({"table": fo.Rows([0], np.ones((1, 3), int)), "scale": None})
    with run.refuses(ValueError, '"scale" is 0-d'):
        run.opt.step({"table": None, "scale": fo.Rows([0], ones(1))})


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [(momentum(), {"state_dtype": "int8"}, "int8.*Rows"), (fo.rules.accumulate(momentum()), {}, "accumulate.*Rows")],
)
@pytest.mark.parametrize("dense_steps", [0, 1, 2])
def test_unsound_combinations_are_refused_by_name(rule, options, message, dense_steps):
    run = Run(HOST, ones(64, 65), rule, **options)
    for _ in range(dense_steps):
        run.step(ones(64, 65))
    with run.refuses(ValueError, message):
        run.step(fo.Rows([0], ones(1, 65)))


def test_memory_follows_the_batch_and_not_the_table():
    def peak(rows):
        opt = fo.Optimizer(np.zeros((rows, 8), np.float32), momentum())
        opt.step(fo.Rows([0], ones(1, 8)))
        batch = fo.Rows(np.linspace(0, rows - 1, 1000, dtype=int), ones(1000, 8))
        tracemalloc.start()
        try:
            opt.step(batch)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert max(peak(10**6), peak(10**7)) < 500_000


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        (fo.Rows(np.ma.array([0, 1], mask=[False, True]), ones(2, 3)), TypeError, 'indices for "0" are a masked'),
        (fo.Rows([[0], [1, 2]], ones(3, 3)), ValueError, 'indices for "0" make no array'),
        (fo.Rows([0], [[1.0, None, 1.0]]), TypeError, 'values for "0" must all be real'),
        (fo.Rows([0], [[1.0, 1j, 1.0]]), TypeError, 'values for "0" must all be real'),
    ],
)
def test_rows_that_numpy_would_convert_with_loss_are_refused(backend, rows, error, message):
    run = Run(backend, ones(4, 3), momentum())
    for take in (run.opt.step, run.opt.updates):
        with run.refuses(error, message):
            take(rows)


def test_zero_grads_clears_neither_rows_that_share_memory_nor_the_table():
    run = Run(HOST, ones(4, 3), momentum(), zero_grads=True)
    repeated = np.lib.stride_tricks.as_strided(ones(3), (2, 3), (0, 4))
    run.opt.step(fo.Rows([0], repeated[:1]))
    repeated[...] = 1
    with run.refuses(ValueError, "elements that share memory"):
        run.opt.step(fo.Rows([1, 2], repeated))
    with run.refuses(ValueError, "zero_grads cannot clear"):
        run.opt.step(fo.Rows([[0, 1], [2, 3]], run.live.reshape(2, 2, 3).transpose(1, 0, 2)))


def test_the_host_refuses_indices_on_a_device():
    run = Run(HOST, ones(4, 3), momentum())
    with run.refuses(TypeError, 'indices for "0" are on a device'):
        run.opt.step(fo.Rows(fo.to_device(np.array([2])), ones(1, 3)))


def test_values_that_grow_into_the_table_are_refused():
    buffer = ones(8, 3)
    opt = fo.Optimizer(buffer[4:], momentum())
    opt.step(fo.Rows([0] * 4, buffer[:4]))
    with pytest.raises(ValueError, match="share memory"):
        opt.step(fo.Rows([0] * 5, buffer[:5]))


def test_a_table_too_long_to_index_is_refused():
    opt = fo.Optimizer(ones(2**59, 0), momentum())
    with pytest.raises(ValueError, match='too many for "0"'):
        opt.step(fo.Rows([2**59 - 1], ones(1, 0)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ascending_and_shuffled_indices_may_take_turns(dtype):
    p, right = np.zeros((40, 3), dtype), np.zeros((40, 3))
    opt = fo.Optimizer(p, fo.rules.sgd(lr=1.0))
    for seed, listed in enumerate([range(0, 32, 2), [7, 7, 3, 39, 7], [1, 5, 39], [2, 2, 4], range(16)]):
        values = whole_numbers((len(listed), 3), seed, dtype)
        opt.step(fo.Rows(np.array(listed), values))
        np.subtract.at(right, list(listed), values)
    np.testing.assert_array_equal(p, right)
