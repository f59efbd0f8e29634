"""What in a storage can go without loss. Files are named one by one, so nothing of the user's goes with them."""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from data_prep import sources
from data_prep.cache import BLOCK_FILE, blocks_folder
from data_prep.errors import DataError
from data_prep.files import PARTIAL_NAME, Location
from data_prep.manifest import INDEX, MANIFEST, Manifest
from pipelines.runtime.errors import UsageError, brief
from pipelines.runtime.storage import lease
from pipelines.runtime.storage.checkpoints import MARKER, STATE, Checkpoints
from pipelines.runtime.storage.prepared_sources import (
    CHECKED,
    PICTURE,
    PREPARED_SOURCES,
    SIBLINGS_PICTURE,
    if_unused,
    source_of,
)
from pipelines.runtime.storage.records import CHECKPOINTS, RESULT, folders_under, read_record

log = logging.getLogger(__name__)

CHECKPOINT_FILE = re.compile(rf"step-(\d+)/({re.escape(STATE)}|{MARKER}|{PARTIAL_NAME})")
BLOCK_IDLE_HOURS = 24

Files = dict[str, int]  # a path within the folder -> its size


@dataclass(frozen=True)
class Waste:
    folder: Location
    what: str
    files: Files
    claim: Callable[[], contextlib.AbstractContextManager[Files]]  # keeps others out, and says what can go by now

    def remove(self) -> int:
        """Remove the listed files that are still unneeded, and return the bytes freed."""
        try:
            with self.claim() as unneeded:
                names = [name for name in self.files if name in unneeded]
                # Markers go first: what is left after an interruption then does not count as whole.
                for name in sorted(names, key=lambda name: not name.endswith((MARKER, MANIFEST))):
                    (self.folder / name).remove()
        except (UsageError, DataError, OSError) as error:
            log.warning("%s was not cleaned: %s", self.folder, brief(error))
            return 0
        if self.folder.is_local:
            for folder in [*{(self.folder.path / name).parent for name in names}, self.folder.path]:
                with contextlib.suppress(OSError):
                    folder.rmdir()
        return sum(self.files[name] for name in names)


def find_waste(storage: Location) -> list[Waste]:
    found = []
    homes = [storage]  # the folders that can hold prepared sources
    for kind, folder in folders_under(storage):
        if kind == "workflow":
            homes.append(folder)
        with _skipped_if_damaged(folder):
            if kind == "run" and _is_inside(folder / CHECKPOINTS, storage) and not _is_live(folder, storage):
                found.append(_of_run(folder, storage))
    for folder in (home / PREPARED_SOURCES / name for home in homes for name in (home / PREPARED_SOURCES).children()):
        with _skipped_if_damaged(folder):
            if _is_inside(folder, storage) and (source := source_of(folder)) and (folder / MANIFEST).is_file():
                found.append(_of_prepared_source(folder, source, storage))
    blocks = Location.of(blocks_folder())
    what = f"copies of remote shards, unused for {BLOCK_IDLE_HOURS} hours"
    found.append(Waste(blocks, what, _idle_blocks(blocks), lambda: contextlib.nullcontext(_idle_blocks(blocks))))
    return [waste for waste in found if waste.files]


@contextlib.contextmanager
def _skipped_if_damaged(folder: Location) -> Iterator[None]:
    try:
        yield
    except (UsageError, DataError, OSError, KeyError, AttributeError, TypeError) as error:
        log.warning("%s is left as it is: %s", folder, brief(error))


def _is_inside(folder: Location, storage: Location) -> bool:
    """Tell whether `folder` is reached without a link. What a link points to is someone else's."""
    if not folder.is_local:
        return True
    return folder.path.resolve() == storage.path.resolve() / folder.path.relative_to(storage.path)


def _is_live(folder: Location, storage: Location) -> bool:
    """Tell whether a process holds `folder`, or the sweep or workflow around it, which is about to continue it."""
    return folder != storage and (lease.holder(folder) is not None or _is_live(folder.parent, storage))


def _is_finished(run: Location) -> bool:
    return all((run / name).is_file() for name in (RESULT, "model/config.json", "model/model.safetensors"))


def _of_run(run: Location, storage: Location) -> Waste:
    read_record(run, "run")  # a later format may keep other things there
    checkpoints = Checkpoints(run / CHECKPOINTS)

    def unneeded() -> Files:
        kept = 0 if _is_finished(run) else checkpoints.newest_good()
        named = ((CHECKPOINT_FILE.fullmatch(name), size) for name, size in checkpoints.location.file_sizes().items())
        return {match[0]: size for match, size in named if match and int(match[1]) != kept}

    @contextlib.contextmanager
    def claim() -> Iterator[Files]:
        if _is_live(run.parent, storage):
            raise UsageError(f"{run.parent} is in use")
        with lease.hold(run):
            yield unneeded()

    what = "a finished run's checkpoints" if _is_finished(run) else "all but the checkpoint that it continues from"
    return Waste(checkpoints.location, what, unneeded(), claim)


def _of_prepared_source(folder: Location, source: str, storage: Location) -> Waste:
    manifest = Manifest.read(folder)

    @contextlib.contextmanager
    def claim() -> Iterator[Files]:
        with if_unused(folder) as is_unused:
            # Once its source has changed or gone, the set is the only copy of what the runs were trained on.
            can_go = is_unused and not _is_needed(manifest.fingerprint, storage) and _is_unchanged(source, folder)
            ours = {*manifest.shards, INDEX, MANIFEST, CHECKED, PICTURE, SIBLINGS_PICTURE} if can_go else set()
            yield {name: size for name, size in folder.file_sizes().items() if name in ours}

    with claim() as files:
        return Waste(folder, f"can be prepared again from {source}", files, claim)


def _is_needed(fingerprint: str, storage: Location) -> bool:
    for kind, folder in folders_under(storage):
        if kind != "run" and lease.holder(folder):
            return True
        is_unfinished = kind == "run" and not (folder / RESULT).is_file()
        if is_unfinished and (read_record(folder, kind) or {})["data_fingerprint"] == fingerprint:
            return True
    return False


def _is_unchanged(source: str, folder: Location) -> bool:
    try:
        return folder.name.endswith(f"-{sources.signature(sources.resolve(source), folder.parent.parent)}")
    except (DataError, OSError):
        return False


def _idle_blocks(folder: Location) -> Files:
    idle = {}
    before = time.time() - 3600 * BLOCK_IDLE_HOURS
    for name in filter(BLOCK_FILE.fullmatch, folder.children()):
        with contextlib.suppress(FileNotFoundError):
            if (status := (folder.path / name).lstat()).st_mtime < before:
                idle[name] = status.st_size
    return idle
