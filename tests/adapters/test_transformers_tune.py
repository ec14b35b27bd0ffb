"""`paceline.transformers.tune`. The peer of each tuned run is an untuned one with the same plan."""

import math

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    TrainerCallback,
)
from transformers_tune_support import QUIET, Model, build, outcome, rows
from trials_support import examples, seed
from trl import SFTConfig, SFTTrainer
from tune_contract import GUARD, WARNINGS_AS_ERRORS, Job, TorchTuneContract, failing_once

from paceline.transformers import Scheduler, tune

pytestmark = pytest.mark.filterwarnings(WARNINGS_AS_ERRORS)


class Average(TrainerCallback):
    def __init__(self):
        self.mean, self.updates = 0, 0

    def on_step_end(self, args, state, control, model, **kwargs):
        self.mean = 0.9 * self.mean + 0.1 * next(model.parameters()).sum().item()
        self.updates += 1


def own_optimizer(model):
    first, *rest = model.parameters()
    optimizer = torch.optim.AdamW([{"params": [first], "lr": 0.04}, {"params": rest}], lr=0.01)
    return {"optimizers": (optimizer, None)}


SET_UPS = {
    "accumulation, warm-up and bf16": {
        "gradient_accumulation_steps": 2,
        "warmup_steps": 10,
        "bf16": True,
    },
    "its own optimizer": {"trainer": own_optimizer, "held_out": 0},
    "model_init": {"trainer": lambda _: {"model": None, "model_init": lambda: Model()}},
}


class TransformersJob(Job):
    Scheduler = Scheduler

    def __init__(self, folder, **options):
        self.trainer = build(folder, **options)

    def tune(self, **options):
        return tune(self.trainer, start=0.01, **options)

    def train(self, *callbacks):
        for callback in callbacks:
            self.trainer.add_callback(callback)
        result = outcome(self.trainer)
        averages = [callback for callback in self.callbacks() if isinstance(callback, Average)]
        return result, [vars(average) for average in averages]

    def set_rate(self, rate):
        self.trainer.args.learning_rate = rate

    def callbacks(self):
        return list(self.trainer.callback_handler.callbacks)


class TestTransformers(TorchTuneContract):
    framework = "transformers"

    @pytest.fixture(params=SET_UPS.values(), ids=SET_UPS)
    def set_up(self, request):
        return request.param

    def job(self, folder, set_up=None):
        return TransformersJob(folder, **set_up or {})

    def busy_job(self, folder, **options):
        callbacks = [Scheduler(rules=GUARD, **options), EarlyStoppingCallback(1), Average()]
        job = TransformersJob(
            folder,
            trainer=lambda _: {"callbacks": callbacks},
            report_to="tensorboard",
            logging_steps=2,
            eval_strategy="steps",
            eval_steps=4,
            eval_on_start=True,
            save_strategy="steps",
            save_steps=4,
            save_total_limit=1,
            load_best_model_at_end=True,
            warmup_steps=4,
        )
        seed()  # The first import of TensorBoard draws.
        return job

    def saving_job(self, folder):
        options = {"save_strategy": "steps", "save_steps": 10, "save_total_limit": 3}
        return TransformersJob(folder, max_steps=30, **options)

    def failing_job(self, folder, error, in_training):
        fail = failing_once(error, in_training, at_call=12 if in_training else 3)
        return TransformersJob(folder, model=lambda: Model(fail), trainer=own_optimizer)


def test_a_trial_is_judged_on_a_small_part_from_all_over_the_held_out_data(tmp_path):
    seen = []

    def note(model, labels):
        seen.extend([] if model.training else labels.tolist())

    trainer = build(tmp_path, lambda: Model(note), held_out=6400)
    tuning = tune(trainer, start=1e-12)  # So the first trial leaves the weights as they are.
    assert seen[:64] == examples(6400, 1)[1][::100].tolist()
    assert len(seen) == 64 * len(tuning.trials)


def test_another_metric_is_judged_in_its_own_direction(tmp_path):
    def accuracy(given):
        return {"accuracy": (abs(given.predictions - given.label_ids) < 0.7).mean()}

    trainer = build(tmp_path, trainer=lambda _: {"compute_metrics": accuracy}, max_steps=150)
    tuning = tune(trainer, start=0.03, metric="eval_accuracy")
    best = max(tuning.trials, key=lambda trial: trial.score)
    assert 0.3 < best.score <= 1 and abs(math.log(tuning.rate / best.rate)) < 2
    with pytest.raises(ValueError, match=r"no 'eval_f1'. It gave: .*eval_accuracy"):
        tune(trainer, metric="eval_f1")


@pytest.mark.parametrize("streams", [False, True])
def test_sft_with_lora(streams, tmp_path):
    def sft():
        seed()
        words = ["<eos>", *"abcdefg"]
        inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<eos>"))
        inner.pre_tokenizer = pre_tokenizers.Whitespace()
        texts = [" ".join(words[1 + (i + j) % 7] for j in range(6)) + " " for i in range(40)]
        data = Dataset.from_dict({"text": texts})
        data = data.to_iterable_dataset() if streams else data
        config = GPT2Config(vocab_size=8, n_positions=16, n_embd=16, n_layer=1, n_head=1)
        options = {"max_steps": 60, "neftune_noise_alpha": 5, "bf16": False, **QUIET}
        return SFTTrainer(
            GPT2LMHeadModel(config),
            SFTConfig(str(tmp_path), **options),
            train_dataset=data,
            eval_dataset=data,
            processing_class=PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>"),
            peft_config=LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True),
        )

    trainer = sft()
    trainer.args.learning_rate = rate = tune(trainer, start=0.03).rate
    tuned = outcome(trainer)
    (peer := sft()).args.learning_rate = rate
    assert tuned == outcome(peer) and "num_tokens" in str(tuned[1])


def test_what_cannot_be_put_back_is_refused(tmp_path):
    with pytest.raises(TypeError, match="must be a Trainer, got Model"):
        tune(Model())
    trainer = build(tmp_path, optim="apollo_adamw_layerwise", optim_target_modules=["network"])
    with pytest.raises(ValueError, match="apollo_adamw_layerwise' changes the model"):
        tune(trainer)
    (trainer := build(tmp_path)).train_dataset = iter(rows(9, 0))
    with pytest.raises(ValueError, match="train_dataset is an iterator"):
        tune(trainer)
    with pytest.raises(ValueError, match="is too small"):
        tune(build(tmp_path, max_steps=9))


@pytest.mark.parametrize("warmup", [0, 1, 0.5, 200])
def test_the_tuned_plan_replaces_the_arguments_rate_and_warm_up_silently(warmup, tmp_path):
    trainer = build(tmp_path, learning_rate=0.003, warmup_steps=warmup, logging_steps=1)
    tuning = tune(trainer)
    trainer.add_callback(Scheduler(tuning.plan))
    trainer.train()
    rates = [row["learning_rate"] for row in trainer.state.log_history if "loss" in row]
    assert max(rates) == rates[4] == pytest.approx(tuning.rate)


def test_another_plan_still_warns_after_tuning(tmp_path):
    trainer = build(tmp_path, learning_rate=0.003)
    trainer.add_callback(Scheduler(tune(trainer).rate / 2))
    with pytest.warns(UserWarning, match=r"learning_rate=0\.003 has no effect"):
        trainer.train()
