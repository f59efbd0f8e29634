"""MLflow runs for the stages that have none of their own. The driver writes them, so SQLite has one machine."""

from typing import Any

from mlflow.entities import RunTag

from pipelines.runtime.errors import without_password
from pipelines.runtime.tracking.client import log_files, log_metrics, reattach, takes_images
from pipelines.runtime.tracking.parent_run import ParentRun
from pipelines.runtime.tracking.results import benchmark_metrics, show_on_training_runs
from pipelines.runtime.tracking.statuses import PARENT_TAG
from pipelines.workflows.ledger import Entry
from pipelines.workflows.page import without_images


class StageRuns:
    def __init__(self, uri: str, parent: ParentRun) -> None:
        self.uri = uri
        self.parent = parent
        self.client = parent.client

    def start(self, entry: Entry) -> None:
        if not entry.work.tracks_itself:
            with self.parent.if_mlflow_answers():
                self.client.update_run(self._attach(entry), status="RUNNING")

    def end(self, entry: Entry, error: str | None = None) -> None:
        if entry.work.tracks_itself:
            return
        with self.parent.if_mlflow_answers():
            run_id = self._attach(entry)
            if error:
                self.client.set_tag(run_id, "error", error[:1000])
                return self.client.set_terminated(run_id, "FAILED")
            value = entry.record["value"]
            log_metrics(self.client, run_id, _metrics(entry.stage.kind, value))
            self._log_files(entry, run_id)
            if entry.stage.kind == "benchmark":
                show_on_training_runs(self.client, run_id, value, entry.folder, entry.folder.parent.parent)
            self.client.set_terminated(run_id, "FINISHED")
            entry.update(tracked=True)

    def _attach(self, entry: Entry) -> str:
        known = entry.record.get("mlflow_run_id")
        run_id = reattach(self.client, known, self.parent.experiment, entry.folder.name)
        entry.update(mlflow_run_id=run_id)
        tags = {PARENT_TAG: self.parent.run_id, "stage": entry.stage.kind, "stage_folder": entry.folder.uri}
        tags |= {f"stage.{key}": without_password(str(value))[:1000] for key, value in entry.stage.settings.items()}
        self.client.log_batch(run_id, tags=[RunTag(key, value) for key, value in tags.items()])
        return run_id

    def _log_files(self, entry: Entry, run_id: str) -> None:
        names = [entry.work.marker] if entry.stage.kind == "prepare" else entry.folder.children()
        if entry.stage.kind != "report":
            return log_files(self.client, run_id, entry.folder, names)
        page = (entry.folder / entry.work.marker).read().decode()
        page = page if takes_images(self.uri) else without_images(page)
        for shown_in in (run_id, self.parent.run_id):
            log_files(self.client, shown_in, entry.folder, [name for name in names if name != entry.work.marker])
            self.client.log_text(shown_in, page, entry.work.marker)


def _metrics(kind: str, value: dict[str, Any]) -> dict[str, float]:
    if kind == "benchmark":
        return benchmark_metrics(value)
    if kind == "analyze":  # in the order of its models
        value = {f"{key}/{n}": one for n, row in enumerate(value["models"], 1) for key, one in row.items()}
    if kind == "prepare":
        value = {f"images/{split}": count for split, count in value["splits"].items()} | {"skipped": value["skipped"]}
    return {key: float(one) for key, one in value.items() if type(one) in (int, float)}
