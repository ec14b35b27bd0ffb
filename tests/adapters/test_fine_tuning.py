"""Real runs of TRL, peft and sentence-transformers, on tiny models that are built from a config."""

import contextlib
import math
import random
import re
import runpy
import string

import huggingface_hub
import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from peft.optimizers import create_loraplus_optimizer
from pytest import approx
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer import losses
from support import ROOT
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    BertConfig,
    BertModel,
    LlamaConfig,
    PreTrainedTokenizerFast,
    TrainerCallback,
    set_seed,
)

import paceline as pace
import paceline.torch
from paceline.transformers import Scheduler

pytestmark = pytest.mark.filterwarnings("error::UserWarning:paceline")

GUARD = "Rule(Divergence(), Rollback())"
G = f"Controller(linear(lr, 0, total), {GUARD})"
LETTERS = "abcdefgh"
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "pad_token_id": 0}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def saved(folder, letters, make_model):
    vocabulary = {token: i for i, token in enumerate(["<pad>", "<eos>", *letters])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=letters[-1]))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    tokenizer.decoder = decoders.Fuse()
    special = {"pad_token": "<pad>", "eos_token": "<eos>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    set_seed(0)
    make_model(len(vocabulary)).save_pretrained(folder)
    return str(folder)


def llama(vocabulary):
    config = LlamaConfig(vocab_size=vocabulary, eos_token_id=1, initializer_range=0.3, **SIZES)
    return AutoModelForCausalLM.from_config(config)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("decoder"), LETTERS, llama)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    return saved(folder, LETTERS, lambda size: BertModel(BertConfig(vocab_size=size, **SIZES)))


def lora():
    return LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")


def arguments(kind, folder, **options):
    set_seed(0)
    usual = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    usual |= {"disable_tqdm": True, "logging_steps": 5, "per_device_train_batch_size": 8}
    return kind(output_dir=str(folder), **usual | options)


class Ruins(TrainerCallback):
    """Spoils the trained weights before one update."""

    def __init__(self, update, spoil=lambda weight: weight.fill_(math.nan)):
        self.update, self.spoil = update, spoil

    def on_step_begin(self, args, state, control, model, **kwargs):
        if state.global_step + 1 == self.update:
            for weight in model.parameters():
                if weight.requires_grad:
                    self.spoil(weight.data)


def logged(trainer, name):
    return {row["step"]: row[name] for row in trainer.state.log_history if name in row}


def decisions(callback):
    return [(e.kind, e.metric) for e in callback.controller.events if e.kind != "nonfinite"]


def run_and_resume(build, checkpoint, is_exact=True):
    """`build` gives a new Scheduler and its trainer. The resumed run must end as the first does."""
    (callback, trainer), (other, resumed) = build(), build()
    trainer.train()
    resumed.train(resume_from_checkpoint=f"{trainer.args.output_dir}/checkpoint-{checkpoint}")
    assert logged(resumed, "learning_rate") == logged(trainer, "learning_rate")
    assert repr(other.controller.events) == repr(callback.controller.events)
    if is_exact:
        torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict())
    return callback, trainer


def sft(model, folder, callbacks, optimizers=(None, None), **options):
    data = Dataset.from_dict({"text": [(LETTERS * 2)[i % 8 :][:8] for i in range(64)]})
    settings = arguments(trl.SFTConfig, folder, **options)
    adapter = lora() if isinstance(model, str) else None
    extras = {"peft_config": adapter, "callbacks": callbacks, "optimizers": optimizers}
    return trl.SFTTrainer(model, settings, train_dataset=data, **extras)


def test_lora_under_sft_survives_a_blow_up_on_the_trainers_schedule(decoder, tmp_path):
    options = {"max_steps": 60, "save_steps": 20, "learning_rate": 0.02, "warmup_steps": 0.1}
    options["lr_scheduler_type"] = "cosine"

    def build():
        callback = Scheduler(rules=GUARD, snapshots=pace.Snapshots(every=10))
        return callback, sft(decoder, tmp_path, [callback, Ruins(27)], **options)

    callback, trainer = run_and_resume(build, 40)
    (alone := sft(decoder, tmp_path, [], **options)).train()
    assert decisions(callback) == [("rollback", "loss")]
    assert logged(trainer, "learning_rate") == approx(logged(alone, "learning_rate"))
    assert logged(trainer, "loss")[25] == approx(logged(alone, "loss")[25])
    assert logged(trainer, "loss")[60] < logged(alone, "loss")[20]
    # The decision rides on the next row, and every row keeps TRL's own metrics.
    assert logged(trainer, "paceline/rollback_back_to") == {35: 20}
    assert len(trainer.state.log_history) == len(alone.state.log_history)
    assert logged(trainer, "mean_token_accuracy").keys() == logged(alone, "loss").keys()


