import os

import pytest
from pytorch.conftest import one_thread  # noqa: F401

pytest.register_assert_rewrite("frameworks.common")


@pytest.fixture
def fresh_accelerate(monkeypatch):
    """accelerate keeps its settings in the process, and Trainer adds some to the environment."""
    from accelerate.state import AcceleratorState, GradientState

    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
