import csv
import json
import shutil
import subprocess

import pytest
import yaml
from making import BIN, ROOT, SMALL, files_in, small_recipe, train_here
from mlflow import MlflowClient
from rescoring import assert_scores_are_the_models, distance, plain_scores

import couplformer
from data_prep.dataset import PreparedSet
from data_prep.files import Location
from pipelines.runtime.console import tables
from pipelines.runtime.training.plan import make_plan
from pipelines.sweeping import plots, report
from pipelines.sweeping.definition import SWEEPS, load_sweep
from pipelines.sweeping.outcomes import Outcome, cells_of
from pipelines.sweeping.trials import list_trials

COUNTS = {
    "fast-ablation": 8,
    "fast-peers": 3,
    "heads": 72,
    "heads-small": 6,
    "merges-small": 12,
    "locality-small": 20,
    "augmentation": 48,
    "augmentation-small": 16,
    "protocols": 36,
    "protocols-small": 12,
}
OPTUNA = {"search": "optuna", "sample": {"train.lr": {"loguniform": [1e-4, 1e-2]}}, "samples": 3, "random_samples": 1}


@pytest.fixture
def write(tmp_path, shards):
    def write(**sweep):
        small = {key: yaml.safe_load(value) for key, value in (pair.split("=") for pair in SMALL)}
        small = {
            key: value for key, value in small.items() if key not in sweep.get("grid", {}) | sweep.get("sample", {})
        }
        settings = small | {"data.path": str(shards), "storage": str(tmp_path / "runs")} | sweep.pop("set", {})
        (tmp_path / "mine.yaml").write_text(
            yaml.safe_dump({"recipe": "quickstart", "set": settings} | sweep, sort_keys=False)
        )
        return str(tmp_path / "mine.yaml")

    return write


def made_up_outcomes(sweep, score):
    outcomes = []
    for trial in list_trials(sweep):
        result = dict.fromkeys(sweep.report.metrics, score(trial.recipe)) | {"stopped_early": False}
        outcomes.append(Outcome(trial, trial.recipe.flat(), result))
    return outcomes


@pytest.mark.parametrize("file", sorted(SWEEPS.glob("*.yaml")), ids=lambda file: file.stem)
def test_shipped_sweeps_are_valid(file):
    # Building dozens of full-size models would take most of a minute.
    trials = list_trials(load_sweep(file.stem), check_models=file.stem.endswith("small"))
    assert len({trial.name for trial in trials}) == COUNTS[file.stem]


def test_axes_conditions_seeds_and_overrides(write):
    file = write(
        grid={"model.heads": [1, 2], "train.lr": [0.1, 0.2]}, conditions={"a": {}, "b": {"augment.flip": True}}
    )
    sweep = load_sweep(file, ["seeds=[3, 4]", "train.lr=0.5", "grid.model.heads=[2, 4]"])
    trials = list_trials(sweep)
    assert [trial.name for trial in trials[2:5]] == ["b-heads=2-seed=3", "b-heads=4-seed=3", "a-heads=2-seed=4"]
    recipe = trials[3].recipe
    assert (recipe.train.lr, recipe.augment.flip, recipe.model.arguments["heads"], recipe.seed) == (0.5, True, 4, 3)
    assert sweep.name.startswith("mine-") and load_sweep(file, ["seeds=[1]", "max_concurrent=1"]).name == "mine"


def test_sampled_axes_repeat_and_extend(write):
    file = write(sample={"train.lr": {"loguniform": [1e-4, 1e-2]}, "model.heads": {"choice": [1, 2]}}, samples=6)
    six, eight = ([trial.axes for trial in list_trials(load_sweep(file, more))] for more in ([], ["samples=8"]))
    assert six == eight[:6] and len({axes["train.lr"] for axes in eight}) == 8
    assert all(1e-4 <= axes["train.lr"] <= 1e-2 for axes in eight)


