"""`tune` for a Lightning `Trainer`."""

import contextlib
import copy
import importlib
import logging
import signal
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, Subset

from paceline._driver import LOSS
from paceline.lightning._callback import Scheduler
from paceline.lightning._packages import Callback, classes
from paceline.torch._before_trials import BeforeTrials, check_can_start_again
from paceline.torch._optimizers import comes_from
from paceline.torch._ranks import Ranks, is_distributed
from paceline.tuning import Tuning
from paceline.tuning._trainers import Mode, PlanOfRun, TrainerTrials, spread

_PACKAGES = "lightning.pytorch", "pytorch_lightning"
# The callbacks that decide which weights are trained, and on how many batches. Copies of them run.
_SHAPING = *classes("BaseFinetuning"), *classes("GradientAccumulationScheduler")
# Launchers and cluster environments are left out: the ranks that they started live on.
_PARTS = (
    "trainer",
    "loops",
    "core",
    "strategies.strategy",
    "plugins.precision",
    "utilities.combined",
)


def tune(
    trainer: Any,
    model: Any,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: Any = None,
    *,
    budget: float = 1.0,
    start: float | None = None,
    metric: str | None = None,
    mode: Mode | None = None,
    progress: bool | None = None,
) -> Tuning:
    """Find the peak rate for `trainer.fit` by short trials, and leave all as it was.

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
            is the loss that the module logs for a part of the validation data, if there is any.
        mode: "min" or "max". By default the metric's name says.
        progress: False for no bar. Only the first rank shows one.
    """
    if not (comes_from(trainer, *_PACKAGES) and hasattr(trainer, "fit_loop")):
        raise TypeError(f"tune: trainer must be a Trainer, got {type(trainer).__name__}")
    package = importlib.import_module(next(n for n in _PACKAGES if comes_from(trainer, n)))
    if not isinstance(getattr(model, "_orig_mod", model), package.LightningModule):
        raise TypeError(f"tune: model must be a LightningModule, got {type(model).__name__}")
    if isinstance(train_dataloaders, package.LightningDataModule):
        train_dataloaders, datamodule = None, train_dataloaders
    _check_can_be_put_back(trainer, package)
    check_can_start_again("train_dataloaders", train_dataloaders)
    check_can_start_again("val_dataloaders", val_dataloaders)
    data = train_dataloaders, val_dataloaders, datamodule
    with tempfile.TemporaryDirectory() as folder:
        trials = _Trials(package, trainer, model, data, folder, metric)
        return trials.tune(start, budget, mode, progress)


class _Watcher(Callback):
    """Keeps what the validation logs."""

    def __init__(self) -> None:
        self.validated: dict[str, Any] = {}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if pl_module.automatic_optimization:  # One that watches a metric would fail without it.
            trainer.strategy.lr_scheduler_configs = []

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._earlier = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        logged = trainer.callback_metrics.items()
        self.validated = {name: value for name, value in logged if name not in self._earlier}


