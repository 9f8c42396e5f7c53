"""CUDA parameters. A test that takes `gpu` runs on the simulated driver and, where there is one, on a real GPU."""

import copy
import gc
import pickle

import pytest
import simulator
import torch
from pytorch.gpus import assert_alike, on, real
from pytorch.twins import NAMES, SHAPES, give_grads, make_params, noise, params_of, run, through_a_file
from simulator import machine

import fusedopt as fo
import fusedopt.torch as ft

ODD_SHAPES = [(37,), (0, 3), (24, 260), (), (5000,)]


def twins(devices="cuda:0", shapes=SHAPES, **hyper):
    """Our AdamW there, and torch's on the CPU."""
    return ft.AdamW(on(devices, shapes), lr=0.1, **hyper), torch.optim.AdamW(make_params(shapes), lr=0.1)


def needs_two(gpu):
    return gpu.at_most(["cuda:0", "cuda:1"])


@pytest.mark.parametrize("name", [name for name in [*NAMES, "Muon"] if hasattr(torch.optim, name)])
def test_every_class_matches_torch(gpu, name):
    shapes = [(5, 7), (9, 4)] if name == "Muon" else SHAPES[:2]
    ours, theirs = (
        getattr(ft, name)(on("cuda:0", shapes), lr=0.01),
        getattr(torch.optim, name)(make_params(shapes), lr=0.01),
    )
    assert_alike(run(ours, 3), run(theirs, 3), 2e-3 if name == "Muon" else 2e-6)
    for own in ours.state.values():
        assert all(value.is_cuda for key, value in own.items() if key != "step")


def test_a_step_with_fresh_gradients_does_not_wait(gpu):
    (ours, theirs), kept = twins(shapes=ODD_SHAPES, max_grad_norm=1e9), []
    for step in range(6):
        kept.append([param.grad for param in params_of(ours)])  # so that the next ones are elsewhere
        give_grads(ours, step)
        with gpu.without_waiting(step >= 3):
            ours.step()
    assert_alike(ours, run(theirs, 6))


def test_the_host_may_be_many_steps_ahead(simulated):
    ours, theirs = twins()
    grads = [[noise(p.shape, 1000 * (step + 1) + i).cuda() for i, p in enumerate(params_of(ours))] for step in range(6)]
    with simulator.no_waiting():
        while grads:
            for param, grad in zip(params_of(ours), grads.pop(0), strict=True):
                param.grad = grad
            ours.step()
    assert_alike(ours, run(theirs, 6))


def test_a_pass_is_one_launch_however_many_tensors_there_are(simulated):
    def launches(count):
        optimizer = run(ft.AdamW(on("cuda:0", [(300,)] * count)), 3)
        before = machine.current_stream().launches
        optimizer.step()
        return machine.current_stream().launches - before

    assert launches(40) == launches(2) <= 2  # the other sends the step-wide values


def test_a_step_on_a_side_stream_follows_its_work(gpu):
    ours, theirs = twins()
    run(ours, 1)
    grads = [noise(param.shape, 2000 + i).cuda() for i, param in enumerate(params_of(ours))]
    for param in params_of(ours):
        param.grad.fill_(torch.nan)
    gpu.synchronize()
    with gpu.side_stream():
        for param, grad in zip(params_of(ours), grads, strict=True):
            param.grad.copy_(grad)
        ours.step()
        assert_alike(ours, run(theirs, 2))


def test_memory_outlives_the_work_of_a_side_stream(simulated):
    ours, theirs = twins()
    params = params_of(run(ours, 1))
    give_grads(ours, 1)
    with simulator.Stream(0):
        ours.step()
        del ours
        machine.defaults[0].synchronize()
        torch.testing.assert_close([param.detach().cpu() for param in params], params_of(run(theirs, 2)))


def test_a_step_from_another_thread(gpu):
    ours, theirs = twins()
    thread = gpu.Thread(target=run, args=(ours, 2))
    thread.start()
    thread.join()
    assert_alike(ours, run(theirs, 2))


def test_no_other_device_is_touched(simulated, monkeypatch):
    fresh = simulator.libcuda.Library()
    monkeypatch.setattr(simulator.driver, "_loaded", simulator.driver.Driver(fresh))
    run(ft.AdamW(make_params()), 1)
    assert not fresh.contexts
    ours, theirs = twins("cuda:1")
    assert_alike(run(ours, 2), run(theirs, 2))
    assert fresh.contexts == {1}


