"""What schedulers know of an optimizer. It is kept on the optimizer, since it outlives them.

So a second scheduler finds the rates that the optimizer was built with, and not those that the
first one wrote. Nothing is added to a group: its keys are part of the optimizer's checkpoint, and
a loader that goes by keys would miss them in one that was saved without paceline.
"""

import weakref
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from paceline._driver.extra_keys import Group
from paceline._driver.groups import GroupRate
from paceline._support.arguments import checked_in_range, is_number
from paceline._support.patches import Patches

RECORD_ATTRIBUTE = "_paceline"


class TorchGroup(GroupRate):
    def __init__(self, group: Group, optimizer: Optimizer) -> None:
        initial = checked_in_range("each group's lr", rate_before_torch_scheduler(group), 0)
        shown = checked_in_range("each group's lr", group["lr"], 0)
        default = (getattr(optimizer, "defaults", None) or {}).get("lr")
        super().__init__(group, initial, shown, float(default) if is_number(default) else None)
        self.first_weight: Tensor | None = next(iter(group["params"]), None)
        # The tensors that hold its rate and its scheduled keys. A compiled step reads these for
        # ever, so they are written to even after a load has put others in the group.
        self.rate_tensor: Tensor | None = None
        self.key_tensors: dict[tuple[str, int | None], Tensor] = {}


@dataclass(frozen=True)
class Record:
    """It is replaced and never changed, so a branch or a trial can put the earlier one back."""

    groups: tuple[TorchGroup, ...] = ()
    # Those of the last scheduler that wrote the optimizer's rates, if any has.
    writers_patches: weakref.ref[Patches] | None = None

    def __reduce__(self) -> tuple[type[tuple[()]], tuple[()]]:
        """A copy or a pickle of the optimizer gets an empty tuple, and starts a new record."""
        return tuple, ()


def record_of(optimizer: Optimizer) -> Record:
    record = vars(optimizer).get(RECORD_ATTRIBUTE)
    return record if isinstance(record, Record) else Record()


def set_record(optimizer: Optimizer, record: Record) -> None:
    vars(optimizer)[RECORD_ATTRIBUTE] = record


def rate_before_torch_scheduler(group: Group) -> float:
    """torch's own schedulers keep the rate that a group was built with under another key."""
    rate: float = group["initial_lr"] if "initial_lr" in group else group["lr"]
    return rate
