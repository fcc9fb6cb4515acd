"""The functions that `ai_quant` exports."""
