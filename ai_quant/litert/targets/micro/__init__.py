"""TFLite Micro: the arena that a model takes there, plans that make it smaller, and runs in its interpreter."""
