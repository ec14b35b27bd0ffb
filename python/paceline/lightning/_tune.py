"""`tune` for a Lightning `Trainer`."""

import contextlib
import copy
import importlib
import logging
import signal
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, SupportsFloat

from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, Subset

from paceline._driver.plans import LOSS
from paceline.lightning import _internals
from paceline.lightning._callback import Scheduler
from paceline.lightning._packages import (
    PACKAGE_NAMES,
    Callback,
    LightningModule,
    Trainer,
    all_callbacks,
    callback_classes,
    set_callbacks,
)
from paceline.torch._optimizers import comes_from
from paceline.torch._ranks import TorchRanks, is_distributed
from paceline.torch._state.policies import TrainerParts
from paceline.torch._state.trials import check_can_start_again, state_of_trainer
from paceline.tuning._journal import JournalPath
from paceline.tuning._result import Tuning
from paceline.tuning._trainers import Mode, PlanOfRun, TrainerTrials, spread

# The callbacks that decide which weights are trained, and on how many batches. Copies of them run.
_CALLBACKS_IN_TRIALS = (
    *callback_classes("BaseFinetuning"),
    *callback_classes("GradientAccumulationScheduler"),
)
# The modules of the trainer's parts that are put back after a trial. Launchers and cluster
# environments are left out, since the ranks that they started live on.
_RESTORED_MODULES = (
    "trainer",
    "loops",
    "core",
    "strategies.strategy",
    "plugins.precision",
    "utilities.combined",
)


def tune(
    trainer: Any,  # Of either package.
    model: Any,
    train_dataloaders: object = None,
    val_dataloaders: object = None,
    datamodule: object = None,
    *,
    budget: float = 1.0,
    start: float | None = None,
    metric: str | None = None,
    mode: Mode | None = None,
    progress: bool | None = None,
    journal: JournalPath = None,
) -> Tuning:
    """Find the peak rate for `trainer.fit` by short trials, and leave all as it was.

    Each trial is a `fit`, so `setup` runs again for each.

    >>> def train(trainer, model, data):
    ...     trainer.callbacks.append(Scheduler(tune(trainer, model, data).plan))
    ...     trainer.fit(model, data)

    Args:
        trainer: A `Trainer` that has not yet trained. Its loggers do not run in the trials, nor do
            its callbacks, but for copies of those that freeze layers or accumulate gradients.
        model, train_dataloaders, val_dataloaders, datamodule: As for `trainer.fit`.
        budget: The most that all trials may cost, in whole runs.
        start: The first rate to try. By default it is the optimizer's own.
        metric: What to judge by, such as "val_acc", or "loss" for the training loss. By default it
            is the loss that the module logs for a part of the validation data, if there is any. Of
            several, it is the total, such as "val_loss".
        mode: "min" or "max". By default the metric's name says.
        progress: False for no bar and no scores. Only the first rank shows them.
        journal: A file that keeps each finished trial, so that an interrupted search can go on.
    """
    package = _package_of(trainer)
    if not isinstance(_internals.uncompiled(model), package.LightningModule):
        raise TypeError(f"tune: model must be a LightningModule, got {type(model).__name__}")
    if isinstance(train_dataloaders, package.LightningDataModule):
        data = _Data(None, val_dataloaders, train_dataloaders)
    else:
        data = _Data(train_dataloaders, val_dataloaders, datamodule)
    _check_can_be_put_back(trainer, package)
    check_can_start_again("train_dataloaders", data.train)
    check_can_start_again("val_dataloaders", data.validation)
    with tempfile.TemporaryDirectory() as folder:
        trials = _Trials(package, trainer, model, data, folder, metric)
        return trials.tune(start, budget, mode, progress, journal)


def _package_of(trainer: object) -> ModuleType:
    for name in PACKAGE_NAMES:
        if comes_from(trainer, name) and hasattr(trainer, "fit_loop"):
            return importlib.import_module(name)
    raise TypeError(f"tune: trainer must be a Trainer, got {type(trainer).__name__}")


class _Data(NamedTuple):
    """As `trainer.fit` takes it."""

    train: Any
    validation: Any
    datamodule: Any


class _ValidationRecorder(Callback):
    """Keeps what the validation logs."""

    def __init__(self) -> None:
        self.metrics: dict[str, SupportsFloat] = {}
        self._earlier_names: set[str] = set()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The module's own scheduler would fail if it watched a metric that a trial does not log.
        if pl_module.automatic_optimization:
            trainer.strategy.lr_scheduler_configs = []

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._earlier_names = set(trainer.callback_metrics)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logged = trainer.callback_metrics.items()
        self.metrics = {name: value for name, value in logged if name not in self._earlier_names}


