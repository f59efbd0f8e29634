"""What differs from one task to the next: one specification for each, and the registry that finds it."""
