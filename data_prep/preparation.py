"""From a source to a prepared set: list, split, shuffle, write the shards, then the index and the manifest."""

import contextlib
import fcntl
import hashlib
import json
import logging
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from data_prep import duplicates, replacing, siblings, sources
from data_prep.dataset import PreparedSet
from data_prep.depth import CHOICES, Depth, depth_of_set
from data_prep.description import labelling, write_description
from data_prep.errors import DataError
from data_prep.files import Location, cache_home
from data_prep.holdout import SIBLINGS, STRATIFIED, USUAL_HOLDOUT, Draw, held_in
from data_prep.images import OTHER_DEPTH
from data_prep.index import source_ids
from data_prep.jobs import index_jobs, is_done, rescaling_jobs, shard_jobs
from data_prep.labels import OBJECT_LABELS
from data_prep.listing import Item, Listing
from data_prep.manifest import MANIFEST, REPLACEMENT, SPLITS, WORK, Manifest, is_prepared
from data_prep.names import is_clutter
from data_prep.selection import Selection
from data_prep.sources.tables.options import TableOptions
from data_prep.splitting import group_by_pattern, hold_out, lopsided_classes, with_splits
from data_prep.writer import Part, ShardJob, read_part, run_job, some_files

log = logging.getLogger(__name__)

SHARD_SAMPLES = 2048
NAMES_SHOWN = 20
EXAMPLES = 6
FILES_FOR_DEPTH = 12
# Beyond either of these, a dry run does not read the files to draw its hold-out.
PREVIEWED_FILES = 20_000
PREVIEWED_BYTES = 1 << 30

JobRunner = Callable[[list[ShardJob]], Iterable[int]]
"""Calls `run_job` on each job, in any order and anywhere, and yields the results."""


@dataclass(frozen=True)
class PrepareOptions:
    layout: str | None = None
    holdout: float = USUAL_HOLDOUT  # of a source that has neither `val` nor `test`
    seed: int = 0
    resize: int | None = None  # the short side; images are never enlarged
    shard_samples: int = SHARD_SAMPLES
    skip_unreadable: bool = False
    overwrite: bool = False
    table: TableOptions = TableOptions()
    pixel_range: tuple[float, float] | None = None  # of deep images; by default it is found from all of them
    depth: str = "auto"  # `full` keeps every channel and bit, `8` makes 8-bit RGB, and `auto` goes by the images
    include: Sequence[str] = ()  # patterns of the images to read
    exclude: Sequence[str] = ()  # patterns of the files to leave out
    draw: Draw | None = None  # of hold-outs; by default that of the set which is replaced, or else `siblings`
    group_pattern: str | None = None  # a regular expression that finds each image's group in its path
    earlier: Sequence[Location] = ()  # sets that were prepared from this source, whose groups keep their sides

    def __post_init__(self) -> None:
        if not 0 <= self.holdout < 1:
            raise DataError(f"the hold-out must be at least 0 and below 1, not {self.holdout}")
        if self.pixel_range and not 0 < self.pixel_range[1] - self.pixel_range[0] < 1e38:
            raise DataError(f"the pixel range must be two numbers, black's below white's, not {self.pixel_range}")
        if self.depth not in CHOICES:
            raise DataError(f"the depth must be one of {', '.join(CHOICES)}, not {self.depth!r}")
        if self.seed < 0 or self.shard_samples < 1 or (self.resize is not None and self.resize < 1):
            raise DataError("the seed must not be negative, and the shard size and the resize must be positive")

    def selection(self) -> Selection:
        return Selection(self.include, self.exclude)


@dataclass(frozen=True)
class Reading:
    """How `prepare` reads a source."""

    layout: str
    task: str
    classes: list[str]
    splits: dict[str, int]
    warnings: list[str]
    holdout: bool  # whether `val` is taken from `train`
    examples: list[tuple[str, str | None, str]]  # a few images' name, class (if the task gives one) and split
    plan: str  # as the manifest of the prepared set would have it
    depth: Depth | None  # as far as a few images show
    mask_values: list[int] | None  # each class's