@pytest.mark.parametrize(
    ("sweep", "cause"),
    [
        ({"grid": {"model.heads": [2, 3]}}, "3 heads do not divide the width 16 of stage 1 (in heads=3-seed=0)"),
        ({"grid": {"train.epoch": [1]}}, "Did you mean train.epochs?"),
        ({"gird": {}}, "Did you mean grid?"),
        ({"grid": {"seed": [1, 2]}}, "use `seeds`"),
        ({"set": {"seed": 3}}, "write seeds: [3]"),
        ({"grid": {"train.lr": [0.1, 0.1]}}, "repeats a value"),
        ({"grid": {"train.batch_size": [8, 99]}}, "larger than the 48 training images"),
        ({"asha": {}}, "must not be done on test"),
        ({"set": {"mlflow.register": "best"}}, "must not be chosen on test"),
        ({"report": {"metrics": ["min_mad"]}}, "analysis.track"),
        ({"set": {"ray.workers": 999, "train.batch_size": 9999}}, "can hold at most"),
        ({"report": {"effects": ["augment.cutmix"]}}, "one off and one on value"),
        ({"conditions": ["a", "b"]}, "conditions must hold keys and values"),
        ({"grid": {"train.lr": [1, 2]}, "set": {"train.lr": 3}}, "also given in `set`"),
        ({"extends": "mine.yaml"}, "circle"),
        ({"search": "optuna"}, "needs `sample`"),
        (OPTUNA | {"samples": 1}, "would propose nothing"),
        (OPTUNA | {"sample": {"model.name": {"choice": ["resnet18"]}}}, "cannot search model.name"),
        (OPTUNA, "Optuna chooses between trials"),
    ],
)
def test_invalid_sweeps_are_refused_before_anything_starts(cli, write, tmp_path, sweep, cause):
    status, _, error = cli("sweep", write(**sweep))
    assert status == 2 and cause in error and not (tmp_path / "runs").exists()


def test_a_dry_run_lists_the_trials(cli, write, tmp_path):
    listed = json.loads(cli("sweep", write(grid={"model.heads": [1, 2]}, seeds=[0, 1]), "--dry-run", "--json")[1])[
        "trials"
    ]
    assert [(row["model.heads"], row["seed"]) for row in listed] == [(1, 0), (2, 0), (1, 1), (2, 1)]
    assert not (tmp_path / "runs").exists()


def test_a_model_of_another_family_drops_the_recipes_arguments_and_keeps_the_sweeps(tmp_path):
    sweep = {"recipe": "cifar10-small", "conditions": {"deep": {"model.drop_path_rate": 0.2}}}
    sweep["grid"] = {"model.name": ["couplformer_micro", "test_resnet"]}
    (file := tmp_path / "s.yaml").write_text(yaml.safe_dump(sweep))
    trials = list_trials(load_sweep(str(file), ["model.drop_rate=0.1"]))
    ours, theirs = (trial.recipe.model.arguments for trial in trials)
    assert theirs == {"drop_path_rate": 0.2, "drop_rate": 0.1} and ours == theirs | {"dim": 96, "stem": "conv"}


@pytest.mark.parametrize("switch", [{"model.drop_path_rate": 0.1}, {"augment.crop": "resized"}], ids=str)
def test_an_effect_is_found_for_a_key_that_is_left_out_or_that_others_follow_from(tmp_path, shards, switch):
    written = {"recipe": "quickstart", "conditions": {"off": {}, "on": switch}, "report": {"effects": list(switch)}}
    (file := tmp_path / "s.yaml").write_text(yaml.safe_dump(written))
    sweep = load_sweep(str(file), ["model.name=test_resnet", "data.image_size=32"])
    outcomes = [
        Outcome(
            trial,
            make_plan(trial.recipe, Location.of("."), PreparedSet(shards)).recipe.flat(),
            {"top1": top1, "stopped_early": False},
        )
        for trial, top1 in zip(list_trials(sweep), (50, 53), strict=True)
    ]
    assert [(row["pairs"], row["top1"]) for row in report.effects(sweep, outcomes)] == [(1, 3)]


def test_means_spreads_effects_and_published_figures(tmp_path):
    def score(recipe):
        cutmix = recipe.augment.cutmix * (3 if recipe.model.arguments["attention"] == "full" else 1)
        return 50 + cutmix + 2 * recipe.seed

    sweep = load_sweep("augmentation-small", ["seeds=[0, 1]"])
    result = report.write_report(sweep, made_up_outcomes(sweep, score), tmp_path)
    rows = {(row["condition"], row["model.attention"]): row for row in result["results"]}
    modern = rows["modern", "full"]
    assert (modern["top1"], modern["top1_std"], modern["min_mad_published"]) == (54, pytest.approx(2**0.5), 0.008)
    assert rows["minus-cutmix", "full"]["min_mad_published"] == "at least 0.210"
    assert rows["modern", "coupled"]["min_mad_published"] is None
    assert [(row["pairs"], row["top1"]) for row in result["effects"]] == [
        (8, 0),
        (8, 0),
        (8, 3),
        (8, 1),
        (8, 0),
        (8, 0),
    ]
    assert "54.00 ± 1.41" in result["text"] and "How ours differs" in result["text"]
    assert len(list(csv.DictReader((tmp_path / "trials.csv").read_text().splitlines()))) == 32


