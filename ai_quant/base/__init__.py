"""Plumbing that knows nothing of models: files, text, threads and processes."""
