"""Runs a case on fusedopt, with each array laid out among sentinels."""

import math
import tempfile
import zlib
from pathlib import Path

import ml_dtypes  # noqa: F401  (names bfloat16)
import numpy as np
from support import Backend

import fusedopt as fo

SENTINEL = 77


def numbers(case, *key):
    return np.random.default_rng([case.seed, zlib.crc32(repr(key).encode())])


def weights_of(case, name, version):
    tensor = case.tensors[name]
    return np.asarray(numbers(case, name, version).normal(size=tensor.shape)).astype(tensor.dtype)


def mask_of(case, name):
    tensor = case.tensors[name]
    values = np.asarray(numbers(case, name, "mask").integers(-2, 5, tensor.shape) * 0.6)
    return values.astype(case.groups[tensor.group].mask[0])


def gradient_of(case, name, grad, number):
    """The values, and the indices if it is sparse."""
    tensor, rng = case.tensors[name], numbers(case, name, "gradient", number)
    indices = None if grad.rows is None else rng.integers(0, max(tensor.shape[0], 1), grad.rows)
    shape = tensor.shape if indices is None else grad.rows + tensor.shape[1:]
    values = np.asarray(rng.normal(size=shape) * (rng.random(shape) > 0.05))
    if grad.spoiled and values.size:
        values.flat[rng.choice([0, values.size - 1, rng.integers(values.size)])] = float(grad.spoiled)
    if grad.layout == "broadcast" and values.ndim:
        values[:] = values[:1]
    return values.astype(grad.dtype or tensor.dtype), indices


def schedule(steps):
    return 0.2 / (1 + steps)


def named_rate(name):
    return 0.05 * (1 + int(name[-1]) % 3)


class Placed:
    """A copy of `values` in a larger buffer, on the host or on the device."""

    def __init__(self, values, layout, backend):
        shape, axes = values.shape, list(range(values.ndim))
        order = {"fortran": axes[::-1], "rolled": [*axes[:1], *axes[2:], *axes[1:2]]}.get(layout, axes)
        strides, size = [0] * len(shape), 2 if layout == "strided" else 1
        for axis in reversed(order):
            strides[axis], size = size, size * (max(shape[axis], 1) + (layout == "padded"))
        start = 0 if layout == "c" else 3
        if shape and layout in ("reversed", "broadcast"):
            axis = 0 if layout == "broadcast" else len(shape) - 1 - math.prod(shape) % 2
            start += strides[axis] * max(shape[axis] - 1, 0)
            strides[axis] *= 0 if layout == "broadcast" else -1
        self._geometry = shape, values.dtype, start * values.itemsize, tuple(s * values.itemsize for s in strides)
        self._buffer = np.full(size + 40, SENTINEL).astype(values.dtype)
        self.array = self._view(self._buffer)
        self.array[...] = values
        if backend == "cuda":
            self._buffer = Backend("cuda").put(self._buffer)
            self.array = self._buffer.cut(self._view)
        elif backend == "opencl":
            self._buffer = device = fo.to_device(self._buffer)
            offset = device.offset + self._geometry[2]
            self.array = type(device)(
                device.queue, shape, values.dtype, data=device.base_data, offset=offset, strides=self._geometry[3]
            )

    def _view(self, buffer):
        shape, dtype, offset, strides = self._geometry
        return np.ndarray(shape, dtype, buffer, offset, strides)

    def _fetch(self):
        if hasattr(self.array, "finish"):
            self.array.finish()
        return np.array(fo.to_host(self._buffer))

    def read(self):
        buffer = self._fetch()
        values = self._view(buffer).copy()
        self._view(buffer)[...] = SENTINEL
        assert (buffer == np.array(SENTINEL).astype(buffer.dtype)).all(), "memory around an array was written"
        return values

    def write(self, values):
        buffer = self._fetch()
        self._view(buffer)[...] = values
        self._buffer[:] = buffer


class Subject:
    def __init__(self, case, setup):
        self.case, self.setup = case, setup
        namespace = {"fo": fo}
        exec(compile(case.source, "<generated>", "exec"), namespace)
        self._rules = {name: fo.rule(namespace[name]) for group in case.groups for name in group.layers}
        self._grads = {}
        self._build({name: weights_of(case, name, None) for name in case.tensors})

    def _place(self, values, layout):
        return Placed(values, self.setup.layout or layout, self.setup.backend)

    def _build(self, weights, **other_options):
        case = self.case
        self.params = {name: self._place(weights[name], tensor.layout) for name, tensor in case.tensors.items()}
        rules = {}
        for i, group in enumerate(case.groups):
            names = [name for name, tensor in case.tensors.items() if tensor.group == i]
            rates = {"number": 0.1, "schedule": schedule, "named": {name: named_rate(name) for name in names}}
            hyper = {"lr": rates[group.lr], "k": group.k}
            if group.mask:
                hyper["mask"] = {name: self._place(mask_of(case, name), group.mask[1]).array for name in names}
            rule = self._rules[group.layers[-1]](**hyper)
            for wrapper in reversed(group.layers[:-1]):
                rule = self._rules[wrapper](rule)
            rules |= {f"g{i}_*": rule} if names else {}
        arrays = {name: placed.array for name, placed in self.params.items()}
        options = case.options | other_options
        self.opt = fo.Optimizer(arrays, rules, backend=self.setup.backend, threads=self.setup.threads, **options)

    def resume(self, through):
        old = self.opt
        self._build(self.weights(), seed=99)
        if through == "dict":
            self.opt.load_state_dict(old.state_dict())
            return
        with tempfile.TemporaryDirectory() as folder:
            old.save(Path(folder) / "state.safetensors")
            self.opt.load(Path(folder) / "state.safetensors")

    def weights(self):
        return {name: placed.read() for name, placed in self.params.items()}

    def state(self):
        state = self.opt.state
        return {name: {key: np.array(fo.to_host(x)) for key, x in state[name].items()} for name in self.params}

    def load_gradients(self, step, given):
        """Some steps refill the buffers of an earlier one, and others bring new ones."""
        self.grads, self._tree = {}, dict.fromkeys(self.params)
        for name, (values, indices) in given.items():
            key = name, step.grads[name]
            if key in self._grads and step.grad_scale == 1 and not step.from_now:
                self._grads[key].write(values)
            else:
                self._grads[key] = self._place(values, step.grads[name].layout)
            placed = self.grads[name] = self._grads[key]
            if indices is not None and self.setup.backend == "cuda" and self.case.seed % 3:
                indices = Backend("cuda").put(indices)
            self._tree[name] = placed.array if indices is None else fo.Rows(indices, placed.array)

    def take(self, step):
        """The report or, from `updates`, each tensor's rows and values."""
        if step.call == "updates":
            updates = fo.to_host(self.opt.updates(self._tree)).items()
            return {k: (u.indices, u.values) if isinstance(u, fo.Rows) else (None, u) for k, u in updates}
        if step.call == "bind":
            return self.opt.bind(self._tree)()
        return self.opt.step(self._tree, grad_scale=step.grad_scale, **step.once)
