"""The recipe of a `train` command, which may be that of an existing run or of a sweep's trial."""

import contextlib
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data_prep.files import Location
from pipelines.runtime.config.idle_keys import check_given, idle_keys
from pipelines.runtime.config.keys import flatten
from pipelines.runtime.config.loading import changed, load_recipe, merge, read_recipe, validate
from pipelines.runtime.config.overrides import nest, parse_overrides
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.config.yaml_files import SHIPPED, as_yaml, parse_yaml, read_yaml
from pipelines.runtime.errors import UsageError
from pipelines.runtime.locations import input_text, storage_location
from pipelines.runtime.storage.prepared_sources import source_of
from pipelines.runtime.storage.records import RECIPE, has_former_defaults, record_name
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tracking.links import CONDITION
from pipelines.runtime.tracking.statuses import PARENT_TAG

log = logging.getLogger(__name__)


def recipe_for(source: str, overrides: Sequence[str] = ()) -> Recipe:
    """Load a shipped recipe, a YAML file or a run folder's recipe, and apply the overrides."""
    folder = Location.of(input_text(source))
    if folder.name == RECIPE and folder.is_local and folder.is_file():
        return _with_draw_of(RunFolder(folder.parent), _load(source, overrides), overrides)
    if folder.is_local and (folder.is_file() or (SHIPPED / f"{source}.yaml").is_file()):
        return _load(source, overrides)
    if _is_parent(folder):
        raise UsageError(f"{folder} holds a sweep or a workflow; name the folder of one of its runs")
    if not RunFolder(folder).exists():
        return _load(source, overrides)
    run = RunFolder(folder)
    tree = _stored_tree(folder)
    path = Location.of(input_text(run.recipe().data.path))
    if not source_of(path):  # a relative path may mean something else where the command is given now
        tree = merge(tree, {"data.path": run.source()})
    return _with_draw_of(run, _load_tree(tree, overrides), overrides)


def further_recipe(source: str, epochs: int, overrides: Sequence[str] = ()) -> Recipe:
    """Make the recipe of a new run that trains a finished run's model for more epochs."""
    run = RunFolder(Location.of(input_text(source)))
    if not run.exists():
        raise UsageError(f"--more takes the folder of a finished run, and {source} is not one")
    if run.result() is None:
        raise UsageError(f"{source} has not finished; leave out --more to continue it")
    earlier = run.recipe()
    least = min(1, earlier.train.epochs)  # a head alone can be fitted again
    if not isinstance(epochs, int) or epochs < least or "train.epochs" in parse_overrides(overrides):
        raise UsageError(f"--more takes the number of further epochs, from {least}; leave out train.epochs")
    changes = {
        "name": f"{run.location.name}-more{epochs}",
        "seed": earlier.seed + 1,  # or the first epochs' order and augmentation would be repeated
        "model.init": run.location.uri,
        "train.epochs": epochs,
        "train.max_steps": None,
        "train.fit_head": None,
        "data.path": run.source(),
        "data.repeats": None,  # it follows the data, which may have grown
        "data.mean": None,  # these two come from the model, in the units of the data as it is now
        "data.std": None,
        "mlflow.register": None,  # an alias moves only when asked to
    }
    if epochs and not earlier.train.epochs:  # these epochs have to beat the head, which takes a val
        changes |= {"train.fit_head": True, "train.keep_best": earlier.train.keep_best or "macro_f1"}
        if not earlier.data.held_out:
            changes |= {"data.holdout": "auto", "train.refit_head": True}
    return _with_draw_of(run, _load_tree(merge(_stored_tree(run.location), changes), overrides), overrides)


def carried_keys(further: Recipe, overrides: Sequence[str]) -> set[str]:
    """Name the keys of a `further_recipe` that the command does not set."""
    return further.flat().keys() - flatten(parse_overrides(overrides)).keys()


def _with_draw_of(run: RunFolder, recipe: Recipe, overrides: Sequence[str]) -> Recipe:
    """Have a run's recipe hold out the same images as it did in that run, unless it is given other data."""
    if recipe.data.draw or not run.draw() or parse_overrides(overrides).keys() & {"data.path", "data.draw"}:
        return recipe
    return changed(recipe, {"data.draw": run.draw()})


def _stored_tree(folder: Location) -> dict[str, Any]:
    # The folder may have been moved or renamed since its recipe was written.
    return parse_yaml((folder / RECIPE).read(), folder / RECIPE) | {"name": folder.name, "storage": folder.parent.uri}


def _load_tree(tree: dict[str, Any], overrides: Sequence[str]) -> Recipe:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, RECIPE)
        file.write_bytes(as_yaml(tree))
        return _load(str(file), overrides)


def _load(source: str, overrides: Sequence[str]) -> Recipe:
    """Load a recipe. A new run from the recipe of a trial or a stage is not part of that sweep or workflow."""
    if former := _of_an_earlier_release(source, overrides):
        return former
    recipe = load_recipe(source, overrides)
    try:
        _check_effects(recipe, source, overrides)
    except UsageError:
        if not RunFolder(storage_location(recipe.storage) / str(recipe.name)).exists():  # a run goes on as it began
            raise
    if not isinstance(written := read_recipe(source)[1].get("storage"), str):
        return recipe
    home = storage_location(written)
    if not _is_parent(home) or RunFolder(storage_location(recipe.storage) / str(recipe.name)).exists():
        return recipe

    given = parse_overrides(overrides)
    tree = recipe.model_dump(exclude_unset=True)
    for tag in (PARENT_TAG, CONDITION):
        if f"mlflow.tags.{tag}" not in given:
            tree.get("mlflow", {}).get("tags", {}).pop(tag, None)
    if "storage" not in given:
        log.info("This run is not part of %s, whose recipe it uses", home)
        while _is_parent(home):
            home = home.parent
        tree["storage"] = home.uri
    return validate(tree)


def _of_an_earlier_release(source: str, overrides: Sequence[str]) -> Recipe | None:
    """Return what the command meant up to version 0.2.0, if it names a run that began then."""
    if read_recipe(source, is_former=True) == read_recipe(source):  # a remote storage need not be asked
        return None
    with contextlib.suppress(UsageError):  # today's recipe decides what is a mistake
        recipe = load_recipe(source, overrides, is_former=True)
        folder = storage_location(recipe.storage) / str(recipe.name)
        if RunFolder(folder).exists() and has_former_defaults(folder):
            return recipe
    return None


def _check_effects(recipe: Recipe, source: str, overrides: Sequence[str]) -> None:
    """Check the overrides, and the keys that the file itself gives. A run's recipe names every key, used or not."""
    given = set(flatten(parse_overrides(overrides)))
    written = flatten(nest(read_yaml(source, SHIPPED, "recipe")[1]))
    is_a_runs = Path(source).name == RECIPE and "storage" in written
    # A recipe without epochs may say how those of --more are to be trained.
    if not is_a_runs and recipe.train.epochs and (own := written.keys() & idle_keys(recipe).keys()):
        before_overrides = validate(merge(read_recipe(source)[1], {"data.path": "-"}))
        given |= own & idle_keys(before_overrides).keys()
    check_given([(recipe, given)])


def _is_parent(folder: Location) -> bool:
    return any((folder / record_name(kind)).is_file() for kind in ("sweep", "workflow"))
