"""Turn images into WebDataset shards with an index.

examples:
  couplformer prepare photos/ --out shards/photos
  couplformer prepare photos/ --dry-run              # show how it would be read
  couplformer prepare metadata.csv --label-column dx --out shards/lesions
  couplformer prepare labels.csv --out s3://bucket/inspection --resize 512
  couplformer prepare cifar10 --out shards/cifar10   # also cifar100, mnist, fashion-mnist, digits

A table's COLUMN is a heading, or a number from 1. Put quotes round a PATTERN, and repeat its flag for several.
"""

import logging
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import PositiveInt

from pipelines.runtime.console.options import AS_LIST, REQUIRED, CommandOptions, flag, positional
from pipelines.runtime.console.output import Output, counted, first_names, printable
from pipelines.runtime.errors import UsageError

if TYPE_CHECKING:
    from data_prep.preparation import PrepareOptions

log = logging.getLogger(__name__)


class Options(CommandOptions):
    source: str = positional(
        REQUIRED, "a folder, an archive, a CSV, Parquet or COCO file, or a data set's name", "SOURCE"
    )
    out: str | None = flag(None, "a new folder, or an s3:// or gs:// address (required, except in a dry run)", "DIR")
    dry_run: bool = flag(False, "show the classes, the splits and any warnings, and write nothing")
    layout: str | None = flag(
        None,
        "cifar, idx, tiny-imagenet, imagenet, coco, voc, yolo, masks, webdataset, parquet, csv or folders "
        "(default: detected); coco-masks, for COCO's polygons as masks; mask-folders, for masks whose folder is their "
        "class; mask-values, for masks without their class list; or unlabelled, for distillation",
    )
    include: Annotated[list[str], AS_LIST] = flag(
        [], "read only the images whose name, folder or path matches, such as '*.jpg'", "PATTERN", action="append"
    )
    exclude: Annotated[list[str], AS_LIST] = flag(
        [], "leave out the files whose name, folder or path matches, such as docs", "PATTERN", action="append"
    )
    holdout: float = flag(0.1, "share kept as val if there is no val or test")
    draw: Literal["siblings", "content", "stratified"] | None = flag(
        None,
        "hold out by each image's bytes, so that new files move none, with look-alikes kept together or not; or the "
        "same share of each class (default: siblings)",
    )
    group_pattern: str | None = flag(
        None, r"finds in each path what a hold-out keeps together, such as 'patient(\d+)'", "REGEX"
    )
    seed: int = flag(0, "for the hold-out and the shuffle")
    resize: PositiveInt | None = flag(None, "shrink images to this short side (default: keep their bytes)", "SIDE")
    pixel_range: tuple[float, float] | None = flag(
        None, "for images of more than 8 bits (default: found from all of them)", ("BLACK", "WHITE")
    )
    depth: Literal["auto", "full", "8", 8] = flag(
        "auto", "keep every channel and bit, or make 8-bit RGB (default: full, unless the images are photographs)"
    )
    shard_samples: PositiveInt = flag(2048, "most images in a shard", "N")
    skip_unreadable: bool = flag(False, "leave out unreadable files, and count them")
    overwrite: bool = flag(False, "replace a prepared set that is already in DIR")
    workers: PositiveInt | None = flag(None, "processes on Ray (default: all cores for a large set, else one)")

    image_column: str | None = flag(None, "the images' names (default: the column whose values name files)", "COLUMN")
    label_column: str | None = flag(None, "the labels, or 0/1 columns as A,B or A..Z (default: detected)", "COLUMN")
    split_column: str | None = flag(None, "train, val or test (default: detected)", "COLUMN")
    group_column: str | None = flag(
        None, "what a hold-out keeps together (default: group, patient_id and the like)", "COLUMN"
    )
    image_folder: str | None = flag(None, "where a table's images lie (default: in its folder, at any depth)", "DIR")
    single_label: bool = flag(False, "take a label such as 'red,blue' as the name of one class")
    multi_label: bool = flag(False, "allow any number of labels on an image (default: detected)")


def run(options: Options) -> Output:
    if options.dry_run:
        return _dry_run(options)
    if options.out is None:
        raise UsageError("--out is required; to see only how the source is read, pass --dry-run")

    from data_prep.dataset import PreparedSet
    from pipelines.runtime.inputs.data import prepare_with_progress
    from pipelines.runtime.inputs.sample_picture import tell_of_holdout, tell_of_siblings, write_picture
    from pipelines.runtime.locations import input_text, output_location
    from pipelines.runtime.storage.prepared_sources import PICTURE

    out = output_location(options.out)
    manifest = prepare_with_progress(input_text(options.source), out, _prepare_options(options), options.workers)
    data = PreparedSet(out)
    tell_of_holdout(data)
    if warning := data.holdout_warning():
        log.warning(warning)
    if options.overwrite or not (out / PICTURE).is_file():
        write_picture(out)
    tell_of_siblings(data)
    text = _summary(manifest.splits, manifest.classes)
    if manifest.skipped:
        text += f" ({manifest.skipped} skipped)"
    if labels := manifest.codec.describe(manifest):
        text += f", with {labels}"
    log.info("To check the labels, look at %s", out / PICTURE)
    return Output(manifest.summary() | {"out": out.uri}, f"{text}: {out}")


def _dry_run(options: Options) -> Output:
    from dataclasses import asdict

    from data_prep.preparation import preview
    from pipelines.runtime.console.tables import markdown
    from pipelines.runtime.locations import input_text

    reading = preview(input_text(options.source), _prepare_options(options))
    for warning in reading.warnings:
        log.warning(warning)
    examples = [{"image": name, "class": label, "split": split} for name, label, split in reading.examples]
    held_out = "; val is held out from train, before look-alikes are sought" if reading.holdout else ""
    lines = [
        f"layout: {reading.layout}",
        f"task: {reading.task}",
        f"splits: {_summary(reading.splits, reading.classes)}{held_out}",
        f"classes: {printable(first_names(reading.classes))}",
        f"images: {reading.depth or '8-bit RGB'}",
        "",
        markdown(examples),
        "",
        f"This was a dry run, with {counted(len(reading.warnings), 'warning')}. Nothing was written.",
    ]
    value = asdict(reading) | {"examples": examples}
    del value["plan"]  # an internal digest
    return Output(value, "\n".join(lines))


def _prepare_options(options: Options) -> "PrepareOptions":
    from dataclasses import fields

    from data_prep.preparation import PrepareOptions
    from data_prep.sources.tables.options import TableOptions

    table = TableOptions(**{field.name: getattr(options, field.name) for field in fields(TableOptions)})
    names = {field.name for field in fields(PrepareOptions)} - {"table", "earlier"}
    others = {name: getattr(options, name) for name in names}
    others["depth"] = str(options.depth)  # YAML reads 8 as a number
    return PrepareOptions(table=table, **others)


def _summary(splits: dict[str, int], classes: list[str]) -> str:
    counts = ", ".join(f"{count} {split}" for split, count in splits.items())
    return f"{counts} images in {len(classes)} classes"


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
