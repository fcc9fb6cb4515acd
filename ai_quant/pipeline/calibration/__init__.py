"""Turn samples into the statistics of a model's activations."""
