"""A sweep's file, typed. docs/guides/sweeps.md says what each key means."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator, model_validator

from couplformer_settings.keys import Settings
from data_prep.logins import take_login
from pipelines.runtime.config.keys import flatten
from pipelines.runtime.config.loading import read_recipe, run_name
from pipelines.runtime.config.messages import checked
from pipelines.runtime.config.overrides import parse_overrides
from pipelines.runtime.config.recipe import DEFAULT_TASK, is_operational
from pipelines.runtime.config.yaml_files import MAX_EXTENDS, SHIPPED, beside, mapping, read_yaml
from pipelines.runtime.errors import UsageError
from pipelines.runtime.storage.records import record_name
from pipelines.runtime.tasks.registry import task_named

SWEEPS = SHIPPED / "sweeps"
MAX_TRIALS = 10_000
RECORD = record_name("sweep")
SECTIONS = ("set", "grid", "sample", "conditions", "report")
# Keys that do not change what the trials compute, and so stay out of the sweep's name
PRESENTATION = ("max_concurrent", "gpus_per_trial", "report")

# Cache keys leave defaults out, so this stays the fields' default, and another task's metric is written in.
DEFAULT_METRIC = task_named(DEFAULT_TASK).main_metric


def _without_logins(values: list[Any]) -> list[Any]:
    """An axis's values go into names, tables and tags."""
    return [take_login(value) if isinstance(value, str) else value for value in values]


Values = Annotated[list[Any], Field(min_length=1), AfterValidator(_without_logins)]


class Distribution(Settings):
    uniform: tuple[float, float] | None = None
    loguniform: tuple[float, float] | None = None
    randint: tuple[int, int] | None = None
    choice: Values | None = None

    @property
    def bounds(self) -> tuple[float, float]:
        """The two ends of any distribution but `choice`."""
        return self.uniform or self.loguniform or self.randint or (0, 0)

    @model_validator(mode="after")
    def _exactly_one(self) -> "Distribution":
        low, high = self.bounds
        if len(self.model_dump(exclude_none=True)) != 1:
            raise ValueError("give exactly one of uniform, loguniform, randint and choice")
        if low > high or (self.loguniform and low <= 0):
            raise ValueError("the bounds must be [low, high], and above 0 for loguniform")
        return self


class Asha(Settings):
    metric: str = DEFAULT_METRIC
    mode: Literal["auto", "max", "min"] = "auto"
    grace_epochs: int = Field(default=1, ge=1)
    reduction_factor: float = Field(default=3, gt=1)


class PublishedFigure(Settings):
    """`value` holds for the trials that match `where`; or `values` maps each value of the key `by` to one."""

    metric: str
    where: dict[str, Any] = {}
    value: float | str | None = None
    by: str | None = None
    values: dict[Any, float] = {}


class Report(Settings):
    metrics: list[str] = Field(default=[DEFAULT_METRIC], min_length=1)
    curves: list[str] = []
    effects: list[str] = []
    published: list[PublishedFigure] = []
    source: str = ""
    differences: str = ""
    test: bool = True
    speed_batch_size: int = Field(default=8, ge=0, le=4096)


class Sweep(Settings):
    name: str
    recipe: dict[str, Any]
    set: dict[str, Any] = {}
    conditions: dict[str, dict[str, Any]] = {}
    grid: dict[str, Values] = {}
    sample: dict[str, Distribution] = {}
    samples: int = Field(default=8, ge=1)
    search: Literal["random", "optuna"] = "random"
    random_samples: int = Field(default=10, ge=1)  # with Optuna, those that come before its first proposal
    seeds: list[int] = Field(default=[0], min_length=1)
    folds: int | None = Field(default=None, ge=2, le=1000)
    asha: Asha | None = None
    max_concurrent: int | None = Field(default=None, ge=1)
    gpus_per_trial: float = Field(default=1, gt=0, le=1)
    report: Report = Report()

    @field_validator("samples", mode="before")
    @classmethod
    def _within_the_limit(cls, samples: Any) -> Any:
        if isinstance(samples, int | float) and samples > MAX_TRIALS:  # before pydantic, which cannot hold 1e20
            raise ValueError(f"the limit is {MAX_TRIALS:,} trials")
        return samples

    @property
    def metrics(self) -> list[str]:
        """The scores that every trial must report. The training loss is none, and can only be a curve."""
        curves = [name for name in self.report.curves if name != "loss"]
        return [*self.report.metrics, *curves, *([self.asha.metric] if self.asha else [])]


def load_sweep(name_or_path: str, overrides: Sequence[str] = (), is_former: bool = False) -> Sweep:
    """Read a sweep. An override is one of its own keys, or a recipe key, which then holds in every trial."""
    return sweep_with(name_or_path, parse_overrides(overrides), Path.cwd(), is_former)


