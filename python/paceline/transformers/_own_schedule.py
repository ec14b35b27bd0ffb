"""The schedule that a trainer's arguments describe, as the text of a plan."""

import itertools
import math
import re
from typing import Any

from transformers import TrainingArguments

from paceline.parsing import parse

_SHAPES = {"linear": "linear", "cosine": "cosine", "1-sqrt": "sqrt"}
_SAMPLES = 1009  # A prime, so that they do not all fall at one phase of a cycle.


def own_schedule(args: TrainingArguments, scheduler: Any, total: int, warmup: int) -> str:
    """It raises ValueError if the trainer's scheduler is not that function of the step."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # accelerate may have wrapped it.
    name = type(scheduler).__name__
    if follows_a_metric(scheduler):
        which = "Its plan" if name != "GreedyLR" else "The nearest plan, which only cuts,"
        raise ValueError(
            f"{name} is no function of the step, so paceline cannot add rules to it. {which} is "
            f'Scheduler("{_plateau_plan(args, scheduler)}", rules=...)'
        )
    # transformers turns `min_lr` and `lr_end` into shares of this rate.
    defaults = getattr(getattr(scheduler, "optimizer", None), "defaults", {})
    rate = float(defaults.get("lr") or args.learning_rate)
    kind = getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type)
    if kind in _KINDS:
        options: Any = args.lr_scheduler_kwargs or {}  # Its JSON text has been read by now.
        text: str = getattr(_Writer(options, rate, total, warmup), kind)()
        # The arguments have built each layer's scheduler, which the dummy does not show.
        if name == "LayerWiseDummyScheduler" or _agrees(scheduler, text, total, warmup):
            return text
    plan = _plan_of(scheduler, rate, total)
    if plan is not None:
        advice = f'Its plan is Scheduler("{plan}", rules=...)'
    else:
        advice = (
            'Write it as the plan, as in Scheduler("cosine(lr, 0, total)", rules=...). '
            "docs/migrating.md has the plan of each of torch's schedulers"
        )
    raise ValueError(f"this trainer has a {name} that its arguments do not describe. {advice}")


def follows_a_metric(scheduler: object) -> bool:
    """As ReduceLROnPlateau and GreedyLR do. They ignore the arguments' warm-up."""
    return hasattr(getattr(scheduler, "scheduler", scheduler), "threshold_mode")


def evaluation_name(name: str) -> str:
    """`metric_for_best_model` may be given with or without the prefix."""
    return name if name.startswith("eval_") else f"eval_{name}"