@pytest.mark.parametrize("with_the_cpu", [False, True])
def test_a_global_norm_spans_all_devices(gpu, with_the_cpu):
    devices = needs_two(gpu) + ["cpu"] * with_the_cpu
    ours, theirs = ft.SGD(on(devices), lr=0.1, max_grad_norm=0.5), torch.optim.SGD(make_params(), lr=0.1)
    for step in range(4):
        give_grads(ours, step)
        give_grads(theirs, step)
        norm = torch.nn.utils.clip_grad_norm_(params_of(theirs), 0.5)
        theirs.step()
        with gpu.without_waiting(step == 3 and not with_the_cpu):
            ours.step()
    assert ours.report["grad_norm"] == pytest.approx(norm.item())
    assert_alike(ours, theirs)


@pytest.mark.parametrize("first", ["cpu", "cuda:0"])
def test_the_models_state_is_one_across_devices_that_sit_steps_out(gpu, first):
    devices = [first, needs_two(gpu)[1], "cuda:0" if first == "cpu" else "cpu"]
    shapes = [(5, 7), (9,), (4,)]
    ours, alone = (ft.Optimizer(on(where, shapes), fo.rules.prodigy(d0=0.1)) for where in (devices, "cpu"))
    for step, absent in enumerate([(), (), (0,), (0, 1), (2,), (), (1, 2), ()]):
        if step == 5:
            ours.load_state_dict(copy.deepcopy(ours.state_dict()))
        for optimizer in (ours, alone):
            for i, param in enumerate(params_of(optimizer)):
                param.grad = None if i in absent else noise(param.shape, i).to(param.device)
            optimizer.step()
    assert_alike(ours, alone, 1e-5)
    (expected,) = {alone.state[param]["d"].item() for param in params_of(alone)}
    assert expected > 0.2
    assert [ours.state[param]["d"].item() for param in params_of(ours)] == pytest.approx([expected] * 3)


def test_state_follows_a_parameter_that_moves(gpu):
    ours, theirs = twins("cpu")
    for turn, device in enumerate([*needs_two(gpu), "cpu", "cuda:0"], 1):
        run(ours, 4, 4 * turn - 4)  # enough for the native matcher to take over
        for param in params_of(ours):
            param.data, param.grad = param.data.to(device), None
    assert_alike(run(ours, 1, 16), run(theirs, 17), 1e-5)
    assert all(ours.state[param]["exp_avg"].device == param.device for param in params_of(ours))


def test_a_model_may_move_after_its_optimizer_is_made(gpu):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 3)
    twin = copy.deepcopy(model)
    ours, theirs = ft.Adagrad(model.parameters(), lr=0.1), torch.optim.Adagrad(twin.parameters(), lr=0.1)
    model.cuda()
    for network, optimizer in [(model, ours), (twin, theirs)] * 2:
        optimizer.zero_grad()
        network(noise((6, 4), 0).to(network.weight.device)).square().sum().backward()
        optimizer.step()
    assert_alike(ours, theirs, 1e-5)


def test_a_gradient_that_was_left_behind_is_refused(gpu):
    ours, theirs = twins()
    param = params_of(run(ours, 4))[1]
    param.grad.data = param.grad.data.cpu()
    with pytest.raises(ValueError, match='the gradient of "1" is on cpu, but the parameter is on cuda:0'):
        ours.step()
    assert_alike(ours, run(theirs, 4))


def test_views_at_odd_offsets_and_checkpoints_that_go_both_ways(gpu):
    values = noise((9001,), 0)
    flat = values.cuda()
    mine, others = ([torch.nn.Parameter(own[1:4100]), torch.nn.Parameter(own[4100:-1])] for own in (flat, values))
    ours, theirs = ft.AdamW(mine, lr=0.1), run(torch.optim.AdamW(others, lr=0.1), 1)
    flat.copy_(values)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    for param, other in zip(mine, others, strict=True):
        grad = noise((len(param) + 1,), 5)
        param.grad, other.grad = grad.cuda()[1:], grad[1:]
    ours.step(), theirs.step()
    saved = ours.state_dict()
    assert saved["state"][0]["exp_avg"].untyped_storage().nbytes() == 4 * 4099
    saved["state"] = {i: {key: value.cpu().clone() for key, value in own.items()} for i, own in saved["state"].items()}
    theirs.load_state_dict(saved)
    ours.step(), theirs.step()
    torch.testing.assert_close(flat.cpu(), values)
    assert theirs.state[others[0]]["step"] == 3


