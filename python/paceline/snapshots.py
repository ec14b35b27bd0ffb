"""How many copies of the weights a `Rollback` may go back to."""

from collections.abc import Sequence

from paceline._support.arguments import checked_whole

__all__ = ["Snapshots"]


class Snapshots:
    """Settings for the snapshots that a scheduler keeps in host memory. Pass it as `snapshots=`.

    The first is of the weights that training starts or resumes from. One that holds NaN never
    replaces the latest sound one, and the latest from before a suspected rise stays.

    By default, the ranks on a host share half of what the job may use, by the machine, its cgroup
    and `RLIMIT_AS`, and at most three quarters of what is free. After the first two, snapshots take
    only a fifth of what is left. When memory runs short they are given up as needed, down to two.
    The weights that a trial sets aside take the memory of one more snapshot, or the place of one.
    If the state has outgrown even that, the run goes back with no trial.

    A `Rollback` is refused before the first update unless two fit. They are sized for the state
    that the optimizer will make: exactly for most of torch's optimizers and in Keras and JAX, and
    as two moments for any other. If the state outgrows the room in the first 64 updates, the run is
    refused then. If that happens later, a warning says so, and a rollback goes further back.

    A snapshot holds what a checkpoint would, and is restored in place:

    - Weights, buffers, and the rest of each module's `state_dict()`.
    - Whatever the optimizers of those weights hold, except the settings that their constructors
      take. A gradient scaler goes back to its first scale.
    - Averages of the weights that the model holds, or a Lightning or transformers callback does.
    - All frozen weights, if they are no larger than the trained ones. Otherwise only those that
      have the shape of trained ones and so may be an average, and each that is unfrozen.

    Other Python attributes and the random generators go on with the data.

    Args:
        count: How many to keep. They are spaced ever wider, back to half of the run so far.
        every: The updates between two of them. By default it is 1/16 of the updates since training
            started or resumed, from 64 to 1,000, and more if copying would take over 1% of the run,
            but at most an eighth of a known run. The default also takes one at 8, 16 and 32.
        max_bytes: The most memory that they may take in this process. Fewer are kept if need be,
            but a `Rollback` needs room for two. By default it follows the memory that is free.
        also: More things to restore, such as an average of the weights: modules, tensors, or
            anything with `state_dict` and `load_state_dict`.

    >>> Snapshots(3, every=500)
    Snapshots(3, every=500, max_bytes=None)
    """

    also: tuple[object, ...] = ()  # A pickle of format version 2 has no such attribute.

    def __init__(
        self,
        count: int = 5,
        *,
        every: int | None = None,
        max_bytes: int | None = None,
        also: Sequence[object] = (),
    ) -> None:
        if not isinstance(also, list | tuple):
            raise TypeError(f"Snapshots: also must be a list, got {type(also).__name__}")
        if every is not None:
            every = checked_whole("Snapshots: every", every, 1)
        if max_bytes is not None:
            max_bytes = checked_whole("Snapshots: max_bytes", max_bytes, 1)
        self.count = checked_whole("Snapshots: count", count, 2, 1000)
        self.every = every
        self.max_bytes = max_bytes
        self.also = tuple(also)

    def __repr__(self) -> str:
        return f"Snapshots({self.count}, every={self.every}, max_bytes={self.max_bytes})"
