"""Every seeded table, by the name of its file. The timed ones are pytest's, in bench/test_*.py."""

from collections.abc import Callable, Mapping
from functools import partial

import blow_up_delays as alarms
import decision_delays
import forecasts
import plateau_delays
import snapshot_sizes
from decisions import gan, healthy, rates, rescues, reuse, tuning, two_rates
from tables import Table

TABLES: Mapping[str, Callable[[], Table]] = {
    "snapshot-sizes": snapshot_sizes.table,
    "alarms-on-real-logs": partial(alarms.table, "Real log", alarms.real_log_rows),
    "alarms-on-generated-curves": partial(alarms.table, "Curve", alarms.generated_rows),
    "alarms-on-small-trainings": partial(alarms.table, "Training", alarms.training_rows),
    "alarms-on-rising-losses": partial(alarms.table, "Healthy run", alarms.rising_loss_rows),
    "plateau": plateau_delays.table,
    "trend": decision_delays.table,
    "forecasts": partial(forecasts.language_models_table, is_tuning=False),
    "forecasts-on-tuning-families": partial(forecasts.language_models_table, is_tuning=True),
    "forecasts-on-other-runs": forecasts.other_runs_table,
    "tasks": rates.tasks_table,
    "rates": rates.summary_table,
    "rates-by-task": rates.by_task_table,
    "peers": rates.peers_table,
    "peers-by-task": rates.peers_by_task_table,
    "auto-with-no-length": rates.no_length_table,
    "far-starts": tuning.far_starts_table,
    "two-rates": two_rates.summary_table,
    "two-rates-by-task": two_rates.by_task_table,
    "reuse": reuse.summary_table,
    "reuse-by-task": reuse.by_task_table,
    "rescues": rescues.summary_table,
    "rescues-by-task": rescues.by_task_table,
    "clean-runs": rescues.clean_runs_table,
    "healthy-runs": healthy.summary_table,
    "healthy-runs-by-task": healthy.by_task_table,
    "gans": gan.table,
}
