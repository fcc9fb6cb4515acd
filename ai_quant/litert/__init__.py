"""What a model is, how it runs, and what devices take."""
