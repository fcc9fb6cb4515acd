"""MiniLM's sentence embeddings after quantizing, as the mean cosine to the float model's, beside the peer.

    python -m benchmarks.minilm [FOLDER]

FOLDER keeps the float model, which is built from Hugging Face's weights if it is not there.
Exits with 1 unless static_wi8_ai16 reaches 0.997 and static_wi8_ai8_best 0.95, each in at most 24.5 MB.
The peer has no recovery, so the latter is set beside its static int8.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import ai_quant
from ai_quant.base import text
from ai_quant.litert.runtime.session import quiet
from benchmarks.environments import python_of
from benchmarks.outside import run_tool
from benchmarks.peer import PeerJob, run_peer
from benchmarks.tools.judge import run_model

RECIPES = ("static_wi8_ai16", "static_wi8_ai8", "static_wi8_ai8_best", "dynamic_wi8_afp32")
MIN_COSINES, MAX_BYTES = {"static_wi8_ai16": 0.997, "static_wi8_ai8_best": 0.95}, 24.5e6


def main(folder: Path, scratch: Path) -> int:
    warnings.simplefilter("ignore", ai_quant.QuantizationWarning)
    model = folder / "model.tflite"
    if not model.exists():
        run_tool(python_of("text"), "text_models", "minilm", folder)
    samples = dict(np.load(folder / "evaluation.npz"))

    def embed(path: Path) -> np.ndarray:
        with quiet():
            vectors = run_model(path, samples)[0][0]
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    expected, figures = embed(model), {}
    run_peer([PeerJob(model, r.removesuffix("_best"), folder, scratch / f"peer_{r}", True) for r in RECIPES])
    for recipe in RECIPES:
        ai_quant.quantize(
            model, recipe, folder / "calibration.npz", output=scratch / f"ours_{recipe}", allow_inaccurate=True
        )
        paths = (scratch / f"{side}_{recipe}" for side in ("ours", "peer"))
        figures[recipe] = [(float((embed(path) * expected).sum(-1).mean()), path.stat().st_size) for path in paths]
    rows = [(r, *(f"{cosine:.4f} in {text.size(size)}" for cosine, size in sides)) for r, sides in figures.items()]
    print(*text.table([("recipe", "ours", "peer"), *rows]), sep="\n")
    return int(any(figures[r][0][0] < least or figures[r][0][1] > MAX_BYTES for r, least in MIN_COSINES.items()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        raise SystemExit(main(Path(sys.argv[1] if len(sys.argv) > 1 else temporary), Path(temporary)))
