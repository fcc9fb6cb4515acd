"""Samples that cannot be right, and files that used to be read as something else."""

import os

import numpy as np
import pytest
from PIL import Image

import ai_quant
from ai_quant import ImageFolder, SyntheticData
from ai_quant.data.normalization import IMAGENET, SIGNED, UNIT
from ai_quant.errors import DataError
from tests.data.test_synthetic import columns, picture_model
from tests.support.nets import Net, two_layers


def warnings_of(model, data):
    return " ".join(columns(model, data)[1].warnings)


def brightness_classifier():
    """Class 0 is dark, and class 1 is bright."""
    net = Net()
    mean = net.reshape(net.reduce("MEAN", net.feed("x", (1, 16, 16, 1)), 1, 2), 1, 1)
    return net.model(net.dense(mean, weights=np.float32([[-1], [1]]), bias=np.float32([0.5, -0.5])))


def save_greys(root, levels):
    for name, level in levels.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (16, 16), level).save(root / name)
    return ImageFolder(root, scale=1 / 255)


def test_samples_that_are_zero_or_all_alike_get_a_warning_but_a_silent_start_does_not():
    model, data = two_layers()
    assert "all zero" in warnings_of(model, 0 * data["x"])
    assert "hardly differ" in warnings_of(model, data["x"][:1] * (1 + 1e-5 * data["x"]))
    assert not warnings_of(model, np.concatenate([0 * data["x"]] * 3 + [data["x"]]))


def test_pictures_that_are_normalized_twice_get_a_warning_and_others_do_not():
    model = picture_model()
    pixels = columns(model, SyntheticData(range=(0, 255), count=8))[0]["x"]
    for once in (UNIT, SIGNED, IMAGENET):
        assert not warnings_of(model, once(pixels))
        assert "normalized twice" in warnings_of(model, once(once(pixels)))
    assert "normalized twice" in warnings_of(model, IMAGENET(255 * IMAGENET(pixels)))


def test_raw_features_that_the_model_standardizes_get_no_warning():
    net = Net()
    means, spreads = np.float32([1e5, 50, 3]), np.float32([500, 10, 0.1])
    x = net.feed("x", values=means + spreads * net.normal(16, 1, 3))
    model = net.model(net.dense(net.binary("MUL", net.binary("SUB", x, means), 1 / spreads)))
    assert not warnings_of(model, net.data)
    assert "wrongly scaled" in warnings_of(model, 100 * net.data["x"])


@pytest.mark.parametrize("channels", [1, 3])
def test_16_bit_images_keep_their_values_under_a_16_bit_scale(tmp_path, channels):
    stored = np.random.default_rng(0).integers(0, 1 << 16, (24, 24), np.uint16)
    Image.fromarray(stored).save(tmp_path / "depth.png")
    model = picture_model((1, 24, 24, channels))
    values, samples = columns(model, ImageFolder(tmp_path, scale=1 / 65535))
    assert np.allclose(values["x"][0, 0], stored[..., None] / 65535, atol=1e-6) and not samples.warnings
    values, samples = columns(model, ImageFolder(tmp_path, scale=1 / 255))
    assert np.allclose(values["x"][0, 0], stored[..., None] / 65535, atol=0.003) and not samples.warnings
    Image.fromarray(stored >> 4).save(tmp_path / "depth.png")
    with pytest.raises(DataError, match="divided by 257"):
        ai_quant.calibrate(model, ImageFolder(tmp_path, scale=1 / 255))
    Image.fromarray((stored >> 8).astype(np.uint8)).save(tmp_path / "bright.png")
    with pytest.warns(ai_quant.QuantizationWarning, match="divided by 257"):
        ai_quant.calibrate(model, ImageFolder(tmp_path, scale=1 / 255))
    with pytest.raises(DataError, match="some images have 8 bits"):
        ai_quant.calibrate(model, ImageFolder(tmp_path, scale=1 / 65535))


def test_the_preset_normalizes_a_folder(tmp_path):
    Image.new("RGB", (24, 24), (255, 0, 255)).save(tmp_path / "a.png")
    values = columns(picture_model(), ImageFolder(tmp_path, normalize="imagenet"))[0]["x"]
    assert np.allclose(values, [(1 - 0.485) / 0.229, -0.456 / 0.224, (1 - 0.406) / 0.225], atol=1e-5)


def test_given_labels_follow_the_paths_of_the_files(tmp_path):
    levels = {f"{folder}/{n}.png": level + n for folder, level in (("a", 20), ("b", 200), ("c", 40)) for n in range(4)}
    model, folder = brightness_classifier(), save_greys(tmp_path, levels)
    labels = [level > 128 for level in levels.values()]
    assert ai_quant.compare(model, model, folder, labels=labels, layers=False).score.before == 1
    with pytest.raises(DataError, match="one for each file"):
        ai_quant.compare(model, model, folder, labels=labels[1:])


def test_the_parts_of_a_data_set_are_no_classes(tmp_path):
    model = brightness_classifier()
    flat = save_greys(tmp_path / "flat", {"train/0.png": 10, "val/0.png": 20})
    assert columns(model, flat)[1].labels is None
    levels = {f"{part}/{name}/0.png": level for part in ("train", "val") for name, level in (("a", 10), ("b", 240))}
    values, samples = columns(model, save_greys(tmp_path / "nested", levels))
    assert samples.labels.tolist() == (values["x"].mean((1, 2, 3, 4)) > 0.5).tolist()
    assert "parts of one data set" in samples.warnings[0]


@pytest.mark.parametrize("rows", [np.s_[0, 0], np.s_[0], np.s_[:]])
def test_appended_saves_are_all_read(tmp_path, rows):
    model, data = two_layers()
    saves = [batch[rows] for batch in np.split(data["x"], 4)]
    with (tmp_path / "all.npy").open("wb") as file:
        for save in saves:
            np.save(file, save)
    assert np.array_equal(columns(model, tmp_path / "all.npy")[0]["x"].ravel(), np.ravel(saves))
    with pytest.raises(DataError, match="4 arrays were saved into it"):
        columns(model, tmp_path)


def test_a_subfolder_that_cannot_be_read_gets_a_warning(tmp_path, monkeypatch):
    folder = save_greys(tmp_path, {"a/0.png": 10, "locked/0.png": 200})
    scan = os.scandir

    def refusing(path):  # permissions do not bind a superuser
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", str(path))
        return scan(path)

    monkeypatch.setattr(os, "scandir", refusing)
    assert "locked is left out, as it cannot be read" in warnings_of(brightness_classifier(), folder)
