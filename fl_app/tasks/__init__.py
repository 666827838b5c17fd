"""Tasks: what is learned, and from which data."""
