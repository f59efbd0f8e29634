"""Preparing data from a command: in parallel when it is large, and only once for a recipe's `data.path`."""

import hashlib
import logging
import os
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from data_prep import sources
from data_prep.dataset import PreparedSet
from data_prep.errors import OneClassError, UnclearMasksError
from data_prep.files import Location
from data_prep.holdout import SIBLINGS, Draw, Holdout
from data_prep.images import PixelRange, range_holding
from data_prep.manifest import INDEX, Manifest, is_prepared
from data_prep.preparation import PrepareOptions, prepare, preview, run_here
from data_prep.rereading import is_read_the_same
from data_prep.selection import WHOLE_SOURCE, Patterns
from data_prep.sources.segmentation import classes
from data_prep.writer import ShardJob, run_job
from pipelines.runtime.cluster import connection
from pipelines.runtime.cluster.environment import Portable
from pipelines.runtime.console.progress import progress, time_left
from pipelines.runtime.errors import UsageError
from pipelines.runtime.locations import input_text
from pipelines.runtime.storage.prepared_sources import (
    PREPARED_SOURCES,
    READING,
    copies_of,
    copy_with,
    is_checked,
    mark_checked,
    mark_in_use,
    note_source,
    patterns_for,
    source_of,
)
from pipelines.runtime.storage.run_folder import OWN_RANGE, OwnRange

if TYPE_CHECKING:  # `prepare` starts without torch
    from couplformer.saved import ModelConfig

log = logging.getLogger(__name__)

# Below both of these, starting Ray costs more than it saves.
PARALLEL_IMAGES = 100_000
PARALLEL_BYTES = 1 << 30


def prepare_with_progress(
    source: str, out: Location, options: PrepareOptions, workers: int | None = None, address: str | None = None
) -> Manifest:
    def run(jobs: list[ShardJob]) -> Iterator[int]:
        images = sum(len(job.items) for job in jobs)
        is_large = images >= PARALLEL_IMAGES or sum(item.size for job in jobs for item in job.items) >= PARALLEL_BYTES
        at_once = min(len(jobs), workers or (connection.local_cpus() if is_large else 1))
        done = 0
        started = time.monotonic()
        with progress(images) as update:
            for count in _run_on_ray(jobs, at_once, address) if at_once > 1 else run_here(jobs):
                done += count
                speed = done / (time.monotonic() - started)
                update(
                    done, f"prepared {done}/{images} images  {speed:.0f} images/s  {time_left(images - done, speed)}"
                )
                yield count

    return prepare(source, out, options, run)


def open_data(
    path: str,
    storage: Location,
    holdout: Holdout = None,
    address: str | None = None,
    allow_one_class: bool = False,
    draw: Draw | None = None,
    pixel_range: PixelRange | OwnRange | None = None,
    depth: str = "auto",
    patterns: Patterns = WHOLE_SOURCE,
    fingerprint: str | None = None,
    layout: str | None = None,
) -> PreparedSet:
    """Open a prepared set. A source is first prepared under `<storage>/.data`, and again only if its files change.

    `allow_one_class` is for callers that do not learn from the labels. `draw` is the rule of the hold-out; by default
    that of the set. `pixel_range` and `depth` say how a source's deep grey or RGB images must be read. `fingerprint` is
    that of a run's or a model's own data, which it keeps even if the source is read differently today.
    """
    path = input_text(path)
    location = Location.of(path)
    chosen = patterns_for(location, patterns)
    options = replace(options_for(chosen, draw), layout=layout)
    source = source_of(location)
    if not is_prepared(location) or (source and (not _is_whole(location) or chosen != patterns_for(location))):
        location = _prepared_once(source or path, storage, address, allow_one_class, options, fingerprint)
    if (source := source_of(location)) and (other := _other_reading(Manifest.read(location), pixel_range, depth)):
        options = replace(options, pixel_range=other[0], depth=other[1])
        location = _prepared_once(source, storage, address, allow_one_class, options, fingerprint)
    data = PreparedSet(location, holdout, draw)
    mark_in_use(location, data)
    return data


def options_for(patterns: Patterns, draw: Draw | None) -> PrepareOptions:
    return PrepareOptions(draw=draw, include=patterns.include, exclude=patterns.exclude, group_pattern=patterns.group)


def open_for_model(path: str, storage: Location, config: "ModelConfig") -> PreparedSet:
    """Open data to show to a trained model. A source is read and split as the model's own was."""
    draw = config.holdout_draw if config.data_draw else None
    opened = partial(open_data, path, storage, allow_one_class=True, draw=draw, fingerprint=config.data_fingerprint)
    own = copy_with(config.data_fingerprint, storage) if config.data_fingerprint else None
    if own and source_of(own) == Location.of(input_text(path)).uri:  # its groups hold for new files too
        opened = partial(opened, patterns=Patterns(group=patterns_for(own).group))
    reading = (config.head_settings or {}).get("reading")
    if reading and reading["layout"] != classes.USUAL:
        opened = partial(opened, layout=reading["layout"])
    if config.preprocessing.depth:
        return opened(depth="full")
    pixel_range = OWN_RANGE if config.preprocessing.scales_by_type else config.preprocessing.pixel_range
    data = opened(pixel_range=pixel_range, depth="8")
    check_pixel_range(data.manifest, config, data.folder.uri)
    return data


