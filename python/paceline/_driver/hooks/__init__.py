"""The features of a run. Each is one hook, and Python runs only when one is due."""

from paceline._driver.hook import Hook
from paceline._driver.hooks.control_file import ControlFileHook
from paceline._driver.hooks.deadline import DeadlineHook
from paceline._driver.hooks.events import Events
from paceline._driver.hooks.manual_changes import ManualChanges
from paceline._driver.hooks.metrics import Metrics
from paceline._driver.hooks.rollback import RollbackHook
from paceline._driver.hooks.saves import Saves
from paceline._driver.losses import DeferredLosses

# In the order in which they run: what makes decisions, what serves them, and what reports them.
HOOKS: tuple[type[Hook], ...] = (
    ManualChanges,
    DeferredLosses,
    Metrics,
    ControlFileHook,
    DeadlineHook,
    RollbackHook,
    Saves,
    Events,
)
