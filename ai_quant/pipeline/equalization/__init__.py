"""Prepare the float graph and its ranges for int8."""
