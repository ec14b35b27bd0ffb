"""`tune` for a transformers `Trainer`."""

import copy
import tempfile
from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset, Subset
from transformers import Trainer
from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from paceline.torch._before_trials import BeforeTrials, check_can_start_again
from paceline.torch._ranks import Ranks, is_distributed
from paceline.transformers._arguments import tuned_rates
from paceline.transformers._callback import Scheduler
from paceline.tuning import Tuning
from paceline.tuning._trainers import Mode, PlanOfRun, TrainerTrials, spread

_TRIAL_ARGUMENTS = {
    "eval_strategy": IntervalStrategy.NO,
    "save_strategy": SaveStrategy.NO,
    "logging_strategy": IntervalStrategy.NO,
    "report_to": [],
    "eval_on_start": False,
    "load_best_model_at_end": False,
    "push_to_hub": False,
    "fp16_full_eval": False,  # These two would cast the frozen weights for good.
    "bf16_full_eval": False,
}


def tune(
    trainer: Trainer,
    *,
    budget: float = 1.0,
    start: float | None = None,
    metric: str | None = None,
    mode: Mode | None = None,
    progress: bool | None = None,
) -> Tuning:
    """Find the peak rate for `trainer.train()` by short trials, and leave the trainer as it was.

    >>> def train(trainer):
    ...     trainer.add_callback(Scheduler(tune(trainer).plan))
    ...     trainer.train()

    Args:
        trainer: A `Trainer`, or one of its subclasses. Its callbacks do not run in the trials.
        budget: The most that all trials may cost, in whole runs.
        start: The first rate to try. By default it is the optimizer's own.
        metric: What to judge by, such as "eval_accuracy", or "loss" for the training loss. By
            default it is the loss on a part of `eval_dataset`, if there is one.
        mode: "min" or "max". By default the metric's name says.
        progress: False for no bar. Only the first rank shows one.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"tune: trainer must be a Trainer, got {type(trainer).__name__}")
    _check_can_be_put_back(trainer)
    with tempfile.TemporaryDirectory() as folder:
        tuning = _Trials(trainer, folder, metric).tune(start, budget, mode, progress)
    tuned_rates[trainer] = tuning.rate
    return tuning


class _Trials(TrainerTrials):
    def __init__(self, trainer: Any, folder: str, metric: str | None) -> None:
        super().__init__(metric)
        self._trainer, self._folder = trainer, folder
        accelerator = trainer.accelerator
        parts = [accelerator, accelerator.gradient_state, trainer.callback_handler]
        parts += [trainer.control, trainer.state, trainer.data_collator]
        self._before = BeforeTrials([trainer, *parts], lambda _: False)

    def fit(self, plan: PlanOfRun) -> None:
        trainer = self._trainer
        trainer.args = copy.copy(trainer.args)
        vars(trainer.args).update(_TRIAL_ARGUMENTS, output_dir=self._folder)
        trainer.callback_handler.callbacks = [Scheduler(plan)]
        trainer.train()

    def evaluate(self) -> Mapping[str, Any]:
        trainer = self._trainer
        if (data := trainer.eval_dataset) is None:
            return {}
        count = self.held_out_examples(trainer.get_total_train_batch_size(trainer.args))
        if isinstance(data, Mapping) and self._metric is not None:
            trainer.eval_dataset = {name: _part_of(each, count) for name, each in data.items()}
        else:
            first = next(iter(data.values())) if isinstance(data, Mapping) else data
            trainer.eval_dataset = _part_of(first, count)
        if self._metric is None:  # It may expect the whole data set, and is not needed.
            trainer.compute_metrics = None
        vars(trainer).pop("_eval_dataloaders", None)
        metrics: Mapping[str, Any] = trainer.evaluate()
        return metrics

    def restore(self) -> None:
        self._before.restore()

    def ranks(self) -> Ranks | None:
        return Ranks(None, self._trainer.args.device) if is_distributed() else None


class _FirstExamples(IterableDataset[Any]):
    def __init__(self, data: Any, count: int) -> None:
        self._data, self._count = data, count

    def __iter__(self) -> Any:
        return (each for _, each in zip(range(self._count), self._data, strict=False))


def _part_of(data: Any, count: int) -> Any:
    """One of the `datasets` package keeps its kind, since the trainer drops its unused columns."""
    if hasattr(data, "select"):
        return data.select(spread(len(data), count))
    if hasattr(data, "take") and hasattr(data, "column_names"):
        return data.take(count)
    if isinstance(data, IterableDataset) or not hasattr(data, "__len__"):
        return _FirstExamples(data, count)
    return Subset(data, spread(len(data), count))


def _check_can_be_put_back(trainer: Any) -> None:
    optimizer = str(getattr(trainer.args.optim, "value", trainer.args.optim))
    causes = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP": trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled,
        f"optim={optimizer!r}": "layerwise" in optimizer or "lomo" in optimizer,
    }
    if cause := next((name for name, applies in causes.items() if applies), None):
        raise ValueError(
            f"tune: {cause} changes the model in ways that cannot be put back after a trial. Use "
            "the command `paceline tune`, which starts each trial anew"
        )
    check_can_start_again("train_dataset", trainer.train_dataset)
    check_can_start_again("eval_dataset", trainer.eval_dataset)