def test_a_trial_that_was_stopped_early_counts_only_where_no_seed_finished(write, tmp_path):
    sweep = load_sweep(write(grid={"model.heads": [1, 2]}, seeds=[0, 1]))
    endings = [(90, False), (30, True), (10, True), (40, True)]
    outcomes = [
        Outcome(trial, trial.recipe.flat(), {"top1": top1, "stopped_early": stopped})
        for trial, (top1, stopped) in zip(list_trials(sweep), endings, strict=True)
    ]
    rows = report.write_report(sweep, outcomes, tmp_path)["results"]
    assert [(row["top1"], row["trials"]) for row in rows] == [
        (90, "1 finished, 1 stopped early"),
        (35, "2 stopped early"),
    ]


def test_curves_give_each_epochs_mean_over_the_seeds_that_count(write, tmp_path):
    shown = {"curves": ["top1"]}
    sweep = load_sweep(write(conditions={"a": {}, "_b$": {}}, grid={"model.heads": [1, 2]}, seeds=[0, 1], report=shown))
    scores = [[10, 20], [5, 7], [], [1, 2, 3], [30, 60], [99], [], [1, 2]]  # seed 0, then seed 1
    outcomes = [
        Outcome(
            trial,
            trial.recipe.flat(),
            {"top1": own[-1], "stopped_early": len(own) < 2} if own else None,
            evaluations=[{"epoch": epoch, "top1": top1} for epoch, top1 in enumerate(own, 1)],
        )
        for trial, own in zip(list_trials(sweep), scores, strict=True)
    ]
    report.write_report(sweep, outcomes, tmp_path)
    rows = list(csv.DictReader((tmp_path / "curves.csv").read_text().splitlines()))
    assert [float(row["mean"]) for row in rows] == [20, 40, 5, 7, 1, 2]
    assert (rows[1]["epoch"], float(rows[1]["std"]), rows[2]["std"]) == ("2", pytest.approx(800**0.5), "")
    figure = plots.curves_figure(cells_of(sweep, outcomes), ["top1"])
    assert len(figure.legends[0].texts) == 2
    assert {axes.get_title(): [list(line.get_ydata()) for line in axes.lines] for axes in figure.axes} == {
        "heads=1": [[20, 40]],
        "heads=2": [[5, 7], [1, 2]],
    }


def test_users_text_stays_text_in_tables():
    rows = [{"condition": "=cmd|<b>\n", "change": -1.5}]
    assert list(csv.reader(tables.as_csv(rows).splitlines(keepends=True)))[1] == ["'=cmd|<b>\n", "-1.5"]
    assert tables.markdown(rows).splitlines()[2].startswith(r"| =cmd\|\<b\>\\n |")


def sweep_command(file, *arguments, cwd):
    done = subprocess.run(
        [BIN / "couplformer", "sweep", file, *arguments, "--json"], cwd=cwd, capture_output=True, text=True
    )
    assert done.stdout, done.stderr
    return done, {row["trial"]: row for row in json.loads(done.stdout)["trials"]}


def mlflow_family(tmp_path, done):
    client, parent = MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db"), json.loads(done.stdout)["mlflow_run_id"]
    parent = client.get_run(parent).info
    children = client.search_runs([parent.experiment_id], f"tags.mlflow.parentRunId = '{parent.run_id}'")
    assert len(client.search_runs([parent.experiment_id])) == len(children) + 1
    return parent.status, sorted((child.info.run_name, child.info.status) for child in children)


