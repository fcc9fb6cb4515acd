"""Decide each operand's type and scale, and record why."""
