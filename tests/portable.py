"""A plugin for `tools/test-portable.sh`. It skips tests that need a driver, a tool or a system that is not there."""

import sys

import pytest

# Parts of the tests' names.
NEED_LINUX = [
    "under_qemu",
    "keeps_to_the_features",  # these two read assembly for x86-64 and the small code model
    "with_and_without_the_cpus_instructions",
    "however_far_apart",
    "the_pool_starts_when_needed",  # these read /proc
    "memory_is_flat",
    "torchs_openmp_team",
    "run_on_torchs_team",
    "load_in_any_order",
    "forked_after_opencl",
    "forks_and_exit",
    "any_name_that_a_file_can_have",
]
NEED_POSIX = [
    "what_is_not_a_file",
    "only_a_file_is_replaced",
    "a_killed_process_leaves_the_old_file",
    "a_write_without_room",
    "its_folder_after",
    "on_macos",
    "the_usual_permissions",
    "a_link_is_followed",
]


def pytest_collection_modifyitems(items):
    lacking = ["opencl", "cuda", *NEED_LINUX, *(NEED_POSIX if sys.platform == "win32" else ())]
    for item in items:
        if any(part in item.name for part in lacking):
            item.add_marker(pytest.mark.skip(reason="is not portable"))


@pytest.fixture(autouse=True)
def _no_device(monkeypatch):
    monkeypatch.setattr("fusedopt.to_device", lambda *_: pytest.skip("needs an OpenCL driver"))
    monkeypatch.setattr("simulator.install", lambda *_: pytest.skip("needs the simulated CUDA driver"))
