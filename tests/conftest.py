import os

import pytest
from hypothesis import HealthCheck, settings
from support import ROOT

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Trackers stay offline, and no library reports its use.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("PACELINE_EXAMPLES", "150")),
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real training logs in ../shared/data are absent")
    return folder
