"""Asking a remote store again: for minutes if it is busy or has gone away, and for seconds if the request is wrong."""

import logging
import random
import re
import threading
import time
from collections.abc import Callable
from typing import TypeVar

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


def retried(action: Callable[[], T], uri: str, abandoned: threading.Event | None = None) -> T:
    """Call a remote store until it answers. Pauses double, and are random so that nodes do not come back together."""
    from aiohttp import ClientError

    store = "/".join(uri.split("/")[:3])
    abandoned = abandoned or threading.Event()
    started = time.monotonic()
    longest = FIRST_PAUSE
    retries = 0
    while True:
        try:
            result = action()
        except (OSError, ClientError) as error:
            # fsspec reports a failed connection as a missing file, with the real reason as the cause.
            cause = error.__cause__ or error
            if isinstance(cause, FileNotFoundError) or getattr(cause, "status", None) == 404:
                _has_answered.add(store)
                raise FileNotFoundError(f"{uri} does not exist") from error
            waited = time.monotonic() - started
            reason = str(cause) or type(cause).__name__
            tries_again = retries < QUICK_RETRIES or (waited < PATIENCE_SECONDS and _may_pass(cause, store))
            if tries_again and retries >= QUICK_RETRIES:
                _warn(store, reason)
            if not tries_again or abandoned.wait(_jitter.uniform(longest / 2, longest)):
                raise UnreachableError(f"cannot reach {uri}: {reason} (tried for {waited:.0f} s)") from error
            longest = min(2 * longest, LONGEST_PAUSE)
            retries += 1
        else:
            _has_answered.add(store)
            return result


def _may_pass(cause: BaseException, store: str) -> bool:
    """Tell a store in trouble from a wrong address or wrong credentials, which the user should hear of at once."""
    status = getattr(cause, "status", None)
    if isinstance(status, int):
        return status in (408, 429) or status >= 500
    return bool(BUSY.search(str(cause))) or (store in _has_answered and not REFUSED.search(str(cause)))


def _warn(store: str, reason: str) -> None:
    now = time.monotonic()
    if now - _warned_at.get(store, now - WARNING_SECONDS) >= WARNING_SECONDS:
        _warned_at[store] = now
        log.warning("%s is failing; trying again for up to %g minutes: %s", store, PATIENCE_SECONDS / 60, reason)
