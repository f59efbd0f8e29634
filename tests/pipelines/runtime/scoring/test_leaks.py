"""Labels that say nothing can only be memorised. No default path may report more than chance without saying why."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from making import bursts, shot, small_recipe, train_here

from data_prep.files import Location
from data_prep.preparation import PrepareOptions, prepare
from pipelines.runtime.inputs.data import open_data
from pipelines.runtime.inputs.seen_images import caveats
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.training.stored_recipes import further_recipe
from pipelines.sweeping.definition import sweep_with
from pipelines.sweeping.final_scores import score_on_test, stored_test_scores
from pipelines.sweeping.outcomes import Outcome
from pipelines.sweeping.report import write_report
from pipelines.sweeping.trials import list_trials
from pipelines.workflows import page
from pipelines.workflows.work import DoneStage

MEMORISING = ["model.dim=32", "train.epochs=40", "train.eval_every=40", "train.batch_size=64", "train.lr=0.01"]
MEMORISING += ["data.image_size=8", "augment.crop=false", "augment.flip=false"]
CHANCE = 55  # a guess gets 25%, and a hold-out has few scenes


@pytest.fixture(scope="module")
def memorised(tmp_path_factory):
    """A run on a resized copy of 80 bursts, of which it holds out three tenths."""
    home = tmp_path_factory.mktemp("leaks")
    source = bursts(home / "photos", range(80), range(2))
    prepare(source, home / "resized", PrepareOptions(resize=16, holdout=0.3))
    result = train_here(small_recipe(home / "resized", home / "runs", *MEMORISING))
    return source, home / "runs/run", result


def scored(cli, *words):
    status, out, error = cli(*words, "--json")
    assert status == 0, error
    return json.loads(out), error


def test_bursts_and_their_resized_copy(memorised, cli):
    source, run, result = memorised
    assert result["top1"] < CHANCE and "siblings_in_training" not in result
    asked, error = scored(cli, "evaluate", run, "--data", source, "--split", "all")
    assert asked["top1"] > CHANCE + 10 and "scored images were trained on" in error
    assert scored(cli, "evaluate", run, "--data", source)[0]["top1"] < CHANCE
    assert scored(cli, "export", run, "--out", "model.onnx", "--data", source)[0]["count"] <= result["count"]


def test_copies_in_a_sources_own_splits(memorised, tmp_path, cli):
    source, run, result = memorised
    for split in ("train", "test"):
        shutil.copytree(source, tmp_path / "copied" / split)
    scores, error = scored(cli, "evaluate", run, "--data", "copied")
    assert (scores["count"], scores["left_out"]) == (result["count"], 160 - result["count"])
    assert scores["top1"] < CHANCE and "are left out" in error

    bursts(tmp_path / "copied/test", range(80), [5])
    scores, error = scored(cli, "evaluate", run, "--data", "copied")
    assert scores["siblings_in_training"] == scores["left_out"] // 2 and "have a sibling in train" in error
    stage = DoneStage("scores", "evaluate", Location.of(tmp_path), scores, [str(run)])
    report = page.Report({"title": ""}, SimpleNamespace(common=SimpleNamespace(name=""), about=""), [stage])
    written = report.run(SimpleNamespace(folder=Location.of(tmp_path)))
    assert "have a sibling in train" in Location.of(written["out"]).read().decode()
    assert "have a sibling in train" in page.latex_tables([stage])[0].caption


def test_a_sweep_whose_test_copies_train_says_so(tmp_path, cli):
    for split in ("train", "test"):
        bursts(tmp_path / "copied" / split, range(20), [0])
    recipe = small_recipe(tmp_path / "copied", tmp_path / "runs", "train.epochs=1", "train.keep_best=top1")
    sweep = sweep_with(None, {"recipe": recipe.model_dump(exclude_unset=True), "folds": 2}, tmp_path)
    outcomes = []
    for trial in list_trials(sweep):
        result = train_here(trial.recipe)
        run = RunFolder(Location.of(tmp_path / "runs" / trial.name))
        score_on_test(run, open_data(recipe.data.path, run.location.parent).folder, torch.device("cpu"))
        outcomes.append(Outcome(trial, trial.recipe.flat(), result, test=stored_test_scores(run)))
    report = write_report(sweep, outcomes, tmp_path)
    assert [row["trial"] for row in report["trials"]] == ["fold=1-seed=0", "fold=2-seed=0"]
    assert not any("best_step" in one.result for one in outcomes)  # a fold chooses nothing
    assert report["results"][0]["top1"] == pytest.approx(sum(one.result["top1"] for one in outcomes) / 2)
    assert [one.test["count"] for one in outcomes] == [one.result["count"] for one in outcomes] == [10, 10]
    assert "10 image(s) that were trained on are left out" in report["text"] and "over 2 folds" in report["text"]
    assert scored(cli, "evaluate", run.location, "--data", "copied")[0]["top1"] == result["top1"]


def test_patients_in_a_table_that_grows(tmp_path):
    def add_patients(patients, scans):
        with open(tmp_path / "scans.csv", "a") as table:
            for patient in patients:
                for scan in scans:
                    shot(patient, scan).rotate(90 * scan).save(tmp_path / f"{patient}-{scan}.png")
                    table.write(f"{patient}-{scan}.png,{'abcd'[patient % 4]},p{patient}\n")

    def patients_in(split):
        data = open_data(str(tmp_path / "scans.csv"), Location.of(tmp_path / "runs"))
        return {name.split("-")[0] for name in data.split(split).source.to_pylist()}

    (tmp_path / "scans.csv").write_text("path,label,patient_id\n")
    add_patients(range(40), range(2))
    train_here(small_recipe(tmp_path / "scans.csv", tmp_path / "runs", "train.epochs=1"))
    trained = patients_in("train")
    add_patients(range(50), [2])
    result = train_here(further_recipe(str(tmp_path / "runs/run"), 1))
    assert result["count"] and not patients_in("val") & (trained | patients_in("train"))


def test_a_runs_group_pattern_holds_when_its_folder_has_grown(tmp_path, cli):
    source = bursts(tmp_path / "photos", range(40), [0])
    result = train_here(small_recipe(source, tmp_path / "runs", "train.epochs=1", r"data.group_pattern=scene\d+"))
    for scene in range(40):
        shot(100 + scene).save(source / f"{'abcd'[scene % 4]}/scene{scene}-other-view.png")
    scores, _ = scored(cli, "evaluate", "runs/run", "--data", source)
    assert scores["count"] == 2 * result["count"] and "left_out" not in scores


def test_no_hold_out_means_no_score_and_a_handful_stops_nothing(tmp_path, cli, caplog):
    source = bursts(tmp_path / "photos", range(40), [0])
    keys = ["train.keep_best=top1", "train.patience=1", "train.lr=1e-9", "train.epochs=4"]
    result = train_here(small_recipe(source, tmp_path / "runs", *keys))
    assert not result["out_of_patience"] and "so train.patience is off" in caplog.text

    result = train_here(small_recipe(source, tmp_path / "runs", *keys, "data.holdout=0", "name=whole"))
    assert result["split"] is None and "top1" not in result
    status, _, error = cli("evaluate", "runs/whole", "--data", source)
    assert status == 2 and "trained on every image" in error
    assert scored(cli, "evaluate", "runs/whole", "--data", source, "--split", "all")[0]["seen_in_training"] == 40


def test_a_recipe_is_cross_validated_without_a_sweep_file(cli, shards):
    trials = scored(cli, "sweep", "quickstart", f"data.path={shards}", "folds=3", "--dry-run")[0]["trials"]
    assert [trial["fold"] for trial in trials] == [1, 2, 3]
    assert "sweep RECIPE folds=5" in cli("train", "data.folds=3")[2]
    assert "ASHA would stop the hard folds" in cli("sweep", "quickstart", "folds=3", "asha.grace_epochs=2")[2]


def test_a_score_says_that_it_chose_or_was_trained_on(tmp_path, cli):
    bursts(tmp_path / "only", range(40), [0])
    for split in ("train", "test"):
        bursts(tmp_path / "copied" / split, range(8), [0])
    chosen = train_here(small_recipe(tmp_path / "only", tmp_path / "runs", "name=a", "train.keep_best=top1"))
    assert any("flatters" in sentence for sentence in caveats(chosen))
    train_here(small_recipe(tmp_path / "copied", tmp_path / "runs", "name=b", "train.epochs=1"))
    assert cli("runs")[1].count("it trained on scored images") == 1
