"""The simulator trusts our declarations of the driver's calls, so they are checked against NVIDIA's own header."""

import ctypes
import importlib.metadata
import re
import sys

import pytest

from fusedopt.backends.cuda import driver

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tests install NVIDIA's packages only on Linux")

SIZES = {"unsigned char": 1, "char": 1, "size_t": 8, "CUdeviceptr": 8}
SIZES |= dict.fromkeys(["CUcontext", "CUmodule", "CUfunction", "CUstream", "CUevent"], 8)  # the rest are int or enum


@pytest.fixture(scope="module")
def header():
    (file,) = (file for file in importlib.metadata.files("nvidia-cuda-runtime") if file.name == "cuda.h")
    return file.locate().read_text("latin-1")


def test_each_call_has_the_headers_name_and_arguments(header):
    for name, kinds in driver.SIGNATURES.items():
        plain = name.removesuffix("_v2")
        assert (re.findall(rf"#define {plain} +(?:__CUDA_API_PT\w+\()?(\w+)", header) or [plain])[0] == name
        listed = re.search(rf"CUDAAPI {plain}\(([^)]*)\)", header)[1]
        declared = re.findall(r"(?:const )?(\w[\w ]*) (\**)\w+(?:,|$)", listed)
        for kind, (base, stars) in zip(kinds, declared, strict=True):
            size = SIZES.get(base, 4)
            assert ctypes.sizeof(kind) == (8 if stars else size), name
            if issubclass(kind, ctypes._Pointer):
                assert ctypes.sizeof(kind._type_) == {"*": size, "**": 8}[stars], name


def test_each_constant_has_the_headers_value(header):
    ours = {name: value for name, value in vars(driver).items() if name.startswith(("CU_", "CUDA_"))}
    assert ours
    assert {name: int(re.search(rf"{name}\s+(?:= )?(\d\w*)", header)[1], 0) for name in ours} == ours
