"""`torch.cuda` and NCCL, answered by the simulated device."""

import atexit
import contextlib

import torch
import torch._dynamo  # It inspects `torch.cuda` as it is imported, and must see the real one.
import torch.distributed as dist

from simulated_cuda.pinned_memory import ALLOCATOR
from simulated_cuda.stream import STREAM, Graph
from simulated_cuda.tensors import BACKEND, DeviceArguments, DeviceFactories

DEVICE_NAME = "Simulated CUDA device"


class TheOneStream:
    """A class, since libraries name it in annotations."""

    def __new__(cls):
        return STREAM


def install():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(BACKEND)
    vars(torch.cuda).update(cuda_functions())
    torch.accelerator.empty_cache = lambda: None
    install_nccl()
    # A backward pass in a thread of its own would be outside the modes below.
    torch.autograd.set_multithreading_enabled(False)
    # `Module.to` cannot put a tensor of another class inside an existing parameter.
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    modes = contextlib.ExitStack()
    modes.enter_context(DeviceFactories())
    modes.enter_context(DeviceArguments())
    atexit.register(modes.close)


def cuda_functions():
    def do_nothing(*args, **kwargs):
        return None

    def set_sync_debug_mode(mode):
        STREAM.sync_debug_mode = mode

    return {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: DEVICE_NAME,
        "get_device_capability": lambda device=None: (7, 0),
        "set_device": do_nothing,
        "_lazy_init": do_nothing,
        # Streams and graphs.
        "Stream": TheOneStream,
        "current_stream": lambda device=None: STREAM,
        "stream": lambda stream: contextlib.nullcontext(),
        "synchronize": lambda device=None: STREAM.wait("synchronize"),
        "set_sync_debug_mode": set_sync_debug_mode,
        "_sleep": lambda cycles: STREAM.enqueue(do_nothing),
        "CUDAGraph": Graph,
        "graph": STREAM.capture,
        "is_current_stream_capturing": lambda: STREAM.is_capturing,
        # Memory.
        "host_memory_stats": lambda: {"reserved_bytes.current": ALLOCATOR.reserved_bytes},
        # Random operations draw from the CPU's generator, so the device has no state of its own.
        "get_rng_state_all": list,
        "set_rng_state_all": do_nothing,
    }


def install_nccl():
    """gloo does the work, when the stream gets to it. Like NCCL, it takes only device tensors."""
    init_process_group = dist.init_process_group
    gloo_all_reduce = dist.all_reduce
    gloo_all_gather = dist.all_gather

    def init_nccl(backend, *args, **kwargs):
        assert backend == "nccl"
        init_process_group("gloo", *args, **kwargs)

    def memory_of(tensor):
        if not tensor.is_cuda:
            raise RuntimeError("No backend type associated with device type cpu")
        return tensor.memory

    def enqueue(collective, *arguments, group):
        if dist.get_world_size(group) > 1:  # With one rank, a reduction changes nothing.
            STREAM.enqueue(lambda: collective(*arguments, group=group))

    def all_reduce(tensor, op=dist.ReduceOp.SUM, group=None):
        enqueue(gloo_all_reduce, memory_of(tensor), op, group=group)

    def all_gather(tensors, tensor, group=None):
        enqueue(gloo_all_gather, list(map(memory_of, tensors)), memory_of(tensor), group=group)

    dist.init_process_group = init_nccl
    dist.all_reduce = all_reduce
    dist.all_gather = all_gather
    dist.get_backend_config = lambda group=None: "cuda:nccl"
