"""The tags that say which code made a run."""

import importlib.metadata
import json
import subprocess
from pathlib import Path

import couplformer
from pipelines.runtime.config.keys import as_text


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
