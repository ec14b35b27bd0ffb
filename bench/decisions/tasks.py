"""The tasks. Each is a data set, a model, an optimizer and a length."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn, optim
from torch.nn import functional

from decisions import data, models, pretrained
from decisions.optimizers import ADAMW, FINE_TUNING_ADAMW, LION, RMSPROP, SGD, OptimizerKind


@dataclass(frozen=True)
class Task:
    """Something to train.

    Attributes:
        name: Its name in the tables and on the command line.
        data: Loads its data set.
        model: Builds a new model.
        optimizer: The kind of optimizer that trains it.
        steps: The number of updates in a run.
        batch: The number of examples in a batch.
        peak_guess: The rate from which the search of the grid for its best peak starts. Moving it
            along that grid changes only the time that the search takes.
    """

    name: str
    data: Callable[[], data.Data]
    model: Callable[[], nn.Module]
    optimizer: OptimizerKind
    steps: int
    batch: int
    peak_guess: float

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The squared error for real targets, or the cross entropy for classes."""
        if targets.is_floating_point():
            return functional.mse_loss(outputs, targets)
        return functional.cross_entropy(outputs.flatten(0, -2), targets.flatten())

    def default_optimizer(self, model: nn.Module) -> optim.Optimizer:
        """A new optimizer for the model, at the default rate of its kind."""
        return self.optimizer.build(model.parameters(), lr=self.optimizer.default_rate)


# The constants of `auto` and `tune` were chosen on these tasks.
TUNING = (
    Task(
        "code transformer",
        data=data.source_lines,
        model=models.CharacterTransformer,
        optimizer=ADAMW,
        steps=800,
        batch=8,
        peak_guess=0.016,
    ),
    Task(
        "signal convnet",
        data=data.signals,
        model=models.signal_convnet,
        optimizer=SGD,
        steps=1000,
        batch=32,
        peak_guess=0.08,
    ),
    Task(
        "signal GRU",
        data=data.signals,
        model=models.SignalGru,
        optimizer=ADAMW,
        steps=1000,
        batch=32,
        peak_guess=0.016,
    ),
    Task(
        "signal MLP",
        data=data.signals,
        model=partial(models.mlp, 40, 64, 64, 10),
        optimizer=SGD,
        steps=4000,
        batch=32,
        peak_guess=0.04,
    ),
    Task(
        "code MLP",
        data=data.source_characters,
        model=models.character_mlp,
        optimizer=LION,
        steps=2500,
        batch=32,
        peak_guess=0.0016,
    ),
    Task(
        "digit autoencoder",
        data=data.digit_pixels,
        model=partial(models.mlp, 196, 64, 16, 64, 196),
        optimizer=ADAMW,
        steps=2000,
        batch=32,
        peak_guess=0.008,
    ),
    Task(
        "price regression",
        data=data.diamond_prices,
        model=partial(models.mlp, 26, 32, 1),
        optimizer=ADAMW,
        steps=20_000,
        batch=16,
        peak_guess=0.004,
    ),
    Task(
        "BERT fine-tuning",
        data=data.comments,
        model=partial(pretrained.TextClassifier, data.PRETRAINED_BERT),
        optimizer=FINE_TUNING_ADAMW,
        steps=500,
        batch=16,
        peak_guess=8e-4,
    ),
)

# These were set aside before any run. They are the only fair test of those constants, so nothing
# may be tuned on them.
KEPT_OUT = (
    Task(
        "digit convnet",
        data=data.digits,
        model=models.DigitConvnet,
        optimizer=ADAMW,
        steps=800,
        batch=32,
        peak_guess=0.016,
    ),
    Task(
        "code LSTM",
        data=data.source_lines,
        model=models.CharacterLstm,
        optimizer=RMSPROP,
        steps=1000,
        batch=8,
        peak_guess=0.016,
    ),
    Task(
        "cut MLP",
        data=data.diamond_cuts,
        model=partial(models.mlp, 22, 32, 32, 5, activation=nn.Tanh),
        optimizer=SGD,
        steps=6000,
        batch=32,
        peak_guess=0.04,
    ),
    Task(
        "photo regression",
        data=data.photo_pixels,
        model=partial(models.mlp, 2, 48, 48, 48, 3),
        optimizer=ADAMW,
        steps=3000,
        batch=64,
        peak_guess=0.016,
    ),
)

TASKS = TUNING + KEPT_OUT  # The guard and the forecast are judged on these twelve.

# No constant was chosen on these either.
FINE_TUNINGS = (
    Task(
        "Pythia fine-tuning",
        data=data.source_text,
        model=partial(pretrained.LanguageModel, data.PRETRAINED_PYTHIA, data.source_tokens),
        optimizer=FINE_TUNING_ADAMW,
        steps=200,
        batch=4,
        peak_guess=5e-5,
    ),
    Task(
        "Pythia LoRA",
        data=data.comment_text,
        model=partial(
            pretrained.LanguageModel, data.PRETRAINED_PYTHIA, data.comment_tokens, lora_rank=8
        ),
        optimizer=FINE_TUNING_ADAMW,
        steps=200,
        batch=4,
        peak_guess=2e-4,
    ),
    Task(
        "MiniLM classifier",
        data=data.comments,
        model=partial(pretrained.TextClassifier, data.PRETRAINED_MINILM),
        optimizer=FINE_TUNING_ADAMW,
        steps=150,
        batch=16,
        peak_guess=2e-4,
    ),
    Task(
        "distilgpt2 LoRA",
        data=data.comment_text_of_gpt2,
        model=partial(
            pretrained.LanguageModel, data.PRETRAINED_GPT2, data.comment_tokens_of_gpt2, lora_rank=8
        ),
        optimizer=FINE_TUNING_ADAMW,
        steps=200,
        batch=4,
        peak_guess=1.6e-3,
    ),
    Task(
        "ResNet-18",
        data=data.colour_digits,
        model=pretrained.ImageClassifier,
        optimizer=FINE_TUNING_ADAMW,
        steps=300,
        batch=16,
        peak_guess=8e-4,
    ),
)

ALL_TASKS = TASKS + FINE_TUNINGS
