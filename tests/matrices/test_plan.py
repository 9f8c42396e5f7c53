"""What a rule over matrices costs: its passes, its calls, their batches and their scratch memory."""

import tracemalloc

import numpy as np
import pytest
from matrices.eager import assert_like_numpy, randoms, traced
from runtime.common import HOST, Run

import fusedopt as fo
from fusedopt.backends.blas import BlasRoutines
from fusedopt.runtime import batches


@pytest.fixture
def products(monkeypatch):
    """The arguments of each product that the library is asked to run."""
    made, prepare = [], BlasRoutines.matmul

    def matmul(self, out, a, b, c=None, precision=None, symmetric=False, triangles=(None, None)):
        run = prepare(self, out, a, b, c, precision, symmetric, triangles)
        dtypes = {view.dtype for view in (out, a, b, c) if view}
        about = {"batch": out.shape[0], "adds": c is not None, "symmetric": symmetric, "dtypes": dtypes}
        return lambda *factors: (
            made.append(about | {"factors": factors, "triangles": triangles, "lengths": b.shape}),
            run(*factors),
        )

    monkeypatch.setattr(BlasRoutines, "matmul", matmul)
    return made


def newton_schulz(f, p, g, s, steps=2):
    s.m = 0.5 * s.m + g
    x = s.m.reshape(p.shape[0], -1)
    x = x / (f.norm(x) + 1e-7)
    is_tall = x.shape[0] > x.shape[1]
    x = x.mT if is_tall else x
    for _ in range(steps):
        a = x @ x.mT
        x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
    return p - 0.1 * (x.mT if is_tall else x).reshape(p.shape)


def passes_of(run):
    return [kernel for kernel in run.opt.kernels() if kernel.bytes_per_element]


def scratch_of(run):
    return sum(table.scratch_bytes for table in run.opt._runtime.latest.program.tables)


def test_a_sum_with_a_product_is_one_call_and_the_rest_is_three_passes(products):
    run = assert_like_numpy(HOST, newton_schulz, [(4, 6)], steps=1)
    assert [(call["adds"], call["symmetric"], call["factors"]) for call in products] == [
        (False, True, (1, 1)),
        (True, True, (2.0315, -4.775)),
        (True, False, (1, 3.4445)),
    ] * 2
    assert len(passes_of(run)) == 3


def test_tensors_of_one_shape_or_its_transpose_are_one_call(products):
    assert_like_numpy(HOST, newton_schulz, [(4, 6), (6, 4), (4, 2, 3), (5, 5), (6, 2, 2), (5, 5)], steps=1)
    assert [call["batch"] for call in products] == [4, 2] * 6


@pytest.mark.parametrize("rule", [fo.rules.muon(ns_steps=2), fo.rules.normuon(ns_steps=2), fo.rules.galore(rank=2)])
def test_built_in_rules_batch_a_tall_matrix_with_a_wide_one(rule, products):
    Run(HOST, randoms([(4, 9), (9, 4)]), rule).step(randoms([(4, 9), (9, 4)], 1))
    assert {call["batch"] for call in products} == {2}


def test_groups_share_a_call_while_its_factors_are_equal(products):
    rule = fo.rule(lambda p, g, s, *, lr=1.0, c=2.0: lr * (c * g + 1 / c * (g @ g)) @ g)
    params, grads = [np.zeros((3, 3)) for _ in range(3)], randoms([(3, 3)] * 3)
    run = Run(HOST, params, {"0": rule(lr=0.5), "*": rule()})
    for factors, sizes in [([2, 2, 2], [3, 3]), ([2, 2, 4], [2, 1, 3]), ([5, 5, 5], [3, 3])]:
        products.clear()
        run.step(grads, c=dict(zip("012", map(float, factors), strict=True)), lr=1.0)
        assert [call["batch"] for call in products] == sizes
        np.testing.assert_allclose(run.params, [(c * g + g @ g / c) @ g for c, g in zip(factors, grads, strict=True)])


def test_scratch_does_not_grow_with_the_model_or_the_iterations(products, monkeypatch):
    monkeypatch.setattr(batches, "SCRATCH_LIMIT", 100_000)
    shape, nbytes = (32, 32), 8 * 32 * 32
    few = assert_like_numpy(HOST, newton_schulz, [shape] * 8, steps=1)
    many = assert_like_numpy(HOST, newton_schulz, [shape] * 41, steps=1)
    assert scratch_of(few) == scratch_of(many) <= 100_000
    assert max(call["batch"] for call in products) > 1
    monkeypatch.setattr(batches, "SCRATCH_LIMIT", 1)
    long = assert_like_numpy(HOST, lambda *args: newton_schulz(*args, steps=12), [shape] * 3, steps=1)
    assert scratch_of(long) < 4.1 * nbytes


def test_a_model_larger_than_the_bound_stays_within_it():
    shape = (16, 1 << 17)
    params, grad = [np.zeros(shape, np.float32) for _ in range(40)], np.ones(shape, np.float32)
    opt = fo.Optimizer(params, fo.rule(lambda p, g, s: p - (g @ g.mT) @ g)())
    tracemalloc.start()
    opt.step([grad] * len(params))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 256 << 20 < sum(p.nbytes for p in params)
    assert all(p[-1, -1] == -grad.size for p in params)


