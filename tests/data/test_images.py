"""Folders of images, and the warning for samples that look wrongly scaled."""

import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ai_quant
from ai_quant.data.metadata import class_names, input_metadata
from ai_quant.data.samples import Samples
from ai_quant.data.sources.images import ImageFolder
from ai_quant.errors import DataError, OutputError
from ai_quant.litert.model.reader import read_model
from tests.support import outside
from tests.support.nets import Net
from tests.support.task_metadata import metadata_bytes, with_metadata

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


def classifier(shape=(1, 6, 8, 3), classes=3, gain=1.0, **fields):
    net = Net()
    flat = net.reshape(net.feed("x", shape, **fields), shape[0], -1)
    depth = net.shape(flat)[-1]
    net.end(net.dense(flat, weights=net.normal(classes, depth, scale=gain * depth**-0.5)), signature="main")
    return net


def save(path, pixels=PIXELS, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def read(model, data):
    samples = Samples(read_model(model if isinstance(model, bytes) else model.model()), data)
    return np.concatenate([feed["x"] for _, feed in samples]), samples


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"scale": 1}, PIXELS),
        ({"mean": 127.5, "std": 127.5}, PIXELS / 127.5 - 1),
        ({"mean": (1, 2, 3), "scale": 0.5, "channels": "BGR"}, (PIXELS[..., ::-1] - np.array([1, 2, 3])) / 2),
    ],
)
def test_pixels_are_normalized(tmp_path, options, expected):
    save(tmp_path / "a.png")
    values, _ = read(classifier(), ImageFolder(tmp_path, **options))
    assert values[0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(1, PIXELS), (2, PIXELS[:, ::-1]), (3, PIXELS[::-1, ::-1]), (6, np.rot90(PIXELS)), (8, np.rot90(PIXELS, -1))],
)
def test_exif_rotation_is_undone(tmp_path, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    save(tmp_path / "a.png", stored, exif=exif)
    assert np.array_equal(read(classifier(), ImageFolder(tmp_path, scale=1))[0][0], PIXELS)


def test_each_way_to_save_a_grey_image_gives_its_pixels(tmp_path):
    grey = Image.fromarray(PIXELS[..., 0])
    for mode, name in {"L": "a.PNG", "LA": "b.png", "RGBA": "c.tif", "P": "d.gif", "RGB": "e.bmp"}.items():
        save(tmp_path / name, grey.convert(mode))
    save(tmp_path / "cmyk.tiff", grey.convert("CMYK"))
    save(tmp_path / "deep.png", PIXELS[..., 0].astype(np.uint16) * 257)
    for junk in ("Thumbs.db", "._a.png", "notes.txt"):
        (tmp_path / junk).write_text("junk")
    for channels in (1, 3):
        values, samples = read(classifier((1, 6, 8, channels), gain=0.01), ImageFolder(tmp_path, scale=1))
        assert len(values) == 7 and (values == PIXELS[..., :1]).all() and not samples.warnings


def test_transparency_shows_white_unless_the_model_takes_it(tmp_path):
    rgba = np.dstack([PIXELS, np.repeat([[0] * 4 + [255] * 4], 6, 0).astype(np.uint8)])
    data = ImageFolder(save(tmp_path / "a.png", rgba), scale=1)
    values = read(classifier(), data)[0][0]
    assert (values[:, :4] == 255).all() and np.array_equal(values[:, 4:], PIXELS[:, 4:])
    assert np.array_equal(read(classifier((1, 6, 8, 4)), data)[0][0], rgba)


def test_resizing(tmp_path):
    def seen(shape, **options):
        return read(classifier(shape), ImageFolder(save(tmp_path / "a.png"), scale=1, **options))[0][0]

    stretched = Image.fromarray(PIXELS).resize((5, 5), Image.Resampling.BILINEAR)
    assert np.array_equal(seen((1, 5, 5, 3)), stretched)
    assert np.array_equal(seen((1, 6, 6, 3), resize="crop"), PIXELS[:, 1:7])
    assert np.array_equal(seen((1, 4, 4, 3), crop=2 / 3), PIXELS[1:5, 2:6])
    assert np.array_equal(seen((1, 8, 8, 3), resize="pad"), np.pad(PIXELS, ((1, 1), (0, 0), (0, 0))))
    assert np.array_equal(seen((1, 3, 6, 8)), np.moveaxis(PIXELS, -1, 0))
    assert np.array_equal(seen((1, 6, 8)), Image.fromarray(PIXELS).convert("L"))
    assert np.array_equal(seen((1, 144), size=(6, 8)), PIXELS.ravel())


def test_metadata_gives_the_defaults_and_the_classes(tmp_path):
    for name in ("Sea_lion", "ant"):
        save(tmp_path / name / "a.png")
    graph = classifier(shape_signature=(1, -1, -1, 3)).graph()
    model = with_metadata(graph, metadata_bytes([127.5], [127.5], (6, 8)), ["none", "ant", "sea lion"])
    values, samples = read(model, tmp_path)
    assert values[0] == pytest.approx(PIXELS / 127.5 - 1, abs=1e-6)
    assert samples.labels.tolist() == [2, 1] and not samples.warnings


def test_damaged_metadata_never_raises():
    content, graph = metadata_bytes([1, 2, 3], [4], (6, 8)), classifier().graph()
    means = set()
    for position in range(len(content)):
        damaged = read_model(with_metadata(graph, content[:position] + b"\xf7" + content[position + 1 :], ["a"]))
        means.add(input_metadata(damaged, damaged.tensors[damaged.subgraphs[0].inputs[0]]).mean)
        assert class_names(damaged) in ([], ["a"])
    assert means >= {(), (1, 2, 3)}


@pytest.mark.parametrize(("gain", "blacks", "white"), [(1, [0, -1], 1), (1 / 255, [0], 255)])
def test_without_metadata_each_plausible_scaling_takes_its_turn(tmp_path, gain, blacks, white):
    for number in range(8):
        save(tmp_path / f"{number}.png")
    values, samples = read(classifier(gain=gain), tmp_path)
    for some in (values, values[::2]):  # as a subset takes them
        for black in blacks:
            matches = [np.allclose(value, black + PIXELS / 255 * (white - black), atol=1e-4) for value in some]
            assert sum(matches) == len(some) / len(blacks)
    assert [f"tried from 0 to {white}" in warning for warning in samples.warnings] == [True]


@pytest.mark.parametrize(("dtype", "offset"), [("uint8", 0), ("int8", 128)])
def test_an_integer_input_gets_the_pixels(tmp_path, dtype, offset):
    net = Net()
    net.end(net.op("CAST", net.feed("x", values=np.zeros((1, 1, 6, 8, 3), dtype))), signature="main")
    assert np.array_equal(read(net, save(tmp_path / "a.png"))[0][0], PIXELS.astype(int) - offset)


@pytest.mark.parametrize(
    ("names", "count", "classes", "labels", "warning"),
    [
        (["cat", "Dog", "ant"], 3, None, {"Dog": 0, "ant": 1, "cat": 2}, None),
        (["no", "yes"], 1, None, {"no": 0, "yes": 1}, None),
        (["2", "10"], 12, None, {"2": 2, "10": 10}, None),
        (list(map(str, range(11))), 11, None, {str(n): n for n in range(11)}, '"10" before "2"'),
        (["cat", "ant"], 3, ["dog", "Cat", "ant"], {"cat": 1, "ant": 2}, None),
        (["day1", "day2"], 3, None, None, "not used as labels"),
        (["train"], 3, None, None, None),
    ],
)
def test_subfolders_are_labels(tmp_path, names, count, classes, labels, warning):
    for index, name in enumerate(names):
        for copy in range(2):
            save(tmp_path / name / "deeper" / f"{copy}.png", np.full_like(PIXELS, index + 1))
    values, samples = read(classifier(classes=count), ImageFolder(tmp_path, scale=1, classes=classes))
    order = [names[int(value) - 1] for value in values[:, 0, 0, 0]]
    assert sorted(order[: len(names)]) == sorted(names)
    assert samples.labels is None if labels is None else samples.labels.tolist() == [labels[name] for name in order]
    assert [warning in message for message in samples.warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resize": "corp"}, 'did you mean "crop"'),
        ({"crop": 224}, "no fraction"),
        ({"scale": 1, "std": 1}, "give one of them"),
        ({"std": 0}, "erase"),
        ({"mean": "grey"}, "not valid"),
        ({"mean": (1, 2)}, "3 channels"),
        ({"mean": (0.485, 0.456, 0.406), "std": 0.22}, "multiply both by 255"),
        ({"size": 32}, "leave the size out"),
        ({"classes": ["cats"]}, 'did you mean "cats"'),
    ],
)
def test_bad_options(tmp_path, options, message):
    save(tmp_path / "cat" / "a.png")
    with pytest.raises(DataError, match=message):
        read(classifier(), ImageFolder(tmp_path, **options))


