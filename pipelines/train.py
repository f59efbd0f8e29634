"""Train a model, or continue an interrupted run.

examples:
  couplformer train
  couplformer train cifar10-small data.path=shards/cifar10 ray.workers=2
  couplformer train few-shot data.path=photos/
  couplformer train finetune-coupled data.path=photos/ 'data.image_size=[128, 512]'
  couplformer train my-recipe.yaml model.name=resnet18 train.lr=3e-4
  couplformer train runs/my-sweep/lr=0.001-seed=0 train.epochs=100
  couplformer train runs/mine --more 5     # five more epochs for a finished run, on its data as it is now

usual keys (docs/reference/keys.md has all):
  name=  storage=  seed=  data.path=  data.image_size=  model.name=  model.init=
  train.epochs=  train.batch_size=  train.lr=  ray.workers=  mlflow.uri=

recipes:
  quickstart  few-shot  finetune-coupled  finetune  cifar10-fast  cifar10  cifar100  imagenet  coco  and more
"""

import os
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import NonNegativeInt

from pipelines.runtime.console.options import BATCH_SIZE, CommandOptions, flag, positional
from pipelines.runtime.console.output import Output, printable, size_text
from pipelines.runtime.errors import UsageError

if TYPE_CHECKING:
    from pipelines.runtime.config.recipe import Recipe
    from pipelines.runtime.storage.run_folder import RunFolder

NOTABLE_BYTES = 10 << 20


class Options(CommandOptions):
    words: list[str] = positional(
        [], "a shipped name, a YAML file or a run folder (default: quickstart)", "[RECIPE] key=value"
    )
    more: NonNegativeInt | None = flag(None, "train a finished run's model further, as a new run", "EPOCHS")
    dry_run: bool = flag(False, "show how the data is read and what would be trained")


def run(options: Options) -> Output:
    words = list(options.words)
    source = words.pop(0) if words and names_recipe(words[0]) else "quickstart"
    return train(source, words, options.more, options.dry_run)


def names_recipe(word: str) -> bool:
    """Tell a command's RECIPE from an override. The name of a run folder may have `=` in it too."""
    from pipelines.runtime.storage.records import RECIPE

    key, equals, _ = word.partition("=")
    is_path = "/" in key and not key.startswith("mlflow.tags.")
    return not equals or is_path or os.path.isfile(word) or os.path.isfile(os.path.join(word, RECIPE))


def train(source: str, overrides: Sequence[str], more: int | None, is_dry_run: bool) -> Output:
    from pipelines.runtime.training.stored_recipes import carried_keys, further_recipe, recipe_for

    # First, so that a wrong key is refused without waiting for PyTorch.
    recipe = recipe_for(source, overrides) if more is None else further_recipe(source, more, overrides)

    from pipelines.runtime.inputs.seen_images import caveats
    from pipelines.runtime.locations import storage_location
    from pipelines.runtime.storage.run_folder import RunFolder
    from pipelines.runtime.tasks.registry import task_named
    from pipelines.runtime.tasks.specification import interval_note
    from pipelines.runtime.tracking.client import store_of
    from pipelines.runtime.tracking.links import how_to_open
    from pipelines.runtime.tracking.model_registry import registered_as
    from pipelines.runtime.training.driver import run_training

    if is_dry_run:
        from pipelines.runtime.training.dry_run import as_lines, dry_run

        plan = dry_run(recipe)
        return Output(plan, "\n".join(map(printable, as_lines(plan))))
    result = run_training(recipe, carried=() if more is None else carried_keys(recipe, overrides))

    storage = storage_location(recipe.storage)
    folder = storage / str(recipe.name)
    task = task_named(RunFolder(folder).recipe().task)  # which the data may have decided
    keep_best = recipe.train.keep_best
    lines = []
    if result.get("out_of_patience"):
        lines.append(f"Ended early: no better {keep_best} in train.patience={recipe.train.patience} scores")
    for scores in (result.get("test", {}), result):
        if task.main_metric in scores:
            lines.append(task.score_line(scores))
        lines += caveats(scores)
    if not result["steps"] and not result["split"]:
        lines.append("There is no score, since fewer than two classes have two images that are not siblings.")
    if "test" in result and result["steps"]:
        lines.append("Go by test: the epoch or the threshold was chosen on val, which flatters its scores.")
    lines += interval_note(result.get("test", result))
    if (target := recipe.train.target_precision) and result.get("precision", 1) < target:
        lines.append(f"No threshold reaches train.target_precision={target} on val; this one comes nearest.")
    if more and task.main_metric in result and recipe.distill.labels:
        compared, text = _against_its_start(recipe, RunFolder(folder), task.main_metric)
        result = result | {"comparison": compared}
        lines += ["", text, ""]
    lines.append(f"Model:  {folder / 'model'}")
    if "best_step" in result:
        best = f"the best by {keep_best}, from step {result['best_step']} of {result['steps']}"
        head = f"the fitted head, since no epoch was clearly better by {keep_best}"
        lines[-1] += f" ({best if result['best_step'] else head})"
    if (last := RunFolder(folder).last_model).children():
        lines.append(f"Last:   {last}")
    lines.append(f"Review: {folder / 'review'}")
    lines.append(f"MLflow: {how_to_open(store_of(folder, 'run', recipe.mlflow.uri))}")
    if space := _space_line(RunFolder(folder), storage.uri):
        lines.append(space)
    if recipe.mlflow.register and (registered := registered_as(RunFolder(folder), recipe.mlflow.register)):
        result = result | {"registered": registered}
        lines.append(f"Registered: {registered}")
    return Output(result | {"run": folder.uri, "model": (folder / "model").uri}, "\n".join(lines))


def _against_its_start(recipe: "Recipe", run: "RunFolder", metric: str) -> tuple[dict[str, Any] | None, str]:
    """Compare a run's model with the one that it started from, whose own result may be of other images."""
    from couplformer.hardware import choose_device
    from pipelines.runtime.inputs.models import open_runs_model, short_names
    from pipelines.runtime.scoring import comparison
    from pipelines.runtime.training import init_model, run_data

    old, new = short_names([str(recipe.model.init), run.location.uri])
    models = {old: init_model.source_model(recipe), new: open_runs_model(run)}
    data = run_data.open_for_run(recipe, run, run.location.parent)
    batch_size = min(BATCH_SIZE, recipe.train.micro_batch_limit or recipe.train.batch_size)
    device = choose_device("auto" if recipe.ray.gpu else "cpu")
    try:
        compared = comparison.compare(models, data, None, batch_size, device)
    except UsageError as error:  # such as a class that the old model lacks
        return None, printable(f"{old} cannot be scored beside it: {error}")
    return compared, comparison.as_text(compared, metric)


def _space_line(run: "RunFolder", storage: str) -> str | None:
    """Say how to get back the space of a finished run's checkpoints, if that is worth a line."""
    parts = (run.location, run.model, run.checkpoints.location)
    whole, model, checkpoints = (sum(part.file_sizes().values()) for part in parts)
    if checkpoints < NOTABLE_BYTES:
        return None
    return (
        f"Disk:   {size_text(whole)}, of which the model is {size_text(model)}. The checkpoints are no longer needed; "
        f"to free their {size_text(checkpoints)}: couplformer clean --storage {shlex.quote(storage)}"
    )


if __name__ == "__main__":
    from pipelines.cli import run_as_script

    run_as_script(__file__)
