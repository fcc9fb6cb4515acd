"""The C kernel gives NumPy's bits, in each variant that this CPU runs."""

import itertools
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ai_quant.base import parallel
from ai_quant.litert.model.constants import InMemory
from ai_quant.litert.model.edit import Edit
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.writer import model_bytes
from ai_quant.numerics import dtypes, kernels, packing
from tests.support import litert, rules
from tests.support.fast import quantized
from tests.support.nets import Net
from tests.support.outside import PROJECT

NO_KERNEL = pytest.mark.skip(reason="the C kernel is not built")
each_variant = pytest.mark.parametrize("variant", kernels.AVAILABLE[:-1] or [pytest.param(None, marks=NO_KERNEL)])
SIGNED = st.sampled_from(["int8", "int4", "int2"])
WIDTHS = st.sampled_from([1, 3, 4, 8, 12, 36, 127, 128, 132, 1024, 1028, 2500])
EDGES = [0.0, -0.0, 1e-45, 1e-38, 2.0**-60, 2.0**-24, 2.0**-14, 65280.0, 65504.0, 65280.0 * 7, 3.4028235e38]


@contextmanager
def using(variant):
    with mock.patch.object(kernels, "_variant", kernels.AVAILABLE.index(variant)):
        yield


@st.composite
def groups(draw, widths=WIDTHS):
    """Finite values of all magnitudes, with ties, and at times not aligned."""
    random, shape = np.random.default_rng(draw(st.integers(0, 2**32))), (draw(st.integers(1, 70)), draw(widths))
    values = {
        "normal": lambda: random.standard_normal(shape) * 2.0 ** draw(st.integers(-150, 120)),
        "mixed": lambda: random.standard_normal(shape) * 2.0 ** random.integers(-40, 25, (shape[0], 1)),
        "ties": lambda: random.integers(-(last := draw(st.sampled_from([2, 14, 254]))), last + 1, shape) / 2,
        "one sign": lambda: random.random(shape) * random.choice([-1, 0, 1], (shape[0], 1)),
        "edges": lambda: random.choice(EDGES, (shape[0], 1)) * random.choice([-1, -0.5, 0, 0.25, 1], shape),
        "bits": lambda: np.nan_to_num(random.integers(0, 2**32, shape, np.uint32).view(np.float32)),
    }[draw(st.sampled_from(["normal", "mixed", "ties", "one sign", "edges", "bits"]))]().astype(np.float32)
    shift = draw(st.sampled_from([0, 0, 1]))
    return np.frombuffer(bytes(shift) + values.tobytes(), np.float32, offset=shift).reshape(shape)


def assert_same_bits(variant, function, *arguments):
    results = []
    for name in (variant, kernels.NUMPY):
        with using(name):
            result = function(*arguments)
        results.append([part.tobytes() for part in (result if isinstance(result, tuple) else [result])])
    assert results[0] == results[1]


@each_variant
@settings(max_examples=200)
@given(groups(), SIGNED)
def test_channels(variant, values, dtype):
    assert_same_bits(variant, kernels.encode_channels, values, dtype)


@each_variant
@settings(max_examples=200)
@given(groups(st.sampled_from([32, 64, 128, 256])), SIGNED)
def test_blocks(variant, values, dtype):
    assert_same_bits(variant, kernels.encode_blocks, values, dtype)


@each_variant
@settings(max_examples=200)
@given(groups(), SIGNED | st.sampled_from(["uint8", "uint4"]), st.booleans(), st.integers(-60, 60), st.integers(0, 99))
def test_given_qparams(variant, values, dtype, narrow, exponent, seed):
    random = np.random.default_rng(seed)
    scale = random.choice([1.0, 0.013, 2.0**exponent], len(values)).astype(np.float32)
    zero_point = random.integers(*dtypes.integer_range(dtype), len(values), endpoint=True)
    assert_same_bits(variant, kernels.encode_with_qparams, values, scale, zero_point, dtype, narrow)


@each_variant
def test_float16_at_and_around_every_tie(variant):
    spacing = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (spacing[1:] + spacing[:-1]) / 2
    values = np.concatenate([spacing, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32(EDGES[:5])])
    with np.errstate(over="ignore"):
        for odd in (65519.99, 65520, np.inf, np.nan):
            assert_same_bits(variant, kernels.cast, np.concatenate([values, -values, np.float32([odd])]), "float16")


@pytest.mark.parametrize("variant", kernels.AVAILABLE)
@given(groups(), st.sampled_from([1.0, np.inf, -np.inf, np.nan, -np.nan]), st.integers(0))
def test_extremes(variant, values, odd, place):
    values = values.copy()
    values.flat[place % values.size] = odd
    arrays = [*values, values.T, values[:0], None]
    with using(variant):
        np.testing.assert_array_equal(kernels.extremes(values), (values.min(1), values.max(1)))
        bounds = kernels.bounds_of_each(arrays)
    wanted = [(np.fmin.reduce(array, None), np.fmax.reduce(array, None)) for array in arrays[:-2]]
    np.testing.assert_array_equal(bounds, [*wanted, (np.inf, -np.inf), (np.inf, -np.inf)])