def test_a_snapshot_of_lora_leaves_the_frozen_model_out(decoder, tmp_path):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(decoder), lora())
    trained = sum(each.nbytes for each in model.parameters() if each.requires_grad)
    each_snapshot = 3 * trained + 1000  # With Adam's moments.
    callback = Scheduler(rules=GUARD, snapshots=pace.Snapshots(2, max_bytes=2 * each_snapshot))
    assert sum(each.nbytes for each in model.parameters()) > 2 * trained + 1000
    sft(model, tmp_path, [callback], max_steps=1, save_strategy="no").train()


@pytest.mark.parametrize("plan", ["auto(total)", "cosine(0.001, 0, total)"])
def test_sft_configs_default_rate_draws_no_warning(plan, decoder, tmp_path, recwarn):
    sft(decoder, tmp_path, [Scheduler(plan)], max_steps=20, save_strategy="no").train()
    assert [str(each.message) for each in recwarn if "learning_rate" in str(each.message)] == []


def lora_plus(decoder):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(decoder), lora())
    return model, create_loraplus_optimizer(model, torch.optim.AdamW, lr=2e-4, loraplus_lr_ratio=16)


class GroupRates(TrainerCallback):
    def __init__(self):
        self.rates = []

    def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
        self.rates += [group["lr"] for group in optimizer.param_groups]


def test_lora_plus_keeps_each_groups_rate_or_is_refused(decoder, tmp_path):
    def rates(*callbacks, resume=None, **options):
        (model, optimizer), seen = lora_plus(decoder), GroupRates()
        options = {"max_steps": 4, "save_steps": 2, "lr_scheduler_type": "cosine"} | options
        sft(model, tmp_path, [*callbacks, seen], (optimizer, None), **options).train(resume)
        return seen.rates

    alone = rates()
    assert alone[:4] == approx([2e-4, 1e-6, 3.2e-3, 3.2e-3])
    assert rates(Scheduler("cosine(lr, 0, total)")) == approx(alone)
    assert rates(Scheduler(rules=GUARD)) == approx(alone)
    assert rates(Scheduler(rules=GUARD), resume=f"{tmp_path}/checkpoint-2") == approx(alone[8:])
    floor = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-5}}
    assert rates(Scheduler(rules=GUARD), **floor) == approx(rates(**floor))
    for options in {}, {"learning_rate": 2e-4}:
        with pytest.raises(ValueError, match=r"would train at 1.25e-05. Write `lr`"):
            rates(Scheduler("cosine(2e-4, 0, total)"), **options)


def test_lora_plus_in_a_loop_of_ones_own(decoder):
    _, optimizer = lora_plus(decoder)
    with pytest.raises(ValueError, match=r"would train at 1.25e-05. Write `lr`"):
        paceline.torch.Scheduler(optimizer, "cosine(2e-4, 0, total)", total=10)
    scheduler = paceline.torch.Scheduler(optimizer, "cosine(lr, 0, total)", total=10)
    assert scheduler.get_last_lr() == approx([2e-4, 1e-6, 3.2e-3, 3.2e-3])


def test_dpo_learns_its_preference_through_a_blow_up(decoder, tmp_path):
    rows = [{"prompt": a + b, "chosen": "aaa", "rejected": "bbb"} for a in "cdef" for b in LETTERS]

    def build():
        rules = [GUARD, "Rule(Patience(3), Cut(0.5), metric='rewards/accuracies')"]
        callback = Scheduler(rules=rules, snapshots=pace.Snapshots(every=10))
        settings = arguments(
            trl.DPOConfig, tmp_path, max_steps=50, save_steps=20, learning_rate=0.01
        )
        extras = {"peft_config": lora(), "callbacks": [callback, Ruins(25)]}
        data = Dataset.from_list(rows)
        return callback, trl.DPOTrainer(decoder, args=settings, train_dataset=data, **extras)

    callback, trainer = run_and_resume(build, 40)
    assert set(decisions(callback)) == {("rollback", "loss"), ("cut", "rewards/accuracies")}
    assert logged(trainer, "rewards/accuracies")[50] == 1
    assert logged(trainer, "loss")[50] < math.log(2) / 2


def share_of_a(completions, **_):
    return [each.count("a") / 4 for each in completions]


def grpo(model, folder, callbacks, **options):
    options |= {"num_generations": 8, "max_completion_length": 4, "per_device_train_batch_size": 32}
    settings = arguments(trl.GRPOConfig, folder, learning_rate=0.01, logging_steps=1, **options)
    data = Dataset.from_dict({"prompt": [a + b for a in LETTERS for b in LETTERS]})
    extras = {"peft_config": lora(), "callbacks": callbacks}
    return trl.GRPOTrainer(model, share_of_a, settings, train_dataset=data, **extras)


