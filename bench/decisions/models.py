"""Small networks of the usual kinds, for the data sets in `data`."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from decisions import data

CLASSES = 10  # The number of classes of both the signals and the digits.
SIGNAL_LENGTH = 40


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    """Linear layers between these widths, with an activation after all but the last."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])


def character_mlp(embedding_width: int = 12) -> nn.Module:
    return nn.Sequential(
        nn.Embedding(data.CHARACTERS, embedding_width),
        nn.Flatten(),
        mlp(data.SHORT_CONTEXT * embedding_width, 128, data.CHARACTERS),
    )


def signal_convnet(channels: int = 12) -> nn.Module:
    layers: list[nn.Module] = [nn.Unflatten(1, (1, SIGNAL_LENGTH))]
    for inputs, outputs in itertools.pairwise([1, channels, channels]):
        convolution = nn.Conv1d(inputs, outputs, kernel_size=5, stride=2, padding=2, bias=False)
        layers += [convolution, nn.BatchNorm1d(outputs), nn.ReLU()]
    final_length = SIGNAL_LENGTH // 4  # Each convolution has halved it.
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * final_length, CLASSES))


class DigitConvnet(nn.Module):
    """It shifts each training batch by up to a pixel, since there are few digits to learn from."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in itertools.pairwise([1, 8, 16]):
            convolution = nn.Conv2d(inputs, outputs, kernel_size=3, stride=2, padding=1)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
        features = 16 * 4 * 4  # The two convolutions take 14 by 14 pixels to 4 by 4.
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, CLASSES))

    def forward(self, images: Tensor) -> Tensor:
        if self.training:
            shifts = torch.randint(-1, 2, (2,)).tolist()
            images = images.roll(shifts, dims=(2, 3))
        return self.layers(images)


class Reconstruction(NamedTuple):
    pixels: Tensor
    weighted_kl: Tensor


class VariationalAutoencoder(nn.Module):
    """Of digits. Whoever trains it sets `kl_weight`."""

    def __init__(self, latent_width: int = 16) -> None:
        super().__init__()
        self.encoder = mlp(196, 64, 2 * latent_width)
        self.decoder = mlp(latent_width, 64, 196)
        self.kl_weight = 1.0

    def forward(self, pixels: Tensor) -> Reconstruction:
        mean, log_variance = self.encoder(pixels).chunk(2, dim=1)
        latent = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        return Reconstruction(self.decoder(latent), self.kl_weight * kl)


class SignalGru(nn.Module):
    """It reads a signal five samples at a time, and classifies it by its last hidden state."""

    SAMPLES_AT_A_TIME = 5

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.gru = nn.GRU(self.SAMPLES_AT_A_TIME, width, batch_first=True)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, signals: Tensor) -> Tensor:
        _, last_states = self.gru(signals.unflatten(1, (-1, self.SAMPLES_AT_A_TIME)))
        return self.head(last_states[0])


class CharacterLstm(nn.Module):
    def __init__(self, embedding_width: int = 16, width: int = 48) -> None:
        super().__init__()
        self.embedding = nn.Embedding(data.CHARACTERS, embedding_width)
        self.lstm = nn.LSTM(embedding_width, width, batch_first=True)
        self.head = nn.Linear(width, data.CHARACTERS)

    def forward(self, characters: Tensor) -> Tensor:
        hidden, _ = self.lstm(self.embedding(characters))
        return self.head(hidden)


class CharacterTransformer(nn.Module):
    """Two causal pre-norm blocks."""

    def __init__(self, width: int = 32, length: int = data.LONG_CONTEXT) -> None:
        super().__init__()
        self.embedding = nn.Embedding(data.CHARACTERS, width)
        self.position_embedding = nn.Parameter(0.1 * torch.randn(length, width))
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.blocks = nn.Sequential(_Block(width), _Block(width))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, data.CHARACTERS))

    def forward(self, characters: Tensor) -> Tensor:
        embedded = self.embedding(characters) + self.position_embedding
        return self.head(self.blocks(embedded))


class _Block(nn.Module):
    """Causal attention and then an MLP, each with a layer norm before it and a residual."""

    HEADS = 2

    def __init__(self, width: int) -> None:
        super().__init__()
        self.input_projection = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output_projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), mlp(width, 3 * width, width))

    def forward(self, hidden: Tensor) -> Tensor:
        projected = self.input_projection(hidden).unflatten(2, (3, self.HEADS, -1))
        # The axes of each of these three are the batch, the head, the position and the feature.
        queries, keys, values = projected.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        hidden = hidden + self.output_projection(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)
