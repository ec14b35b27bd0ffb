"""Pretrained models, made ready to be fine-tuned on the data sets in `data`."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from decisions import data
from decisions.models import CLASSES


def _silence_transformers() -> None:
    from transformers import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()


class TextClassifier(nn.Module):
    """A BERT with a new head. Every weight trains, but unused tokens are dropped, for speed."""

    PADDING_TOKEN = 0

    def __init__(self, name: str) -> None:
        from transformers import AutoModel

        super().__init__()
        _silence_transformers()
        self.bert = AutoModel.from_pretrained(name)
        self.used_tokens = torch.cat([part.inputs for part in data.comments()]).unique()
        embeddings = self.bert.get_input_embeddings().weight.detach()[self.used_tokens]
        self.bert.set_input_embeddings(nn.Embedding.from_pretrained(embeddings, freeze=False))
        self.head = nn.Linear(embeddings.shape[1], len(data.COMMENTED_PACKAGES))

    def forward(self, tokens: Tensor) -> Tensor:
        renumbered = torch.searchsorted(self.used_tokens, tokens)
        encoded = self.bert(renumbered, attention_mask=tokens != self.PADDING_TOKEN)
        return self.head(encoded.pooler_output)


class LanguageModel(nn.Module):
    """A causal model with only the tokens that its data uses, for speed. It takes them renumbered.

    Args:
        name: Its name on the Hugging Face Hub.
        load_tokens: Gives the data in the model's own tokens.
        lora_rank: The rank of a LoRA adapter. With None, every weight trains.
    """

    def __init__(
        self, name: str, load_tokens: Callable[[], data.Data], lora_rank: int | None = None
    ) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        _silence_transformers()
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        used_tokens = data.used_tokens(load_tokens())
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight = nn.Parameter(layer.weight.detach()[used_tokens])
        if lora_rank is not None:
            from peft import LoraConfig, get_peft_model

            config = LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it for GPT-2.
                model = get_peft_model(model, config)
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits


class ImageClassifier(nn.Module):
    """ImageNet's ResNet-18 with a new head. Every weight trains."""

    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__()
        _silence_transformers()
        self.resnet = AutoModel.from_pretrained(data.PRETRAINED_RESNET)
        self.head = nn.Linear(self.resnet.config.hidden_sizes[-1], CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.resnet(images).pooler_output.flatten(1))
