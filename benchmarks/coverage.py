"""Which published models come out running under each built-in, here and with the peer as it ships.

    python -m benchmarks.coverage [FOLDER ...]     # of models/: real, small, converter-int8

Each cell is ours/the peer's: "ok" runs in each mode in which the original runs, "-" was refused or
left as it was, and "FAIL" is an error or a file that does not run. Exits with 1 if ours has a FAIL.
"""

import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import ai_quant
from ai_quant.base import text
from ai_quant.data.samples import Samples
from ai_quant.errors import ModelError, NothingToQuantizeError
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.runtime.model_process import RunRequest
from ai_quant.litert.runtime.ports import SignatureSpec, aligned_signatures, signature_specs
from ai_quant.litert.runtime.recording import record_all
from ai_quant.litert.runtime.session import quiet
from benchmarks.outside import BUILTINS, published_models
from benchmarks.peer import PeerJob, run_peer
from benchmarks.tools.samples import samples_for

SAMPLE_COUNT = 4
# Models whose inputs must be valid indices or bounds.
OWN_SAMPLES: dict[str, dict[str, np.ndarray]] = {
    "embedding_lookup": {"lookup": np.array([[0], [1]], np.int32)},
    "single_slice": {
        "input_tensor": np.linspace(-1, 2, 48, dtype=np.float32).reshape(2, 2, 3, 4),
        "begin": np.array([[0, 1, 1]] * 2, np.int32),
        "size": np.array([[2, 2, 2]] * 2, np.int32),
    },
}


def few_samples(model: Path) -> dict[str, np.ndarray]:
    if model.stem in OWN_SAMPLES:
        return OWN_SAMPLES[model.stem]
    with quiet():
        return {name: values[:SAMPLE_COUNT] for name, values in samples_for(model)[0].items()}


def working_modes(original: Path, models: list[Path], data: dict[str, np.ndarray]) -> list[set[bool]]:
    """For each model, whether it runs with XNNPACK and without."""
    graph = read_model(original)

    def entries(model: Path) -> list[SignatureSpec]:
        try:
            return aligned_signatures(read_model(model), graph, {})
        except ModelError:  # whether a damaged file runs is for LiteRT to say
            return signature_specs(graph)

    requests = [RunRequest(model, entries(model), mode) for model in models for mode in (True, False)]
    outcomes = record_all(requests, list(Samples(graph, data)))
    return [{o.request.xnnpack for o in outcomes if o.request.model == m and o.error is None} for m in models]


def types_in(model: Path) -> Counter[str]:
    return Counter(tensor.dtype for tensor in read_model(model).tensors.values())


def main(folders: list[str]) -> int:
    warnings.simplefilter("ignore", ai_quant.QuantizationWarning)
    models = [model for folder in folders or ["*"] for model in published_models(folder=folder)]
    rows: list[tuple[str, ...]] = [("model", *BUILTINS)]
    totals: Counter[tuple[str, str]] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        places = {model: Path(scratch, str(number)) for number, model in enumerate(models)}
        for model, place in places.items():
            place.mkdir()
            np.savez(place / "calibration.npz", allow_pickle=False, **few_samples(model))
        run_peer([PeerJob(m, r, p, p / f"peer_{r}", False) for m, p in places.items() for r in BUILTINS[:-1]])
        for model, place in places.items():
            if cells := judge_model(model, place):
                rows.append(
                    (f"{model.parent.name}/{model.stem}", *(f"{cells['ours', r]}/{cells['peer', r]}" for r in BUILTINS))
                )
                totals.update((side, cell) for (side, recipe), cell in cells.items() if recipe != "auto")
    print(*text.table(rows), sep="\n")
    for side in ("ours", "peer"):
        print(f"{side}, without auto:", ", ".join(f"{totals[side, cell]} {cell}" for cell in ("ok", "-", "FAIL")))
    return int(not totals or any(cell.startswith("FAIL") for row in rows for cell in row))


def judge_model(model: Path, place: Path) -> dict[tuple[str, str], str]:
    """The cell of each side and recipe, or nothing if the original does not run."""
    data = dict(np.load(place / "calibration.npz"))
    if not (needed := working_modes(model, [model], data)[0]):
        return {}
    cells = {(side, recipe): "FAIL" for side in ("ours", "peer") for recipe in BUILTINS} | {("peer", "auto"): ""}
    for recipe in BUILTINS:
        try:
            ai_quant.quantize(model, recipe, data, output=place / f"ours_{recipe}", allow_inaccurate=True)
        except ai_quant.AiQuantError as error:
            cells["ours", recipe] = "-" if isinstance(error, NothingToQuantizeError) else "FAIL"
    written = {key: path for key in cells if (path := place / "_".join(key)).exists()}
    for (key, path), modes in zip(written.items(), working_modes(model, list(written.values()), data), strict=True):
        cells[key] = "FAIL" if not needed <= modes else "-" if types_in(path) == types_in(model) else "ok"
    return cells


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
