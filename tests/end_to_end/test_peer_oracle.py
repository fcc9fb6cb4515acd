"""One script, run under the peer and under ai_quant."""

import json
import subprocess
import sys

import numpy as np
import pytest

import ai_quant
from ai_quant.recipes.library import load_sections
from tests.support import litert, outside
from tests.support.language import layer

OURS, PEER = "ai_quant", "litert_quantizer"
DATA_FREE = ("min_max_uniform_quantize", "OCTAV", "MSE", "HADAMARD_ROTATION", "DECOMPOSED_HADAMARD_ROTATION")
DATA_AWARE = ("GPTQ", "OSCAR", "static")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    pythons, folder = {OURS: sys.executable, PEER: outside.python_with("peer")}, tmp_path_factory.mktemp("oracle")
    (model, data), random = layer((1, 8, 128)), np.random.default_rng(0)
    weights = random.integers(-7, 8, (48, 128)) * random.uniform(0.01, 0.02, (48, 1))
    (folder / "model.tflite").write_bytes(model)
    (folder / "on_grid.tflite").write_bytes(layer((1, 8, 128), weights=weights.astype(np.float32))[0])
    np.savez(folder / "data.npz", **data)
    for package, python in pythons.items():
        command = [python, "-B", "-m", "tests.support.peer_script", package, folder]
        done = subprocess.run(command, cwd=outside.PROJECT, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
    return folder


def saved(runs, part):
    return [json.loads((runs / package / "facts.json").read_text())[part] for package in (OURS, PEER)]


def snr(runs, quantized, name):
    """An algorithm that sees no data is judged on noise, which weighs all weights alike."""
    noise = {"x": np.random.default_rng(0).normal(size=(32, 1, 8, 128)).astype(np.float32)}
    data = dict(np.load(runs / "data.npz")) if name in DATA_AWARE else noise
    return litert.worst_snr(runs / "model.tflite", quantized, data)


def test_the_calls_give_the_same_answers_and_files(runs):
    ours, peers = saved(runs, "facts")
    assert ours == peers


def test_the_builtins_have_the_same_rules(runs):
    def meaning(content):
        return {section: recipe.ordered for section, recipe in load_sections(content).items()}

    ours, peers = saved(runs, "builtins")
    assert len(peers) > 20
    assert {name: meaning(ours[name]) for name in peers} == {name: meaning(peers[name]) for name in peers}


@pytest.mark.parametrize("name", [*DATA_FREE, *DATA_AWARE])
def test_each_algorithm_is_as_close_to_float_as_the_peers(name, runs):
    ours, peers = (snr(runs, runs / package / f"{name}.tflite", name) for package in (OURS, PEER))
    if name != "static":
        # The peer uses the int4 value -8, which ai_quant does only for runtimes that compute it rightly.
        recipe, stats = (runs / OURS / f"{name}_{part}.json" for part in ("recipe", "statistics"))
        same_grid = snr(runs, ai_quant.quantize(runs / "model.tflite", recipe, stats=stats, runtime="litert-2.4"), name)
        assert ours > same_grid - 20 * np.log10(15 / 14)  # the ratio of the two grids' steps
        ours = same_grid
    assert ours > peers - 0.3


def test_recovery_finds_the_peers_codes(runs):
    ours, peers = (litert.ops(runs / side / "dequantized_weight_recovery.tflite")[0].inputs[1] for side in (OURS, PEER))
    assert np.array_equal(ours.data, peers.data) and ours.scale == pytest.approx(peers.scale, rel=1e-5)


@pytest.mark.parametrize("name", ["GPTQ", "OSCAR"])
def test_the_peers_saved_recipe_and_statistics_serve_here(name, runs):
    recipe, stats = (runs / PEER / f"{name}_{part}.json" for part in ("recipe", "statistics"))
    result = ai_quant.quantize(runs / "model.tflite", recipe, stats=stats)
    assert snr(runs, result, name) == pytest.approx(snr(runs, runs / OURS / f"{name}.tflite", name), abs=1)
