"""`Scheduler(rules=...)` beside the schedule that the same trainer runs alone."""

import itertools
import re

import pytest
import torch
import transformers
from pytest import approx
from transformers import SchedulerType, TrainingArguments, get_scheduler
from transformers_support import Probe, build, train

import paceline as pace
from paceline.transformers import Scheduler
from paceline.transformers._own_schedule import own_schedule

pytestmark = pytest.mark.filterwarnings("error::UserWarning:paceline")

GUARD = "Rule(Divergence(), Rollback())"
SHAPES = ["linear", "cosine", "1-sqrt"]
# The first options of each kind also go through a whole trainer.
OPTIONS = {
    "constant": [{}],
    "constant_with_warmup": [{}],
    "linear": [{}],
    "cosine": [{"num_cycles": 1.5}, {}, {"num_cycles": 0.3}, {"num_cycles": 0}],
    "cosine_with_restarts": [{"num_cycles": 3}, {}, {"num_cycles": 7}, {"num_cycles": 2.5}],
    "polynomial": [{"power": 2, "lr_end": 0.01}, {}, {"power": 0.5, "lr_end": 0}],
    "inverse_sqrt": [{}, {"timescale": 7}, {"timescale": None}],
    "cosine_with_min_lr": [{"min_lr": 0.05}, {"min_lr_rate": 0.2, "num_cycles": 2}],
    "cosine_warmup_with_min_lr": [
        {"min_lr_rate": 0.1},
        {"min_lr": 0.05, "warmup_lr_rate": 0.3},
        {"min_lr": 0, "warmup_lr_rate": 0, "num_cycles": 1},
    ],
    "warmup_stable_decay": [
        {"num_decay_steps": 5},
        {"num_decay_steps": 0},
        {"num_decay_steps": 9, "num_cycles": 1.5},
        {"num_decay_steps": 3, "num_stable_steps": 2, "min_lr_ratio": 0.1},
        *(
            {"num_decay_steps": 8, "warmup_type": up, "decay_type": down, "min_lr_ratio": 0.25}
            for up, down in itertools.product(SHAPES, SHAPES)
        ),
    ],
}


def test_every_kind_is_covered():
    others = {each.value for each in SchedulerType} - OPTIONS.keys()
    assert others <= {"reduce_lr_on_plateau", "greedy"}


@pytest.mark.filterwarnings("ignore:Both num_training_steps")
@pytest.mark.parametrize("kind", OPTIONS)
def test_the_plan_has_the_trainers_rate_at_every_step(kind, tmp_path):
    args = TrainingArguments(str(tmp_path), lr_scheduler_type=kind, use_cpu=True)
    lengths = [(1, 0), (2, 1), (12, 0), (12, 1), (12, 11), (12, 12), (12, 30), (54, 5), (1200, 36)]
    for options, (total, warmup) in itertools.product(OPTIONS[kind], lengths):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
        if kind == "polynomial" and warmup == total:
            continue  # transformers divides by zero at the last update.
        args.lr_scheduler_kwargs = options
        theirs = get_scheduler(kind, optimizer, warmup, total, options)
        text = own_schedule(args, theirs, total, warmup)
        ours = pace.parse(text, lr=0.5, total=total, warmup=warmup)(range(total))
        expected = [0.5 * theirs.lr_lambdas[0](step) for step in range(total)]
        assert ours.tolist() == approx(expected, abs=1e-12), (options, total, warmup)


@pytest.mark.parametrize("warmup", [0, 0.25, 30])
@pytest.mark.parametrize("kind", OPTIONS)
def test_a_trainer_keeps_its_schedule_across_a_resume(kind, warmup, tmp_path):
    options = {"lr_scheduler_type": kind, "lr_scheduler_kwargs": OPTIONS[kind][0]}
    options |= {"warmup_steps": warmup, "learning_rate": 0.5}
    alone, _ = train(None, [1] * 13, tmp_path, **options)
    options |= {"save_strategy": "steps", "save_steps": 7}
    rates, _ = train(Scheduler(rules=GUARD), [1] * 13, tmp_path, **options)
    rest, _ = train(
        Scheduler(rules=GUARD), [1] * 13, tmp_path, f"{tmp_path}/checkpoint-7", **options
    )
    assert rates == approx(alone, abs=1e-9)
    assert rest == rates[7:]


def test_rules_may_join_or_leave_a_run_at_a_checkpoint(tmp_path):
    options = {"warmup_steps": 3, "learning_rate": 0.5, "save_strategy": "steps", "save_steps": 5}
    alone, _ = train(None, [1] * 12, tmp_path, **options)
    with pytest.warns(UserWarning, match="holds no paceline state"):
        joined, _ = train(
            Scheduler(rules=GUARD), [1] * 12, tmp_path, f"{tmp_path}/checkpoint-5", **options
        )
    left, _ = train(None, [1] * 12, tmp_path, f"{tmp_path}/checkpoint-10", **options)
    assert (joined, left) == (approx(alone[5:]), approx(alone[10:]))


