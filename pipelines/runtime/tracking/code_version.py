"""The tags that say which code made a run."""

import importlib.metadata
import json
import os
import subprocess
from pathlib import Path

import couplformer
from pipelines.runtime.config.keys import as_text

COMMIT = "COUPLFORMER_COMMIT"  # for a folder that has no `.git`, such as Ray's copy of a job's


def project_commit() -> str:
    """Name the commit of the folder that the command was given in, with `-dirty` after an edit, or return ""."""
    if COMMIT in os.environ:
        return os.environ[COMMIT]
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def code_version() -> dict[str, str]:
    """Find the release, and the commit if this is a checkout or was installed from one."""
    facts = {"code.version": couplformer.__version__}
    root = Path(couplformer.__file__).parents[1]
    try:
        if (root / ".git").exists():
            git = ["git", "-C", str(root)]
            commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True, stderr=subprocess.DEVNULL).strip()
            facts["code.modified"] = as_text(bool(subprocess.check_output([*git, "status", "--porcelain", "-uno"])))
        else:
            origin = importlib.metadata.distribution("couplformer").read_text("direct_url.json")
            commit = json.loads(origin or "{}")["vcs_info"]["commit_id"]
    except (OSError, KeyError, subprocess.CalledProcessError, importlib.metadata.PackageNotFoundError):
        return facts
    return facts | {"mlflow.source.git.commit": commit}
