"""Steps that a GPU decides on: skipped ones, those in a graph, and those in a backward pass."""

import copy
import gc
import math

import pytest
import torch
from pytorch.gpus import assert_alike, on
from pytorch.twins import give_grads, make_params, noise, params_of, run, through_a_file

import fusedopt as fo
import fusedopt.torch as ft
from fusedopt.torch.backward import hooks as backward


def counts(optimizer):
    return [int(own["step"]) for own in optimizer.state.values()]


def refill_grads(optimizer, step):
    """As `give_grads`, in the memory that a graph has captured."""
    for i, param in enumerate(params_of(optimizer)):
        param.grad.copy_(noise(param.shape, 1000 * (step + 1) + i))


class TestSkipping:
    @pytest.mark.parametrize("devices", [["cuda:0"], ["cuda:0", "cuda:1"], ["cuda:0", "cpu"]], ids=" ".join)
    def test_skip_nonfinite_moves_nothing_on_any_device(self, gpu, devices):
        ours = ft.Optimizer(on(gpu.at_most(devices)), fo.rules.prodigy(d0=0.1), skip_nonfinite=True)
        alone = ft.Optimizer(make_params(), fo.rules.prodigy(d0=0.1))
        for step, culprit in enumerate([0, None, None, 1, 0, None]):
            give_grads(ours, step)
            if culprit is None:
                run(alone, 1, step)
            else:
                params_of(ours)[culprit].grad.view(-1)[2:3].fill_(math.inf)
            with gpu.without_waiting(step > 2 and "cpu" not in devices):
                ours.step()
            assert ours.report.skipped == (culprit is not None)
        assert_alike(ours, alone, 1e-5)
        assert counts(ours) == [3] * 3

    @pytest.mark.parametrize("unscales", [False, True])
    def test_grad_scaler(self, gpu, unscales):
        ours, theirs = ft.AdamW(on("cuda:0"), lr=0.1, eps=1.0, fused=True), torch.optim.AdamW(make_params(), 0.1, eps=1)
        scaler = torch.amp.GradScaler("cuda", init_scale=1024.0)
        for step, overflows in enumerate([True, False, False, True, False, False]):
            give_grads(ours, step)
            for param in params_of(ours):
                param.grad = scaler.scale(param.grad * (math.inf if overflows and param.ndim == 1 else 1))
            if unscales:
                scaler.unscale_(ours)
            with gpu.without_waiting(step > 2):
                scaler.step(ours)
            scaler.update()
            run(theirs, not overflows, step)
        assert_alike(ours, theirs)
        assert scaler.get_scale() == 256
        assert [int(own["step"]) for own in through_a_file(ours.state_dict())["state"].values()] == [4] * 3

    @pytest.mark.parametrize("is_state_out", [False, True])
    def test_counts_that_the_host_has_not_seen_survive_a_new_group(self, gpu, is_state_out):
        ours, theirs = ft.AdamW(on("cuda:0"), lr=0.1, skip_nonfinite=True), torch.optim.AdamW(make_params(), lr=0.1)
        for optimizer in (ours, theirs):
            assert not (is_state_out and optimizer.state)
            run(optimizer, 3).add_param_group({"params": on(str(params_of(optimizer)[0].device), [(4,)])})
        assert_alike(run(ours, 2, 3), run(theirs, 2, 3))
        assert counts(ours) == [5, 5, 5, 2]

    def test_a_fault_is_raised_though_a_group_has_joined_since(self, gpu):
        optimizer = run(ft.AdamW(on("cuda:0"), lr=(lr := torch.tensor(0.1, device="cuda"))), 1)
        lr.fill_(-1)
        optimizer.step()
        lr.fill_(0.1)
        optimizer.add_param_group({"params": on("cuda:0", [(4,)])})
        with pytest.raises(ValueError, match="skipped an earlier step, as lr failed"):
            optimizer.step()
        assert counts(run(optimizer, 1)) == [2, 2, 2, 1]

    def test_a_count_that_is_written_while_the_verdict_is_open_stays(self, gpu):
        ours, theirs = ft.AdamW(on("cuda:0"), lr=0.1, skip_nonfinite=True), torch.optim.AdamW(make_params(), lr=0.1)
        for optimizer in (ours, theirs):
            count = run(optimizer, 1).state[params_of(optimizer)[0]]["step"]
            run(optimizer, 1, 1)
            count.fill_(40)
        assert_alike(run(ours, 1, 2), run(theirs, 1, 2))
        assert counts(ours) == [41, 3, 3]


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_rate_that_is_written_in_place_stays_on_the_device(gpu, shape):
    ours = ft.AdamW(on("cuda:0"), lr=torch.full(shape, 0.1, device="cuda"))
    theirs = torch.optim.AdamW(make_params(), lr=0.1)
    for optimizer in (ours, theirs):
        for step in range(5):
            give_grads(optimizer, step)
            with gpu.without_waiting(step > 2):
                optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.5
    assert_alike(ours, theirs)


