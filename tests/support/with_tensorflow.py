"""Runs in the environment with TensorFlow: saves models in each format, and notes what ai_quant makes of them."""

import json
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import ai_quant
from ai_quant.data.samples import Samples
from ai_quant.litert.model import converter
from ai_quant.litert.model.reader import read_model

warnings.simplefilter("ignore")
keras.utils.set_random_seed(0)
x, y = np.random.default_rng(0).uniform(0, 1, (10, 8, 8, 3)).astype(np.float32), np.arange(10) % 3


def network(*middle):
    return keras.Sequential([keras.Input((8, 8, 3), name="image"), *middle, layers.Flatten(), layers.Dense(3)])


def leave_a_trace(value):
    open("trace", "w").close()
    return value * 2


model = network(layers.Conv2D(8, 3), layers.BatchNormalization(), layers.ReLU())
recurrent = network(layers.Reshape((8, 24)), layers.LSTM(8))
with_code = network(layers.Lambda(lambda value: open("trace", "w").close() or value * 2))
for suffix in ("keras", "h5"):
    model.save(f"net.{suffix}")
    with_code.save(f"lambda.{suffix}")
model.export("saved", verbose=False)
model.save_weights("net.weights.h5")
recurrent.save("recurrent.keras")
network(layers.Activation(leave_a_trace)).save("custom.keras")
Path("cut.keras").write_bytes(Path("net.keras").read_bytes()[:500])
np.savez("data.npz", image=x)
np.savez("expected.npz", net=model(x), recurrent=recurrent(x), live=with_code(x))

for name in ("net.h5", "saved", "recurrent.keras"):
    Path(f"{name}.tflite").write_bytes(converter.from_path(Path(name)))
ai_quant.quantize(with_code, "static_wi8_ai8", x, output="live.tflite")

Path("trace").unlink()
notes = {"refusals": {}, "streams": {}}
for name in ("lambda.keras", "lambda.h5", "net.weights.h5", "custom.keras", "cut.keras"):
    try:
        converter.from_path(Path(name))
    except ai_quant.AiQuantError as error:
        notes["refusals"][name] = str(error)

slices = tf.data.Dataset.from_tensor_slices
streams = {
    "pairs": slices((x, y)),
    "batches": slices((x, y)).batch(4),
    "named": slices(({"image": x}, tf.one_hot(y, 3))).batch(4).prefetch(1),
    "representative": lambda: ([batch] for batch in slices(x).batch(1)),
    "keyed": lambda: (("serving_default", {"image": batch}) for batch in slices(x).batch(1)),
}
for name, stream in streams.items():
    samples = Samples(read_model("saved.tflite"), stream)
    is_same = np.array_equal(np.concatenate([feed["image"] for _, feed in samples]), x)
    notes["streams"][name] = is_same, None if samples.labels is None else samples.labels.tolist()
ai_quant.quantize("saved.tflite", "static_wi8_ai8", streams["named"], output="streamed.tflite")
try:
    ai_quant.calibrate("saved.tflite", slices(x).repeat())
except ai_quant.AiQuantError as error:
    notes["endless"] = str(error)

# A list feeds several inputs in the order that the converter's own calibration takes.
inputs = [keras.Input((4,), name=name) for name in ("zeta", "alpha", "mid")]
several = keras.Model(inputs, layers.Concatenate()([layers.Dense(4)(part) for part in inputs]))
theirs = tf.lite.TFLiteConverter.from_keras_model(several)
theirs.optimizations = [tf.lite.Optimize.DEFAULT]
theirs.representative_dataset = lambda: [[np.full((1, 4), top, np.float32) for top in (1, 10, 100)]]
graph, ours = read_model(theirs.convert()), ai_quant.calibrate(several, theirs.representative_dataset)
notes["tops"] = [
    (
        ours.ranges[graph.tensors[i].label][1],
        255 * float(graph.tensors[graph.consumers(i)[0].outputs[0]].qparams.scale[0]),
    )
    for i in graph.subgraphs[0].inputs
]
Path("notes.json").write_text(json.dumps(notes))
