"""`pipelines.api`, and the example notebook that uses it."""

import json
import os

import nbformat
import numpy as np
import pytest
from making import ROOT, class_folders
from nbclient import NotebookClient

from pipelines import api


def test_each_function_returns_what_its_command_prints(finished_run, photos, shards, tmp_path, cli):
    def printed(*words):
        return json.loads(cli(*words, "--json")[1])

    assert api.prepare(photos, tmp_path / "set", resize=8) == printed("prepare", photos, "--out", "set", "--resize", 8)
    assert api.prepare(photos, dry_run=True) == printed("prepare", photos, "--dry-run")
    assert api.evaluate(finished_run, shards, split="all") == printed(
        "evaluate", finished_run, "--data", shards, "--split", "all"
    )
    assert api.predict(finished_run, photos, top=2) == printed("predict", finished_run, photos, "--top", 2)
    assert api.train(finished_run) == printed("train", finished_run)
    keys = {"data": {"path": shards, "image_size": (8, 16)}, "train.lr": np.float64(1e-5), "name": "007"}
    words = [f"data.path={shards}", "data.image_size=[8,16]", "train.lr=1e-5", "name=007"]
    assert api.train(keys=keys, dry_run=True) == printed("train", *words, "--dry-run")
    assert api.sweep("merges-small", {"seeds": range(2)}, dry_run=True) == printed(
        "sweep", "merges-small", "seeds=[0,1]", "--dry-run"
    )
    assert api.workflow("quickstart", dry_run=True) == printed("workflow", "quickstart", "--dry-run")


def test_a_mistake_raises_the_commands_message(finished_run, shards, cli):
    environment = dict(os.environ)
    with pytest.raises(api.UsageError, match="no option 'spilt'; there are .*split"):
        api.evaluate(finished_run, shards, spilt="val")
    with pytest.raises(api.UsageError, match="batch_size"):
        api.evaluate(finished_run, shards, batch_size=0)
    with pytest.raises(api.UsageError) as typo:
        api.train("quickstart", {"train.epoch": 1})
    with pytest.raises(api.DataError) as no_split:
        api.evaluate(finished_run, shards, split="val")
    assert dict(os.environ) == environment
    assert cli("train", "train.epoch=1")[2] == f"error: {typo.value}\n"
    assert cli("evaluate", finished_run, "--data", shards, "--split", "val")[2] == f"error: {no_split.value}\n"


BEFORE = """
import logging, os, signal, ray
ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20, log_to_driver=False)
mine = ray.put("mine")
logging.basicConfig(filename="mine.log", level=logging.WARNING)
def state():
    root = logging.getLogger()
    return list(root.handlers), root.level, dict(os.environ), signal.getsignal(signal.SIGTERM), os.getcwd()
before = state()
"""
AFTER = """
assert state() == before and ray.get(mine) == "mine"
logging.getLogger("mine").warning("still here")
assert "still here" in open("mine.log").read()
assert scores["top1"] > 90 and answer.label == photos[0].parent.name and embeddings.shape[0] == len(photos)
ray.shutdown()
"""


@pytest.mark.slow
@pytest.mark.e2e
def test_the_notebook_runs_and_leaves_its_own_ray_and_logging_alone(finished_run, tmp_path, monkeypatch):
    # As for a private cluster: only this file keeps Ray from asking cloud metadata addresses.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", "http:///no-dashboard")
    notebook = nbformat.read(ROOT / "examples/fine-tune.ipynb", as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(line.startswith(("!", "%")) for cell in code for line in cell.source.splitlines())
    [settings] = [cell for cell in code if "parameters" in cell.metadata.get("tags", ())]
    keys = {"model.init": str(finished_run), "train.epochs": 2, "ray.workers": 1}
    source = class_folders(tmp_path / "photos", per_class=16, seed=2)  # which the starting model has not seen
    settings.source += f"\nSOURCE = Path({str(source)!r})\nKEYS = {keys!r}"
    notebook.cells = [nbformat.v4.new_code_cell(BEFORE), *notebook.cells, nbformat.v4.new_code_cell(AFTER)]
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert (tmp_path / "mine.onnx").is_file()
