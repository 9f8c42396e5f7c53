"""Says which GPU and packages are here, and fails if the other parts could not run."""

import importlib
import platform
import sys

PACKAGES = ("numpy", "ml_dtypes", "jinja2", "llvmlite", "safetensors", "threadpoolctl", "torch", "fusedopt")


def main() -> None:
    print(f"Python {platform.python_version()} at {sys.executable}, on {platform.platform()}")
    missing = []
    for name in PACKAGES:
        try:
            print(name, importlib.import_module(name).__version__)
        except ImportError as error:
            missing.append(f"{name} ({error})")
    if missing:
        sys.exit(f"This Python cannot import {', '.join(missing)}. Install them, or name another Python in $PYTHON.")

    import torch

    from fusedopt.backends.cuda import driver

    from .cases import gpu, is_simulated

    if not (is_simulated() or torch.cuda.is_available()):
        sys.exit("torch finds no CUDA GPU. It needs NVIDIA's driver, and a build of torch for CUDA.")
    with gpu() as here:
        print(f"torch's CUDA: {torch.version.cuda}")
        for device in map(driver.device, range(min(here.count, 2))):
            print(f"{device.name}: compute capability {device.capability / 10}")


if __name__ == "__main__":
    main()
