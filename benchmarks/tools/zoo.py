"""Download a pretrained PyTorch model, convert it with litert-torch, and write samples for it.

    python -m benchmarks.tools.zoo NAME OUT_DIR

NAME is a key of MODELS. Those of `TIMM` need `pip install --no-deps timm`. OUT_DIR gets model.tflite, calibration.npz,
evaluation.npz and, for a classifier, labels.npy. No sample is in both sets. Images are channels first, as the converter
leaves them, and the first three characters of a photograph's name are its ImageNet class. The sentences are made up
here, and model-labelled: their labels are the float model's answers. Needs litert-torch and transformers.
"""

import itertools
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import litert_torch
import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from benchmarks.tools.photo_samples import IMAGENET_MEAN, IMAGENET_STD, shuffled_photos
from benchmarks.tools.samples import split_places

Arrays = dict[str, np.ndarray]
Case = tuple[Any, Arrays, np.ndarray | None]  # model, samples, labels

SUBJECTS = ["The film", "Her second novel", "This little restaurant", "The new season", "Last night's concert"]
OPINIONS = [
    "is a joy from start to finish", "is a tedious mess", "is not as bad as I had feared", "never quite comes alive",
    "is fine, I suppose", "left me grinning for hours", "wastes a fine idea", "is odd, slow and hard to forget",
    "is about what you would expect", "tries very hard", "could have been much worse", "is long",
]  # fmt: skip
ENDINGS = [
    ".", ", but my friends loved it.", ", although the ending drags.", ", and I would go back tomorrow.",
    ", which says a lot about the people who made it and about those of us who keep paying.", ", for the price.",
]  # fmt: skip
TIMM = {
    "mobilenetv3": "mobilenetv3_large_100.ra_in1k",
    "efficientnet-b0": "efficientnet_b0.ra_in1k",
    "deit-tiny": "deit_tiny_patch16_224.fb_in1k",
}
TIMM_TO_TRANSFORMERS: tuple[tuple[str, Any], ...] = (  # the names of a ResNet's weights
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
    (r"model\.conv1", "model.embedder.embedder.convolution"),
    (r"model\.bn1", "model.embedder.embedder.normalization"),
    (r"\.conv(\d)", lambda found: f".layer.{int(found[1]) - 1}.convolution"),
    (r"\.bn(\d)", lambda found: f".layer.{int(found[1]) - 1}.normalization"),
    (r"\.layer(\d)", lambda found: f".encoder.stages.{int(found[1]) - 1}.layers"),
)


class OneOutput(nn.Module):  # type: ignore[misc]
    """A Hugging Face model that returns one field of its result."""

    def __init__(self, model: nn.Module, field: str) -> None:
        super().__init__()
        self.model, self.field = model, field

    def forward(self, **inputs: Tensor) -> Tensor:
        return self.model(**inputs)[self.field]


class Detector(nn.Module):  # type: ignore[misc]
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        found = self.model(pixel_values=pixel_values)
        return {"boxes": found.pred_boxes, "logits": found.logits}


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        shortcut = [nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)]
        self.downsample = nn.Sequential(*(shortcut if stride > 1 else []))

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):  # type: ignore[misc]
    """timm's architecture under timm's names, so that neither timm nor torchvision is needed."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1, self.fc = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.Linear(512, 1000)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(a, b), Block(b, b)) for a, b in itertools.pairwise((64, 64, 128, 256, 512))
        )

    def forward(self, pixel_values: Tensor) -> Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(pixel_values)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def photographs(mean: np.ndarray | float, deviation: np.ndarray | float, side: int = 224) -> tuple[Arrays, np.ndarray]:
    paths = shuffled_photos()
    images = [Image.open(path).convert("RGB").resize((side, side), Image.Resampling.BILINEAR) for path in paths]
    pixels = np.stack([np.asarray(image) for image in images])
    values = ((pixels / 255 - mean) / deviation).transpose(0, 3, 1, 2).astype(np.float32, order="C")
    return {"pixel_values": values}, np.array([int(path.name[:3]) for path in paths])


def sentences() -> list[str]:
    texts = [f"{a} {b}{c}" for a, b, c in itertools.product(SUBJECTS, OPINIONS, ENDINGS)]
    return [texts[i] for i in np.random.default_rng(0).permutation(len(texts))]


def resnet18() -> Case:
    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model, *photographs(IMAGENET_MEAN, IMAGENET_STD)


def resnet50() -> Case:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return OneOutput(model, "logits"), *photographs(IMAGENET_MEAN, IMAGENET_STD)


def dinov2_small() -> Case:
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    return OneOutput(model, "pooler_output"), photographs(IMAGENET_MEAN, IMAGENET_STD)[0], None


def vit_base() -> Case:
    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return OneOutput(model, "logits"), *photographs(0.5, 0.5)


def distilbert_sst2() -> Case:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = OneOutput(transformers.AutoModelForSequenceClassification.from_pretrained(name), "logits").eval()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(sentences(), padding="max_length", max_length=48)
    samples = {key: np.array(tokens[key], np.int32) for key in ("input_ids", "attention_mask")}
    logits = model(**{key: torch.from_numpy(values) for key, values in samples.items()})
    return model, samples, logits.argmax(-1).numpy()


def from_timm(name: str) -> Case:
    # timm imports torchvision, whose wheels need one exact torch, only for what its models do not use.
    for module in ("", ".transforms", ".transforms.functional", ".ops", ".ops.misc", ".datasets"):
        sys.modules.setdefault(f"torchvision{module}", MagicMock())
    import timm

    samples, labels = photographs(IMAGENET_MEAN, IMAGENET_STD)
    return timm.create_model(name, pretrained=True), {"x": samples["pixel_values"]}, labels


def detr() -> Case:
    """DETR with transformers' own ResNet in the place of timm's, which would need torchvision."""
    weights = {}
    for name, values in load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors")).items():
        for pattern, replacement in TIMM_TO_TRANSFORMERS if "backbone" in name else ():
            name = re.sub(pattern, replacement, name)
        weights[name] = values
    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(out_features=["stage4"]), num_labels=91)
    model, loaded = transformers.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    assert not loaded["missing_keys"]
    return Detector(model), photographs(IMAGENET_MEAN, IMAGENET_STD, side=256)[0], None


MODELS: dict[str, Callable[[], Case]] = {
    make.__name__.replace("_", "-"): make
    for make in (resnet18, resnet50, dinov2_small, vit_base, distilbert_sst2, detr)
} | {name: partial(from_timm, checkpoint) for name, checkpoint in TIMM.items()}


def main(name: str, out: Path) -> None:
    model, samples, labels = MODELS[name]()
    calibration, evaluation = split_places(len(next(iter(samples.values()))))
    out.mkdir(parents=True, exist_ok=True)
    for file, places in (("calibration.npz", calibration), ("evaluation.npz", evaluation)):
        np.savez(out / file, allow_pickle=False, **{key: values[places] for key, values in samples.items()})
    if labels is not None:
        np.save(out / "labels.npy", labels[evaluation])
    example = {key: torch.from_numpy(values[:1]) for key, values in samples.items()}
    converted = litert_torch.convert(model.eval(), sample_kwargs=example)
    converted.export(str(out / "model.tflite"))
    pairs = zip(tree_leaves(converted(**example)), tree_leaves(model(**example)), strict=True)
    error = max(np.abs(got - wanted.numpy()).max() for got, wanted in pairs)
    print(f"{name}: the converted model is within {error:.1e} of PyTorch on the first sample", file=sys.stderr)


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1], Path(sys.argv[2]))
