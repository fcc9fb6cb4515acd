"""`ai_quant.inspect`."""

from ai_quant.app.report.inspection import Inspection, inspection_of
from ai_quant.litert.model.reader import read_model
from ai_quant.litert.model.source import ModelLike, ModelSource


def inspect(model: ModelLike | ModelSource) -> Inspection:
    """Return the signatures and the ops of a model or a container, and where its bytes are."""
    source = ModelSource.open_whole(model)
    if source.is_container:
        from ai_quant.app.report.sections import inspect_sections

        return inspect_sections(source, inspect)
    return inspection_of(source, read_model(source))