def preview(source: str | Path, options: PrepareOptions = PrepareOptions()) -> Reading:
    """Read a source as `prepare` does, without decoding its images. Only a temporary folder is written to."""
    source = sources.resolve(source)
    with tempfile.TemporaryDirectory(prefix="couplformer-") as work:
        listing = sources.read(
            source, Path(work), options.layout, options.table, keep_downloads=False, selection=options.selection()
        )
        if options.group_pattern:
            group_by_pattern(listing, options.group_pattern)
        has_own_val = any(item.split == "val" for item in listing.items)
        items = with_splits(listing)
        draw = options.draw or SIBLINGS
        plan = _planned(listing, items, options, draw)
        if draw != STRATIFIED and _needs_holdout(items, options):
            is_small = len(items) <= PREVIEWED_FILES and sum(item.size for item in items) <= PREVIEWED_BYTES
            listing.warnings += hold_out(listing, items, options.holdout, options.seed, draw, reads_files=is_small)
            listing.warnings += lopsided_classes(listing, items) if is_small else []
        copies = duplicates.among_namesakes(listing, items)
        depth = _depth(listing, items, options)
    if warning_of_copies := duplicates.warning(listing, copies, len(items), may_refuse=not options.layout):
        listing.warnings.append(warning_of_copies)
    if empty := [item.name for item in items if not item.size]:
        listing.warnings.append(f"{len(empty)} file(s) are missing or empty, such as {empty[0]}")
    counts = Counter(item.split for item in items)
    return Reading(
        layout=listing.layout,
        task=listing.codec.task,
        classes=listing.classes,
        splits={split: counts[split] for split in SPLITS if counts[split]},
        warnings=listing.warnings,
        holdout=counts["val"] > 0 and not has_own_val,
        examples=_examples(listing, items),
        plan=plan,
        depth=depth,
        mask_values=listing.mask_values.values if listing.mask_values else None,
    )


def _examples(listing: Listing, items: list[Item]) -> list[tuple[str, str | None, str]]:
    drawn = np.random.default_rng(0).choice(len(items), min(EXAMPLES, len(items)), replace=False)
    chosen = [items[number] for number in sorted(drawn)]
    return [(item.name, listing.codec.class_of(item, listing.classes), str(item.split)) for item in chosen]


def run_here(jobs: list[ShardJob]) -> Iterable[int]:
    return map(run_job, jobs)


def prepare(
    source: str | Path,
    out: str | Path | Location,
    options: PrepareOptions = PrepareOptions(),
    run: JobRunner = run_here,
) -> Manifest:
    """Write `source` as shards in `out`. After an interruption, the same call does only what is left."""
    source = sources.resolve(source)
    out = Location.of(out)
    if source == out.uri or source.startswith(f"{out}/"):
        raise DataError(f"the source lies in the output folder {out}; choose another one")
    with _work_folder(out) as work:
        listing = sources.read(source, work / "source", options.layout, options.table, selection=options.selection())
        if options.group_pattern:
            group_by_pattern(listing, options.group_pattern)
        has_own_val = any(item.split == "val" for item in listing.items)
        items = with_splits(listing)
        draws_val = _needs_holdout(items, options)
        replaced = replacing.settled(Manifest.read(out), out) if is_prepared(out) else None
        draw = options.draw or (replaced.draw if replaced else SIBLINGS)
        plan = _planned(listing, items, options, draw)
        for warning in listing.warnings:
            log.warning(warning)
        if replaced and not options.overwrite:
            return _already_prepared(source, out, plan)
        if draw != STRATIFIED and draws_val:
            for warning in hold_out(listing, items, options.holdout, options.seed, draw):
                log.warning(warning)

        # A finished set stays whole until its replacement has been written.
        target = out / REPLACEMENT if replaced else out
        parts = _parts_folder(work, f"{plan} {sources.signature(source, out)}", target)
        if listing.in_place:
            jobs = index_jobs(items, parts, options.resize)
        else:
            jobs = shard_jobs(items, listing.codec, target, parts, options.seed, options.shard_samples, options.resize)
        (work / "shards").write_text("\n".join([job.shard for job in jobs if job.out] + siblings.spare_names(jobs)))
        done, depth = _write_shards(jobs, _depth(listing, items, options), options, run)
        _report_unreadable(done, work, options.skip_unreadable)
        if not any(len(part.rows) for part in done):
            raise DataError("none of the images can be read")
        copies = duplicates.among_written(listing, jobs, done)
        if warning_of_copies := duplicates.warning(listing, copies, len(items), may_refuse=not options.layout):
            log.warning(warning_of_copies)
        index = pa.concat_tables([part.rows for part in done])
        shards = {part.rows["shard"][0].as_py(): part.shard_bytes for part in done if len(part.rows)}
        index = siblings.with_look_alikes(index, jobs, _indexes([*options.earlier, out]), work)
        if draw == SIBLINGS and draws_val and index["lot"].to_numpy().any():
            is_held = held_in(index, draw, options.holdout, options.seed, source_ids(index))
            index, shards = siblings.moved_across(index, shards, is_held, listing.codec, target)
        own_draw = None if has_own_val else draw
        manifest = write_description(listing, done, index, shards, plan, own_draw, target, depth, options.pixel_range)
        return replacing.swap_in(manifest, replaced, out) if replaced else manifest


