"""Unpacking archives within limits, and only ever into their own folder."""

import contextlib
import gzip
import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from data_prep.errors import DataError

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_EXPANSION = 100
ALWAYS_ALLOWED_BYTES = 256 << 20
MAX_MEMBERS = 5_000_000
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, EOFError, zlib.error, lzma.LZMAError)


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) and path.is_file()


def check_expansion(file: Path, expanded: int) -> None:
    if expanded > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * file.stat().st_size):
        raise DataError(f"{file} expands to more than {MAX_EXPANSION} times its size; if you trust it, unpack it first")


@contextlib.contextmanager
def naming_damage(file: object) -> Iterator[None]:
    """Turn the errors of a damaged archive into a DataError that names the file."""
    try:
        yield
    except _DAMAGE as error:
        raise DataError(f"{file} is damaged or truncated: {error}") from error


def tar_members(tar: tarfile.TarFile, name: object) -> Iterator[tarfile.TarInfo]:
    """Yield a tar's members without keeping a list of them, and raise if the tar was cut at a header."""
    while member := tar.next():
        yield member
        tar.members.clear()  # type: ignore[attr-defined]
    stream: IO[bytes] = tar.fileobj  # type: ignore[assignment]
    stream.seek(tar.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise DataError(f"{name} is damaged or truncated: it has no end-of-archive mark")


def unpack(archive: Path, work: Path) -> Path:
    """Unpack an archive under `work` and return the folder. A finished one is reused after an interruption."""
    status = archive.stat()
    folder = work / f"unpacked-{status.st_size}-{status.st_mtime_ns}"
    if folder.exists():
        return folder
    partial = work / "unpacking"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    extract = _unzip if archive.suffix.lower() == ".zip" else _untar
    with naming_damage(archive):
        try:
            extract(archive, partial)
        except (FileExistsError, IsADirectoryError, NotADirectoryError, FileNotFoundError) as error:
            raise DataError(f"{archive} has members whose names clash or dangle: {error}") from error
    return partial.rename(folder)


def _unzip(archive: Path, folder: Path) -> None:
    with zipfile.ZipFile(archive) as opened:
        members = [member for member in opened.infolist() if not member.filename.endswith(("/", "\\"))]
        _check_limits(archive, len(members), sum(member.file_size for member in members))
        for member in members:
            if member.flag_bits & 1:
                raise DataError(f"{archive} is encrypted; unpack it first")
            if stat.S_ISLNK(member.external_attr >> 16):
                raise _not_a_file(archive, member.filename)
            try:
                with opened.open(member) as content:  # it yields no more than the declared size
                    _write(content, _target(archive, folder, _zip_name(member)))
            except NotImplementedError as error:
                raise DataError(f"{archive}: {error}; unpack it first") from error


def _zip_name(member: zipfile.ZipInfo) -> str:
    """Decode a member's name. macOS and Linux write UTF-8 names without saying so."""
    with contextlib.suppress(UnicodeError):
        if not member.flag_bits & 0x800:
            return member.filename.encode("cp437").decode()
    return member.filename


def _untar(archive: Path, folder: Path) -> None:
    expanded = 0
    with tarfile.open(archive) as opened:
        for count, member in enumerate(tar_members(opened, archive), 1):
            expanded += member.size + tarfile.BLOCKSIZE
            _check_limits(archive, count, expanded)
            if member.isdir():
                continue
            target = _target(archive, folder, member.name)
            if member.islnk():
                os.link(_target(archive, folder, member.linkname), target)
            elif member.isfile() and (content := opened.extractfile(member)):
                _write(content, target)
            else:
                raise _not_a_file(archive, member.name)


def _check_limits(archive: Path, members: int, expanded: int) -> None:
    if members > MAX_MEMBERS:
        raise DataError(f"{archive} has more than {MAX_MEMBERS:,} members; if you trust it, unpack it first")
    check_expansion(archive, expanded)


def _target(archive: Path, folder: Path, name: str) -> Path:
    relative = PurePosixPath(name.replace("\\", "/"))
    if relative.is_absolute() or ".." in relative.parts:
        raise DataError(f"{archive} has a member that points outside its folder: {name!r}")
    (folder / relative).parent.mkdir(parents=True, exist_ok=True)
    return folder / relative


def _not_a_file(archive: Path, name: str) -> DataError:
    return DataError(f"{archive} holds a link or a device, {name!r}; if you trust it, unpack it first")


def _write(content: IO[bytes], target: Path) -> None:
    with open(target, "wb") as file:
        shutil.copyfileobj(content, file)