def test_bad_folders_and_files(tmp_path, monkeypatch):
    def refuses(message, data=tmp_path, model=None):
        with pytest.raises(DataError, match=message):
            read(model or classifier(), data)

    refuses("holds no image")
    refuses("cannot be read", ImageFolder(tmp_path / "missing"))
    whole = save(tmp_path / "a.png").read_bytes()
    refuses("is no image", model=classifier((1, 64)))
    refuses("any size", model=classifier(shape_signature=(1, -1, -1, 3)))
    (tmp_path / "b.png").write_bytes(whole[:80])
    refuses(r"b\.png: truncated")
    (tmp_path / "b.png").write_text("%!PS-Adobe-3.0 EPSF-3.0")
    refuses(r"b\.png: not an image")
    monkeypatch.setattr("ai_quant.data.sources.pictures.MAX_PIXELS", 40)
    refuses("over the limit")


def test_the_command_line_gives_the_bytes_of_arrays_and_spares_the_images(folder, cli):
    model = classifier().model()
    Path("model.tflite").write_bytes(model)
    image = save(folder / "images" / "a.png")
    os.link(image, "link.png")
    line = "quantize model.tflite -r static_wi8_ai8 -d images --mean 128 --scale 1/128 --channels bgr --force -o"
    cli(f"{line} images/out.tflite")
    cli(f"{line} images/out.tflite")
    expected = ai_quant.quantize(model, "static_wi8_ai8", [PIXELS[..., ::-1] / 128 - 1])
    assert Path("images/out.tflite").read_bytes() == expected.quantized_model
    for output in ("images/a.png", "link.png"):
        assert "is an input" in cli(f"{line} {output}", 2)[1]
    with pytest.raises(OutputError, match="is an input"):
        ai_quant.quantize(model, data=ImageFolder("images")).export_model(image, overwrite=True)
    assert '"mean" does not apply' in cli("quantize model.tflite -d data.npz --mean 3", 2)[1]
    assert "name them with -d" in cli("quantize model.tflite --mean 3", 2)[1]


