"""Segmentation, from folders of masks to each command's result."""

import csv
import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from making import answers_of_onnx, served, train_here, weights
from masks import mask_folders, scene
from PIL import Image
from sklearn import metrics

import couplformer
from couplformer.models.backbone import Backbone, OnBackbone
from data_prep.files import Location
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.training.dry_run import dry_run

VALUES = (0, 4, 9)
VOID = 7
SMALL = ["model.init=null", "model.name=couplformer_micro", "model.dim=16", "model.depths=[1,1]", "data.image_size=32"]
SMALL += ["segmentation.channels=16", "train.layer_decay=1", "train.lr=1e-2", "train.warmup_steps=2", "train.epochs=8"]
SMALL += ["data.repeats=1"]


def recipe_for(folder, storage, *words):
    return load_recipe(
        "segment", [*SMALL, "augment.flip=true", f"data.path={folder}", f"storage={storage}", "name=run", *words]
    )


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return mask_folders(tmp_path_factory.mktemp("masks"), values=VALUES, void=VOID)


@pytest.fixture(scope="module")
def run(source, tmp_path_factory):
    storage = tmp_path_factory.mktemp("runs")
    train_here(recipe_for(source, storage, f"data.ignore={VOID}"))
    return storage / "run"


def predicted(cli, run, files, *words):
    rows = json.loads(cli("predict", run, *files, "--json", *words)[1])
    return [np.asarray(Image.open(row["mask"])) for row in rows]


def test_the_scores_are_scikit_learns_on_the_predicted_masks(run, source, cli):
    files = sorted((source / "val/images").iterdir())
    found = np.concatenate([mask.ravel() for mask in predicted(cli, run, files)])
    truth = np.concatenate([np.ravel(Image.open(source / "val/masks" / file.name)) for file in files])
    found, truth = found[truth != VOID], truth[truth != VOID]
    ious = metrics.jaccard_score(truth, found, average=None)
    expected = {"miou": ious.mean(), "pixel_accuracy": metrics.accuracy_score(truth, found), "count": 5}
    expected |= {f"iou/{value}": iou for value, iou in zip(VALUES, ious, strict=True)}
    assert 0.8 < expected["miou"] < 1
    evaluated = json.loads(cli("evaluate", run, "--data", source, "--json")[1])
    for scores in (evaluated, json.loads((run / "result.json").read_text())):
        assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-12)


def test_the_review_lists_the_worst_images_first(run):
    with open(run / "review/mistakes.csv") as table:
        shares = [float(row["share wrong"]) for row in csv.DictReader(table)]
    assert len(shares) == 5 and shares == sorted(shares, reverse=True)
    pictures = {file.stem for file in (run / "review").glob("*.png")}
    assert pictures == {"augmented", "confusion", "mistakes", "worst-images"}


def test_predict_gives_each_class_its_mean_confidence(run, source, cli):
    file = source / "val/images/0.png"
    model = couplformer.load(run)
    image = torch.from_numpy(model.config.preprocessing(Image.open(file)))
    confidence = model(image[None])[0].softmax(0).amax(0).detach().numpy()
    answer = couplformer.Predictor(run)(file)
    np.testing.assert_allclose(answer.confidence, confidence, atol=2e-3)
    expected = {value: confidence[answer.mask == value].mean() for value in VALUES}
    assert cli("predict", run, file, "--out", "a.csv")[0] == 0
    with open("a.csv") as table:
        lines = list(csv.DictReader(table))
    for areas in (json.loads(cli("predict", run, file, "--json")[1])[0]["classes"], lines):
        assert {int(area["value"]): float(area["score"]) for area in areas} == pytest.approx(expected, abs=1e-3)


def test_the_onnx_file_and_the_mlflow_model_give_predicts_masks(run, source, cli, tmp_path):
    files = sorted((source / "val/images").iterdir())[:2]
    expected = predicted(cli, run, files)
    assert cli("predict", run, *files, "--out", "a.parquet")[0] == 0
    stored = [Image.open(io.BytesIO(mask)) for mask in pq.read_table("a.parquet")["mask"].to_pylist()]
    assert len(stored) == 2 and all(map(np.array_equal, expected, stored))
    exported = json.loads(cli("export", run, "--out", "model.onnx", "--data", source, "--json")[1])
    assert exported["miou"] == pytest.approx(exported["model_miou"], abs=1e-3)
    logged = served(run).predict([file.read_bytes() for file in files])["mask"]
    for mask, by_onnx, by_mlflow in zip(expected, answers_of_onnx(tmp_path / "model.onnx", files), logged, strict=True):
        assert np.array_equal(mask, by_onnx) and np.array_equal(mask, Image.open(io.BytesIO(by_mlflow)))


def test_tiles_agree_with_one_pass(run, cli, tmp_path):
    mosaic = np.vstack([np.hstack([scene([row, column])[0] for column in range(4)]) for row in range(4)])
    Image.fromarray(mosaic).save(tmp_path / "large.png")
    [whole], [tiled] = (predicted(cli, run, ["large.png"], "--tile", tile) for tile in (512, 96))
    assert tiled.shape == (160, 192) and (whole == tiled).mean() > 0.98


