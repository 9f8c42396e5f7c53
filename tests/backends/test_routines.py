"""Each library's matrix routines, on strided views, against float64 NumPy and the definitions."""

import itertools
import multiprocessing
import types

import numpy as np
import pytest
import scipy.linalg
import threadpoolctl
import torch

import fusedopt as fo
from fusedopt.backends.blas import BlasRoutines
from fusedopt.backends.numpy import NumpyBackend
from fusedopt.backends.opencl import OpenclBackend
from fusedopt.backends.routines import ArrayRoutines
from fusedopt.torch.devices.cpu import as_tensor
from fusedopt.torch.devices.routines import TorchRoutines

SENTINEL = 77
TOLERANCE = {"float32": 2e-5, "float64": 1e-12}


class Library:
    """ "cupy" is the code that CuPy's arrays get, with NumPy standing in for CuPy."""

    def __init__(self, name, library=np):
        self.backend = backend = OpenclBackend(fo.to_device(np.zeros(1))) if name == "opencl" else NumpyBackend()
        self.routines = {
            "blas": BlasRoutines(backend.array, lambda: 3),
            "cupy": ArrayRoutines(library, backend.array),
            "torch": TorchRoutines(lambda view: as_tensor(backend.array(view)), bfloat16=True),
        }.get(name, backend.routines)
        self._wholes = {}

    def put(self, values, layout="rows"):
        """As a view of a larger array, whose other elements `get` checks."""
        values = values.mT if layout == "columns" else values
        padded = np.pad(values, [(0, layout == "gaps")] * values.ndim, constant_values=SENTINEL).copy()
        strides = tuple(stride // padded.itemsize for stride in padded.strides)
        whole = self.backend.allocate([padded.nbytes + 16])[0].part(16, values.dtype.name, padded.shape, strides)
        self.backend.write(whole, padded)
        view = whole._replace(shape=values.shape)
        if layout == "columns":
            view = view._replace(shape=values.mT.shape, strides=(*strides[:-2], strides[-1], strides[-2]))
        self._wholes[view.position] = whole
        return view

    def empty(self, shape, dtype, layout="rows"):
        return self.put(np.full(shape, np.nan, dtype), layout if len(shape) > 1 else "rows")

    def get(self, view):
        whole = self._wholes[view.position]
        values, around = (np.array(self.backend.fetch(self.backend.array(each))) for each in (view, whole))
        assert (around == SENTINEL).sum() >= around.size - values.size
        return values

    def decomposed(self, kind, x, layout="rows"):
        shapes = [result.shape for result in reference(kind, np.zeros(x.shape))]
        outs = [self.empty(shape, x.dtype, layout) for shape in shapes]
        self.routines.decompose(kind, outs, self.put(x, layout))()
        return [self.get(out) for out in outs]


@pytest.fixture(params=["blas", "cupy", "torch", "opencl"])
def library(request):
    return Library(request.param)


def reference(kind, x):
    return np.linalg.svd(x, full_matrices=False) if kind == "svd" else getattr(np.linalg, kind)(x)


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0))


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("layout", ["rows", "columns", "gaps"])
def test_a_product_is_scaled_and_added_to(library, dtype, layout):
    for *batch, m, k, n in [(1, 1, 1), (3, 5, 1, 7), (2, 3, 33, 17, 65), (300, 90, 100), (2, 4, 0, 3), (2, 0, 4, 3)]:
        a, b, c = (normal(*batch, *sides, dtype=dtype) for sides in [(m, k), (k, n), (m, n)])
        out, views = library.empty(c.shape, dtype, layout), [library.put(x, layout) for x in (a, b, c)]
        library.routines.matmul(out, *views[:2])()
        assert_close(library.get(out), a.astype("d") @ b, TOLERANCE[dtype])
        run = library.routines.matmul(out, *views)
        for alpha, beta in [(1, 1), (-0.3, 2.5), (0, 1.5)]:
            run(alpha, beta)
            assert_close(library.get(out), alpha * (a.astype("d") @ b) + beta * c, TOLERANCE[dtype])


def test_a_stride_of_zero_broadcasts(library):
    a, b = normal(2, 3, 4, 5), normal(3, 5, 6)
    out, right = library.empty((2, 3, 4, 6), "f"), library.put(b)
    library.routines.matmul(out, library.put(a), right._replace(shape=(2, *b.shape), strides=(0, *right.strides)))()
    assert_close(library.get(out), a @ b, 1e-5)


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("n", [5, 70, 777])
def test_a_symmetric_product_has_both_triangles(library, n, layout):
    x, c = normal(2, n, 520 if n > 500 else 9), normal(2, n, n)
    out, left = library.empty((2, n, n), "f", layout), library.put(x)
    right = left._replace(shape=x.mT.shape, strides=(left.strides[0], 1, left.strides[1]))
    library.routines.matmul(out, left, right, library.put(c + c.mT), symmetric=True)(2, -3)
    assert_close(library.get(out), 2 * x.astype("d") @ x.mT - 3 * (c + c.mT), 1e-5)


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_a_product_may_skip_the_zeros_of_triangles(library, layout):
    cut = {"upper": np.triu, "lower": np.tril, None: np.asarray}
    for left, right in itertools.product(cut, cut):
        m, n = 270 if left else 9, 270 if right else 11
        a, b, c = cut[left](normal(2, m, 270)), cut[right](normal(2, 270, n)), normal(2, m, n)
        for addend in (None, library.put(c)):
            out = library.empty((2, m, n), "f", layout)
            library.routines.matmul(out, library.put(a), library.put(b), addend, triangles=(left, right))(2, -3)
            assert_close(library.get(out), 2 * a.astype("d") @ b - 3 * c * bool(addend), 1e-5)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("layout", ["rows", "columns", "gaps"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 7, 4), (2, 2, 4, 7)])
