"""What a sweep gives after its trials: the best one, the scores on test, the costs and LaTeX. None of it needs Ray."""

import csv
import json

import pytest
import torch
import yaml
from latex_tools import PDFLATEX, compiled
from making import SMALL, train_here
from mlflow import MlflowClient
from rescoring import plain_scores
from torch.utils.flop_counter import FlopCounterMode

import couplformer
from pipelines import sweep as command
from pipelines.runtime.config.loading import changed
from pipelines.runtime.training.stored_recipes import recipe_for
from pipelines.sweeping import latex, report
from pipelines.sweeping.definition import load_sweep
from pipelines.sweeping.outcomes import Outcome
from pipelines.sweeping.trials import list_trials
from pipelines.train import names_recipe

WINNER = "lr=0.005-seed=0"


@pytest.fixture(scope="module")
def study(shards, tmp_path_factory):
    """A sweep's file, its folder and its output. The trials are trained here, so the command only reports."""
    root = tmp_path_factory.mktemp("study")
    keys = {key: yaml.safe_load(value) for key, value in (pair.split("=") for pair in SMALL) if key != "train.lr"}
    keys |= {"data.path": str(shards), "data.holdout": 0.25, "storage": str(root / "runs")}
    written = {"recipe": "quickstart", "set": keys, "grid": {"train.lr": [1e-6, 5e-3]}}
    (file := root / "mine.yaml").write_text(yaml.safe_dump(written | {"report": {"metrics": ["eval_loss", "top1"]}}))
    (folder := root / "runs/mine").mkdir(parents=True)
    (folder / "sweep.json").write_text('{"format_version": 1}')
    place = {"storage": str(folder), "mlflow.uri": f"sqlite:///{root}/runs/mlflow.db"}
    tags = {"mlflow.tags": {"mlflow.parentRunId": "0" * 32, "condition": "a", "owner": "me"}}
    for trial in list_trials(load_sweep(str(file)), check_models=False):
        train_here(changed(trial.recipe, place | tags))
    words = command.Options(sweep=str(file), overrides=["mlflow.register=best@champion"], dry_run=False)
    return file, folder, command.run(words)


def test_the_best_trial_is_named_and_every_trial_is_scored_on_test(study, photos):
    _, folder, output = study
    best = output.value["best"]
    on_val = json.loads((folder / WINNER / "result.json").read_text())
    assert (best["trial"], best["run"], best["val"]) == (WINNER, str(folder / WINNER), on_val["eval_loss"])
    assert f"Best on val: {WINNER}" in output.text
    stored = list(csv.DictReader((folder / "test.csv").read_text().splitlines()))
    for trial, row in zip(output.value["trials"], stored, strict=True):
        for metric, score in plain_scores(folder / trial["trial"], photos / "test").items():
            assert float(row[metric]) == trial[f"test_{metric}"] == pytest.approx(score, abs=1e-4)
    assert best["test"] == float(stored[1]["eval_loss"]) != best["val"]
    assert rf"\textbf{{0.005}} & \textbf{{{best['test']:.3f}}}" in (folder / "test.tex").read_text()
    assert b"/Subtype /Image" not in (pdf := (folder / "test.pdf").read_bytes()) and b"/Type3" not in pdf


def test_the_costs_are_the_models(study):
    _, folder, output = study
    model = couplformer.load(folder / WINNER)
    model.set_implementation("plain")
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, 16, 16))
    idle, learnt = output.value["test"]
    assert learnt["parameters"] == sum(parameter.numel() for parameter in model.parameters())
    assert learnt["macs"] == pytest.approx(counter.get_total_flops() / 2, rel=0.05)
    assert learnt["images_per_second"] == idle["images_per_second"] > 1  # one architecture is timed once


def test_the_sweeps_mlflow_run_shows_its_best_score_and_only_that_trial_is_registered(study):
    _, folder, output = study
    best = output.value["best"]
    client = MlflowClient(f"sqlite:///{folder.parent}/mlflow.db")
    parent = client.get_run(output.value["mlflow_run_id"]).data
    assert parent.metrics == {"best/eval_loss": best["val"]}
    assert parent.tags["best"] == f"evaluation loss {best['val']:.3f} on val, {best['test']:.3f} on test ({WINNER})"
    [version] = client.search_model_versions()
    assert version.run_id == output.value["trials"][1]["mlflow_run_id"] and best["registered"] == "models:/best/1"


