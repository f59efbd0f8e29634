"""Write a model as ONNX, for images of any height and width.

With --pixels, the file takes an image's pixels and gives the answer of `predict`. Without, it takes normalised batches
and gives the network's outputs. Either is checked in ONNX Runtime before it is written.

examples:
  couplformer export runs/my-run --out model.onnx --pixels
  couplformer export runs/my-run --out model.onnx
  couplformer export runs/my-run --out model-int8.onnx --int8 --data shards/photos
"""

import copy
import logging
import math
import pkgutil
from typing import TYPE_CHECKING, Any

from pydantic import PositiveFloat

from pipelines.runtime.console.options import BATCH_SIZE, OVERWRITE, REQUIRED, ModelOptions, flag
from pipelines.runtime.console.output import Output
from pipelines.runtime.errors import RunFailedError, UsageError

if TYPE_CHECKING:
    import onnx
    from torch import nn

    from couplformer.onnx_export import OnnxForm, Shape
    from data_prep.dataset import PreparedSet

log = logging.getLogger("pipelines.export")

PIXELS_TOLERANCE = 1e-3  # of scores, which run from 0 to 1
INT8_OUTPUT_ERROR = 0.25
INT8_SCORE_LOSS = 0.02


class Options(ModelOptions):
    out: str = flag(REQUIRED, "the .onnx file to write", "FILE")
    pixels: bool = flag(False, "take an image's pixels at any size, and give the answer of predict")
    int8: bool = flag(False, "quantise the linear layers; needs no calibration")
    data: str | None = flag(None, "also score the file and the model on this set", "DIR")
    split: str | None = flag(None, "the split to score (default: as for evaluate)")
    max_error: PositiveFloat | None = flag(
        None,
        f"what --int8 may cost, as a share of the score on --data (default: {INT8_SCORE_LOSS}), "
        f"or without data of the outputs (default: {INT8_OUTPUT_ERROR})",
        "SHARE",
    )
    overwrite: bool = OVERWRITE


def run(options: Options) -> Output:
    from pipelines.runtime.locations import storage_location
    from pipelines.runtime.storage.outputs import output_file

    if options.split and not options.data:
        raise UsageError("--split needs --data")
    if options.max_error and not options.int8:
        raise UsageError("--max-error needs --int8")
    out = output_file(options.out, options.overwrite, ".onnx")

    from couplformer import onnx_export
    from couplformer.saved import config_of
    from pipelines.runtime.config.metrics import metric_named
    from pipelines.runtime.inputs.data import open_for_model
    from pipelines.runtime.inputs.models import open_given
    from pipelines.runtime.inputs.seen_images import caveats
    from pipelines.runtime.tasks.registry import task_of
    from pipelines.runtime.tasks.specification import interval_note, with_interval

    model = open_given(options, options.model)
    config = config_of(model)
    task = task_of(model)
    form: onnx_export.OnnxForm = pkgutil.resolve_name(task.definition.onnx_form)
    if options.pixels and not form.pixels:
        raise UsageError(f"--pixels is not available for {task.definition.noun}")
    storage = storage_location(options.storage)
    data = open_for_model(options.data, storage, config) if options.data else None
    log.info("Tracing %s", config.name)
    exported = form.trace(model, config.preprocessing.size, config.preprocessing.channels)
    checks = form.differences(exported, model, config.preprocessing.size)
    _refuse_differences(checks, form.tolerance)
    if options.pixels:
        from_pixels, pixel_checks = _from_pixels(exported, form, model)
        _refuse_differences(pixel_checks, PIXELS_TOLERANCE)
    if options.int8:
        exported = onnx_export.quantised(exported)
        checks = form.differences(exported, model, config.preprocessing.size)
        if not all(map(math.isfinite, checks.values())):
            raise RunFailedError(f"the int8 model's {form.outputs} are not finite, so nothing was written")
        if not data and max(checks.values()) > (options.max_error or INT8_OUTPUT_ERROR):
            raise RunFailedError(
                f"int8 changes the {form.outputs} by {max(checks.values()):.0%} on random images, so nothing was "
                "written. Add --data to judge it by its score, or raise --max-error."
            )
        if options.pixels:
            from_pixels, pixel_checks = _from_pixels(exported, form, model)
    form.describe(exported, config)
    content = network = exported.SerializeToString()
    compared = form.outputs
    if options.pixels:
        content, checks, compared = from_pixels, pixel_checks, "predict's answers"

    largest = max(checks.values())
    value: dict[str, Any] = {"out": out.uri, "bytes": len(content), "int8": options.int8}
    value |= {"checked_shapes": list(checks), "max_difference": largest}
    text = f"{out} ({len(content) / 2**20:.1f} MiB): {compared} within {largest:.1e} at {len(checks)} shapes"
    if data:
        metric = metric_named(task.main_metric)
        value |= _scores(form.as_model(network, config), data, options.split)
        models_score = _scores(model, data, options.split)[metric.name]
        value[f"model_{metric.name}"] = models_score
        line = f"{metric.sentence(*with_interval(value, metric.name))}, against the model's "
        line += f"{metric.number(models_score)}{metric.unit}, on {value['count']} images"
        loss = (models_score - value[metric.name]) * (-1 if metric.lower_is_better else 1)
        if options.int8 and loss > (options.max_error or INT8_SCORE_LOSS) * abs(models_score):
            raise RunFailedError(
                f"int8 costs too much, so nothing was written. {line}. To accept that, raise --max-error."
            )
        text = "\n".join([text, line, *caveats(value), *interval_note(value)])
    out.write(content)
    if form.pixels and not options.pixels:
        log.info("This file leaves resizing and tiles to its caller. With --pixels, it would do both itself.")
    return Output(value, text)


def _refuse_differences(checks: dict["Shape", float], tolerance: float) -> None:
    if not all(difference <= tolerance for difference in checks.values()):
        raise RunFailedError(f"ONNX Runtime disagrees with the model, so nothing was written: {checks}")


def _from_pixels(
    network: "onnx.ModelProto", form: "OnnxForm", model: "nn.Module"
) -> tuple[bytes, dict["Shape", float]]:
    """Make the file that takes pixels, and measure how far its answers are from `Predictor`'s."""
    from couplformer import onnx_pixels
    from couplformer.saved import config_of

    assert form.pixels
    network = copy.deepcopy(network)
    form.describe(network, config_of(model))
    content = onnx_pixels.around(network, form.pixels, config_of(model)).SerializeToString()
    return content, onnx_pixels.differences(content, form.pixels, model)


def _scores(model: "nn.Module", data: "PreparedSet", split: str | None) -> dict[str, Any]:
    import torch

    from pipelines.runtime.scoring.evaluation import RESULTS, evaluate_model

    scores = evaluate_model(model, data, split, BATCH_SIZE, torch.device("cpu"))
    scores.pop(RESULTS, None)
    return scores


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
