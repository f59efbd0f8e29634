"""Write a model as ONNX, with dynamic batch, height and width.

The file carries its preprocessing and class names, and is checked in ONNX Runtime before it is written.

examples:
  couplformer export runs/my-run --out model.onnx
  couplformer export runs/my-run --out model-int8.onnx --int8 --data shards/photos
"""

import argparse
import logging
import math
from typing import Any

from pipelines.runtime.console import arguments
from pipelines.runtime.console.options import ModelOptions
from pipelines.runtime.console.output import Output
from pipelines.runtime.errors import RunFailedError, UsageError

log = logging.getLogger("pipelines.export")


class Options(ModelOptions):
    out: str
    int8: bool = False
    data: str | None = None
    split: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("--out", required=True, metavar="FILE", help="the .onnx file to write or replace")
    parser.add_argument("--int8", action="store_true", help="quantise the linear layers; needs no calibration")
    parser.add_argument("--data", metavar="DIR", help="also score the file and the model on this set")
    parser.add_argument("--split", help="the split to score (default: as for evaluate)")


def run(parsed: argparse.Namespace) -> Output:
    return export(Options.from_arguments(parsed))


def export(options: Options) -> Output:
    from pipelines.runtime.locations import output_location, storage_location

    if options.split and not options.data:
        raise UsageError("--split needs --data")
    out = output_location(options.out)
    if not out.name.lower().endswith(".onnx") or out.children():
        raise UsageError(f"--out must name an .onnx file, not {out}")

    from couplformer import onnx_export
    from couplformer.saved import config_of
    from pipelines.runtime.inputs.data import open_data
    from pipelines.runtime.inputs.models import classifier_only, open_given

    model = classifier_only(open_given(options, options.model), "export")
    data = options.data and open_data(options.data, storage_location(options.storage))
    config = config_of(model)
    log.info("Tracing %s", config.name)
    exported = onnx_export.to_onnx(model, config.preprocessing.size, config.preprocessing.channels)
    checks = onnx_export.differences(exported, model, config.preprocessing.size)
    if not all(difference <= onnx_export.TOLERANCE for difference in checks.values()):
        raise RunFailedError(f"ONNX Runtime disagrees with the model, so nothing was written: {checks}")
    if options.int8:
        exported = onnx_export.quantised(exported)
        checks = onnx_export.differences(exported, model, config.preprocessing.size)
        if not all(map(math.isfinite, checks.values())):
            raise RunFailedError("the int8 model's logits are not finite, so nothing was written")
    onnx_export.describe(exported, config)
    out.write(content := exported.SerializeToString())

    value: dict[str, Any] = {"out": out.uri, "bytes": len(content), "int8": options.int8}
    value |= {"checked_shapes": list(checks), "max_difference": max(checks.values())}
    lines = [
        f"{out} ({len(content) / 2**20:.1f} MiB): logits within {max(checks.values()):.1e} at {len(checks)} shapes"
    ]
    if data:
        value |= _scores(model, content, data, options.split)
        lines.append("Top-1 {top1:.2f}%, against the model's {model_top1:.2f}%, on {count} images".format(**value))
    return Output(value, "\n".join(lines))


def _scores(model: Any, content: bytes, data: Any, split: str | None) -> dict[str, Any]:
    import torch

    from couplformer.onnx_export import OnnxModel
    from pipelines.runtime.scoring.evaluation import evaluate_model

    own, theirs = (
        evaluate_model(m, data, split, 64, torch.device("cpu")) for m in (OnnxModel(content, model.config), model)
    )
    return own | {"model_top1": theirs["top1"]}


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
