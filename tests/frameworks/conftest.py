import os

import pytest
from pytorch.conftest import one_thread  # noqa: F401

pytest.register_assert_rewrite("frameworks.common")


@pytest.fixture
def own_environment(monkeypatch):
    """Trainers add their settings to it."""
    monkeypatch.setattr(os, "environ", os.environ.copy())


@pytest.fixture
def fresh_accelerate(own_environment):
    """accelerate keeps its settings in the process."""
    from accelerate.state import AcceleratorState, GradientState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
