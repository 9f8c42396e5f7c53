"""Makes CPU tensors in the simulator's memory pose as CUDA tensors. It is not a GPU.

They say that they are on "cuda:N", and so do the results of operations on them. An operation first finishes the work on
its device's current stream, and on no other; one that hands values to the host counts as a wait. A graph records them.
"""

import contextlib
import ctypes
import functools
import threading
import weakref

import pytest
import simulator
import torch
from simulator import machine
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from fusedopt.torch.devices import cuda, matcher
from fusedopt.torch.state.encoded import Encoded

Base, aten = torch._C.TensorBase, torch.ops.aten
FACTORIES = ("empty", "zeros", "ones", "full", "tensor", "randn", "rand", "arange", "empty_like", "zeros_like")
TELL_THE_HOST = (aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default, aten.allclose.default)
SPARE = 2**14  # bytes behind an empty tensor, as these storages cannot grow
_empty = torch.empty
_memories = weakref.WeakValueDictionary()


def ordinal_of(tensor):
    """-1 for the host."""
    tensor = tensor.coding.buffers[0] if hasattr(tensor, "coding") else tensor
    tensor = getattr(tensor, "_local_tensor", tensor)
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or torch.nn.parameter.is_lazy(tensor):
        return -1
    if Base.is_sparse.__get__(tensor):
        with _disable_current_modes():
            tensor = tensor._values()
    if not Base.is_cpu.__get__(tensor) or tensor.layout != torch.strided:
        return -1
    return max(-1, machine.owner_of(tensor.untyped_storage().data_ptr(), 1))


def placed(tensor, ordinal):
    """A copy of a new tensor's storage, in a device's memory."""
    with _disable_current_modes():
        if tensor.is_sparse:
            parts = placed(tensor._indices(), ordinal), placed(tensor._values(), ordinal)
            return torch.sparse_coo_tensor(*parts, tensor.shape, check_invariants=False)
        size = tensor.untyped_storage().nbytes()
        try:
            memory = machine.Memory(size or SPARE, machine.current_stream(ordinal))
        except MemoryError as error:
            raise torch.OutOfMemoryError(f"CUDA out of memory. {error}") from None
        _memories[memory.ptr] = memory
        holder = (ctypes.c_uint8 * (size or SPARE)).from_address(memory.ptr)
        holder.memory = memory
        ctypes.memmove(holder, tensor.untyped_storage().data_ptr(), size)
        storage = torch.frombuffer(holder, dtype=torch.uint8).untyped_storage()
        return _empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def ordinal_named(device):
    device = None if device is None else torch.device("cuda", device) if type(device) is int else torch.device(device)
    if device is None or device.type != "cuda":
        return -1
    return machine.current.ordinal if device.index is None else device.index


def _placing(factory):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        if kwargs.get("device") is None:
            return factory(*args, **kwargs)
        ordinal, trains = ordinal_named(kwargs["device"]), kwargs.pop("requires_grad", False)
        with _disable_current_modes():
            made = factory(*args, **kwargs | ({"device": "cpu"} if ordinal >= 0 else {}))
        return (placed(made, ordinal) if ordinal >= 0 else made).requires_grad_(trains)

    return make


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    options = {"memory_format": layout} if layout else {}
    if device is None or (device.type in ("cpu", "cuda") and ordinal_named(device) == ordinal_of(tensor)):
        return Base.to(tensor, dtype or tensor.dtype, copy=copy, **options)
    if tensor.is_sparse:
        parts = tensor._indices().to(device), tensor._values().to(device, dtype)
        with _disable_current_modes():
            return torch.sparse_coo_tensor(*parts, tensor.shape, check_invariants=False)
    result = torch.empty_like(tensor, dtype=dtype, device=device, **options)
    return result if result.is_meta else result.copy_(tensor, non_blocking)


def _on_the_host(method, moves):
    def call(tensor, *args, **kwargs):
        if ordinal_of(tensor) >= 0 and not moves(kwargs):
            raise TypeError(f"can't convert {tensor.device} device type tensor to numpy.")
        return method(tensor.detach().cpu() if ordinal_of(tensor) >= 0 else tensor, *args, **kwargs)

    return call


def _deepcopy(tensor, memo, original=torch.Tensor.__deepcopy__):
    return (
        tensor.detach().clone() if ordinal_of(tensor) >= 0 and type(tensor) is torch.Tensor else original(tensor, memo)
    )


