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
