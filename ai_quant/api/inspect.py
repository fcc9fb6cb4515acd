"""`ai_quant.inspect`."""

from ai_quant.model.reader import read_model
from ai_quant.model.source import ModelLike, ModelSource
from ai_quant.report.inspection import Inspection, inspection_of


def inspect(model: ModelLike | ModelSource) -> Inspection:
    """Return the signatures and the ops of a model or a container, and where its bytes are."""
    source = ModelSource.open_whole(model)
    if source.is_container:
        from ai_quant.report.sections import inspect_sections

        return inspect_sections(source, inspect)
    return inspection_of(source, read_model(source))
