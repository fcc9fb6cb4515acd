"""What LiteRT's kernels need of each op, as data."""
