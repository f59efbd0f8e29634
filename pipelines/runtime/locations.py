"""Where outputs go."""

import os
from pathlib import Path

from data_prep.files import Location

STORAGE_VARIABLE = "COUPLFORMER_STORAGE"
ARTIFACTS = "mlartifacts"  # MLflow's files, in the storage beside the runs


def in_rays_temporary_copy() -> bool:
    return "/runtime_resources/working_dir_files/" in f"{Path.cwd()}/"


def output_location(text: str) -> Location:
    """Ray deletes its copy of a job's folder, so there a relative path means one under ~/couplformer."""
    if in_rays_temporary_copy() and "://" not in text:
        return Location.of(Path.home() / "couplformer" / os.path.expanduser(text))
    return Location.of(text)


def input_text(text: str) -> str:
    """`text`, or where an earlier job's relative output of that name went."""
    if "://" not in text and not os.path.exists(text) and (moved := output_location(text)).path.exists():
        return moved.uri
    return text


def storage_location(text: str | None) -> Location:
    return output_location(text or os.environ.get(STORAGE_VARIABLE) or "runs")
