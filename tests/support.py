"""What tests of any part share."""

import numpy as np
import simulator

import fusedopt as fo

BACKENDS = ("numpy", "llvm", "opencl", "cuda")


def tree_map(function, tree):
    if isinstance(tree, dict):
        return {key: tree_map(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(tree_map(function, value) for value in tree)
    return None if tree is None else function(tree)


class Backend:
    """Moves trees to where a back end steps them, and back. Both ways copy. "cuda" is the simulated driver."""

    def __init__(self, name):
        self.name = name
        self.is_device = name in ("opencl", "cuda")
        if name == "cuda":
            simulator.install()

    def put(self, tree):
        if self.name == "cuda":
            return tree_map(simulator.cupy.asarray, tree)
        return fo.to_device(tree) if self.name == "opencl" else tree_map(np.array, tree)

    def get(self, tree):
        return tree_map(np.array, fo.to_host(tree))

    def optimizer(self, params, rule, **options):
        if self.name == "torch":
            from torch_backend import optimizer

            return optimizer(params, rule, **options)
        return fo.Optimizer(params, rule, backend=self.name, **options)
