"""Several labels on an image, from a table to each command's result."""

import csv
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from making import answers_of_onnx, served, small_recipe, train_here
from masks import label_table
from sklearn import metrics

import couplformer
from couplformer.tasks.multilabel.training import MultiLabel, best_threshold
from couplformer.training.mixing import mix_pairs
from couplformer_settings.training import AugmentSettings
from data_prep.dataset import PreparedSet
from data_prep.preparation import prepare
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.training.plan import outline

LABELS = ["blue", "green", "red"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return label_table(tmp_path_factory.mktemp("tags"))


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    storage = tmp_path_factory.mktemp("runs")
    words = ["train.epochs=5", "train.threshold=true", "train.keep_best=map", "augment.mixup=0.2", "augment.crop=false"]
    train_here(small_recipe(table, storage, *words))
    return storage / "run"


def test_the_scores_are_scikit_learns_on_predicts_answers(run, table, cli):
    with open(table) as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "val"]
    truth = np.array([[int(row[name]) for name in LABELS] for row in rows])
    answers = json.loads(cli("predict", run, *(table.parent / row["image"] for row in rows), "--json")[1])
    scores = [[answer["scores"][name] for name in LABELS] for answer in answers]
    given = [[name in answer["labels"] for name in LABELS] for answer in answers]
    expected = {
        "map": metrics.average_precision_score(truth, scores),
        "macro_f1": metrics.f1_score(truth, given, average="macro"),
        "micro_f1": metrics.f1_score(truth, given, average="micro"),
        "ap/red": metrics.average_precision_score(truth, scores, average=None)[2],
        "recall/blue": metrics.recall_score(truth, given, average=None)[0],
    }
    assert 0.8 < expected["map"] < 1 and not truth.any(1).all()  # some labels are wrong on purpose
    evaluated = json.loads(cli("evaluate", run, "--data", table, "--json")[1])
    for found in (evaluated, json.loads((run / "result.json").read_text())):
        assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-12)
    with open(run / "review/mistakes.csv") as file:
        wrong = {row["image"] for row in csv.DictReader(file)}
    assert wrong == {row["image"] for row, differs in zip(rows, (truth != given).any(1), strict=True) if differs}


def test_the_onnx_file_and_the_mlflow_model_apply_the_saved_thresholds(run, table, cli, tmp_path):
    assert len(set(couplformer.load(run).config.thresholds)) == 3
    files = sorted(table.parent.glob("*.png"))
    expected = [sorted(row["labels"]) for row in json.loads(cli("predict", run, *files, "--json")[1])]
    assert cli("predict", run, *files, "--out", "a.parquet")[0] == 0
    assert list(map(sorted, pq.read_table("a.parquet")["labels"].to_pylist())) == expected
    assert cli("export", run, "--out", "model.onnx")[0] == 0
    by_onnx = [np.array(LABELS)[flags].tolist() for flags in answers_of_onnx(tmp_path / "model.onnx", files)]
    by_mlflow = list(map(json.loads, served(run).predict([file.read_bytes() for file in files])["labels"]))
    assert expected == by_onnx == by_mlflow and [] in expected and LABELS in expected


def test_the_command_reports_a_finished_run_in_its_own_tasks_words(run, cli):
    status, out, _ = cli("train", run / "recipe.yaml", "task=classification", "name=run")
    assert status == 0 and out.startswith("mAP 0.")


@pytest.mark.parametrize("seed", range(10))
def test_no_threshold_beats_the_chosen_one(seed):
    random = np.random.default_rng(seed)
    truth = random.random(30) < 0.3
    logits = np.round(truth + random.normal(size=30), 1)
    chosen = metrics.f1_score(truth, 1 / (1 + np.exp(-logits)) > best_threshold(truth, logits))
    assert chosen == pytest.approx(max(metrics.f1_score(truth, logits > cut) for cut in logits))


def test_mixed_labels_are_each_images_share():
    flags = np.array([[1, 1, 0], [1, 0, 1]], dtype=np.float32)
    images = np.stack([np.zeros((8, 8, 3), np.uint8), np.full((8, 8, 3), 255, np.uint8)])
    mixed = mix_pairs(images, flags, np.arange(2), AugmentSettings(cutmix=1.0), seed=3)
    share = float((images[0] == 0).mean())
    batch = {key: torch.from_numpy(value) for key, value in (mixed | {"images": images, "labels": flags}).items()}
    logits = torch.zeros(2, 3, requires_grad=True)
    preprocessing = couplformer.preprocessing.Preprocessing((8, 8), (0,) * 3, (1,) * 3)
    MultiLabel(None, preprocessing, LABELS, None).loss_with_parts(lambda _: logits, batch).total.backward()
    assert 0 < share < 1 and (0.5 - 3 * logits.grad[0]).tolist() == pytest.approx([1, share, 1 - share], abs=1e-6)


def test_rare_labels_count_for_more(table, tmp_path):
    from pipelines.runtime.tasks.multilabel import _positive_weights

    shares = np.array([0.8, 0.1, 0.0])
    assert _positive_weights(small_recipe(table, tmp_path), shares) == pytest.approx([1, 3, 100])
    balanced = small_recipe(table, tmp_path, "train.class_weights=balanced")
    assert _positive_weights(balanced, shares) == pytest.approx([1, 9, 100])


def test_several_labels_keep_a_classifiers_size_and_warn_of_a_missing_column(finished_run, cli, tmp_path):
    table = label_table(tmp_path)
    prepare(table, tmp_path / "set")
    recipe = load_recipe("quickstart", ["model.name=auto", f"model.init={finished_run}", f"data.path={table}"])
    assert outline(recipe, PreparedSet(tmp_path / "set").manifest)[0].preprocessing.size == (16, 16)

    train_here(small_recipe(tmp_path / "set", tmp_path, "train.max_steps=1"))
    table.write_text("\n".join(line.rpartition(",")[0] for line in table.read_text().splitlines()))
    status, out, error = cli("evaluate", "run", "--data", table, "--json")
    assert status == 0 and json.loads(out)["count"] == 24 and "never names the labels ['blue']" in error