class _Trials(TrainerTrials):
    def __init__(
        self,
        package: Any,
        trainer: Any,
        model: Any,
        data: tuple[Any, Any, Any],
        folder: str,
        metric: str | None,
    ) -> None:
        super().__init__(metric)
        self._package, self._trainer, self._model = package, trainer, model
        self._module = getattr(model, "_orig_mod", model)  # Inside torch.compile's wrapper.
        self._data, self._folder = data, folder
        parts = [f"{package.__name__}.{each}" for each in _PARTS]
        self._before = BeforeTrials(
            [model, trainer, data],
            lambda each: comes_from(each, *parts),
            holds_data=lambda owner: isinstance(owner, package.LightningDataModule),
            with_frozen=True,  # A module's own hooks may unfreeze them, or the trainer cast them.
        )

    def fit(self, plan: PlanOfRun) -> None:
        trainer, (train, held_out, datamodule) = self._trainer, self._data
        self._set_callbacks(plan)
        trainer.loggers = [self._package.loggers.logger.DummyLogger()]
        trainer.profiler = self._package.profilers.PassThroughProfiler()
        trainer._default_root_dir = self._folder  # On Slurm, it saves there and resumes from there.
        trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
        # A trainer also validates when it is stopped, and that is to be the only time.
        trainer.num_sanity_val_steps, trainer.check_val_every_n_epoch = 0, None
        trainer.val_check_interval, trainer._val_check_time_interval = sys.maxsize, None
        if self._metric == LOSS or not self.total:
            trainer.limit_val_batches = 0
        elif held_out is not None:
            held_out = self._part_of(held_out)
        else:
            self._shorten_val_dataloader(datamodule or self._module)
        with _quietly(self._package), _passing_on_ctrl_c():
            trainer.fit(self._model, train, held_out, datamodule)

    def evaluate(self) -> Mapping[str, Any]:
        return self._watcher.validated

    def restore(self) -> None:
        self._before.restore()

    def ranks(self) -> Ranks | None:
        return Ranks(None, self._trainer.strategy.root_device) if is_distributed() else None

    def _set_callbacks(self, plan: PlanOfRun) -> None:
        own = self._module.configure_callbacks() or []
        own = list(own) if isinstance(own, Sequence) else [own]
        others = [each for each in self._trainer.callbacks if type(each) not in map(type, own)]
        same = {id(each): each for each in (self._trainer, *self._module.modules())}
        shaping = [copy.deepcopy(c, dict(same)) for c in (*others, *own) if isinstance(c, _SHAPING)]
        vars(self._module)["configure_callbacks"] = list
        self._watcher = _Watcher()
        self._trainer.callbacks = [*shaping, self._watcher, Scheduler(plan)]

    def _shorten_val_dataloader(self, owner: Any) -> None:
        whole = owner.val_dataloader
        if whole.__qualname__ != "DataHooks.val_dataloader":
            vars(owner)["val_dataloader"] = lambda: self._part_of(whole())

    def _part_of(self, loaders: Any) -> Any:
        """Examples from all over a plain loader, and otherwise the first batches."""
        if isinstance(loaders, list | tuple) and all(isinstance(e, DataLoader) for e in loaders):
            return [self._part_of(each) for each in loaders]
        size, limit = getattr(loaders, "batch_size", None), self._trainer.limit_val_batches
        if limit:
            most = self.held_out_batches(size)
            self._trainer.limit_val_batches = min(limit, most) if isinstance(limit, int) else most
        is_plain = type(loaders) is DataLoader and size is not None
        if not (is_plain and type(loaders.sampler) in (SequentialSampler, RandomSampler)):
            return loaders
        part = Subset(loaders.dataset, spread(len(loaders.dataset), self.held_out_examples(size)))
        return DataLoader(
            part, size, collate_fn=loaders.collate_fn, num_workers=loaders.num_workers
        )


@contextlib.contextmanager
def _quietly(package: Any) -> Iterator[None]:
    """Without the notes that each fit makes, and that the real one will make again."""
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
    """Lightning makes an exit of it, and has the process ignore any other."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as exit:
        if not isinstance(exit.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, handler)
        raise exit.__context__ from None


def _check_can_be_put_back(trainer: Any, package: Any) -> None:
    strategy, kinds = trainer.strategy, package.strategies
    is_plain = isinstance(strategy, kinds.SingleDeviceStrategy | kinds.DDPStrategy)
    if isinstance(strategy, kinds.DeepSpeedStrategy) or not is_plain:
        raise ValueError(
            f"tune: {type(strategy).__name__} changes the model in ways that cannot be put back "
            "after a trial. Use the command `paceline tune`, which starts each trial anew"
        )
    if getattr(strategy, "_start_method", "popen") != "popen":
        raise ValueError(
            "tune: a strategy that spawns or forks would keep each trial's score in its own "
            'processes. Use strategy="ddp"'
        )
    if trainer.global_step or trainer.fast_dev_run:
        raise ValueError("tune: it needs a Trainer that has not yet trained, with no fast_dev_run")
