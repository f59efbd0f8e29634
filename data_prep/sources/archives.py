"""Unpacking archives within limits, and only ever into their own folder."""

import contextlib
import errno
import gzip
import hashlib
import json
import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from data_prep.errors import DataError
from data_prep.names import is_clutter
from data_prep.tree import MAX_DEPTH

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_EXPANSION = 100
ALWAYS_ALLOWED_BYTES = 256 << 20
MAX_MEMBERS = 5_000_000
MAX_NAME_BYTES = 255
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, EOFError, zlib.error, lzma.LZMAError)


class Unpacked(NamedTuple):
    folder: Path
    warnings: list[str]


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


def unpack(archive: Path, work: Path) -> Unpacked:
    """Unpack an archive under `work`. A finished one is reused after an interruption."""
    status = archive.stat()
    folder = work / f"unpacked-{status.st_size}-{status.st_mtime_ns}"
    notes = folder.with_suffix(".json")
    if folder.exists() and notes.exists():
        return Unpacked(folder, json.loads(notes.read_bytes()))
    partial = work / "unpacking"
    for stale in (partial, folder):
        shutil.rmtree(stale, ignore_errors=True)
    partial.mkdir()
    targets = _Targets(archive, partial)
    extract = _unzip if archive.suffix.lower() == ".zip" else _untar
    with naming_damage(archive):
        try:
            extract(archive, targets)
        except (FileExistsError, IsADirectoryError, NotADirectoryError, FileNotFoundError) as error:
            raise DataError(f"{archive} has members whose names clash or dangle: {error}") from error
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            name = os.path.relpath(error.filename, partial)[:200]
            raise DataError(f"{archive} has a member whose path is too long for this file system: {name!r}") from error
    warnings = targets.warnings()
    notes.write_text(json.dumps(warnings))
    return Unpacked(partial.rename(folder), warnings)


class _Targets:
    """Gives each member of an archive its place, and notes the names that could not be kept as they are."""

    def __init__(self, archive: Path, folder: Path) -> None:
        self.archive = archive
        self.folder = folder
        self.uses = Counter[str]()
        self.shortened: list[str] = []

    def new(self, name: str) -> Path:
        target = self.of(name)
        self.uses[str(target)] += 1
        if len(os.fsencode(PurePosixPath(name.replace("\\", "/")).name)) > MAX_NAME_BYTES:
            self.shortened.append(name)
        target.parent.mkdir(parents=True, exist_ok=True)
        if self.uses[str(target)] > 1:
            target.unlink()  # writing over it would also change its hard links
        return target

    def of(self, name: str) -> Path:
        relative = PurePosixPath(name.replace("\\", "/"))
        if relative.is_absolute() or ".." in relative.parts:
            raise DataError(f"{self.archive} has a member that points outside its folder: {name!r}")
        if len(relative.parts) > MAX_DEPTH:
            raise DataError(f"{self.archive} has folders nested more than {MAX_DEPTH} deep: {name[:200]!r}")
        return self.folder / relative.parent / _within_name_limit(relative.name)

    def warnings(self) -> list[str]:
        """Describe the repeated and the shortened names, or refuse the archive if most names are repeated."""
        warnings = []
        kept = {name: uses for name, uses in self.uses.items() if not is_clutter(os.path.basename(name))}
        if repeated := [name for name, uses in kept.items() if uses > 1]:
            example = os.path.relpath(repeated[0], self.folder)
            found = f"{len(repeated)} name(s) belong to several members of {self.archive}, such as {example!r}"
            cause = "It was probably added to, or packed from several folders without their names"
            if 2 * len(repeated) > len(kept):
                raise DataError(f"{found}. {cause}. Pack it again, or unpack it first.")
            warnings.append(f"{found}. {cause}; the last member of each name is used")
        if self.shortened:
            count = len(self.shortened)
            warnings.append(
                f"Shortened {count} file name(s) of over {MAX_NAME_BYTES} bytes, such as {self.shortened[0]!r}"
            )
        return warnings


def _within_name_limit(name: str) -> str:
    """Shorten a file name that Linux cannot hold. Windows and macOS count characters, and Linux counts bytes."""
    encoded = os.fsencode(name)
    if len(encoded) <= MAX_NAME_BYTES:
        return name
    stem, suffix = os.path.splitext(name)
    return f"{stem[:48]}-{hashlib.sha256(encoded).hexdigest()[:12]}{suffix[:10]}"


def _unzip(archive: Path, targets: _Targets) -> None:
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
                    _write(content, targets.new(_zip_name(member)))
            except NotImplementedError as error:
                raise DataError(f"{archive}: {error}; unpack it first") from error


def _zip_name(member: zipfile.ZipInfo) -> str:
    """Decode a member's name. macOS and Linux write UTF-8 names without saying so."""
    with contextlib.suppress(UnicodeError):
        if not member.flag_bits & 0x800:
            return member.filename.encode("cp437").decode()
    return member.filename


def _untar(archive: Path, targets: _Targets) -> None:
    expanded = 0
    with tarfile.open(archive) as opened:
        for count, member in enumerate(tar_members(opened, archive), 1):
            expanded += member.size + tarfile.BLOCKSIZE
            _check_limits(archive, count, expanded)
            if member.isdir():
                continue
            if member.islnk() and member.linkname == member.name:  # how tar stores a file that was named twice
                continue
            target = targets.new(member.name)
            if member.islnk():
                os.link(targets.of(member.linkname), target)
            elif member.isfile() and (content := opened.extractfile(member)):
                _write(content, target)
            else:
                raise _not_a_file(archive, member.name)


def _check_limits(archive: Path, members: int, expanded: int) -> None:
    if members > MAX_MEMBERS:
        raise DataError(f"{archive} has more than {MAX_MEMBERS:,} members; if you trust it, unpack it first")
    check_expansion(archive, expanded)


def _not_a_file(archive: Path, name: str) -> DataError:
    return DataError(f"{archive} holds a link or a device, {name!r}; if you trust it, unpack it first")


def _write(content: IO[bytes], target: Path) -> None:
    with open(target, "wb") as file:
        shutil.copyfileobj(content, file)
