"""The tasks: a data set, a model, an optimizer and a length."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from decisions import data, models
from decisions.optimizers import ADAMW, FINE_TUNING_ADAMW, LION, RMSPROP, SGD, Kind


@dataclass(frozen=True)
class Task:
    name: str
    data: Callable[[], data.Data]
    model: Callable[[], nn.Module]
    optimizer: Kind
    steps: int
    batch: int
    guess: float  # Where a walk over the grid of rates starts. It changes only the time taken.

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if targets.is_floating_point():
            return functional.mse_loss(outputs, targets)
        return functional.cross_entropy(outputs.flatten(0, -2), targets.flatten())


def _mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> Callable[[], nn.Module]:
    return partial(models.mlp, *widths, activation=activation)


# The constants of `auto` were chosen on these.
TUNING = (
    Task("code transformer", data.source_lines, models.CharacterTransformer, ADAMW, 800, 8, 0.016),
    Task("signal convnet", data.signals, models.signal_convnet, SGD, 1000, 32, 0.08),
    Task("signal GRU", data.signals, models.SignalGru, ADAMW, 1000, 32, 0.016),
    Task("signal MLP", data.signals, _mlp(40, 64, 64, 10), SGD, 4000, 32, 0.04),
    Task("code MLP", data.source_characters, models.character_mlp, LION, 2500, 32, 0.0016),
    Task(
        "digit autoencoder", data.digit_pixels, _mlp(196, 64, 16, 64, 196), ADAMW, 2000, 32, 0.008
    ),
    Task("price regression", data.diamond_prices, _mlp(26, 32, 1), ADAMW, 20_000, 16, 0.004),
    Task(
        "BERT fine-tuning", data.comments, models.PretrainedBert, FINE_TUNING_ADAMW, 500, 16, 8e-4
    ),
)

# Set aside before any run. Tuning on these would spoil the only fair test of those constants.
KEPT_OUT = (
    Task("digit convnet", data.digits, models.DigitConvnet, ADAMW, 800, 32, 0.016),
    Task("code LSTM", data.source_lines, models.CharacterLstm, RMSPROP, 1000, 8, 0.016),
    Task(
        "cut MLP", data.diamond_cuts, _mlp(22, 32, 32, 5, activation=nn.Tanh), SGD, 6000, 32, 0.04
    ),
    Task("photo regression", data.photo_pixels, _mlp(2, 48, 48, 48, 3), ADAMW, 3000, 64, 0.016),
)

TASKS = TUNING + KEPT_OUT

# Only `tune` is judged on these. They too were set aside before any run.
_PYTHIA = partial(models.PretrainedPythia, data.source_tokens)
_PYTHIA_LORA = partial(models.PretrainedPythia, data.comment_tokens, lora=8)
FINE_TUNINGS = (
    Task("Pythia fine-tuning", data.source_text, _PYTHIA, FINE_TUNING_ADAMW, 200, 4, 5e-5),
    Task("Pythia LoRA", data.comment_text, _PYTHIA_LORA, FINE_TUNING_ADAMW, 200, 4, 2e-4),
)
