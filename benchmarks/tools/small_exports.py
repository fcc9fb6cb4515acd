"""Export small untrained models of common kinds, as users of Keras and of litert-torch do.

    python -m benchmarks.tools.small_exports keras|torch OUT_DIR

Each Keras model is written twice: with the open batch that `export` gives by default, and with a batch of one.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

TOKENS = 100  # in the vocabulary of each model of text


def from_keras(out: Path) -> None:
    import keras
    import tensorflow as tf
    from keras import layers

    keras.utils.set_random_seed(0)

    def attention(x: Any) -> Any:
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 16)(x, x))
        return x + layers.Dense(32)(layers.Dense(64, "gelu")(x))

    def residual(x: Any) -> Any:
        return layers.Conv2D(16, 3, 2, "same", activation="relu")(x) + layers.Conv2D(16, 1, 2)(x)

    image, series, words = ((28, 28, 3), "float32"), ((32, 6), "float32"), ((12,), "int32")
    models = {
        "flatten": (image, [layers.Conv2D(8, 3, activation="relu"), layers.MaxPool2D(), layers.Flatten()]),
        "residual": (image, [layers.Conv2D(8, 3), residual, layers.GlobalAveragePooling2D()]),
        "separable": (image, [layers.SeparableConv2D(16, 3, depth_multiplier=2), layers.GlobalMaxPooling2D()]),
        "decoder": (image, [layers.Conv2D(8, 3, 4, "same"), layers.Conv2DTranspose(8, 3, 2, "same")]),
        "series": (series, [layers.Conv1D(16, 3, padding="causal"), layers.GlobalAveragePooling1D()]),
        "lstm": (series, [layers.LSTM(16, unroll=True)]),
        "embedding": (words, [layers.Embedding(TOKENS, 32), layers.GlobalAveragePooling1D()]),
        "attention": (words, [layers.Embedding(TOKENS, 32), attention]),
    }
    for name, ((shape, dtype), steps) in models.items():
        source = result = keras.Input(shape, dtype=dtype)
        for step in (*steps, layers.Dense(16)):
            result = step(result)
        model = keras.Model(source, result)
        for batch in (None, 1):
            with tempfile.TemporaryDirectory() as folder:
                model.export(folder, input_signature=[tf.TensorSpec((batch, *shape), dtype)], verbose=False)
                content = tf.lite.TFLiteConverter.from_saved_model(folder).convert()
            (out / f"keras_{name}_{batch or 'open'}.tflite").write_bytes(content)


def from_torch(out: Path) -> None:
    import litert_torch
    import torch
    from torch import nn

    torch.manual_seed(0)
    image, words = torch.zeros(1, 8, 16, 16), torch.zeros(1, 12, dtype=torch.int32)
    pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 16)
    encoder = nn.TransformerEncoderLayer(32, 2, 64, activation="gelu", batch_first=True)
    models = {
        "mlp": (torch.zeros(1, 8, 64), [nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64), nn.LayerNorm(64)]),
        "encoder": (words, [nn.Embedding(TOKENS, 32), encoder]),
        "grouped": (image, [nn.Conv2d(8, 32, 1, 2), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=4), *pooled]),
        "shuffle": (image, [nn.Conv2d(8, 32, 1, groups=2), nn.GroupNorm(4, 32), nn.SiLU(), *pooled]),
        "upsample": (image, [nn.ConvTranspose2d(8, 16, 4, 2, 1), nn.PReLU(), nn.Conv2d(16, 16, 3), nn.PixelShuffle(2)]),
    }
    for name, (example, steps) in models.items():
        litert_torch.convert(nn.Sequential(*steps).eval(), (example,)).export(str(out / f"torch_{name}.tflite"))


if __name__ == "__main__":
    {"keras": from_keras, "torch": from_torch}[sys.argv[1]](Path(sys.argv[2]))
