"""The error that a caller can fix."""


class CouplformerError(ValueError):
    """A wrong argument or an unusable saved model. The message names the cause."""
