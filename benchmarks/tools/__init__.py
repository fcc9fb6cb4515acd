"""Make models and samples, and judge results. Nothing here imports ai_quant, so it can judge it."""
