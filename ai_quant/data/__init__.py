"""Turn a user's data into samples."""
