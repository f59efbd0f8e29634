"""MLflow stores absolute paths. After a storage is moved or copied, they are pointed at the files that came along."""

import contextlib
import sqlite3
from pathlib import Path

from pipelines.runtime.records import ARTIFACTS

COLUMNS = {"experiments": "artifact_location", "runs": "artifact_uri", "logged_models": "artifact_location"}


def follow_a_move(database: Path) -> None:
    if not (folder := database.with_name(ARTIFACTS)).is_dir():
        return
    with contextlib.closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        query = "SELECT DISTINCT artifact_location AS place FROM experiments WHERE place LIKE ? AND place != ?"
        for (old,) in connection.execute(query, [f"file://%/{ARTIFACTS}", folder.as_uri()]).fetchall():
            runs = connection.execute("SELECT run_uuid FROM runs WHERE instr(artifact_uri, ?) = 1", [f"{old}/"])
            if not any((folder / run_id).is_dir() for (run_id,) in runs.fetchall()):
                continue  # a user's own experiment, whose files are elsewhere
            for table, column in COLUMNS.items():
                connection.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", [old, folder.as_uri()])
