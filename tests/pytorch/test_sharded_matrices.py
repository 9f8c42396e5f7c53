"""Rules over matrices on real gloo processes. `matrix_checks.py` has what each rank does."""

from pathlib import Path

import pytest
from pytorch.ranks import Ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(4, tmp_path_factory.mktemp("ranks"), Path(__file__).with_name("matrix_checks.py"))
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
