"""Rules over matrices on real gloo processes. The files in `CHECKS` have what each rank does."""

from pathlib import Path

import pytest
from pytorch.ranks import Ranks

CHECKS = "matrix_checks.py", "stack_checks.py"


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(4, tmp_path_factory.mktemp("ranks"), *map(Path(__file__).with_name, CHECKS))
    yield ranks
    ranks.close()


@pytest.mark.parametrize("name", ["muon", "galore", "shampoo", "own", "joining"])
def test_fsdp2_with_uneven_and_empty_shards_matches_one_process(ranks, name):
    ranks.run("fsdp2", name, size=3)


def test_stepping_in_backward_matches_one_process(ranks):
    ranks.run("in_backward", "normuon", size=3)


def test_muon_matches_one_process_where_products_round_to_bfloat16(ranks):
    ranks.run("muon_in_bfloat16", size=3)


def test_each_matrix_has_one_home_work_is_even_and_shards_travel_together(ranks):
    assert ranks.run("work_and_traffic", size=3) == [([4, 4, 8], 4)] * 3


@pytest.mark.parametrize("size", [2, 3])
def test_steps_go_on_during_an_asynchronous_save(ranks, tmp_path, size):
    ranks.run("saved_in_the_background", str(tmp_path), size=size)


def test_ranks_that_would_move_other_matrices_refuse_the_step(ranks):
    ranks.run("a_missing_gradient_on_one_rank", size=3)


def test_ranks_take_the_same_rounds_when_scratch_memory_is_short(ranks):
    ranks.run("in_several_rounds", size=3)


def test_a_nan_is_diagnosed_on_its_rank_and_skipped_on_all(ranks):
    assert ranks.run("a_nan_on_one_rank", size=3) == [(True, True), (False, True), (True, True)]


def test_zero_with_an_idle_rank_matches_one_process(ranks):
    ranks.run("zero", "galore", size=3)


def test_a_distributed_checkpoint_resumes_on_another_number_of_ranks(ranks, tmp_path):
    for run, size in enumerate((3, 1, 2)):
        ranks.run("resumed", "soap", str(tmp_path), 3 * run, size=size)


@pytest.mark.parametrize("axes", [(None, 0), (0, 1)], ids=str)
def test_a_mesh_of_two_dimensions_matches_one_process(ranks, axes):
    ranks.run("two_dimensions", axes)


def test_int8_momentum_matches_one_process(ranks):
    assert "momentum_buffer:multiples" in ranks.run("int8_momentum", size=3)[0]


@pytest.mark.parametrize("name", ["muon", "dion2", "whitened", "by index"])
def test_a_stack_with_uneven_and_empty_shards_is_stepped_where_it_lies(ranks, name):
    assert ranks.run("bytes_sent", name, [(4, 4, 6), (2, 4, 6)], size=3) == [0, 0, 0]


def test_each_rank_reads_its_own_matrices_rates(ranks):
    assert ranks.run("bytes_sent", "rates", [(4, 4, 6)], size=3) == [0, 0, 0]


def test_a_stack_that_needs_its_own_norm_stays_in_place_if_its_shards_are_equal(ranks):
    assert ranks.run("bytes_sent", "hyperball", [(3, 4, 6), (6, 4, 6)], size=3) == [0, 0, 0]
    assert sum(ranks.run("bytes_sent", "hyperball", [(3, 4, 6), (4, 4, 6)], size=3)) >= 2 * 2 * 4 * 6 * 8


@pytest.mark.parametrize(("name", "axis"), [("flat muon", 0), ("muon", 1)])
def test_a_stack_goes_home_if_a_matrix_spans_shards(ranks, name, axis):
    assert sum(ranks.run("bytes_sent", name, [(6, 6, 4)], (axis,), size=3)) == 2 * (6 * 6 * 4 * 8) * 2 // 3


def test_shards_travel_just_when_the_math_mixes_a_stacks_matrices(ranks):
    mixing = {"reversed", "transposed", "one matrix", "mean matrix", "rotated", "sorted", "one tall matrix"}
    assert set().union(*ranks.run("verdicts", size=2)) == mixing


def test_the_torch_back_end_matches_one_process_for_totals_and_matrices(ranks):
    ranks.run("on_the_torch_back_end", size=2)


def test_the_state_of_a_stack_goes_home_when_a_branch_mixes_its_matrices(ranks):
    assert sum(ranks.run("bytes_sent", "mixing", [(4, 4, 6)], (0,), 3, size=3)) > 0


def test_the_state_of_a_stack_loads_from_a_home_and_is_then_sharded(ranks, tmp_path):
    assert ranks.run("stack_resumed", str(tmp_path), size=3) == [[(count, 5, 5)] * 4 for count in (2, 2, 0)]


def test_a_stack_rounds_as_one_process_does(ranks):
    ranks.run("narrow_stack", size=3)


def test_shards_travel_while_another_wave_is_multiplied(ranks):
    for events in ranks.run("in_waves", size=2):
        sent = 2 * 6 * 8  # half of one matrix
        assert events == [sent, sent, "wait", "product", sent, "wait", "product", sent, "wait", "wait"]


def test_a_stack_that_two_dimensions_of_a_mesh_cut_is_stepped_where_it_lies(ranks):
    assert ranks.run("bytes_sent", "whitened", [(5, 4, 6)], (0, 0)) == [0] * 4


def test_each_shard_makes_its_own_part_of_a_triangles_mask(ranks):
    assert ranks.run("bytes_sent", "triangles", [(5, 7), (2, 5, 3)], (0, 1)) == [0] * 4


def test_arrays_as_hyperparameters_match_one_process(ranks):
    ranks.run("arrays_as_hyperparameters", size=3)
