"""One interface to files on local disk, `s3://`, `gs://` and (read-only) `http(s)://`."""

import contextlib
import functools
import json
import os
import shutil
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlsplit

from pyarrow import fs as arrow

from data_prep.errors import DataError
from data_prep.logins import take_login, with_login
from data_prep.retries import retried

T = TypeVar("T")
SCHEMES = ("s3", "gs", "http", "https")
TIMEOUT_SECONDS = 30
PARTIAL_NAME = r"\.[0-9a-f]{32}\.partial"  # what a killed `write` leaves behind


class Stamp(NamedTuple):
    """What shows, without reading a file, that it has changed."""

    size: int
    modified: int  # in nanoseconds, or 0 on the web
    version: str = ""  # as a store names it; its times are only exact to the second


@dataclass(frozen=True)
class Location:
    """A file or folder. Its text is taken literally: no wildcard, brace or `pipe:` has a meaning."""

    uri: str

    @classmethod
    def of(cls, text: "str | Path | Location") -> "Location":
        text = str(text)
        scheme, separator, _ = text.partition("://")
        if not separator or not scheme.isalnum():
            return cls(os.path.abspath(os.path.expanduser(text)))
        if scheme == "file":
            return cls.of(text.removeprefix("file://"))
        if scheme not in SCHEMES:
            raise DataError(f"{text}: use a local path or one of {', '.join(s + '://' for s in SCHEMES)}")
        return cls(take_login(text).rstrip("/"))

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.uri.rstrip('/')}/{quote(name) if self.is_http else name}")

    @property
    def name(self) -> str:
        return self.uri.rsplit("/", 1)[-1]

    @property
    def parent(self) -> "Location":
        return Location(self.uri.rpartition("/")[0] or "/")

    @property
    def is_local(self) -> bool:
        return self.uri.startswith("/")

    @property
    def is_http(self) -> bool:
        return self.uri.startswith(("http://", "https://"))

    @property
    def path(self) -> Path:
        if not self.is_local:
            raise DataError(f"{self} must be on local disk for this")
        return Path(self.uri)

    def size(self) -> int | None:
        """Return the file's length in bytes, or None if there is no such file."""
        if self.is_local:
            return self.path.stat().st_size if self.path.is_file() else None
        if self.is_http:
            try:
                return self._retry(lambda: _http().size(with_login(self.uri)))
            except FileNotFoundError:
                return None
        return self._retry(lambda: self._store.get_file_info(self._key)).size

    def stamp(self) -> Stamp | None:
        """Return None if there is no such file."""
        try:
            if self.is_local:
                status = os.stat(self.uri) if os.path.exists(self.uri) else None
                return None if status is None else Stamp(status.st_size, status.st_mtime_ns)
            if self.is_http:
                headers = self._retry(lambda: _http().info(with_login(self.uri)))
                return Stamp(headers["size"] or 0, 0, f"{headers.get('ETag')} {headers.get('Last-Modified')}")
            info = self._retry(lambda: self._store.get_file_info(self._key))
            facts = self._retry(lambda: self._store.open_input_file(self._key).metadata())
        except FileNotFoundError:
            return None
        return Stamp(info.size, info.mtime_ns or 0, str(facts.get("ETag") or facts.get("generation")))

    def is_file(self) -> bool:
        return self.size() is not None

    def children(self) -> list[str]:
        """List the names in this folder, sorted. A missing folder has none."""
        if self.is_local:
            return sorted(os.listdir(self.uri)) if self.path.is_dir() else []
        selector = arrow.FileSelector(self._key, allow_not_found=True)
        return sorted(info.base_name for info in self._retry(lambda: self._store.get_file_info(selector)))

    def file_sizes(self) -> dict[str, int]:
        """Map the relative path of every file under this folder to its size. Links are not followed."""
        if not self.is_local:
            return {name: stamp.size for name, stamp in self.remote_stamps().items()}
        sizes = {}
        for folder, _, names in os.walk(self.uri):
            for path in (f"{folder}/{name}" for name in names):
                with contextlib.suppress(FileNotFoundError):
                    sizes[path.removeprefix(f"{self.uri}/")] = os.lstat(path).st_size
        return sizes

    def remote_stamps(self) -> dict[str, Stamp]:
        """Map the relative path of every file under this remote folder to its size and time, from one listing."""
        selector = arrow.FileSelector(self._key, allow_not_found=True, recursive=True)
        files = (info for info in self._retry(lambda: self._store.get_file_info(selector)) if info.is_file)
        return {info.path.removeprefix(f"{self._key}/"): Stamp(info.size, info.mtime_ns or 0) for info in files}

    def read(self) -> bytes:
        if self.is_local:
            return self.path.read_bytes()
        if self.is_http:
            return self._retry(lambda: _http().cat_file(with_login(self.uri)))
        return self._retry(lambda: self._store.open_input_file(self._key).read())

    def read_range(self, offset: int, size: int) -> bytes:
        """Read up to `size` bytes. A web server that ignores ranges sends the whole file: see `serves_ranges`."""
        if self.is_local:
            descriptor = os.open(self.uri, os.O_RDONLY)  # called per sample, so without a buffered file object
            try:
                return os.pread(descriptor, size, offset)
            finally:
                os.close(descriptor)
        if self.is_http:
            return self._retry(lambda: _http().cat_file(with_login(self.uri), start=offset, end=offset + size))
        return self._retry(lambda: self._store.open_input_file(self._key).read_at(size, offset))

    def serves_ranges(self) -> bool:
        return not self.is_http or len(self.read_range(0, 1)) <= 1

    def read_json(self) -> Any:
        try:
            return json.loads(self.read())
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise DataError(f"{self} is damaged: {error}") from error

    def write(self, data: bytes | memoryview, durable: bool = True) -> None:
        """Replace the file in one step: a reader sees all of the old content or all of the new."""
        if not self.is_local:
            return self._retry(lambda: self._upload_whole(data))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with open(partial, "wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(self.path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.uri) from error  # it would name no file, or the partial one
        finally:
            partial.unlink(missing_ok=True)

    def write_json(self, value: Any) -> None:
        self.write(json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n")

    def copy_to(self, target: "Location") -> None:
        """Copy this file within its store, without moving its bytes where the store allows that."""
        if not self.is_local:
            return self._retry(lambda: self._store.copy_file(self._key, target._key))
        target.path.unlink(missing_ok=True)
        try:
            os.link(self.uri, target.uri)
        except OSError:  # a file system without hard links
            target.write(self.read())

    def copy_from(self, folder: Path) -> list[str]:
        """Write a local folder's files into this one; returns their names."""
        names = sorted(os.listdir(folder))
        for name in names:
            (self / name).write((folder / name).read_bytes())
        return names

    def remove(self) -> None:
        """Delete this file or folder, if it exists."""
        if self.is_local and self.path.is_dir() and not self.path.is_symlink():
            shutil.rmtree(self.path)
        elif self.is_local:
            self.path.unlink(missing_ok=True)
        elif self.is_file():
            self._retry(lambda: self._store.delete_file(self._key))
        elif self._retry(lambda: self._store.get_file_info(self._key)).type == arrow.FileType.Directory:
            self._retry(lambda: self._store.delete_dir(self._key))

    def _upload_whole(self, data: bytes | memoryview) -> None:
        """Upload in another thread, which no interrupt reaches: a stream that is closed early stores what it has."""
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self._upload, data).result()

    def _upload(self, data: bytes | memoryview) -> None:
        with self._store.open_output_stream(self._key, compression=None) as stream:
            stream.write(data)

    @property
    def _key(self) -> str:
        return self.uri.partition("://")[2]

    @property
    def _store(self) -> arrow.FileSystem:
        if self.is_http:
            raise DataError(f"{self}: a web address cannot be listed or written to")
        if self.uri.startswith("gs://"):
            return _gcs(os.environ.get("STORAGE_EMULATOR_HOST"))
        return _s3(self._key.split("/")[0], os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"))

    def _retry(self, action: Callable[[], T], abandoned: threading.Event | None = None) -> T:
        return retried(action, self.uri, abandoned)


class RemoteFile:
    """A remote file of which many ranges are read. A store is asked for its length once, and not before each range.

    Setting `abandoned` ends the retries of the reads that are under way.
    """

    def __init__(self, location: Location, abandoned: threading.Event | None = None) -> None:
        self.location = location
        self.abandoned = abandoned
        self._opened: Any = None
        if location.is_http:
            self.size: int = location._retry(lambda: _http().size(with_login(location.uri)), abandoned)
        else:
            self._opened = location._retry(lambda: location._store.open_input_file(location._key), abandoned)
            self.size = self._opened.size()

    def read_range(self, offset: int, size: int) -> bytes:
        def read() -> bytes:
            if self._opened is not None:
                return self._opened.read_at(size, offset)
            data = _http().cat_file(with_login(self.location.uri), start=offset, end=offset + size)
            return data[offset : offset + size] if len(data) > size else data  # the server may send the whole file

        return self.location._retry(read, self.abandoned)


def cache_home() -> Path:
    """Return the folder where this machine keeps what can be fetched or made again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "couplformer"
    return Path(os.environ.get("COUPLFORMER_CACHE") or default).absolute()


@functools.cache
def _s3(bucket: str, endpoint: str | None) -> arrow.FileSystem:
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return arrow.S3FileSystem(
        endpoint_override=endpoint,
        region=(region or "us-east-1") if endpoint else arrow.resolve_s3_region(bucket),
        connect_timeout=5,
        request_timeout=TIMEOUT_SECONDS,
        retry_strategy=arrow.AwsStandardS3RetryStrategy(max_attempts=1),  # `retried` does it for all stores
    )


@functools.cache
def _gcs(emulator: str | None) -> arrow.FileSystem:
    from datetime import timedelta

    options: dict[str, Any] = {"retry_time_limit": timedelta(seconds=2)}
    if emulator:
        address = urlsplit(emulator)
        options |= {"anonymous": True, "scheme": address.scheme, "endpoint_override": address.netloc}
    return arrow.GcsFileSystem(**options)


def _http() -> Any:
    import aiohttp
    import fsspec

    timeout = aiohttp.ClientTimeout(sock_connect=5, sock_read=TIMEOUT_SECONDS)
    return fsspec.filesystem("http", client_kwargs={"timeout": timeout, "trust_env": True})
