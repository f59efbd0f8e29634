"""MLflow's server, made to open on the training runs. Its own front page is for language models' traces."""

import json
import os
from pathlib import Path
from typing import Any

APP = "couplformer"
PAGE_VARIABLE = "_COUPLFORMER_FRONT_PAGE"
# The part of an address after # never reaches the server, so the browser has to make this choice.
SCRIPT = """<script>
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] ??= "true";  // its chat would cover the scores
if (location.hash.length <= 2) location.replace(%s);
</script>"""


def announce_app(folder: Path) -> None:
    """Let `mlflow server --app-name`, started in `folder`, find `create_app`. It looks only among entry points."""
    package = folder / "couplformer_ui-0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: couplformer-ui\nVersion: 0\n")
    (package / "entry_points.txt").write_text(f"[mlflow.app]\n{APP} = {__name__}:create_app\n")


def create_app() -> Any:
    """Return MLflow's usual application, with `SCRIPT` in its page."""
    import flask
    from mlflow.server import app as pages
    from mlflow.server.fastapi_app import app

    script = SCRIPT % json.dumps(os.environ[PAGE_VARIABLE])
    page = Path(pages.static_folder, "index.html").read_text("utf-8").replace("<head>", f"<head>{script}", 1)

    @pages.before_request
    def front_page() -> str | None:
        return page if flask.request.path == "/" else None

    return app
