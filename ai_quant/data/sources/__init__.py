"""Samples in files: arrays, raw inputs, images and tables."""
