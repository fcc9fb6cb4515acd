"""`ParamsGenerator`, at the path where scripts written for litert-quantizer import it."""

from ai_quant.pipeline.params.generator import ParamsGenerator

__all__ = ["ParamsGenerator"]
