"""One fixture runs a test on every back end."""

import contextlib
import os
import re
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


# What the torch back end is not asked: to have kernels or their very bits, to run natively or for thousands of steps,
# to take arrays that torch has no tensors for, or what only `fo.Optimizer` offers.
_NOT_ON_TORCH = re.compile(
    r"/(gpu|backends)/|test_(arrays|bad_arrays|concurrency|emitted|explain|interruptions|kinds|narrow_rows|plan).py"
    r"|::.*(same_bits|same_on_every|flush_subnormals|fuses|one_pass|bytes_each_way|first_match_gives|does_not_stall"
    r"|passes_what_16|clears|clearing|updates_of_rows|without_the_collector|bound_step)"
)


def pytest_collection_modifyitems(items):
    def is_asked(item):
        is_on_torch = hasattr(item, "callspec") and str(item.callspec.params.get("backend")) == "torch"
        return not (is_on_torch and _NOT_ON_TORCH.search(item.nodeid))

    items[:] = filter(is_asked, items)


@pytest.fixture(params=[*BACKENDS, "torch"])
def backend(request):
    return Backend(request.param)


@pytest.fixture(autouse=True)
def _simulated_work_is_finished():
    yield
    simulator.uninstall()
