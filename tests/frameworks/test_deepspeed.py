"""Under DeepSpeed's ZeRO, a rule gives the result of one process or is refused. The ranks are real, on gloo."""

from pathlib import Path

import pytest
from pytorch.flat_rules import REFUSED
from pytorch.ranks import Ranks

every_stage = pytest.mark.parametrize("stage", [1, 2, 3])


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(2, tmp_path_factory.mktemp("ranks"), Path(__file__).with_name("deepspeed_checks.py"))
    yield ranks
    ranks.close()


@every_stage
def test_element_wise_rules_match_one_process(ranks, stage):
    ranks.run("element_wise", stage)


@every_stage
@pytest.mark.parametrize("offload", [False, True])
def test_it_trains_and_resumes_as_torch_does(ranks, tmp_path, stage, offload):
    bfloat16 = (stage == 2) == offload
    sizes = ranks.run("beside_torch", tmp_path, stage, offload, bfloat16, None, 1e-2 if bfloat16 else 1e-4)
    assert sizes[0] == pytest.approx([8, 8], abs=0.01)


@pytest.mark.parametrize(
    ("stage", "offload", "state_dtype", "size", "tolerance"),
    [(2, True, "bfloat16", 4, 0.01), (1, False, "int8", 2, 0.05), (3, True, "int8", 2, 0.05)],
)
def test_narrow_state_stays_narrow_and_resumes_exactly(ranks, tmp_path, stage, offload, state_dtype, size, tolerance):
    sizes = ranks.run("beside_torch", tmp_path, stage, offload, True, state_dtype, tolerance)
    assert sizes[0] == pytest.approx([size, size], abs=0.3)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_schedule_counts_the_steps_of_all_pieces_as_one(ranks, tmp_path, stage):
    ranks.run("schedule_in_the_rule", tmp_path, stage)


def test_the_manuals_config_trains(ranks):
    ranks.run("as_the_manual_says")


def test_without_zero_any_rule_matches_one_process(ranks):
    ranks.run("without_zero")


@every_stage
def test_a_rule_that_needs_a_shape_or_a_total_is_refused_before_any_group_is_stepped(ranks, stage):
    ranks.run("refused", stage, list(REFUSED)[stage - 1 :: 3])


@every_stage
def test_options_that_need_the_whole_model_or_its_names_are_refused(ranks, stage):
    ranks.run("options", stage)


def test_a_look_at_the_optimizer_before_the_first_step_hides_nothing(ranks):
    ranks.run("looked_at_first")


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_in_backward_is_refused(ranks, stage):
    ranks.run("in_backward", stage)
