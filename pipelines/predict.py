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

from typing import Annotated

from pydantic import Field, PositiveInt

from pipelines.runtime.console import tables
from pipelines.runtime.console.options import REQUIRED, InferenceOptions, check_out, flag, positional
from pipelines.runtime.console.output import Output, counted, printable
from pipelines.runtime.errors import UsageError


class Options(InferenceOptions):
    images: list[str] = positional(
        REQUIRED, "image files, or folders of them; into Parquet, also any source or prepared set", "IMAGE"
    )
    out: str | None = flag(
        None, "write the answers to this .csv file, or .parquet folder, instead of printing them", "FILE"
    )
    top: PositiveInt = flag(5, "labels per image")
    min_score: float = flag(0.5, "of a detector's objects")
    draw: str = flag("predictions", "for drawings, masks and heat maps", "DIR")
    tile: Annotated[int, Field(ge=64)] | None = flag(
        None, "a segmenter's largest pass (default: the model's own)", "SIDE"
    )
    embeddings: str | None = flag(None, "write each image's embedding to this .parquet file", "FILE")
    explain: bool = flag(False, "draw a heat map of what decided each answer")
    split: str | None = flag(None, "of a prepared set (default: all of it)")
    workers: PositiveInt | None = flag(None, "write Parquet on this many Ray workers (default: the whole cluster)")


def run(options: Options) -> Output:
    from pipelines.runtime.inputs.image_files import image_files

    if options.out and options.out.rstrip("/").lower().endswith(".parquet"):
        return _to_parquet(options, options.out)
    if options.workers or options.split:
        raise UsageError("--workers and --split need --out NAME.parquet")
    if options.out and not options.out.lower().endswith(".csv"):
        raise UsageError(f"--out must name a .csv file or a .parquet folder, not {options.out}")
    check_out(options.out, ".csv")
    check_out(options.embeddings, ".parquet", "--embeddings")
    files = image_files(options.images)

    from couplformer.hardware import choose_device
    from pipelines.runtime.inputs.models import open_given
    from pipelines.runtime.locations import output_location
    from pipelines.runtime.tasks import extra_answers
    from pipelines.runtime.tasks.registry import task_of
    from pipelines.runtime.tasks.specification import Request

    table = options.out and output_location(options.out)
    embeddings = options.embeddings and output_location(options.embeddings)
    for file in (table, embeddings):
        if file and file.is_local:
            file.path.parent.mkdir(parents=True, exist_ok=True)  # fail now, and not after the last image
    model = open_given(options, options.model).to(choose_device(options.device))
    task = task_of(model)
    request = Request(files, options.batch_size, options.top, options.min_score, options.draw, options.tile)
    predictor = request.predictor(model)
    if options.explain:
        predictor.check_explainable()
    predictions = task.predict(model, request)

    rows = predictions.rows
    answered = [row for row in rows if "error" not in row]
    if table:
        table.write(tables.as_csv([line for row in rows for line in task.table_rows(row)]).encode())
        lines = [f"{counted(len(answered), 'image')}: {table}"]
    else:
        lines = [printable(f"{row['image']}: {task.answer_text(row)}") for row in answered]
    lines += predictions.notes
    if embeddings and answered:
        extra_answers.write_embeddings(embeddings, predictor, answered)
        lines.append(f"Embeddings: {embeddings}")
    if options.explain:
        extra_answers.write_heat_maps(folder := output_location(options.draw), predictor, answered)
        lines.append(f"Heat maps are in {folder}")
    if unreadable := len(rows) - len(answered):
        lines.append(f"{unreadable} of the {len(rows)} images could not be read")
    return Output(rows, "\n".join(lines), 2 if unreadable else 0)


def _to_parquet(options: Options, out: str) -> Output:
    if options.explain:
        raise UsageError("--explain draws a file for each image, and does not go with a Parquet --out")
    if options.embeddings and options.embeddings.rstrip("/") != out.rstrip("/"):
        raise UsageError(f"with a Parquet --out, the embeddings are one of its columns; write --embeddings {out}")

    from pipelines.predicting.execution import Choices, predict_to_parquet
    from pipelines.runtime.inputs.models import open_given
    from pipelines.runtime.locations import output_location
    from pipelines.runtime.tasks.specification import Request

    request = Request(options.images, options.batch_size, options.top, options.min_score, options.draw, options.tile)
    choices = Choices(options.split, bool(options.embeddings), options.workers, options.device)
    result = predict_to_parquet(open_given(options, options.model), request, output_location(out), choices)
    lines = [f"{counted(result['images'], 'image')}: {result['out']}"]
    if result["unreadable"]:
        lines.append(f"{result['unreadable']} of them could not be read; the column `error` says why")
    return Output(result, "\n".join(lines))


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
