"""A task that the product has never heard of: regression of one number, all in this file.

Run as a script, this file is `couplformer` with that task registered.
"""

import csv
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import couplformer
from couplformer.prediction.answerer import WholeImageAnswerer
from couplformer.saved import config_of
from couplformer.tasks.definition import TaskDefinition
from couplformer.tasks.normalise import Normalise
from couplformer.tasks.registry import DEFINITIONS
from couplformer.training.augmentation import EvaluationTransform, TrainingTransform
from couplformer.training.loss import Loss
from data_prep import labels, sources
from data_prep.listing import Listing, file_item
from pipelines.cli import main
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.config.metrics import METRICS, Metric, Shown
from pipelines.runtime.tasks.registry import TASKS, register
from pipelines.runtime.tasks.specification import Scoring, Training
from pipelines.runtime.tasks.whole_image import WholeImageSpec


class NumberLabels(labels.LabelCodec):
    task = "regression"
    member = "txt"

    def encode(self, item):
        return {"txt": item.annotation.encode()}

    def decode(self, numbers, read_members):
        return np.array([float(member) for member in read_members()], np.float32)


class NumbersFile:
    """A folder of images, with each one's number in `numbers.json`."""

    def matches(self, path):
        return (path / "numbers.json").is_file()

    def read(self, path, work):
        numbers = json.loads((path / "numbers.json").read_text())
        items = [file_item(str(path / name), name, 0, None)._replace(annotation=str(numbers[name])) for name in numbers]
        return Listing(["brightness"], items, codec=NumberLabels())


class Regression:
    def __init__(self, model, preprocessing):
        self.model = model
        self.normalise = Normalise(preprocessing)

    def errors(self, model, batch):
        return model(self.normalise(batch["images"]))[:, 0].float() - batch["labels"]

    def loss_with_parts(self, model, batch):
        errors = self.errors(model, batch)
        parts = {"squared": errors.square().sum(), "absolute": errors.abs().sum()}
        return Loss(parts["squared"] + parts["absolute"], parts)

    @torch.no_grad()
    def evaluate(self, batches, world):
        mine = [error for batch in batches for error in self.errors(self.model.eval(), batch).tolist()]
        errors = [error for part in world.gather(mine) for error in part]
        return {"mae": float(np.abs(errors).mean()), "count": len(errors)} if world.rank == 0 else {}


@dataclass(frozen=True)
class Number:
    value: float


class NumberAnswerer(WholeImageAnswerer):
    def from_outputs(self, outputs, config, top):
        return Number(float(outputs[0]))

    def text(self, row):
        return f"{row['value']:.1f}"


DEFINITION = TaskDefinition("regression", "a regressor", NumberAnswerer(), source=Path(__file__).read_text())


class RegressionSpec(WholeImageSpec):
    definition = DEFINITION
    codec = NumberLabels()
    main_metric = "mae"
    new_metrics = (Metric("mae", "mean error", lower_is_better=True, shown=Shown.EVERYWHERE),)
    new_layouts = {"numbers": NumbersFile()}

    def training(self, recipe, config, model, samples):
        return Training(
            Regression(model, config.preprocessing),
            TrainingTransform(recipe.augment, config.preprocessing, recipe.seed),
            EvaluationTransform(config.preprocessing),
        )

    def score_names(self, config):
        return ["mae"]

    def scoring(self, model, manifest, samples):
        preprocessing = config_of(model).preprocessing
        return Scoring(Regression(model, preprocessing), samples, EvaluationTransform(preprocessing))


