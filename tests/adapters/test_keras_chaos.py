"""The invariants of docs/blow-ups.md, in Keras. PACELINE_CHAOS sets the number of runs."""

import itertools
import os

import chaos
import pytest
from chaos import BATCH, EPOCH, STEPS, X, Y
from keras_support import keras

from paceline.keras import Scheduler


def in_keras(run, folder):
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model, path = keras.Sequential([keras.Input((4,)), layer]), str(folder / "last.weights.h5")
    model.compile(keras.optimizers.SGD(0.03, momentum=0.5), "mse")

    class Trouble(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.before = epoch * EPOCH

        def on_train_batch_end(self, batch, logs=None):
            weights = self.model.get_weights()[0]
            done = self.before + batch + 1
            run.after_update(done, lambda factor: self.model.set_weights([weights * factor]))
            self.model.stop_training |= done == run.stop_at
            if run.is_urgent_save_due(done):
                self.model.save_weights(path)
            run.maybe_kill(done)

    def batches():
        """After a resume, its count starts again, and so the odd batches come again."""
        for done in itertools.count():
            rows = slice(done % EPOCH * BATCH, (done % EPOCH + 1) * BATCH)
            yield X[rows], run.targets(done, Y[rows])

    def save_weights(*arguments, save=model.save_weights, **options):
        run.note_save(model.get_weights()[0])
        save(*arguments, **options)

    vars(model)["save_weights"] = save_weights
    frequency = "epoch" if run.save_every == EPOCH else run.save_every
    callbacks = [
        Trouble(),
        keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=frequency),
        keras.callbacks.BackupAndRestore(str(folder / "backup")),
        keras.callbacks.TerminateOnNaN(),
        keras.callbacks.EarlyStopping(patience=9, restore_best_weights=run.loads_best),
        Scheduler(run.plan, **run.options),
    ]
    options = {"validation_data": (X[:8], Y[:8]), "shuffle": False, "verbose": 0}
    model.fit(
        batches(), epochs=STEPS // EPOCH, steps_per_epoch=EPOCH, callbacks=callbacks, **options
    )
    return model.get_weights()[0]


@pytest.mark.parametrize("seed", range(int(os.environ.get("PACELINE_CHAOS", "4"))))
def test_no_ruined_weights_are_saved_or_returned(seed, tmp_path):
    chaos.assert_invariants(in_keras, seed, tmp_path)
