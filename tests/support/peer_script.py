"""A script for the peer's API. It runs under either package, and saves what each of its calls gave.

    python peer_script.py PACKAGE FOLDER

FOLDER holds model.tflite, on_grid.tflite and data.npz.
"""

import importlib
import inspect
import json
import sys
from pathlib import Path

import numpy as np

package, folder = sys.argv[1], Path(sys.argv[2])
calibrator, params_generator, qtyping, quantizer, recipe, recipe_manager, flatbuffer_utils, interpreter_utils = (
    importlib.import_module(f"{package}.{name}")
    for name in (
        *("calibrator", "params_generator", "qtyping", "quantizer", "recipe", "recipe_manager"),
        *("utils.tfl_flatbuffer_utils", "utils.tfl_interpreter_utils"),
    )
)
model, out = str(folder / "model.tflite"), folder / package
data = {"serving_default": [{"x": x} for x in np.load(folder / "data.npz")["x"]]}
DENSE, Granularity = qtyping.TFLOperationName.FULLY_CONNECTED, qtyping.QuantGranularity
facts = {}

for key in ("min_max_uniform_quantize", "OCTAV", "MSE", "GPTQ", "OSCAR", "HADAMARD_ROTATION",
            "DECOMPOSED_HADAMARD_ROTATION", "dequantized_weight_recovery"):  # fmt: skip
    path = str(folder / "on_grid.tflite") if "recovery" in key else model
    qt = quantizer.Quantizer(path)
    qt.add_dynamic_config(".*", DENSE, 4, Granularity.CHANNELWISE, quantizer.AlgorithmName(key))
    manager = recipe_manager.RecipeManager()
    manager.load_quantization_recipe(qt.get_quantization_recipe())
    observer = calibrator.Calibrator(path, 1, calibrator.CalibrationMode.CALIBRATION)
    observer.calibrate(data, manager)
    qt.quantize(observer.get_model_qsvs(), enable_progress_report=False).save(out, key)
    observer.save_calibration_result(str(out / f"{key}_statistics.json"))
    generator = params_generator.ParamsGenerator(flatbuffer_utils.read_model(path))
    uses = generator.generate_quantization_parameters(manager, observer.get_model_qsvs())
    steps = {name: [step.name for step in uses[name].consumers[0].transformations] for name in ("x", "weights")}
    facts[key] = [qt.need_calibration, steps, uses["weights"].consumers[0].parameters.scale.shape]

qt = quantizer.Quantizer(model, recipe.static_wi8_ai8())
qt.quantize(qt.calibrate(data, num_threads=1), enable_progress_report=False).export_model(out / "static.tflite")
comparison = qt.validate(data, list(quantizer.ValidationErrorMetric), num_threads=1, save_folder=str(out))
errors = comparison.get_signature_comparison_result()
facts["validation"] = [
    {name: sorted(metrics) for name, metrics in part.items()}
    for part in (errors.input_tensors, errors.output_tensors, errors.constant_tensors)
]
callables = [qtyping.UniformQuantParams, interpreter_utils.create_tfl_interpreter]
callables += [
    method for name, method in sorted(vars(quantizer.Quantizer).items()) if name.endswith(("_config", "_recipe"))
]
facts["parameters"] = [list(inspect.signature(each).parameters) for each in callables]
facts["files"] = sorted(path.name for path in out.iterdir())
builtins = {name: getattr(recipe, name)() for name in dir(recipe) if name.startswith(("dyn", "wei", "sta", "gem"))}
builtins["with arguments"] = recipe.dynamic_wi4c_afp32(regex="a", operation_name=DENSE, granularity="TENSORWISE")
(out / "facts.json").write_text(json.dumps({"facts": facts, "builtins": builtins}))
