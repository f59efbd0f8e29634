import csv
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from making import ROOT, picture, small_recipe, train_here, weights
from mlflow import MlflowClient
from PIL import Image

import couplformer
from data_prep.files import Location
from data_prep.images import decode
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.errors import UsageError
from pipelines.runtime.storage import journal
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tracking.logged_model import files_of


@pytest.fixture(scope="module")
def strips(tmp_path_factory):
    """Wide pictures, few of them bad, whose classes overlap in brightness."""
    root, random = tmp_path_factory.mktemp("strips"), np.random.default_rng(0)
    for split, scale in (("train", 2), ("val", 1)):
        for name, count, level in (("=bad", 8, 100), ("007", 40, 130)):
            (root / split / name).mkdir(parents=True)
            for number in range(scale * count):
                image = picture((level + int(random.normal(0, 14)),) * 3, (60, 10), [scale, number])
                image.save(root / split / name / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def tuned(strips, finished_run, tmp_path_factory):
    storage = tmp_path_factory.mktemp("tuned")
    words = [f"data.path={strips}", f"model.init={finished_run}", "model.in_chans=1", "data.image_size=[8, 24]"]
    words += ["data.balanced=true", "train.batch_size=16", "train.patience=2", f"storage={storage}", "name=run"]
    words += ["train.fit_head=false"]
    return storage / "run", train_here(load_recipe("finetune", words))


def test_the_best_and_the_last_model_are_kept_and_score_as_recorded(tuned, strips, cli):
    run, result = tuned
    scored = [entry for entry in journal.entries_after(Location.of(run), 0) if "macro_f1" in entry["metrics"]]
    reached = max(scored, key=lambda entry: entry["metrics"]["macro_f1"])
    best = max(scored, key=lambda entry: (entry["metrics"]["macro_f1"], -entry["metrics"]["eval_loss"]))
    assert (result["best_step"], result["steps"]) == (best["step"], reached["step"] + 2 * 6)
    assert "Ended early: no better macro_f1" in cli("train", run / "recipe.yaml")[1]
    assert re.search(rf"\| =bad +\| \d+ +\| {result['precision/_bad']:.3f}", cli("evaluate", run, "--data", strips)[1])
    assert result["out_of_patience"] and not result["stopped_early"] and result["macro_f1"] > 0.6
    for model, expected in ((run, best["metrics"]), (run / "last", scored[-1]["metrics"])):
        scores = json.loads(cli("evaluate", model, "--data", strips, "--json", "--review", "seen")[1])
        for key in ("macro_f1", "pr_auc", "eval_loss", "threshold", "recall/_bad"):
            assert scores[key] == pytest.approx(expected[key], abs=1e-5)
    assert weights(run)["stem.proj.weight"].shape[1] == 1


def test_mlflow_gets_the_pictures_and_the_scores_of_each_class(tuned):
    run, result = tuned
    client = MlflowClient(f"sqlite:///{run.parent}/mlflow.db")
    logged = {file.path.removeprefix("review/") for file in client.list_artifacts(result["mlflow_run_id"], "review")}
    pairs = {f"{name}.{kind}" for name in ("mistakes", "thresholds") for kind in ("csv", "png")}
    assert logged == {"augmented.png", "confusion.png", "classes.csv", *pairs}
    metrics = client.get_run(result["mlflow_run_id"]).data.metrics
    assert metrics["best/recall/_bad"] == result["recall/_bad"] and metrics["macro_f1"] == result["last_macro_f1"]
    mistakes = list(csv.DictReader((run / "review/mistakes.csv").open()))
    assert len(mistakes) == round(48 * (1 - result["top1"] / 100))
    assert all(row["label"].lstrip("'") in row["image"] and row["label"] != row["predicted"] for row in mistakes)
    assert np.ptp(np.asarray(Image.open(run / "review/augmented.png")), axis=2).max() == 0  # grey, as the model sees it


def test_predict_applies_the_threshold_and_writes_text_as_text(tuned, strips, cli, tmp_path):
    run, result = tuned
    (tmp_path / "-broken.png").write_bytes(b"no picture")
    status, out, _ = cli("predict", run, strips / "val", "./-broken.png", "--out", "answers.csv")
    *rows, broken = csv.DictReader((tmp_path / "answers.csv").open(), quoting=csv.QUOTE_NONNUMERIC)
    assert status == 2 and "1 of the 49" in out and "cannot be read" in broken["error"]
    assert {row["label"] for row in rows} == {"007", "'=bad"}
    for row in rows:
        is_bad = row["label"] == "'=bad"
        assert is_bad == ((row["score"] if is_bad else 1 - row["score"]) > result["threshold"])
    assert np.mean([row["label"].lstrip("'") in row["image"].split("/") for row in rows]) == pytest.approx(
        result["top1"] / 100
    )


@pytest.mark.slow
def test_exported_models_decide_as_predict_does(tuned, strips, cli, tmp_path):
    import mlflow

    run, result = tuned
    logged = files_of(MlflowClient(f"sqlite:///{run.parent}/mlflow.db"), result["mlflow_run_id"])
    run = shutil.copytree(logged.removeprefix("file://"), tmp_path / "model")
    # The chosen threshold may decide as the largest logit does. One that halves the images cannot.
    answers = json.loads(cli("predict", run, strips / "val", "--json")[1])
    threshold = np.median([row["score"] if row["label"] == "=bad" else 1 - row["score"] for row in answers])
    (run / "config.json").write_text(
        json.dumps(json.loads((run / "config.json").read_text()) | {"threshold": threshold})
    )
    rows, config = json.loads(cli("predict", run, strips / "val", "--json")[1]), couplformer.load(run).config
    files = [open(row["image"], "rb").read() for row in rows]  # noqa: SIM115
    assert cli("export", run, "--out", "model.onnx")[0] == 0
    images = np.stack([config.preprocessing(decode(file)) for file in files])
    [labels] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["labels"], {"images": images})
    served = mlflow.pyfunc.load_model(str(run))
    assert [config.classes[label] for label in labels] == [row["label"] for row in rows]
    assert served.predict(files)["label"].tolist() == [row["label"] for row in rows]

    row = next(row for row in rows if row["label"] != row["top"][0]["label"])
    program = (ROOT / "tests/support/earlier_manual.py").read_text()
    label, score = subprocess.check_output(
        [sys.executable, "-c", program, "model.onnx", row["image"]], text=True
    ).split()
    assert (label, float(score)) == (row["label"], pytest.approx(row["score"], abs=1e-4))


