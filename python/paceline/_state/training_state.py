"""`TrainingState`: the one way in which rollbacks, `auto`, branches and `tune` copy and restore."""

import enum
import math
from typing import Any, Protocol, SupportsFloat, TypeAlias, TypeVar


class Scope(enum.Enum):
    """How much a snapshot holds."""

    # What a checkpoint would hold: the model's `state_dict()`, the optimizers and the averages.
    # A rollback and `auto` restore this, while the data and the random draws go on.
    LEARNED = enum.auto()
    # Also the gradients, train or eval mode, Python attributes and random generators.
    # A branch and a trial of `tune` restore this, and so leave no trace.
    ALL = enum.auto()


class AnySnapshot(Protocol):
    """What any framework's snapshot tells of itself. A scalar may still be on its device."""

    @property
    def nbytes(self) -> int:
        """The host memory that it takes on this rank."""

    @property
    def norm(self) -> SupportsFloat:
        """What `TrainingState.norm` was when it was captured."""

    @property
    def flaw(self) -> SupportsFloat:
        """1 if it holds ruined weights, or lacks a part that other ranks were to hold. Else 0."""

    @property
    def is_split(self) -> bool:
        """Whether other ranks hold parts of it, so that all must restore it together."""


Snapshot = TypeVar("Snapshot", bound=AnySnapshot)


class TrainingState(Protocol[Snapshot]):
    """All that training changes on this rank. Each framework has one class of this kind.

    Only that class looks inside its snapshots. So the state may be tensors that are changed in
    place, or an immutable tree that `restore` replaces.
    """

    def capture(
        self,
        scope: Scope,
        reuse: Snapshot | None = None,
        most_bytes: float = math.inf,
        *,
        split: bool = False,
    ) -> Snapshot:
        """Copy the state to host memory, or raise MemoryError before taking over `most_bytes`.

        Args:
            reuse: A snapshot that is no longer needed, whose memory the new one may take.
            split: Whether what several ranks hold alike is split among them. Every rank must then
                call this, and `restore` too.
        """

    def restore(self, snapshot: Snapshot) -> None:
        """Put a copy back. Snapshots stay valid, and may be restored again and in any order."""

    def nbytes(self, scope: Scope, *, split: bool = False) -> int:
        """The host memory that a snapshot would take now."""

    def expected_nbytes(self) -> int:
        """What a split snapshot of `Scope.LEARNED` will take, once the optimizer has its state."""

    def compare_ranks(self) -> None:
        """Find what the ranks hold alike, for later split snapshots. Every rank must call it.

        It waits for the device. If they differ more by the next capture, that one has a flaw.
        """

    def norm(self) -> float:
        """The weights' Euclidean norm, or NaN if any is NaN or training has made it infinite."""

    def release_memory(self) -> None:
        """Snapshots have been freed. Give their memory back to the system, if it is cached."""

    def close(self) -> None:
        """No more snapshots will be captured or restored. Undo any hook on the framework."""


AnyTrainingState: TypeAlias = TrainingState[Any]
