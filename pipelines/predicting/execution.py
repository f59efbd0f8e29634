"""One prediction into Parquet: list the images, answer for the parts that are left, and count."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from couplformer.hardware import choose_device
from couplformer.saved import ModelConfig, config_of, model_files
from data_prep.files import Location
from data_prep.manifest import Manifest
from pipelines.predict import Options
from pipelines.predicting.folder import FINGERPRINT, PredictionFolder
from pipelines.predicting.listing import Kind, Source
from pipelines.predicting.worker import PartWorker, PredictionJob, schema_of
from pipelines.runtime.cluster import connection, shared_paths
from pipelines.runtime.cluster.capacity import capacity_at
from pipelines.runtime.cluster.placement import Placement, place
from pipelines.runtime.config.recipe import RaySettings
from pipelines.runtime.console.output import counted
from pipelines.runtime.console.progress import progress, time_left
from pipelines.runtime.errors import UsageError
from pipelines.runtime.inputs.data import check_pixel_range
from pipelines.runtime.inputs.models import missing_code
from pipelines.runtime.scoring.evaluation import check_depth
from pipelines.runtime.storage import lease
from pipelines.runtime.tasks.registry import task_of

log = logging.getLogger(__name__)

PART_SIZE = 1000  # the images in one file, which are the most that a worker loses to a kill
SMALL_PART_SIZE = 100  # for a model that takes one image at a time
RECENT_PARTS = 100
ANY_BATCH = 1 << 20  # workers share no batch here, so its size does not limit their number


def predict_to_parquet(model: nn.Module, sources: dict[Source, str], out: Location, options: Options) -> dict[str, Any]:
    """Give each of the sources' images a row in `out`. The same call continues after an interruption."""
    folder = PredictionFolder(out)
    folder.check_is_free()
    config = config_of(model)
    answerer = task_of(model).definition.answerer
    takes_batches = answerer.takes_batches
    part_size = PART_SIZE if takes_batches else SMALL_PART_SIZE
    files = model_files(model, config)
    settings = {
        FINGERPRINT: folder.fingerprint_of(files),
        "--top": options.top,
        "--min-score": options.min_score,
        "--tile": options.tile,
        "--pixel-range": list(options.pixel_range or ()) or None,
        "--split": options.split,
        "--embeddings": bool(options.embeddings),
    }
    on_ray = bool(options.workers) or not connection.is_private(None)
    with contextlib.ExitStack() as held:
        if on_ray:
            held.enter_context(connection.joined(None))
            placement = _placement(options)
        else:
            device = choose_device(options.device)
        lease.wait_for_expiry(folder.plan)
        held.enter_context(lease.hold(folder.plan))
        folder.upgrade(settings, schema_of(answerer, config, options))
        folder.add(sources, settings, part_size, with_sizes=not takes_batches)
        sources.clear()  # the list of all files, which need not stay in memory

        counts = folder.record()["parts"]
        if left := folder.parts_left():
            if len(left) < len(counts):
                log.info("Continuing: %d of %d parts are already written", len(counts) - len(left), len(counts))
            job = PredictionJob(folder, files, missing_code(config), options)
            with _followed(left, sum(counts)) as on_done:
                if on_ray:
                    held.enter_context(connection.connected(None))
                    _on_ray(job, placement, on_done)
                else:
                    worker = PartWorker(job, device, connection.local_cpus())
                    for number in left:
                        worker.predict(number)
                        on_done(number)
        return {"out": out.uri, "images": sum(counts), "unreadable": folder.finish(), "parts": len(counts)}


def _placement(options: Options) -> Placement:
    if options.device not in ("auto", "cpu", "cuda"):
        raise UsageError("on Ray, each worker is given its own GPU; --device may be cpu or cuda")
    asked = RaySettings(workers=options.workers, gpu="auto" if options.device == "auto" else options.device == "cuda")
    try:
        return place(asked, ANY_BATCH, capacity_at(None))
    except UsageError as error:
        text = str(error).replace("the recipe", "the command").replace("ray.workers", "--workers")
        raise UsageError(text.replace("ray.gpu=true", "--device is cuda")) from None


def check_sources(sources: Iterable[Source], config: ModelConfig, split: str | None) -> None:
    """Refuse a prepared set whose values the model would misread, and a `split` of anything else."""
    for source in sources:
        if source.kind is not Kind.PREPARED:
            if split:
                raise UsageError(f"--split needs a prepared set, and {source.name} is not one")
            continue
        manifest = Manifest.read(Location(source.uri))
        if not manifest.depth:
            check_pixel_range(manifest, config, source.name)
            continue
        check_depth(manifest, config.preprocessing, source.name)  # its images are stored unscaled
        if manifest.depth != "8-bit" and not (config.preprocessing.depth or config.preprocessing.pixel_range):
            raise UsageError(
                f"the model has no pixel range to scale {source.name} by; prepare its source with --depth 8"
            )


def _on_ray(job: PredictionJob, placement: Placement, on_done: Callable[[int], None]) -> None:
    from pipelines.predicting.ray_data import predict_parts  # Ray reads its settings as it is imported

    shared_paths.check_input(job.folder.location, "--out")
    for source in job.folder.disks():
        shared_paths.check_input(source, "IMAGE")
    log.info("Predicting on %s", placement)
    predict_parts(job, placement, RaySettings().max_failures, on_done)


@contextlib.contextmanager
def _followed(left: dict[int, int], total: int) -> Iterator[Callable[[int], None]]:
    """Show progress. Yield a function that takes the number of each finished part."""
    log.info("%s left, in %s", counted(sum(left.values()), "image"), counted(len(left), "part"))
    waiting = dict(left)
    history: deque[tuple[float, int]] = deque(maxlen=RECENT_PARTS)  # so that the workers' start does not count

    def on_done(number: int) -> None:
        waiting.pop(number, None)
        remaining = sum(waiting.values())
        history.append((now := time.monotonic(), remaining))
        text = f"looked at {total - remaining}/{total} images"
        then, earlier = history[0]
        if earlier > remaining and now - then >= 1:
            speed = (earlier - remaining) / (now - then)
            text += f"  {speed:.0f} images/s  {time_left(remaining, speed)}"
        update(total - remaining, text)

    with progress(total) as update:
        try:
            yield on_done
        except KeyboardInterrupt:
            raise KeyboardInterrupt("Interrupted. The same command continues with the parts that are left.") from None
