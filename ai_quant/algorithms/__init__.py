"""Quantize one weight tensor. Algorithms see arrays and statistics, never ops or flatbuffers."""
