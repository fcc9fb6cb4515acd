"""Many models times many recipes: in parallel, resumable, and only where something has changed."""
