"""Preparing data from a command: in parallel when it is large, and only once for a recipe's `data.path`."""

import logging
import os
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from data_prep import sources
from data_prep.dataset import Holdout, PreparedSet
from data_prep.errors import OneClassError
from data_prep.files import Location
from data_prep.holdout import CONTENT, STRATIFIED, Draw
from data_prep.images import PixelRange
from data_prep.manifest import INDEX, Manifest, is_prepared
from data_prep.preparation import PrepareOptions, prepare, preview, run_here
from data_prep.writer import ShardJob, run_job
from pipelines.runtime.cluster import connection
from pipelines.runtime.console.progress import progress, time_left
from pipelines.runtime.errors import UsageError
from pipelines.runtime.locations import input_text
from pipelines.runtime.storage.prepared_sources import (
    PREPARED_SOURCES,
    is_checked,
    mark_checked,
    mark_in_use,
    note_source,
    source_of,
)

if TYPE_CHECKING:  # `prepare` starts without torch
    from couplformer.preprocessing import Preprocessing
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
    holdout: Holdout = 0.0,
    address: str | None = None,
    preprocessing: "Preprocessing | None" = None,
    allow_one_class: bool = False,
    draw: Draw | None = None,
) -> PreparedSet:
    """Open a prepared set. A source is first prepared under `<storage>/.data`, and again only if its files change.

    `preprocessing` is that of the model which will see the images. `allow_one_class` is for callers that do not learn
    from the labels. `draw` is the rule of the hold-out; by default that of the set.
    """
    path = input_text(path)
    location = Location.of(path)
    if not is_prepared(location) or (source_of(location) and not _is_whole(location)):
        location = _prepared_once(source_of(location) or path, storage, address, allow_one_class, draw)
    manifest = Manifest.read(location)
    found = manifest.pixel_range
    pixel_range = preprocessing.pixel_range if preprocessing and not preprocessing.depth else None
    if preprocessing and bool(preprocessing.depth) != bool(manifest.depth):
        has_picture = len(manifest.mean) in (1, 3)
        if has_picture and (source := source_of(location)):  # otherwise scoring converts the images, or refuses them
            depth = "full" if preprocessing.depth else "auto" if pixel_range else "8"
            location = _prepared_once(source, storage, address, allow_one_class, draw, pixel_range, depth)
    elif pixel_range and found and tuple(found) != pixel_range:
        if (source := source_of(location)) is None:
            raise UsageError(
                f"{location} was scaled from {found[0]:g} to {found[1]:g}, unlike the model's data; "
                f"prepare it with --pixel-range {pixel_range[0]} {pixel_range[1]}"
            )
        location = _prepared_once(source, storage, address, allow_one_class, draw, pixel_range)
    data = PreparedSet(location, holdout, draw)
    mark_in_use(location, data)
    if data.warning:
        log.warning(data.warning)
    return data


def open_for_model(path: str, storage: Location, config: "ModelConfig") -> PreparedSet:
    """Open data to show to a trained model. A source is read and split as the model's own was."""
    draw = STRATIFIED if config.is_from_first_release or config.data_draw == STRATIFIED else None
    return open_data(path, storage, preprocessing=config.preprocessing, allow_one_class=True, draw=draw)


def _prepared_once(
    path: str,
    storage: Location,
    address: str | None,
    allow_one_class: bool,
    draw: Draw | None,
    pixel_range: PixelRange | None = None,
    depth: str = "auto",
) -> Location:
    source = sources.resolve(path)
    stem = re.sub(r"[^\w-]", "_", source.rsplit("/", 1)[-1], flags=re.ASCII)[:40]
    if pixel_range:
        stem += "-{}_{}".format(*pixel_range)
    if depth != "auto":
        stem += f"-{depth}"
    signature = sources.signature(source, storage)
    cached = storage / PREPARED_SOURCES / f"{stem}-{signature}"
    if draw and not _serves(cached, draw):
        cached = cached.parent / f"{stem}-{draw}-{signature}"
    if is_prepared(cached):
        draw = Manifest.read(cached).holdout_draw
    options = PrepareOptions(overwrite=is_prepared(cached), pixel_range=pixel_range, depth=depth, draw=draw)
    try:
        _bring_up_to_date(cached, source, options, address)
        mark_checked(cached)
    except OneClassError:
        if not allow_one_class:
            raise
        # The set stays unmarked, so that training on the same source is still refused.
        _bring_up_to_date(cached, source, replace(options, layout="folders"), address)
    note_source(cached, source)
    return cached


def _serves(usual: Location, draw: Draw) -> bool:
    """Tell whether a source's usual prepared copy has, or would get, the `val` that this draw gives."""
    if not is_prepared(usual):
        return draw == CONTENT
    manifest = Manifest.read(usual)
    return not manifest.holdout or manifest.holdout_draw == draw


def _bring_up_to_date(cached: Location, source: str, options: PrepareOptions, address: str | None) -> None:
    """Prepare a source, unless `cached` is whole and holds what the source is read as today."""
    if is_prepared(cached) and _is_whole(cached):
        is_local = os.path.exists(source)  # names and remote shards leave nothing to guess
        if is_checked(cached) or not is_local or preview(source, options).plan == Manifest.read(cached).plan:
            return
        log.warning("An earlier version read %s differently; it is prepared again", source)
    log.info("Preparing %s into %s", source, cached)
    prepare_with_progress(source, cached, options, address=address)


def _is_whole(folder: Location) -> bool:
    """Tell whether a prepared set still has its index, and its own shards at their lengths."""
    sizes = folder.file_sizes()
    shards = Manifest.read(folder).shards
    return INDEX in sizes and all(sizes.get(name) == size for name, size in shards.items() if "/" not in name)


def _run_on_ray(jobs: list[ShardJob], at_once: int, address: str | None) -> Iterable[int]:
    with connection.connected(address):
        import ray

        # The source and the scratch folder are paths on this node. A head may offer no CPUs, so none is asked for.
        task = ray.remote(num_cpus=0, label_selector=connection.on_node())(_run_in_worker)
        waiting = jobs[::-1]
        running: list[ray.ObjectRef] = []
        while waiting or running:
            while waiting and len(running) < at_once:
                running.append(task.remote(waiting.pop(), connection.carried_environment()))
            finished, running = ray.wait(running)
            try:
                yield ray.get(finished[0])
            except ray.exceptions.RayTaskError as error:
                raise error.cause from error


def _run_in_worker(job: ShardJob, environment: dict[str, str]) -> int:
    connection.enter_task(environment)
    return run_job(job)
