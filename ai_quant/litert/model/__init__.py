"""The Graph that every step works on, and its reader and writer."""