def _indexes(folders: list[Location]) -> list[pa.Table]:
    """Read the indexes of those folders that hold a set which was drawn with its siblings."""
    indexes = []
    for folder in folders:
        with contextlib.suppress(DataError):  # it is not prepared, or is damaged
            if (data := PreparedSet(folder)).manifest.draw == SIBLINGS:
                indexes.append(data.index)
    return indexes


def _depth(listing: Listing, items: list[Item], options: PrepareOptions) -> Depth | None:
    is_asked = options.depth == "full"
    if listing.codec is OBJECT_LABELS and is_asked:
        raise DataError("detection takes only 8-bit RGB images; leave out --depth full")
    # A range without a depth asks for a window on the values, as for a CT scan.
    if options.depth == "8" or listing.codec is OBJECT_LABELS or (options.pixel_range and not is_asked):
        return None
    depth = depth_of_set(some_files(items, FILES_FOR_DEPTH), is_asked)
    if is_asked and depth is None:
        raise DataError("--depth full needs image files on this machine, and none of those that were tried is readable")
    return depth


def _write_shards(
    jobs: list[ShardJob], depth: Depth | None, options: PrepareOptions, run: JobRunner
) -> tuple[list[Part], Depth | None]:
    """Run the jobs that are left, and again those that turn out to need another depth or range."""

    def finished(pending: list[ShardJob]) -> list[Part]:
        for _ in run(pending):
            pass
        return [read_part(job.part) for job in jobs]

    pending = [job for job in jobs if not is_done(job, depth)]
    if len(pending) < len(jobs):
        log.info("Continuing: %d of %d shards are already written", len(jobs) - len(pending), len(jobs))
    done = finished([replace(job, depth=depth) for job in pending])
    if depth:
        is_mixed = any(OTHER_DEPTH in line for part in done for line in part.unreadable)
        if not (is_mixed and depth.has_picture and options.depth == "auto"):
            log.info("The images are kept at full depth, with %s; --depth 8 makes them 8-bit RGB", depth)
            return done, depth
        done = finished(jobs)
    if again := rescaling_jobs(jobs, done, options.pixel_range):
        done = finished(again)
    return done, None


