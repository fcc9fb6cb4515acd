"""Every way to calibrate passes on the warnings about its data."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import ai_quant
from ai_quant.calibrator import Calibrator

RECIPE = "static_wi8_ai8"
WARNING = "1 labels for 2 samples"


@pytest.fixture
def _samples(folder):
    """A folder whose last file deserves a warning. Only a whole pass over the data reaches that file."""
    samples = np.load("data.npz")["x"]
    Path("samples").mkdir()
    np.savez("samples/a.npz", x=np.resize(samples, (40, *samples.shape[1:])))
    np.savez("samples/b.npz", x=samples[:2], labels=[1])


pytestmark = pytest.mark.usefixtures("_samples")


@pytest.mark.parametrize(
    "calibrate",
    [
        lambda: ai_quant.calibrate("model.tflite", "samples"),
        lambda: ai_quant.Quantizer("model.tflite", RECIPE).calibrate("samples"),
        lambda: Calibrator("model.tflite").calibrate("samples"),
    ],
    ids=["function", "Quantizer", "Calibrator"],
)
def test_python_warns_at_the_caller(calibrate):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        calibrate()
    (warning,) = [found for found in caught if found.category is ai_quant.QuantizationWarning]
    assert WARNING in str(warning.message) and warning.filename == __file__


def test_a_calibrator_that_is_fed_sample_by_sample_warns_once():
    calibrator = Calibrator("model.tflite")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for sample in np.load("data.npz")["x"][:4]:
            calibrator.calibrate([{"x": sample * 1e5}])
    assert sum("wrongly scaled" in str(found.message) for found in caught) == 1


def test_the_command_prints_them_and_lists_them_in_json(cli):
    values, errors = cli("calibrate model.tflite -d samples -d data.npz -o stats.json --json")
    (warning,) = values["warnings"]
    assert WARNING in warning and f"warning: {warning}" in errors


def test_each_job_of_a_batch_has_those_of_the_calibration_that_it_shares():
    first = ai_quant.run_batch("model.tflite", RECIPE, "samples", workers=1)
    second = ai_quant.run_batch("model.tflite", [RECIPE, "static_wi8_ai16"], "samples", workers=1)
    assert (first.calibrations, second.calibrations) == (1, 0)
    for job in (*first.jobs, *second.jobs):
        assert sum(WARNING in warning for warning in job.warnings) == 1