class TestGraphs:
    @pytest.mark.parametrize("name", ["AdamW", "NAdam", "SGD"])
    def test_replays_follow_the_counts_and_the_rate_and_mix_with_steps(self, gpu, name):
        lr, more = torch.tensor(0.1, device="cuda"), {"momentum": 0.9} if name == "SGD" else {}
        ours = getattr(ft, name)(on("cuda:0"), lr=lr, capturable=True, **more)
        theirs = getattr(torch.optim, name)(make_params(), lr=0.1, **more)
        with gpu.side_stream():
            run(ours, 1)
        run(theirs, 1)
        assert name != "NAdam" or counts(ours) == [1] * 3  # from here on, each step looks for edits
        replay = gpu.captured(ours.step)
        for step in range(1, 7):
            lr.fill_(0.1 / step)
            theirs.param_groups[0]["lr"] = 0.1 / step
            refill_grads(ours, step)
            ours.step() if step == 4 else replay()
            run(theirs, 1, step)
            assert step not in (2, 6) or counts(ours) == [step + 1] * 3
        assert_alike(ours, theirs)

    def test_a_checkpoint_after_replays_resumes(self, gpu):
        def make():
            params = on("cuda:0", [(9, 4), (5,)], torch.bfloat16)
            return ft.Optimizer(params, fo.rules.adamw(lr=0.1), rounding="stochastic", max_grad_norm=1, capturable=True)

        first, second, eager = run(make(), 1), make(), run(make(), 5)
        replay = gpu.captured(first.step)
        for step in (1, 2):
            refill_grads(first, step)
            replay()
        second.load_state_dict(first.state_dict())
        for param, other in zip(params_of(second), params_of(first), strict=True):
            param.data.copy_(other.data)
        assert_alike(run(second, 2, 3), eager, 0)

    @pytest.mark.parametrize("options", [{}, {"state_dtype": "int8"}, {"offload": True}], ids=str)
    def test_replays_go_on_from_a_checkpoint_that_is_loaded_after_the_capture(self, gpu, options):
        def make(lr):
            lr = torch.tensor(lr, device="cuda")
            return ft.AdamW(on("cuda:0", [(70, 64), (5,)]), lr=lr, capturable=True, **options), lr

        (ours, lr), eager = make(0.5), run(make(0.125)[0], 4)
        replay = gpu.captured(run(ours, 1).step)
        replay()
        for step in (4, 5):
            ours.load_state_dict(through_a_file(eager.state_dict()))
            assert ours.param_groups[0]["lr"] is lr
            for param, other in zip(params_of(ours), params_of(eager), strict=True):
                param.data.copy_(other.data)
            refill_grads(ours, step)
            replay()
            assert counts(ours) == [step + 1] * 2
            assert_alike(ours, run(eager, 1, step), 0)
        assert_alike(run(ours, 1, 6), run(eager, 1, 6), 0)

    def test_replays_go_on_from_state_that_was_replaced(self, gpu):
        ours, theirs = ft.AdamW(on("cuda:0"), lr=0.1, capturable=True), torch.optim.AdamW(make_params(), lr=0.1)
        replay = gpu.captured(run(ours, 1).step)
        for optimizer in (ours, run(theirs, 1)):
            own = optimizer.state[params_of(optimizer)[0]]
            own["exp_avg"] = torch.ones_like(own["exp_avg"])
            own["step"].fill_(7)
        refill_grads(ours, 1)
        ours.step()
        refill_grads(ours, 2)
        replay()
        assert_alike(ours, run(theirs, 2, 1))
        assert counts(ours) == counts(theirs)

    @pytest.mark.parametrize("change", ["no state", "another decay", "two rates", "another group"])
    def test_replays_that_no_longer_fit_step_nothing_and_there_is_a_warning(self, gpu, change):
        def make(capturable):
            groups = [{"params": [param]} for param in on("cuda:0")]
            return run(ft.AdamW(groups, lr=torch.tensor(0.125, device="cuda"), capturable=capturable), 1)

        def alter(optimizer):
            saved = through_a_file(optimizer.state_dict())
            if change == "no state":
                saved["state"] = {}
            elif change != "another group":
                saved["param_groups"][1]["lr" if change == "two rates" else "weight_decay"] = 0.5
            optimizer.load_state_dict(saved)
            if change == "another group":
                optimizer.add_param_group({"params": on("cuda:0", [(2,)])})
            return run(optimizer, 1, 1)

        ours, eager = make(True), alter(make(False))
        grads, replay = [param.grad for param in params_of(ours)], gpu.captured(ours.step)
        with pytest.warns(RuntimeWarning, match="Capture them again"):
            alter(ours)
        replay()
        assert_alike(ours, eager, 1e-6)
        del grads
        replay = gpu.captured(ours.step)
        refill_grads(ours, 2)
        replay()
        assert_alike(ours, run(eager, 1, 2), 1e-6)

    def test_a_capture_loads_no_kernel(self, simulated):
        ours = run(ft.AdamW(on("cuda:0"), lr=0.1, capturable=True), 1)
        before = fo.cache_info()
        simulated.captured(ours.step)
        assert fo.cache_info() == before

    def test_a_replay_skips_what_is_not_finite(self, gpu):
        ours = run(ft.AdamW(on("cuda:0"), lr=0.1, capturable=True, skip_nonfinite=True), 1)
        replay = gpu.captured(ours.step)
        params_of(ours)[1].grad.fill_(math.nan)
        replay()
        assert ours.report.skipped
        refill_grads(ours, 1)
        replay()
        assert not ours.report.skipped
        assert_alike(ours, run(torch.optim.AdamW(make_params(), lr=0.1), 2))

    def test_a_branch_on_the_count_is_captured_only_once_it_has_settled(self, simulated):
        ours = run(ft.RAdam(on("cuda:0"), lr=0.1, capturable=True), 1)
        with pytest.raises(fo.RuleError, match="depends on the count"):
            simulated.captured(ours.step)
        replay = simulated.captured(run(ours, 6, 1).step)
        refill_grads(ours, 7)
        replay()
        assert_alike(ours, run(torch.optim.RAdam(make_params(), lr=0.1), 8), 1e-5)

    def test_muon(self, gpu):
        ours, eager = (run(ft.Muon(on("cuda:0", [(9, 4)]), lr=0.1, capturable=own), 1) for own in (True, False))
        replay = gpu.captured(ours.step)
        for step in (1, 2):
            refill_grads(ours, step)
            replay()
        assert_alike(ours, run(eager, 2, 1), 1e-5)

    @pytest.mark.parametrize(
        ("devices", "capturable", "steps", "words"),
        [
            ("cuda:0", False, 1, "capturable=True"),
            ("cuda:0", True, 0, "Take a step before"),
            (["cuda:0", "cpu"], True, 1, "not all on one CUDA device"),
        ],
    )
    def test_what_a_replay_would_get_wrong_is_refused(self, simulated, devices, capturable, steps, words):
        ours = run(ft.AdamW(on(devices), lr=0.1, capturable=capturable), steps)
        give_grads(ours, steps)
        with pytest.raises(RuntimeError, match=words):
            simulated.captured(ours.step)
        ours.step()
        assert_alike(ours, run(torch.optim.AdamW(make_params(), lr=0.1), steps + 1))