@contextlib.contextmanager
def _work_folder(out: Location) -> Iterator[Path]:
    """Lock and yield a scratch folder, which is kept after a failure so that the next attempt can continue."""
    if out.is_local:
        work = out.path / WORK
    else:
        work = cache_home() / "preparing" / hashlib.sha256(out.uri.encode()).hexdigest()[:16]
    if out.is_file():
        raise DataError(f"{out} is a file; the output must be a folder")
    if not work.exists() and not is_prepared(out) and any(not is_clutter(name) for name in out.children()):
        raise DataError(f"{out} already holds other files; choose an empty or new folder")
    is_new = out.is_local and not out.path.exists()
    (work / "source").mkdir(parents=True, exist_ok=True)
    with open(work / "lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("Waiting for another process that is preparing %s", out)
            fcntl.flock(lock, fcntl.LOCK_EX)
            (work / "source").mkdir(parents=True, exist_ok=True)
        try:
            yield work
        except DataError:
            if not (work / "parts").exists():  # nothing was written, so leave nothing behind
                shutil.rmtree(out.path if is_new else work, ignore_errors=True)
            raise
        except OSError as error:
            if error.errno and error.filename is None:  # a write to an open file does not know its path
                error.filename = str(work)
            raise
        shutil.rmtree(work, ignore_errors=True)


def _needs_holdout(items: list[Item], options: PrepareOptions) -> bool:
    return bool(options.holdout) and all(item.split == "train" for item in items)


def _planned(listing: Listing, items: list[Item], options: PrepareOptions, draw: Draw) -> str:
    """Return the plan's digest. A stratified hold-out is part of it, and so is made here; one by content is not."""
    if not _needs_holdout(items, options):
        return _plan_digest(listing, items, options)
    if draw == STRATIFIED:
        listing.warnings += hold_out(listing, items, options.holdout, options.seed, draw)
        return _plan_digest(listing, items, options)
    return _plan_digest(listing, items, options, f"{draw} {options.holdout}")  # without reading any file


def _plan_digest(listing: Listing, items: list[Item], options: PrepareOptions, holdout: str = "") -> str:
    """Hash the listing and the options, to recognise the same `prepare` when it is repeated."""
    digest = hashlib.sha256(
        json.dumps([labelling(listing), options.seed, options.resize, options.shard_samples]).encode()
    )
    digest.update(holdout.encode())
    if options.pixel_range:
        digest.update(json.dumps(options.pixel_range).encode())
    if options.depth != "auto":
        digest.update(options.depth.encode())
    for item in items:
        digest.update(f"{item.name}\0{item.label}\0{item.split}\0{item.size}\0{item.group}\n".encode())
        digest.update((item.annotation or "").encode())
    return digest.hexdigest()[:16]


def _already_prepared(source: str, out: Location, plan: str) -> Manifest:
    """Return the manifest in `out` if that set is whole and is what was asked for. Refuse any other."""
    manifest = Manifest.read(out)
    edited_since = out.is_local and sources.last_change(source, out) > (out / MANIFEST).path.stat().st_mtime_ns
    if manifest.plan != plan or edited_since:
        raise DataError(f"{out} was prepared from other files or options; choose a new folder, or pass --overwrite")
    for name in manifest.own_shards:
        if (out / name).size() != manifest.shards[name]:
            raise DataError(f"shard {out / name} is missing or truncated; pass --overwrite to write the set again")
    log.info("%s is already prepared", out)
    return manifest


def _parts_folder(work: Path, version: str, target: Location) -> Path:
    """Return the folder for finished jobs, after removing what an attempt with other input left."""
    parts = work / "parts" / hashlib.sha256(version.encode()).hexdigest()[:16]
    if not parts.exists():
        if (work / "shards").exists():
            for name in (work / "shards").read_text().split():
                (target / name).remove()
        shutil.rmtree(work / "parts", ignore_errors=True)
        parts.mkdir(parents=True)
    return parts


def _report_unreadable(parts: list[Part], work: Path, skip: bool) -> None:
    unreadable = sorted(line for part in parts for line in part.unreadable)
    if not unreadable:
        return
    shown = unreadable if skip else unreadable[:NAMES_SHOWN]
    listed = "".join(f"\n  {line}" for line in shown)
    if skip:
        log.warning("Skipped %d unreadable file(s):%s", len(unreadable), listed)
        return
    if len(shown) < len(unreadable):
        (work / "unreadable.txt").write_text("\n".join(unreadable) + "\n")
        listed += f"\n  ... all are listed in {work / 'unreadable.txt'}"
    remedy = "Repair or remove them, or run `couplformer prepare` with --skip-unreadable."
    raise DataError(f"{len(unreadable)} file(s) cannot be read:{listed}\n{remedy}")
