"""Turn images into WebDataset shards with an index.

examples:
  couplformer prepare photos/ --out shards/photos
  couplformer prepare labels.csv --out s3://bucket/inspection --resize 512
  couplformer prepare cifar10 --out shards/cifar10   # also cifar100, mnist, fashion-mnist, digits
"""

import argparse

from pydantic import PositiveInt

from pipelines.runtime.console.arguments import positive
from pipelines.runtime.console.options import CommandOptions
from pipelines.runtime.console.output import Output


class Options(CommandOptions):
    source: str
    out: str
    layout: str | None = None
    holdout: float = 0.1
    seed: int = 0
    resize: PositiveInt | None = None
    shard_samples: PositiveInt = 2048
    skip_unreadable: bool = False
    overwrite: bool = False
    workers: PositiveInt | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder, an archive, a CSV, Parquet or COCO file, or a data set's name")
    add("--out", required=True, metavar="DIR", help="a new folder, or an s3:// or gs:// address")
    add(
        "--layout",
        help="cifar, idx, tiny-imagenet, imagenet, coco, webdataset, parquet, csv or folders (default: detected); "
        "or unlabelled, for distillation",
    )
    add("--holdout", type=float, help="share kept as val if there is no val or test (default: 0.1)")
    add("--seed", type=int, help="for the hold-out and the shuffle (default: 0)")
    add("--resize", type=positive, metavar="SIDE", help="shrink images to this short side (default: keep their bytes)")
    add("--shard-samples", type=positive, metavar="N", help="most images in a shard (default: 2048)")
    add("--skip-unreadable", action="store_true", help="leave out unreadable files, and count them")
    add("--overwrite", action="store_true", help="replace a prepared set that is already in DIR")
    add("--workers", type=positive, help="processes on Ray (default: all cores for a large set, else one)")


def run(parsed: argparse.Namespace) -> Output:
    return prepare(Options.from_arguments(parsed))


def prepare(options: Options) -> Output:
    from dataclasses import fields

    from data_prep.preparation import PrepareOptions
    from pipelines.runtime.inputs.data import prepare_with_progress
    from pipelines.runtime.locations import input_text, output_location

    out = output_location(options.out)
    chosen = PrepareOptions(**{field.name: getattr(options, field.name) for field in fields(PrepareOptions)})
    manifest = prepare_with_progress(input_text(options.source), out, chosen, options.workers)
    counts = ", ".join(f"{count} {split}" for split, count in manifest.splits.items())
    text = f"{counts} images in {len(manifest.classes)} classes"
    if manifest.skipped:
        text += f" ({manifest.skipped} skipped)"
    if labels := manifest.codec.describe(manifest):
        text += f", with {labels}"
    return Output(manifest.summary() | {"out": out.uri}, f"{text}: {out}")


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
