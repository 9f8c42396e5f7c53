"""`opt.explain` and `opt.kernels`."""

import re
from xml.etree import ElementTree

import ml_dtypes  # noqa: F401
import numpy as np
import pyopencl.array

import fusedopt as fo


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


def row(text, name):
    return re.split(r"\s{2,}", re.search(rf"^ *{name}  +(.*)", text, re.MULTILINE)[1])


def test_passes_hoisting_keys_and_memory(backend):
    params = backend.put({"a": zeros(500), "b": zeros(10, 50)})
    opt = backend.optimizer(params, fo.rules.clip_by_global_norm(fo.rules.adamw(lr=0.5)))
    before = opt.explain()
    assert "The next step" in before and not opt.state["a"]["step"]
    opt.step(backend.put({"a": zeros(500), "b": zeros(10, 50)}))
    text = opt.explain()
    assert text == before.replace("The next step", "The latest step") == repr(text)
    assert re.search(r"Pass 1 reads g: finds sum\(square\(g\)\) for the model\n.*grad_norm = norm\(g", text)
    assert "Pass 2 reads p, g, exp_avg, exp_avg_sq: writes p, exp_avg, exp_avg_sq\n" in text
    assert "step_size = lr / (1 - betas_0 ** t) = 5\n" in text
    assert "key: p float32, g float32, exp_avg float32, exp_avg_sq float32" in text and 'shared by "a", "b"' in text
    assert row(text, "state") == ["8.0 kB", "8 bytes an element"]
    assert row(text, "moved a step") == ["32.0 kB", "32 bytes an element"]
    assert [kernel.bytes_per_element for kernel in opt.kernels()[:2]] == [4, 28]
    assert text.endswith("Slow paths:\n  none") == (backend.name != "numpy")


def test_narrow_formats_and_sparse_rows(backend):
    rule = fo.rules.adamw()
    text = backend.optimizer(backend.put(zeros(8000, dtype="bfloat16")), rule, state_dtype="int8").explain()
    assert row(text, "exp_avg, int8") == ["8.5 kB"]
    assert row(text, "moved a step")[1] == "10.25 bytes an element"
    opt = backend.optimizer(backend.put(zeros(1000, 16)), rule)
    opt.step(fo.Rows(np.arange(16), zeros(16, 16)))
    assert "sparse rows" in opt.explain()
    assert row(opt.explain(), "moved a step") == ["7.2 kB", "at most, for the listed rows"]


def test_small_stages_and_branches():
    text = fo.Optimizer({"w": zeros(200, 300), "b": zeros(3)}, {"w": fo.rules.adafactor, "b": fo.rules.radam}).explain()
    assert "A small stage, with one value for each column: writes col_var" in text
    assert re.search(r'radam for "b":(.*\n)* +5 < rho is false at adam_family.py:\d+   if .*rho > 5:', text)


def test_a_slow_tensor_is_named_with_its_reason():
    opt = fo.Optimizer({"fast": zeros(30, 20), "turned": zeros(20, 30).T}, fo.rules.sgd())
    opt.step({"fast": zeros(30, 20), "turned": zeros(30, 20)})
    assert opt.explain().endswith('Slow paths:\n  "turned": g must be gathered, being strided or in another order')


def test_names_state_that_needs_no_value_for_each_element():
    @fo.rule
    def wasteful(p, g, s):
        s.init(declared=0.0, per="row")
        s.init(shrunk=p)
        s.declared += fo.mean(g * g, per="row")
        s.rows += fo.mean(g * g, per="row")
        s.total += s.t
        s.crossed = fo.mean(g, per="row") * fo.mean(g, per="column")
        s.shrunk *= 0.5
        s.m += g
        s.reset = 0
        return p

    opt = fo.Optimizer(zeros(4, 5), wasteful)
    for _ in range(2):
        opt.step(zeros(4, 5))
        named = re.findall(r"s\.(\w+) has a value for each element, .* for each (\w+)\.", opt.explain())
        assert named == [("rows", "row"), ("total", "tensor")]


