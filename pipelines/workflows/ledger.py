"""Which stages are done. A stage's folder is named for a key of its settings and inputs; `stages/` has its record."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from data_prep.files import Location
from pipelines.runtime.errors import UsageError, is_users_mistake
from pipelines.runtime.storage.records import read_record
from pipelines.workflows import command_stages, inputs, page, training_stages
from pipelines.workflows.definition import TRAINING_KINDS, Reference, Stage, Workflow
from pipelines.workflows.work import DoneStage, Value, Work

KEY_LENGTH = 8
SIMPLE_KINDS = {
    "prepare": command_stages.Prepare,
    "train": training_stages.Train,
    "evaluate": command_stages.Evaluate,
    "analyze": command_stages.Analyze,
    "benchmark": command_stages.Benchmark,
    "export": command_stages.Export,
}


@dataclass
class Entry:
    """A stage whose inputs are known."""

    stage: Stage
    work: Work
    file: Location
    record: dict[str, Any]  # `attempt` and `mlflow_run_id`; once done, also `value`, `extent` and `tracked`

    @property
    def folder(self) -> Location:
        """The stage's folder. Each attempt gets a new one, so nothing is overwritten."""
        name = self.file.name.removesuffix(".json")
        if self.record["attempt"] > 1:
            name += f"-{self.record['attempt']}"
        return self.file.parent.parent / name

    @property
    def is_cached(self) -> bool:
        is_done = "value" in self.record and self.record["extent"] == inputs.digest(self.work.extent())
        return is_done and self.work.is_complete(self.folder)

    def for_report(self) -> DoneStage:
        models = self.work.models if isinstance(self.work, command_stages.ModelCommand) else []
        conditions = self.work.conditions() if isinstance(self.work, command_stages.Evaluate) else None
        return DoneStage(self.stage.name, self.stage.kind, self.folder, self.record["value"], models, conditions)

    def update(self, **facts: Any) -> None:
        self.record |= facts
        self.file.write_json(self.record)

    def finish(self, value: Value) -> None:
        self.update(value=value, extent=inputs.digest(self.work.extent()), tracked=self.work.tracks_itself)


class Ledger:
    def __init__(self, workflow: Workflow, forced: Collection[str] = ()) -> None:
        self.workflow = workflow
        self.forced = forced
        # An interrupted command and its repeats count as one round, in which a stage is forced only once.
        self.round = (read_record(workflow.folder, "workflow") or {}).get("rounds", 0) + 1
        self.done: dict[str, Entry] = {}

    def is_ready(self, stage: Stage) -> bool:
        return self.done.keys() >= set(stage.needs)

    def work_of(self, stage: Stage) -> Work:
        """Fill in a stage's references. An output that does not exist yet is `PENDING`, so the rest can be checked."""
        settings = stage.resolved(self._output_of)
        if stage.kind in TRAINING_KINDS and (source := stage.recipe_source):
            settings["recipe"] = self._recipe_of(source)
        if stage.kind == "sweep":
            referred = (found for other in self.workflow.stages.values() for _, found in other.references())
            parts = {str(found.part) for found in referred if found.stage == stage.name}
            return training_stages.Sweep(settings, self.workflow, parts)
        if stage.kind == "report":
            entries = [self.done[name] for name in self.workflow.stages if name in stage.needs and name in self.done]
            return page.Report(settings, self.workflow, [entry.for_report() for entry in entries])
        return SIMPLE_KINDS[stage.kind](settings, self.workflow)

    def entry_of(self, stage: Stage, work: Work) -> Entry:
        """Find a stage's record by its key. A stage that is forced, or whose output is lost, gets a new attempt."""
        file = self._record_file(stage, work.identity())
        if not file.is_file() and (identity := work.former_identity()) and self._record_file(stage, identity).is_file():
            file = self._record_file(stage, identity)
        entry = Entry(stage, work, file, _upgraded(file.read_json(), stage) if file.is_file() else {"attempt": 1})
        is_forced = stage.name in self.forced and entry.record.get("forced_in") != self.round
        is_lost = "value" in entry.record and not (entry.folder / work.marker).is_file()
        if is_lost or (is_forced and entry.folder.children()):
            entry.record = {"attempt": entry.record["attempt"] + 1}
        if is_forced:
            entry.record["forced_in"] = self.round
        return entry

    def _record_file(self, stage: Stage, identity: Any) -> Location:
        key = inputs.digest([stage.kind, identity])[:KEY_LENGTH]
        return self.workflow.folder / "stages" / f"{stage.name}-{key}.json"

    def survey(self) -> tuple[dict[str, str], dict[str, Work]]:
        """Check every stage and take in the cached ones. Return each stage's state, and the work that is left."""
        states = {}
        left = {}
        problems = []
        for name, stage in self.workflow.stages.items():
            try:
                work = self.work_of(stage)
                entry = self.entry_of(stage, work) if self.is_ready(stage) else None
                if entry and entry.is_cached:
                    self.done[name] = entry
                    states[name] = "cached"
                    continue
                work.check()
                left[name] = work
                if entry is None:
                    states[name] = "waits"
                else:
                    states[name] = "started" if entry.folder.children() else "new"
            except Exception as error:
                if not is_users_mistake(error):
                    raise
                problems.append(f"stage {name}: {error}".replace(inputs.PENDING, ""))
        if problems:
            raise UsageError("\n".join(problems))
        return states, left

    def _recipe_of(self, reference: Reference) -> dict[str, Any]:
        if entry := self.done.get(reference.stage):
            return entry.work.recipe_of(entry.record["value"], reference.part)
        return self.work_of(self.workflow.stages[reference.stage]).recipe_of(None, reference.part)

    def _output_of(self, reference: Reference) -> str:
        if (entry := self.done.get(reference.stage)) is None:
            return f"{inputs.PENDING}{reference}"
        return entry.work.output(entry.folder, entry.record["value"], reference.part)


def _upgraded(record: dict[str, Any], stage: Stage) -> dict[str, Any]:
    """Complete the record of a sweep that version 0.1.0 ran, which named no best trial and scored none on test."""
    if stage.kind != "sweep" or "value" not in record:
        return record
    return record | {"value": {"best": None, "test": [], "speed": ""} | record["value"]}
