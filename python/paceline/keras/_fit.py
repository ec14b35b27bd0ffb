"""One call of `model.fit`: what the callback passes between the model and its session."""

import math
from collections.abc import Callable, MutableMapping
from typing import Any

from paceline._core import ControllerHandle
from paceline._driver.dashboards import plan_config
from paceline._driver.driver import Driver
from paceline._driver.host import SKIPPED_METRIC
from paceline._driver.plans import LOSS
from paceline._driver.rate_variable import RateVariable
from paceline.keras import _internals
from paceline.keras._backends import Logs
from paceline.keras._flavours import Model
from paceline.keras._host import KerasHost
from paceline.keras._other_callbacks import OtherCallbacks
from paceline.keras._saves import GuardedSaves
from paceline.keras._start import Start
from paceline.keras._updates import Listener, Updates


class Fit:
    def __init__(
        self,
        driver: Driver,
        current_model: Callable[[], Model],
        updates: Updates,
        others: OtherCallbacks,
        start: Start,
    ) -> None:
        """`current_model` gives the model with its variables current, which on JAX takes a copy."""
        self.is_open = True
        self.variable = RateVariable(start.run.known_lr)
        self._updates = updates
        self._backend = updates.backend
        self._model = updates.backend.model
        self._others = others
        self._current_model = current_model
        self._saves: GuardedSaves | None = None
        self._is_first_batch = True  # Of an epoch.
        # The running means hold a NaN batch, or the losses of other weights. They are reset before
        # the next batch and not at once, or an epoch that ends now would log a loss of 0.
        self._must_reset_metrics = False
        self._are_means_of_trial = False  # Whether the latest execution was part of a trial.
        # This epoch's latest running means from before a NaN batch, a restore or a trial.
        self._sound_logs: Logs = {}
        self._host = KerasHost(current_model, self._after_restore, others)
        self._host.updates_at_a_time = updates.most_per_execution
        self._host.updates_per_epoch = start.updates_per_epoch
        self._host.is_mid_update = not self._model.built
        known = start.known._replace(modes=others.modes())
        self.session = driver.start(self._host, start.run, known)
        self._config = plan_config(driver)

    def begin(self) -> None:
        session = self.session
        steps_at_each_update = session.options.unit == "step"
        listener = Listener(
            on_update=self._take_update,
            wants_loss=session.counts_updates and session.watches_loss,
            on_gradient=self._take_gradient if session.drops_updates else None,
            on_logs=self._take_logs,
            wanted_metrics=session.metrics.watched_at_each_update() if steps_at_each_update else (),
        )
        self._updates.start(listener)
        session.patches.on_undo(self._updates.stop)
        session.begin()
        self._updates.is_halted = session.controller.stopped
        self._join_other_callbacks()
        self._host.write_to_tensorboards("text", self._config, session.controller.step)
        self._prepare_update()

    def _join_other_callbacks(self) -> None:
        session = self.session
        skips_savers = self._updates.is_halted or session.is_trial
        if session.is_guarded or skips_savers:
            self._saves = GuardedSaves(
                session,
                self._model,
                self._others.savers(),
                run_hooks=self._run_hooks,
                skips_savers=skips_savers,
            )
        if session.is_guarded:
            for stopper in self._others.early_stoppers():
                _internals.excuse_early_stopping(stopper, self._is_rescuing, session.patches)
        if session.is_guarded or session.drops_updates:
            for terminator in self._others.nan_terminators():
                _internals.excuse_nan_losses(
                    terminator, lambda: session.answers_nan_losses, session.patches
                )

    def finish(self) -> None:
        if not (self._updates.is_halted or self._others.will_restore_best_weights()):
            self._run_hooks()
            self.session.finish()
            self.session.make_held_saves()
        self.close()

    def close(self) -> None:
        self.is_open = False
        self.session.close()

    def state(self) -> dict[str, Any]:
        state = self.session.state_dict(self._backend.batches_applied())
        return state | {"lr": list(self.variable.overwrite)}

    # Epochs and batches.

    def begin_epoch(self) -> None:
        self._is_first_batch = True
        self._sound_logs = {}
        self.variable.check_for_external_write(self.session.controller, self._backend.read_rate)
        self._prepare_update()

    def begin_batch(self) -> None:
        if self._is_first_batch:  # A later callback may have begun the epoch with a write.
            self._is_first_batch = False
            self.variable.check_for_external_write(self.session.controller, self._backend.read_rate)
        elif not (self._must_reset_metrics or self._are_means_of_trial):
            self._sound_logs = self._updates.latest_logs
        self._host.may_evaluate_next = False
        self._prepare_update()
        self._host.may_evaluate_next = True
        self._are_means_of_trial = self.session.is_on_trial
        if self._must_reset_metrics:
            self._must_reset_metrics = False
            self._current_model().reset_metrics()
        if self._saves is not None:
            self._saves.are_training_logs_stale = False
        self._updates.expects_execution = True
        self._host.is_mid_update = True

    def end_batch(self, logs: Logs) -> None:
        if not self._updates.is_wrapping:
            self._updates.after_execution(logs)

    def end_epoch(self, logs: MutableMapping[str, Any]) -> None:
        logs["learning_rate"] = self.variable.last_written
        if self._must_reset_metrics:
            self._replace_spoiled_means(logs)
        if not self._updates.is_halted:
            self.check_weights()
            self.session.end_epoch(None if self._has_means_of_trial() else logs.get(LOSS))
            self._take_logs(logs)
            self.session.metrics.warn_if_missing()
            self._replace_means_of_trial(logs)
        if self.session.drops_updates:
            logs[SKIPPED_METRIC] = ControllerHandle(self.session.controller).dropped

    def check_weights(self) -> None:
        """A rollback must come before a validation or an early stop judges the weights."""
        self._run_hooks()
        self.session.check_weights()

    def end_validation(self) -> None:
        if self._saves is not None:
            self._saves.are_validation_logs_stale = False
        self.session.note_evaluation()

    def _replace_spoiled_means(self, logs: MutableMapping[str, Any]) -> None:
        """A NaN batch in the epoch's last execution leaves no time to start the means again."""
        for name, sound in self._sound_logs.items():
            if isinstance(logs.get(name), float) and not math.isfinite(logs[name]):
                logs[name] = float(sound)

    def _replace_means_of_trial(self, logs: MutableMapping[str, Any]) -> None:
        if self._has_means_of_trial():
            logs.update({name: float(sound) for name, sound in self._sound_logs.items()})

    def _has_means_of_trial(self) -> bool:
        """Whether the epoch ends in a trial that is lost or still open."""
        return self._are_means_of_trial and (self._must_reset_metrics or self.session.is_on_trial)

    def _is_rescuing(self) -> bool:
        self._run_hooks()
        return self.session.is_rescuing()

    def _prepare_update(self) -> None:
        self._run_hooks()
        if self.session.is_guarded:
            self.session.make_held_saves()
        rate = self.variable.rate_to_write(self.session.controller)
        if rate is not None:
            self._backend.set_rate(rate)
        self._pass_on_stop()

    def _run_hooks(self) -> None:
        """Between two executions, where the weights can be reached."""
        self._host.is_mid_update = not self._model.built
        self.session.run_hooks()

    def _take_gradient(self, is_dropped: bool) -> None:
        self._must_reset_metrics |= is_dropped
        self.session.note_gradient(is_dropped)

    def _take_update(self, loss: float | None, skipped: bool) -> None:
        if self.session.drops_updates and loss is not None and not math.isfinite(loss):
            self._must_reset_metrics = True
        self.session.end_update(loss, skipped)
        self._pass_on_stop()

    def _take_logs(self, logs: Logs) -> None:
        self.session.log(logs)
        self._pass_on_stop()

    def _pass_on_stop(self) -> None:
        if self.session.controller.stopped:
            self._model.stop_training = True

    def _after_restore(self) -> None:
        if self.variable.last_written is not None:  # The snapshot held an earlier rate.
            self._backend.set_rate(self.variable.last_written)
        self._updates.count_afresh()
        self._must_reset_metrics = True
        if self._saves is not None:
            self._saves.are_training_logs_stale = True
            self._saves.are_validation_logs_stale = True
