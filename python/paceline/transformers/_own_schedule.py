"""The schedule that a trainer's arguments describe, as the text of a plan."""

import math
import re
from typing import Any

from paceline.parsing import parse

_SHAPES = {"linear": "linear", "cosine": "cosine", "1-sqrt": "sqrt"}


def own_schedule(args: Any, scheduler: Any, total: int, warmup: int) -> str:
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
        text: str = getattr(_Writer(args.lr_scheduler_kwargs or {}, rate, total, warmup), kind)()
        # The arguments have built each layer's scheduler, which the dummy does not show.
        if name == "LayerWiseDummyScheduler" or _agrees(scheduler, text, total, warmup):
            return text
    if plan := _plan_of(scheduler, rate, total):
        advice = f'Its plan is Scheduler("{plan}", rules=...)'
    else:
        advice = (
            'Write it as the plan, as in Scheduler("cosine(lr, 0, total)", rules=...). '
            "docs/migrating.md has the plan of each of torch's schedulers"
        )
    raise ValueError(f"this trainer has a {name} that its arguments do not describe. {advice}")


def follows_a_metric(scheduler: Any) -> bool:
    """As ReduceLROnPlateau and GreedyLR do. They ignore the arguments' warm-up."""
    return hasattr(getattr(scheduler, "scheduler", scheduler), "threshold_mode")


class _Writer:
    """It has a method for each `lr_scheduler_type` that it knows."""

    def __init__(self, options: dict[str, Any], rate: float, total: int, warmup: int) -> None:
        self._options, self._rate, self._total, self._warmup = options, rate, total, warmup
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
        if (start := self._number("warmup_lr_rate", math.nan)) >= 0:
            ramp = f"linear({start!r} * lr, lr, {max(self._warmup - 1, 1)})"
        else:
            ramp = "lr * (step + 1) / warmup"
        return f"chain([(0, {ramp}), (warmup, {decay})])" if self._warmup else decay

    def cosine_with_restarts(self) -> str:
        period = f"({self._decay}) / {self._number('num_cycles', 1)!r}"
        return f"warmup(chain([(0, sgdr(lr, 0, {period}, growth=1)), ({self._decay}, 0)]), warmup)"

    def polynomial(self) -> str:
        end, power = self._number("lr_end", 1e-7) / self._rate, self._number("power", 1)
        return f"polynomial(lr, {end!r} * lr, {self._length}, {power!r}, warmup=warmup)"

    def inverse_sqrt(self) -> str:
        scale = self._number("timescale", self._warmup or 10_000)
        return f"warmup(lr * ({scale!r} / (step + {scale!r})) ** 0.5, warmup)"

    def warmup_stable_decay(self) -> str:
        least, decay = self._number("min_lr_ratio", 0), self._number("num_decay_steps", 0)
        low = f"{least!r} * lr"
        start = self._warmup + self._number("num_stable_steps", self._total - self._warmup - decay)
        if (rise := _SHAPES[self._options.get("warmup_type", "linear")]) == "sqrt":
            ramp = f"lr - (lr - {low}) * linear(1, 0, warmup) ** 0.5"
        else:
            ramp = f"piecewise([(0, {low}), (warmup, lr)], {rise!r})"
        if (fall := _SHAPES[self._options.get("decay_type", "cosine")]) == "cosine":
            down = self._wave(low, repr(decay))
        else:
            down = f"piecewise([(0, lr), ({decay!r}, {low})], {fall!r})"
        if start < self._warmup:  # The decay is longer than what is left after the warm-up.
            down = f"{down}(step + {self._warmup - start!r})"
        starts = [
            0,
            self._warmup,
            max(start, self._warmup),
            max(start + decay, self._warmup),
            math.inf,
        ]
        stages = zip(starts, starts[1:], (ramp, "lr", down, low), strict=False)
        return (
            f"chain([{', '.join(f'({at:.16g}, {text})' for at, end, text in stages if at < end)}])"
        )

    def _wave(self, low: str, length: str) -> str:
        """So many whole cosines, from `lr` to `low` and back, in `length` steps."""
        if (cycles := self._number("num_cycles", 0.5)) == 0.5:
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
    length, warmup = options.get("num_training_steps", total), options.get("num_warmup_steps", 0)
    for kind in _KINDS:
        if kind == "warmup_stable_decay" and "num_decay_steps" not in options:
            continue
        text = getattr(_Writer(options, rate, length, warmup), kind)()
        text = re.sub(r"\bwarmup\b(?![(=])", str(warmup), text).replace("total", str(length))
        if _agrees(scheduler, text, total, warmup):
            return text
    return None


def _plateau_plan(args: Any, scheduler: Any) -> str:
    name = args.metric_for_best_model or "loss"
    metric = name if name.startswith("eval_") else f"eval_{name}"
    margin = f"{'rtol' if scheduler.threshold_mode == 'rel' else 'atol'}={scheduler.threshold!r}"
    detector = f"Patience({scheduler.patience + 1}, {margin}, mode={scheduler.mode!r})"
    floor = f", floor={least!r}" if (least := max(scheduler.min_lrs)) else ""
    cooldown = f", cooldown={scheduler.cooldown}" if scheduler.cooldown else ""
    cut = f"Cut({scheduler.factor!r}{floor})"
    return f"Controller(lr, Rule({detector}, {cut}, metric={metric!r}{cooldown}))"


def _agrees(scheduler: Any, text: str, total: int, warmup: int) -> bool:
    if not (factors := getattr(scheduler, "lr_lambdas", None)):
        return False
    ours = parse(text, lr=1, total=total, warmup=warmup)
    steps = {total * i // 1009 for i in range(1009)}
    # At a restart, rounding may put theirs a step late.
    return all(
        any(math.isclose(ours(step), factor(step + lag), abs_tol=1e-9) for lag in (0, 1e-7))
        for factor in set(factors)
        for step in steps
    )
