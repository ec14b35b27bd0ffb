"""Faults that do no harm on a CPU, and that the GPU tests must find on the simulated device."""

from typing import NamedTuple


class Fault(NamedTuple):
    function: str  # Where it is planted.
    right: str  # The part of that function's source that it replaces.
    wrong: str
    test: str  # The GPU test that must fail.
    error: str  # What that failure must say.


NEEDLESS_WAIT = "called a synchronizing CUDA operation"

FAULTS = {
    "the losses are read before they have arrived": Fault(
        "paceline.torch._losses:TensorBuffer.send",
        "copied.synchronize()",
        "pass",
        "test_losses_arrive_whole_when_the_host_is_far_ahead",
        "assert [",
    ),
    "the losses' copy blocks": Fault(
        "paceline.torch._losses:TensorBuffer.send",
        "non_blocking=True",
        "non_blocking=False",
        "test_a_step_never_synchronises",
        NEEDLESS_WAIT,
    ),
    "the losses go to memory that is not pinned": Fault(
        "paceline.torch._losses:_zeros",
        'pin_memory=device.type == "cuda"',
        "pin_memory=False",
        "test_a_step_never_synchronises",
        NEEDLESS_WAIT,
    ),
    "NCCL is given a host tensor": Fault(
        "paceline.torch._ranks:TorchRanks.all_reduce_in_place",
        "all_reduce(values",
        "all_reduce(torch.zeros(len(values))",
        "test_nor_does_it_under_nccl",
        "No backend type associated with device type cpu",
    ),
    "a skipped update is read from the device": Fault(
        "paceline.torch._skips:Skips._note_step",
        "found_inf.reshape(())",
        "bool(found_inf)",
        "test_under_fp16_a_fused_optimizers_skips",
        NEEDLESS_WAIT,
    ),
    "a gradient's flag is read from the device": Fault(
        "paceline.torch._gradients:Gradients.zero_if",
        "flag.logical_not()",
        "torch.tensor(not flag)",
        "test_updates_are_dropped_and_counted_with_no_wait and None-False",
        NEEDLESS_WAIT,
    ),
    "a snapshot's copy blocks": Fault(
        "paceline.torch._state.tensor_copies:_fill",
        "end], non_blocking=source.is_cuda",
        "end], non_blocking=False",
        "test_snapshots_do_not_wait",
        NEEDLESS_WAIT,
    ),
    "pinned blocks are not of the size that they are rounded to": Fault(
        "paceline.torch._state.host_memory:HostMemory.nbytes_for",
        "2**power",
        "2**power + 16",
        "test_pinned_memory_stays_within_its_bound",
        "assert (",
    ),
    "a snapshot's flaw is read from the device": Fault(
        "paceline._driver.late_messages:LateMessages.send",
        "isinstance(flag, float)",
        "True",
        "test_a_whole_guarded_step and fused",
        NEEDLESS_WAIT,
    ),
    "the first rank's clock is read as soon as it is sent": Fault(
        "paceline._driver.hooks.deadline:DeadlineHook._agreed_time",
        "not ranks.talk_on_device",
        "True",
        "test_a_whole_guarded_step and fused",
        "the host has waited for this update",
    ),
    "a last look waits for the losses": Fault(
        "paceline._driver.hooks.last_look:LastLook._begin",
        "updates_left > 1",
        "False",
        "test_a_whole_guarded_step and fused",
        NEEDLESS_WAIT,
    ),
    "a restore replaces the tensors that a graph has captured": Fault(
        "paceline.torch._state.optimizer_copies:restore_optimizer",
        "restored(saved, states.get(key))",
        "restored(saved, None)",
        "test_a_captured_graph_trains_on_after_a_rollback and 4-8",
        "assert 8.0 ==",
    ),
}