@fo.rule
def by_last_norm(p, g, s, *, lr=1.0):
    if lr < 0:
        raise ValueError("lr is negative")
    s.init(norm=1.0, per="model")
    p, s.norm = p - lr * g / s.norm, fo.norm(g, per="model")
    return p


class TestInBackward:
    @pytest.mark.parametrize("bad", ["index", "one rate", "all rates"])
    def test_a_bucket_that_the_device_skips_adds_nothing_to_the_totals(self, gpu, monkeypatch, bad):
        monkeypatch.setattr(backward, "BUCKET_BYTES", 0)
        params, rates = on("cuda:0", [(9,), (16, 1)]), [torch.ones((), device="cuda") for _ in range(2)]
        groups = [{"params": [param], "lr": lr} for param, lr in zip(params, rates, strict=True)]
        optimizer = ft.Optimizer(groups, by_last_norm, in_backward=True)

        def run_backward(size, last_row=15):
            rows, values = torch.tensor([[*range(15), last_row]]).cuda(), torch.full((16, 1), size).cuda()
            params[0].backward(torch.full((9,), size).cuda())
            params[1].backward(torch.sparse_coo_tensor(rows, values, (16, 1), check_invariants=False))

        optimizer.step(lambda: run_backward(1.0))
        for rate in {"index": [], "one rate": rates[1:], "all rates": rates}[bad]:
            rate.fill_(-1)
        run_backward(2.0, 16 if bad == "index" else 15)
        assert params[0].grad.cpu().norm() == (0 if bad == "all rates" else 6)
        optimizer.step()
        assert optimizer.state[params[0]]["norm"].item() == (5 if bad == "all rates" else 6)
        assert counts(optimizer) == [1 if bad == "all rates" else 2, 1]
        with pytest.raises(ValueError, match="skipped a part of an earlier step"):
            run_backward(1.0)

    @pytest.mark.parametrize("bad", [0, 1])
    def test_a_run_that_ends_on_a_skipped_bucket_warns(self, gpu, monkeypatch, bad):
        def train():
            params, rates = on("cuda:0", [(9,), (16,)]), [torch.ones((), device="cuda") for _ in range(2)]
            groups = [{"params": [param], "lr": lr} for param, lr in zip(params, rates, strict=True)]
            optimizer = ft.SGD(groups, in_backward=True)
            for lr in (1, -1):
                rates[bad].fill_(lr)
                for param in params:
                    param.backward(torch.ones(param.shape).cuda())
                optimizer.step()

        monkeypatch.setattr(backward, "BUCKET_BYTES", 0)
        gc.collect()
        with pytest.warns(RuntimeWarning, match="skipped the last steps of this optimizer, as lr failed"):
            train(), gc.collect()

    def test_a_total_for_the_next_step_is_added_up_without_waiting(self, gpu, monkeypatch):
        monkeypatch.setattr(backward, "BUCKET_BYTES", 0)
        params = on("cuda:0", [(9,), (16,)])
        optimizer = ft.Optimizer(params, by_last_norm, in_backward=True)
        ones = [torch.ones(param.shape, device="cuda") for param in params]
        for step in range(3):
            with gpu.without_waiting(step == 2):
                torch.autograd.backward(params, ones)
                optimizer.step()
        torch.testing.assert_close(params[0].detach().cpu(), noise((9,), 0) - 1 - 2 / 5)

    @pytest.mark.parametrize("offload", [False, True])
    def test_it_gives_the_bits_of_an_ordinary_step_and_does_not_wait(self, gpu, monkeypatch, offload):
        monkeypatch.setattr(backward, "BUCKET_BYTES", 100 / backward.GPU_BUCKETS)
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.Tanh(), torch.nn.Linear(9, 3))
        model, twin, inputs = copy.deepcopy(model).cuda(), model.cuda(), noise((6, 4), 0).cuda()
        ours, plain = ft.AdamW(model.parameters(), in_backward=True, offload=offload), ft.AdamW(twin.parameters())
        for step in range(4):
            for network, optimizer in [(model, ours), (twin, plain)]:
                loss = network(inputs).square().sum()
                with gpu.without_waiting(step == 3):
                    loss.backward()
                    assert (network[2].weight.grad is None) == (optimizer is ours)
                    optimizer.step()
                optimizer.zero_grad()
        assert_alike(ours, plain, 0)

    @pytest.mark.parametrize(("share", "is_applied"), [(1, False), (backward.GPU_BUCKETS, True)])
    def test_a_bucket_is_larger_than_a_cpus(self, gpu, monkeypatch, share, is_applied):
        monkeypatch.setattr(backward, "BUCKET_BYTES", 16)
        (param,) = on("cuda:0", [(4 * share,)])
        optimizer, start = ft.SGD([param], lr=1.0, in_backward=True), param.detach().cpu()
        param.backward(torch.ones(param.shape, device="cuda"))
        torch.testing.assert_close(param.detach().cpu(), start - float(is_applied))
        optimizer.step()

    @pytest.mark.parametrize(("edited", "message"), [("lr", "lr cannot change"), ("grad", "went unclipped")])
    def test_a_write_in_place_before_step_is_refused(self, gpu, monkeypatch, edited, message):
        monkeypatch.setattr(backward, "BUCKET_BYTES", 0)
        (param,), lr = on("cuda:0", [(4,)]), torch.tensor(0.5, device="cuda")
        optimizer = ft.SGD([param], lr=lr, in_backward=True)
        param.backward(torch.ones(4, device="cuda"))
        (lr if edited == "lr" else param.grad).mul_(0.5)
        with pytest.raises(RuntimeError, match=message):
            optimizer.step()

    def test_a_gradient_is_applied_on_the_stream_that_made_it(self, simulated):
        first, second = params = on("cuda:0", [(3,), (4,)])
        optimizer = ft.SGD(params, lr=1.0, in_backward=True)
        ones = [torch.ones(param.shape, device="cuda") for param in params]
        with simulated.side_stream() as side:
            first.backward(ones[0])
        launches = side.launches
        second.backward(ones[1])
        assert side.launches > launches
        torch.testing.assert_close(first.detach().cpu(), noise((3,), 0) - 1)
        optimizer.step()
        torch.testing.assert_close([param.detach().cpu() for param in params], [noise((3,), 0) - 1, noise((4,), 1) - 1])
