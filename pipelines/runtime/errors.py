"""Failures that end a command with a message and no traceback."""

import re

from data_prep.errors import DataError

HIDDEN = "***"
WEB_LOGIN = re.compile(r"(https?://)[^/\s]+(?=@)", re.IGNORECASE)  # the user's name may be a token
PASSWORD = re.compile(r"(://[^/:@\s]*:)(?!\d+(?:[/\s]|$))(?:[^/\n]*|\S*?)(?=@)")  # what has only digits is a port
QUERY = re.compile(r"://[^\s#?]*\?[^\s#]*")
SECRET_PARAMETER = re.compile(r"(?i)([?&;][\w.-]*(?:pass|pwd|token|secret|key|sig|cred|auth|odbc)[\w.-]*=)[^&]*")


class UsageError(ValueError):
    """A mistake that the user can fix. The message names the cause."""


class NoRoomError(UsageError):
    """The cluster did not find the resources in time."""


class RunFailedError(RuntimeError):
    """A run broke for a reason that is not in its command."""


def no_room_for(what: object, minutes: float) -> NoRoomError:
    return NoRoomError(f"the cluster had no room for {what} within ray.wait_minutes={minutes:g}")


def describe(error: BaseException) -> str:
    """Word a failure that is reported while other work goes on. An unexpected one is named by its class."""
    is_ours = isinstance(error, RunFailedError) or is_users_mistake(error)
    return without_password(str(error) if is_ours else f"{type(error).__name__}: {error}")


def brief(error: BaseException) -> str:
    """Shorten a library's error and hide passwords in it, since MLflow's errors quote the whole address."""
    return without_password(str(error))[:300]


def last_line(error: BaseException) -> str:
    """Return the cause that ends one of Ray's errors, whose text is a whole traceback."""
    return str(error).strip().splitlines()[-1]


def without_password(text: str) -> str:
    """Hide the secrets of each address in the text."""
    for login in (WEB_LOGIN, PASSWORD):
        text = login.sub(rf"\1{HIDDEN}", text)
    return QUERY.sub(lambda address: SECRET_PARAMETER.sub(rf"\1{HIDDEN}", address[0]), text)


def is_users_mistake(error: BaseException) -> bool:
    """Tell whether the user can fix the error's cause, so that its message is all that needs to be shown."""
    if isinstance(error, UsageError | DataError | PermissionError | NotADirectoryError | FileExistsError):
        return True
    from couplformer.errors import CouplformerError  # last, since importing `couplformer` takes seconds

    return isinstance(error, CouplformerError)
