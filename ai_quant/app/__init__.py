"""The entry points, and how results are shown."""
