"""The models and recipes that stages pass on."""

import json
import statistics

import pytest
import torch
from making import weights
from rescoring import assert_scores_are_the_models, distance, plain_scores
from workflow_parts import SCORE, TRAIN, Page

from pipelines.workflows.definition import load_workflow
from pipelines.workflows.ledger import Ledger


def test_the_stages_make_and_pass_on_the_right_models(write, run_here, finished_run, photos, shards, tmp_path):
    file = write(
        data={"run": "prepare", "source": str(shards)},
        model=TRAIN | {"train.epochs": 4},
        other=TRAIN | {"seed": 1},
        tuned=TRAIN | {"model.init": "${other}", "train.freeze_backbone": True},
        score=SCORE | {"model": "${tuned}"},
        again=TRAIN | {"train.epochs": 4, "seed": 1},
        first=SCORE,
        second=SCORE | {"model": "${again}"},
        report={"run": "report", "after": ["model", "other", "score", "first", "second"]},
    )
    run_here(file)
    model, other, tuned, score = (
        next(tmp_path.glob(f"runs/mine/{name}-*")) for name in ("model", "other", "tuned", "score")
    )
    assert distance(model, finished_run) == 0  # `train` made that one, from the same keys
    assert plain_scores(model, photos / "test")["top1"] == 100

    start = weights(other)
    moved = {key.partition(".")[0] for key, value in weights(tuned).items() if not torch.equal(value, start[key])}
    assert "head" in moved and "stages" not in moved
    assert_scores_are_the_models(json.loads((score / "scores.json").read_text()), tuned, photos / "test")

    # The report shows what differs between the models, also for one that it only scores, and averages over seeds.
    report = next(tmp_path.glob("runs/mine/report-*"))
    text = Page(report / "report.html").text
    assert (
        "train.epochs4224" in text
        and "seed0101" in text
        and text.count("train.lr") == text.count("train.lr=0.005") == 1
    )
    assert "cannot be put down to any one of them" in text
    losses = [plain_scores(run, photos / "test")["eval_loss"] for run in (model, *tmp_path.glob("runs/mine/again-*"))]
    spread = rf"{statistics.mean(losses):.3f} $\pm$ {statistics.stdev(losses):.3f}"
    assert f"first, second & test & 2 & {spread}" in (report / "tables.tex").read_text()


def test_the_best_trial_is_chosen_by_its_mean_over_seeds_and_never_on_test(write, tmp_path):
    (tmp_path / "s.yaml").write_text("{recipe: quickstart, grid: {model.heads: [1, 2]}, seeds: [0, 1]}")
    workflow = load_workflow(write(s={"run": "sweep", "sweep": "s.yaml"}))
    work = Ledger(workflow).work_of(workflow.stages["s"])
    scores = zip(work.trials, [90, 80, 50, 70], strict=True)
    rows = [{"trial": trial.name, "top1": top1, "status": "finished", "split": "val"} for trial, top1 in scores]
    assert work.output(workflow.folder, {"trials": rows}, "best").endswith("/heads=2-seed=0")
    with pytest.raises(ValueError, match="must not be done on test"):
        work.output(workflow.folder, {"trials": [row | {"split": "test"} for row in rows]}, "best")


def test_a_stage_takes_the_best_trials_recipe_and_the_workflows_set_does_not_undo_the_choice(write, shards):
    search = {"run": "sweep", "recipe": "quickstart", "data.path": str(shards), "grid.train.lr": [0.1, 0.2]}
    search |= {"conditions": {"plain": {}, "flipped": {"augment.flip": True}}, "mlflow.register": "searched"}
    longer = {"run": "train", "recipe": "${search.best}", "train.epochs": 30}
    file = write(search=search, longer=longer, seeds=longer | {"run": "sweep", "seeds": [3, 4]})
    ledger = Ledger(load_workflow(file, ["train.weight_decay=0.5"]))
    stages = ledger.workflow.stages
    entry = ledger.done["search"] = ledger.entry_of(stages["search"], ledger.work_of(stages["search"]))
    scores = zip(entry.work.trials, [50, 60, 70, 80], strict=True)
    rows = [{"trial": trial.name, "top1": top1, "status": "finished", "split": "val"} for trial, top1 in scores]
    entry.record["value"] = {"trials": rows}

    recipes = [ledger.work_of(stages["longer"]).recipe, *(t.recipe for t in ledger.work_of(stages["seeds"]).trials)]
    assert [recipe.seed for recipe in recipes] == [0, 3, 4]
    for recipe in recipes:
        train = recipe.train
        assert (train.lr, train.epochs, train.weight_decay, train.batch_size) == (0.2, 30, 0.5, 8)
        assert (recipe.augment.flip, recipe.data.path, recipe.mlflow.register) == (True, str(shards), None)
    with pytest.raises(ValueError, match="set mlflow.register in one"):
        load_workflow(file, ["mlflow.register=all"])
