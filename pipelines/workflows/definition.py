"""A workflow's file: its stages, their references to each other, and an order to run them in."""

import graphlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from couplformer.errors import nearest
from data_prep.files import Location
from pipelines.runtime.config.keys import flatten
from pipelines.runtime.config.loading import merge, validate
from pipelines.runtime.config.overrides import parse_overrides
from pipelines.runtime.config.recipe import Recipe, is_operational
from pipelines.runtime.config.yaml_files import SHIPPED, mapping, read_yaml
from pipelines.runtime.console.options import as_list
from pipelines.runtime.errors import UsageError
from pipelines.runtime.locations import storage_location
from pipelines.runtime.tracking.client import store_of

WORKFLOWS = SHIPPED / "workflows"
COMMON_KEYS = ("name", "storage", "mlflow", "ray")
FILE_KEYS = (*COMMON_KEYS, "about", "set", "stages")
KINDS = ("prepare", "train", "sweep", "evaluate", "analyze", "benchmark", "export", "report")
TRAINING_KINDS = ("train", "sweep")
WHOLE_WORKFLOW = ("name", "storage", "ray.address", "mlflow.uri", "mlflow.experiment")
# ${stage}, or ${sweep.best} or ${sweep.TRIAL}. A benchmark's modes may follow.
REFERENCE = re.compile(r"\$\{([^.}]*)(?:\.([^}]+))?\}(@[\w,-]+)?")
TAKES = {
    "data": "data",
    "data.path": "data",
    "model": "a model",
    "model.init": "a model",
    "distill.teacher": "a model",
    "models": "a model",
    "recipe": "a model",
}
GIVES = {"prepare": "data", "train": "a model", "sweep": "a model"}


@dataclass(frozen=True)
class Reference:
    stage: str
    part: str | None  # of a sweep: `best`, or a trial's name

    def __str__(self) -> str:
        return f"${{{self.stage}.{self.part}}}" if self.part else f"${{{self.stage}}}"


@dataclass(frozen=True)
class Stage:
    name: str
    kind: str
    settings: dict[str, Any]
    needs: tuple[str, ...]

    def references(self) -> Iterator[tuple[str, Reference]]:
        """Find the references to other stages, each with its key."""
        for key, value in self.settings.items():
            for one in as_list(value):
                if found := _reference_in(one):
                    yield key, Reference(found[1], found[2])

    @property
    def recipe_source(self) -> Reference | None:
        """The stage, or the trial, whose recipe this stage takes."""
        found = _reference_in(self.settings.get("recipe"))
        return Reference(found[1], found[2]) if found else None

    def resolved(self, output_of: Callable[[Reference], str]) -> dict[str, Any]:
        """Return the settings with each reference replaced by the output that it stands for."""

        def resolve(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(resolve, value))
            found = _reference_in(value)
            return output_of(Reference(found[1], found[2])) + (found[3] or "") if found else value

        return {key: resolve(value) for key, value in self.settings.items()}


@dataclass(frozen=True)
class Workflow:
    about: str
    common: Recipe  # its name, storage, `ray` and `mlflow` hold for the whole workflow
    stages: dict[str, Stage]  # each after those that it needs
    home: Path  # the file's folder
    shared_keys: frozenset[str] = frozenset()  # every training stage gets them, whether it needs them or not

    @property
    def folder(self) -> Location:
        return storage_location(self.common.storage) / str(self.common.name)

    @property
    def tracking_uri(self) -> str:
        return store_of(self.folder, "workflow", self.common.mlflow.uri)


def load_workflow(name_or_path: str, overrides: Sequence[str] = ()) -> Workflow:
    """Read a workflow. An override is `stages.NAME.key`, or a recipe key for every train and sweep stage."""
    stem, tree = read_yaml(name_or_path, WORKFLOWS, "workflow")
    if unknown := [str(key) for key in tree if key not in FILE_KEYS]:
        raise UsageError(f"{unknown[0]} is not a key of a workflow.{nearest(unknown[0], FILE_KEYS)}")
    written = {str(name): _settings(str(name), given) for name, given in mapping(tree.get("stages"), "stages").items()}
    if not written:
        raise UsageError("the workflow has no stages")

    top_level = flatten({key: tree[key] for key in COMMON_KEYS if key in tree})
    shared = {"name": stem} | flatten(mapping(tree.get("set"), "set")) | top_level
    for_all, for_one = _split_overrides(overrides, written)
    # The other keys are checked by the stages, against their own recipes.
    everywhere = {key: value for key, value in (shared | for_all).items() if key.partition(".")[0] in COMMON_KEYS}
    common = validate(merge({"data": {"path": "-"}}, everywhere))
    training = [name for name, settings in written.items() if settings["run"] in TRAINING_KINDS]
    if not training and (unused := _without(for_all, list(everywhere))):
        raise UsageError(f"{min(unused)} would be for train and sweep stages, and this workflow has none")
    if len(training) > 1 and common.mlflow.register:
        raise UsageError(f"several stages train, so set mlflow.register in one: stages.{training[-1]}.mlflow.register")

    for name in training:
        recipe = for_one.get(f"stages.{name}.recipe", written[name].get("recipe"))
        written[name] = _with_shared_keys(written[name], shared, for_all, inherits=bool(_reference_in(recipe)))
    for path, value in for_one.items():
        name, _, key = path.removeprefix("stages.").partition(".")
        if name not in written or key in ("", "run"):
            raise UsageError(f"{path} is not stages.NAME.key for one of {', '.join(written)}")
        written[name] |= _flat({key: value})

    stages = {name: _stage(name, written) for name in written}
    for stage in stages.values():
        _check_references(stage, stages)
    file = Path(name_or_path).expanduser()
    home = file.absolute().parent if file.is_file() else WORKFLOWS
    return Workflow(str(tree.get("about") or ""), common, _in_order(stages), home, frozenset(shared | for_all))