RECIPE = {
    "task": "regression",
    "data": {"image_size": 8},
    "model": {"dim": 16, "depths": 1},
    "augment": {"flip": True},
    "train": {"epochs": 12, "batch_size": 12, "lr": 5e-3, "keep_best": "mae"},
}
GOOD_MAE = 0.08  # always answering the mean gives 0.25


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Pictures whose number is their brightness, and a recipe for them."""
    folder = tmp_path_factory.mktemp("regression")
    (folder / "source").mkdir()
    numbers = {f"{number}.png": number / 79 for number in range(80)}
    random = np.random.default_rng(0)
    for name, brightness in numbers.items():
        pixels = 20 + 215 * brightness + random.integers(-20, 20, (8, 8, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / "source" / name)
    (folder / "source/numbers.json").write_text(json.dumps(numbers))
    (folder / "recipe.yaml").write_text(json.dumps(RECIPE | {"data.path": str(folder / "source")}))
    return folder


@pytest.fixture(scope="module")
def _registered():
    tables = (TASKS, DEFINITIONS, METRICS, labels.CODECS, sources.LAYOUTS)
    before = [dict(table) for table in tables]
    register(RegressionSpec())
    yield
    for table, entries in zip(tables, before, strict=True):
        table.clear()
        table.update(entries)


@pytest.fixture(scope="module")
def run(folder, _registered):
    from making import train_here

    train_here(load_recipe(str(folder / "recipe.yaml"), [f"storage={folder / 'runs'}", "name=run"]))
    return folder / "runs/run"


def test_it_trains_with_named_losses_and_keeps_the_lowest_error(run):
    from data_prep.files import Location
    from pipelines.runtime.storage import journal

    reports = [entry["metrics"] for entry in journal.entries_after(Location.of(run), 0)]
    errors = [report["mae"] for report in reports if "mae" in report]
    assert json.loads((run / "result.json").read_text())["mae"] == pytest.approx(min(errors))
    assert min(errors) < GOOD_MAE < max(errors)
    assert reports[0]["loss"] == pytest.approx(reports[0]["loss/squared"] + reports[0]["loss/absolute"])
    assert (run / "review/augmented.png").is_file()


def test_it_is_evaluated_and_listed_by_its_own_metric(run, folder, cli):
    mae = json.loads((run / "result.json").read_text())["mae"]
    assert cli("evaluate", run, "--data", folder / "source")[1] == f"Mean error {mae:.3f} on 8 images (val)\n"
    assert f"|run|{mae:.3f}|" in cli("runs", "--storage", run.parent)[1].replace(" ", "")


def test_it_gives_the_same_answers_by_every_route(run, folder, cli, tmp_path):
    files = [folder / "source/16.png", folder / "source/63.png"]
    values = [row["value"] for row in json.loads(cli("predict", run, *files, "--out", "values.csv", "--json")[1])]
    assert values == pytest.approx([0.2, 0.8], abs=0.1)
    with open(tmp_path / "values.csv") as table:
        assert [float(row["value"]) for row in csv.DictReader(table)] == values
    assert cli("predict", run, files[0])[1] == f"{files[0]}: {values[0]:.1f}\n"
    assert [answer.value for answer in couplformer.Predictor(run)(files)] == values
    assert cli("predict", run, *files, "--out", "values.parquet")[0] == 0
    assert pq.read_table(tmp_path / "values.parquet")["value"].to_pylist() == values

    [logged] = run.parent.glob("mlartifacts/models/*/artifacts")
    script = "import mlflow, sys; model = mlflow.pyfunc.load_model(sys.argv[1]);"
    script += "print(model.predict([open(sys.argv[2], 'rb').read()]).value[0])"
    served = subprocess.check_output([sys.executable, "-c", script, logged, files[0]])
    assert float(served) == pytest.approx(values[0], abs=1e-5)


def test_it_is_exported_and_analysed(run, folder, cli):
    exported = json.loads(cli("export", run, "--out", "model.onnx", "--data", folder / "source", "--json")[1])
    assert exported["mae"] == pytest.approx(exported["model_mae"], abs=1e-5)
    analysis = json.loads(cli("analyze", run, "--data", folder / "source", "--out", "maps", "--json")[1])
    assert 0 < analysis["models"][0]["min_mad"] < 1


def test_it_is_timed(run, cli):
    options = ["--modes", "eager", "train", "--repeats", "1", "--no-memory", "--device", "cpu", "--json"]
    rows = json.loads(cli("benchmark", run, *options)[1])["rows"]
    assert [row["mode"] for row in rows if row["median_ms"] > 0] == ["eager", "train"]


def test_it_is_never_taken_for_a_classifier(run, folder, shards, cli):
    with pytest.raises(couplformer.CouplformerError, match="this model is for regression"):
        couplformer.load(run).config.decide(torch.zeros(1, 1))
    for words, cause in [
        (["train", folder / "recipe.yaml", "augment.mixup=1"], "augment.mixup does not apply to task=regression"),
        (["train", folder / "recipe.yaml", "train.keep_best=top1"], "there is no metric 'top1'"),
        (["evaluate", run, "--data", shards], "the model is for regression"),
    ]:
        status, _, error = cli(*words)
        assert status == 2 and cause in error


def test_a_process_without_the_task_refuses_its_model_by_name(run, folder, cli, monkeypatch):
    monkeypatch.delitem(DEFINITIONS, "regression")
    status, _, error = cli("predict", run, folder / "source/0.png")
    assert status == 2 and "no task 'regression'; it has classification, " in error


@pytest.mark.slow
@pytest.mark.e2e
def test_a_workflow_sweeps_it_on_ray_and_scores_the_trial_with_the_lowest_error(folder, tmp_path):
    sweep = {"recipe": str(folder / "recipe.yaml"), "grid": {"train.lr": [1e-7, 5e-3]}, "asha": {"grace_epochs": 6}}
    stages = {
        "study": {"run": "sweep", "sweep": "study.yaml"},
        "score": {"run": "evaluate", "model": "${study.best}", "data": str(folder / "source")},
    }
    (tmp_path / "study.yaml").write_text(json.dumps(sweep))
    (tmp_path / "flow.yaml").write_text(json.dumps({"ray": {"gpu": False}, "stages": stages}))
    done = subprocess.run([sys.executable, __file__, "workflow", "flow.yaml"], capture_output=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr.decode()

    errors = sorted(json.loads(file.read_text())["mae"] for file in tmp_path.glob("runs/flow/study-*/*/result.json"))
    [scores] = tmp_path.glob("runs/flow/score-*/scores.json")
    assert len(errors) == 2 and errors[0] < GOOD_MAE < errors[1]
    assert json.loads(scores.read_text())["mae"] == pytest.approx(errors[0], abs=1e-5)


if __name__ == "__main__":
    register(RegressionSpec())
    sys.exit(main())
