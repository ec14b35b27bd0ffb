"""Small networks of the usual kinds."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from decisions import data


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [(nn.Linear(*pair), activation()) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*layers))[:-1]


def character_mlp() -> nn.Module:
    embedding = nn.Embedding(data.CHARACTERS, 12)
    return nn.Sequential(embedding, nn.Flatten(), mlp(8 * 12, 128, data.CHARACTERS))


def signal_convnet() -> nn.Module:
    layers: list[nn.Module] = [nn.Unflatten(1, (1, 40))]
    for before, after in itertools.pairwise([1, 12, 12]):
        layers += [nn.Conv1d(before, after, 5, 2, 2, bias=False), nn.BatchNorm1d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(12 * 10, 10))


class DigitConvnet(nn.Module):
    """Shifts each training batch by up to a pixel, since there are few digits to learn from."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after in itertools.pairwise([1, 8, 16]):
            layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 4 * 4, 10))

    def forward(self, images: Tensor) -> Tensor:
        if self.training:
            images = images.roll(torch.randint(-1, 2, (2,)).tolist(), (2, 3))
        return self.layers(images)


class SignalGru(nn.Module):
    """Reads five samples at a time."""

    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(5, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, signals: Tensor) -> Tensor:
        return self.head(self.gru(signals.unflatten(1, (8, 5)))[1][0])


class CharacterLstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(data.CHARACTERS, 16)
        self.lstm, self.head = nn.LSTM(16, 48, batch_first=True), nn.Linear(48, data.CHARACTERS)

    def forward(self, characters: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(characters))[0])


class CharacterTransformer(nn.Module):
    """Two causal pre-norm blocks."""

    def __init__(self, width: int = 32, length: int = 32) -> None:
        super().__init__()
        self.embedding = nn.Embedding(data.CHARACTERS, width)
        self.places = nn.Parameter(0.1 * torch.randn(length, width))
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.blocks = nn.Sequential(_Block(width), _Block(width))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, data.CHARACTERS))

    def forward(self, characters: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(characters) + self.places))


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), mlp(width, 3 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.project(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        heard = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.merge(heard.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class PretrainedBert(nn.Module):
    """BERT-tiny with a new head. Every weight trains, but unused tokens are dropped, for speed."""

    def __init__(self) -> None:
        from transformers import AutoModel, logging

        super().__init__()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        self.bert = AutoModel.from_pretrained(data.PRETRAINED)
        self.used = torch.cat([part.inputs for part in data.comments()]).unique()
        rows = self.bert.get_input_embeddings().weight.detach()[self.used]
        self.bert.set_input_embeddings(nn.Embedding.from_pretrained(rows, freeze=False))
        self.head = nn.Linear(rows.shape[1], len(data.COMMENTED))

    def forward(self, tokens: Tensor) -> Tensor:
        encoded = self.bert(torch.searchsorted(self.used, tokens), attention_mask=tokens != 0)
        return self.head(encoded.pooler_output)


class PretrainedPythia(nn.Module):
    """Pythia-14M with only the tokens that the data uses, for speed. `lora` is a rank."""

    def __init__(self, tokens: Callable[[], data.Data], lora: int | None = None) -> None:
        from transformers import AutoModelForCausalLM, logging

        super().__init__()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        model = AutoModelForCausalLM.from_pretrained(data.PRETRAINED_LM, dtype=torch.float32)
        used = data.used_tokens(tokens())
        for layer in model.get_input_embeddings(), model.get_output_embeddings():
            layer.weight = nn.Parameter(layer.weight.detach()[used])
        if lora is not None:
            from peft import LoraConfig, get_peft_model

            settings = LoraConfig(r=lora, lora_alpha=2 * lora, target_modules="all-linear")
            model = get_peft_model(model, settings)
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits
