"""Show results as text, JSON and HTML."""
