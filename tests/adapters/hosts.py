"""One way to train in every adapter, on a probe whose weight moves by exactly the rate.

Each function builds a new model and a new adapter, and trains epoch number `epoch` on `losses`. It
leaves a checkpoint in `folder`, from which the next epoch resumes. The optimizer's own rate is 0.5.
With no plan, it trains without paceline. It returns the rates used, and the adapter.
"""

import inspect
import json

import jax
import jax.numpy as jnp
import keras_support
import lightning_support
import optax
import tensorflow.compat.v1 as tf
import tensorpack
import tensorpack_support
import tf1_support
import torch
import torch_support
import transformers_support

import paceline.jax
import paceline.keras
import paceline.lightning
import paceline.tensorpack
import paceline.tf1
import paceline.torch
import paceline.transformers

OWN_RATE = 0.5


def own_rate_for(plan):
    """A rate that is given to a plan which does not use it draws a warning."""
    return OWN_RATE if "lr" in str(plan) or inspect.isfunction(plan) else None


def in_torch(plan, losses, folder, epoch=1, **options):
    optimizer, rates = torch_support.sgd(OWN_RATE), []
    lengths = {"total": epoch * len(losses), "epoch": len(losses)}
    scheduler = paceline.torch.Scheduler(optimizer, plan, **lengths, **options)
    if epoch > 1:
        for part, state in zip([optimizer, scheduler], torch.load(folder / "saved"), strict=True):
            part.load_state_dict(state)
    for loss in losses:
        if not scheduler.stopped:
            rates += torch_support.train(optimizer, scheduler, [loss and torch.tensor(loss)])
    torch.save([optimizer.state_dict(), scheduler.state_dict()], folder / "saved")
    return rates, scheduler


def in_jax(plan, losses, folder, epoch=1, **options):
    known = {
        "total": epoch * len(losses),
        "epoch": len(losses),
        "lr": own_rate_for(plan),
        "sync_every": 1,
    }
    scheduler = paceline.jax.Scheduler(plan, **known | options)
    if epoch > 1:
        scheduler.load_state_dict(json.loads((folder / "saved").read_text()))
    optimizer = optax.inject_hyperparams(optax.sgd)(learning_rate=0.0)
    state, rates = optimizer.init(jnp.zeros(())), []

    @jax.jit
    def update(state, rate):
        state.hyperparams["learning_rate"] = rate
        return optimizer.update(jnp.ones(()), state)

    for loss in losses:
        if not scheduler.stopped:
            move, state = update(state, scheduler.rate)
            rates.append(-float(move))
            scheduler.step(loss and jnp.array(loss))
    (folder / "saved").write_text(json.dumps(scheduler.state_dict(), allow_nan=False))
    return rates, scheduler


class _Lightning(lightning_support.Probe):
    def on_train_batch_end(self, *_):
        self.rates.append(-self.weight.item())
        self.weight.data.zero_()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=OWN_RATE)


class _SilentLightning(_Lightning):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.weight.grad = torch.ones(())
        self.optimizers().step()


def in_lightning(plan, losses, folder, epoch=1, **options):
    callback = plan and paceline.lightning.Scheduler(plan, **options)
    rates, trainer = lightning_support.fit(
        callback,
        [loss or 0 for loss in losses],
        folder,
        model=_SilentLightning() if None in losses else _Lightning(),
        resume=folder / "saved.ckpt" if epoch > 1 else None,
        max_epochs=epoch,
    )
    trainer.save_checkpoint(folder / "saved.ckpt")
    return rates, callback


def in_transformers(plan, losses, folder, epoch=1, **options):
    callback = plan and paceline.transformers.Scheduler(plan, **options)
    settings = {"num_train_epochs": epoch, "save_strategy": "epoch", "learning_rate": OWN_RATE}
    if own_rate_for(plan) is None:
        del settings["learning_rate"]
    return transformers_support.train(callback, losses, folder, epoch > 1 or None, **settings)[
        0
    ], callback


class _SilentKeras(keras_support.keras.Sequential):
    def train_step(self, data):
        self.optimizer.apply([tf.ones((1, 1))], self.trainable_weights)
        return {}

    metrics = ()


def in_keras(plan, losses, folder, epoch=1, **options):
    keras, callback = keras_support.keras, plan and paceline.keras.Scheduler(plan, **options)
    model = keras_support.probe(keras.optimizers.SGD(OWN_RATE))
    if None in losses:
        model = _SilentKeras([keras.Input((1,)), *model.layers])
        model.compile(keras.optimizers.SGD(OWN_RATE))
    if epoch > 1:
        model = keras.models.load_model(folder / "saved.keras")
    epochs = {"initial_epoch": epoch - 1, "epochs": epoch}
    rates = keras_support.fit(
        model, [loss or 0 for loss in losses], *filter(None, [callback]), **epochs
    )
    if None not in losses:
        model.save(folder / "saved.keras")
    return rates, callback


def in_tensorpack(plan, losses, folder, epoch=1, **options):
    loss = None if None in losses else "cost"
    callback = plan and paceline.tensorpack.Scheduler("learning_rate", plan, loss=loss, **options)
    rates = tensorpack_support.train(
        lambda: [*filter(None, [callback]), tensorpack.ModelSaver(checkpoint_dir=str(folder))],
        losses=losses,
        start=epoch,
        epochs=epoch,
        checkpoint=tf.train.latest_checkpoint(str(folder)) if epoch > 1 else None,
        rate=OWN_RATE,
    )
    return rates, callback


def in_tf1(plan, losses, folder, epoch=1, **options):
    with tf.Graph().as_default():
        probe, rates = tf1_support.Probe("variable"), []
        known = {"total": epoch * len(losses), "epoch": len(losses), "lr": own_rate_for(plan)}
        loss = None if None in losses else probe.loss
        hook = plan and paceline.tf1.SchedulerHook(probe.rate, plan, loss=loss, **known | options)
        if epoch > 1 and (folder / "saved").exists():
            hook.load_state_dict(json.loads((folder / "saved").read_text()))
        saver, rate = tf.train.Saver(), probe.rate.read_value()
        creator = tf.train.ChiefSessionCreator(checkpoint_dir=str(folder) if epoch > 1 else None)
        with tf.train.MonitoredSession(creator, [hook] if hook else []) as session:
            for loss in losses:
                if not session.should_stop():
                    rates.append(session.run([rate, probe.train], {probe.label: loss})[0])
            saver.save(session._tf_sess(), str(folder / "model"))
    if hook:
        (folder / "saved").write_text(json.dumps(hook.state_dict()))
    return rates, hook


TRAINERS = [in_lightning, in_transformers, in_keras, in_tensorpack, in_tf1]
EVERY = [in_torch, in_jax, *TRAINERS]
