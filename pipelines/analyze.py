"""Measure and draw where a model's attention looks.

examples:
  couplformer analyze runs/my-run --data shards/cifar10 --out attention/
  couplformer analyze runs/coupled runs/full --data shards/cifar10 --out both/ --picture cat.jpg
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt

from pipelines.runtime.console.options import (
    AS_LIST,
    OVERWRITE,
    REQUIRED,
    InferenceOptions,
    OneOrMore,
    flag,
    positional,
)
from pipelines.runtime.console.output import Output
from pipelines.runtime.errors import UsageError


class Options(InferenceOptions):
    others: list[str] = positional([], "models to set beside it", "OTHER")
    data: str = flag(REQUIRED, "a prepared set, or a source to prepare", "DIR")
    out: str = flag(REQUIRED, "where locality.parquet and the figures go", "DIR")
    split: str | None = flag(None, "(default: as for evaluate)")
    images: PositiveInt = flag(512, "how many to average over", "N")
    size: OneOrMore[PositiveInt] | None = flag(None, "a side, or H W (default: the model's own)", "PIXELS")
    picture: str | None = flag(None, "the image that the figures show (default: the split's first)", "FILE")
    query: Annotated[Sequence[float], Field(min_length=2, max_length=2), AS_LIST] = flag(
        (0.5, 0.5), "as shares of the image (default: centre)", ("Y", "X")
    )
    no_mlflow: bool = flag(False, "do not log the result to the models' runs")
    batch_size: PositiveInt = flag(16, "images at a time")
    overwrite: bool = OVERWRITE


def run(options: Options) -> Output:
    if not all(0 <= share <= 1 for share in options.query) or len(options.size or ()) > 2:
        raise UsageError("--query takes two numbers between 0 and 1, and --size one or two numbers")

    from couplformer.analysis.capture import summary
    from couplformer.hardware import choose_device
    from couplformer.prediction.pictures import picture_of
    from couplformer.saved import config_of
    from pipelines.runtime.console import tables
    from pipelines.runtime.inputs.data import open_for_model
    from pipelines.runtime.inputs.models import open_given, short_names
    from pipelines.runtime.locations import storage_location
    from pipelines.runtime.scoring import locality
    from pipelines.runtime.storage.outputs import output_folder
    from pipelines.runtime.tracking import results

    out = output_folder(options.out, options.overwrite, locality.FILES)
    device = choose_device(options.device)
    texts = list(dict.fromkeys([options.model, *options.others]))
    size = (options.size[0], options.size[-1]) if options.size else None
    models = [locality.at_size(open_given(options, text, needs_classes=False), size).to(device) for text in texts]
    names = short_names(texts)
    found = {}
    for name, model in zip(names, models, strict=True):  # each may read images in its own way
        config = config_of(model)
        picture = picture_of(options.picture, config.preprocessing) if options.picture else None
        data = open_for_model(options.data, storage_location(options.storage), config)
        found[name] = locality.analyse(model, data, options.split, options.images, options.batch_size, picture)
    summaries = {name: summary(result.rows) for name, result in found.items()}
    with tempfile.TemporaryDirectory() as scratch:
        locality.write_files(found, (options.query[0], options.query[1]), Path(scratch))
        files = out.copy_from(Path(scratch))
        if not options.no_mlflow:
            for text, name in zip(texts, names, strict=True):
                metrics = {f"analysis/{key}": value for key, value in summaries[name].items()}
                results.attach(text, options.storage, options.mlflow_uri, Path(scratch), "analysis", metrics)

    rows = [{"model": name, "images": found[name].images} | summaries[name] for name in names]
    text = tables.markdown(
        [{key: f"{value:.3f}" if isinstance(value, float) else value for key, value in row.items()} for row in rows]
    )
    return Output(
        {"models": rows, "split": locality.splits_of(found), "out": out.uri, "files": files},
        f"{text}\n\nTable and figures: {out}",
    )


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
