"""The former home of `violations`."""

from ai_quant.lowering.conformance import violations as violations
