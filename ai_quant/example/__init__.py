"""A small digit classifier and samples for it. examples/train_digits.py makes these files.

The data is "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak (UCI Machine
Learning Repository, CC BY 4.0), as scikit-learn ships it.
"""

from pathlib import Path

import numpy as np

_FOLDER = Path(__file__).parent
MODEL = _FOLDER / "digits.tflite"
CALIBRATION = _FOLDER / "calibration.npz"  # "image": some of the training digits
EVALUATION = _FOLDER / "evaluation.npz"  # "image" and "labels": digits held out from training


def held_out() -> tuple[np.ndarray, np.ndarray]:
    """Return the images that training never saw, and their labels."""
    with np.load(EVALUATION, allow_pickle=False) as arrays:
        return arrays["image"], arrays["labels"]
