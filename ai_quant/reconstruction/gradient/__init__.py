"""The recovery step `gradient`: learn rounding, activation scales and biases with PyTorch, in a child process."""
