"""`<storage>/<name>/`: everything that one run stores. docs/formats.md lists the files."""

import hashlib
import logging
import re
from typing import Any

import yaml

from data_prep.files import Location
from pipelines.runtime.errors import UsageError, without_password
from pipelines.runtime.recipe import Recipe, differences
from pipelines.runtime.recipe_loading import parse_yaml, validate
from pipelines.runtime.records import KINDS, check_is_free_for, read_record

log = logging.getLogger(__name__)

RECORD = "run.json"
STATE = "state.safetensors"
MARKER = "sha256"


class RunFolder:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.model = location / "model"
        self.stop_request = location / "stop"  # while this file exists, the run ends early at its next report
        self.save_request = location / "save"  # the run saves a checkpoint after its next step, and removes this
        self.starting_weights = location / "init.safetensors"  # from `model.init`, until the run has finished
        self.checkpoints = Checkpoints(location / "checkpoints")

    def exists(self) -> bool:
        return (self.location / RECORD).is_file()

    def record(self) -> dict[str, Any]:
        return read_record(self.location, "run") or {}

    def is_done(self) -> bool:
        """Finished, and all of it is in MLflow."""
        return self.result() is not None and bool(self.record().get("tracked"))

    def update_record(self, **facts: Any) -> None:
        (self.location / RECORD).write_json(self.record() | facts)

    def recipe(self) -> Recipe:
        file = self.location / "recipe.yaml"
        return validate(parse_yaml(file.read(), file))

    def check_matches(self, recipe: Recipe, fingerprint: str) -> None:
        """Refuse to use this folder for anything but the run that it holds."""
        if not self.exists():
            return check_is_free_for(self.location, "run")
        was = self.record()["data_fingerprint"]
        changes = differences(self.recipe(), recipe)
        changes.pop("data.path", None)  # the same data may have moved
        if was != fingerprint:
            changes = {"the data's fingerprint": (was, fingerprint)} | changes
        if changes:
            lines = "".join(f"\n  {key}: {old} -> {new}" for key, (old, new) in changes.items())
            raise UsageError(f"{self.location} holds a run with other settings:{lines}\nGive this one another name=.")

    def start(self, recipe: Recipe, fingerprint: str) -> None:
        tree = recipe.model_dump(mode="json")
        if recipe.mlflow.uri and without_password(recipe.mlflow.uri) != recipe.mlflow.uri:
            tree["mlflow"]["uri"] = None  # a password is not stored
        text = yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
        (self.location / "recipe.yaml").write(text.encode())
        if not self.exists():
            (self.location / RECORD).write_json({"format_version": KINDS["run"], "data_fingerprint": fingerprint})

    def result(self) -> dict[str, Any] | None:
        file = self.location / "result.json"
        return file.read_json() if file.is_file() else None

    def write_result(self, result: dict[str, Any]) -> None:
        (self.location / "result.json").write_json(result)


class DamagedCheckpointError(UsageError):
    pass


class Checkpoints:
    """Object stores cannot rename, so a checkpoint counts once its checksum has been written beside it."""

    def __init__(self, location: Location) -> None:
        self.location = location

    def folder(self, step: int) -> Location:
        return self.location / f"step-{step:09d}"

    def _all_steps(self) -> list[int]:
        return [int(name[5:]) for name in self.location.children() if re.fullmatch(r"step-\d+", name)]

    def steps(self) -> list[int]:
        return [step for step in self._all_steps() if (self.folder(step) / MARKER).is_file()]

    def save(self, step: int, state: bytes, keep: int) -> None:
        (self.folder(step) / MARKER).remove()
        (self.folder(step) / STATE).write(state)
        (self.folder(step) / MARKER).write(hashlib.sha256(state).hexdigest().encode())
        kept = [earlier for earlier in self.steps() if earlier <= step][-keep:]
        for other in set(self._all_steps()) - set(kept):
            (self.folder(other) / MARKER).remove()
            self.folder(other).remove()

    def read(self, step: int) -> bytes:
        try:
            expected, state = (self.folder(step) / MARKER).read(), (self.folder(step) / STATE).read()
        except FileNotFoundError:
            raise DamagedCheckpointError(f"checkpoint {self.folder(step)} is incomplete") from None
        if hashlib.sha256(state).hexdigest().encode() != expected:
            raise DamagedCheckpointError(f"checkpoint {self.folder(step)} fails its checksum")
        return state

    def newest_good(self) -> int:
        """The step to continue from; 0 if there is none."""
        for step in reversed(steps := self._all_steps()):
            try:
                self.read(step)
                return step
            except DamagedCheckpointError as error:
                log.warning("%s; falling back to %s", error, "the start" if step == steps[0] else "the one before it")
        return 0
