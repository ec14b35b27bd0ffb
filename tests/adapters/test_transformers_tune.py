"""`paceline.transformers.tune`. The peer of each tuned run is an untuned one with the same plan."""

import gc
import math
import re

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from ranks import agreed_by
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    TrainerCallback,
)
from transformers_tune_support import QUIET, Model, build, outcome, rows
from trials_support import examples, files_in, seed
from trl import SFTConfig, SFTTrainer

from paceline.transformers import Scheduler, tune

pytestmark = pytest.mark.filterwarnings("error:(tune. the trials|A rule|Something|learning_rate=)")


@pytest.fixture(autouse=True)
def quick_collections():
    """A trainer collects garbage each time that it starts, which is slow among so many modules."""
    gc.freeze()
    yield
    gc.unfreeze()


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


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 2, "warmup_steps": 10, "bf16": True},
        {"trainer": own_optimizer, "held_out": 0},
        {"trainer": lambda _: {"model": None, "model_init": lambda: Model()}},
    ],
    ids=["accumulation, warm-up and bf16", "its own optimizer", "model_init"],
)
def test_the_run_that_follows_equals_an_untuned_one(options, tmp_path, capsys):
    trainer = build(tmp_path, **options)
    tuning = tune(trainer, start=0.01)
    assert not re.search("paceline|loss", capsys.readouterr().out)
    trainer.add_callback(Scheduler(tuning.plan))
    tuned = outcome(trainer)
    (peer := build(tmp_path, **options)).add_callback(Scheduler(tuning.plan))
    assert tuned == outcome(peer)
    assert 0.003 < tuning.rate < 1 and 0.3 < tuning.cost <= 1


def test_callbacks_loggers_checkpoints_and_a_control_file_see_only_the_run(tmp_path):
    def busy(name):
        (folder := tmp_path / name).mkdir()
        (folder / "orders").write_text("scale: 0.5\n")
        rules = "Rule(Divergence(), Rollback())"
        own = Scheduler(rules=rules, control_file=folder / "orders", on_event=events.append)
        callbacks = [own, EarlyStoppingCallback(1), Average()]
        every = {"eval_strategy": "steps", "save_strategy": "steps", "report_to": "tensorboard"}
        every |= {"eval_steps": 4, "save_steps": 4, "logging_steps": 2, "save_total_limit": 1}
        every |= {"load_best_model_at_end": True, "eval_on_start": True, "warmup_steps": 4}
        trainer = build(folder, trainer=lambda _: {"callbacks": callbacks}, **every)
        seed()  # The first import of TensorBoard draws.
        return trainer, callbacks[-1]

    events = []
    trainer, average = busy("tuned")
    before = files_in(tmp_path), list(trainer.callback_handler.callbacks)
    trainer.args.learning_rate = rate = tune(trainer, start=0.01).rate
    assert (files_in(tmp_path), trainer.callback_handler.callbacks, events) == (*before, [])
    tuned = outcome(trainer), vars(average)
    peer, average = busy("peer")
    peer.args.learning_rate = rate
    assert tuned == (outcome(peer), vars(average))
    assert [event.kind for event in events] == ["scale", "scale"]


@pytest.mark.parametrize(("error", "in_training"), [(KeyError, False), (KeyboardInterrupt, True)])
def test_an_error_or_ctrl_c_leaves_the_trainer_as_it_was(error, in_training, tmp_path):
    calls = []

    def fail(model, labels):
        calls.extend([1] * (model.training == in_training))
        if len(calls) == (12 if in_training else 3):
            calls.append(1)
            raise error

    trainer = build(tmp_path, lambda: Model(fail), own_optimizer)
    with pytest.raises(error):
        tune(trainer)
    assert outcome(trainer) == outcome(build(tmp_path, trainer=own_optimizer))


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
    assert 0.3 < best.score <= 1 and abs(math.log(tuning.rate / best.rate)) < 1.5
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


def test_two_ranks_agree_and_only_the_first_shows_a_bar(tmp_path):
    is_equal, rate, trials = agreed_by("tune_trainers.py", tmp_path, "transformers")
    assert is_equal and 0.003 < rate < 1 and len(trials) > 3
    assert ["Tuning" in (tmp_path / f"{rank}.log").read_text() for rank in (0, 1)] == [True, False]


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


def test_a_second_scheduler_beside_a_guard_is_refused(tmp_path):
    trainer = build(tmp_path)
    trainer.add_callback(Scheduler(rules="Rule(Divergence(), Rollback())"))
    trainer.add_callback(Scheduler(0.1))
    with pytest.raises(ValueError, match=r"more than one.*Scheduler\(plan, rules="):
        trainer.train()
