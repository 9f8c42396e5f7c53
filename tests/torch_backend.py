"""Puts the torch back end under `fo.Optimizer`, on NumPy's memory, so that the back-end fixture can run tests on it."""

from unittest import mock

import numpy as np
import torch

import fusedopt as fo
from fusedopt.backends import BACKENDS, Registered
from fusedopt.backends.numpy import NumpyBackend
from fusedopt.torch.devices.cpu import as_tensor
from fusedopt.torch.portable.evaluation import TorchEvaluation


class OnNumpy(TorchEvaluation):
    def view(self, offset, size=1):
        if offset not in self._rooms:
            room = np.zeros(size, self._wide)
            self._rooms[offset] = self.backend.view(room)._replace(base=torch.from_numpy(room))
        return self._rooms[offset]

    def word(self, number):
        verdict = super().word(number).base
        return self.backend.view(verdict.numpy())._replace(base=verdict)

    def using(self, given):
        arrays = (np.require(a, requirements="W") if isinstance(a, np.ndarray) else a for a in given)
        return super().using([as_tensor(a) if isinstance(a, np.ndarray) else a for a in arrays])

    def _state(self, i, name, number):
        tensor = self._selection.tensors[i]
        stores = self._selection.new.get(tensor) or self.backend.state.stores[tensor]
        return as_tensor(self.backend.array(stores[name].views[number]))


class NumpyMemory(NumpyBackend):
    name, has_kernels, place, differentiable = "torch", False, torch.device("cpu"), False

    def table(self, *program):
        return OnNumpy(self, *program)


def optimizer(params, rule, **options):
    with mock.patch.dict(BACKENDS, torch=Registered(__name__, "NumpyMemory")):
        made = fo.Optimizer(params, rule, backend="torch", **options)
    made._runtime.backend.state = made._runtime.state
    return made
