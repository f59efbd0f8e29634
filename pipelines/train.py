"""Train a model, or continue an interrupted run.

examples:
  couplformer train
  couplformer train cifar10-small data.path=shards/cifar10 ray.workers=2
  couplformer train finetune-coupled data.path=photos/ 'data.image_size=[128, 512]'
  couplformer train my-recipe.yaml model.name=resnet18 train.lr=3e-4

usual keys (docs/recipes.md has all):
  name=  storage=  seed=  data.path=  data.image_size=  model.name=  model.init=
  train.epochs=  train.batch_size=  train.lr=  ray.workers=  mlflow.uri=

recipes:
  quickstart  finetune-coupled  finetune  cifar10-fast  cifar10  cifar100  imagenet  coco  and more
"""

import argparse
import os
import shlex
import shutil
import sys

from pipelines.runtime.console.output import Output, printable
from pipelines.runtime.errors import without_password


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words", nargs="*", metavar="[RECIPE] key=value", help="a shipped name or a YAML file (default: quickstart)"
    )
    parser.add_argument("--dry-run", action="store_true", help="show how the data is read and what would be trained")


def run(options: argparse.Namespace) -> Output:
    from pipelines.runtime.config.loading import load_recipe
    from pipelines.runtime.locations import storage_location
    from pipelines.runtime.storage.run_folder import RunFolder
    from pipelines.runtime.tasks.registry import task_named
    from pipelines.runtime.tracking.client import tracking_uri
    from pipelines.runtime.training.driver import run_training

    words = list(options.words)
    names_recipe = words and ("=" not in words[0] or os.path.isfile(words[0]))
    recipe = load_recipe(words.pop(0) if names_recipe else "quickstart", words)
    if options.dry_run:
        from pipelines.runtime.training.dry_run import as_lines, dry_run

        plan = dry_run(recipe)
        return Output(plan, "\n".join(map(printable, as_lines(plan))))
    result = run_training(recipe)

    storage = storage_location(recipe.storage)
    folder = storage / str(recipe.name)
    task = task_named(RunFolder(folder).recipe().task)  # which the data may have decided
    keep_best = recipe.train.keep_best
    lines = []
    if result.get("out_of_patience"):
        lines.append(f"Ended early: no better {keep_best} in train.patience={recipe.train.patience} scores")
    if task.main_metric in result:
        lines.append(task.score_line(result))
    lines.append(f"Model:  {folder / 'model'}")
    if "best_step" in result:
        lines[-1] += f" (the best by {keep_best}, from step {result['best_step']} of {result['steps']})"
        lines.append(f"Last:   {folder / 'last'}")
    lines.append(f"Review: {folder / 'review'}")
    lines.append(f"MLflow: {_how_to_open(tracking_uri(recipe.mlflow.uri, storage), storage.uri)}")
    return Output(result | {"run": folder.uri, "model": (folder / "model").uri}, "\n".join(lines))


def _how_to_open(uri: str, storage: str) -> str:
    from pipelines.runtime.tracking.client import DATABASE, database_file, is_server

    if is_server(uri):
        return without_password(uri)
    beside_python = os.path.join(os.path.dirname(sys.executable), "couplformer")
    program = beside_python if not shutil.which("couplformer") and os.path.exists(beside_python) else "couplformer"
    if (database := database_file(uri)) and database.uri == f"{storage}/{DATABASE}":
        return shlex.join([program, "ui", "--storage", storage])
    return shlex.join([program, "ui", "--mlflow-uri", without_password(uri)])


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
