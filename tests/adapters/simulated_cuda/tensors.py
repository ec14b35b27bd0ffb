"""Tensors on the device, and what each operation on them puts in the stream.

Python sees their device as "cuda". torch's C++ sees the device that it reserves for backends of
one's own, since a CPU build refuses real CUDA tensors.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from simulated_cuda.pinned_memory import ALLOCATOR
from simulated_cuda.stream import STREAM

BACKEND = "simulated"
# What a result holds until its operation has run.
NOT_YET_COMPUTED = 113

aten = torch.ops.aten


class DeviceTensor(torch.Tensor):
    """Its values are in `memory`, a CPU tensor that only the stream's work may read or write."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device = torch.device("cuda", 0)
    is_cuda = True

    def __new__(cls, memory):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            memory.shape,
            strides=memory.stride(),
            storage_offset=memory.storage_offset(),
            dtype=memory.dtype,
            device=backend_device(),
        )
        tensor.memory = memory
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run_on_device(operation, args, kwargs or {})

    def __repr__(self):
        return f"DeviceTensor(shape={tuple(self.shape)})"

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.memory.data_ptr()


class DeviceArguments(TorchFunctionMode):
    """Rewrites `device="cuda"` and `pin_memory=True` before torch's C++ can refuse them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.cuda:
            return args[0].to(backend_device(), non_blocking=kwargs.get("non_blocking", False))
        if function is torch.Tensor.is_pinned:
            return not args[0].is_cuda and ALLOCATOR.is_pinned(args[0])
        if function is torch.Tensor.to or function is torch._C._nn._parse_to:
            args = [backend_device() if names_the_device(value) else value for value in args]
        if function is not torch.device and names_the_device(kwargs.get("device")):
            if function in (torch.tensor, torch.as_tensor):  # These fill host memory first.
                del kwargs["device"]
                return function(*args, **kwargs).to(backend_device())
            kwargs["device"] = backend_device()
        if kwargs.pop("pin_memory", False):
            return ALLOCATOR.pin(function(*args, **kwargs))
        return function(*args, **kwargs)


class DeviceFactories(TorchDispatchMode):
    """Catches the operations that make a device tensor from none, such as `torch.zeros`."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = tensors_in((args, kwargs))
        has_device_input = any(isinstance(tensor, DeviceTensor) for tensor in inputs)
        if has_device_input or names_the_device(kwargs.get("device")):
            return run_on_device(operation, args, kwargs)
        return operation(*args, **kwargs)


def backend_device():
    return torch.device(BACKEND, 0)


def names_the_device(value):
    return isinstance(value, str | torch.device) and torch.device(value).type in ("cuda", BACKEND)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def memory_of(tensor):
    return tensor.memory if isinstance(tensor, DeviceTensor) else tensor.detach()


def run_on_device(operation, args, kwargs):
    if operation is aten.copy_.default:
        return copy(*args, **kwargs)
    if operation is aten._to_copy.default:
        return convert(args[0], kwargs)

    host_args, host_kwargs = tree_map(as_operand, (args, kwargs))
    if kwargs.get("device") is not None:
        host_kwargs["device"] = torch.device("cpu")

    def compute():
        return operation(*host_args, **host_kwargs)

    if kwargs.get("device") is not None and not names_the_device(kwargs["device"]):
        return compute()  # As in `zeros_like(tensor, device="cpu")`, which reads no value.
    if any(not tensor.is_cuda and tensor.ndim for tensor in tensors_in((args, kwargs))):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
    if needs_values_on_host(operation):
        STREAM.wait(str(operation))
        return on_device(compute())
    if operation.is_view:
        return return_and_correct_aliasing(operation, args, kwargs, on_device(compute()))
    if operation._schema.is_mutable:
        STREAM.enqueue(compute)
        return kwargs.get("out", args[0]) if operation._schema.returns else None
    return on_device(computed_later(operation, compute))


def as_operand(value):
    """A kernel gets a host scalar's value when it is queued, and reads device memory as it runs."""
    if isinstance(value, DeviceTensor):
        return value.memory
    return value.clone() if isinstance(value, torch.Tensor) else value


def on_device(result):
    return tree_map_only(torch.Tensor, DeviceTensor, result)


def needs_values_on_host(operation):
    """True of `item`, `equal` and `nonzero`, whose result or its shape depends on the values."""
    tags = operation.tags
    return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags


def computed_later(operation, compute):
    """Results of the right shapes, which the stream will fill."""
    random_state = torch.get_rng_state()
    results = compute()  # The inputs may not be ready, so only the shapes are right.
    for result in tensors_in(results):
        result.fill_(NOT_YET_COMPUTED)

    def fill_results():
        with torch.random.fork_rng(devices=[]):  # A random operation draws what it drew above.
            torch.set_rng_state(random_state)
            values = compute()
        for result, value in zip(tensors_in(results), tensors_in(values), strict=True):
            result.copy_(value)

    STREAM.enqueue(fill_results)
    return results


def convert(source, options):
    """`Tensor.to`, which allocates and then copies."""
    target = torch.empty_like(memory_of(source), dtype=options.get("dtype"))
    non_blocking = options.get("non_blocking", False)
    if names_the_device(options.get("device") or source.device):
        target = DeviceTensor(target)
    elif non_blocking:
        ALLOCATOR.pin(target)
    return copy(target, source, non_blocking)


def copy(target, source, non_blocking=False):
    """The host waits for a copy that involves its memory, unless CUDA lets it go on."""
    target_memory = memory_of(target)
    source_memory = memory_of(source)
    if target.numel() == 0:
        return target
    if target.is_cuda and source.is_cuda:
        is_asynchronous = True
    elif target.is_cuda:
        is_asynchronous = non_blocking
        if not ALLOCATOR.is_pinned(source_memory):
            source_memory = source_memory.clone()  # CUDA stages pageable memory at once.
    else:
        is_asynchronous = non_blocking and ALLOCATOR.is_pinned(target_memory)
    STREAM.enqueue(lambda: target_memory.copy_(source_memory))
    if not is_asynchronous:
        STREAM.wait("a copy to or from the host")
    return target
