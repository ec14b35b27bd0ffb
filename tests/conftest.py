import os
import random
import sys

import numpy as np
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


@pytest.fixture(autouse=True)
def seeded_generators():
    """A test draws the same numbers in every run. Keras takes its seeds from Python's generator."""
    random.seed(0)
    np.random.seed(0)
    if "torch" in sys.modules:  # The core's tests run without it.
        sys.modules["torch"].default_generator.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real training logs in ../shared/data are absent")
    return folder
