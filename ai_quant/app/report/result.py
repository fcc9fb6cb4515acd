"""A quantized model, held in a file and read on demand."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ai_quant.app.report.firmware import write_firmware
from ai_quant.app.report.predictor import Predictor
from ai_quant.app.report.report import Report
from ai_quant.base.files import PathLike, check_destination, replacing, write_json
from ai_quant.base.scratch import ScratchFolder, blaming_scratch
from ai_quant.data.samples import DataLike
from ai_quant.errors import ModelError
from ai_quant.litert.model.file_names import check_model_name, firmware_files
from ai_quant.litert.model.source import ModelSource


@dataclass(init=False, repr=False, eq=False)
class _Replaceable:
    """The fields that `dataclasses.replace` carries over, with which scripts put in a model that they have edited."""

    recipe: Any
    quantized_model: bytes
    inputs: tuple[PathLike | None, ...]


class QuantizationResult(_Replaceable):
    """A quantized model with its report. `recipe` is JSON that gives its bytes again, from the same inputs."""

    def __init__(
        self,
        recipe: Any,
        quantized_model: bytes | bytearray | Path,
        report: Report | None = None,
        inputs: tuple[PathLike | None, ...] = (),
    ) -> None:
        self.recipe = recipe
        self.report = report
        self.inputs = inputs  # the files that it was made from, which saving must not replace
        self._model = quantized_model
        self._folder: ScratchFolder | None = None
        self._predictor: Predictor | None = None

    def own(self, folder: ScratchFolder) -> None:
        """Keep the temporary folder that holds the model for as long as this result lasts."""
        self._folder = folder

    def __getstate__(self) -> dict[str, Any]:
        """Give a pickle or a copy the model itself in place of a temporary file, which would go with this result."""
        state = {**vars(self), "_predictor": None}
        if self._folder is None:
            return state
        return {**state, "_model": self.quantized_model, "_folder": None, "_file_name": self._file().name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        name = vars(self).pop("_file_name", None)
        if name:
            self._folder = ScratchFolder()
            self._model = self._folder.path / name
            with blaming_scratch():
                self._model.write_bytes(state["_model"])

    @property
    def quantized_model(self) -> bytes:  # type: ignore[override]
        return self._file().read_bytes() if isinstance(self._model, Path) else bytes(self._model)

    @property
    def path(self) -> Path | None:
        """The file that holds the model. Unless you named it, it lasts only as long as this result."""
        return self._model if isinstance(self._model, Path) else None

    @property
    def warnings(self) -> list[str]:
        return list(self.report.warnings) if self.report else []

    def predict(self, samples: DataLike) -> Any:
        """Run the model on real values, in any form that `data` takes. Return its real output, or several by name."""
        self._predictor = self._predictor or Predictor(ModelSource.open(self._file() if self.path else self._model))
        return self._predictor.predict(samples)

    def details(self) -> str:
        """Return the whole report as text."""
        return self.report.details() if self.report else ""

    def export_model(self, filepath: PathLike, overwrite: bool = False) -> None:
        """Write the model to `filepath`, which must not be one of its inputs. A .h or a .cc gets firmware source."""
        target = check_destination(filepath, overwrite, self.inputs)
        check_model_name(target, self._suffix())
        if firmware_files(target):
            deployment = self.report.deployment if self.report else None
            write_firmware(self.quantized_model, deployment, target, overwrite, self.inputs)
            return
        with replacing(target, overwrite) as scratch:
            if isinstance(self._model, Path):
                shutil.copyfile(self._file(), scratch)
            else:
                scratch.write_bytes(self._model)

    def save(self, save_folder: PathLike, model_name: str, overwrite: bool = False) -> None:
        """Write NAME.tflite, or NAME.litertlm, and NAME_recipe.json."""
        recipe_path = check_destination(Path(save_folder, f"{model_name}_recipe.json"), overwrite, self.inputs)
        self.export_model(Path(save_folder, f"{model_name}{self._suffix()}"), overwrite)
        write_json(recipe_path, self.recipe, overwrite)

    def _suffix(self) -> str:
        return ModelSource.open_whole(self._file() if self.path else self._model).suffix

    def _file(self) -> Path:
        """Return the file that holds the model, or raise if someone has removed it."""
        assert isinstance(self._model, Path)
        if not self._model.is_file():
            raise ModelError(f"{self._model}: the file of this result has gone; put it back, or quantize again")
        return self._model

    def _repr_html_(self) -> str | None:
        return self.report.html() if self.report else None

    def __repr__(self) -> str:
        return str(self.report) if self.report else super().__repr__()