class _Writer:
    """It has a method for each `lr_scheduler_type` that it knows."""

    def __init__(self, options: dict[str, Any], rate: float, total: int, warmup: int) -> None:
        self._options = options
        self._rate = rate
        self._total = total
        self._warmup = warmup
        self._length = "total" if warmup < total else "warmup + 1"
        self._decay = "total - warmup" if warmup < total else "1"

    def constant(self) -> str:
        return "lr"

    def constant_with_warmup(self) -> str:
        return "warmup(lr, warmup)"

    def linear(self) -> str:
        return f"linear(lr, 0, {self._length}, warmup=warmup)"

    def cosine(self, low: str = "0") -> str:
        if self._number("num_cycles", 0.5) == 0.5:
            return f"cosine(lr, {low}, {self._length}, warmup=warmup)"
        return f"warmup({self._wave(low, self._decay)}, warmup)"

    def cosine_with_min_lr(self) -> str:
        return self.cosine(self._least_rate())

    def cosine_warmup_with_min_lr(self) -> str:
        decay = f"{self._wave(self._least_rate(), self._decay)}(step + 1)"
        start = self._number("warmup_lr_rate", math.nan)
        if start >= 0:
            ramp = f"linear({start!r} * lr, lr, {max(self._warmup - 1, 1)})"
        else:
            ramp = "lr * (step + 1) / warmup"
        return f"chain([(0, {ramp}), (warmup, {decay})])" if self._warmup else decay

    def cosine_with_restarts(self) -> str:
        period = f"({self._decay}) / {self._number('num_cycles', 1)!r}"
        return f"warmup(chain([(0, sgdr(lr, 0, {period}, growth=1)), ({self._decay}, 0)]), warmup)"

    def polynomial(self) -> str:
        end = self._number("lr_end", 1e-7) / self._rate
        power = self._number("power", 1)
        return f"polynomial(lr, {end!r} * lr, {self._length}, {power!r}, warmup=warmup)"

    def inverse_sqrt(self) -> str:
        scale = self._number("timescale", self._warmup or 10_000)
        return f"warmup(lr * ({scale!r} / (step + {scale!r})) ** 0.5, warmup)"

    def warmup_stable_decay(self) -> str:
        low = f"{self._number('min_lr_ratio', 0)!r} * lr"
        decay_steps = self._number("num_decay_steps", 0)
        stable_steps = self._number("num_stable_steps", self._total - self._warmup - decay_steps)
        decay_start = self._warmup + stable_steps
        decay = self._decay_to(low, decay_steps)
        if decay_start < self._warmup:  # The decay is longer than what is left after the warm-up.
            decay = f"{decay}(step + {self._warmup - decay_start!r})"
        stages = [self._warmup_from(low), "lr", decay, low]
        bounds = [
            0,
            self._warmup,
            max(decay_start, self._warmup),
            max(decay_start + decay_steps, self._warmup),
            math.inf,
        ]
        knots = [
            f"({start:.16g}, {stage})"
            for stage, (start, end) in zip(stages, itertools.pairwise(bounds), strict=True)
            if start < end
        ]
        return f"chain([{', '.join(knots)}])"

    def _warmup_from(self, low: str) -> str:
        shape = _SHAPES[self._options.get("warmup_type", "linear")]
        if shape == "sqrt":
            return f"lr - (lr - {low}) * linear(1, 0, warmup) ** 0.5"
        return f"piecewise([(0, {low}), (warmup, lr)], {shape!r})"

    def _decay_to(self, low: str, steps: float) -> str:
        shape = _SHAPES[self._options.get("decay_type", "cosine")]
        if shape == "cosine":
            return self._wave(low, repr(steps))
        return f"piecewise([(0, lr), ({steps!r}, {low})], {shape!r})"

    def _wave(self, low: str, length: str) -> str:
        """`num_cycles` whole cosines, from `lr` to `low` and back, in `length` steps."""
        cycles = self._number("num_cycles", 0.5)
        if cycles == 0.5:
            return f"cosine(lr, {low}, {length})"
        if cycles == 0:
            return "constant(lr)"
        period = f"({length}) / {cycles!r}"
        knots = f"[(0, lr), ({period} / 2, {low}), ({period}, lr)]"
        return f"repeat(piecewise({knots}, 'cosine'), {period})"

    def _least_rate(self) -> str:
        share = self._number("min_lr_rate", self._number("min_lr", 0) / self._rate)
        return f"{share!r} * lr"

    def _number(self, name: str, default: float) -> float:
        return float(default if self._options.get(name) is None else self._options[name])


_KINDS = [name for name in vars(_Writer) if not name.startswith("_")]


def _plan_of(scheduler: Any, rate: float, total: int) -> str | None:
    """For a scheduler that the program has made with one of transformers' own functions."""
    options = getattr(getattr(scheduler, "lr_lambdas", [None])[0], "keywords", {})
    length = options.get("num_training_steps", total)
    warmup = options.get("num_warmup_steps", 0)
    for kind in _KINDS:
        if kind == "warmup_stable_decay" and "num_decay_steps" not in options:
            continue
        text: str = getattr(_Writer(options, rate, length, warmup), kind)()
        # Its lengths may not be the run's, so they are written as numbers.
        text = re.sub(r"\bwarmup\b(?![(=])", str(warmup), text)
        text = text.replace("total", str(length))
        if _agrees(scheduler, text, total, warmup):
            return text
    return None


def _plateau_plan(args: TrainingArguments, scheduler: Any) -> str:
    metric = evaluation_name(args.metric_for_best_model or "loss")
    margin = f"{'rtol' if scheduler.threshold_mode == 'rel' else 'atol'}={scheduler.threshold!r}"
    detector = f"Patience({scheduler.patience + 1}, {margin}, mode={scheduler.mode!r})"
    least_rate = max(scheduler.min_lrs)
    floor = f", floor={least_rate!r}" if least_rate else ""
    cooldown = f", cooldown={scheduler.cooldown}" if scheduler.cooldown else ""
    cut = f"Cut({scheduler.factor!r}{floor})"
    return f"Controller(lr, Rule({detector}, {cut}, metric={metric!r}{cooldown}))"


def _agrees(scheduler: Any, text: str, total: int, warmup: int) -> bool:
    """Whether the text gives the scheduler's factors, at a thousand steps from all over the run."""
    factors = getattr(scheduler, "lr_lambdas", None)
    if not factors:
        return False
    ours = parse(text, lr=1, total=total, warmup=warmup)
    steps = {total * sample // _SAMPLES for sample in range(_SAMPLES)}
    # At a restart, rounding may put theirs a step late.
    return all(
        any(math.isclose(ours(step), factor(step + lag), abs_tol=1e-9) for lag in (0, 1e-7))
        for factor in set(factors)
        for step in steps
    )
