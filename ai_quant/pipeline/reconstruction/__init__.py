"""Fit quantized weights to samples."""
