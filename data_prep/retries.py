"""Asking a remote store again: for minutes if it is busy or has gone away, and for seconds if the request is wrong."""

import logging
import random
import re
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import tenacity

from data_prep.errors import UnreachableError

log = logging.getLogger(__name__)

T = TypeVar("T")
FIRST_PAUSE = 0.4
LONGEST_PAUSE = 15.0
QUICK_RETRIES = 3
PATIENCE_SECONDS = 300.0
WARNING_SECONDS = 30.0
# pyarrow raises a plain OSError, so only the text tells. The names are those of AWS's and Google's libraries.
BUSY = re.compile(r"SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|RESOURCE_EXHAUSTED|status (429|5\d\d)\b")
REFUSED = re.compile(r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|NO_SUCH_BUCKET|PERMISSION_DENIED")

_has_answered: set[str] = set()  # buckets and hosts
_warned_at: dict[str, float] = {}
_jitter = random.SystemRandom()  # augmentation seeds the global generator, alike on all nodes


def backing_off(
    action: Callable[[], T],
    may_pass: Callable[[Exception, int], bool],
    seconds: float,
    abandoned: threading.Event | None = None,
) -> T:
    """Call `action` again, once and then for up to `seconds`, while `may_pass(error, attempts so far)`.

    Pauses double, and are random so that nodes do not come back together.
    """
    abandoned = abandoned or threading.Event()
    doubling = tenacity.wait_exponential(FIRST_PAUSE, LONGEST_PAUSE)

    def tries_again(state: tenacity.RetryCallState) -> bool:
        error = state.outcome and state.outcome.exception()
        return isinstance(error, Exception) and not abandoned.is_set() and may_pass(error, state.attempt_number)

    return tenacity.Retrying(
        retry=tries_again,
        stop=tenacity.stop_after_delay(seconds) & tenacity.stop_after_attempt(2),
        wait=lambda state: doubling(state) * _jitter.uniform(0.5, 1),
        sleep=tenacity.sleep_using_event(abandoned),
        reraise=True,
    )(action)


def retried(action: Callable[[], T], uri: str, abandoned: threading.Event | None = None) -> T:
    """Call a remote store until it answers."""
    from aiohttp import ClientError

    store = "/".join(uri.split("/")[:3])
    started = time.monotonic()

    def may_pass(error: Exception, attempts: int) -> bool:
        if not isinstance(error, OSError | ClientError) or _is_missing(error):
            return False
        return attempts <= QUICK_RETRIES or _is_in_trouble(store, error.__cause__ or error)

    try:
        result = backing_off(action, may_pass, PATIENCE_SECONDS, abandoned)
    except (OSError, ClientError) as error:
        if _is_missing(error):
            _has_answered.add(store)
            raise FileNotFoundError(f"{uri} does not exist") from error
        waited = time.monotonic() - started
        raise UnreachableError(
            f"cannot reach {uri}: {_reason(error.__cause__ or error)} (tried for {waited:.0f} s)"
        ) from error
    _has_answered.add(store)
    return result


def _is_missing(error: Exception) -> bool:
    # fsspec reports a failed connection as a missing file, with the real reason as the cause.
    cause = error.__cause__ or error
    return isinstance(cause, FileNotFoundError) or getattr(cause, "status", None) == 404


def _reason(cause: BaseException) -> str:
    return str(cause) or type(cause).__name__


def _is_in_trouble(store: str, cause: BaseException) -> bool:
    """Tell a store in trouble from a wrong address or wrong credentials, which the user should hear of at once."""
    if isinstance(status := getattr(cause, "status", None), int):
        may_pass = is_busy(status)
    else:
        may_pass = bool(BUSY.search(str(cause))) or (store in _has_answered and not REFUSED.search(str(cause)))
    now = time.monotonic()
    if may_pass and now - _warned_at.get(store, now - WARNING_SECONDS) >= WARNING_SECONDS:
        _warned_at[store] = now
        minutes = PATIENCE_SECONDS / 60
        log.warning("%s is failing; trying again for up to %g minutes: %s", store, minutes, _reason(cause))
    return may_pass


def is_busy(http_status: int) -> bool:
    return http_status in (408, 429) or http_status >= 500
