import pytest
import torch
from pytorch.gpus import Simulated, real
from pytorch.posing import posing
from pytorch.real_gpu import Real


@pytest.fixture(autouse=True)
def one_thread():
    """An OpenMP team spins while it waits, which costs seconds when tests share the cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def simulated():
    with posing():
        yield Simulated()


@pytest.fixture(params=[pytest.param("simulated", marks=pytest.mark.simulated), pytest.param("real", marks=real)])
def gpu(request):
    return Real() if request.param == "real" else request.getfixturevalue("simulated")
