"""The tags that say where a run's checkpoints are, kept true as checkpoints are removed."""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

from data_prep.files import Location
from pipelines.runtime.config.keys import as_text
from pipelines.runtime.errors import brief
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tracking.client import database_file, find_run, open_client

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

LATEST = "checkpoint.latest"
KEPT = "checkpoint.kept"


def send_checkpoint_tags(client: "MlflowClient", run_id: str, run: RunFolder, sent: dict[str, str]) -> None:
    """Make the tags name the checkpoints that exist now. `sent` holds the tags that MLflow has, and is updated."""
    folders = [run.checkpoints.folder(step).uri for step in run.checkpoints.steps()]
    wanted = {LATEST: folders[-1], KEPT: as_text(folders)} if folders else {}
    for key in (LATEST, KEPT):
        if key in wanted and sent.get(key) != wanted[key]:
            client.set_tag(run_id, key, wanted[key])
            sent[key] = wanted[key]
        elif key not in wanted and key in sent:
            client.delete_tag(run_id, key)
            del sent[key]


def correct_checkpoint_tags(uri: str, folders: Iterable[Location], storage: Location) -> None:
    """Correct the tags of runs that may have lost checkpoints. A store that fails costs only a warning."""
    if (database := database_file(uri)) and not database.is_file():
        return
    try:
        client = open_client(uri)
        for run in map(RunFolder, folders):
            if found := find_run(client, run.record().get("mlflow_run_id")):
                tags = dict(found.data.tags)
                # A copy of a run may share the original's store, whose tags are still true.
                if tags.get("run_folder") == run.location.uri or (database and database.parent == storage):
                    send_checkpoint_tags(client, found.info.run_id, run, tags)
    except Exception as error:
        log.warning("MLflow may still name checkpoints that were removed: %s", brief(error))
