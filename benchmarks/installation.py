"""Install ai_quant beside litert-torch in one fresh environment, and take ResNet-18 from PyTorch to int8 there.

    python -m benchmarks.installation CALIBRATION.npz EVALUATION.npz [ENVIRONMENT]

ENVIRONMENT is one to install into again, in place of a fresh one.
Each file holds one array of normalized photographs, as [N, 3, 224, 224]. It fails unless pip finds no conflict, the
result is verified and has no float layer, and its top class is PyTorch's for nine in ten of the other photographs.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from benchmarks.outside import PROJECT

GOAL = 0.9
_IN_PYTORCH = """
import numpy, torch, transformers
model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-18").eval()
with torch.no_grad():
    logits = [model(batch).logits for batch in torch.tensor(numpy.load("others.npy")).split(16)]
numpy.save("logits.npy", torch.cat(logits))
"""


def logits_in_litert(model: Path, photos: np.ndarray) -> np.ndarray:
    interpreter = Interpreter(str(model))
    interpreter.allocate_tensors()
    (source,) = interpreter.get_input_details()
    (result,) = interpreter.get_output_details()
    if any(details["dtype"] == np.float32 for details in interpreter.get_tensor_details()):
        raise SystemExit("the result has float tensors")
    rows = []
    for photo in photos:
        scale, zero_point = source["quantization"]
        interpreter.set_tensor(
            source["index"], np.clip(np.rint(photo[None] / scale) + zero_point, -128, 127).astype("i1")
        )
        interpreter.invoke()
        scale, zero_point = result["quantization"]
        rows.append((interpreter.get_tensor(result["index"])[0].astype(np.float32) - zero_point) * scale)
    return np.stack(rows)


def main() -> int:
    (photos,), (others,) = (np.load(path).values() for path in sys.argv[1:3])
    venv = Path(sys.argv[3]).absolute() if sys.argv[3:] else None
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    torch_pin = next(line for line in (PROJECT / "third_party/torch.txt").read_text().split() if "torch==" in line)
    with tempfile.TemporaryDirectory() as folder:

        def run(*command: str | Path) -> str:
            return subprocess.check_output(command, cwd=folder, env=environment, text=True)

        python = Path(venv or Path(folder, "venv"), "bin/python")
        if not venv:
            run(sys.executable, "-m", "venv", "venv")
        run(python, "-m", "pip", "install", "--quiet", "--no-compile", torch_pin, f"{PROJECT}[torch]")
        print(run(python, "-m", "pip", "check"))
        np.save(Path(folder, "photos.npy"), photos)
        np.save(Path(folder, "others.npy"), others)
        report = run(python, PROJECT / "examples/from_pytorch.py")
        print(report)
        run(python, "-c", _IN_PYTORCH)
        expected = np.load(Path(folder, "logits.npy"))
        actual = logits_in_litert(Path(folder, "resnet18_int8.tflite"), others)
    agreement = np.mean(expected.argmax(1) == actual.argmax(1))
    snr = 10 * np.log10(np.sum(expected**2) / np.sum((expected - actual) ** 2))
    print(
        f"against PyTorch on {len(others)} other photographs: {snr:.1f} dB, and the same top class for {agreement:.1%}"
    )
    return int(agreement < GOAL or "verified" not in report.replace("unverified", ""))


if __name__ == "__main__":
    sys.exit(main())