def test_images_are_streamed(tmp_path):
    for number in range(200):
        os.link(tmp_path / "0.png", tmp_path / f"{number}.png") if number else save(tmp_path / "0.png")
    samples = Samples(classifier((1, 64, 64, 3)).graph(), tmp_path)
    tracemalloc.start()
    total = sum(feed["x"].nbytes for _, feed in samples)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < total / 2


@pytest.mark.parametrize(
    ("stated", "low", "high", "is_wrong"),
    [(127.5, -1, 1, False), (127.5, 0, 255, True), (127.5, 0, 1, True), (0, 0, 1, False), (0, -1, 1, True)],
)
def test_the_scale_is_held_against_the_metadata(stated, low, high, is_wrong):
    model = with_metadata(classifier().graph(), metadata_bytes([stated], [255 - stated]))
    _, samples = read(model, np.random.default_rng(0).uniform(low, high, (8, 6, 8, 3)))
    assert ["wrongly scaled" in warning for warning in samples.warnings] == [True] * is_wrong


def test_features_that_were_not_standardized_are_doubted():
    rows = np.random.default_rng(0).normal(size=(8, 12))
    assert not read(classifier((1, 12)), rows)[1].warnings
    assert "normalize the samples" in read(classifier((1, 12)), rows * 5000)[1].warnings[0]


@pytest.mark.parametrize("path", outside.each("models/real/*.tflite"))
def test_published_models_accept_their_scale_and_doubt_another(path):
    def warnings(arrays):
        samples = Samples(graph, arrays)
        samples.head()
        return samples.warnings

    graph, ((name, values),) = read_model(path), outside.samples(path)[0].items()
    assert not warnings({name: values})
    if values.ndim == 4 and values.min() >= -1:
        wrong = values / 255 if values.max() > 2 else (values - values.min()) / np.ptp(values) * 255
        assert "wrongly scaled" in warnings({name: wrong[:8]})[0]