def test_device_arrays_that_are_not_packed():
    queue = fo.to_device(zeros(1)).queue
    params = [pyopencl.array.to_device(queue, zeros(8)) for _ in range(3)]
    assert "3 buffers, and each costs a launch" in fo.Optimizer(params, fo.rules.sgd()).explain()


def test_stays_short_for_many_tensors():
    @fo.rule
    def by_size(p, g, s):
        return p - g / p.size

    text = fo.Optimizer([zeros(n) for n in range(3, 103)], by_size).explain()
    assert "and 97 more" in text and len(text.splitlines()) < 40


def test_a_plan_is_told_once_for_all_shapes_with_its_loop_folded_and_the_rules_names():
    shapes = [(192, 64), (64, 64), (256, 64), (64, 256)]
    text = fo.Optimizer([zeros(*shape) for shape in shapes], fo.rules.dion2()).explain()
    assert len(text.splitlines()) < 60 and text.count("dion2 for") == 1
    # The five steps of Newton-Schulz are two joined pairs and one more.
    assert re.search(r"^  2 times, from x.\d+ = x.\d.*:\n(    (Call: .* @ |Pass).*\n){8,9}  \w", text, re.MULTILINE)
    assert "top = argsort(top.1)" in text and not re.search(r"value_\d|product_\d", text)


def test_a_users_loop_is_folded_but_like_work_on_other_state_is_not():
    @fo.rule
    def twice(p, g, s):
        for _ in range(3):
            gram = g @ g.mT
            g = gram @ g
        g = fo.qr(g)[0] if p.shape[0] > 4 else g
        return p - g

    text = fo.Optimizer([zeros(4, 4), zeros(5, 5)], twice).explain()
    assert re.search(r"3 times, .*\n +Call: gram = (\S+) @ \1.mT .*\n.*\n +Call: \1 = gram @ \1 ", text)
    assert len(re.findall(r"py:\d+   gram = ", text)) == 1 and "qr(" in text.partition('twice for "1"')[2]
    assert "times, from" not in (text := fo.Optimizer(zeros(4, 4), fo.rules.soap()).explain())
    assert "eigh(covariance_0_new)" in text and "eigh(covariance_1_new)" in text


def test_a_long_plan_is_counted_by_line_and_no_two_arrays_share_a_name():
    text = fo.Optimizer([zeros(12, 4), zeros(4, 4)], fo.rules.psgd_kron()).explain()
    assert len(text.splitlines()) < 60 < len(text.in_full.splitlines())
    assert re.search(r"2 solve_triangular +matrix_fitted.py:\d+ +b = ", text)
    made = re.findall(r"Call: (\S+) = ", text.in_full.split("\n\n")[1])
    assert len(set(made)) == len(made) == sum(map(int, re.findall(r"(\d+) (?!pass)", text.splitlines()[4])))


def test_a_notebook_gets_a_picture_in_which_the_users_text_stays_text():
    @fo.rule
    def marked(p, g, s):
        gram = g @ g.mT  # </text><script>alert(1)</script>
        s.report("<i>&", gram)
        return p - gram @ g

    plan = fo.Optimizer({'<b>"w': zeros(3, 4)}, marked).explain()
    page = ElementTree.fromstring(plan._repr_html_())
    assert not {"script", "i"} & {element.tag for element in page.iter()}
    assert page.find("p/b").text == 'marked for "<b>"w"' and page.find("details/pre").text == plan
    drawn = [text.text for text in page.findall("svg/text")]
    assert {"p", "g", "gram"} <= set(drawn) and "<script>" in "".join(drawn) and '"<i>&"' in "".join(drawn)
    assert len(page.findall("svg/rect")) == len(re.findall(r"^  (Pass|Call:|A small)", plan, re.MULTILINE))


def test_a_kernel_is_highlighted_in_a_notebook_and_its_text_stays_text(backend):
    @fo.rule
    def marked(p, g, s):
        return p - g  # <script>alert(1)</script>

    kernel = backend.optimizer(backend.put(zeros(3)), marked).kernels()[0]
    assert "# <script>" in kernel.source == str(kernel) and kernel.assembly
    html = kernel._repr_html_()
    assert '<span style="color' in html and "&lt;script&gt;" in html and "<script>" not in html
