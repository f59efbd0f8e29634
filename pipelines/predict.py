"""Label images with a model, draw the objects that it finds in them, or segment them.

examples:
  couplformer predict runs/my-run cat.jpg dog.png
  couplformer predict runs/my-run photos/ --top 3 --out predictions.csv
  couplformer predict runs/my-detector street.jpg --draw drawn/
  couplformer predict runs/my-segmenter aerial.tif --draw masks/
  couplformer predict runs/my-run photos/ --embeddings photos.parquet
  couplformer predict runs/my-run cat.jpg --explain
  couplformer predict runs/my-run s3://bucket/shards --out s3://bucket/answers.parquet --workers 16
"""

from typing import TYPE_CHECKING, Annotated

from pydantic import Field, PositiveInt

from pipelines.runtime.console.options import OVERWRITE, REQUIRED, InferenceOptions, flag, positional
from pipelines.runtime.console.output import Output, counted
from pipelines.runtime.errors import UsageError

if TYPE_CHECKING:
    from pipelines.runtime.tasks.specification import TaskSpec


class Options(InferenceOptions):
    images: list[str] = positional(
        REQUIRED, "image files, archives or shards, folders of them, or any source or prepared set", "IMAGE"
    )
    out: str | None = flag(
        None, "write the answers to this .csv file, or .parquet folder, instead of printing them", "FILE"
    )
    top: PositiveInt = flag(5, "labels per image")
    min_score: float = flag(0.5, "of a detector's objects")
    draw: str = flag("predictions", "for drawings, masks and heat maps", "DIR")
    tile: Annotated[int, Field(ge=64)] | None = flag(
        None, "a detector's or a segmenter's largest pass (default: the model's own)", "SIDE"
    )
    pixel_range: tuple[float, float] | None = flag(
        None, "for images of more than 8 bits (default: the model's own)", ("BLACK", "WHITE")
    )
    embeddings: str | None = flag(None, "write each image's embedding to this .parquet file", "FILE")
    explain: bool = flag(False, "draw a heat map of what decided each answer")
    split: str | None = flag(None, "of a prepared set (default: all of it)")
    workers: PositiveInt | None = flag(None, "write Parquet on this many Ray workers (default: the whole cluster)")
    overwrite: bool = OVERWRITE


def run(options: Options) -> Output:
    from pipelines.runtime.storage.outputs import OutputLocation, output_file

    to_parquet = (options.out or "").rstrip("/").lower().endswith(".parquet")
    _check(options, to_parquet)
    table = embeddings = None
    if options.out and not to_parquet:
        table = output_file(options.out, options.overwrite, ".csv")
    if options.embeddings and not to_parquet:
        embeddings = output_file(options.embeddings, options.overwrite, ".parquet", "--embeddings")

    from pipelines.predicting.listing import find_sources

    sources = find_sources(options.images)

    from couplformer.hardware import choose_device
    from couplformer.saved import config_of
    from pipelines.predicting import execution
    from pipelines.predicting.answering import predictor_for
    from pipelines.predicting.in_process import Destinations, predict_here
    from pipelines.runtime.inputs.models import open_given
    from pipelines.runtime.locations import output_location
    from pipelines.runtime.tasks.registry import task_of

    wants_labels = not options.embeddings or table or options.explain or "top" in options.model_fields_set
    model = open_given(options, options.model, needs_classes=bool(wants_labels))
    _check_for_task(options, task_of(model))
    execution.check_sources(sources, config_of(model), options.split)
    predictor_for(model, options)  # refuses now an option that does not fit the model
    if options.out and to_parquet:
        result = execution.predict_to_parquet(model, sources, output_location(options.out), options)
        text = f"{counted(result['images'], 'image')}: {result['out']}"
        if result["unreadable"]:
            text += f"\n{result['unreadable']} of them could not be read or answered; the column `error` says why"
        return Output(result, text, 2 if result["unreadable"] == result["images"] else 0)

    predictor = predictor_for(model.to(choose_device(options.device)), options)
    drawings = OutputLocation(output_location(options.draw).uri, options.overwrite)
    destinations = Destinations(table, embeddings, drawings, options.explain)
    return predict_here(predictor, list(sources), options.split, destinations)


def _check_for_task(options: Options, task: "TaskSpec") -> None:
    from pipelines.runtime.tasks.specification import TaskSpec

    idle = {"top", "min_score", "tile"} - set(task.definition.answerer.options)
    if type(task).drawings is TaskSpec.drawings and not options.explain:
        idle.add("draw")
    if given := idle & options.model_fields_set:
        hint = "; --explain draws heat maps" if given == {"draw"} else ""
        raise UsageError(f"--{min(given).replace('_', '-')} does not apply, since this model is {task.noun}{hint}")


def _check(options: Options, to_parquet: bool) -> None:
    out = options.out or ""
    if to_parquet:
        if options.explain:
            raise UsageError("--explain draws a file for each image, and does not go with a Parquet --out")
        if "draw" in options.model_fields_set:
            raise UsageError("--draw does not apply, since nothing is drawn with a Parquet --out")
        if options.overwrite:
            raise UsageError("a Parquet --out is added to, and never replaced; leave out --overwrite")
        if options.embeddings and options.embeddings.rstrip("/") != out.rstrip("/"):
            raise UsageError(f"with a Parquet --out, the embeddings are one of its columns; write --embeddings {out}")
        return
    if options.workers:
        raise UsageError("--workers needs --out NAME.parquet")
    if out and not out.lower().endswith(".csv"):
        raise UsageError(f"--out must name a .csv file or a .parquet folder, not {out}")


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
