"""Failures that end a command with a message and no traceback."""


class UsageError(ValueError):
    """A mistake that the user can fix. The message names the cause."""


class RunFailedError(RuntimeError):
    """A run broke for a reason that is not in its command."""


def describe(error: BaseException) -> str:
    """For a failure that is reported while other work goes on."""
    is_ours = is_users_mistake(error) or isinstance(error, RunFailedError)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"


def is_users_mistake(error: BaseException) -> bool:
    """By name, since importing `couplformer` for its error class would cost seconds."""
    names = {f"{kind.__module__}.{kind.__name__}" for kind in type(error).__mro__}
    ours = {"couplformer.errors.CouplformerError", "data_prep.errors.DataError", f"{__name__}.UsageError"}
    return bool(names & ours) or isinstance(error, PermissionError | NotADirectoryError | FileExistsError)
