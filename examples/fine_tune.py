"""LoRA on a small pretrained model, under TRL's SFTTrainer, in a run that survives a blow-up.

The trainer's arguments are what they would be without paceline, which adds one callback. The model
learns to write docstrings, from those of Python's standard library. `Sabotage` is only there to
cause the blow-up, so leave it out of your copy.

It needs trl and peft.

Usage: python examples/fine_tune.py [MODEL] [FOLDER]
"""

import ast
import sys
import sysconfig
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from trl import SFTConfig, SFTTrainer

from paceline.transformers import Scheduler

SABOTAGE_STEP = 85


class Sabotage(TrainerCallback):
    """Replaces the LoRA weights with noise in mid-run, as one very bad update would."""

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if state.global_step != SABOTAGE_STEP:
            return
        model: torch.nn.Module = kwargs["model"]
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data.normal_()


def docstrings() -> Dataset:
    """The name and the first docstring line of every documented function in the library."""
    texts = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        tree = ast.parse(path.read_bytes())
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        for function in functions:
            docstring = ast.get_docstring(function)
            if docstring:
                first_line = docstring.splitlines()[0]
                texts.append(f"def {function.name}: {first_line}")
    return Dataset.from_dict({"text": texts})


def main(model: str = "distilbert/distilgpt2", folder: str = "fine-tuned") -> None:
    data = docstrings().train_test_split(test_size=64, seed=0)
    arguments = SFTConfig(
        folder,
        max_steps=160,
        per_device_train_batch_size=4,
        max_length=32,
        learning_rate=1e-3,
        lr_scheduler_type="cosine",
        warmup_steps=10,
        logging_steps=10,
        save_steps=40,
        save_total_limit=1,
        bf16=torch.cuda.is_available(),
        report_to="none",  # Or "tensorboard", "wandb" or "mlflow", which show the rollback too.
    )
    trainer = SFTTrainer(
        model,
        arguments,
        train_dataset=data["train"],
        eval_dataset=data["test"],
        peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Scheduler(rules="Rule(Divergence(), Rollback())"), Sabotage()],
    )
    loss_before = trainer.evaluate()["eval_loss"]
    trainer.train()
    loss_after = trainer.evaluate()["eval_loss"]
    print(f"held-out loss {loss_before:.3f} before, and {loss_after:.3f} after")


if __name__ == "__main__":
    main(*sys.argv[1:])
