"""One small regression in each host, under a drawn mix of trouble, saves, evaluations and a kill.

A host's function trains once, keeps only its last checkpoint, and resumes from any such.
It calls `run.note_save` with the weights of each checkpoint, and returns the last weights. It
passes each batch's targets through `run.targets`, and makes a save that no callback is asked about
when `run.is_urgent_save_due`.
"""

import contextlib
import math
import random
from dataclasses import dataclass, field

import numpy as np

import paceline as pace

STEPS, EPOCH, BATCH = 120, 40, 16
_random = np.random.default_rng(0)
X = _random.standard_normal((EPOCH * BATCH, 4)).astype("float32")
Y = (X @ [[1], [-1], [0.5], [2]] + 0.3 * _random.standard_normal((len(X), 1))).astype("float32")
HARM = {"NaN": math.nan, "infinity": math.inf, "finite": 300.0}


class KilledError(Exception):
    pass


@dataclass
class Run:
    kind: str
    trouble_at: int  # The update after which the weights are ruined.
    action: str
    sync_every: int
    save_every: int
    evaluate_every: int
    stop_at: int | None  # Where an early stop comes.
    loads_best: bool
    kill_at: int | None
    nan_batches: tuple  # The updates whose targets are NaN.
    rise_at: int | None  # The update from which the targets are noisier, by design.
    urgent_save_at: int | None  # As a signal's handler or a program's own callback makes.
    saves: list = field(default_factory=list)
    updates: int = 0

    @classmethod
    def drawn(cls, seed):
        draw = random.Random(seed)
        save_every, end = (
            draw.choice([7, 20, 40]),
            draw.choice([STEPS, STEPS, draw.randint(80, 119)]),
        )
        # Trouble just before a save or the end is the hardest.
        edge = draw.choice([end, save_every * draw.randint(45 // save_every + 1, 80 // save_every)])
        at = draw.choice([edge - draw.randint(0, 5), draw.randint(45, end)])
        first_nan = draw.randint(0, end - 1)
        return cls(
            kind=draw.choice(list(HARM)),
            trouble_at=at,
            action=draw.choice(["Rollback()", "Rollback()", "Rollback(limit=0)", "Stop()"]),
            sync_every=draw.choice([1, 3, 32]),
            save_every=save_every,
            evaluate_every=draw.choice([save_every, 11, 40]),
            stop_at=None if end == STEPS else end,
            loads_best=draw.random() < 0.3,
            kill_at=draw.choice([None, draw.randint(at, at + 50)]),
            nan_batches=tuple(range(first_nan, first_nan + draw.choice([0, 1, 5]))),
            rise_at=draw.choice([None, draw.randint(25, end)]),
            urgent_save_at=draw.choice([None, at + draw.randint(0, 3), draw.randint(at, at + 40)]),
        )

    @property
    def plan(self):
        return f"Controller(linear(lr, 0.01, total), Rule(Divergence(), {self.action}))"

    @property
    def options(self):
        return {"snapshots": pace.Snapshots(every=16), "skip_non_finite": True}

    def targets(self, done, targets):
        """Of the batch that follows so many updates."""
        if done in self.nan_batches:
            return targets * math.nan
        if self.rise_at is None or done < self.rise_at:
            return targets
        return targets + (1.0 if done % 2 else -1.0)

    def is_urgent_save_due(self, done):
        return done == self.urgent_save_at

    def after_update(self, done, harm):
        """`harm` multiplies the weights by its argument."""
        self.updates = done
        if done == self.trouble_at:
            self.trouble_at = -1
            harm(HARM[self.kind])

    def maybe_kill(self, done):
        if done == self.kill_at:
            self.kill_at = None
            raise KilledError

    def note_save(self, weights):
        self.saves.append(is_sound(weights))


def is_sound(weights):
    """Whether a linear model's weights do no worse than its start, which is at 0."""
    with np.errstate(all="ignore"):
        return bool(np.mean((X @ np.asarray(weights) - Y) ** 2) <= np.mean(Y**2))


def assert_invariants(train, seed, folder):
    run = Run.drawn(seed)
    drawn = repr(run)
    weights = None
    while weights is None:
        with contextlib.suppress(KilledError):
            weights = train(run, folder)
    # Under `Stop`, a rise by design may end the run before its first save.
    assert run.saves or (run.action == "Stop()" and run.rise_at), f"nothing was saved: {drawn}"
    assert all(run.saves), f"a ruined checkpoint was saved: {drawn}"
    if run.action != "Stop()":
        assert is_sound(weights), f"it ended on ruined weights: {drawn}"
    if run.action == "Rollback()":
        assert run.updates >= (run.stop_at or STEPS), f"it did not run to its end: {drawn}"
