"""Rewrites of a graph. Each pass returns a new graph, or the same one if it has nothing to do."""
