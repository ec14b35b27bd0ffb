"""LoRA on a small pretrained model, under TRL's SFTTrainer, with a blow-up survived.

The trainer's arguments are what they would be without paceline, which adds one callback. The model
learns to write docstrings, from those of Python's own library. `Sabotage` is only there to give the
run something to survive: leave it out of your copy.

Usage: python examples/fine_tune.py [MODEL] [FOLDER]      It needs trl and peft.
"""

import ast
import sys
import sysconfig
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

from paceline.transformers import Scheduler


class Sabotage(TrainerCallback):
    """Scrambles the adapter in mid-run, as one very bad update would."""

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == 85:
            for weight in kwargs["model"].parameters():
                if weight.requires_grad:
                    weight.data.normal_()


def docstrings() -> Dataset:
    texts = [
        f"def {node.name}: {docstring.splitlines()[0]}"
        for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node))
    ]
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
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    print(f"held-out loss {before:.3f} before, and {after:.3f} after")


if __name__ == "__main__":
    main(*sys.argv[1:])
