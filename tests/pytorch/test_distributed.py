"""DDP, ZeRO and FSDP2 over real gloo processes. `distributed_checks.py` has what each rank does."""

from pathlib import Path

import numpy as np
import pytest
from pytorch.ranks import Ranks

every_optimizer = pytest.mark.parametrize("name", ["AdamW", "clipped AdamW", "LAMB", "Adafactor", "every reduction"])


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(4, tmp_path_factory.mktemp("ranks"), Path(__file__).with_name("distributed_checks.py"))
    yield ranks
    ranks.close()


@every_optimizer
def test_fsdp2_with_uneven_and_empty_shards_matches_one_process(ranks, name):
    shapes = ranks.run("fsdp2", name, size=3)
    assert [own[0] for own in shapes] == [(3, 4), (3, 4), (1, 4)]
    assert shapes[2][2] == (0, 7)


@pytest.mark.parametrize(("how", "rule"), [("fsdp2", "adamw"), ("fsdp2", "muon"), ("in backward", "adamw")])
def test_each_rank_reports_on_the_whole_of_a_sharded_tensor(ranks, how, rule):
    assert ranks.run("monitored", how, rule, size=3) == [["0", "1"]] * 3


def test_under_zero_each_rank_reports_on_the_tensors_that_it_steps(ranks):
    assert ranks.run("monitored", "zero", "adamw", size=3) == [["0"], ["1"], []]


def test_a_profile_has_what_ranks_send_and_peek_gives_a_shard_or_refuses(ranks):
    assert {"transfer of sharded matrices", "exchange of totals"} <= set(ranks.run("peeked_and_profiled", size=3)[0])


def test_sharded_state_starts_from_the_hyperparameters_of_the_first_step(ranks):
    ranks.run("fsdp2_with_a_warm_up", size=3)


@every_optimizer
def test_zero_with_an_idle_rank_matches_one_process_and_resumes(ranks, name):
    assert ranks.run("zero", name, size=3) == [1, 1, 0]


@pytest.mark.parametrize("name", ["starts from the weights", "reduces on some steps", "has a schedule"])
def test_zero_resumes_and_grows_under_a_rule_that_goes_by_its_count(ranks, name):
    ranks.run("zero_with_a_counting_rule", name, size=3)


@pytest.mark.parametrize(
    ("name", "offloaded"),
    [("clipped AdamW", own) for own in (None, "parameters", "state")] + [("Adafactor", None), ("Prodigy", None)],
)
def test_shards_on_simulated_gpus_match_one_process_and_resume(ranks, name, offloaded):
    ranks.run("shards_on_gpus", name, offloaded, size=3)


@pytest.mark.parametrize("name", ["clipped AdamW", "polar"])
def test_an_overflow_on_one_simulated_gpu_skips_the_step_on_all(ranks, name):
    ranks.run("an_overflow_on_one_gpu", name, size=3)


def test_zero_on_simulated_gpus(ranks):
    ranks.run("zero_on_gpus", "Prodigy", size=3)
    ranks.run("an_error_on_one_gpu", size=3)


def test_stochastic_rounding_keeps_ddp_replicas_identical(ranks):
    first, *others = ranks.run("ddp_with_stochastic_rounding", size=3)
    assert others == [first, first]


def test_stochastic_rounding_of_shards_gives_the_bits_of_one_process(ranks):
    ranks.run("sharded_stochastic_rounding", size=3)


@pytest.mark.parametrize(
    ("state_dtype", "tolerance", "codes", "width"), [("int8", 0.1, "codes", 160), ("int4", 0.35, "pairs", 80)]
)
def test_narrow_shards_hold_what_one_process_does_and_load_from_it(ranks, state_dtype, tolerance, codes, width):
    shapes = ranks.run("narrow_state_beside_one_process", state_dtype, tolerance, size=3)[0]
    assert shapes[1][f"exp_avg:{codes}"] == (35, width)
    assert shapes[4]["exp_avg"] == (4100,)


