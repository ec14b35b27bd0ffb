import pytest
from ranks import agreed_by


@pytest.fixture(scope="module")
def agreed(tmp_path_factory):
    return agreed_by("zero.py", tmp_path_factory.mktemp("zero"), env={"DS_ACCELERATOR": "cpu"})


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("way", ["by hand", "engine", "transformers", "lightning"])
def test_each_zero_stage_trains_on_the_plan_and_its_rules(agreed, way, stage):
    expected = [0.1, 0.09, 0.081, 0.0729 / 2, 0.06561 / 2]
    assert agreed[f"{way} {stage}"] == pytest.approx(expected, rel=1e-4)


def test_a_plan_with_rollback_is_refused(agreed):
    assert "DeepSpeed keeps weights" in agreed["rollback"]


def test_under_fp16_a_loss_that_is_nan_for_good_ends_the_run_or_the_set_up_is_refused(agreed):
    assert agreed["fp16"] == [6, 3]
    assert "Leave lr_scheduler= out" in agreed["fp16 under the engine"]
