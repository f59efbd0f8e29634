"""Failures that end a command with a message and no traceback."""

import re


class UsageError(ValueError):
    """A mistake that the user can fix. The message names the cause."""


class NoRoomError(UsageError):
    """The cluster did not find the resources in time."""


class RunFailedError(RuntimeError):
    """A run broke for a reason that is not in its command."""


def describe(error: BaseException) -> str:
    """For a failure that is reported while other work goes on."""
    is_ours = is_users_mistake(error) or isinstance(error, RunFailedError)
    return without_password(str(error) if is_ours else f"{type(error).__name__}: {error}")


def brief(error: BaseException) -> str:
    """Of a library's error. MLflow's quote the whole address."""
    return without_password(str(error))[:300]


def without_password(text: str) -> str:
    return re.sub(r"(?<=://)([^/:@]*):[^/]*@", r"\1:***@", text)


def is_users_mistake(error: BaseException) -> bool:
    """By name, since importing `couplformer` for its error class would cost seconds."""
    names = {f"{kind.__module__}.{kind.__name__}" for kind in type(error).__mro__}
    ours = {"couplformer.errors.CouplformerError", "data_prep.errors.DataError", f"{__name__}.UsageError"}
    return bool(names & ours) or isinstance(error, PermissionError | NotADirectoryError | FileExistsError)
