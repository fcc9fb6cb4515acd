"""What a device accepts, and how fast it runs it. Each built-in target is a JSON file in this folder."""
