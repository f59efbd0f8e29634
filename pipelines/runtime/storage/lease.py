"""One live process per run."""

import contextlib
import fcntl
import logging
import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import psutil

from data_prep.errors import DataError
from data_prep.files import Location
from pipelines.runtime.errors import UsageError
from pipelines.runtime.storage.records import LEASE

log = logging.getLogger(__name__)

RENEW_SECONDS = 10
EXPIRY_SECONDS = 60


def holder(folder: Location) -> dict[str, Any] | None:
    """Read the lease, if the process that wrote it is alive."""
    try:
        lease = (folder / LEASE).read_json()
    except FileNotFoundError:
        return None
    if lease["host"] != _host():
        return lease if time.time() - lease["renewed"] < EXPIRY_SECONDS else None
    try:
        process = psutil.Process(lease["pid"])
        is_same = abs(process.create_time() - lease["started"]) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return None
    return lease if is_same else None


def owner(folder: Location) -> str | None:
    """Return the id of whoever took the lease last, alive or not."""
    try:
        return (folder / LEASE).read_json()["id"]
    except FileNotFoundError:
        return None


def wait_for_expiry(folder: Location) -> None:
    """Wait until the lease is free. A retry needs this, since its last attempt may have died on another node."""
    deadline = time.monotonic() + EXPIRY_SECONDS + RENEW_SECONDS
    if holder(folder):
        log.info("Waiting up to %d s for the last attempt's lease to expire", EXPIRY_SECONDS)
    while holder(folder) and time.monotonic() < deadline:
        time.sleep(1)


@contextlib.contextmanager
def hold(folder: Location) -> Iterator[None]:
    """Take the folder's lease, and keep renewing it until the block ends."""
    file = folder / LEASE
    ours = {"host": _host(), "pid": os.getpid(), "started": psutil.Process().create_time(), "id": uuid.uuid4().hex}
    ours["taken"] = time.time()

    def is_ours() -> bool:
        return owner(folder) in (None, ours["id"])

    with _exclusively(folder):
        _refuse_if_held(folder)
        file.write_json(ours | {"renewed": time.time()})
    if not folder.is_local:  # there is no lock there: of two that start together, the later writer wins
        time.sleep(1)
        if not is_ours():
            _refuse_if_held(folder)

    released = threading.Event()

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError, DataError):
                if not is_ours():  # this process stalled for so long that another took the run
                    log.error("%s has been taken over by another process; stopping", folder)
                    return os.kill(os.getpid(), signal.SIGTERM)
                file.write_json(ours | {"renewed": time.time()})

    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield
    finally:
        released.set()
        renewing.join()
        with contextlib.suppress(OSError, DataError):
            if is_ours():
                file.remove()


def _refuse_if_held(folder: Location) -> None:
    if other := holder(folder):
        raise UsageError(
            f"{folder} is in use by process {other['pid']} on {other['host'].split()[0]}. "
            f"If that process has died, its lease expires within {EXPIRY_SECONDS} s."
        )


def _host() -> str:
    """Name this host and its process namespace: containers can share a name and not see each other's processes."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()} {os.readlink(namespace) if os.path.exists(namespace) else ''}"


@contextlib.contextmanager
def _exclusively(folder: Location) -> Iterator[None]:
    if not folder.is_local:
        yield
        return
    folder.path.mkdir(parents=True, exist_ok=True)
    with open(folder.path / ".lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError as error:
            raise UsageError(f"{folder} is on a file system without locks ({error}); choose another storage") from None
        yield
