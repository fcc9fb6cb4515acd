"""Carry out a Plan: the graph with integer tensors, and conversions where types or scales meet."""