def test_decompositions_have_fixed_signs(library, shape, layout, dtype):
    def largest(columns):
        return np.take_along_axis(columns, np.abs(columns).argmax(-2, keepdims=True), -2)

    x, tolerance = normal(*shape, dtype=dtype), TOLERANCE[dtype]
    q, r = library.decomposed("qr", x, layout)
    assert (np.linalg.diagonal(r) >= 0).all() and (np.triu(r) == r).all()
    assert_close(q @ r, x, tolerance)
    u, s, vh = library.decomposed("svd", x, layout)
    assert_close(u * s[..., None, :] @ vh, x, tolerance)
    assert (np.diff(s) <= 0).all() and (largest(u) > 0).all()
    values, vectors = library.decomposed("eigh", np.tril(x @ x.mT), layout)
    assert_close(vectors * values[..., None, :] @ vectors.mT, x @ x.mT, tolerance)
    assert (np.diff(values) >= 0).all() and (largest(vectors) > 0).all()
    for basis in (q, u, vh.mT, vectors):
        assert np.abs(basis.mT @ basis - np.eye(basis.shape[-1])).max() < tolerance


@pytest.mark.parametrize("kind", ["qr", "eigh", "svd"])
def test_a_matrix_that_is_not_finite_gives_nan_and_spares_the_others(library, kind):
    x = normal(5, 6, 6)
    alone = library.decomposed(kind, x[:1])
    x[1, 3, 2], x[2, 0, 0], x[3], x[4] = np.nan, -np.inf, 0, 1e30 * x[4]
    for result, expected in zip(library.decomposed(kind, x), alone, strict=True):
        assert np.isnan(result[1:3]).all() and np.isfinite(result[3:]).all()
        assert_close(result[:1], expected, 1e-5)


def test_a_matrix_on_which_the_library_raises_gives_nan():
    def eigh(x):
        if (x == 5).any():
            raise np.linalg.LinAlgError("Eigenvalues did not converge")
        return np.linalg.eigh(x)

    failing = types.SimpleNamespace(**vars(np) | {"linalg": types.SimpleNamespace(eigh=eigh)})
    values, vectors = Library("cupy", failing).decomposed("eigh", np.multiply.outer([4.0, 5, 6], np.diag([1, 2])))
    np.testing.assert_equal(values, [[4, 8], [np.nan] * 2, [6, 12]])
    np.testing.assert_equal(vectors, [np.eye(2), np.full((2, 2), np.nan), np.eye(2)])


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32"])
def test_sorting_is_stable_and_take_follows_it(library, dtype):
    x = np.float32([[2, np.nan, 1, 2, -np.inf, 1], [0, -0.0, 0, 5, 4, 3]])
    order, taken = library.put(np.zeros(x.shape, dtype), "gaps"), library.empty(x.shape, "f", "columns")
    library.routines.argsort(order, library.put(x, "columns"))()
    library.routines.take(taken, library.put(x), order)()
    np.testing.assert_equal(library.get(order), [[4, 2, 5, 0, 3, 1], [0, 1, 2, 5, 4, 3]])
    np.testing.assert_equal(library.get(taken), np.sort(x))


def test_an_index_out_of_range_reads_nothing_outside(library):
    out = library.empty((3,), "f")
    library.routines.take(out, library.put(np.float32([1, 2, 3])), library.put(np.int64([-9, 1, 1 << 40])))()
    np.testing.assert_equal(library.get(out), [1, 2, 3])


