"""A tiny GPT, its two optimizers and its data, for language_model.py and tune_two_rates.py."""

import sysconfig
from pathlib import Path

import torch
from torch import Tensor, nn

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
VOCABULARY = 256  # A token is a byte.
CONTEXT = 64  # The tokens in a sequence.
LAYERS = 2
HELD_OUT_SEQUENCES = 100  # The first sequences, which are never trained on.


def transformer_block(width: int) -> nn.Module:
    return nn.TransformerEncoderLayer(
        width,
        nhead=4,
        dim_feedforward=4 * width,
        dropout=0,
        activation="gelu",
        batch_first=True,
        norm_first=True,
    )


class Gpt(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(VOCABULARY, width)
        self.position_embedding = nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(transformer_block(width) for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, sequences: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        inputs = sequences[:, :-1]
        targets = sequences[:, 1:]
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, sequences.device)
        hidden = self.token_embedding(inputs) + self.position_embedding.weight
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = self.head(hidden)
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def make_optimizers(model: Gpt, muon: float, adamw: float) -> list[torch.optim.Optimizer]:
    """Muon for the matrices of the blocks, and AdamW for all the other weights, at these rates."""
    matrices = {weight for weight in model.blocks.parameters() if weight.ndim == 2}
    muon_weights = [weight for weight in model.parameters() if weight in matrices]
    adamw_weights = [weight for weight in model.parameters() if weight not in matrices]
    return [torch.optim.Muon(muon_weights, lr=muon), torch.optim.AdamW(adamw_weights, lr=adamw)]


def load_sequences() -> Tensor:
    """Python's standard library, cut into shuffled rows of a context and the byte after it."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = b"".join(path.read_bytes() for path in paths)
    tokens = torch.frombuffer(bytearray(source), dtype=torch.uint8)
    sequences = tokens.unfold(0, size=CONTEXT + 1, step=CONTEXT + 1).long()
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    return sequences[order].to(DEVICE)


def held_out_loss(model: Gpt, sequences: Tensor) -> float:
    with torch.no_grad():
        return float(model(sequences[:HELD_OUT_SEQUENCES]))