@pytest.mark.parametrize("options", [{}, {"state_dtype": "bfloat16"}, {"state_dtype": "int8"}], ids=str)
def test_a_checkpoint_resumes_bit_for_bit_without_visiting_the_host(gpu, monkeypatch, options):
    shapes = [(70, 64), (9,)]
    first, second = (ft.AdamW(on("cuda:0", shapes), lr=0.1, **options) for _ in range(2))
    saved = run(first, 2).state_dict()
    for param, other in zip(params_of(second), params_of(first), strict=True):
        param.data.copy_(other.data)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "numpy", lambda tensor, **_: pytest.fail("state went through NumPy"))
        second.load_state_dict(saved)
    assert_alike(run(second, 2, 2), run(first, 2, 2), 0)


def test_a_checkpoint_of_a_device_loads_on_the_cpu_in_another_format(gpu):
    saved = run(ft.AdamW(on("cuda:0", [(70, 64)])), 2).state_dict()
    for devices in ("cpu", "cuda:0"):
        optimizer = ft.AdamW(on(devices, [(70, 64)]), state_dtype="int8")
        wide = ft.AdamW(make_params([(70, 64)]), state_dtype="float32")
        optimizer.load_state_dict(saved)
        wide.load_state_dict(optimizer.state_dict())
        found, expected = wide.state_dict()["state"][0]["exp_avg"], saved["state"][0]["exp_avg"].cpu()
        torch.testing.assert_close(found, expected, rtol=0.1, atol=0.01)


def test_edits_of_the_state_and_copies_of_the_optimizer(gpu):
    ours, theirs = twins()
    for optimizer in (ours, theirs):
        first, second = params_of(run(optimizer, 2))[:2]
        optimizer.state[first]["exp_avg"].zero_()
        optimizer.state[second]["exp_avg_sq"] = torch.ones(9, device=second.device)
    assert_alike(run(copy.deepcopy(run(ours, 1, 2)), 1, 3), run(theirs, 2, 2))


def test_strided_complex_and_16_bit_parameters_give_the_cpus_bits(gpu):
    def result(device):
        values = [noise((6, 5), 0).T, noise((4,), 1, torch.complex64), noise((300,), 2).bfloat16()]
        return run(ft.AdamW([torch.nn.Parameter(own.to(device)) for own in values], rounding="stochastic"), 3)

    assert_alike(result("cuda:0"), result("cpu"), 0)


@pytest.mark.parametrize("axes", [1, 2])
def test_sparse_gradients_stay_on_the_device(gpu, axes):
    ours, theirs = ft.SparseAdam(on("cuda:0", [(50, 4)])), torch.optim.SparseAdam(make_params([(50, 4)]))
    for step in range(4):
        rows, values = torch.tensor([[3, 49, 3, step], [1, 3, 1, 0]][:axes]), noise((4, 4)[axes - 1 :], step)
        for (param,) in map(params_of, (ours, theirs)):
            parts = rows.to(param.device), values.to(param.device)
            param.grad = torch.sparse_coo_tensor(*parts, param.shape, check_invariants=False)
        theirs.step()
        with gpu.without_waiting(step == 3):
            ours.step()
    assert_alike(ours, theirs)


def test_evaluation_weights_and_diagnosis_on_mixed_devices(gpu):
    rule = fo.rules.ema(fo.rules.prodigy(d0=0.1), decay=0.5)
    ours, alone = (run(ft.Optimizer(on(where), rule), 3) for where in (["cuda:0", "cpu", needs_two(gpu)[1]], "cpu"))
    with ours.evaluating(), alone.evaluating():
        assert_alike(ours, alone)
    assert_alike(ours, alone)
    assert ours.diagnose().ok
    assert "cuda:0" in ours.explain()
    assert "the CPU" in ours.explain()
    assert any(".entry" in kernel.assembly for kernel in ours.kernels())


