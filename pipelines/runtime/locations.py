"""Where a relative path leads. Outputs start from `output_folder`; inputs from the current folder, then from there."""

import os
from pathlib import Path

from data_prep.files import Location

STORAGE_VARIABLE = "COUPLFORMER_STORAGE"
ARTIFACTS = "mlartifacts"  # MLflow's files, in the storage beside the runs
RAYS_COPIES = "/runtime_resources/working_dir_files/"  # where Ray unpacks a job's --working-dir, and later deletes it


def output_folder() -> Path:
    """Return the current folder, or ~/couplformer if Ray is going to delete the current one."""
    if RAYS_COPIES in f"{Path.cwd()}/":
        return Path.home() / "couplformer"
    return Path.cwd()


def output_location(text: str) -> Location:
    """Resolve a path or a URI that a command writes to."""
    if "://" in text or os.path.isabs(text):
        return Location.of(text)
    return Location.of(output_folder() / os.path.expanduser(text))


def input_text(text: str) -> str:
    """Return `text`, unless it exists only as an output: a job can read what an earlier job wrote under that path."""
    if "://" in text or os.path.exists(text):
        return text
    output = output_location(text)
    return output.uri if output.path.exists() else text


def storage_location(text: str | None) -> Location:
    """Resolve the folder that holds the runs."""
    return output_location(text or os.environ.get(STORAGE_VARIABLE) or "runs")
