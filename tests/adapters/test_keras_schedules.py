import json
import pickle
import zipfile

import pytest
from keras_support import BACKEND, IS_TF_KERAS, fit, keras, probe
from pytest import approx

import paceline as pace
from paceline.keras import CosineLRSchedule, LearningRateSchedule

SGDR = pace.sgdr(0.1, 0.01, 3)


@pytest.mark.parametrize("jit_compile", [False, True] if BACKEND == "tensorflow" else ["auto"])
def test_the_table_gives_each_update_its_rate_and_its_last_value_holds(jit_compile):
    model = probe(keras.optimizers.SGD(LearningRateSchedule(SGDR, 5)), jit_compile=jit_compile)
    assert fit(model, [1] * 8) == approx(SGDR([0, 1, 2, 3, 4, 5, 5, 5]), abs=1e-7)


def test_it_round_trips_through_a_keras_file_as_text(tmp_path):
    model, path = probe(keras.optimizers.SGD(LearningRateSchedule(SGDR, 50))), tmp_path / "m.keras"
    fit(model, [1] * 2)
    model.save(str(path))
    with zipfile.ZipFile(path) as archive:
        assert b'{"schedule": "sgdr(0.1, 0.01, 3)", "steps": 50}' in archive.read("config.json")
    assert fit(keras.models.load_model(str(path)), [1] * 3) == approx(SGDR([2, 3, 4]), abs=1e-7)


def test_it_pickles_and_takes_plain_steps():
    schedule = pickle.loads(pickle.dumps(LearningRateSchedule("sgdr(0.1, 0.01, 3)", 9)))
    assert float(schedule(4)) == approx(SGDR(4))


if not IS_TF_KERAS:

    def test_under_accumulation_the_documented_form_counts_updates():
        schedule = LearningRateSchedule(SGDR(pace.step // 2), 6)
        model = probe(keras.optimizers.SGD(schedule, gradient_accumulation_steps=2))
        assert fit(model, [1] * 6)[1::2] == approx(SGDR([0, 1, 2]), abs=1e-7)


def test_a_table_past_the_limit_is_refused_and_points_to_the_callback():
    with pytest.raises(ValueError, match=r"at most 2\^24.*paceline.keras.Scheduler"):
        LearningRateSchedule(SGDR, 2**24 + 1)
    with pytest.raises(ValueError, match="float32"):
        LearningRateSchedule(1e300, 5)


def test_cosine_lr_schedule_gives_the_original_values(data):
    for case in json.loads((data / "cosine-lr-schedule.json").read_text()):
        schedule = CosineLRSchedule(**case["arguments"])
        values = [schedule.get_lr_for_epoch(epoch) for epoch in range(400)]
        assert values == approx(case["values_from_epoch_0"], rel=1e-12, abs=1e-16)


def test_cosine_lr_schedule_drives_keras_own_callback():
    callback = keras.callbacks.LearningRateScheduler(CosineLRSchedule(0.1, 0.02, 2))
    assert fit(probe(), [1], callback, epochs=4) == approx([0.1, 0.06, 0.02, 0.097], abs=1e-7)