def test_the_best_loss_is_the_lowest(strips, tmp_path):
    result = train_here(small_recipe(strips, tmp_path, "train.keep_best=eval_loss", "train.epochs=3"))
    entries = journal.entries_after(Location.of(tmp_path / "run"), 0)
    losses = [entry["metrics"]["eval_loss"] for entry in entries if "eval_loss" in entry["metrics"]]
    assert result["eval_loss"] == pytest.approx(min(losses)) and min(losses) < max(losses) - 1e-3


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train.keep_best=top1", "must not be done on test"),
        ("train.keep_best=recall/teal data.holdout=auto", "recall/red"),
        ("train.keep_best=macro_f2", "Did you mean macro_f1?"),
        ("train.patience=2", "needs train.keep_best"),
        ("train.freeze_backbone=true", "needs model.init"),
        ("train.threshold=0.3", "for two classes"),
        ("train.class_weights=[1,2]", "each of the 3 classes: blue, green, red"),
        ("train.class_weights=balanced data.balanced=true", "twice"),
        ("model.in_chans=4", "1 (grey)"),
        ("data.fit=pad data.crop_pct=0.9", "whole picture"),
    ],
)
def test_settings_that_cannot_work_are_refused(shards, tmp_path, words, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        train_here(small_recipe(shards, tmp_path, *words.split()))
    assert not RunFolder(Location.of(tmp_path / "run")).exists()
