"""A tiny GPT on Python's own sources: Muon and AdamW, a plan in tokens, a deadline and a branch.

The main run holds its rate for as long as it likes. Halfway, it asks what a cooldown would give: a
forecast answers from the losses so far, and a branch measures it, and leaves the run as it was.

Usage: python examples/language_model.py [FOLDER]
"""

import logging
import sys
import sysconfig
from pathlib import Path

import torch
from torch import Tensor, nn

import paceline as pace
from paceline.torch import Scheduler

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CONTEXT, WIDTH, TOKENS = 64, 64, 500_000
COOLDOWN = TOKENS // 10
BATCH_SIZE = pace.linear(8, 32, TOKENS / 2)  # A schedule can drive other things than a rate.

# Steps are tokens here. `lr` is AdamW's own rate in the plan, and Muon's in Muon's schedule.
PLAN = """Controller(
    wsd(lr, total, warmup=0.02 * total, decay=0.2 * total),
    Rule(Divergence(), Rollback()),
)"""
MUONS_SCHEDULE = "wsd(lr, total, warmup=0, decay=0.3 * total, shape='sqrt')"


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        options = {"batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, "gelu", **options) for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, text.device)
        x = self.tokens(text[:, :-1]) + self.places.weight
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten())


class Job:
    def __init__(self, text: Tensor, deadline: pace.Deadline) -> None:
        torch.manual_seed(0)
        self.text, self.model = text, Gpt().to(DEVICE)
        matrices = {weight for weight in self.model.blocks.parameters() if weight.ndim == 2}
        weights = list(self.model.parameters())
        self.optimizers: list[torch.optim.Optimizer] = [
            torch.optim.Muon([weight for weight in weights if weight in matrices], lr=0.02),
            torch.optim.AdamW([weight for weight in weights if weight not in matrices], lr=0.01),
        ]
        self.scheduler = Scheduler(
            self.optimizers,
            PLAN,
            total=TOKENS,
            schedules={0: MUONS_SCHEDULE},  # Groups are counted across the optimizers.
            deadline=deadline,
            model=self.model,
        )

    @property
    def tokens(self) -> int:
        return self.scheduler.controller.step

    def train(self, until: float = TOKENS) -> None:
        while self.tokens < until and not self.scheduler.stopped:
            size = round(BATCH_SIZE(self.tokens))
            loss = self.model(self.text[torch.randint(100, len(self.text), (size,))])
            self.model.zero_grad()
            loss.backward()
            for optimizer in self.optimizers:
                optimizer.step()
            self.scheduler.step(loss, by=size * CONTEXT)

    def held_out_loss(self) -> float:
        with torch.no_grad():
            return float(self.model(self.text[:100]))  # These are never trained on.

    def report(self, name: str) -> None:
        print(f"{name}: held-out loss {self.held_out_loss():.3f} after {self.tokens:,} tokens")


def pythons_sources() -> Tensor:
    """In shuffled pieces, each a context and the byte that follows it."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)
    pieces = text.unfold(0, CONTEXT + 1, CONTEXT + 1).long()
    order = torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))
    return pieces[order].to(DEVICE)


def main(folder: str = ".") -> None:
    logging.basicConfig(format="%(message)s", level=logging.INFO)
    # Make it first thing, with a little less than the job's limit. On a machine too slow to finish
    # the plan, the run then still cools down, and stops in time.
    deadline = pace.Deadline(15 * 60)
    job, rates, losses = Job(pythons_sources(), deadline), {0: 0.0}, {}
    plan = job.scheduler.controller
    for until in range(TOKENS // 50, TOKENS // 2 + 1, TOKENS // 50):
        job.train(until)
        rates[plan.updates], losses[plan.updates] = plan.rate, job.held_out_loss()
    job.report("Halfway")

    # A forecast counts updates, not tokens.
    end = plan.updates + round(COOLDOWN / (BATCH_SIZE(job.tokens) * CONTEXT))
    used, cooled = pace.piecewise(rates.items()), pace.piecewise([*rates.items(), (end, 0)])
    told = pace.forecast(list(losses), list(losses.values()), used, cooled, total=end)
    print(f"The forecast of a cooldown: {told.loss:.3f}, from {told.low:.3f} to {told.high:.3f}")

    with job.scheduler.branch(pace.Anneal(COOLDOWN)):
        job.train()
        job.report("Cooled down from halfway")
        torch.save(job.model.state_dict(), Path(folder) / "cooled.pt")

    job.train()
    job.report("The main run")


if __name__ == "__main__":
    main(*sys.argv[1:])
