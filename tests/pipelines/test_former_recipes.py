"""Our recipes change. What began with one of version 0.2.0 goes on with it, and what users add to one still works."""

import shutil

import pytest
import yaml
from making import ROOT
from release_sample import CLASSIFIER, KEPT

from data_prep.files import Location
from pipelines.runtime.errors import UsageError
from pipelines.runtime.training.init_model import inherited
from pipelines.workflows.definition import load_workflow
from pipelines.workflows.ledger import Ledger

STORED = ROOT / "tests/fixtures/0.2.0"
# Each stage, and the key that version 0.2.0 gave it
STAGES = {
    "5d9de406": {"run": "train", "recipe": "quickstart"},
    "578ccbe4": {"run": "train", "recipe": "cifar10-small"},
    "7d9bfe75": {"run": "train", "recipe": "cifar10-long"},
    "f229106c": {"run": "train", "recipe": "cifar10-best"},
    "f7660075": {"run": "train", "recipe": "cifar10-best-resnet"},
    "d16bcc14": {"run": "train", "recipe": "coco-small"},
    "78c577e5": {"run": "train", "recipe": "finetune-coupled"},
    "ddaa8719": {"run": "train", "recipe": "segment"},
    "46448b3c": {"run": "sweep", "recipe": "cifar10-fast", "grid.train.lr": [0.1, 0.2]},
    "f6703674": {"run": "sweep", "sweep": "fast-ablation"},
}


def test_a_run_is_found_again_with_the_recipe_that_it_began_with(cli, tmp_path):
    shutil.copytree(STORED / "runs/run", tmp_path / "runs/run")
    words = ["train", "cifar10-fast", *CLASSIFIER[1:], *KEPT, f"data.path={STORED / 'shards'}", "name=run"]
    words += ["model.stem=patch", "augment.crop=false", "augment.flip=false", "train.warmup_epochs=1"]
    words += ["model.local=false", "augment.label_smoothing=0", "augment.crop_padding=4", "train.optimizer=adamw"]
    words += ["train.schedule=cosine", "train.eval_every=1"]
    status, _, error = cli(*words)
    assert status == 0 and "already finished" in error
    status, _, error = cli(*words, "model.merge=mean")
    assert status == 2 and "model.merge: pool -> mean" in error


def test_a_workflows_stages_keep_their_keys(tmp_path):
    tree = {"storage": str(tmp_path), "set": {"data.path": str(STORED / "shards")}, "stages": STAGES}
    (file := tmp_path / "flow.yaml").write_text(yaml.safe_dump(tree))
    ledger = Ledger(load_workflow(str(file)))
    (ledger.workflow.folder / "workflow.json").write_json({"format_version": 1})
    found = [ledger.entry_of(stage, ledger.work_of(stage)).folder.name for stage in ledger.workflow.stages.values()]
    assert sorted(found) == sorted(f"{key}-{key}" for key in STAGES)


@pytest.mark.parametrize(("record", "merge"), [({}, None), ({"safe_defaults": True}, "mean")])
def test_a_sweeps_trials_have_the_recipe_that_it_began_with(cli, tmp_path, monkeypatch, record, merge):
    (tmp_path / "mine.yaml").write_text("extends: cifar10-fast")
    (tmp_path / "study.yaml").write_text("recipe: mine.yaml")
    (Location.of(tmp_path) / "runs/study/sweep.json").write_json({"format_version": 1} | record)
    ran = []

    def run_sweep(sweep, trials, family):
        ran.extend(trials)
        return {"text": "", "best": None, "trials": []}

    monkeypatch.setattr("pipelines.sweeping.execution.run_sweep", run_sweep)
    assert cli("sweep", "study.yaml")[0] == 0
    assert [trial.recipe.model.arguments.get("merge") for trial in ran] == [merge]


@pytest.mark.parametrize(
    "word",
    [
        "model.attention=full",
        "model.name=test_resnet",
        "model.attention=couplformer.models.uniform:UniformAttention",
    ],
)
def test_a_recipes_merge_is_no_obstacle_to_another_model(cli, shards, word):
    status, _, error = cli("train", "cifar10-fast", f"data.path={shards}", "train.batch_size=8", word, "--dry-run")
    assert status == 0, error


def test_weights_to_start_from_keep_their_merge(cli, monkeypatch):
    def start(recipe, **_):
        merges.append(inherited(recipe).model.arguments["merge"])
        raise UsageError("enough")

    merges = []
    monkeypatch.setattr("pipelines.runtime.training.driver.run_training", start)
    for words in ([], ["model.merge=mean"]):
        cli("train", "cifar10-fast", f"model.init={STORED / 'runs/run'}", *words)
    assert merges == ["pool", "mean"]
