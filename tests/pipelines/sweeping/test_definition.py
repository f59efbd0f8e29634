"""A sweep's file, its overrides and the trials that they give."""

import json

import pytest
import yaml

from pipelines.sweeping.definition import SWEEPS, load_sweep
from pipelines.sweeping.trials import list_trials

COUNTS = {
    "fast-ablation": 8,
    "fast-peers": 3,
    "heads": 72,
    "merges-small": 12,
    "mean": 24,
    "locality-small": 20,
    "augmentation": 48,
    "protocols": 36,
    "protocols-small": 12,
}
OPTUNA = {"search": "optuna", "sample": {"train.lr": {"loguniform": [1e-4, 1e-2]}}, "samples": 3, "random_samples": 1}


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
        ({"report": {"effects": ["augment.cutmix"]}}, "no two trials differ in augment.cutmix"),
        ({"set": {"model.attention": "full"}, "grid": {"model.merge": ["pool", "concat"]}}, "has no effect"),
        (
            {
                "set": {
                    "model.name": "couplformer_tiny.swin_in1k",
                    "model.attention": "full",
                    "model.value_conv": 0,
                    "model.heads": 2,
                }
            },
            "random weights",
        ),
        ({"samples": 3}, "needs `sample`"),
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
