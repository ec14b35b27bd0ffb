"""`TrainingState`: the one way in which rollbacks, `auto`, branches and `tune` copy and restore."""

import enum
import math
from typing import Any, Protocol, TypeAlias, TypeVar

Snapshot = TypeVar("Snapshot")


class Scope(enum.Enum):
    """How much a snapshot holds."""

    # What a checkpoint would hold: the model's `state_dict()`, the optimizers and the averages.
    # A rollback and `auto` restore this, while the data and the random draws go on.
    LEARNED = enum.auto()
    # Also the gradients, train or eval mode, Python attributes and random generators.
    # A branch and a trial of `tune` restore this, and so leave no trace.
    ALL = enum.auto()


class TrainingState(Protocol[Snapshot]):
    """All that training changes on this rank. Each framework has one class of this kind.

    Only that class looks inside its snapshots. So the state may be tensors that are changed in
    place, or an immutable tree that `restore` replaces, and a snapshot may hold just this rank's
    share. Every rank makes the same calls in the same order, so a method may use a collective.
    """

    def capture(
        self, scope: Scope, reuse: Snapshot | None = None, most_bytes: float = math.inf
    ) -> Snapshot:
        """Copy the state to host memory, or raise MemoryError before taking over `most_bytes`.

        `reuse` is a snapshot that is no longer needed, whose memory the new one may take.
        """

    def restore(self, snapshot: Snapshot) -> None:
        """Put a copy back. Snapshots stay valid, and may be restored again and in any order."""

    def nbytes(self, scope: Scope) -> int:
        """The host memory that a snapshot would take now."""

    def nbytes_in(self, snapshot: Snapshot) -> int:
        """What `nbytes` was when that snapshot was captured."""

    def norm(self) -> float:
        """The weights' Euclidean norm, or NaN if any is NaN or training has made it infinite."""

    def norm_in(self, snapshot: Snapshot) -> float:
        """What `norm` was when that snapshot was captured."""

    def close(self) -> None:
        """No more snapshots will be captured or restored. Undo any hook on the framework."""


AnyTrainingState: TypeAlias = TrainingState[Any]
