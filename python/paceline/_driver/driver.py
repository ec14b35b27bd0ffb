"""Starting and resuming a plan, and what happens around each of its updates."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsFloat, TypeAlias

from paceline._core import Controller, Reins, Rewarm, Rollback, Schedule
from paceline._driver import stored
from paceline._driver.agreement import mean_over
from paceline._driver.evaluations import Evaluations
from paceline._driver.host import Host
from paceline._driver.late import LateLosses
from paceline._driver.plans import Plan, Run, depends_on_run, to_controller
from paceline._driver.reporting import (
    doubt_short_patience,
    logger,
    report,
    warn,
    warn_of_other_writer,
)
from paceline._driver.rollbacks import Rollbacks
from paceline._driver.steering import Steering
from paceline._driver.timekeeping import Timekeeper
from paceline._support.arguments import one_of, whole
from paceline._support.text import listing
from paceline.control_file import ControlFile, Orders
from paceline.deadline import Deadline
from paceline.snapshots import Snapshots

ControlPath: TypeAlias = ControlFile | str | os.PathLike[str] | None

LOSS = "loss"
_DEFAULT_PERIOD, _MAX_PERIOD = 32, 1_000_000
_MOST_MISSING_LOSSES = 100


class Driver:
    """An adapter tells it what the host knows, and writes the rate that its controller then has."""

    def __init__(
        self,
        plan: Plan,
        host: type[Host] = Host,
        *,
        unit: str = "step",
        sync_every: int | None = None,
        control_file: ControlPath = None,
        deadline: Deadline | None = None,
        rewarm: int | None = None,
        snapshots: Snapshots | None = None,
    ) -> None:
        if control_file is not None and not isinstance(control_file, ControlFile):
            control_file = ControlFile(control_file)
        for name, given, kind in (
            ("deadline", deadline, Deadline),
            ("snapshots", snapshots, Snapshots),
        ):
            if given is not None and not isinstance(given, kind):
                raise TypeError(f"{name} must be a {kind.__name__}, got {type(given).__name__}")
        self.unit = one_of("unit", unit, "step", "epoch")
        self.sync_every = (
            None if sync_every is None else whole("sync_every", sync_every, 1, _MAX_PERIOD)
        )
        self.rewarm = None if rewarm is None else whole("rewarm", rewarm, 1)
        self.control_file, self._deadline, self.snapshots = control_file, deadline, snapshots
        self._host_kind, self._host = host, Host()
        self._plan = plan if depends_on_run(plan) else None
        self._controller: Controller | None = None
        self._steering = None if control_file is None else Steering(control_file)
        self._timekeeper: Timekeeper | None = None
        self._rollbacks: Rollbacks | None = None
        self.late: LateLosses | None = None
        self._evaluations = Evaluations({})
        self.watches_loss = False
        self._end = math.inf  # The step at which the last losses are waited for.
        self.written: float | None = None
        self._knows_of_other_writer = False
        self._lr: list[float | None] = [None, None]  # The optimizer's own, and the last written.
        if self._plan is None:
            self._hold(to_controller(plan, None))

    @property
    def controller(self) -> Controller:
        if self._controller is None:
            raise RuntimeError("this plan depends on the run, so it is built when training starts")
        return self._controller

    @property
    def stopped(self) -> bool:
        stopped = self.controller.stopped
        if stopped and self._steering is not None:
            self._steering.warn_of_left_overs()
        return stopped

    def start(
        self,
        host: Host,
        run: Run,
        done: int | None,
        saved: Mapping[str, Any] | None = None,
        *,
        left: Mapping[str, Any] | None = None,
        mark: int | None = None,
        follows: bool = False,
        read_rate: Callable[[], float] | None = None,
    ) -> Mapping[str, Any] | None:
        """Training is about to begin. Returns the saved state if the run resumed from it.

        Args:
            done: The updates that the host has made, or None to go on from wherever the plan is.
            saved: The state that came with the host's checkpoint.
            left: The state that an earlier run left on the host's model. It counts as saved, unless
                the program itself has moved or loaded the controller.
            mark: A count of the host's, if it has one, that tells this run's state from borrowed.
            follows: Whether the plan's step is always the host's count.
            read_rate: Reads the one variable that the rate is written to, which gives `lr`.
        """
        self._host = host
        was_driven = self._controller is not None and self.lane.is_driven
        was_placed = self._controller is not None and self._controller.step > 0 and not was_driven
        saved = saved or (None if was_placed else left)
        carried = self.state_dict() if was_driven and done != 0 else None
        if read_rate is not None:
            earlier = self._rates_written(saved, left, mark)
            run = run.with_lr(lambda: self._own_rate(read_rate(), earlier))
        self._end = run.known_total
        self._fit_to(run)
        if self.keeps_snapshots:
            host.check_that_it_can_roll_back()
        controller = self.controller
        if carried is None and done != 0 and self.lane.is_driven:  # By another driver.
            carried = self.state_dict()
        if not done or controller.updates == 0:
            self.lane.mark_origin()
        saved = self._of_this_run(saved, mark) if done else None
        if (state := saved or carried) is not None:
            self._load(state)
        elif done == 0 and self.lane.is_driven:
            logger.warning(
                "An earlier run drove this plan to step %d. It starts again", controller.step
            )
            self.lane.return_to_origin()
        if state is None:
            self.late, self._evaluations = None, Evaluations({})
        if done and saved is None and controller.step == 0:
            self._join(done)
        elif done and (follows or (saved is None and carried and done < controller.updates)):
            self.lane.seek(done)
        self.written, self._knows_of_other_writer = None, False
        self._timekeeper = None if self._deadline is None else Timekeeper(self._deadline)
        if self.unit == "step":
            doubt_short_patience(controller)
        self._resumed()
        return saved

    def _fit_to(self, run: Run) -> None:
        """Build a plan that depends on the run. If that gives the plan it was, nothing changes."""
        if self._plan is not None:
            built = to_controller(self._plan, run)
            if self._controller is None or repr(built) != repr(self._controller):
                self._hold(built)
        if self._host.sets_a_rate:
            self.lane.refuse_negative_rates()

    def begin(self, *, has_weights: bool = True) -> None:
        """Nothing more will be loaded: the first update is next, from the weights as they are."""
        if self._steering is not None:
            self._steering.warn_of_left_overs()
        if self._rollbacks is not None and has_weights:
            self._rollbacks.take_first()

    def step(self, loss: Any = None, by: int = 1, *, skipped: bool = False) -> None:
        """One update is done, or was skipped. The loss is None, a float, or what the host holds."""
        if not self.watches_loss and type(loss) is not float:
            loss = None
        if (late := self._late_for(loss)) is not None:
            late.add(loss, by, skipped=skipped)
        elif skipped:
            self.lane.skip(None if loss is None else float(loss))
        else:
            self.lane.step(None if loss is None else float(loss), by)
        if self._timekeeper is not None:
            share = self._timekeeper.share_left(self._host.ranks())
            if share is not None:
                self.lane.cool_down(share)
        if self._steering is not None:
            self._steering.warn_of_left_overs()
            is_shared = late is None and (ranks := self._host.ranks()) is not None
            if (
                is_shared
                and self.lane.ticks % (1 if self.unit == "epoch" else _DEFAULT_PERIOD) == 0
            ):
                self._steering.obey(self.lane, ranks)
        self.after_step()

    @property
    def has_clear_lane(self) -> bool:
        """Whether updates may take the short way, with `after_step` whenever that asks for it."""
        polls = self._steering is not None and (self.late is None or self.late.ranks is None)
        controller = self.controller
        stride = max(controller.step / max(controller.updates, 1), 1)
        is_ending = self.late and 0 < self._end - controller.step <= 4 * self.late.period * stride
        return not (polls or is_ending or self._timekeeper or self._rollbacks)

    @property
    def reads_at_once(self) -> bool:
        """Whether a loss that is not on an accelerator goes straight to the rules."""
        if self._host.ranks() is not None:
            return not (self.watches_loss or self._steering)
        return not self.watches_loss or (self.sync_every or 1) == 1

    def after_step(self) -> None:
        step = self.controller.step
        if (late := self.late) is not None and late.is_due:
            shares = self._steering is not None and late.ranks is not None
            orders = self._steering.orders(late.ranks) if self._steering and shares else None
            late.end_period(step, orders)
        if step >= self._end or (self._rollbacks and self.controller.stopped):
            self._end = math.inf
            self.flush()
        self.settle()
        if self.watches_loss and (missing := self.lane.missing_losses) >= _MOST_MISSING_LOSSES:
            raise ValueError(
                f"rules watch the loss, but {missing} steps gave none. Call step(loss), return the "
                "loss from the training step, or give those rules the metric= to watch"
            )

    def flush(self) -> None:
        """Wait for the losses on their way, so that a blow-up at the very end is seen too."""
        if self.late is not None and self.lane.waiting:
            self.late.flush(self.controller.step)
            self.settle()

    def settle(self) -> float:
        """Obey the control file, serve a rollback, tell the user what is new, and give the rate."""
        if self._steering is not None and self._host.ranks() is None:
            self._steering.obey(self.lane, None)
        if self.lane.has_news:
            report(self.lane, self._host)
        if self._rollbacks is not None and not self._host.is_mid_update:
            self._rollbacks.keep_up(1 if self.late is None else self.late.period)
        return self.controller.rate

    def rate_to_write(self) -> float | None:
        """Settle, and give the rate unless it is the one that was written last."""
        if (rate := self.settle()) == self.written:
            return None
        self.written = self._lr[1] = rate
        return rate

    def check_written(self, read_rate: Callable[[], float]) -> None:
        """If the host's variable has lost the rate that was written last, that is due again."""
        if self.written is not None and not math.isclose(
            read_rate(), self.written, rel_tol=1e-5, abs_tol=1e-37
        ):
            self.written = None
            self.note_other_writer()

    def note_other_writer(self) -> None:
        if not self._knows_of_other_writer:
            self._knows_of_other_writer = True
            warn_of_other_writer(self.controller.step)

    def observe(self, metric: str, value: SupportsFloat | None) -> None:
        """Feed a metric now. Every rank must, though only some need have a value."""
        if metric not in (known := self.controller.metrics):
            raise ValueError(
                f"no rule watches {metric!r} (the rules watch: {listing(known)}). "
                f"Correct the name, or add Rule(..., metric={metric!r}) to the plan"
            )
        value = self._host.single(metric, value)
        number = None if value is None else float(value)
        if (ranks := self._host.ranks()) is not None:
            number = mean_over(ranks, number, self.controller.step)
        if number is not None:
            self.controller.observe(metric, number)
        self.settle()

    def evaluated(self, metrics: Mapping[str, Any]) -> None:
        """Feed those that rules watch. Each counts once per update, even across a resume."""
        for name in self._evaluations.new_among(metrics, self.other_metrics, self.lane.ticks):
            self.observe(name, metrics[name])

    def check_metrics(self, seen: Iterable[str] | None = None, *, but: Iterable[str] = ()) -> None:
        """The evaluations are over for now: warn, once, of each watched metric that they lacked."""
        self._evaluations.check([name for name in self.other_metrics if name not in but], seen)

    def rate_for(self, own: Schedule) -> float:
        return self.lane.rate_for(own)

    def state_dict(self, mark: int | None = None) -> dict[str, Any]:
        """Plain builtins, which strict JSON can hold. It makes no collective."""
        return {
            "version": stored.VERSION,
            "unit": self.unit,
            "mark": mark,
            "lr": list(self._lr),
            "controller": self.controller.state_dict(),
            "pending": stored.pending_rows(
                self.lane.pending(), self.late.waiting() if self.late else []
            ),
            "observed": [list(pair) for pair in self._evaluations.fed_at.items()],
        }

    def load_state_dict(self, state: Mapping[str, Any], run: Run | None = None) -> None:
        """All or nothing. `run` is given if the state has told the host more about it."""
        before = dict(vars(self))
        try:
            if run is not None:
                self._fit_to(run)
            self._load(stored.upgraded(state))
        except BaseException:
            vars(self).update(before)
            raise
        self._resumed()

    def forget_snapshots(self) -> None:
        """They are of weights that are no longer trained, or that are about to be loaded."""
        settings = self.snapshots or Snapshots()
        self._rollbacks = (
            Rollbacks(settings, self._host, self.controller) if self.keeps_snapshots else None
        )

    def __getstate__(self) -> dict[str, Any]:
        names = "unit", "sync_every", "control_file", "rewarm", "snapshots"
        options = {name: getattr(self, name) for name in names} | {"deadline": self._deadline}
        return {
            "plan": self._plan,
            "controller": self._controller,
            "host": self._host_kind,
            **options,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "plan" not in state:  # Format version 1.
            state = {name: state[name] for name in ("controller", "control_file")}
        plan, controller = state.pop("plan", None), state.pop("controller")
        Driver.__init__(self, plan if controller is None else controller, **state)
        self._plan = plan

    def _hold(self, controller: Controller) -> None:
        rolls_back = any(isinstance(rule.action, Rollback) for rule in controller.rules)
        if rolls_back and self._host_kind.rolls_back is None:
            raise ValueError(
                "this adapter cannot restore weights, so it cannot run a plan with Rollback. Use "
                "Stop() there, and resume from a checkpoint"
            )
        self._controller, self.lane, self.late = controller, Reins(controller), None
        self.keeps_snapshots = rolls_back and self._host_kind.rolls_back == "itself"
        self.watches_loss = LOSS in controller.metrics
        self.other_metrics = [name for name in controller.metrics if name != LOSS]

    def _rates_written(self, saved: Any, left: Any, mark: int | None) -> list[Sequence[Any]]:
        """The `_lr` of each run that may have been the last to write to the host's variable."""
        if mark is None or not (saved or mark):  # No update yet, but a run may have failed in one.
            return [left["lr"]] if left and left["mark"] == 0 else []
        # A checkpoint may be older than the variable, which an interrupted run went on writing.
        return [*(stored.upgraded(state)["lr"] for state in (saved, left) if state), self._lr]

    def _own_rate(self, current: float, earlier: Iterable[Sequence[Any]]) -> float:
        """A variable that still holds what a plan wrote to it stands for the rate that it had."""
        ours = (
            float(own)
            for own, written in earlier
            if own is not None and math.isclose(current, written or 0, rel_tol=1e-6)
        )
        self._lr[0] = rate = next(ours, float(f"{current:.7g}"))  # It was float32.
        return rate

    def _of_this_run(self, saved: Mapping[str, Any] | None, mark: int | None) -> Any:
        if not saved:
            return None
        saved = stored.upgraded(saved)
        is_own = saved["unit"] in (None, self.unit) and mark in (None, saved["mark"])
        return saved if is_own else None

    def _join(self, done: int) -> None:
        if self.controller.metrics:
            warn(
                f"The run resumes at step {done}, but its checkpoint holds no paceline state, so "
                f"earlier cuts are lost and the rules start afresh. {self._host.resume_advice}"
            )
        self.lane.seek(done)

    def _load(self, state: Mapping[str, Any]) -> None:
        rows, losses = stored.pending_in(state)
        observed = dict(stored.rows_in(state, "observed", (str,), (int,)))
        rose = self.lane.load(stored.field(state, "controller", dict), rows)
        self._evaluations = Evaluations(observed)
        self.late = self._new_late() if rows else None
        if self.late is not None:
            self.late.expect(losses)
        else:
            self.lane.deliver(self.lane.deferred, losses)
        # An order lifts with its file. Ranks hear of the file only by stepping, so a stop must too.
        orders = Orders(*self.lane.orders)
        if self._steering is None:
            self.lane.obey(*orders._replace(stop=False, scale=None))
        elif self._host.ranks() is not None:
            self.lane.obey(*orders._replace(stop=False))
        if rose and self.rewarm:
            self.controller.apply(Rewarm(self.rewarm))

    def _resumed(self) -> None:
        controller = self.controller
        if self._steering is not None:
            at_zero = controller.step == controller.updates == 0
            self._steering.started(self._host.ranks(), at_zero=at_zero)
        self._rollbacks = None  # So that settling takes no snapshot: the weights may load later.
        self.settle()
        self.forget_snapshots()
        if controller.stopped and controller.updates:
            logger.warning(
                "The plan had stopped by step %d. To train on, change it", controller.step
            )

    def _late_for(self, loss: Any) -> LateLosses | None:
        """None if this loss can be read and acted on at once."""
        ranks = self._host.ranks()
        if (late := self.late) is not None and late.ranks is not ranks:
            # A process group has started or ended.
            waiting, late = late.waiting(), self._new_late()
            if late is not None:
                late.expect(waiting)
            self.late = late
        if late is not None and (self.lane.waiting or ranks is not None):
            return late
        if ranks is not None:
            is_late = self.watches_loss or self._steering is not None
        else:
            is_slow = late is not None or self._host.is_on_device(loss)
            is_late = (
                self.watches_loss and loss is not None and (self.sync_every or 1 + is_slow) > 1
            )
        if is_late and late is None:
            late = self.late = self._new_late()
        return late if is_late else None

    def _new_late(self) -> LateLosses | None:
        period = self.sync_every or min(self.lane.longest_period or _MAX_PERIOD, _DEFAULT_PERIOD)
        carrier = self._host.carrier(period)
        return (
            None if carrier is None else LateLosses(self.lane, carrier, period, self._host.ranks())
        )
