"""From a recipe's name or path, plus `key=value` overrides, to a checked `Recipe` with a run name."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from couplformer_settings.keys import DETECTION, SEGMENTATION, names_code
from data_prep.logins import take_login
from pipelines.runtime.config.keys import flatten
from pipelines.runtime.config.messages import checked
from pipelines.runtime.config.overrides import nest, parse_overrides
from pipelines.runtime.config.recipe import DEFAULTS, Recipe, is_operational
from pipelines.runtime.config.yaml_files import MAX_EXTENDS, SHIPPED, beside, read_yaml
from pipelines.runtime.errors import UsageError

NAME_LENGTH = 80
FOR_ANY_MODEL = ("name", "init", "in_chans")
# Couplformer's arguments that an earlier release did not have, with the values that its runs had in effect.
LATER_ARGUMENTS = {"offset_bias": 0, "value_conv": 0, "attention_init": "small"}
FORMERLY_ON = ("augment.crop", "augment.flip")  # by default, up to version 0.2.0


def read_recipe(name_or_path: str, is_former: bool = False, depth: int = MAX_EXTENDS) -> tuple[str, dict[str, Any]]:
    """Read a recipe's stem and its keys, merged into those of the recipe that it `extends`."""
    if not depth:
        raise UsageError(f"`extends` goes round in a circle at {name_or_path}")
    stem, tree = read_yaml(name_or_path, SHIPPED, "recipe", is_former)
    tree = _upgraded(nest(tree))
    if "extends" not in tree:
        return stem, tree
    named = str(tree.pop("extends"))
    file = Path(name_or_path).expanduser()
    source = beside(file.parent, named) if file.is_file() else str(SHIPPED / f"{named}.yaml")
    _, base = read_recipe(source, is_former, depth - 1)
    base.pop("name", None)
    return stem, merge(base, tree)


def stored_recipe(tree: dict[str, Any]) -> dict[str, Any]:
    """Bring a run's `recipe.yaml` up to date. It names every argument of its model; other keys have their defaults."""
    if str(flatten(tree).get("model.name")).startswith("couplformer_"):
        tree = tree | {"model": LATER_ARGUMENTS | tree["model"]}
    return _upgraded(tree)


def _upgraded(tree: dict[str, Any]) -> dict[str, Any]:
    """Reword what any recipe file of an earlier release may say."""
    keys = flatten(tree)
    is_an_old_runs = keys.keys() >= {"data.loader_workers", "data.cache_gb", "storage"} and "data.folds" not in keys
    if is_an_old_runs and keys.get("data.holdout") == 0:  # which left the data's own hold-out in place
        tree = nest(tree, {"data.holdout": None})
    if keys.get("train.backend") == "native":
        tree = nest(tree, {"train.backend": "auto"})
    if keys.get("task") in (DETECTION, SEGMENTATION) and keys.get("augment.crop") is True:  # a default without effect
        tree = nest(tree, {"augment.crop": False})
    return tree


def merge(tree: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Apply `changes` to a recipe's keys. This is the one rule for `extends`, overrides, sweeps and stages.

    A changed key replaces the old value, and a section keeps its other keys. A model of another family takes other
    arguments, so naming one drops the old model's. Naming weights to start from drops a recipe's `mean` merge: they
    would fit it, but have learned for their own.
    """
    tree = nest(tree)
    model = tree.get("model")
    given = flatten(changes)
    if given.get("model.init") and isinstance(model, dict) and not model.get("init") and model.get("merge") == "mean":
        del model["merge"]
    family = _family(given.get("model.name"))
    if isinstance(model, dict) and "name" in model and family and family != _family(model["name"]):
        tree["model"] = {key: value for key, value in model.items() if key in FOR_ANY_MODEL}
    return nest(tree, changes)


def changed(recipe: Recipe, changes: dict[str, Any]) -> Recipe:
    """Return a checked copy of `recipe`, merged with `changes`."""
    return validate(merge(recipe.model_dump(exclude_unset=True), changes))


def load_recipe(name_or_path: str, overrides: Sequence[str] = (), is_former: bool = False) -> Recipe:
    """Read a recipe, apply the overrides, and name the run after them unless they name it."""
    stem, tree = read_recipe(name_or_path, is_former)
    changes = flatten(parse_overrides(overrides))
    recipe = validate(merge(tree, changes))
    check_attention_keys(recipe, changes)
    if "name" in changes and recipe.name:
        return recipe
    before = DEFAULTS | dict.fromkeys(FORMERLY_ON) | flatten(tree)  # stored runs are named after either value
    after = recipe.flat()
    varied = {key: after.get(key) for key in changes if not is_operational(key) and before.get(key) != after.get(key)}
    return recipe.model_copy(update={"name": run_name(recipe.name or stem, varied)})


def check_attention_keys(recipe: Recipe, changes: dict[str, Any]) -> None:
    """Refuse a change to coupled attention where the user's own replaces it. A recipe may have such keys for itself."""
    idle = changes.keys() & {"model.merge", "model.scale"}
    if idle and names_code(recipe.model.arguments.get("attention")):
        passed_on = min(idle).replace("model.", "model.attention.")
        raise UsageError(f"{min(idle)} applies to coupled attention; to give it to your own, write {passed_on}")


def _family(name: Any) -> str | None:
    """Return a model's family: `resnet` for resnet18 and resnet50.a1_in1k. A user's model is one of its own."""
    if names_code(name):
        return name
    return re.split(r"[^a-z]", str(name))[0] if name else None


def run_name(base: str, varied: dict[str, Any]) -> str:
    """Append the overridden keys to `base`. A digest keeps names apart where they had to be shortened."""
    exact = "".join(f"-{key}={_brief(value)}" for key, value in sorted(varied.items()))
    short = "".join(f"-{key}={_brief(value).rsplit('/')[-1]}" for key, value in sorted(varied.items()))
    short = re.sub(r"[^\w.,=+-]", "_", short, flags=re.ASCII)[:NAME_LENGTH]
    digest = "" if short == exact else "-" + hashlib.sha256(exact.encode(errors="replace")).hexdigest()[:6]
    return base.lstrip(".") + short + digest


def _brief(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_brief, value))
    # `photos`, `photos/` and `./photos` are the same run.
    return take_login(value).removeprefix("./").rstrip("/") if isinstance(value, str) else json.dumps(value)


def validate(tree: dict[str, Any]) -> Recipe:
    return checked(Recipe, {"data": {}} | tree)
