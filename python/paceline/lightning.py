"""The Lightning adapter, for the `lightning` package and for `pytorch_lightning`."""

import functools
import importlib
import importlib.util
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from paceline._core import Event
from paceline._support.extras import needs_extra

with needs_extra("lightning"):
    _NAMES = "lightning.pytorch", "pytorch_lightning"
    _FOUND = [name for name in _NAMES if importlib.util.find_spec(name.partition(".")[0])]
    _PACKAGES = [importlib.import_module(name) for name in _FOUND or _NAMES[:1]]
    from torch import Tensor

from paceline._driver import Run, warn
from paceline._driver.lengths import Epochs
from paceline._driver.metric_table import MetricTable
from paceline.torch._groups import own_rate
from paceline.torch._hosted import Hosted

__all__ = ["Scheduler"]


def _classes(name: str) -> tuple[type, ...]:
    """Each package knows a callback only by its own base class."""
    return tuple(getattr(package.callbacks, name) for package in _PACKAGES)


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
    from lightning.pytorch.callbacks import EarlyStopping as _EarlyStopping
else:
    _Callback = type("Callback", _classes("Callback"), {"__module__": "lightning.pytorch"})
    _EarlyStopping = type("EarlyStopping", _classes("EarlyStopping"), {})


class Scheduler(Hosted, _Callback):
    """A callback that sets the rates of a trainer's optimizers from a plan, once per update.

    Rules on the loss get what `training_step` returns, averaged over accumulated batches. Other
    rules get the logged metric of their name, after the validation or the epoch that logs it. The
    arguments are those of `paceline.torch.Scheduler`, and the trainer supplies the others.

    >>> callback = Scheduler("cosine(lr, 0, total, warmup=0.05 * total)")
    """

    _loaded: dict[str, Any] | None = None
    _own_rates: tuple[float, ...] = ()
    _hooks: tuple[Any, ...] = ()

    @property
    def state_key(self) -> str:
        return "paceline.Scheduler"

    def state_dict(self) -> dict[str, Any]:
        if self._loaded or self._engine is None:
            return self._loaded or {}
        return {**self._engine.state_dict(), "place": self._epochs.place}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict  # The optimizers do not exist yet.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._loaded = None  # `validate` and `test` restore callbacks too.

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.ckpt_path is not None:  # It is about to replace them with the rates last used.
            groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
            self._own_rates = tuple(float(own_rate(group)) for group in groups)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._leave(trainer)
        # Lightning counts each optimizer's step; here they make one update together.
        done = trainer.global_step // max(len(trainer.optimizers), 1)
        varying = _first_of(trainer, "GradientAccumulationScheduler")
        each = varying.get_accumulate_grad_batches if varying else trainer.accumulate_grad_batches
        self._epochs = Epochs(trainer.num_training_batches, each)
        place, resumes = (self._loaded or {}).get("place"), trainer.ckpt_path is not None
        self._epochs.start(trainer.current_epoch, done, place, resumes=resumes)
        groups = self._groups_of(trainer.optimizers, _run_of(trainer, self._epochs))
        groups.shares.set_initial_rates(() if groups.were_driven else self._own_rates)
        groups.shares.derives_new_groups = _first_of(trainer, "BaseFinetuning") is not None
        if trainer.lr_scheduler_configs:
            groups.shares.has_company = True
            warn("paceline sets the rate, so the scheduler from configure_optimizers has no effect")
        saved, self._loaded, self._own_rates = self._loaded, None, ()
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        announce = functools.partial(_announce, trainer, pl_module)
        self._running = self._start(groups, done, saved, pl_module, scaler, announce)
        self._global_step, self._metrics = trainer.global_step, MetricTable(self._driver)
        # A scaler skips an update by not stepping, and so this needs no read of its scale.
        self._has_stepped = self._always_steps = scaler is None
        if scaler is not None:
            self._hooks = tuple(
                o.register_step_post_hook(self._note_step) for o in groups.innermost()
            )
        if self._driver.other_metrics:
            trainer.callbacks = _with_late_caller(trainer.callbacks, self)
        trainer.should_stop |= self._driver.stopped

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._epochs.epoch = trainer.current_epoch

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._epochs.batches_done = batch_idx + 1
        self._running._groups.write()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        is_dict = type(outputs) is dict or isinstance(outputs, Mapping)  # The first is quicker.
        loss = outputs.get("loss") if is_dict else outputs
        accumulation = trainer.accumulate_grad_batches
        is_update = (global_step := trainer.global_step) != self._global_step
        if isinstance(loss, Tensor):
            self._collect(loss, is_alone=is_update and accumulation == 1)
        if not is_update:
            return
        self._global_step = global_step
        if not self._batches and pl_module.automatic_optimization:
            return  # training_step returned None, and so skipped the update.
        skipped, self._has_stepped = not self._has_stepped, self._always_steps
        # Lightning has divided each loss by the accumulation, even in an epoch's short last group.
        self._finish_update(self._running, accumulation / (self._batches or 1), skipped=skipped)
        if self._metrics.updates_to_check:
            self._metrics.after_early_update(trainer.callback_metrics)
        if self._driver.stopped:
            trainer.should_stop = True

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._engine is not None:
            self._metrics.before_validation(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and self._engine is not None:
            self._metrics.after_validation(trainer.callback_metrics)
            self._pass_on(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._running.flush()
        self._leave(trainer)

    def _after_the_modules_epoch_end(self, trainer: Any) -> None:
        self._metrics.after_epoch(trainer.callback_metrics, validates=trainer.enable_validation)
        self._pass_on(trainer)

    def _pass_on(self, trainer: Any) -> None:
        self._running._groups.write()
        trainer.should_stop |= self._driver.stopped

    def _note_step(self, *_: object) -> None:
        self._has_stepped = True

    def _leave(self, trainer: Any) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = ()
        # A new list, because the trainer is walking the old one.
        trainer.callbacks = [
            each for each in trainer.callbacks if not isinstance(each, _LateCaller)
        ]


class _LateCaller(_EarlyStopping):
    """Only this kind of callback, and checkpoints, run after the module's `on_train_epoch_end`."""

    monitor = "paceline"
    state_key = "paceline.LateCaller"

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._scheduler._after_the_modules_epoch_end(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def on_validation_end(self, *_: Any, **__: Any) -> None:
        """It stops nothing itself."""

    setup = on_validation_end


def _first_of(trainer: Any, kind: str) -> Any:
    return next((each for each in trainer.callbacks if isinstance(each, _classes(kind))), None)


def _with_late_caller(callbacks: list[Any], scheduler: Scheduler) -> list[Any]:
    savers = [each for each in callbacks if isinstance(each, _classes("Checkpoint"))]
    return [*(each for each in callbacks if each not in savers), _LateCaller(scheduler), *savers]


def _run_of(trainer: Any, epochs: Epochs) -> Run:
    """`estimated_stepping_batches` knows no changing accumulation, second optimizer or resume."""
    total = epochs.total(None if trainer.max_epochs == -1 else trainer.max_epochs)
    if trainer.max_steps != -1:
        total = min(total, math.ceil(trainer.max_steps / max(len(trainer.optimizers), 1)))
    no_length = "The data has no length: set the Trainer's limit_train_batches to a number"
    return Run(
        total=total if math.isfinite(total) else "Set the Trainer's max_steps",
        epoch=epochs.updates_in(0) if epochs.has_length else no_length,
    )


def _announce(trainer: Any, module: Any, event: Event, line: str | None) -> None:
    if line is not None:
        module.print(line)
    for logger in trainer.loggers:
        logger.log_metrics({f"paceline/{event.kind}": event.new_rate}, trainer.global_step)
