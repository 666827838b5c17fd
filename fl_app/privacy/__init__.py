"""A run's privacy: what each mode does, what it has spent, and what may be told."""