def shown_plan(trainer, match):
    with pytest.raises(ValueError, match=match) as refusal:
        trainer.train()
    assert trainer.state.global_step == 0
    return re.search(r'Scheduler\("(.*)", rules=', str(refusal.value))[1]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"patience": 1, "factor": 0.5, "cooldown": 2, "min_lr": 0.05},
        {"patience": 0, "factor": 0.9, "threshold": 0.3, "threshold_mode": "abs"},
        {"patience": 2, "factor": 0.5, "threshold": 0.1, "mode": "max"},
    ],
)
def test_reduce_lr_on_plateau_is_refused_with_a_plan_that_equals_it(options, tmp_path):
    scores = [5, 4, 4.1, 3.8, 6, 6.2, 3.7, 2, *[3] * 12, 1, 7, 1.1, 1.2]

    def trainer_with(callback):
        settings = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": options}
        settings |= {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score"}
        rates, trainer = build(
            callback, [1] * len(scores), tmp_path, learning_rate=0.5, warmup_steps=3, **settings
        )
        trainer.eval_dataset = [{"labels": 1.0}]
        trainer.compute_metrics = lambda _: {"score": scores[trainer.state.global_step - 1]}
        trainer.model.register_forward_hook(lambda _, __, out: out | {"logits": torch.ones(1)})
        return rates, trainer

    plan = shown_plan(trainer_with(Scheduler(rules=GUARD))[1], "no function of the step")
    (theirs, alone), (ours, planned) = (
        trainer_with(None),
        trainer_with(Scheduler(plan, rules=GUARD)),
    )
    alone.train()
    planned.train()
    assert ours == approx(theirs)
    assert theirs[-1] < 0.5


def test_greedy_is_refused_with_the_nearest_plan(tmp_path):
    options = {"lr_scheduler_type": "greedy", "eval_strategy": "steps"}
    _, trainer = build(
        Scheduler(rules=GUARD), [1], tmp_path, metric_for_best_model="loss", **options
    )
    (rule,) = pace.parse_plan(shown_plan(trainer, "nearest plan"), lr=0.1).rules
    assert (rule.metric, rule.detector.patience, rule.action.factor) == ("eval_loss", 11, 0.95)


def with_own_scheduler(make, callback, folder):
    rates, trainer = build(callback, [1] * 12, folder, model=(model := Probe()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    arguments = {"train_dataset": trainer.train_dataset, "optimizers": (optimizer, make(optimizer))}
    moves = trainer.callback_handler.callbacks[1:-1]
    return rates, type(trainer)(model, trainer.args, callbacks=moves, **arguments)


@pytest.mark.parametrize(
    "make",
    [
        lambda o: transformers.get_constant_schedule(o),
        lambda o: transformers.get_linear_schedule_with_warmup(o, 3, 20),
        lambda o: transformers.get_cosine_schedule_with_warmup(o, 2, 12),
        lambda o: transformers.get_polynomial_decay_schedule_with_warmup(o, 2, 9, 0.1, 2),
        lambda o: transformers.get_wsd_schedule(o, 2, 4, 12, decay_type="1-sqrt"),
    ],
)
def test_a_scheduler_that_was_passed_in_is_refused_with_its_plan(make, tmp_path):
    _, refused = with_own_scheduler(make, Scheduler(rules=GUARD), tmp_path)
    plan = shown_plan(refused, "arguments do not describe")
    theirs, alone = with_own_scheduler(make, None, tmp_path)
    ours, planned = with_own_scheduler(make, Scheduler(plan, rules=GUARD), tmp_path)
    alone.train()
    planned.train()
    assert ours == approx(theirs)
    assert len(ours) == 12


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda o: torch.optim.lr_scheduler.StepLR(o, 3), "StepLR.*migrating.md"),
        (lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda s: 0.9**s), "migrating.md"),
        (lambda o: torch.optim.lr_scheduler.ReduceLROnPlateau(o, patience=4), r"Patience\(5"),
    ],
)
def test_one_of_torchs_schedulers_is_refused(make, advice, tmp_path):
    shown_plan(with_own_scheduler(make, Scheduler(rules=GUARD), tmp_path)[1], advice)


@pytest.mark.parametrize("warmup", [4, 0.35])
def test_the_name_warmup_is_what_the_arguments_ask_for(warmup, tmp_path):
    plan = "linear(lr, 0, total, warmup=warmup)"
    rates, _ = train(plan, [1] * 10, tmp_path, learning_rate=1.2, warmup_steps=warmup)
    assert rates == approx([0, 0.3, 0.6, 0.9, 1.2, 1, 0.8, 0.6, 0.4, 0.2])


@pytest.mark.parametrize("plan", ["cosine(lr, 0, total)", "lr", f"Controller(lr, {GUARD})"])
def test_a_plan_that_drops_the_arguments_warm_up_is_refused(plan, tmp_path):
    rates, trainer = build(plan, [1] * 200, tmp_path, warmup_steps=100)
    with pytest.raises(ValueError, match=r"warm-up of 100 steps.*warmup=warmup"):
        trainer.train()
    assert rates == []


def test_a_plan_may_have_a_warm_up_of_its_own(tmp_path):
    rates, _ = train("warmup(lr, 2)", [1] * 3, tmp_path, warmup_steps=100, learning_rate=0.5)
    assert rates == [0, 0.25, 0.5]
