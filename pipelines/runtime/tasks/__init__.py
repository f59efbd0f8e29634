"""What differs from one task to the next."""
