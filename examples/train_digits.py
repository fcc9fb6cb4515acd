"""Train the embedded example, and write it to ai_quant/example with its samples.

    pip install scikit-learn
    python examples/train_digits.py

The data is "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak (UCI Machine
Learning Repository, CC BY 4.0), as scikit-learn ships it.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from ai_quant import example
from ai_quant.litert.model.builder import Builder
from ai_quant.litert.model.graph import Graph
from ai_quant.litert.model.schema import schema
from ai_quant.litert.model.writer import save_model

HIDDEN_UNITS = (192, 96)
CALIBRATION_SAMPLES = 128


def to_graph(network: MLPClassifier) -> Graph:
    builder = Builder()
    image, flat = builder.input("image", (1, 8, 8, 1)), builder.tensor("flatten", (1, 64))
    builder.add_op("RESHAPE", [image, builder.constant("flatten/shape", np.array([1, 64], np.int32))], [flat])
    for number, (weights, bias) in enumerate(zip(network.coefs_, network.intercepts_, strict=True), 1):
        is_hidden = number <= len(HIDDEN_UNITS)
        name = f"hidden_{number}" if is_hidden else "logits"
        options = schema.FullyConnectedOptionsT(schema.ActivationFunctionType.RELU if is_hidden else 0)
        operands = [flat, builder.constant(f"{name}/weights", weights.T), builder.constant(f"{name}/bias", bias)]
        flat = builder.tensor(name, (1, len(bias)))
        builder.add_op("FULLY_CONNECTED", operands, [flat], options=options)
    probabilities = builder.tensor("probabilities", (1, 10))
    builder.add_op("SOFTMAX", [flat], [probabilities], options=schema.SoftmaxOptionsT(beta=1.0))
    builder.end_subgraph({"probabilities": probabilities}, "serving_default")
    return builder.graph()


def main() -> None:
    digits = load_digits()
    pixels = (digits.data / 16).astype(np.float32)
    train, test, train_labels, test_labels = train_test_split(
        pixels, digits.target, test_size=0.25, stratify=digits.target, random_state=0
    )
    network = MLPClassifier(HIDDEN_UNITS, alpha=0.01, max_iter=500, random_state=0).fit(train, train_labels)
    save_model(to_graph(network), example.MODEL)
    np.savez_compressed(example.CALIBRATION, image=train[:CALIBRATION_SAMPLES].reshape(-1, 8, 8, 1))
    np.savez_compressed(example.EVALUATION, image=test.reshape(-1, 8, 8, 1), labels=test_labels.astype(np.uint8))
    print(f"accuracy on {len(test)} held-out digits: {network.score(test, test_labels):.1%}")


if __name__ == "__main__":
    main()
