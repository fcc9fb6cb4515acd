"""What a model's outputs are for, and how much of that a quantized form loses."""