def test_a_library_decomposes_a_large_batch_a_part_at_a_time(monkeypatch):
    sizes, qr = [], np.linalg.qr
    monkeypatch.setattr("fusedopt.backends.routines._DECOMPOSED_BYTES", 2 * 9 * 8)
    monkeypatch.setattr(np.linalg, "qr", lambda x: (sizes.append(len(x)), qr(x))[1])
    params, grads = [np.zeros((3, 3)) for _ in range(5)], randoms([(3, 3)] * 5)
    fo.Optimizer(params, fo.rule(lambda p, g, s: p + fo.qr(g).R)).step(grads)
    assert sorted(sizes) == [1, 2, 2]
    np.testing.assert_allclose(np.abs(params), abs(qr(np.array(grads)).R), atol=1e-12)


@pytest.mark.parametrize(("order", "blocks"), [("C", 4), ("F", 4), ("C", 3)])
def test_a_reshape_that_regroups_a_reduction_makes_no_copy(order, blocks):
    def by_blocks(f, p, g, s):
        s.init(v=0.0, shape=(blocks, 1))
        s.m = 0.5 * s.m + g
        s.v = 0.5 * s.v + f.mean((g * g).reshape(blocks, -1), per="row")
        return p - (s.m.reshape(blocks, -1) / np.sqrt(s.v)).reshape(p.shape)

    run = assert_like_numpy(HOST, by_blocks, [(256, 300)], arrange=lambda p: np.array(p, order=order))
    assert scratch_of(run) < 256 * 300 // 10


@pytest.mark.parametrize("limit", [1, 1 << 20])
def test_totals_over_the_model_come_before_and_after_calls(backend, limit, monkeypatch):
    monkeypatch.setattr(batches, "SCRATCH_LIMIT", limit)

    @fo.rule
    def both(p, g, s):
        s.init(seen=0.0, per="model")
        g = g / fo.norm(g, per="model")
        update = g @ g.mT @ g if p.ndim > 1 else g
        size = fo.norm(update, per="model")
        s.seen += size
        s.report("size", size)
        s.report("mean", fo.mean(update[::-1], per="model"))
        s.report("total", update / size)
        return p - update / size

    shapes = [(4, 6), (6, 4), (7,), (4, 6)]
    grads, run = randoms(shapes), Run(backend, [np.zeros(shape) for shape in shapes], both())
    report = run.step(grads)
    grads = [g / np.linalg.norm(np.concatenate(grads, None)) for g in grads]
    updates = [g @ g.T @ g if g.ndim > 1 else g for g in grads]
    size = np.linalg.norm(flat := np.concatenate(updates, None))
    np.testing.assert_allclose(np.concatenate(run.params, None), -flat / size)
    found = [report["size"], report["mean"], report["total"], run.state["2"]["seen"]]
    np.testing.assert_allclose(found, [size, flat.mean(), flat.sum() / size, size])


def test_only_what_a_rule_lets_a_product_round_is_stored_as_bfloat16(products, monkeypatch):
    def stored(self, out, a, b, c=None, precision=None, symmetric=False, triangles=(None, None)):
        """As a library that has such products would run them."""
        products.append({view.dtype for view in (out, a, b, c) if view})
        out, *inputs = (self._array(view) for view in (out, a, b, c) if view)

        def run(alpha, beta):
            a, b, *c = (x.astype(np.float32) for x in inputs)
            out[...] = alpha * a @ b + beta * sum(c)

        return run

    monkeypatch.setattr(BlasRoutines, "bfloat16", True)
    monkeypatch.setattr(BlasRoutines, "matmul", stored)

    def rounding(f, p, g, s):
        s.m = s.m + f.matmul(g, g, "bfloat16") * 2.0**-20 + p @ f.eye(4)
        p = p + f.matmul(g, p, "bfloat16") * 2.0**-20
        return p + f.matmul(g, p, "bfloat16") * 2.0**-20

    p, g = randoms([(4, 4)] * 2, dtype=np.float32)
    run = Run(HOST, p, traced(rounding))
    run.step(g)
    assert any("bfloat16" in dtypes for dtypes in products) and {"float32"} in products
    np.testing.assert_allclose([run.state["0"]["m"], run.params], [p, p], atol=2.0**-15)
    products.clear()
    run = Run(HOST, p, traced(lambda f, p, g, s: f.orthogonalize(g)))
    run.step(g)
    assert all(dtypes == {"bfloat16"} for dtypes in products)
    assert np.linalg.svdvals(run.params).max() < 1.3


def test_no_memory_for_scratch_leaves_the_step_not_begun(monkeypatch):
    run = Run(HOST, [np.ones(3), np.ones((40, 60))], {"0": fo.rules.sgd(), "*": traced(newton_schulz)})
    run.step([np.ones(3), None])
    allocate = type(run.opt._runtime.backend).allocate

    def scarce(self, sizes):
        if sum(sizes) > 8 * 40 * 60:
            raise MemoryError("There is no more.")
        return allocate(self, sizes)

    with monkeypatch.context() as patch:
        patch.setattr(type(run.opt._runtime.backend), "allocate", scarce)
        with run.refuses(MemoryError, "no more"):
            run.step([np.ones(3), np.ones((40, 60))])
    run.step([np.ones(3), np.ones((40, 60))])
    assert run.counts == [2, 1]