def test_grpo_gets_its_reward_back_and_its_loss_fires_nothing(decoder, tmp_path):
    """The loss of GRPO is noise round 0, before the collapse and after it."""

    def build():
        on_reward = "Rule(Divergence(), Rollback(), metric='reward')"
        callback = Scheduler(G, rules=on_reward, snapshots=pace.Snapshots(12, every=10))
        collapse = Ruins(66, lambda weight: weight.normal_(std=3))
        return callback, grpo(
            decoder, tmp_path, [callback, collapse], max_steps=120, save_steps=112
        )

    # Even alone, a resumed GRPOTrainer draws other completions.
    callback, trainer = run_and_resume(build, 112, is_exact=False)
    rewards = logged(trainer, "reward")
    assert decisions(callback) == [("rollback", "reward")]
    assert 50 <= next(iter(logged(trainer, "paceline/rollback_back_to").values())) < 66
    assert rewards[120] > 0.8 * rewards[65] > 2 * rewards[66]


@pytest.mark.parametrize(("action", "steps"), [("rollback", 5), ("stop", 3)])
def test_grpo_never_samples_from_nan_weights(action, steps, decoder, tmp_path):
    class RuinsAnUpdate(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **kwargs):
            if state.global_step == 2:
                next(each for each in model.parameters() if each.requires_grad).data.fill_(math.nan)

    callback = Scheduler(rules=f"Rule(Divergence(), {action.title()}(), metric='reward')")
    trainer = grpo(decoder, tmp_path, [callback, RuinsAnUpdate()], max_steps=5)
    warning = pytest.warns(UserWarning, match="The run ends at step 3 with NaN weights")
    with warning if action == "stop" else contextlib.nullcontext():
        trainer.train()
    assert (decisions(callback), trainer.state.global_step) == ([(action, "weights")], steps)


def embedding_trainer(model, folder, callbacks, **options):
    """Two data sets, whose losses differ in size. Texts are alike if they share their letters."""
    draw = random.Random(0)

    def pairs(count, share_alike):
        for _ in range(count):
            first, other = (draw.choices(LETTERS, k=4) for _ in range(2))
            second = first[1:] if (alike := draw.random() < share_alike) else other
            yield {"a": "".join(first), "b": "".join(second), "label": float(alike)}

    def sets(count):
        ranked = Dataset.from_list([*pairs(count, 1)]).remove_columns("label")
        return {"ranked": ranked, "scored": Dataset.from_list([*pairs(count, 0.5)])}

    settings = arguments(SentenceTransformerTrainingArguments, folder, **options)
    model = SentenceTransformer(model, device="cpu", local_files_only=True)
    both = {
        "ranked": losses.MultipleNegativesRankingLoss(model),
        "scored": losses.CosineSimilarityLoss(model),
    }
    data = {"train_dataset": sets(400), "eval_dataset": sets(64)}
    return SentenceTransformerTrainer(model, settings, loss=both, callbacks=callbacks, **data)


def held_out(trainer):
    metrics = trainer.evaluate()
    return metrics["eval_ranked_loss"], metrics["eval_scored_loss"]


def test_two_losses_are_no_blow_up_and_a_real_one_is_survived(encoder, tmp_path):
    def build():
        callback = Scheduler(rules=GUARD)
        options = {"num_train_epochs": 2, "save_steps": 170, "learning_rate": 3e-3}
        return callback, embedding_trainer(encoder, tmp_path, [callback, Ruins(150)], **options)

    before = held_out(build()[1])
    callback, trainer = run_and_resume(build, 170)
    assert decisions(callback) == [("rollback", "loss")]
    assert logged(trainer, "paceline/rollback_back_to") == {155: 125}
    assert all(new < old for new, old in zip(held_out(trainer), before, strict=True))


def test_under_auto_two_losses_leave_the_model_no_worse(encoder, tmp_path):
    def build():
        callback, options = Scheduler("auto(total)"), {"num_train_epochs": 2, "save_steps": 170}
        return callback, embedding_trainer(encoder, tmp_path, [callback], **options)

    before = held_out(build()[1])
    with pytest.warns(UserWarning, match="did not fall.*goes on at the optimizer's own rate"):
        _, trainer = run_and_resume(build, 170)
    assert all(new <= old for new, old in zip(held_out(trainer), before, strict=True))


def test_the_example_survives_its_blow_up(tmp_path, capsys):
    example = runpy.run_path(str(ROOT / "examples" / "fine_tune.py"))
    texts = [each.ljust(32)[:32] for each in example["docstrings"]()["text"][:]]
    tokens = torch.tensor([[2 + string.printable.find(c) for c in text] for text in texts])

    def pretrained(vocabulary):
        """A little, so that it has something to lose."""
        optimizer = torch.optim.Adam((model := llama(vocabulary)).parameters(), lr=0.03)
        for batch in tokens[torch.randperm(len(tokens))].chunk(100):
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimizer.step()
        return model

    example["main"](saved(tmp_path / "model", string.printable, pretrained), str(tmp_path))
    printed = capsys.readouterr().out
    before, after = re.search(r"held-out loss (\S+) before, and (\S+) after", printed).groups()
    assert re.search("'paceline/rollback_back_to': '(60|80)'", printed)  # It is scrambled at 85.
    assert float(after) < float(before)
