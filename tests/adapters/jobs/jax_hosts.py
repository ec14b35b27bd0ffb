"""One of two JAX hosts. Only the first one's control file and clock may count."""

import json
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

rank, folder = int(os.environ["RANK"]), Path(sys.argv[1])
address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
jax.config.update("jax_cpu_collectives_implementation", "gloo")  # Not the default in old ones.
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)

import keras  # noqa: E402  It starts JAX, which must come after that.

import paceline as pace  # noqa: E402
import paceline.jax  # noqa: E402
import paceline.keras  # noqa: E402


def orders():
    path = folder / f"orders-{rank}"
    path.write_text(["learning_rate: 0.123456789\nanneal: 3\n", "stop: 1\n"][rank])
    return path


def events_of(plan, loss=None, **options):
    scheduler = paceline.jax.Scheduler(plan, sync_every=4, **options)
    while not scheduler.stopped:
        scheduler.step(loss)
    return [event[:4] for event in scheduler.controller.events]


def under_keras():
    keras.utils.set_random_seed(0)
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    callback = paceline.keras.Scheduler(0.1, control_file=orders())
    batches = ((np.ones((2, 1), "float32"),) * 2 for _ in range(99))
    model.fit(batches, steps_per_epoch=99, callbacks=[callback], verbose=0)
    return [event[:4] for event in callback.controller.events]


def guarded_with_shards():
    """Only the second host's shard turns to NaN. The step is given the state's own memory."""
    sharding = jax.NamedSharding(everywhere.mesh, jax.sharding.PartitionSpec("hosts"))

    def sharded(values):
        return jax.make_array_from_callback((2,), sharding, np.float32(values).__getitem__)

    update = jax.jit(lambda state, move: (state + move, (0 * state).sum() + 1), donate_argnums=0)
    options = {"sync_every": 4, "snapshots": pace.Snapshots(9, every=8)}
    scheduler = paceline.jax.Scheduler(1, rules="Rule(Divergence(), Rollback())", **options)
    state = scheduler.guard(sharded([0, 100]))
    for step in range(40):
        state, loss = update(state, sharded([1, np.nan if step == 20 else 1]))
        scheduler.step(loss)
        state = scheduler.guard(state)
    own_count = state.addressable_shards[0].data.item() - 100 * rank
    return [own_count, state.sharding == sharding, [e[:2] for e in scheduler.controller.events]]


def snapshot_bytes(session):
    return session._guard._store.kept[-1].nbytes


def guarded_with_replicas():
    """Both hosts have the whole state. Its length of 3 cannot be halved, and its 6 can."""
    rules = "Rule(NonFinite(), Rollback())"
    scheduler = paceline.jax.Scheduler(1, rules=rules, snapshots=pace.Snapshots(9, every=4))
    values = np.arange(18, dtype="float32").reshape(3, 6)
    state = scheduler.guard(jax.device_put(jnp.array(values), everywhere))
    for step in range(11):
        state = state + (np.nan if step == 9 else 1)
        scheduler.step(state.sum())
        state = scheduler.guard(state)
    scheduler.flush()
    state = scheduler.guard(state)
    counts = np.unique(np.asarray(state.addressable_shards[0].data) - values).tolist()
    return [snapshot_bytes(scheduler._session), counts, state.sharding.is_fully_replicated]


def guarded_keras(distribution):
    """The bytes in this host's snapshot, and whether a rollback gives its shards back exactly."""
    keras.utils.set_random_seed(0)
    keras.distribution.set_distribution(distribution)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, use_bias=False, name="d")])
    model.compile("adam", "mse")
    snapshots = pace.Snapshots(9, every=4)
    callback = paceline.keras.Scheduler(rules="Rule(NonFinite(), Rollback())", snapshots=snapshots)
    shards, sizes = [], []

    class Trouble(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            kernel = self.model.layers[0].kernel
            shards.append(np.asarray(kernel.value.addressable_data(0)).tolist())
            sizes.append(snapshot_bytes(callback._driver.session))
            if batch == 10:
                kernel.assign(kernel.value * np.nan)

    batches = ((np.ones((2, 4), "float32"), np.ones((2, 8), "float32")) for _ in range(99))
    model.fit(batches, steps_per_epoch=16, callbacks=[callback, Trouble()], verbose=0)
    return [sizes[-1], shards[11] == shards[8] != shards[7], bool(np.isfinite(shards[-1]).all())]


def sharded_kernels():
    mesh = keras.distribution.DeviceMesh((1, 2), ("batch", "model"), jax.devices())
    layouts = keras.distribution.LayoutMap(mesh)
    layouts["d/kernel"] = (None, "model")
    return keras.distribution.ModelParallel(layout_map=layouts, auto_shard_dataset=False)


def replay_first_hosts_journal():
    options = {"total": 4000, "journal": folder / f"journal-{rank}"}
    pace.tune(lambda plan: 1 + np.log(plan.schedule(plan.total // 2) / 0.01) ** 2, **options)
    return [pace.tune(lambda plan: 1 / 0, **options).cost > 0.5, (folder / "journal-1").exists()]


STOPS = "Controller(0.1, Rule(Trend(4), Stop()))"
everywhere = jax.NamedSharding(jax.make_mesh((2,), ("hosts",)), jax.sharding.PartitionSpec())
timed = pace.Controller(0.1)
results = {
    "own losses": events_of(STOPS, jnp.array(1.0 + rank)),
    "one loss": events_of(
        STOPS, jax.make_array_from_callback((), everywhere, lambda _: np.float32(7))
    ),
    "orders": events_of(0.1, control_file=orders()),
    "deadline": events_of(
        timed, deadline=pace.Deadline(100, clock=lambda: timed.updates * (1 - rank))
    ),
    "guarded": guarded_with_shards(),
    "replicas": guarded_with_replicas(),
    "journal": replay_first_hosts_journal(),
    "keras": under_keras(),
    "keras with replicas": guarded_keras(keras.distribution.DataParallel(auto_shard_dataset=False)),
    "keras with shards": guarded_keras(sharded_kernels()),
}
(folder / f"{rank}.json").write_text(json.dumps(results))
