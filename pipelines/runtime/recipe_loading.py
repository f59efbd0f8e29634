"""From a recipe's name or path, plus `key=value` overrides, to a checked `Recipe` with a run name."""

import copy
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from couplformer.models.factory import nearest
from pipelines.runtime.errors import UsageError
from pipelines.runtime.keys import flatten, is_operational
from pipelines.runtime.recipe import Recipe

SHIPPED = Path(__file__).parents[1] / "recipes"
TEXT_KEYS = (
    "name",
    "storage",
    "source",
    "data.path",
    "model.name",
    "model.init",
    "ray.address",
    "mlflow.uri",
    "mlflow.experiment",
)
NAME_LENGTH = 80
MAX_EXTENDS = 8


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and reads `3e-4` as a number, as YAML 1.2 does."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        if repeated := next((key for key in keys if keys.count(key) > 1), None):
            raise yaml.YAMLError(f"{repeated} is given twice")
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d.]+[eE][-+]?\d+$"), list("-+0123456789.")
)


def parse_yaml(text: str | bytes, where: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{where} is not valid YAML: {error}") from error


def read_yaml(name_or_path: str, shipped: Path, kind: str) -> tuple[str, dict[str, Any]]:
    """A file's stem and content. A file of the user's wins over a shipped one of the same name."""
    known = sorted(file.stem for file in shipped.glob("*.yaml"))
    file = Path(name_or_path).expanduser()
    if not file.is_file():
        if name_or_path not in known:
            raise UsageError(f"no {kind} {name_or_path!r}.{nearest(name_or_path, known)} Shipped: {', '.join(known)}")
        file = shipped / f"{name_or_path}.yaml"
    tree = parse_yaml(file.read_bytes(), file)
    if not isinstance(tree, dict):
        raise UsageError(f"{file} must hold keys and values")
    return file.stem, tree


def read_recipe(name_or_path: str, depth: int = MAX_EXTENDS) -> tuple[str, dict[str, Any]]:
    """A recipe's stem and its keys, laid over those of the recipe that it `extends`."""
    if not depth:
        raise UsageError(f"`extends` goes round in a circle at {name_or_path}")
    stem, tree = read_yaml(name_or_path, SHIPPED, "recipe")
    tree, file = overridden({}, tree), Path(name_or_path).expanduser()
    if "extends" not in tree:
        return stem, tree
    named = str(tree.pop("extends"))
    base = read_recipe(beside(file.parent, named) if file.is_file() else str(SHIPPED / f"{named}.yaml"), depth - 1)[1]
    base.pop("name", None)
    if "model.name" in flatten(tree):  # another model takes other arguments
        base.pop("model", None)
    return stem, overridden(base, tree)


def beside(folder: Path, name_or_path: str) -> str:
    """A file that another one names is looked for in that one's folder first."""
    return str(folder / name_or_path) if (folder / name_or_path).is_file() else name_or_path


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    parsed = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise UsageError(f"{override!r} is not of the form key=value")
        is_text = key.startswith("mlflow.tags.") or (_own_key(key) in TEXT_KEYS and text != "null")
        parsed[key] = text if is_text else parse_yaml(text, override)
    return parsed


def _own_key(key: str) -> str:
    return key.split(".", 2)[-1] if key.startswith("stages.") else key


def overridden(tree: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A copy of `tree` with dotted keys set. A mapping is merged into its section."""
    tree = copy.deepcopy(tree)
    for key, value in flatten(overrides).items():
        *sections, last = key.split(".", 2 if key.startswith("mlflow.tags.") else -1)
        branch = tree
        for section in sections:
            if branch.get(section) is None:
                branch[section] = {}
            if not isinstance(branch := branch[section], dict):
                raise UsageError(f"cannot set {key}: {section} is a value, not a section")
        branch[last] = value
    return tree


def changed(recipe: Recipe, changes: dict[str, Any]) -> Recipe:
    return validate(overridden(recipe.model_dump(), changes))


def load_recipe(name_or_path: str, overrides: Sequence[str] = ()) -> Recipe:
    (stem, tree), changes = read_recipe(name_or_path), flatten(parse_overrides(overrides))
    recipe = validate(overridden(tree, changes))
    if "name" in changes and recipe.name:
        return recipe
    before, after = _defaults() | flatten(tree), recipe.flat()
    changed = [key for key in changes if not is_operational(key) and before.get(key) != after.get(key)]
    return recipe.model_copy(update={"name": run_name(recipe.name or stem, {key: after.get(key) for key in changed})})


def _defaults() -> dict[str, Any]:
    return validate({"data": {"path": "-"}}).flat()


def run_name(base: str, varied: dict[str, Any]) -> str:
    """`base`, plus what was overridden. A digest keeps names apart where that had to be shortened."""
    exact = "".join(f"-{key}={_brief(value)}" for key, value in sorted(varied.items()))
    short = "".join(f"-{key}={_brief(value).rstrip('/').rsplit('/')[-1]}" for key, value in sorted(varied.items()))
    short = re.sub(r"[^\w.,=+-]", "_", short, flags=re.ASCII)[:NAME_LENGTH]
    digest = "" if short == exact else "-" + hashlib.sha256(exact.encode(errors="replace")).hexdigest()[:6]
    return base.lstrip(".") + short + digest


def _brief(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_brief, value))
    return value if isinstance(value, str) else json.dumps(value)


def validate(tree: dict[str, Any]) -> Recipe:
    try:
        return Recipe.model_validate({"data": {}} | tree)
    except ValidationError as error:
        raise UsageError(explain(error, Recipe)) from None


def explain(error: ValidationError, schema: type[BaseModel]) -> str:
    """One line per wrong key."""
    known = _keys(schema)
    reasons: dict[str, list[str]] = {}
    for problem in error.errors():
        path = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            given = problem["input"]
            for key in flatten(given, f"{path}.") if isinstance(given, dict) and given else [path]:
                reasons[key] = [f"{key} is not a known key.{_suggestion(key, known)}"]
            continue
        key = max((key for key in known if f"{path}.".startswith(f"{key}.")), key=len, default=path)
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
        if not path:
            reasons[key] = [reason]
        elif problem["type"] == "missing":
            reasons[key] = [f"{key} is required"]
        elif key in reasons:
            reasons[key].append(reason)
        else:
            reasons[key] = [f"{key}={problem['input']!r}: {reason}"]
    return "\n".join(", or ".join(dict.fromkeys(parts)) for parts in reasons.values())


def _suggestion(key: str, known: list[str]) -> str:
    section, _, last = key.rpartition(".")
    same_ending = [other for other in known if other.rsplit(".", 1)[-1] == last]
    siblings = [other.rsplit(".", 1)[-1] for other in known if other.rpartition(".")[0] == section]
    if same_ending:
        return nearest(key, same_ending) or f" Did you mean {same_ending[0]}?"
    if last == "learning_rate":  # no measure of spelling gets from this to `lr`
        return " Did you mean train.lr?"
    return nearest(last, siblings, f"{section}." if section else "") or nearest(key, known)


def _keys(schema: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in schema.model_fields.items():
        keys.append(prefix + name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            keys += _keys(field.annotation, f"{prefix}{name}.")
    return keys