class _Trials(TrainerTrials):
    def __init__(
        self,
        package: ModuleType,
        trainer: Trainer,
        model: LightningModule,
        data: _Data,
        folder: str,
        metric: str | None,
    ) -> None:
        restored_modules = [f"{package.__name__}.{name}" for name in _RESTORED_MODULES]
        parts = TrainerParts(
            roots=[model, trainer, *data],
            is_part=lambda value: comes_from(value, *restored_modules),
            holds_data=lambda value: isinstance(value, package.LightningDataModule),
            # A module's own hooks may unfreeze a weight, or the trainer may cast it.
            changes_frozen_weights=True,
        )
        super().__init__(state_of_trainer(parts), metric)
        self._package = package
        self._trainer = trainer
        self._model = model
        self._module: LightningModule = _internals.uncompiled(model)
        self._data = data
        self._folder = folder
        self._recorder = _ValidationRecorder()

    def fit(self, plan: PlanOfRun) -> None:
        trainer = self._trainer
        data = self._data
        self._recorder = _ValidationRecorder()
        set_callbacks(trainer, [*self._copies_of_callbacks(), self._recorder, Scheduler(plan)])
        trainer.loggers = [self._package.loggers.logger.DummyLogger()]
        vars(trainer)["profiler"] = self._package.profilers.PassThroughProfiler()
        _internals.set_up_for_trial(trainer, self._module, self._folder)
        if self.metric == LOSS or not self.total:
            trainer.limit_val_batches = 0
        elif data.validation is not None:
            data = data._replace(validation=self._part_of(data.validation))
        else:
            _internals.change_val_dataloader(data.datamodule or self._module, self._part_of)
        with _quietly(self._package), _passing_on_ctrl_c():
            trainer.fit(self._model, *data)

    def evaluate(self) -> Mapping[str, SupportsFloat]:
        return self._recorder.metrics

    def ranks(self) -> TorchRanks | None:
        return TorchRanks(None, self._trainer.strategy.root_device) if is_distributed() else None

    def _copies_of_callbacks(self) -> list[object]:
        configured = self._module.configure_callbacks() or []
        modules_own = list(configured) if isinstance(configured, Sequence) else [configured]
        # As in Lightning, a module's callback replaces the trainer's of the same class.
        replaced = {type(callback) for callback in modules_own}
        kept = [
            callback for callback in all_callbacks(self._trainer) if type(callback) not in replaced
        ]
        not_copied = {id(value): value for value in (self._trainer, *self._module.modules())}
        return [
            copy.deepcopy(callback, dict(not_copied))
            for callback in (*kept, *modules_own)
            if isinstance(callback, _CALLBACKS_IN_TRIALS)
        ]

    def _part_of(self, loaders: Any) -> Any:
        """Examples from all over a plain loader, and otherwise the first batches."""
        is_list = isinstance(loaders, list | tuple)
        if is_list and all(isinstance(loader, DataLoader) for loader in loaders):
            return [self._part_of(loader) for loader in loaders]
        batch_size = getattr(loaders, "batch_size", None)
        self._limit_validation_to(self.held_out_batches(batch_size))
        is_plain = type(loaders) is DataLoader and batch_size is not None
        if not (is_plain and type(loaders.sampler) in (SequentialSampler, RandomSampler)):
            return loaders
        indices = spread(len(loaders.dataset), self.held_out_examples(batch_size))
        return DataLoader(
            Subset(loaders.dataset, indices),
            batch_size,
            collate_fn=loaders.collate_fn,
            num_workers=loaders.num_workers,
        )

    def _limit_validation_to(self, batches: int) -> None:
        limit = self._trainer.limit_val_batches  # A count, or a share of the batches.
        if limit:
            self._trainer.limit_val_batches = (
                min(limit, batches) if isinstance(limit, int) else batches
            )


@contextlib.contextmanager
def _quietly(package: ModuleType) -> Iterator[None]:
    """Hide the messages of each fit, which the real one will show again."""
    logger = logging.getLogger(package.__name__)
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", package.utilities.warnings.PossibleUserWarning)
            warnings.filterwarnings("ignore", "paceline sets the rate")
            yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def _passing_on_ctrl_c() -> Iterator[None]:
    """Lightning turns a KeyboardInterrupt into SystemExit, and ignores later ones. Undo both."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as exit:
        if not isinstance(exit.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, handler)
        raise exit.__context__ from None


def _check_can_be_put_back(trainer: Trainer, package: ModuleType) -> None:
    strategy = trainer.strategy
    kinds = package.strategies
    is_plain = isinstance(strategy, kinds.SingleDeviceStrategy | kinds.DDPStrategy)
    if isinstance(strategy, kinds.DeepSpeedStrategy) or not is_plain:
        raise ValueError(
            f"tune: {type(strategy).__name__} changes the model in ways that cannot be put back "
            "after a trial. Use the command `paceline tune`, which starts each trial anew"
        )
    if _internals.spawns_or_forks(strategy):
        raise ValueError(
            "tune: a strategy that spawns or forks would keep each trial's score in its own "
            'processes. Use strategy="ddp"'
        )
    if trainer.global_step or vars(trainer)["fast_dev_run"]:
        raise ValueError("tune: it needs a Trainer that has not yet trained, with no fast_dev_run")
