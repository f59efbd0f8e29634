"""Label images with a model.

examples:
  couplformer predict runs/my-run cat.jpg dog.png
  couplformer predict runs/my-run photos/ --top 3 --json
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
    arguments.add_inference(parser)


def run(options: argparse.Namespace) -> Output:
    files = [file for text in options.images for file in _image_files(text)]

    import torch

    from couplformer.hardware import choose_device
    from couplformer.saved import config_of
    from pipelines.runtime.models import open_model, read_picture

    device = choose_device(options.device)
    model = open_model(options.model, options.storage, options.trust_code).to(device)
    config, rows = config_of(model), []
    for first in range(0, len(files), options.batch_size):
        batch = files[first : first + options.batch_size]
        inputs = torch.stack([torch.from_numpy(config.preprocessing(read_picture(file))) for file in batch])
        with torch.inference_mode():
            best = model(inputs.to(device)).softmax(-1).topk(min(options.top, len(config.classes)))
        for file, scores, labels in zip(batch, best.values.tolist(), best.indices.tolist(), strict=True):
            top = [
                {"label": config.classes[label], "score": score} for label, score in zip(labels, scores, strict=True)
            ]
            rows.append({"image": file, **top[0], "top": top})
    return Output(rows, "\n".join(map(_line, rows)))


def _image_files(text: str) -> list[str]:
    from data_prep.listing import files_under, is_image_name

    if not os.path.exists(text):
        raise UsageError(f"{text} does not exist")
    files = list(filter(is_image_name, files_under(text))) if os.path.isdir(text) else [text]
    if not files:
        raise UsageError(f"there are no images under {text}")
    return files


def _line(row: dict[str, Any]) -> str:
    return printable(f"{row['image']}: " + ", ".join(f"{top['label']} {top['score']:.1%}" for top in row["top"]))


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