def sweep_with(name_or_path: str | None, changes: dict[str, Any], folder: Path, is_former: bool = False) -> Sweep:
    """Read a sweep, apply the changes, and name it after them unless they name it.

    Without a file, the changes are the whole sweep. With `folds`, the file may be a recipe. With `is_former`, shipped
    files are read as version 0.2.0 had them.
    """
    tree: dict[str, Any]
    stem, tree = "sweep", {key: {} for key in SECTIONS}
    if name_or_path and "folds" in changes and _names_recipe(source := beside(folder, name_or_path)):
        stem, tree["recipe"] = read_recipe(source, is_former)
    elif name_or_path:
        stem, tree = _read(name_or_path, folder, is_former, MAX_EXTENDS)
    has_sample = bool(tree["sample"])  # an override may then remove its last axis
    for key, value in changes.items():
        _override(tree, key, value, is_former)
    if "samples" in tree and not (has_sample or tree["sample"]):
        raise UsageError("samples has no effect: it needs `sample`, with the keys to draw")
    if "random_samples" in changes and tree.get("search") != "optuna":
        raise UsageError("random_samples has no effect: it needs search=optuna")
    if "name" not in changes:
        varied = {k: v for k, v in changes.items() if not is_operational(k) and k.split(".")[0] not in PRESENTATION}
        varied.pop("seeds", None)  # more seeds extend the same sweep
        tree["name"] = run_name(str(tree.get("name", stem)), varied)
    recipe = tree.get("recipe")
    recipes_task = recipe.get("task", DEFAULT_TASK) if isinstance(recipe, dict) else DEFAULT_TASK
    main_metric = task_named(str(tree["set"].get("task", recipes_task))).main_metric
    tree["report"].setdefault("metrics", [main_metric])
    if isinstance(tree.get("asha"), dict):
        tree["asha"].setdefault("metric", main_metric)
    return checked(Sweep, tree)


def _names_recipe(source: str) -> bool:
    if Path(source).is_file():
        return not read_yaml(source, SWEEPS, "sweep")[1].keys() & {"recipe", *SECTIONS}
    return (SHIPPED / f"{source}.yaml").is_file()


def _read(name_or_path: str, folder: Path, is_former: bool, depth: int) -> tuple[str, dict[str, Any]]:
    """Read a sweep's stem and keys. Other files are looked for beside the one that names them."""
    if not depth:
        raise UsageError(f"`extends` goes round in a circle at {name_or_path}")
    source = beside(folder, name_or_path)
    stem, tree = read_yaml(source, SWEEPS, "sweep", is_former)
    folder = Path(source).parent if Path(source).is_file() else SWEEPS
    if isinstance(tree.get("recipe"), str):
        tree["recipe"] = read_recipe(beside(folder, tree["recipe"]), is_former)[1]
    for key in SECTIONS:
        tree[key] = mapping(tree.get(key), key)
    tree["set"] = flatten(tree["set"])
    tree["grid"] = flatten(tree["grid"])
    tree["conditions"] = {str(k): flatten(mapping(v, f"conditions.{k}")) for k, v in tree["conditions"].items()}
    if "extends" in tree:
        _, base = _read(str(tree.pop("extends")), folder, is_former, depth - 1)
        tree = _extend(base, tree)
    return stem, tree


def _extend(base: dict[str, Any], tree: dict[str, Any]) -> dict[str, Any]:
    """Merge a sweep into the one that it `extends`. What it says of a recipe key replaces what the base says."""
    base.pop("name", None)
    for key in (*tree["set"], *tree["grid"], *tree["sample"]):
        for section in ("set", "grid", "sample"):
            if key not in tree[section]:
                base[section].pop(key, None)
    merged = {section: base[section] | tree[section] for section in ("set", "grid", "sample", "report")}
    return base | tree | merged | {"conditions": tree["conditions"] or base["conditions"]}


def _pin(tree: dict[str, Any], changes: dict[str, Any]) -> None:
    """Give recipe keys one value in every trial. A key that was an axis stops being one."""
    for key, value in flatten(changes).items():
        if users := [name for name, condition in tree["conditions"].items() if key in condition]:
            raise UsageError(f"conditions differ in {key}; change one with conditions.{users[0]}.{key}=...")
        tree["set"][key] = value
        tree["grid"].pop(key, None)
        tree["sample"].pop(key, None)


def _override(tree: dict[str, Any], key: str, value: Any, is_former: bool) -> None:
    section, _, rest = key.partition(".")
    if key == "seed":
        tree["seeds"] = [value]
    elif key == "recipe":
        tree[key] = value if isinstance(value, dict) else read_recipe(str(value), is_former)[1]
    elif section not in Sweep.model_fields:
        _pin(tree, {key: value})
    elif section in ("set", "recipe"):
        _pin(tree, {rest or key: value})
    elif section == "conditions":
        name, _, rest = rest.partition(".")
        if not name or (not rest and value != {}):
            raise UsageError("a condition is changed one key at a time: conditions.NAME.key=value")
        tree[section][name] = tree[section].get(name, {}) | ({rest: value} if rest else {})
    elif rest:
        tree[section] = mapping(tree.get(section), section) | {rest: value}
        if section in ("grid", "sample"):
            tree["set"].pop(rest, None)
    else:
        tree[section] = mapping(value, section) if section in ("grid", "sample", "report") else value
