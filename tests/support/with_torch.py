"""Runs in the environment with litert-torch. It writes models and notes.json into the working folder."""

import json
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ai_quant

ai_quant.stand_in()

import litert_torch  # noqa: E402
from litert_torch.generative.quantize import quant_recipes  # noqa: E402

STATIC = "static_wi8_ai8"
notes = {}
torch.manual_seed(0)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 16)

    def forward(self, second, first, shift=None, labels=None):
        return self.layer(second - 3 * first + (0 if shift is None else shift))


def refusal(*arguments, **keywords):
    try:
        ai_quant.quantize(*arguments, **keywords)
    except ai_quant.AiQuantError as error:
        return str(error)


def save(name, model, data, recipe=STATIC):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = ai_quant.quantize(model, recipe, data, output=f"{name}.tflite")
    samples = result.report.measurement.evidence.count
    notes[name] = [result.report.verdict.status, samples, [str(warning.message) for warning in caught]]
    return result


# It is left in training mode, in which its dropout and its normalization compute something else.
net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(288, 10))
images, labels = torch.randn(24, 3, 8, 8), torch.arange(24) % 10
dataset = TensorDataset(images, labels)
before = {name: value.clone() for name, value in net.state_dict().items()}
result = save("loader", net, DataLoader(dataset, 5, shuffle=True), "auto")
notes["untouched"] = net.training and all(torch.equal(value, net.state_dict()[name]) for name, value in before.items())
notes["labels"] = ai_quant.compare(net, result, DataLoader(dataset, 7), layers=False).score.count
save("dataset", net, dataset)
save("generator", net, (image for image in images))
net.eval()
program = torch.export.export(net, (images[:1],))
save("exported", program, images)
save("converted", litert_torch.convert(net, (images[:1],)), images)

pair, first, second, shift = Pair().eval(), torch.randn(24, 64), torch.randn(24, 64), torch.randn(24, 64)
save("by_name", pair, {"first": first, "labels": labels, "shift": shift, "second": second})
save("by_position", pair, DataLoader(TensorDataset(second, first, shift), 8))
with torch.no_grad():
    outputs = {"net": net(images), "shifted": pair(second, first, shift), "plain": pair(second, first)}
np.savez("values.npz", images=images, first=first, second=second, shift=shift, **outputs)

litert_torch.convert(net, (images[:1],), quant_config=quant_recipes.full_dynamic_recipe()).export("own_step.tflite")
ai_quant.quantize(program, "dynamic_wi8_afp32", output="dynamic.tflite")


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


torch.export.save(program, "net.pt2")
notes["refusals"] = {
    "shapes of its inputs are unknown": refusal(net),
    "fails on its first sample": refusal(net, data=torch.randn(4, 5)),
    "too few tensors": refusal(pair, data=first),
    "use those keys": refusal(pair, data={"a": first, "b": second}),
    "holds no sample": refusal(net, data=[]),
    "cannot convert it": refusal(Branching(), data=first),
    "can run code": refusal("net.pt2"),
}
Path("notes.json").write_text(json.dumps(notes))