TENSOR = {
    "device": property(lambda t: torch.device("cuda", at) if (at := ordinal_of(t)) >= 0 else Base.device.__get__(t)),
    "is_cuda": property(lambda t: ordinal_of(t) >= 0),
    "is_cpu": property(lambda t: ordinal_of(t) < 0 and Base.is_cpu.__get__(t)),
    "get_device": ordinal_of,
    "is_pinned": lambda t: machine.owner_of(t.data_ptr(), 1) == machine.PINNED,
    "to": _to,
    "cpu": lambda t: t.to("cpu"),
    "cuda": lambda t, device=None: t.to(torch.device("cuda", ordinal_named("cuda" if device is None else device))),
    "numpy": _on_the_host(Base.numpy, lambda kwargs: kwargs.get("force")),
    "tolist": _on_the_host(Base.tolist, lambda kwargs: True),
    "__deepcopy__": _deepcopy,
}


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(hasattr(kind, "to_local") or kind is Encoded for kind in types):
            return NotImplemented
        run = functools.partial(operation, *args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        places = [ordinal_of(tensor) for tensor in tensors]
        ordinals = list(dict.fromkeys(at for at in places if at >= 0))
        is_view = operation.is_view and operation.overloadpacket is not aten.to  # which inference mode leaves whole
        if not ordinals or is_view or torch.Tag.inplace_view in operation.tags:
            return run()
        streams, is_copy = list(map(machine.current_stream, ordinals)), operation is aten.copy_.default
        has_host = any(at < 0 and (tensor.ndim or is_copy) for tensor, at in zip(tensors, places, strict=True))
        is_autograds = torch._C._current_graph_task_id() >= 0  # it makes tensors that cannot be placed
        if (has_host or len(ordinals) > 1) and not (is_copy or is_autograds):
            raise RuntimeError(f"Expected all tensors to be on the same device in {operation}")
        if operation in TELL_THE_HOST or (is_copy and has_host and not (places[0] >= 0 and any(args[2:]))):
            streams[0].enqueue(int)  # the copy is work too, so this is never a wait for earlier work alone
            streams[0].synchronize()
        is_captured = any(stream.graph is not None for stream in streams)
        if is_captured and (has_host or len(ordinals) > 1):
            raise simulator.Fault("a graph holds the work of one device")
        if not is_captured:
            for stream in streams:
                stream.run_to(stream.queued)
        if operation._schema.is_mutable or operation.namespace == "c10d":
            if not is_captured:
                return run()
            streams[0].enqueue(_plainly(run))
            return (kwargs or {}).get("out", args[0]) if operation._schema.returns else None
        results = tree_map_only(
            torch.Tensor, lambda new: new if ordinal_of(new) >= 0 else placed(new, ordinals[0]), run()
        )
        if is_captured:
            streams[0].enqueue(_plainly(lambda: torch._foreach_copy_(tree_leaves(results), tree_leaves(run()))))
        return results


def _plainly(action):
    def run():
        with _disable_current_modes(), torch.inference_mode():
            action()

    return run


def _record_stream(tensor):
    _memories[tensor.data_ptr()]._stream = machine.current_stream(ordinal_of(tensor))


@functools.cache
def _matcher(layout=matcher._layout, function=matcher._function.__wrapped__):
    """The native matcher, told by the simulator which device a tensor is on."""
    getter = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
    address_of = getter(layout().getters["aoti_torch_get_data_ptr"])

    @getter
    def device_index(handle, reply):
        address = ctypes.c_uint64()
        address_of(handle, ctypes.addressof(address))
        ctypes.c_int32.from_address(reply).value = max(-1, machine.owner_of(address.value, 1))
        return 0

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(layout().getters, "aoti_torch_get_device_index", ctypes.cast(device_index, ctypes.c_void_p).value)
        patch.setattr(matcher, "_GETTERS", matcher._GETTERS[::-1])  # another source, lest the cache mix the two up
        return function(), device_index


class Thread(threading.Thread):
    def run(self):
        with Operations():
            super().run()


@contextlib.contextmanager
def posing():
    simulator.install()
    _matcher()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "current_stream", lambda ordinal: machine.current_stream(ordinal).ptr)
        patch.setattr(cuda, "stream_of", lambda tensor: machine.current_stream(ordinal_of(tensor)))
        patch.setattr(cuda, "wait_for_stream", lambda: machine.current_stream(machine.current.ordinal).synchronize())
        patch.setattr(cuda, "is_capturing", lambda: machine.current_stream(machine.current.ordinal).graph is not None)
        patch.setattr(cuda, "is_available", lambda: True)
        patch.setattr(cuda, "using", lambda stream: stream)
        patch.setattr(cuda, "record_stream", _record_stream)
        patch.setattr(matcher, "_function", lambda: _matcher()[0])
        patch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
        for name in FACTORIES:
            patch.setattr(torch, name, _placing(getattr(torch, name)))
        for name, value in TENSOR.items():
            patch.setattr(torch.Tensor, name, value)
        with Operations():
            yield
        machine.finish()
