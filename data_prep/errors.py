"""The error that a caller can fix."""


class DataError(ValueError):
    """Input that cannot be used. The message names the file and the cause."""


class UnreachableError(DataError):
    """A remote store did not answer, or refused. Trying again later may succeed."""


class UnclearMasksError(DataError):
    """It is not clear what a source's masks mean. A model that brings its own reading can still use them."""


class OneClassError(DataError):
    """A source has one class folder. A command that does not learn from labels can still use it."""
