"""The error that a caller can fix."""


class DataError(ValueError):
    """Input that cannot be used. The message names the file and the cause."""