@pytest.mark.parametrize("state_dtype", ["int8", "int4"])
def test_narrow_state_resumes_on_another_number_of_ranks_bit_for_bit(ranks, state_dtype, tmp_path):
    def weights(sizes):
        folder = str(tmp_path / "".join(map(str, sizes)))
        return [ranks.run("narrow_state", state_dtype, 2 * i, folder, size=n)[0] for i, n in enumerate(sizes)][-1]

    np.testing.assert_equal(weights([3, 1, 2]), weights([1, 1, 1]))


def test_wide_shards_load_as_the_int4_of_one_process(ranks):
    ranks.run("wide_shards_become_the_int4_of_one_process", size=3)


@pytest.mark.parametrize("name", ["lamb", "muon"])
def test_reductions_and_matrix_rules_take_narrow_shards(ranks, name):
    assert 1e-3 < ranks.run("narrow_state_under", name, size=2)[0] < 0.05


def test_a_skip_or_an_error_on_one_rank_reaches_all(ranks):
    ranks.run("trouble_on_one_rank", size=3)


@pytest.mark.parametrize(("size", "rounds"), [(2, 1), (4, 2), (3, 2)])
def test_a_vote_reaches_all_ranks_in_a_logarithmic_number_of_rounds(ranks, size, rounds):
    assert ranks.run("votes", size=size) == [["send"] * rounds] * size


def test_a_maximum_over_shards_keeps_a_nan(ranks):
    ranks.run("nan_reaches_every_shard", size=3)


@pytest.mark.parametrize("replicas", [1, 2])
def test_mixed_placements_count_each_value_once(ranks, replicas):
    ranks.run("mixed_placements", replicas)


@every_optimizer
def test_several_meshes_in_one_optimizer_match_one_process(ranks, name):
    ranks.run("several_meshes", name)


def test_a_skip_or_an_error_crosses_from_mesh_to_mesh(ranks):
    ranks.run("trouble_on_one_of_two_meshes")


def test_a_parameter_on_a_mesh_of_other_ranks_is_left_to_them(ranks):
    assert ranks.run("a_mesh_of_other_ranks") == [pytest.approx([-0.5, -0.5])] * 2 + [[], []]


@every_optimizer
def test_fsdp2_over_tensor_parallelism_matches_one_process_and_resumes(ranks, name, tmp_path):
    assert ranks.run("fsdp2_over_tensor_parallelism", name, str(tmp_path))[0] == ["_StridedShard", "Shard"]


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_gives_the_result_of_one_process_or_names_the_flattening(ranks, use_orig_params):
    ranks.run("fsdp1", use_orig_params, size=2)


def test_fsdp1_is_noticed_when_it_comes_after_the_optimizer(ranks):
    ranks.run("fsdp1_after_the_optimizer", size=2)


def test_a_private_name_that_torch_drops_stops_only_what_needs_it(ranks):
    ranks.run("without_torchs_private_names", size=2)


def test_only_zeros_own_part_joins_its_process_group(ranks):
    ranks.run("an_optimizer_made_while_zero_works", size=2)


def test_in_backward_works_under_fsdp2_and_is_refused_under_ddp(ranks):
    ranks.run("in_backward", size=3)


def test_in_backward_under_fsdp2_shows_the_true_norm_and_notices_clipping(ranks):
    ranks.run("clipping_in_backward", size=3)


def test_in_backward_waits_for_a_gradient_that_fsdp2_is_offloading(ranks):
    ranks.run("a_gradient_on_its_way_to_the_host", size=3)


def test_a_sharded_checkpoint_made_after_eval_resumes(ranks, tmp_path):
    ranks.run("saved_while_evaluating", str(tmp_path), size=3)


def test_the_torch_back_end_steps_shards_and_zeros_parts(ranks):
    ranks.run("shards_on_the_torch_back_end", size=3)


def test_unsupported_sharding_is_refused(ranks):
    ranks.run("refusals")


def test_the_example_resumes_on_another_number_of_ranks(ranks, tmp_path):
    unbroken = ranks.run("example", 30, size=1)[0]
    resumed = [loss for size in (2, 3, 1) for loss in ranks.run("example", 10, str(tmp_path), size=size)[0]]
    assert resumed == pytest.approx(unbroken, rel=1e-3)
    assert sum(unbroken[-5:]) < 0.9 * sum(unbroken[:5])
