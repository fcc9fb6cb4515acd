"""The helpers for writing an algorithm, at the paths that litert-quantizer has for them. The planner uses none."""
