"""Score a model on one split of a data set, or compare several on the same images.

examples:
  couplformer evaluate runs/quickstart --data digits
  couplformer evaluate runs/my-run --data shards/photos --split test --review review/
  couplformer evaluate runs/old runs/new --data photos/
  couplformer evaluate resnet18.a1_in1k --data imagenet/val --split all
  couplformer evaluate runs/coco --data shards/coco --workers 8 --out detections.json
"""

import functools
import json
import logging
from typing import TYPE_CHECKING, Any

from pydantic import PositiveInt

from pipelines.runtime.console.options import OVERWRITE, REQUIRED, InferenceOptions, flag, positional
from pipelines.runtime.console.output import Output
from pipelines.runtime.errors import UsageError

if TYPE_CHECKING:
    from data_prep.dataset import PreparedSet
    from data_prep.files import Location

log = logging.getLogger("pipelines.evaluate")

REVIEW_LISTS = ("mistakes", "wrong-labels", "near-duplicates")  # each is a table and a sheet of pictures
REVIEW_CURVES = ("thresholds", "precision-recall")
REVIEW_PAIRS = (f"{name}.{kind}" for name in (*REVIEW_LISTS, *REVIEW_CURVES) for kind in ("csv", "png"))
REVIEW_FILES = ("classes.csv", "confusion.png", "regions.csv", "worst-images.png", *REVIEW_PAIRS)
CHANGES = "changes.csv"  # the review of several models


class Options(InferenceOptions):
    others: list[str] = positional([], "models to compare with it, on images that none was trained on", "OTHER")
    data: str = flag(REQUIRED, "a prepared set, or a source to prepare", "DIR")
    split: str | None = flag(
        None,
        "train, val, test or all (default: val, else test, or all of a new source; less the images trained on)",
    )
    int8: bool = flag(False, "score optimize_for_inference(model, int8=True), on the CPU")
    workers: PositiveInt | None = flag(None, "share the images among this many, on Ray")
    out: str | None = flag(None, "a detector's results (default: detections-MODEL-SPLIT.json)", "FILE")
    review: str | None = flag(None, "write the mistakes, likely wrong labels and near-duplicates here", "DIR")
    overwrite: bool = OVERWRITE


def run(options: Options, results_folder: "Location | None" = None) -> Output:
    """Score a model. If its task has a results file, that goes into `results_folder`, or else where `out` says."""
    from pipelines.runtime.storage.outputs import note_as_own, output_file, output_folder

    if options.others:
        return _compare(options)
    if options.out:
        output_file(options.out, options.overwrite, ".json")
    review = output_folder(options.review, options.overwrite, REVIEW_FILES) if options.review else None
    if options.int8 and (options.workers or options.device not in ("auto", "cpu")):
        raise UsageError("--int8 scores on the CPU, in this process; leave out --workers and --device")
    if options.workers and options.device not in ("auto", "cpu", "cuda"):
        raise UsageError("with --workers, Ray chooses each one's GPU; leave out --device")

    from couplformer import optimize_for_inference
    from couplformer.hardware import choose_device
    from couplformer.saved import config_of
    from data_prep.files import Location
    from pipelines.runtime.inputs.data import open_for_model
    from pipelines.runtime.inputs.models import open_given
    from pipelines.runtime.inputs.seen_images import caveats
    from pipelines.runtime.locations import storage_location
    from pipelines.runtime.scoring.evaluation import RESULTS, evaluate_model
    from pipelines.runtime.tasks.registry import task_of
    from pipelines.runtime.tasks.specification import interval_note

    model = open_given(options, options.model)
    task = task_of(model)
    device = choose_device("cpu" if options.int8 or options.workers else options.device)
    if options.int8 and not task.scores_in_int8:
        raise UsageError(f"--int8 does not apply, since this model is {task.noun}; try `export --int8 --data DIR`")
    if options.out and not task.results_name:
        raise UsageError(f"--out does not apply, since this model is {task.noun}; see --review and --json")
    if options.review and not task.has_review:
        raise UsageError(f"--review does not apply, since this model is {task.noun}")
    if options.int8:
        model = optimize_for_inference(model, int8=True)
    data = open_for_model(options.data, storage_location(options.storage), config_of(model))
    if task.results_name and not results_folder:  # refuse now, and not after the last image
        _results_file(options, task.results_name, options.split or data.scored_split or "all")
    if options.workers:
        # The folder was checked here, and its receipts belong here: the workers' nodes have caches of their own.
        scores = _on_workers(options, options.workers, data, review and Location(review.uri))
        for file in (review / name for name in REVIEW_FILES) if review else ():
            if file.is_file():
                note_as_own(file, file.read())
    else:
        scores = evaluate_model(model, data, options.split, options.batch_size, device, review)

    for caveat in caveats(scores):
        log.warning(caveat)
    text = "\n".join([task.score_line(scores), *interval_note(scores)])
    if table := task.score_table(scores, config_of(model)):
        text = f"{table}\n\n{text}"
    if review:
        text += f"\nReview: {review}"
    if name := task.results_name:
        out = results_folder / f"{name}.json" if results_folder else _results_file(options, name, scores["split"])
        out.write(json.dumps(scores.pop(RESULTS)).encode())
        scores["out"] = out.uri
        text += f"\n{name.capitalize()}: {out}"
    return Output(scores, text)


