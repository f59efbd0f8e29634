"""A workflow's file and its overrides."""

import json

import pytest
from workflow_parts import SCORE, TRAIN

from pipelines.workflows.definition import WORKFLOWS, load_workflow


@pytest.mark.parametrize("file", sorted(WORKFLOWS.glob("*.yaml")), ids=lambda file: file.stem)
def test_shipped_workflows_are_valid(file, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("pipelines.sweeping.trials.check_model", lambda recipe: None)  # the sweeps have their own test
    status, out, error = cli("workflow", file.stem, "--dry-run", "--json")
    assert status == 0, error
    states = [row["status"] for row in json.loads(out)["stages"]]
    assert states[0] == "new" and states[-1] == "waits" and not list(tmp_path.iterdir())


def test_what_is_shipped_can_share_one_storage():
    names = [load_workflow(file.stem).common.name for file in WORKFLOWS.glob("*.yaml")]
    names += [file.stem for file in WORKFLOWS.parent.rglob("*.yaml") if file.parent.name in ("recipes", "sweeps")]
    assert len(names) == len(set(names)) > 30


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        ({"a": SCORE | {"model": "${b}"}, "b": TRAIN | {"after": "a"}}, "in a cycle: a -> b -> a"),
        ({"model": TRAIN | {"data.path": "${dta}"}}, "no stage 'dta'. Did you mean data?"),
        ({"model": TRAIN | {"run": "trian"}}, "Did you mean train?"),
        ({"model": TRAIN | {"model.heads": 3}}, "stage model: 3 heads do not divide"),
        ({"model": TRAIN | {"train.epoch": 3}}, "Did you mean train.epochs?"),
        ({"model": TRAIN | {"ray.workers": 999, "train.batch_size": 9999}}, "stage model: the recipe asks for 999"),
        ({"model": TRAIN | {"storage": "elsewhere"}}, "holds for the whole workflow"),
        ({"model": TRAIN | {"train.lr": "${data}"}}, "train.lr takes no stage's output"),
        ({"score": SCORE | {"model": "${data}"}}, "model takes a model, and data is a prepare stage"),
        ({"score": SCORE | {"model": "nowhere/run"}}, "not a finished run"),
        ({"model": TRAIN, "score": SCORE | {"batchsize": 2}}, "Did you mean batch_size?"),
        ({"model": TRAIN, "score": SCORE | {"batch_size": 0}}, "batch_size='0': should be greater than 0"),
        ({"model": TRAIN, "score": {"run": "evaluate", "model": "${model}"}}, "data is required"),
        ({"model": TRAIN, "score": SCORE | {"int8": "yes"}}, "int8 must be true or false"),
        ({"model": TRAIN, "score": SCORE | {"split": ["val", "test"]}}, "split=['val', 'test']: should be a valid str"),
        ({"speed": {"run": "benchmark", "sizes": [32, "3x"]}}, "sizes='3x': expected positive whole numbers"),
        ({"speed": {"run": "benchmark", "preset": "papr"}}, "preset='papr': should be 'headline', 'paper',"),
        ({"speed": {"run": "benchmark", "models": ["resnet19"]}}, "Did you mean resnet1"),
        ({"model": TRAIN, "speed": {"run": "benchmark", "models": "${model}@fast"}}, "no mode 'fast'"),
        ({"model": {"run": "sweep", "sweep": "heads"}, "score": SCORE}, "write ${model.best} or ${model.TRIAL}"),
        (
            {"s": {"run": "sweep", "sweep": "heads", "data.path": "${data}"}, "score": SCORE | {"model": "${s.x}"}},
            "no trial 'x'",
        ),
        ({"data": {"run": "prepare", "source": "nowhere"}}, "nowhere does not exist"),
        ({"model": TRAIN | {"recipe": "${data}"}}, "recipe takes a model, and data is a prepare stage"),
        ({"a": TRAIN, "b": {"run": "train", "recipe": "${a}", "model.heads": 3}}, "stage b: 3 heads do not divide"),
        ({"s": {"run": "sweep"}}, "or leave it out, and give `recipe`"),
        ({"../up": TRAIN}, "a stage's name"),
    ],
)
def test_a_wrong_workflow_is_refused_before_anything_runs(cli, write, tmp_path, stages, cause):
    status, _, error = cli("workflow", write(**stages))
    assert status == 2 and cause in error and not (tmp_path / "runs").exists()


def test_overrides_reach_the_stages(write, shards):
    file = write({"ray": {"workers": 1}}, a=TRAIN | {"train": {"lr": 1}}, b=TRAIN | {"train.epochs": 7})
    stages = load_workflow(file, [f"data.path={shards}", "train.lr=2", "stages.b.train.lr=3"]).stages
    assert stages["data"].settings["source"] == str(shards) and stages["a"].settings["data.path"] == "${data}"
    found = [[stages[name].settings[key] for key in ("train.lr", "train.epochs", "ray.workers")] for name in "ab"]
    assert found == [[2, 2, 1], [3, 7, 1]]


def test_an_override_is_checked_against_each_stages_own_recipe(write, cli):
    file = write({"set": {}}, model=TRAIN | {"train.keep_best": "top1"})
    assert cli("workflow", file, "train.patience=3", "--dry-run")[0] == 0
    assert "Did you mean train.patience?" in cli("workflow", file, "train.patiense=3", "--dry-run")[2]
    assert "this workflow has none" in cli("workflow", write({"set": {}}), "train.epochs=3", "--dry-run")[2]
