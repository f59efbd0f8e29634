"""What a sweep decides between its trials: Optuna's proposals and ASHA's rungs. None of it needs a cluster."""

import json
import math
import statistics
from types import SimpleNamespace

import pytest
import torch

from couplformer.hardware import peak_memory
from data_prep.files import Location
from pipelines.runtime.errors import UsageError
from pipelines.runtime.storage.journal import JournalWriter
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.training.worker_setup import for_worker
from pipelines.sweeping.asha import GentleAsha
from pipelines.sweeping.definition import Asha, sweep_with
from pipelines.sweeping.search import Search
from pipelines.sweeping.supply import Supply
from pipelines.sweeping.trials import list_trials

RATE = {"sample.train.lr": {"loguniform": [1e-6, 1]}}


def supply_of(folder, changes, refuse=lambda recipe: False):
    sweep = sweep_with(None, {"recipe": "quickstart", "search": "optuna", "random_samples": 6} | changes, folder)
    search = Search(sweep, list_trials(sweep, check_models=False), Location.of(folder))

    def make_jobs(trials):
        if search.proposals and any(refuse(trial.recipe) for trial in trials):
            raise UsageError("it cannot be built")
        return [SimpleNamespace(recipe=trial.recipe) for trial in trials]

    return Supply(search, [trial for trial in search.trials() if not (folder / trial.name).exists()], make_jobs)


def run(supply, score, most=math.inf):
    """Give each trial a made-up result at once, and return the recipes in their order."""
    recipes = []
    while len(recipes) < most and (job := supply.next_job()):
        recipes.append(job.recipe)
        if (result := score(job.recipe)) is not None:
            RunFolder(supply.search.folder / job.recipe.name).write_result(result | {"stopped_early": False})
        supply.end(job.recipe.name)
    return recipes


def miss(recipe):
    return abs(math.log10(recipe.train.lr) + 4)


@pytest.mark.parametrize(("metric", "sign"), [("top1", -1), ("eval_loss", 1)])
def test_optuna_closes_in_on_the_best_value_and_away_from_failures(tmp_path, metric, sign):
    supply = supply_of(tmp_path, RATE | {"samples": 30, "report.metrics": [metric]})
    recipes = run(supply, lambda recipe: None if recipe.train.lr > 0.01 else {metric: sign * miss(recipe)})
    # At random, the median would be 1.5, and a third would fail.
    assert statistics.median(map(miss, recipes[-15:])) < 1
    assert sum(recipe.train.lr > 0.01 for recipe in recipes[-15:]) <= 2


def test_a_continued_search_proposes_what_an_undisturbed_one_would(tmp_path):
    changes = RATE | {"sample.model.depths": {"choice": [[1], [2]]}, "samples": 10, "seeds": [0, 1]}

    def names(folder, changes, most=math.inf):
        recipes = run(supply_of(tmp_path / folder, changes), lambda recipe: {"top1": -miss(recipe)}, most)
        return [recipe.name for recipe in recipes]

    whole = names("whole", changes)
    assert len(set(whole)) == 20
    assert names("cut", changes | {"samples": 8}, most=15) + names("cut", changes) == whole
    assert names("cut", changes) == []
    narrower = supply_of(tmp_path / "cut", changes | {"sample.train.lr": {"loguniform": [1e-3, 1e-2]}})
    assert narrower.search.samples_left == 4


def test_a_proposal_that_repeats_or_is_invalid_costs_a_sample_and_no_trial(tmp_path):
    changes = {"sample.train.epochs": {"randint": [1, 4]}, "samples": 14, "random_samples": 1}
    supply = supply_of(tmp_path, changes, refuse=lambda recipe: True)
    epochs = [recipe.train.epochs for recipe in run(supply, lambda recipe: {"top1": 1})]
    [proposals] = json.loads((tmp_path / "proposals.json").read_text()).values()
    assert len(proposals) == 13 and len(epochs) == len(set(epochs)) <= 2
    assert {one["values"]["train.epochs"] for one in proposals if "refused" in one} == {1, 2, 3, 4} - set(epochs)


def test_samples_that_run_side_by_side_differ(tmp_path):
    supply = supply_of(tmp_path, RATE | {"samples": 10})
    run(supply, lambda recipe: {"top1": -miss(recipe)}, most=6)
    assert len({supply.next_job().recipe.train.lr for _ in range(4)}) == 4


def test_a_continued_sweep_remembers_ashas_rungs(tmp_path):
    folder = Location.of(tmp_path)
    for name, top1 in {"first": 90, "second": 95, "undecided": 10}.items():
        journal = JournalWriter(folder / name, 0)
        journal.append(1, {"epoch": 0.5, "loss": 1})
        journal.append(2, {"epoch": 1, "top1": top1})
        journal.flush()
    asha = GentleAsha(Asha(reduction_factor=2), folder, ["first", "second", "undecided", "weak", "strong"])
    # A trial that repeats an epoch after a kill is not judged a second time.
    for name, top1 in {"weak": 50, "strong": 93, "first": 0}.items():
        asha.on_trial_result(None, SimpleNamespace(config={"trial": name}), {"epoch": 1, "top1": top1})
    assert {file.parent.name for file in tmp_path.glob("*/stop")} == {"undecided", "weak"}


def test_a_reused_process_still_compiles_and_has_its_own_peak_memory(monkeypatch):
    monkeypatch.setattr("torch._dynamo.config.recompile_limit", 1)  # usually 8
    graphs = []

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    def scale(x):
        return 2 * x

    for rank in range(2):
        for_worker(dict, cpus=1)()
        torch.compile(scale, backend=count)(torch.ones([1] * rank))
    assert len(graphs) == 2

    torch.ones(100 << 20, dtype=torch.uint8)
    before = peak_memory(cpu := torch.device("cpu"))
    assert for_worker(peak_memory, cpus=1)(cpu) < before - (50 << 20)
