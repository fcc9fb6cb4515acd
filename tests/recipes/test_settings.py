"""What derives from the one declaration of each setting."""

import argparse

import pytest

from ai_quant.app.cli.arguments import parse
from ai_quant.app.cli.data import add_data
from ai_quant.app.cli.options import settings_of
from ai_quant.data.sources.choice import OPTIONS
from ai_quant.recipes.settings import DECLARATIONS, Settings
from tests.recipes.test_recipe_schema import EVERY_SETTING

FLAGS = {
    "--masks off": {"masks": "off"},
    "--mask-floor -9": {"mask_floor": -9},
    "--state a=b --state c=d": {"state": {"a": "b", "c": "d"}},
    "--no-adjust-convolutions": {"adjust_convolutions": False},
    "--prompt 1,2 --stop 0": {"prompt": [1, 2], "stop": [0]},
    "--export-only": {"export_only": True},
    "--recovery bias,ranges --recovery equalize": {"recovery": ["equalize", "ranges", "bias"]},
    "--memory 2GB": {"memory": 2 * 10**9},
    "--effort quick": {"effort": "quick"},
    "": {},
}


@pytest.mark.parametrize(("flags", "expected"), FLAGS.items())
@pytest.mark.parametrize("command", ["quantize", "explain", "batch"])
def test_flags_become_settings(command, flags, expected):
    arguments = parse([command, "model.tflite", *flags.split()])
    assert Settings().updated(settings_of(arguments)).to_json() == expected


@pytest.mark.parametrize("line", ["quantize m", "tune m -d d --min-snr 1", "calibrate m -d d -o o"])
def test_a_command_has_the_flags_that_are_declared_for_it(line):
    declared = {name for name, declaration in DECLARATIONS.items() if line.split()[0] in declaration.commands}
    assert vars(parse(line.split())).keys() & DECLARATIONS.keys() == declared


def test_calibration_keeps_only_the_settings_that_it_reads():
    settings = Settings().updated(EVERY_SETTING)
    ranges = {"masks", "mask_floor", "state", "hold_out", "trust_data", "prompt", "stop", "link", "companion"}
    assert settings.for_observed_ranges().to_json().keys() == ranges
    assert settings.for_calibration().to_json() == {
        key: value for key, value in settings.to_json().items() if key in {*ranges, "memory", "overrides"}
    }


def test_every_reading_option_has_a_flag():
    parser = argparse.ArgumentParser()
    add_data(parser)
    assert set(parser.get_default("reading_options")) == set(OPTIONS)
