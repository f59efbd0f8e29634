"""Write a model as ONNX, for images of any height and width.

The file carries its preprocessing and class names, and is checked in ONNX Runtime before it is written.

examples:
  couplformer export runs/my-run --out model.onnx
  couplformer export runs/my-run --out model-int8.onnx --int8 --data shards/photos
"""

import logging
import math
import pkgutil
from typing import TYPE_CHECKING, Any

from pipelines.runtime.console.options import BATCH_SIZE, OVERWRITE, REQUIRED, ModelOptions, flag
from pipelines.runtime.console.output import Output
from pipelines.runtime.errors import RunFailedError, UsageError

if TYPE_CHECKING:
    from torch import nn

    from data_prep.dataset import PreparedSet

log = logging.getLogger("pipelines.export")


class Options(ModelOptions):
    out: str = flag(REQUIRED, "the .onnx file to write", "FILE")
    int8: bool = flag(False, "quantise the linear layers; needs no calibration")
    data: str | None = flag(None, "also score the file and the model on this set", "DIR")
    split: str | None = flag(None, "the split to score (default: as for evaluate)")
    overwrite: bool = OVERWRITE


def run(options: Options) -> Output:
    from pipelines.runtime.locations import storage_location
    from pipelines.runtime.storage.outputs import output_file

    if options.split and not options.data:
        raise UsageError("--split needs --data")
    out = output_file(options.out, options.overwrite, ".onnx")

    from couplformer import onnx_export
    from couplformer.saved import config_of
    from pipelines.runtime.config.metrics import metric_named
    from pipelines.runtime.inputs.data import open_for_model
    from pipelines.runtime.inputs.models import open_given
    from pipelines.runtime.tasks.registry import task_of

    model = open_given(options, options.model)
    config = config_of(model)
    task = task_of(model)
    form: onnx_export.OnnxForm = pkgutil.resolve_name(task.definition.onnx_form)
    storage = storage_location(options.storage)
    data = open_for_model(options.data, storage, config) if options.data else None
    log.info("Tracing %s", config.name)
    exported = form.trace(model, config.preprocessing.size, config.preprocessing.channels)
    checks = form.differences(exported, model, config.preprocessing.size)
    if not all(difference <= form.tolerance for difference in checks.values()):
        raise RunFailedError(f"ONNX Runtime disagrees with the model, so nothing was written: {checks}")
    if options.int8:
        exported = onnx_export.quantised(exported)
        checks = form.differences(exported, model, config.preprocessing.size)
        if not all(map(math.isfinite, checks.values())):
            raise RunFailedError(f"the int8 model's {form.outputs} are not finite, so nothing was written")
    form.describe(exported, config)
    content = exported.SerializeToString()
    out.write(content)

    largest = max(checks.values())
    value: dict[str, Any] = {"out": out.uri, "bytes": len(content), "int8": options.int8}
    value |= {"checked_shapes": list(checks), "max_difference": largest}
    text = f"{out} ({len(content) / 2**20:.1f} MiB): {form.outputs} within {largest:.1e} at {len(checks)} shapes"
    if data:
        metric = metric_named(task.main_metric)
        value |= _scores(form.as_model(content, config), data, options.split)
        models_score = _scores(model, data, options.split)[metric.name]
        value[f"model_{metric.name}"] = models_score
        text += f"\n{metric.sentence(value[metric.name])}, against the model's "
        text += f"{metric.number(models_score)}{metric.unit}, on {value['count']} images"
    return Output(value, text)


def _scores(model: "nn.Module", data: "PreparedSet", split: str | None) -> dict[str, Any]:
    import torch

    from pipelines.runtime.scoring.evaluation import RESULTS, evaluate_model

    scores = evaluate_model(model, data, split, BATCH_SIZE, torch.device("cpu"))
    scores.pop(RESULTS, None)
    return scores


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