def _compare(options: Options) -> Output:
    from pipelines.runtime.storage.outputs import output_folder

    if unusable := [name for name in ("int8", "workers", "out") if getattr(options, name)]:
        raise UsageError(f"--{unusable[0]} is for one model at a time")
    texts = [options.model, *options.others]
    if len(set(texts)) < len(texts):
        raise UsageError("a model is named twice")
    review = output_folder(options.review, options.overwrite, (CHANGES,)) if options.review else None

    from couplformer.hardware import choose_device
    from couplformer.saved import config_of
    from pipelines.runtime.console import tables
    from pipelines.runtime.inputs.data import open_for_model
    from pipelines.runtime.inputs.models import open_given, short_names
    from pipelines.runtime.locations import storage_location
    from pipelines.runtime.scoring import comparison
    from pipelines.runtime.tasks.registry import task_of

    models = [open_given(options, text) for text in texts]
    data = open_for_model(options.data, storage_location(options.storage), config_of(models[-1]))
    named = dict(zip(short_names(texts), models, strict=True))
    found = comparison.compare(named, data, options.split, options.batch_size, choose_device(options.device))
    text = comparison.as_text(found, task_of(models[0]).main_metric)
    if review:
        (review / CHANGES).write(tables.as_csv(comparison.changed_images(found)).encode())
        text += f"\nFixed and broken images: {review / CHANGES}"
    return Output(found, text)


def _results_file(options: Options, name: str, split: str) -> "Location":
    from pipelines.runtime.inputs.models import short_names
    from pipelines.runtime.storage.outputs import output_file

    usual = f"{name}-{short_names([options.model])[0]}-{split}.json"
    return output_file(options.out or usual, options.overwrite, ".json")


def _on_workers(options: Options, workers: int, data: "PreparedSet", review: "Location | None") -> dict[str, Any]:
    from pipelines.runtime.cluster import connection, shared_paths
    from pipelines.runtime.cluster.capacity import capacity_at
    from pipelines.runtime.cluster.placement import place
    from pipelines.runtime.cluster.ray_train import on_workers
    from pipelines.runtime.config.recipe import RaySettings
    from pipelines.runtime.inputs import models
    from pipelines.runtime.locations import storage_location
    from pipelines.runtime.scoring.evaluation import evaluate_share
    from pipelines.runtime.training.worker_setup import for_worker

    asked = RaySettings(workers=workers, gpu="auto" if options.device == "auto" else options.device == "cuda")
    model = models.model_address(options.model)
    portable = options.model_copy(update={"model": model, "storage": storage_location(options.storage).uri})
    with connection.joined(None):
        placement = place(asked, 2 * workers, capacity_at(None))
        with connection.connected(None):
            shared_paths.check_data(data)
            log.info("Scoring on %s", placement)
            work = functools.partial(evaluate_share, portable, data.folder, options.split, review, placement.cpus)
            return on_workers(for_worker(work, placement.cpus, models.model_code(model)), placement, asked.wait_minutes)


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