def test_autograd_sees_that_a_parameter_was_stepped(gpu):
    (param,) = params_of(optimizer := ft.SGD(on("cuda:0", [(3,)]), skip_nonfinite=True))
    loss = (param * param).sum()
    run(optimizer, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class TestOffload:
    def test_state_is_pinned_and_the_bits_are_the_same(self, gpu):
        def make(offload):
            params = on(["cuda:0", "cuda:0", "cpu"], [(70, 64), (9,), (3,)], torch.bfloat16)
            return ft.AdamW(params, lr=0.1, rounding="master", offload=offload)

        ours, plain = run(make(True), 3), run(make(False), 3)
        for param, other in zip(params_of(ours), params_of(plain), strict=True):
            own = {key: value for key, value in ours.state[param].items() if key != "step"}
            assert len(own) == 3
            assert all(value.is_cpu and value.is_pinned() == param.is_cuda for value in own.values())
            assert all(torch.equal(value, plain.state[other][key].cpu()) for key, value in own.items())
        assert_alike(ours, plain, 0)

    def test_a_step_does_not_wait_and_a_checkpoint_does(self, gpu):
        ours, theirs = twins(offload=True)
        give_grads(run(ours, 3), 3)
        with gpu.without_waiting():
            ours.step()
        saved = through_a_file(ours.state_dict())
        torch.testing.assert_close(saved["state"], run(theirs, 4).state_dict()["state"], check_dtype=False)
        run(ours, 1, 4).load_state_dict(saved)
        for param, other in zip(params_of(ours), params_of(theirs), strict=True):
            param.data.copy_(other.data)
        assert_alike(run(ours, 2, 4), run(theirs, 2, 4))
        assert ours.state[params_of(ours)[0]]["exp_avg"].is_pinned()

    def test_matrix_rules_and_narrow_state(self, gpu):
        named = {"*/momentum_buffer": "int8"}

        def result(offload):
            return run(ft.Optimizer(on("cuda:0", [(70, 64)]), fo.rules.muon, state_dtype=named, offload=offload), 2)

        assert_alike(result(True), result(False), 0)

    def test_memory_is_given_back_after_the_queued_steps(self, simulated):
        ours, theirs = twins(offload=True)
        params = params_of(ours)
        address = run(ours, 1).state[params[0]]["exp_avg"].data_ptr()
        run(ours, 1, 1)
        del ours
        gc.collect()
        assert machine.owner_of(address, 1) == machine.HOST
        torch.testing.assert_close([param.detach().cpu() for param in params], params_of(run(theirs, 2)))

    def test_it_changes_nothing_on_the_cpu_and_must_be_a_bool(self):
        ours, theirs = twins("cpu", offload=True)
        assert_alike(run(pickle.loads(pickle.dumps(run(ours, 1))), 1, 1), run(theirs, 2))
        with pytest.raises(TypeError, match="offload must be True or False"):
            ft.AdamW(make_params(), offload="cpu")


class TestTrouble:
    @pytest.mark.parametrize("offload", [False, True])
    def test_no_memory_is_torchs_error_and_changes_nothing(self, simulated, monkeypatch, offload):
        ours, theirs = twins(["cpu", "cuda:0"], [(3,), (40000,)], offload=offload)
        give_grads(ours, 0)
        with monkeypatch.context() as patch:
            patch.setattr(machine.Memory, "room", 100_000)
            with pytest.raises(torch.OutOfMemoryError, match=r'CUDA out of memory.*"1".*Nothing was updated'):
                ours.step()
        assert_alike(ours, theirs, 0)
        assert_alike(run(ours, 2), run(theirs, 2))

    def test_no_driver(self, simulated, monkeypatch):
        def absent(name):
            raise OSError(f"{name}: cannot open shared object file")

        params = on("cuda:0")
        monkeypatch.setattr(simulator.driver, "_loaded", None)
        monkeypatch.setattr(simulator.driver.ctypes, "CDLL", absent)
        with pytest.raises(RuntimeError, match=r"driver .* could not be loaded.*Install it"):
            run(ft.AdamW(params), 1)

    def test_a_forked_child(self, simulated, monkeypatch):
        ours, theirs = twins(["cpu", "cuda:0"])
        run(ours, 3)
        with monkeypatch.context() as patch:
            patch.setattr(simulator.driver._loaded, "process", -1)
            with pytest.raises(RuntimeError, match=r"forked.*spawn"):
                ours.step()
        assert_alike(ours, run(theirs, 3))

    def test_an_amd_gpu_gets_the_torch_back_end(self, simulated, monkeypatch):
        monkeypatch.setattr(torch.version, "hip", "6.2")
        assert "with the torch back end on cuda:0" in ft.AdamW(on("cuda:0")).explain()


@pytest.mark.parametrize("length", [pytest.param(2**32 + 17, marks=real)])
def test_a_tensor_of_more_than_four_billion_elements(length):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 5 * length:
        pytest.skip("the GPU has too little memory")
    param = torch.nn.Parameter(torch.zeros(length, dtype=torch.bfloat16, device="cuda"))
    param.grad = torch.ones_like(param)
    ft.SGD([param], lr=2.0).step()
    assert param.min() == param.max() == -2