def check_pixel_range(manifest: Manifest, config: "ModelConfig", where: str, role: str = "model") -> None:
    """Refuse a set whose deep images were made 8-bit by another range than those of a trained model."""
    own = config.preprocessing.pixel_range
    found = manifest.pixel_range
    if own and found and not (manifest.depth or config.preprocessing.depth) and tuple(found) != own:
        raise UsageError(
            f"{where} was scaled from {found[0]:g} to {found[1]:g}, unlike the {role}'s data; "
            f"prepare its source with --pixel-range {own[0]} {own[1]}"
        )


def _other_reading(
    manifest: Manifest, pixel_range: PixelRange | OwnRange | None, depth: str
) -> tuple[PixelRange | None, str] | None:
    """Return the range and the depth with which to prepare a source again, unless its usual reading will do."""
    found = manifest.pixel_range
    if len(manifest.mean) not in (1, 3):  # scoring refuses these for a model that takes others
        return None
    if depth == "full":
        return None if manifest.depth else (None, depth)
    if isinstance(pixel_range, str):
        usual = (65535,) if manifest.depth == "integer" else (1, 255, 65535)
        pixel_range = range_holding(found[1], usual) if found else None
    if pixel_range and (manifest.depth or (found and tuple(found) != pixel_range)):
        return pixel_range, "auto"
    return (None, depth) if manifest.depth and depth == "8" else None


def _prepared_once(
    path: str,
    storage: Location,
    address: str | None,
    allow_one_class: bool,
    options: PrepareOptions,
    fingerprint: str | None,
) -> Location:
    source = sources.resolve(path)
    patterns = Patterns(tuple(options.include), tuple(options.exclude), options.group_pattern)
    stem = re.sub(r"[^\w-]", "_", source.rsplit("/", 1)[-1], flags=re.ASCII)[:40]
    if options.pixel_range:
        stem += "-{}_{}".format(*options.pixel_range)
    if options.depth != "auto":
        stem += f"-{options.depth}"
    if options.layout:
        stem += f"-{options.layout}"
    if any(patterns):
        stem += f"-part{hashlib.sha256(ascii(tuple(patterns)).encode()).hexdigest()[:8]}"
    signature = sources.signature(source, storage)
    if fingerprint and (own := copy_with(fingerprint, storage, signature)) and _is_whole(own):
        note_source(own, source, patterns)
        return own
    options = replace(options, draw=options.draw or SIBLINGS)
    if not _serves(storage / PREPARED_SOURCES / f"{stem}-{signature}", options.draw):
        stem += f"-{options.draw}"
    cached = storage / PREPARED_SOURCES / f"{stem}-{signature}"
    # A set that an earlier version read differently stays, for the runs and the models that were trained on it.
    reread = cached.parent / f"{stem}-reading{READING}-{signature}"
    if is_prepared(reread):
        cached = reread
    if is_prepared(cached):
        options = replace(options, draw=Manifest.read(cached).draw)
    else:
        options = replace(options, earlier=copies_of(source, storage))
    try:
        cached = _up_to_date(cached, reread, source, options, address)
    except OneClassError:
        if not allow_one_class:
            raise
        cached = _up_to_date(cached, reread, source, replace(options, layout="folders"), address)
    except UnclearMasksError:
        if not allow_one_class:
            raise
        by_value = replace(options, layout=classes.BY_VALUE)  # which leaves their meaning to the model
        return _prepared_once(path, storage, address, False, by_value, fingerprint)
    mark_checked(cached)
    note_source(cached, source, patterns)
    if not allow_one_class and len(Manifest.read(cached).classes) == 1:
        preview(source, options)  # it refuses a single class folder, which was prepared to be scored
    return cached


def _serves(usual: Location, draw: Draw | None) -> bool:
    """Tell whether a source's usual prepared copy has, or would get, the `val` that this draw gives."""
    if not is_prepared(usual):
        return draw == SIBLINGS
    manifest = Manifest.read(usual)
    return not manifest.holdout or manifest.draw == draw


def _up_to_date(
    cached: Location, reread: Location, source: str, options: PrepareOptions, address: str | None
) -> Location:
    """Return a whole set that holds what the source is read as today: `cached`, or `reread` if that one does not."""
    if is_prepared(cached) and _is_whole(cached):
        is_local = os.path.exists(source)  # names and remote shards leave nothing to guess
        if is_checked(cached) or cached == reread or not is_local or is_read_the_same(source, cached, options):
            return cached
        log.warning("An earlier version may have read %s differently; it is prepared again", source)
        note_source(cached, source, WHOLE_SOURCE)
        cached = reread
    log.info("Preparing %s into %s", source, cached)
    prepare_with_progress(source, cached, replace(options, overwrite=is_prepared(cached)), address=address)
    return cached


def _is_whole(folder: Location) -> bool:
    """Tell whether a prepared set still has its index, and its own shards at their lengths."""
    sizes = folder.file_sizes()
    shards = Manifest.read(folder).shards
    return INDEX in sizes and all(sizes.get(name) == size for name, size in shards.items() if "/" not in name)


def _run_on_ray(jobs: list[ShardJob], at_once: int, address: str | None) -> Iterable[int]:
    with connection.connected(address):
        import ray

        # The source and the scratch folder are paths on this node. A head may offer no CPUs, so none is asked for.
        task = ray.remote(num_cpus=0, label_selector=connection.on_node())(Portable.__call__)
        waiting = jobs[::-1]
        running: list[ray.ObjectRef] = []
        while waiting or running:
            while waiting and len(running) < at_once:
                running.append(task.remote(Portable(run_job), waiting.pop()))
            finished, running = ray.wait(running)
            try:
                yield ray.get(finished[0])
            except ray.exceptions.RayTaskError as error:
                raise error.cause from error
