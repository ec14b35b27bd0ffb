"""`Session`: one live run of a plan, from its start or resume to its end."""

import contextlib
import math
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, SupportsFloat

from paceline._core import Controller, ControllerHandle, Rewarm, Stepper
from paceline._driver import stored
from paceline._driver.branch import BranchAction, branch_controller, branch_options, check_branch
from paceline._driver.hook import Context, Hook, Origin
from paceline._driver.hooks.control_file import ControlFileHook
from paceline._driver.hooks.deadline import DeadlineHook
from paceline._driver.hooks.drops import Drops
from paceline._driver.hooks.epochs import Epochs
from paceline._driver.hooks.events import Events
from paceline._driver.hooks.guard import Guard
from paceline._driver.hooks.held_saves import Save
from paceline._driver.hooks.losses import DeferredLosses
from paceline._driver.hooks.manual_changes import ManualChange, ManualChanges
from paceline._driver.hooks.metrics import Metrics
from paceline._driver.host import Host
from paceline._driver.options import Options
from paceline._driver.plans import LOSS, RunInfo
from paceline._driver.stored import State
from paceline._driver.tuned import is_trial
from paceline._state.training_state import Scope
from paceline._support.patches import Patches
from paceline._support.reporting import logger
from paceline._support.weak import weakly

_FEW_DROPS = 8  # More in a row are no bad luck with the batches.