@pytest.mark.parametrize("layout", ["rows", "columns", "gaps"])
def test_put_fills_a_copy_and_writes_nothing_outside(library, layout):
    x, out = normal(2, 4), library.empty((2, 4), "f", layout)
    views = [library.put(each, layout) for each in (x, np.int64([[-9, 2], [1 << 40, 1]]), np.float32([[1, 2], [3, 4]]))]
    library.routines.put(out, *views)()
    np.testing.assert_equal(library.get(out), [[1, x[0, 1], 2, x[0, 3]], [x[1, 0], 4, x[1, 2], 3]])
    np.testing.assert_equal(library.get(views[0]), x)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_cholesky_reads_the_lower_triangle_and_gives_nan_where_it_fails(library, dtype):
    x = normal(5, 6, 9, dtype=dtype)
    x = x @ x.mT
    x[1, 5, 5], x[2], x[3, 4, 1] = -1, 0, np.inf
    out = library.empty(x.shape, dtype, "gaps")
    library.routines.decompose("cholesky", [out], library.put(np.tril(x), "columns"))()
    assert np.isnan(library.get(out)[1:4]).all()
    for factor, matrix in zip(library.get(out)[::4], x[::4], strict=True):
        assert_close(factor, scipy.linalg.cholesky(matrix.astype("d"), lower=True), TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize(("n", "layout"), [(1, "rows"), (5, "gaps"), (48, "columns"), (130, "rows")])
def test_a_triangular_solve_reads_one_triangle_and_gives_nan_where_it_fails(library, n, layout, lower, dtype):
    a, b = normal(5, n, n, dtype=dtype) / n + 2 * np.eye(n, dtype=dtype), normal(5, n, 3, dtype=dtype)
    a[1, -1, -1], a[2, 0, 0], b[3, 0, 1] = 0, np.inf, np.nan
    out = library.empty(b.shape, dtype, layout)
    library.routines.solve_triangular(out, library.put(a, layout), library.put(b, layout), lower)()
    assert np.isnan(library.get(out)[1:4]).all()
    for i in (0, 4):
        expected = scipy.linalg.solve_triangular(a[i].astype("d"), b[i], lower=lower)
        assert_close(library.get(out)[i], expected, TOLERANCE[dtype])


def product_error(library, precision=None, dtype="float32", held=None):
    a, b = normal(2, 64, 64, dtype=dtype), normal(2, 64, 80, dtype=dtype)
    out = library.empty(b.shape, held or dtype)
    library.routines.matmul(out, library.put(a.astype(held or dtype)), library.put(b), precision=precision)()
    return np.abs(library.get(out).astype("d") - a.astype("d") @ b).max() / 30


def test_torch_rounds_to_bfloat16_only_where_that_is_allowed_and_faster():
    library = Library("torch")
    assert 1e-4 < product_error(library, "bfloat16") < 1e-2
    assert 1e-4 < product_error(library, "bfloat16", held="bfloat16") < 1e-2
    assert product_error(library, "bfloat16", "float64") < 1e-14
    library.routines.bfloat16 = False
    assert product_error(library, "bfloat16") < 1e-6


def test_torch_keeps_float32_under_autocast_and_the_users_own_precision():
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            assert product_error(Library("torch")) < 1e-6
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


LEVELS = [("generic", "all"), ("mkldnn", "all"), ("mkldnn", "matmul")]


def precisions_as_levels_are_reset(settings, work):
    """What products use after `work`, and then as the user goes back to IEEE, from the most general level down."""
    try:
        for level, value in zip(LEVELS, settings, strict=True):
            torch._C._set_fp32_precision_setter(*level, value)
        work()
        seen = [torch.backends.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision]
        for level in LEVELS:
            torch._C._set_fp32_precision_setter(*level, "ieee")
            seen.append(torch.backends.mkldnn.matmul.fp32_precision)
        return seen
    finally:
        for level in LEVELS:
            torch._C._set_fp32_precision_setter(*level, "none")


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="torch 2.9 added these settings")
def test_a_product_leaves_torchs_precision_as_it_was_set_at_every_level(monkeypatch):
    library, during, baddbmm = Library("torch"), set(), torch.baddbmm

    def watched(*args, **options):
        during.add(torch.backends.mkldnn.matmul.fp32_precision)
        return baddbmm(*args, **options)

    monkeypatch.setattr(torch, "baddbmm", watched)
    for settings in itertools.product(["none", "ieee", "tf32", "bf16"], repeat=3):
        expected = precisions_as_levels_are_reset(settings, lambda: None)
        assert precisions_as_levels_are_reset(settings, lambda: product_error(library)) == expected, settings
    assert during == {"none", "ieee"}


def test_the_blas_runs_on_our_threads_and_gets_its_own_back(monkeypatch):
    blas, seen, matmul = threadpoolctl.ThreadpoolController().select(user_api="blas"), [], np.matmul

    def watched(*args, **options):
        seen.extend(each["num_threads"] for each in blas.info() if "numpy" in each["filepath"])
        return matmul(*args, **options)

    monkeypatch.setattr(np, "matmul", watched)
    with blas.limit(limits=2):
        before = blas.info()
        product_error(Library("blas"))
        assert set(seen) == {1} and blas.info() == before


def large_product():
    library, x = Library("blas"), normal(6, 150, 150)
    out = library.empty(x.shape, "f")
    library.routines.matmul(out, library.put(x), library.put(x))()
    assert_close(library.get(out), x @ x, 1e-5)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_threads_of_its_own():
    large_product()
    child = multiprocessing.get_context("fork").Process(target=large_product)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
