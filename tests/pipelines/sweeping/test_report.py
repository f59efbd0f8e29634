"""A sweep's means, effects and curves, from made-up scores."""

import csv

import pytest
import yaml
from matplotlib.lines import Line2D
from scipy import stats

from data_prep.dataset import PreparedSet
from data_prep.files import Location
from pipelines.runtime.console import tables
from pipelines.runtime.training.plan import make_plan
from pipelines.sweeping import differences, plots, report
from pipelines.sweeping.definition import load_sweep
from pipelines.sweeping.outcomes import Outcome, cells_of
from pipelines.sweeping.trials import list_trials


def made_up_outcomes(sweep, score):
    outcomes = []
    for trial in list_trials(sweep):
        result = dict.fromkeys(sweep.report.metrics, score(trial.recipe)) | {"stopped_early": False}
        outcomes.append(Outcome(trial, trial.recipe.flat(), result))
    return outcomes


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
    assert [(row["pairs"], row["top1"]) for row in differences.effects(sweep, outcomes)] == [(1, 3)]


def test_means_spreads_effects_and_published_figures(tmp_path):
    def score(recipe):
        cutmix = recipe.augment.cutmix * (3 if recipe.model.arguments["attention"] == "full" else 1)
        return 50 + cutmix + 2 * recipe.seed

    sweep = load_sweep("augmentation", ["seeds=[0, 1]"])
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
    figure = plots.curves_figure(cells_of(sweep, outcomes), ["top1"], "val")
    assert len(figure.legends[0].texts) == 2
    assert {axes.get_title(): [list(line.get_ydata()) for line in axes.lines] for axes in figure.axes} == {
        "heads=1": [[20, 40]],
        "heads=2": [[5, 7], [1, 2]],
    }


def test_differences_are_paired_by_seed_and_any_key_has_an_effect(write, tmp_path):
    conditions = {"other": {"model.attention": "full"}, "baseline": {}}
    shown = {"effects": ["model.attention"], "curves": ["loss"]}
    sweep = load_sweep(write(conditions=conditions, seeds=[0, 1, 2], report=shown))
    scores = [11, 10, 52, 50, 93, 90]  # the seeds differ by far more than the conditions
    outcomes = [
        Outcome(trial, trial.recipe.flat(), {"top1": top1, "stopped_early": False}, test={"top1": 2 * top1})
        for trial, top1 in zip(list_trials(sweep, check_models=False), scores, strict=True)
    ]
    result = report.write_report(sweep, outcomes, tmp_path)
    expected = stats.ttest_rel(scores[::2], scores[1::2]).confidence_interval()
    on_val, on_test = result["differences"]
    for row in (on_val, *result["effects"]):
        assert (row["top1"], row["top1_low"], row["top1_high"]) == pytest.approx((2, *expected))
    assert (on_test["condition"], on_test["split"], on_test["top1"]) == ("other", "test", 4)
    assert result["effects"][0]["to"] == "full"
    assert "+2.00 [-0.48, +4.48]" in result["text"] and "+2.00 [-0.48" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("grid", [{}, {"model.heads": [1, 2]}, {"model.heads": [1, 2, 4]}], ids=str)
def test_a_colour_means_one_thing_in_all_figures(write, grid):
    sweep = load_sweep(write(conditions={"a": {}, "b": {"train.lr": 0.1}}, grid=grid))
    result, curve = {"top1": 1, "stopped_early": False}, [{"epoch": 1, "top1": 1}]
    trials = list_trials(sweep, check_models=False)
    cells = cells_of(sweep, [Outcome(one, {}, result, costs={"macs": 9}, evaluations=curve) for one in trials])
    drawn = [plots.results_figure(cells, ["top1"], "val"), plots.curves_figure(cells, ["top1"], "val")]
    for figure in [*drawn, plots.cost_figure(cells, "top1", "val")]:
        axes = figure.axes[0]
        handles, labels = axes.get_legend_handles_labels()
        lines = [handle if isinstance(handle, Line2D) else handle[0] for handle in handles]
        assert {(label, line.get_color()) for label, line in zip(labels, lines, strict=True)} == {
            ("a", "C0"),
            ("b", "C1"),
        }
        assert "top-1 (%) on val" in (axes.get_xlabel(), axes.get_ylabel())


def test_users_text_stays_text_in_tables():
    rows = [{"condition": "=cmd|<b>\n", "change": -1.5}]
    assert list(csv.reader(tables.as_csv(rows).splitlines(keepends=True)))[1] == ["'=cmd|<b>\n", "-1.5"]
    assert tables.markdown(rows).splitlines()[2].startswith(r"| =cmd\|\<b\>\\n |")
