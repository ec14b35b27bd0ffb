"""A guarded JAX loop with optax, which orbax saves and resumes.

It classifies scikit-learn's digits. To show the guard at work, one batch is NaN, and later so are
the weights.

Usage: python examples/jax_guard.py FOLDER [--stop-at STEP]
"""

import argparse
import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from sklearn.datasets import load_digits

from paceline.jax import Scheduler

STEPS = 800
BATCH_SIZE = 32
HELD_OUT = 300
SAVE_EVERY = 100
NAN_BATCH_AT = 120
NAN_WEIGHTS_AT = 250

Weights = dict[str, jax.Array]

# optax drops an update whose gradient is not finite. It never gives up, since the guard acts on a
# long run of such updates. The rate is applied afterwards, so that the step compiles once.
OPTIMIZER = optax.apply_if_finite(optax.adamw(learning_rate=1.0), max_consecutive_errors=STEPS)


class State(NamedTuple):
    """All that training learns. The step and the data's place are not here, since they go on."""

    weights: Weights
    optimizer: Any


def initial_state() -> State:
    first_key, second_key = jax.random.split(jax.random.key(0))
    weights = {
        "hidden": 0.1 * jax.random.normal(first_key, (64, 64)),
        "output": 0.1 * jax.random.normal(second_key, (64, 10)),
    }
    return State(weights, OPTIMIZER.init(weights))


def loss_of(weights: Weights, images: jax.Array, labels: jax.Array) -> jax.Array:
    logits = jax.nn.relu(images @ weights["hidden"]) @ weights["output"]
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, labels))


@functools.partial(jax.jit, donate_argnums=0)
def update(
    state: State, rate: float, images: jax.Array, labels: jax.Array
) -> tuple[State, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(state.weights, images, labels)
    moves, optimizer_state = OPTIMIZER.update(gradients, state.optimizer, state.weights)
    weights = jax.tree.map(lambda weight, move: weight + rate * move, state.weights, moves)
    return State(weights, optimizer_state), loss


def save(manager: ocp.CheckpointManager, state: State, scheduler: Scheduler) -> None:
    """The scheduler's state has text in it, so it goes beside the arrays as JSON."""
    parts = ocp.args.Composite(
        state=ocp.args.StandardSave(state), scheduler=ocp.args.JsonSave(scheduler.state_dict())
    )
    manager.save(scheduler.controller.step, args=parts)


def resume(manager: ocp.CheckpointManager, state: State, scheduler: Scheduler) -> State:
    parts = ocp.args.Composite(
        state=ocp.args.StandardRestore(state), scheduler=ocp.args.JsonRestore()
    )
    restored = manager.restore(manager.latest_step(), args=parts)
    scheduler.load_state_dict(restored["scheduler"])
    print(f"resumed at step {scheduler.controller.step}")
    restored_state: State = restored["state"]
    return restored_state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoints")
    parser.add_argument("--stop-at", type=int, default=STEPS)
    arguments = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(images))
    images = images[order].astype("float32") / 16
    labels = labels[order]

    scheduler = Scheduler(
        "cosine(0.01, 0, total, warmup=40)", rules="Rule(Divergence(), Rollback())", total=STEPS
    )
    state = initial_state()
    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(arguments.folder.resolve(), options=options) as manager:
        if manager.latest_step() is not None:
            state = resume(manager, state, scheduler)
        state = scheduler.guard(state)

        is_save_due = False
        for step in range(scheduler.controller.step, arguments.stop_at):
            rows = np.random.default_rng(step).integers(HELD_OUT, len(images), BATCH_SIZE)
            batch = images[rows] * (np.nan if step == NAN_BATCH_AT else 1)
            if step == NAN_WEIGHTS_AT:
                state.weights["output"] *= np.nan

            state, loss = update(state, scheduler.rate, batch, labels[rows])
            scheduler.step(loss)
            state = scheduler.guard(state)

            is_save_due |= (step + 1) % SAVE_EVERY == 0
            if is_save_due and scheduler.safe_to_save():
                save(manager, state, scheduler)
                is_save_due = False
            if scheduler.stopped:
                break
        scheduler.flush()
        state = scheduler.guard(state)

    held_out_loss = loss_of(state.weights, images[:HELD_OUT], labels[:HELD_OUT])
    print("events:", *(event.kind for event in scheduler.controller.events))
    print(f"updates dropped: {scheduler.skipped}, held-out loss {held_out_loss:.3f}")


if __name__ == "__main__":
    main()