def test_it_is_analysed_timed_and_listed(run, source, cli):
    analysis = json.loads(cli("analyze", run, "--data", source, "--out", "maps", "--no-mlflow", "--json")[1])
    assert 0 < analysis["models"][0]["min_mad"] < 1
    assert "miou" in cli("runs", "--storage", run.parent)[1]

    from couplformer.benchmark.cases import Case, Subject

    subject = Subject.parse(str(run), ["train"])
    Case(subject, "train", (40, 40), 2, "fp32", torch.device("cpu")).prepare(run)()
    assert Case(subject, "optimized", (40, 40), 2, "fp32", torch.device("cpu")).prepare(run)().shape == (2, 3, 40, 40)


def test_it_continues_from_a_checkpoint_to_the_same_weights(run, source, tmp_path):
    copy = shutil.copytree(run.parent, tmp_path / "runs") / "run"
    (copy / "result.json").unlink()
    for folder in (copy / "model", max((copy / "checkpoints").iterdir())):
        shutil.rmtree(folder)
    train_here(recipe_for(source, copy.parent, f"data.ignore={VOID}"))
    torch.testing.assert_close(weights(copy), weights(run), rtol=0, atol=0)


def test_a_run_from_a_segmenter_takes_its_head_and_its_ignored_value(run, source, tmp_path):
    from pipelines.runtime.inputs.data import open_data
    from pipelines.runtime.training.plan import make_plan

    words = [f"data.path={source}", f"model.init={run}", f"storage={tmp_path}"]
    plan = make_plan(
        load_recipe("segment", words), Location.of(tmp_path), open_data(str(source), Location.of(tmp_path))
    )
    assert plan.config.classes == ["0", "4", "9"] and plan.config.segmenter == couplformer.load(run).config.segmenter
    torch.testing.assert_close(plan.starting_weights(), weights(run), rtol=0, atol=0)


def test_255_is_a_class_only_where_another_value_is_ignored(tmp_path):
    from pipelines.runtime.inputs.data import open_data
    from pipelines.runtime.training.plan import outline

    source = mask_folders(tmp_path / "source", (("train", 6),))
    manifest = open_data(str(source), Location.of(tmp_path)).manifest
    for ignore, classes in [("255", "0 1 2"), ("0", "1 2 255"), ("null", "0 1 2 255")]:
        assert outline(recipe_for(source, tmp_path, f"data.ignore={ignore}"), manifest)[0].classes == classes.split()
    assert dry_run(recipe_for(source, tmp_path))["classes"] == ["0", "1", "2"]


def test_mistakes_are_refused_by_name(run, source, shards, cli, tmp_path):
    other = mask_folders(tmp_path / "other", (("val", 2),), values=(0, 4, 5))
    for words, cause in [
        (["evaluate", run, "--data", other], "does not know 1 of the data's classes, such as '5'"),
        (["evaluate", run, "--data", shards], "the model is for segmentation"),
        (["train", "quickstart", f"data.path={source}", "--dry-run"], "is data for segmentation"),
        (["train", "quickstart", "data.ignore=3"], "data.ignore does not apply"),
        (["train", "segment", *SMALL, "augment.mixup=1"], "augment.mixup does not apply"),
        (["train", "segment", *SMALL, "segmentation.min_scale=3"], "must not be above"),
    ]:
        status, _, error = cli(*words)
        assert status == 2 and cause in error


def test_a_vit_of_an_earlier_release_goes_on_at_its_own_rate(source, tmp_path, monkeypatch):
    def without_upsamplers(self, *arguments, build=Backbone.__init__):
        build(self, *arguments)
        self.load_state_dict({key: one for key, one in self.state_dict().items() if "upsamplers" not in key})

    words = ["model.name=test_vit", "model.init=null", "data.image_size=32", "data.repeats=1", f"data.ignore={VOID}"]
    words += ["train.epochs=2", "train.eval_every=1", f"data.path={source}", f"storage={tmp_path}", "name=run"]
    with monkeypatch.context() as as_it_was:
        as_it_was.setattr(Backbone, "__init__", without_upsamplers)
        as_it_was.setattr(OnBackbone, "layer_decay_power", 1)
        train_here(load_recipe("segment", words))
    whole = weights(run := tmp_path / "run")
    (run / "result.json").unlink()
    for folder in (run / "model", max((run / "checkpoints").iterdir())):
        shutil.rmtree(folder)
    train_here(load_recipe("segment", words))
    torch.testing.assert_close(weights(run), whole, rtol=0, atol=0)


def test_parquet_parts_of_an_earlier_release_get_an_empty_score(run, source, cli, tmp_path):
    assert cli("predict", run, source / "val/images/0.png", "--out", "rows.parquet")[0] == 0
    [row] = pq.read_table(part := tmp_path / "rows.parquet/part-000000.parquet").to_pylist()
    for area in row["classes"]:
        del area["score"]
    pq.write_table(pa.Table.from_pylist([row]), part)
    record = json.loads((file := tmp_path / "rows.parquet/_plan/prediction.json").read_text())
    file.write_text(json.dumps(record | {"format_version": 1}))

    assert cli("predict", run, source / "val/images/1.png", "--out", "rows.parquet")[0] == 0
    old, new = pa.concat_tables(map(pq.read_table, sorted(part.parent.glob("part-*")))).to_pylist()
    assert old == row | {"classes": [area | {"score": None} for area in row["classes"]]}
    assert new["classes"][0]["score"] > 0
