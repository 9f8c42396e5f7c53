"""Arrays as hyperparameters, in shapes of their own."""

import numpy as np
import pytest
from support import Backend

import fusedopt as fo

HOST = Backend("llvm")


def randoms(*shapes, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def stepped(backend, params, rule, grads, **options):
    params = backend.put(params)
    opt = backend.optimizer(params, rule, **options)
    for grad in grads:
        opt.step(backend.put(grad))
    return backend.get(params), opt


def adamw(p, grads, lr, b1, b2):
    p, m, v = p.astype(float), 0, 0
    for t, g in enumerate(grads, 1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g.astype(float) ** 2
        p = (1 - lr * 0.01) * p - lr * m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + 1e-8)
    return p


def column(*values):
    return np.array(values).reshape(-1, 1, 1)


RATES, FIRSTS, SECONDS = column(0.1, 0.01, 0.0), column(0.9, 0.0, 0.5), column(0.999, 0.9, 0.99)


@fo.rule
def scaled(p, g, s, *, x):
    return p - x * g


def test_stacked_models_each_have_their_own_rate_and_betas(backend):
    shapes = (3, 5, 37), (3, 1, 37)
    params, grads = randoms(*shapes), [randoms(*shapes, seed=seed) for seed in (1, 2, 3)]
    lr, betas = backend.put((RATES, (FIRSTS, SECONDS)))
    found, opt = stepped(backend, params, fo.rules.adamw(lr=lr, betas=betas), grads)
    for i, p in enumerate(params):
        np.testing.assert_allclose(found[i], adamw(p, [g[i] for g in grads], RATES, FIRSTS, SECONDS), atol=1e-6)
    assert "pass 2" not in opt.explain().lower()


@pytest.mark.parametrize("shape", [(4,), (3, 1), (2, 1, 4), (1, 3, 4), (3, 4), (2, 3, 4)])
def test_an_array_broadcasts_from_the_last_axis_in_any_layout(shape):
    p, g, x = randoms((2, 3, 4), (2, 3, 4), shape)
    backwards = np.flip(np.flip(x).copy())
    for given in (x, np.asfortranarray(x), np.repeat(x, 2, -1)[..., ::2], backwards, x > 0, (4 * x).astype(np.int8)):
        (found,), _ = stepped(Backend("numpy"), [p], scaled(x=given), [[g]])
        np.testing.assert_allclose(found, p - given * g, atol=1e-6)


@fo.rule
def by_rows(p, g, s, *, mask):
    return fo.where(mask.reshape(-1, *[1] * (p.ndim - 1)), p - g, p)


@pytest.mark.parametrize("rows", [1, 5])
def test_one_mask_serves_tensors_of_any_rank(backend, rows):
    shapes = (rows,), (rows, 1), (rows, rows), (rows, 2, 3)
    params, grads, mask = randoms(*shapes), randoms(*shapes, seed=1), np.arange(rows) % 2 == 0
    found, _ = stepped(backend, params, by_rows(mask=backend.put(mask)), [grads])
    for new, p, g in zip(found, params, grads, strict=True):
        np.testing.assert_array_equal(new[mask], (p - g)[mask])
        np.testing.assert_array_equal(new[~mask], p[~mask])


USES = {
    "both ways": lambda p, x: p * x[0] + x[0][:, None],
    "outer": lambda p, x: p + (2 * x.reshape(2, 3, 1)[0]) * x[1],
    "reduced": lambda p, x: p * np.sum(x) + np.max(x),
    "split": lambda p, x: (p.reshape(3, 3, 1) * x.reshape(6)[:3]).reshape(3, 9)[:, :3],
    "product": lambda p, x: x.T @ x @ p,
    "shape": lambda p, x: p * x.shape[0] + (x + 1).ndim,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_an_array_is_a_value_like_any_other(use):
    p, x = randoms((3, 3), (2, 3))
    for given in (x, np.asfortranarray(x)):
        (found,), _ = stepped(Backend("numpy"), [p], fo.rule(lambda p, g, s, *, x: use(p, x))(x=given), [[p]])
        np.testing.assert_allclose(found, use(p, x), atol=1e-5)


def test_one_array_lies_along_two_axes_and_is_reported(backend):
    @fo.rule
    def outer(p, g, s, *, x):
        s.report("x", x)
        return p + x * x[:, None] * g

    p, g, x = randoms((3, 3), (3, 3), (6,))
    x = x[::2]
    opt = backend.optimizer(params := backend.put([p]), outer(x=backend.put(x) if backend.is_device else x))
    assert opt.step(backend.put([g]))["x"] == pytest.approx(x.sum())
    np.testing.assert_allclose(backend.get(params)[0], p + np.outer(x, x) * g, atol=1e-6)


def test_broadcasting_keeps_sparse_rows_and_hogwild():
    table, rates = np.zeros((50, 4), np.float32), np.arange(50.0)
    rule = fo.rule(lambda p, g, s, *, lr, sign: p - (2 * lr)[:, None] * sign * g)
    opt = fo.Optimizer(table, rule(lr=rates, sign=np.array([1, -1, 1, 1])), hogwild=True)
    opt.step(fo.Rows([40, 7], np.ones((2, 4), np.float32)))
    assert table[[7, 8, 40], :2].tolist() == [[-14, 14], [0, 0], [-80, 80]]


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8", "int4"])
def test_narrow_state_is_as_with_numbers(state_dtype):
    shape = 2, 64, 64
    params, grads = randoms(shape), [randoms(shape, seed=seed) for seed in (1, 2, 3)]
    rules = [fo.rules.adamw(lr=x(0.1), betas=(0.9, x(0.999))) for x in (float, lambda x: column(x, x))]
    (expected, one), (found, many) = (stepped(HOST, params, rule, grads, state_dtype=state_dtype) for rule in rules)
    np.testing.assert_allclose(found[0], expected[0], atol=1e-6)
    assert all(f"{slot}, {state_dtype}" in opt.explain() for opt in (one, many) for slot in ("exp_avg", "exp_avg_sq"))
    unknown = fo.rules.adamw(betas=(column(0.9, 0.999), 0.999))  # a slow average would be lost in blocks
    assert "exp_avg, bfloat16" in fo.Optimizer(params, unknown, state_dtype=state_dtype).explain()


@pytest.mark.parametrize(
    ("name", "hyper"),
    [
        ("sgd", {"momentum": [0.0, 0.9], "dampening": [0.5, 0.25]}),
        ("rmsprop", {"momentum": [0.0, 0.9], "alpha": [0.9, 0.5]}),
        ("powerball", {"momentum": [0.0, 0.9], "gamma": [0.5, 0.7]}),
        ("asgd", {"lr": [0.1, 0.2], "t0": [1.0, 3.0]}),
        ("nadam", {"betas": [(0.9, 0.99), (0.5, 0.9)]}),
        ("radam", {"betas": [(0.9, 0.999), (0.5, 0.5)]}),
        ("schedule_free_adamw", {"lr": [0.1, 0.2], "betas": [(0.9, 0.99), (0.5, 0.9)]}),
        ("muon", {"lr": [0.1, 0.2], "momentum": [0.9, 0.5], "precision": None}),
    ],
)
def test_rules_that_branch_step_a_stack_as_they_step_each_model(name, hyper):
    rule, backend, shape = getattr(fo.rules, name), Backend("numpy"), (2, 3, 4)
    fixed = {key: hyper[key] for key in hyper if hyper[key] is None} | ({"flatten": False} if name == "muon" else {})
    varied = {key: np.array(hyper[key]) for key in hyper.keys() - fixed.keys()}
    stacked = {key: column(*x) if x.ndim == 1 else tuple(column(*own) for own in x.T) for key, x in varied.items()}
    params, grads = randoms(shape, dtype=float), [randoms(shape, seed=seed, dtype=float) for seed in range(1, 8)]
    (found,), _ = stepped(backend, params, rule(**stacked, **fixed), grads)
    for i in range(2):
        own = rule(**{key: x[i].tolist() for key, x in varied.items()}, **fixed)
        (expected,), _ = stepped(backend, [params[0][i]], own, [[g[i]] for (g,) in grads])
        np.testing.assert_allclose(found[i], expected, rtol=1e-9)


def test_a_tuple_may_mix_arrays_numbers_and_schedules_and_differ_by_tensor():
    params, grads = (dict(zip("ab", randoms((3, 2, 2), (3, 1, 2), seed=seed), strict=True)) for seed in (0, 1))
    others = dict(zip("ab", randoms((3, 2, 2), (3, 1, 2), seed=2), strict=True))
    betas = {"a": (FIRSTS, lambda _: 0.9), "*": [0.5, SECONDS]}
    found, _ = stepped(HOST, params, fo.rules.adamw(lr=0.1, betas=betas), [grads, others])
    for name, own in {"a": (FIRSTS, 0.9), "b": (0.5, SECONDS)}.items():
        np.testing.assert_allclose(found[name], adamw(params[name], [grads[name], others[name]], 0.1, *own), atol=1e-6)


def test_the_array_is_read_anew_on_each_step_and_may_change_its_shape():
    p, x = np.zeros((2, 3)), np.array([1.0, 2.0, 3.0])
    opt, g = fo.Optimizer(p, scaled(x=x)), -np.ones((2, 3))
    opt.step(g)
    x *= 10
    opt.step(g)
    opt.step(g, x=np.array([[100.0], [200.0]]))
    assert p.tolist() == [[111, 122, 133], [211, 222, 233]]


@pytest.mark.parametrize("shape", [(2,), (3, 1), (2, 1, 1), (0,), (2, 2, 3)])
def test_a_shape_that_does_not_broadcast_is_refused_and_nothing_changes(shape):
    p, g = np.ones((2, 3)), np.ones((2, 3))
    opt, bad = fo.Optimizer({"w": p}, fo.rules.adamw()), np.full(shape, 0.5)
    for name, call in [
        ("lr", lambda: fo.Optimizer({"w": p}, fo.rules.adamw(lr=bad))),
        ("lr", lambda: opt.hyper.update(lr=bad)),
        ("betas[1]", lambda: opt.step({"w": g}, betas=(0.9, bad))),
    ]:
        with pytest.raises(ValueError) as caught:
            call()
        assert f'{name} for "w" has shape {shape} but the parameter has (2, 3)' in str(caught.value)
    assert (p == 1).all() and opt.hyper["lr"] == 1e-3 and opt.state["w"]["step"] == 0


def test_an_array_that_was_reshaped_in_place_or_lies_in_a_parameter_is_refused():
    params, x = [np.ones((2, 4)), np.ones((3, 4))], np.ones(4)
    opt, grads = fo.Optimizer(params, scaled(x=x)), [np.zeros((2, 4)), np.zeros((3, 4))]
    opt.step(grads)
    with pytest.raises(ValueError, match="share memory"):
        opt.step(grads, x=params[1][2])
    x.resize((2, 2), refcheck=False)
    with pytest.raises(ValueError, match=r"has shape \(2, 2\), but was given with \(4,\)"):
        opt.step(grads)


def test_diagnose_finds_the_model_with_the_bad_beta():
    (p,), (g,) = randoms((3, 2, 2)), randoms((3, 2, 2), seed=1)
    assert fo.Optimizer(p, fo.rules.adamw(lr=RATES, betas=(FIRSTS, SECONDS))).diagnose(g).ok
    found = fo.Optimizer(p, fo.rules.adamw(betas=(column(0.9, 1.0, 0.9), SECONDS))).diagnose(g)
    assert not found.ok and "[1, " in str(found)


def test_a_checkpoint_resumes_with_the_arrays_of_the_optimizer_that_loads(tmp_path):
    params, grads = randoms((3, 2, 2)), [randoms((3, 2, 2), seed=seed) for seed in (1, 2)]
    rule = fo.rules.adamw(lr=RATES, betas=(FIRSTS, SECONDS))
    halfway, first = stepped(HOST, params, rule, grads[:1])
    first.save(tmp_path / "state.safetensors")
    (second := fo.Optimizer(halfway, rule)).load(tmp_path / "state.safetensors")
    second.step(grads[1])
    np.testing.assert_allclose(halfway[0], adamw(params[0], [g for (g,) in grads], RATES, FIRSTS, SECONDS), atol=1e-6)