class Session:
    """`Driver.start` makes it. An adapter then calls `begin`, `step` after each update, `finish`
    and `close`, and asks it for every decision in between.
    """

    def __init__(
        self,
        controller: Controller,
        host: Host,
        run: RunInfo,
        options: Options,
        origin: Origin,
        state: State | None = None,
    ) -> None:
        """`state` is the one that will be loaded, if any. Nothing changes until it is."""
        self.controller = controller
        self.host = host
        self.run = run
        self.options = options
        self.is_branch = origin is Origin.BRANCH
        self.is_trial = is_trial(controller)  # Of `tune`, and not of the guard.
        # A plan that `tune` made ends a loop at this step.
        self.last_step = math.inf if controller.total is None else controller.total
        self.watches_loss = LOSS in controller.metrics
        self.resumed_from: State | None = None  # The state that came with a trainer's checkpoint.
        self.patches = Patches()  # What the adapter changes in its trainer for this run.

        self._handle = ControllerHandle(controller)
        if host.sets_a_rate:
            self._handle.refuse_negative_rates()
        self.stepper = Stepper(controller, weakly(self.run_hooks), host.to_scalar)
        host.connect(self.stepper)
        # `step(loss, by, skipped)`: the one compiled call, which calls `run_hooks` when it must.
        self.step = self.stepper.step

        self.drops_updates = _drops_updates(options, host, rolls_back=self._handle.rolls_back)
        context = Context(
            controller, self._handle, self.stepper, host, run, options, origin, self.drops_updates
        )
        self._context = context
        # Whether the controller counts each update, which it may do under `unit="epoch"` too.
        self.counts_updates = context.counts_updates
        saved = {} if state is None else stored.hook_states_in(state)
        self._manual_changes = ManualChanges(context, saved)
        self._losses = DeferredLosses(context, saved)
        self._epochs = Epochs(context, saved)
        self.metrics = Metrics(context, saved, self._losses)
        self._guard = Guard(context, saved, self._losses)
        self._deadline = DeadlineHook(context, saved, self._guard)
        # In the order in which they run: what makes decisions, what serves them, what reports them.
        self._hooks: list[Hook] = [
            self._manual_changes,
            self._losses,
            self._epochs,
            self.metrics,
            ControlFileHook(context, saved),
            self._deadline,
            self._guard,
            Drops(context, saved),
            Events(context, saved),
        ]
        # Whether the plan has a rule on blow-ups, so that a save may be held back.
        self.is_guarded = self._guard.is_on

        self._first_tick = 0
        self._total = run.known_total
        # Whether the run had stopped, and had reached `total`, at the last `run_hooks`. Both start
        # true, so that a run which resumes at its end does not call `finish`.
        self._was_stopped = True
        self._was_at_total = True
        # What `note_gradient` has been told at one tick.
        self._gradients_tick = -1
        self._gradients_checked = 0
        self._gradients_dropped = 0

    # The life of a run.

    def load_controller(self, state: State) -> None:
        """All or nothing."""
        controller_state = stored.field(state, "controller", dict)
        rate_rose = self._handle.load(controller_state, stored.pending_in(state))
        if rate_rose and self.options.rewarm:
            self._handle.apply(Rewarm(self.options.rewarm))

    def start(
        self, manual_changes: Sequence[ManualChange] = (), *, were_undone: bool = False
    ) -> None:
        """The controller is at the step where the run starts. See hooks/manual_changes.py."""
        self._first_tick = self._handle.ticks
        self._handle.on_manual_change(weakly(self._after_manual_change))
        self._manual_changes.carry_over(manual_changes, were_undone=were_undone)
        for hook in self._hooks:
            hook.on_start()
        self.run_hooks()
        if self.controller.stopped and self.controller.updates and not self.is_branch:
            message = "The plan had stopped by step %d. To train on, change it"
            logger.warning(message, self.controller.step)

    def begin(self) -> None:
        """Nothing more will be loaded: the first update is next, from the weights as they are."""
        for hook in self._hooks:
            hook.on_begin()
        self.run_hooks()

    def run_hooks(self) -> None:
        """Let each hook do what is due, and tell the compiled step when to call this again."""
        due_tick = math.inf
        due_step = math.inf
        due_time = math.inf
        for hook in self._hooks:
            hook.on_wake()
            if hook.due_tick < due_tick:
                due_tick = hook.due_tick
            if hook.due_step < due_step:
                due_step = hook.due_step
            if hook.due_time < due_time:
                due_time = hook.due_time

        # It finishes at a stop and again at `total`, since a loop may not look at `stopped`.
        is_stopped = self.controller.stopped
        is_at_total = self.controller.step >= self._total or self._epochs.has_made_last_update
        has_just_stopped = is_stopped and not self._was_stopped
        has_just_reached_total = is_at_total and not self._was_at_total
        self._was_stopped = is_stopped
        self._was_at_total = is_at_total
        if has_just_stopped or has_just_reached_total:
            self.finish()
            return
        if not is_at_total:
            due_step = min(due_step, self._total)
        self.stepper.wake_at(due_tick, due_step, due_time - time.monotonic())
        self.stepper.write()

    def finish(self) -> None:
        """Act on the losses that are on their way, and under `Rollback` leave sound weights."""
        for hook in self._hooks:
            hook.on_finish()
        self.run_hooks()

    def close(self) -> None:
        """Undo the patches and free the snapshots. The state can still be saved."""
        self.patches.undo()
        for hook in self._hooks:
            hook.on_close()

    @property
    def has_updated(self) -> bool:
        """Whether an update has been made or skipped in this session."""
        return self._handle.ticks != self._first_tick

    @property
    def is_on_trial(self) -> bool:
        """Whether the model may hold old weights, which the guard is trying."""
        return self._handle.is_on_trial

    def state_dict(self, host_step: int | None = None) -> dict[str, Any]:
        """Plain builtins, which strict JSON can hold. It makes no collective."""
        hook_states = {hook.name: hook.state() for hook in self._hooks if hook.name}
        return stored.new_state(self.controller, self.options.unit, hook_states, host_step)

    def _after_manual_change(self, is_replaced: bool) -> None:
        if is_replaced:
            for hook in self._hooks:
                hook.on_replaced()
        self._wake_at_next_step()
        self.stepper.write()

    def _wake_at_next_step(self) -> None:
        self.stepper.wake_at(0, 0, 0)

    # What a trainer reports, besides `step`.

    def note_gradient(self, is_dropped: bool) -> None:
        """For a trainer that reads each check from the device. Call it before `end_update`."""
        if self._gradients_tick != self._handle.ticks:
            self._gradients_tick = self._handle.ticks
            self._gradients_checked = 0
            self._gradients_dropped = 0
        self._gradients_checked += 1
        self._gradients_dropped += is_dropped
        self.stepper.note_gradients(self._gradients_checked, self._gradients_dropped, False)

    def end_update(self, loss: float | None, skipped: bool = False) -> None:
        """In place of `step`, for a trainer under which the plan may count epochs."""
        if self.options.unit == "step":
            self.step(loss, 1, skipped)
        else:
            self._epochs.end_update(loss, skipped)

    def end_epoch(self, mean_loss: SupportsFloat | None = None) -> None:
        """`mean_loss` is the trainer's own, for an epoch whose updates gave no losses."""
        if self.options.unit == "step":
            return
        self._epochs.end_epoch(None if mean_loss is None else float(mean_loss))
        for hook in self._hooks:
            hook.on_epoch_end()
        self.run_hooks()

    def end_batch_without_loss(self) -> None:
        """The model gave no loss and no update was made, which is how some models answer a NaN."""
        checks = self._guard.checks
        if checks is not None and checks.takes_missing_loss_for_nan():
            self.step(math.nan, 0, True)

    def log(self, metrics: Mapping[str, object], *, is_evaluation: bool = False) -> None:
        """Feed the rules with those of a trainer's logged values that they watch."""
        if is_evaluation:
            self.note_evaluation()
        self.metrics.take(metrics)
        self.run_hooks()

    def observe(self, metric: str, value: object) -> None:
        """Feed the rules with a value that the program has evaluated."""
        if not self.is_branch and not self.is_trial:  # These two have none of the run's rules.
            self.metrics.observe(metric, value)
            self.note_evaluation()

    def has_time_to_evaluate(self) -> bool:
        """Whether one more evaluation would end before the deadline. Every rank must call it."""
        return self._deadline.has_time_to_evaluate()

    def note_evaluation(self) -> None:
        """The trainer has just evaluated the model. `log` and `observe` can say so too."""
        for hook in self._hooks:
            hook.on_evaluation()
        self.run_hooks()

    # Saves. Every rank must call each of these.

    def share_losses(self) -> None:
        """Average the waiting losses over the ranks, so that any rank's state resumes exactly."""
        self._losses.share()

    def safe_to_save(self) -> bool:
        """Whether a checkpoint made now would hold sound weights. It may roll back first."""
        if self.is_branch:  # Its weights and its plan are about to be undone.
            return False
        self.share_losses()
        is_sound = self._guard.are_weights_sound()
        self.run_hooks()
        return is_sound or self._guard.has_just_restored

    def check_weights(self) -> None:
        """Roll back now if the weights are ruined, before the trainer validates or samples."""
        if self.is_guarded:
            self.safe_to_save()

    def request_save(self, saver: Hashable, save: Save) -> bool:
        """Whether `saver` may save now. If not, `make_held_saves` calls `save` once it may.

        `save` is also called again if a rollback undoes this save's weights. So it must store no
        score of the weights as they are now.
        """
        if self.safe_to_save():
            self._guard.saves.note_made(saver, save, self.controller.updates)
            return True
        self._guard.saves.hold(saver, save, self.controller.step)
        return False

    def make_held_saves(self) -> None:
        """Call it after each update of a guarded run."""
        if self._guard.saves.are_held and self.safe_to_save():
            self._guard.saves.make_held(self.controller.updates)

    @contextlib.contextmanager
    def urgent_save(self, saver: Hashable, save: Save, *, is_alone: bool) -> Iterator[bool]:
        """For a save that cannot wait. In the block, the model holds sound weights.

        With `is_alone`, as in a signal's handler, the other ranks need not call it. If there are no
        sound weights, as under `Stop`, or other ranks hold a part of them, this gives False, and
        `save` is held.
        """
        if not is_alone:
            self.check_weights()
        with self._guard.weights_for_urgent_save(is_alone=is_alone) as may_save:
            if not may_save:
                self._guard.saves.hold(saver, save, self.controller.step, is_alone=is_alone)
            yield may_save

    def note_checkpoint(self, path: object) -> None:
        """The trainer has saved to this path, which a warning may name. Any rank may say so."""
        self._guard.saves.note_file(str(path), self.controller.updates)

    # Other callbacks that end a run.

    def is_rescuing(self) -> bool:
        """Whether an early stop would now undo a rescue. Every rank must call it.

        That is so during trouble, while old weights are soon to be tried again, and until the run
        has made up the updates that a rollback undid.
        """
        if not self._guard.rolls_back:
            return False
        return not self.safe_to_save() or self._handle.is_rescuing

    @property
    def answers_nan_losses(self) -> bool:
        """Whether the plan deals with a NaN loss, so that nothing else need end the run."""
        if self._guard.rolls_back:
            return True
        return self.drops_updates and (self.is_guarded or self._handle.failed_in_a_row < _FEW_DROPS)

    # Branches.

    def check_branch(self, actions: Sequence[BranchAction]) -> None:
        """Raise if `branch` would refuse these actions, or could not undo its training."""
        check_branch(self.controller, self.host, actions)

    @contextlib.contextmanager
    def branch(self, *actions: BranchAction) -> Iterator["Session"]:
        """Give a session that trains on under these actions, and then undo all that it did.

        This session is not touched meanwhile, so its rules, late losses and snapshots need no
        restoring.
        """
        self.check_branch(actions)
        controller = branch_controller(self.controller, actions)
        with contextlib.ExitStack() as on_exit:
            on_exit.callback(self._return_from_branch)
            state = self.host.training_state(self.options.snapshot_settings.also)
            on_exit.callback(state.close)
            bytes_left = self._guard.make_room_for_branch(state.nbytes(Scope.ALL))
            on_exit.callback(state.release_memory)
            # It is not split among the ranks, since an error on one of them alone must undo it too.
            on_exit.callback(state.restore, state.capture(Scope.ALL))
            options = branch_options(self.options, bytes_left, drops_updates=self.drops_updates)
            branch = Session(controller, self.host, self.run, options, Origin.BRANCH)
            on_exit.callback(branch.close)
            branch.start()
            branch.begin()
            yield branch

    def _return_from_branch(self) -> None:
        self._deadline.restart_timing()  # The branch's time is not a pause between two updates.
        self._wake_at_next_step()


def _drops_updates(options: Options, host: Host, *, rolls_back: bool) -> bool:
    reason = host.why_it_cannot_drop()
    if options.skip_non_finite is None:
        return rolls_back and reason is None
    if options.skip_non_finite and reason is not None:
        raise ValueError(f"skip_non_finite=True cannot work: {reason}. Leave it out")
    return options.skip_non_finite
