"""`<storage>/<name>/`: everything that one run stores. docs/reference/formats.md lists the files."""

import contextlib
import logging
import os
import shlex
import time
from collections.abc import Callable, Iterable
from typing import Any, Literal

from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.holdout import STRATIFIED, Draw
from pipelines.runtime.config.loading import stored_recipe, validate
from pipelines.runtime.config.recipe import Recipe, differences
from pipelines.runtime.config.yaml_files import as_yaml, parse_yaml
from pipelines.runtime.errors import UsageError, without_password
from pipelines.runtime.storage import journal, lease
from pipelines.runtime.storage.checkpoints import Checkpoints
from pipelines.runtime.storage.prepared_sources import copy_with, source_of
from pipelines.runtime.storage.records import (
    CHECKPOINTS,
    KINDS,
    RECIPE,
    RESULT,
    check_is_free_for,
    read_record,
    record_name,
)

log = logging.getLogger(__name__)

RECORD = record_name("run")
SAVE_PATIENCE_SECONDS = 120
OwnRange = Literal["own"]
OWN_RANGE: OwnRange = "own"  # as a pixel range: that of the files' type, such as 0 to 65535


class RunFolder:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.model = location / "model"
        self.last_model = location / "last"  # with train.keep_best, when `model` is the best one
        self.review = location / "review"
        self.stop_request = location / "stop"  # while this file exists, the run ends early at its next report
        self.save_request = location / "save"  # the run saves a checkpoint after its next step, and removes this
        self.starting_weights = location / "init.safetensors"  # from `model.init`, until the run has finished
        self.origin = location / "init.json"  # what `model.init` was
        self.teacher = location / "teacher"  # a copy of `distill.teacher`; its weights go when the run has finished
        self.micro_batch = location / "micro_batch.json"  # what `train.micro_batch_size=auto` found
        self.code = location / "code"  # the user's modules that the run imports
        self.checkpoints = Checkpoints(location / CHECKPOINTS)

    def exists(self) -> bool:
        return (self.location / RECORD).is_file()

    def record(self) -> dict[str, Any]:
        stored = read_record(self.location, "run")
        return _upgraded(stored) if stored else {}

    def is_done(self) -> bool:
        """Tell whether the run has finished, and all of it is in MLflow."""
        return self.result() is not None and bool(self.record().get("tracked"))

    def update_record(self, **facts: Any) -> None:
        (self.location / RECORD).write_json(self.record() | facts)

    def recipe(self) -> Recipe:
        file = self.location / RECIPE
        return validate(stored_recipe(parse_yaml(file.read(), file)))

    def draw(self) -> Draw | None:
        """Name the rule of a started run's hold-out. It stays the same even if the run's source is prepared again."""
        return self.record()["draw"] if self.exists() else None

    def source(self) -> str:
        """Name the data as the user has it: not as a prepared copy, and if possible not relative to some folder."""
        recorded = self.record().get("source")
        if recorded and (not recorded.startswith("/") or os.path.exists(recorded)):
            return recorded
        path = self.recipe().data.path
        return source_of(Location.of(path)) or path

    def check_matches(self, recipe: Recipe, fingerprint: str) -> None:
        """Refuse to use this folder for anything but the run that it holds."""
        if not self.exists():
            return check_is_free_for(self.location, "run")
        was = self.record()["data_fingerprint"]
        changes = differences(self.recipe(), recipe)
        paths = changes.pop("data.path", None)  # the same data may have moved
        if "model.init" in changes and self._started_from(recipe.model.init):
            del changes["model.init"]
        if was != fingerprint:
            changes = {"the data's fingerprint": (was, fingerprint)} | changes
        if changes:
            lines = "".join(f"\n  {key}: {old} -> {new}" for key, (old, new) in changes.items())
            ways = self._ways_on(changes, None if was == fingerprint else was, paths and paths[1])
            ways.append("Add name=NEW_NAME to start another.")
            raise UsageError(f"{self.location} holds a run with other settings:{lines}\n" + "\n".join(ways))

    def edited_files(self, digests: dict[str, str]) -> list[str]:
        """List the user's files that differ from those that the run has trained with. Until then, any will do."""
        ran = self.record().get("code", digests)
        edited = sorted(path for path in ran | digests if ran.get(path) != digests.get(path))
        return edited if edited and (self.result() is not None or self.checkpoints.steps()) else []

    def check_code(self, digests: dict[str, str]) -> None:
        if edited := self.edited_files(digests):
            folder = shlex.quote(self.code.uri if self.code.is_local else "A_COPY_OF_IT")
            raise UsageError(
                f"{self.location} was trained with another version of {', '.join(edited)}, which is in {self.code}.\n"
                f"Add name=NEW_NAME to train with the new one. To go on with the old one, set PYTHONPATH={folder}."
            )

    def keep_code(self, code: dict[str, str], digests: dict[str, str]) -> None:
        if code and self.record().get("code") != digests:
            self.code.remove()
            for path, source in code.items():
                (self.code / path).write(source.encode())
            self.update_record(code=digests)

    def _ways_on(self, changes: dict[str, Any], old_data: str | None, new_path: str | None) -> list[str]:
        """Suggest the command that the user may have meant. `old_data` is the fingerprint of data that has changed."""
        command = f"couplformer train {shlex.quote(self.location.uri)}"
        if self.result() is not None and old_data:
            elsewhere = f" {shlex.quote(f'data.path={new_path}')}" if new_path else ""
            return [f"To train its model further, on the data as it is now: {command} --more EPOCHS{elsewhere}"]
        if self.result() is not None and changes.keys() & {"train.epochs", "train.max_steps"}:
            return [f"To train its model further: {command} --more EPOCHS"]
        if old_data and (copy := copy_with(old_data, self.location.parent)):
            words = shlex.join([f"name={self.location.name}", f"data.path={copy.uri}"])
            return [f"To finish it on the prepared copy of the data as it was: {command} {words}"]
        return []

    def _started_from(self, model: str | None) -> bool:
        """Tell whether `model` is the one that this run started from, wherever it lies now."""
        if not model or not self.origin.is_file():
            return False
        from pipelines.runtime.storage.model_folders import model_fingerprint  # late, since it imports PyTorch

        return self.origin.read_json()["fingerprint"] == model_fingerprint(model)

    def start(self, recipe: Recipe, fingerprint: str, **reading: object) -> None:
        """Write the recipe, and at first the record. `reading` says how the data was read."""
        tree = recipe.model_dump(mode="json")
        if recipe.mlflow.uri and without_password(recipe.mlflow.uri) != recipe.mlflow.uri:
            tree["mlflow"]["uri"] = None  # a password is not stored
        (self.location / RECIPE).write(as_yaml(tree))
        if not self.exists():
            record = {"format_version": KINDS["run"], "data_fingerprint": fingerprint, **reading}
            (self.location / RECORD).write_json(record)
        elif self.record().get("source", reading.get("source")) != reading.get("source"):  # it has moved
            self.update_record(source=reading["source"])

    def result(self) -> dict[str, Any] | None:
        file = self.location / RESULT
        return file.read_json() if file.is_file() else None

    def write_result(self, result: dict[str, Any]) -> None:
        (self.location / RESULT).write_json(result)


def _upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """Complete a `run.json` of version 0.1.0, which had only one way to read data, and so recorded none."""
    return {"draw": STRATIFIED, "pixel_range": OWN_RANGE} | record


def save_now(runs: Iterable[RunFolder], is_running: Callable[[], bool] = lambda: True) -> None:
    """Ask the runs that are taking steps for a checkpoint, and wait for them or for a second interrupt."""
    with contextlib.suppress(KeyboardInterrupt, OSError, DataError):
        waiting = [run for run in runs if is_running() and _is_taking_steps(run)]
        if waiting:
            log.info("Saving a checkpoint first; interrupt again to stop at once")
        for run in waiting:
            run.save_request.write(b"", durable=False)
        deadline = time.monotonic() + SAVE_PATIENCE_SECONDS
        while waiting and is_running() and time.monotonic() < deadline:
            time.sleep(0.2)
            waiting = [run for run in waiting if run.save_request.is_file() and lease.holder(run.location)]


def _is_taking_steps(run: RunFolder) -> bool:
    """Tell whether a live run has begun to train. One that is still waiting for its workers has nothing to save."""
    holder = lease.holder(run.location)
    return holder is not None and run.result() is None and journal.last_time(run.location) > holder["taken"]
