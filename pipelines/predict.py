"""Label images with a model, or draw the objects that it finds in them.

examples:
  couplformer predict runs/my-run cat.jpg dog.png
  couplformer predict runs/my-run photos/ --top 3 --json
  couplformer predict runs/my-detector street.jpg --draw drawn/
"""

import argparse
import os
from typing import Any

from pipelines.runtime import arguments
from pipelines.runtime.errors import UsageError
from pipelines.runtime.output import Output, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="image files, or folders of them")
    parser.add_argument("--top", type=arguments.positive, default=5, help="labels per image (default: 5)")
    parser.add_argument("--min-score", type=float, default=0.5, help="of a detector's objects (default: 0.5)")
    parser.add_argument("--draw", default="predictions", metavar="DIR", help="for a detector (default: predictions)")
    arguments.add_inference(parser)


def run(options: argparse.Namespace) -> Output:
    files = [file for text in options.images for file in _image_files(text)]

    from couplformer.hardware import choose_device
    from couplformer.saved import config_of
    from pipelines.runtime import prediction
    from pipelines.runtime.models import open_model
    from pipelines.runtime.places import output_location

    model = open_model(options.model, options.storage, options.trust_code).to(choose_device(options.device))
    if config_of(model).task == "classification":
        rows = prediction.classify(model, files, options.batch_size, options.top)
        return Output(rows, "\n".join(_line(row["image"], row["top"]) for row in rows))
    out = output_location(options.draw)
    rows = prediction.detect(model, files, options.min_score, out)
    return Output(rows, "\n".join([*(_line(row["image"], row["objects"]) for row in rows), f"Drawn in {out}"]))


def _image_files(text: str) -> list[str]:
    from data_prep.listing import files_under, is_image_name

    if not os.path.exists(text):
        raise UsageError(f"{text} does not exist")
    files = list(filter(is_image_name, files_under(text))) if os.path.isdir(text) else [text]
    if not files:
        raise UsageError(f"there are no images under {text}")
    return files


def _line(image: str, found: list[dict[str, Any]]) -> str:
    return printable(f"{image}: " + (", ".join(f"{one['label']} {one['score']:.1%}" for one in found) or "nothing"))


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
