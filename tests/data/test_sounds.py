"""Sound files as samples: their formats, rates and channels, and their features."""

import sys

import numpy as np
import pytest
import soundfile

from ai_quant import SoundFolder
from ai_quant.data.samples import Samples
from ai_quant.errors import DataError
from ai_quant.litert.model.builder import Builder
from tests.support.litert import snr_db
from tests.support.nets import Net

TF_OPTIONS = "window=30,hop=20,low=20,high=4000"


def taking(*shape, dtype="float32", **fields):
    builder = Builder()
    builder.input("x", shape, dtype, **fields)
    builder.end_subgraph({"y": builder.tensor("y", (1, 2))}, "main")
    return builder.graph()


def read(path, graph, **options):
    samples = Samples(graph, SoundFolder(path, **options) if options else path)
    return [feed["x"] for _, feed in samples], samples


def tone(rate, seconds=1.0, hertz=440):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)


@pytest.fixture
def chirp(tmp_path):
    time = np.arange(16000) / 16000
    sound = 0.5 * np.sin(2 * np.pi * (200 * time + 1500 * time**2))
    soundfile.write(tmp_path / "a.wav", sound + 0.01 * np.random.default_rng(0).standard_normal(16000), 16000, "FLOAT")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "rate", "subtype"),
    [
        ("a.wav", 16000, "PCM_16"),
        ("a.WAV", 8000, "PCM_U8"),
        ("a.wav", 44100, "PCM_24"),
        ("a.flac", 48000, None),
        ("a.ogg", 22050, None),
        ("a.mp3", 44100, None),
    ],
)
def test_any_format_rate_and_channels_give_the_same_waveform(tmp_path, name, rate, subtype):
    soundfile.write(tmp_path / name, np.outer(tone(rate), (1.5, 0.5)), rate, subtype)
    (values,), samples = read(tmp_path, taking(1, 16000))
    assert snr_db(tone(16000), values[0]) > 20
    assert any("--sample-rate" in warning for warning in samples.warnings) == (rate != 16000)


def test_a_clip_takes_the_inputs_length_rate_and_type(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(16000), 16000)
    (padded,), _ = read(tmp_path, taking(1, 12000, 1), sample_rate=8000)
    assert snr_db(np.pad(tone(8000), (0, 4000)), padded.ravel()) > 40
    (cut,), samples = read(tmp_path, taking(4000, dtype="int16"))
    assert np.abs(cut - 32768 * tone(16000, 0.25)).max() <= 1 and "first 0.25 s" in samples.warnings[0]
    (whole,), _ = read(tmp_path, taking(1, 1, shape_signature=(1, -1)))
    assert whole.shape == (1, 16000)


# Five evenly spaced values and the last but five, from transformers' WhisperFeatureExtractor and from tf.signal.
@pytest.mark.parametrize(
    ("features", "shape", "expected"),
    [
        ("whisper", (1, 80, 100), [1.167, -0.003, 0.042, 0.11, 0.159, 0.195]),
        (f"log-mel,{TF_OPTIONS}", (1, 49, 40, 1), [-1.503, -0.693, 4.566, -1.211, -1.765, 4.32]),
        (f"mfcc,{TF_OPTIONS}", (1, 49, 10), [-3.564, -2.534, 2.161, -5.358, -0.274, 0.344]),
    ],
)
def test_features_are_those_of_the_usual_libraries(chirp, features, shape, expected):
    (values,), _ = read(chirp, taking(*shape), features=features)
    assert values.shape == shape
    np.testing.assert_allclose(values.ravel()[:: values.size // 5 - 1], expected, atol=2e-3)


def test_the_number_of_bands_tells_which_axis_is_time(chirp):
    (usual,), _ = read(chirp, taking(1, 49, 40), features="log-mel")
    (turned,), _ = read(chirp, taking(1, 40, 49), features="log-mel,bands=40")
    np.testing.assert_array_equal(usual[0], turned[0].T)


def test_class_folders_are_labels(tmp_path, cli):
    random = np.random.default_rng(0)
    for name, hertz in (("high", 2000), ("low", 300)):
        (tmp_path / "clips" / name).mkdir(parents=True)
        for number in range(8):
            sound = tone(16000, 0.1, hertz) + 0.01 * random.standard_normal(1600)
            soundfile.write(tmp_path / "clips" / name / f"{number}.flac", sound, 16000)
    net = Net()
    slope = np.tile(np.linspace(-0.1, 0.1, 16, dtype=np.float32), 8)
    scores = net.dense(net.reshape(net.feed("x", (1, 8, 16)), 1, 128), weights=np.stack([slope, -slope]))
    (model := tmp_path / "model.tflite").write_bytes(net.model(scores))
    report, _ = cli(f"quantize {model} -r static_wi8_ai8 -d {tmp_path / 'clips'} --features log-mel --json")
    assert report["float_accuracy"] == report["accuracy"] == 1


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 80, 100), {}, "no waveform; name its --features"),
        ((1, 16000), {"features": "mfcc"}, "leave out --features"),
        ((1, 64, 100), {"features": "whisper"}, "no axis of the input has 80 or 128"),
        ((1, 80, 100), {"features": "whisper", "sample_rate": 8000}, "sample_rate: 8000"),
        ((1, 49, 40), {"features": "wisper"}, 'did you mean "whisper"'),
        ((1, 49, 40), {"features": "mfcc,hops=3"}, 'did you mean "hop"'),
        ((1, 49, 40), {"features": "mfcc,hop=nan"}, "hop: .* is not valid"),
        ((1, 49, 40), {"features": "mfcc,high=9000"}, "at most 8000 Hz"),
        ((1, 49, 40), {"features": "mfcc,fft=64"}, "give an fft from"),
    ],
)
def test_options_that_cannot_be_right_are_refused(chirp, shape, options, message):
    with pytest.raises(DataError, match=message):
        read(chirp, taking(*shape), **options)


def test_a_file_that_cannot_be_read_is_named(chirp, monkeypatch):
    (chirp / "b.wav").write_bytes(b"RIFF and no more")
    with pytest.raises(DataError, match=r"b\.wav: it cannot be read as sound"):
        read(chirp, taking(1, 16000))
    soundfile.write(chirp / "b.wav", np.zeros(0), 16000)
    with pytest.raises(DataError, match=r"b\.wav: it holds no sound"):
        read(chirp, taking(1, 16000))
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(DataError, match=r"\[sound\]"):
        read(chirp, taking(1, 16000))