@pytest.mark.parametrize("variant", kernels.AVAILABLE)
@pytest.mark.parametrize("encode", [kernels.encode_channels, kernels.encode_blocks])
def test_quantized_values_are_the_nearest_and_only_finite_values_have_any(variant, encode):
    values = np.random.default_rng(0).standard_normal((70, 32), np.float32)
    with using(variant):
        stored, scales = encode(values, "int4")
        spacing = scales.astype(np.float32)[:, None]
        levels = packing.unpack(stored, "int4", 0, values.size).reshape(values.shape)
        assert np.all(np.abs(levels * spacing - values) <= spacing * 0.5001) and np.all(np.abs(levels).max(1) == 7)
        for odd in (np.nan, np.inf, -np.inf):
            values[-1, -1] = odd
            with pytest.raises(kernels.NotFiniteError):
                encode(values, "int4")


def with_ternary_weights(model):
    """Return the float model with each weight rounded to 0, or to plus or minus the peak of its row."""
    edit = Edit(read_model(model))
    for op in edit.graph.ops("FULLY_CONNECTED"):
        weights = edit.graph.constant(op.inputs[1]).values()
        peaks = np.abs(weights).max(1, keepdims=True)
        edit.make_constant(op.inputs[1], InMemory(np.rint(weights / peaks) * peaks))
    return model_bytes(edit.finish())


@pytest.mark.parametrize(
    ("recipe", "floor_db"),
    [
        ("dynamic_wi8_afp32", 30),
        ("dynamic_wi4b32_afp32", 14),
        ("dynamic_wi2c_afp32", 30),
        ("fp16", 60),
        ([rules.dynamic(8, "TENSORWISE")], 30),
    ],
)
def test_a_file_is_the_same_whatever_the_kernel_and_the_threads(monkeypatch, recipe, floor_db):
    net = Net(samples=2)
    model = net.model(net.dense(net.dense(net.feed("x", (1, 1024)), 2080), 33))
    files = set()
    for variant, threads in itertools.product(kernels.AVAILABLE, ("1", "3")):
        monkeypatch.setenv(parallel.THREADS_VARIABLE, threads)
        with using(variant):
            files.add(quantized(model, recipe))
    (written,) = files
    assert len(written) < 0.55 * len(model)
    # Two bits leave too little of the float model's result to judge by.
    reference = with_ternary_weights(model) if recipe == "dynamic_wi2c_afp32" else model
    assert litert.worst_snr(reference, written, net.data) > floor_db


def test_an_install_without_a_compiler_gives_the_same_file(tmp_path):
    pytest.importorskip("setuptools")
    source, installed = tmp_path / "source", tmp_path / "installed"
    for name in ("ai_quant", "recipes"):
        shutil.copytree(PROJECT / name, source / name, ignore=shutil.ignore_patterns("*.so", "*.pyd", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(PROJECT / name, source)
    environment = {**os.environ, "CC": "false", "PYTHONPATH": str(installed)}
    build = [sys.executable, "setup.py", "build", "--build-lib", installed]
    subprocess.run(build, cwd=source, env=environment, check=True, capture_output=True)
    net = Net(samples=1)
    (tmp_path / "model.tflite").write_bytes(model := net.model(net.dense(net.feed("x", (1, 256)), 256)))
    script = """
import ai_quant, ai_quant.numerics.kernels as kernels
assert kernels.AVAILABLE == ("numpy",)
ai_quant.quantize("model.tflite", "dynamic_wi4b32_afp32", output="out.tflite")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "out.tflite").read_bytes() == quantized(model, "dynamic_wi4b32_afp32")


@each_variant
@given(st.integers(1, 40), st.integers(1, 200), st.integers(1, 5), st.integers(0, 99))
def test_rounding_errors(variant, places, count, trials, seed):
    random = np.random.default_rng(seed)
    values = random.integers(-40, 40, (places, count)).astype(np.float32) / 4
    mass, inverses = random.random((places, count), np.float32), 2 * random.random((trials, count), np.float32)
    inverses[0] = 2  # which gives ties
    assert_same_bits(variant, kernels.rounding_errors, values, mass, inverses, -8, 7)
    scaled = values * inverses[:, None].astype(float)
    expected = (np.square(scaled - np.clip(np.rint(scaled), -8, 7)) * mass).sum(1)
    assert np.allclose(kernels.rounding_errors(values, mass, inverses, -8, 7), expected, 1e-4, 1e-4)


@each_variant
@given(st.integers(1, 3), st.integers(1, 32), st.integers(1, 200), st.integers(0, 99))
def test_feeding_errors_back(variant, count, width, rows, seed):
    def fed_back():
        random = np.random.default_rng(seed)
        gains = random.standard_normal((count, width, width), np.float32) / width
        wanted, weights = 3 * random.standard_normal((2, count, width, rows), np.float32)
        grid = 0.1 + random.random((count, width + 2, rows), np.float32)
        grid[:, -2:] = np.sort(random.integers(-8, 8, (count, 2, rows)), 1)
        kernels.feed_back(gains, wanted, weights, grid)
        assert np.all((grid[:, -2:-1] <= wanted) & (wanted <= grid[:, -1:]))
        return wanted.astype(np.int8), weights

    assert_same_bits(variant, fed_back)
