"""The folders under `storage`. Each holds a record, `<kind>.json`, that says what it is and in which format."""

from collections.abc import Iterator
from typing import Any

from data_prep.files import Location
from pipelines.runtime.config.yaml_files import parse_yaml
from pipelines.runtime.errors import UsageError
from pipelines.runtime.locations import ARTIFACTS

KINDS = {"run": 1, "sweep": 1, "workflow": 1}  # with their format versions
LEASE = "lease.json"
RECIPE = "recipe.yaml"
RESULT = "result.json"
CHECKPOINTS = "checkpoints"
SAFE_DEFAULTS = "safe_defaults"  # in the record of a run, a sweep or a workflow that began after version 0.2.0


def record_name(kind: str) -> str:
    return f"{kind}.json"


def read_record(folder: Location, kind: str) -> dict[str, Any] | None:
    try:
        record = (folder / record_name(kind)).read_json()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if (version := record.get("format_version")) != KINDS[kind]:
        raise UsageError(f"{folder} has {kind} format {version}; this version reads {KINDS[kind]}")
    return record


def has_former_defaults(folder: Location) -> bool:
    """Tell whether the folder keeps the defaults and the recipes of 0.2.0, also for any new runs in it."""
    record = next(filter(None, (read_record(folder, kind) for kind in KINDS)), None)
    if not record:
        return False
    return not record.get(SAFE_DEFAULTS)


def run_status(result: dict[str, Any] | None) -> str:
    """Say how a run ended, from its `result.json`."""
    if not result:
        return "unfinished"
    return "stopped early" if result["stopped_early"] else "finished"


def check_is_free_for(folder: Location, kind: str) -> None:
    """Refuse a folder that holds anything but a run, a sweep or a workflow, as `kind` says."""
    if read_record(folder, kind) is not None:
        return
    others = {name for name in folder.children() if name[0] != "."} - {LEASE}
    if others and not (kind == "run" and others == {RECIPE} and _has_its_own_recipe(folder)):
        raise UsageError(f"{folder} holds files that are not a {kind}; add name=NEW_NAME to the command")


def _has_its_own_recipe(folder: Location) -> bool:
    """Tell the recipe that a run writes just before its record from one that a user keeps in the folder."""
    tree = parse_yaml((folder / RECIPE).read(), folder / RECIPE)
    return isinstance(tree, dict) and (tree.get("storage"), tree.get("name")) == (folder.parent.uri, folder.name)


def folders_under(folder: Location) -> Iterator[tuple[str, Location]]:
    """Find the runs, sweeps and workflows in `folder` and in each other, with their kinds."""
    for name in folder.children():
        child = folder / name
        if name[0] == "." or name == ARTIFACTS or child.is_file():
            continue
        if kind := next((kind for kind in KINDS if (child / record_name(kind)).is_file()), None):
            yield kind, child
            if kind != "run":
                yield from folders_under(child)


def runs_under(folder: Location) -> Iterator[Location]:
    return (run for kind, run in folders_under(folder) if kind == "run")
