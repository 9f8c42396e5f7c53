"""One fixture runs a test on every back end."""

import contextlib
import os
import tempfile

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import pytest
import simulator
from support import BACKENDS, Backend

_USER = os.getuid() if hasattr(os, "getuid") else ""  # on Windows each has a temporary folder of their own
os.environ.setdefault("FUSEDOPT_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"fusedopt-tests-{_USER}"))
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")  # or PoCL compiles each kernel twice

with contextlib.suppress(ModuleNotFoundError):  # tools/test-gpu.sh runs without it
    from hypothesis import HealthCheck, settings

    repeatable = {"derandomize": True, "deadline": None, "database": None}
    settings.register_profile("quick", **repeatable, max_examples=25, suppress_health_check=list(HealthCheck))
    settings.load_profile("quick")


@pytest.fixture(params=BACKENDS)
def backend(request):
    return Backend(request.param)


@pytest.fixture(autouse=True)
def _simulated_work_is_finished():
    yield
    simulator.uninstall()
