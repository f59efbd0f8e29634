"""Label images with a model, draw the objects that it finds in them, or segment them.

examples:
  couplformer predict runs/my-run cat.jpg dog.png
  couplformer predict runs/my-run photos/ --top 3 --out predictions.csv
  couplformer predict runs/my-detector street.jpg --draw drawn/
  couplformer predict runs/my-segmenter aerial.tif --draw masks/
  couplformer predict runs/my-run photos/ --embeddings photos.parquet
  couplformer predict runs/my-run cat.jpg --explain
"""

import argparse

from pydantic import Field, PositiveInt

from pipelines.runtime.console import arguments, tables
from pipelines.runtime.console.options import InferenceOptions
from pipelines.runtime.console.output import Output, counted, printable


class Options(InferenceOptions):
    images: list[str]
    out: str | None = None
    top: PositiveInt = 5
    min_score: float = 0.5
    draw: str = "predictions"
    tile: int | None = Field(default=None, ge=64)
    embeddings: str | None = None
    explain: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="image files, or folders of them")
    parser.add_argument("--out", metavar="FILE", help="write the answers to this .csv file instead of printing them")
    parser.add_argument("--top", type=arguments.positive, help="labels per image (default: 5)")
    parser.add_argument("--min-score", type=float, help="of a detector's objects (default: 0.5)")
    parser.add_argument("--draw", metavar="DIR", help="for drawings, masks and heat maps (default: predictions)")
    parser.add_argument(
        "--tile", type=arguments.positive, metavar="SIDE", help="a segmenter's largest pass (default: the model's own)"
    )
    parser.add_argument("--embeddings", metavar="FILE", help="write each image's embedding to this .parquet file")
    parser.add_argument("--explain", action="store_true", help="draw a heat map of what decided each answer")
    arguments.add_inference(parser)


def run(parsed: argparse.Namespace) -> Output:
    return predict(Options.from_arguments(parsed))


def predict(options: Options) -> Output:
    from pipelines.runtime.inputs.image_files import image_files

    arguments.check_out(options.out, ".csv")
    arguments.check_out(options.embeddings, ".parquet", "--embeddings")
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


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
