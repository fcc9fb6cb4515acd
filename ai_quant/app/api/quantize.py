"""Quantize a model or a container, and write the result."""

from pathlib import Path
from typing import Any

from ai_quant.app.api.delivery import Written, deliver, write_part
from ai_quant.app.api.examining import Demands
from ai_quant.app.api.inputs import for_output, guarding_inputs, recipe_and_data, refuse_before_export
from ai_quant.app.api.model_file import Part, open_file
from ai_quant.app.api.torch_input import converted_with
from ai_quant.app.report.result import QuantizationResult
from ai_quant.app.report.scales import scales_json
from ai_quant.base.files import PathLike, check_destinations, write_json
from ai_quant.data.samples import DataLike
from ai_quant.errors import OutputError
from ai_quant.evaluation.blame import blaming_damage
from ai_quant.evaluation.gates import Gates
from ai_quant.litert.model.file_names import check_model_name, firmware_files
from ai_quant.litert.model.source import ModelLike, ModelSource
from ai_quant.pipeline.calibration.statistics import StatisticsLike
from ai_quant.recipes.library import AUTO, RecipeLike


def quantize(
    model: ModelLike,
    recipe: RecipeLike | None = AUTO,
    data: DataLike | None = None,
    *,
    stats: StatisticsLike | None = None,
    strict: bool = False,
    output: PathLike | None = None,
    overwrite: bool = False,
    export_scales: PathLike | None = None,
    labels: Any = None,
    max_drop: float | str | None = None,
    min_snr: float | str | None = None,
    allow_inaccurate: bool = False,
    **settings: Any,
) -> QuantizationResult:
    """Quantize a model, and check the result in LiteRT.

    `model` is a .tflite, .litertlm or .task file or its bytes, or a Hugging Face checkpoint as a folder or "hf:NAME".
    `recipe` is a built-in name, a path or JSON values. Static recipes calibrate on `data`, unless `stats`
    are given. With `output` the model is written straight there, and with `export_scales` all its scales are, as JSON
    that loads as `overrides`. `settings` are the keys of a recipe's object form, such as `target="ethos-u"` or
    `io="uint8,float"`.

    A result that is ruined, or that fails the gate `max_drop` or `min_snr`, is not written. `InaccurateError` carries
    it. The drop is in points of accuracy on `labels` or on those of the data, and else of agreement with float.
    `allow_inaccurate` writes a ruined result all the same, unless there is a gate.
    """
    demands = Demands(Gates.of(max_drop, min_snr), labels, allow_inaccurate)
    recipe, data = recipe_and_data(recipe, data)
    with guarding_inputs(data, stats, labels):
        refuse_before_export(model, recipe, data, settings, output, overwrite)
        model, data = converted_with(model, data)
        source = ModelSource.open_whole(model)
        settings = settings if source.is_container else for_output(output, recipe, settings)
        with blaming_damage(source):
            file = open_file(source, recipe, data, stats, settings, strict)
        check_destinations([export_scales, output, *firmware_files(output)[1:]], overwrite)
        check_model_name(output, source.suffix)
        if export_scales is not None and source.is_container:
            raise OutputError(f'{source.name}: scales are exported for one model; end the path with "#MODEL_TYPE"')
        scales = []

        def write(part: Part, path: Path) -> Written:
            written = write_part(part, path, demands)
            scales.extend([scales_json(written.built.plan)] if export_scales is not None else [])
            return written

        result = deliver(file, output, overwrite, QuantizationResult, write, demands)
        if export_scales is not None:
            write_json(export_scales, scales[0], overwrite)
        return result
