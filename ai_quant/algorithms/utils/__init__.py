"""The helpers that algorithms written for litert-quantizer share. The planner uses none."""