def test_mlflow_can_sort_the_trials_by_their_scores_and_costs(study):
    file, folder, output = study
    client = MlflowClient(f"sqlite:///{folder.parent}/mlflow.db")
    command.run(command.Options(sweep=str(file), overrides=[], dry_run=False))
    for trial, row in zip(output.value["trials"], output.value["results"], strict=True):
        expected = {"val/eval_loss": trial["eval_loss"], "test/eval_loss": trial["test_eval_loss"]}
        expected |= {"inference/images_per_second": row["images_per_second"], "gmac": row["macs"] / 1e9}
        for name, value in (expected | {"parameters": row["parameters"]}).items():
            assert [point.value for point in client.get_metric_history(trial["mlflow_run_id"], name)] == [value]
    parent = client.get_run(output.value["mlflow_run_id"]).data
    assert (parent.params["data.holdout"], parent.params["sweep.axes"]) == ("0.25", "train.lr")
    assert "train.lr" not in parent.params and json.loads(parent.tags["sweep.train.lr"]) == [1e-6, 5e-3]


def test_a_wider_grid_extends_the_sweep_and_says_so(study, cli):
    file, folder, _ = study

    def dry_run(*words):
        _, out, error = cli("sweep", file, *words, "--dry-run", "--json")
        listed = json.loads(out)
        return listed["sweep"] == str(folder), [row["status"] for row in listed["trials"]], "2 of its 3 trials" in error

    wider = "grid.train.lr=[1e-6, 5e-3, 1e-2]"
    assert dry_run(wider) == (True, ["finished", "finished", "new"], True)
    assert dry_run(wider, "name=mine2") == dry_run(wider, "train.epochs=3") == (False, ["new"] * 3, False)
    assert dry_run("grid.train.lr=[0.1]") == (False, ["new"], False)


@pytest.mark.parametrize("ending", ["", "/recipe.yaml"])
def test_a_trial_that_is_trained_for_longer_leaves_the_sweep(study, ending):
    _, folder, _ = study
    assert names_recipe(source := f"{folder / WINNER}{ending}")
    same = recipe_for(source)
    assert (same.storage, same.name) == (str(folder), WINNER)
    longer = recipe_for(source, ["train.epochs=9"])
    assert (longer.storage, longer.name) == (str(folder.parent), f"{WINNER}-train.epochs=9")
    assert (longer.train.lr, longer.train.epochs, longer.mlflow.tags) == (5e-3, 9, {"owner": "me"})


def test_train_takes_a_run_folder_with_an_equals_sign_in_its_name(study, cli, monkeypatch):
    _, folder, _ = study
    monkeypatch.chdir(folder)
    status, out, error = cli("train", WINNER, "--json")
    assert status == 0 and json.loads(out)["run"] == str(folder / WINNER) and "already finished" in error
    assert "no recipe 'runs/lr=9'" in cli("train", "runs/lr=9")[2]
    assert "holds a sweep" in cli("train", folder)[2]


def made_up_report(folder, conditions, scores, split="val"):
    """Report on two seeds of each condition. `scores` has each trial's scores on `split` and on test."""
    written = {"recipe": "quickstart", "conditions": {name: {} for name in conditions}, "seeds": [0, 1]}
    (folder / "s.yaml").write_text(yaml.safe_dump(written, sort_keys=False))
    sweep = load_sweep(str(folder / "s.yaml"))
    outcomes = [
        Outcome(trial, {}, {"top1": chosen, "split": split, "stopped_early": False}, test={"top1": final})
        for trial, (chosen, final) in zip(list_trials(sweep, check_models=False), scores, strict=True)
    ]
    return report.write_report(sweep, outcomes, folder)


def test_the_choice_goes_by_the_mean_on_val_whatever_test_says(tmp_path):
    scores = [(90, 99), (80, 60), (50, 99), (70, 62)]
    result = made_up_report(tmp_path, ["lucky", "steady"], scores)
    assert (result["best"]["trial"], result["best"]["val"], result["best"]["test"]) == ("steady-seed=0", 75, 61)
    assert (tmp_path / "test.tex").read_text().splitlines()[3:7] == [
        r"condition & top-1 (\%) \\",
        r"\hline",
        r"lucky & 99.00 $\pm$ 0.00 \\",
        r"\textbf{steady} & \textbf{61.00 $\pm$ 1.41} \\",
    ]
    result = made_up_report(tmp_path, ["lucky", "steady"], scores, split="test")
    assert result["best"] is None and "must not be chosen on test" in result["text"]


def test_users_text_stays_text_in_latex():
    assert latex.escaped(r"\input{x}_50% é--") == r"\textbackslash{}input\{x\}\_50\% \'{e}-{}-"


@pytest.mark.skipif(not PDFLATEX, reason="needs pdflatex")
def test_a_table_of_any_text_compiles(tmp_path):
    names = ["[1cm]", "*", r"\undefined \end{tabular}", "a\n\nb", "ção ß ą Кот 猫 😀", bytes(range(128)).decode()]
    table = latex.Table(" ".join(names), [{names[2]: name, "x": name} for name in names], best=4)
    (tmp_path / "tables.tex").write_text(latex.document([table]))
    assert compiled("tables.tex", tmp_path).startswith(b"%PDF")
