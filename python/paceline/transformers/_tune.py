"""`tune` for a transformers `Trainer`."""

import copy
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset, Subset
from transformers import Trainer
from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from paceline.torch._ranks import TorchRanks, is_distributed
from paceline.torch._state.policies import TrainerParts
from paceline.torch._state.trials import check_can_start_again, state_of_trainer
from paceline.transformers import _internals
from paceline.transformers._arguments import note_tuned_rate
from paceline.transformers._callback import Scheduler
from paceline.tuning._journal import JournalPath
from paceline.tuning._result import Tuning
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
    journal: JournalPath = None,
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
        progress: False for no bar and no scores. Only the first rank shows them.
        journal: A file that keeps each finished trial, so that an interrupted search can go on.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"tune: trainer must be a Trainer, got {type(trainer).__name__}")
    _check_can_be_put_back(trainer)
    with tempfile.TemporaryDirectory() as folder:
        tuning = _Trials(trainer, folder, metric).tune(start, budget, mode, progress, journal)
    note_tuned_rate(trainer, tuning.rate)
    return tuning


class _Trials(TrainerTrials):
    def __init__(self, trainer: Trainer, folder: str, metric: str | None) -> None:
        parts = TrainerParts(_internals.parts_changed_by_training(trainer))
        super().__init__(state_of_trainer(parts), metric)
        self._trainer = trainer
        self._folder = folder

    def fit(self, plan: PlanOfRun) -> None:
        trainer = self._trainer
        trainer.args = copy.copy(trainer.args)
        vars(trainer.args).update(_TRIAL_ARGUMENTS, output_dir=self._folder)
        trainer.callback_handler.callbacks = [Scheduler(plan)]
        trainer.train()

    def evaluate(self) -> Mapping[str, float]:
        trainer = self._trainer
        if trainer.eval_dataset is None:
            return {}
        trainer.eval_dataset = self._held_out_part_of(trainer.eval_dataset)
        if self.metric is None:  # It may expect the whole data set, and is not needed.
            trainer.compute_metrics = None
        _internals.forget_eval_dataloaders(trainer)
        return trainer.evaluate()

    def ranks(self) -> TorchRanks | None:
        return TorchRanks(None, self._trainer.args.device) if is_distributed() else None

    def _held_out_part_of(self, data: Any) -> Any:
        """Of several data sets, the first gives the default score. A named metric may be of any."""
        count = self.held_out_examples(self._trainer.get_total_train_batch_size(self._trainer.args))
        if not isinstance(data, Mapping):
            return _part_of(data, count)
        if self.metric is None:
            return _part_of(next(iter(data.values())), count)
        return {name: _part_of(data_set, count) for name, data_set in data.items()}


class _FirstExamples(IterableDataset[object]):
    def __init__(self, data: Iterable[object], count: int) -> None:
        self._data = data
        self._count = count

    def __iter__(self) -> Iterator[object]:
        return itertools.islice(self._data, self._count)


def _part_of(data: Any, count: int) -> Any:
    """One of the `datasets` package keeps its kind, since the trainer drops its unused columns."""
    if hasattr(data, "select"):
        return data.select(spread(len(data), count))
    if hasattr(data, "take") and hasattr(data, "column_names"):
        return data.take(count)
    if isinstance(data, IterableDataset) or not hasattr(data, "__len__"):
        return _FirstExamples(data, count)
    return Subset(data, spread(len(data), count))


def _check_can_be_put_back(trainer: Trainer) -> None:
    optimizer = str(getattr(trainer.args.optim, "value", trainer.args.optim))
    causes = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP": trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled,
        f"optim={optimizer!r}": "layerwise" in optimizer or "lomo" in optimizer,
    }
    for cause, applies in causes.items():
        if applies:
            raise ValueError(
                f"tune: {cause} changes the model in ways that cannot be put back after a trial. "
                "Use the command `paceline tune`, which starts each trial anew"
            )
    check_can_start_again("train_dataset", trainer.train_dataset)
    check_can_start_again("eval_dataset", trainer.eval_dataset)