@pytest.mark.slow
def test_a_failed_trial_stops_no_other_and_only_it_runs_again(write, tmp_path, photos, shards, monkeypatch):
    """The user's attention lies in a folder that workers do not import from, and fails until it is mended."""
    mine = tmp_path / "mine.py"
    broken = "\n\nclass Mine(RowAttention):\n    def forward(self, x, mask):\n"
    broken += "        assert not x.requires_grad, 'not mended'\n"
    mine.write_text(
        (ROOT / "examples/row_attention.py").read_text() + broken + "        return super().forward(x, mask)\n"
    )
    conditions = {"ours": {}, "theirs": {"model.attention": "mine:Mine"}, "last": {"model.heads": 1, "train.lr": 0.01}}
    shown = {"metrics": ["top1", "eval_loss"], "curves": ["eval_loss"], "speed_batch_size": 0}
    file = write(conditions=conditions, set={"ray.gpu": False}, report=shown)
    done, trials = sweep_command(file, cwd=tmp_path)
    assert done.returncode == 1 and [row["status"] for row in trials.values()] == ["finished", "failed", "finished"]
    assert "not mended" in trials["theirs-seed=0"]["error"] and "Traceback" not in done.stderr
    assert mlflow_family(tmp_path, done) == (
        "FAILED",
        [("last-seed=0", "FINISHED"), ("ours-seed=0", "FINISHED"), ("theirs-seed=0", "FAILED")],
    )

    before = files_in(tmp_path / "runs/mine/ours-seed=0")
    mine.write_text(mine.read_text().replace("not x.requires_grad", "True"))
    done, trials = sweep_command(file, cwd=tmp_path)
    assert done.returncode == 0 and "Running 1 of 3 trials" in done.stderr
    assert files_in(tmp_path / "runs/mine/ours-seed=0") == before
    assert mlflow_family(tmp_path, done) == ("FINISHED", [(name, "FINISHED") for name in sorted(trials)])
    assert {"results.md", "results.csv", "results.png", "curves.png"} <= set(files_in(tmp_path / "runs/mine"))
    curves = list(csv.DictReader((tmp_path / "runs/mine/curves.csv").read_text().splitlines()))
    assert [float(row["epoch"]) for row in curves] == [1, 2] * 3
    assert [float(row["mean"]) for row in curves[1::2]] == [row["eval_loss"] for row in trials.values()]
    client = MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db")
    assert [client.get_run(row["mlflow_run_id"]).data.tags["condition"] for row in trials.values()] == [*conditions]

    # Each row's scores are those of its own model, which is the one that `train` makes from the same keys.
    monkeypatch.syspath_prepend(tmp_path)
    for name, row in trials.items():
        assert_scores_are_the_models(row, tmp_path / "runs/mine" / name, photos / "test")
    theirs = couplformer.load(tmp_path / "runs/mine/theirs-seed=0", trust_code=True)
    assert "Mine" in {type(module).__name__ for module in theirs.modules()}
    train_here(small_recipe(shards, tmp_path / "runs", "model.heads=1", "train.lr=0.01"))
    assert distance(tmp_path / "runs/mine/last-seed=0", tmp_path / "runs/run") < 1e-3
    assert distance(tmp_path / "runs/mine/ours-seed=0", tmp_path / "runs/run") > 1e-2


@pytest.mark.slow
@pytest.mark.e2e
def test_asha_ends_a_losing_ddp_trial_and_the_next_one_still_gets_its_cores(write, tmp_path, photos, monkeypatch):
    shutil.copy(ROOT / "examples/row_attention.py", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    settings = {
        "ray.workers": 2,
        "ray.gpu": False,
        "data.holdout": 0.25,
        "model.attention": "row_attention:RowAttention",
    }
    conditions = {"good": {}, "bad": {"train.lr": 1e-9, "train.epochs": 5000}, "after": {"train.epochs": 1}}
    asha = {"metric": "eval_loss", "mode": "min", "reduction_factor": 2, "grace_epochs": 2}
    done, trials = sweep_command(write(set=settings, conditions=conditions, asha=asha, max_concurrent=1), cwd=tmp_path)
    assert done.returncode == 0 and [row["status"] for row in trials.values()] == [
        "finished",
        "stopped early",
        "finished",
    ]
    assert trials["bad-seed=0"]["steps"] < 2000 and trials["bad-seed=0"]["split"] == "val"
    assert json.loads((tmp_path / "runs/mine/good-seed=0/hardware.json").read_text())["workers"] == 2
    good, bad = (plain_scores(tmp_path / f"runs/mine/{name}-seed=0", photos / "test") for name in ("good", "bad"))
    assert trials["good-seed=0"]["test_top1"] == 100
    assert good["top1"] == 100 and good["eval_loss"] < bad["eval_loss"]  # the stopped trial has a model too


def test_a_users_code_travels_to_a_worker_that_lacks_it(tmp_path, monkeypatch):
    import importlib
    import sys

    from pipelines.runtime.cluster.user_code import UserCode

    (package := tmp_path / "project/lab").mkdir(parents=True)
    (package / "sizes.py").write_text("SIZE = 7")
    (package / "attention.py").write_text("from lab.sizes import SIZE")
    monkeypatch.setattr(sys, "path", [*sys.path, str(package.parent)])
    code = UserCode.of("lab.attention:Mine")
    sys.path.pop()
    shutil.rmtree(package.parent)
    code.install()
    assert importlib.import_module("lab.attention").SIZE == 7