def _with_shared_keys(
    own: dict[str, Any], shared: dict[str, Any], overrides: dict[str, Any], inherits: bool
) -> dict[str, Any]:
    """Put a training stage's keys over the file's `set`, and the command's overrides over both.

    A recipe that the stage `inherits` has had them already. Given again, they could undo what a sweep has chosen.
    """
    if inherits:
        shared = {key: value for key, value in shared.items() if is_operational(key)}
        overrides = {key: value for key, value in overrides.items() if is_operational(key) or key in own}
    return _without(shared, WHOLE_WORKFLOW) | own | _without(overrides, WHOLE_WORKFLOW)


def _split_overrides(
    overrides: Sequence[str], written: dict[str, dict[str, Any]]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Separate the overrides for all stages from those for one, which have the form `stages.NAME.key`."""
    parsed = parse_overrides(overrides)
    for_one = {key: value for key, value in parsed.items() if key.startswith("stages.")}
    for_all = flatten(_without(parsed, list(for_one)))
    if "data.path" in for_all:
        for_one = {f"stages.{_only_source(written)}.source": for_all.pop("data.path")} | for_one
    return for_all, for_one


def _without(settings: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}


def _settings(name: str, given: Any) -> dict[str, Any]:
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", name, re.ASCII):
        raise UsageError(f"a stage's name has up to 64 letters, digits, - and _, unlike {name!r}")
    if not isinstance(given, dict) or given.get("run") not in KINDS:
        kind = given.get("run") if isinstance(given, dict) else None
        raise UsageError(f"stage {name}: `run` must be one of {', '.join(KINDS)}.{nearest(str(kind), KINDS)}")
    return _flat(given)


def _flat(given: dict[Any, Any]) -> dict[str, Any]:
    """Write a stage's keys with dots, as on the command line. A few values are mappings in their own right."""
    flat: dict[str, Any] = {}
    for key, value in given.items():
        if key == "sample" and isinstance(value, dict):
            flat |= {f"sample.{axis}": distribution for axis, distribution in value.items()}
        elif key == "conditions" and isinstance(value, dict) and given.get("run") == "sweep" and "sweep" not in given:
            for name, changes in value.items():  # a condition that changes nothing must not get lost
                flat |= flatten({f"conditions.{name}": changes}) or {f"conditions.{name}": {}}
        elif key in ("recipe", "asha") or str(key).startswith("sample."):
            flat[key] = value
        else:
            flat |= flatten({key: value})
    return flat


def _only_source(written: dict[str, dict[str, Any]]) -> str:
    """Name the prepare stage that `data.path=` changes. Changing the recipes would leave the rest on the old data."""
    names = [name for name, settings in written.items() if settings["run"] == "prepare"]
    if len(names) != 1:
        raise UsageError("data.path= needs a workflow with one prepare stage; here, use stages.NAME.key=...")
    return names[0]


def _stage(name: str, written: dict[str, dict[str, Any]]) -> Stage:
    settings = dict(written[name])
    kind = settings.pop("run")
    after = settings.pop("after", None)
    if fixed := [key for key in settings if key in WHOLE_WORKFLOW]:
        raise UsageError(f"stage {name}: {fixed[0]} holds for the whole workflow; set it at the top of the file")
    if after is None:
        after = [other for other in written if written[other]["run"] != "report"] if kind == "report" else []
    referred = [reference.stage for _, reference in Stage(name, kind, settings, ()).references()]
    needs = [*referred, *map(str, as_list(after))]
    return Stage(name, kind, settings, tuple(dict.fromkeys(needs)))


def _reference_in(value: Any) -> re.Match[str] | None:
    return REFERENCE.fullmatch(value) if isinstance(value, str) else None


def _check_references(stage: Stage, stages: dict[str, Stage]) -> None:
    for name in stage.needs:
        if name not in stages:
            raise UsageError(f"stage {stage.name}: there is no stage {name!r}.{nearest(name, stages)}")
    for key, reference in stage.references():
        takes = next((what for end, what in TAKES.items() if f".{key}".endswith(f".{end}")), "no stage's output")
        kind = stages[reference.stage].kind
        if GIVES.get(kind) != takes:
            raise UsageError(f"stage {stage.name}: {key} takes {takes}, and {reference.stage} is a {kind} stage")
        if kind == "sweep" and not reference.part:
            best = Reference(reference.stage, "best")
            raise UsageError(f"stage {stage.name}: write {best} or {Reference(reference.stage, 'TRIAL')}")
        if kind != "sweep" and reference.part:
            raise UsageError(f"stage {stage.name}: write {Reference(reference.stage, None)}")


def _in_order(stages: dict[str, Stage]) -> dict[str, Stage]:
    """Keep the file's order, except that a stage comes after those that it needs."""
    try:
        graphlib.TopologicalSorter({name: stage.needs for name, stage in stages.items()}).prepare()
    except graphlib.CycleError as error:
        raise UsageError(f"the stages need each other in a cycle: {' -> '.join(error.args[1])}") from None
    ordered: dict[str, Stage] = {}
    while len(ordered) < len(stages):
        stage = next(s for s in stages.values() if s.name not in ordered and ordered.keys() >= set(s.needs))
        ordered[stage.name] = stage
    return ordered
