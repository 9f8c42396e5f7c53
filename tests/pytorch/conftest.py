import pytest
import torch
from pytorch.gpus import Real, Simulated, real
from pytorch.posing import posing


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


@pytest.fixture(params=["simulated", pytest.param("real", marks=real)])
def gpu(request):
    return Real() if request.param == "real" else request.getfixturevalue("simulated")
