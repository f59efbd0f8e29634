"""Detection through the ordinary commands."""

import csv
import json
import shutil
import subprocess

import mlflow
import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest
import torch
from making import BIN, ROOT, train_here, weights
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from shapes import DETECTOR, coco_layout

import couplformer
from data_prep.dataset import PreparedSet
from data_prep.files import Location
from data_prep.order import epoch_order
from data_prep.preparation import prepare
from pipelines.runtime.config.loading import load_recipe, validate
from pipelines.runtime.errors import UsageError
from pipelines.runtime.storage.run_folder import Checkpoints
from pipelines.runtime.tasks import box_review
from pipelines.runtime.tracking.logged_model import files_of
from pipelines.runtime.training.plan import make_plan
from pipelines.sweeping.definition import load_sweep
from pipelines.sweeping.trials import list_trials


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("detection")
    prepare(coco_layout(root / "coco"), root / "shards")
    return root


@pytest.fixture(scope="module")
def recipe(data, finished_run):
    def recipe(name, *overrides, base=DETECTOR):
        places = [
            f"data.path={data / 'shards'}",
            f"storage={data}",
            f"mlflow.uri=sqlite:///{finished_run.parent}/mlflow.db",
        ]
        return load_recipe("coco-small", [*places, f"name={name}", *base, *overrides])

    return recipe


@pytest.fixture(scope="module")
def detector(data, recipe):
    train_here(recipe("detector", "train.epochs=25", "train.eval_every=25", "train.lr=4e-3", "train.warmup_steps=5"))
    return data / "detector"


def test_the_truth_survives_shards_resizing_and_the_way_back(data, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from detection_truth import round_trip

    scores = round_trip(data / "shards", "val", (200, 333))
    assert scores["box_ap"] > 0.99 and scores["mask_ap"] > 0.9


def test_it_learns_and_pycocotools_gives_its_results_file_the_same_scores(detector, data, cli):
    result = json.loads((detector / "result.json").read_text())
    assert result["box_ap50"] > 0.5 and result["mask_ap50"] > 0.5 and result["count"] == 5
    scores = json.loads(cli("evaluate", detector, "--data", data / "shards", "--json")[1])
    truth = COCO(data / "coco/annotations/instances_val2017.json")
    for number, annotation in enumerate(truth.dataset["annotations"], 1):  # pycocotools needs ids from 1, and areas
        annotation |= {"id": number, "area": 1}
    truth.dataset["info"] = {}
    truth.createIndex()
    for name, kind in (("box_ap", "bbox"), ("mask_ap", "segm")):
        judge = COCOeval(truth, truth.loadRes(scores["out"]), kind)
        judge.evaluate(), judge.accumulate(), judge.summarize()
        assert judge.stats[0] == pytest.approx(scores[name]) == pytest.approx(result[name], abs=1e-3)


def test_the_review_lists_and_draws_a_miss_and_a_false_alarm(detector, data, cli, tmp_path):
    def reviewed(source):
        status, out, error = cli("evaluate", detector, "--data", source, "--review", "review", "--json", "--overwrite")
        assert status == 0, error
        tables = (tmp_path / "review" / f"{name}.csv" for name in ("classes", "mistakes"))
        return json.loads(out), *(list(csv.DictReader(file.open())) if file.exists() else [] for file in tables)

    scores, classes, before = reviewed(data / "shards")
    assert np.mean([float(row["ap50"]) for row in classes if row["ap50"]]) == pytest.approx(scores["box_ap50"])
    assert (detector / "review/precision-recall.png").is_file()

    # Once each object has moved in the labels, every sure answer is a false alarm, and every object is missed.
    file = shutil.copytree(data / "coco", tmp_path / "moved") / "annotations/instances_val2017.json"
    content = json.loads(file.read_text())
    for annotation in content["annotations"]:
        annotation |= {"bbox": [0, 0, 3, 3], "segmentation": [[0, 0, 3, 0, 3, 3, 0, 3]]}
    file.write_text(json.dumps(content))
    _, _, after = reviewed(tmp_path / "moved")
    found = sum(int(row["found"]) for row in classes)
    assert found and len(after) == len(before) + 2 * found
    drawn = np.asarray(Image.open(tmp_path / "review/mistakes.png"))[40:]  # below the legend
    assert all((drawn == box_review.COLOURS[kind]).all(2).sum() > 100 for kind in ("missed", "false alarm"))


def test_predict_draws_on_a_copy_and_the_mlflow_model_agrees(detector, data, cli, finished_run, monkeypatch):
    files = [data / "coco/val2017/1.png", data / "coco/train2017/1.png"]
    rows = json.loads(cli("predict", detector, *files, "--min-score", "0.3", "--json")[1])
    assert rows[0]["drawn"] != rows[1]["drawn"] and {one["label"] for one in rows[0]["objects"]} == {"square", "disc"}
    before, after = (np.asarray(Image.open(file), int) for file in (files[0], rows[0]["drawn"]))
    assert np.abs(after - before).max() > 100
    assert cli("predict", detector, *files, "--min-score", "0.3", "--out", "a.parquet")[0] == 0
    assert pq.read_table("a.parquet")["objects"].to_pylist() == [row["objects"] for row in rows]

    client = mlflow.MlflowClient(f"sqlite:///{finished_run.parent}/mlflow.db")
    run = client.get_run(json.loads((detector / "result.json").read_text())["mlflow_run_id"])
    script = "import mlflow, sys; model = mlflow.pyfunc.load_model(sys.argv[1]);"
    script += "print(model.predict([open(sys.argv[2], 'rb').read()]).x[0])"
    command = [BIN / "python", "-c", script, str(files_of(client, run.info.run_id)), files[0]]
    assert float(subprocess.check_output(command)) == pytest.approx(rows[0]["objects"][0]["box"][0], abs=0.02)


def test_its_onnx_file_scores_as_it_does(detector, data, cli, tmp_path):
    status, out, error = cli("export", detector, "--out", "a.onnx", "--data", data / "shards", "--json")
    assert status == 0, error
    scores = json.loads(out)
    result = json.loads((detector / "result.json").read_text())
    for name in ("box_ap", "mask_ap"):
        assert scores[name] == pytest.approx(result[name], abs=5e-3)
    assert scores["model_box_ap"] == pytest.approx(result["box_ap"], abs=1e-3) and "results" not in scores
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(tmp_path / "a.onnx").metadata_props}
    assert metadata["category_ids"] == [0, 7, 90] and metadata["preprocessing"]["fit"] == "within"


def test_it_is_analysed_on_wide_and_tall_images_and_benchmarked(detector, data, cli, tmp_path):
    def analysed(*words):
        status, out, error = cli("analyze", detector, "--data", data / "shards", "--out", "maps", "--json", *words)
        assert status == 0, error
        return json.loads(out)["models"][0]

    together = analysed("--no-mlflow")
    assert together == pytest.approx(analysed("--no-mlflow", "--batch-size", "1"), abs=1e-5)
    assert together["images"] == 5 and (tmp_path / "maps/factors.png").is_file()
    words = ["--modes", "eager", "--batch-sizes", "1", "--repeats", "1", "--no-memory", "--no-mlflow", "--json"]
    [row] = json.loads(cli("benchmark", detector, *words)[1])["rows"]
    assert (row["status"], row["height"], row["width"]) == ("ok", 48, 64)


def test_a_run_continues_exactly(recipe, data, monkeypatch):
    noisy, save = (
        ["detection.min_scale=0.6", "model.drop_path_rate=0.2", "train.checkpoint_minutes=0"],
        Checkpoints.save,
    )

    def failing(self, step, *arguments):
        if step == 3:
            raise KeyboardInterrupt
        save(self, step, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoints, "save", failing)
        train_here(recipe("broken", *noisy))
    for name in ("broken", "straight"):
        train_here(recipe(name, *noisy))
    torch.testing.assert_close(weights(data / "broken"), weights(data / "straight"), rtol=0, atol=0)


def test_a_runs_batches_are_grouped_and_a_detector_hands_down_its_heads(detector, data):
    recipe = validate(
        {"task": "detection", "data": {"path": "-"}, "model": {"init": str(detector)}, "train": {"batch_size": 2}}
    )
    plan = make_plan(recipe, Location.of(data), prepared := PreparedSet(data / "shards"))
    assert plan.config.detector["smallest_anchor"] == 12 and plan.starting_weights().keys() == weights(detector).keys()
    samples = prepared.split("train")
    sampler = plan.task.training(plan.recipe, plan.config, couplformer.load(detector), samples).sampler
    for epoch in range(5):
        assert all(len(set(samples.width[step])) == 1 for step in epoch_order(samples.shard, 0, epoch, 2, sampler))


def test_boxes_alone_give_faster_rcnn_on_a_backbone_from_a_classifier(finished_run, data, tmp_path):
    tree = {"task": "detection", "data": {"path": str(coco_layout(tmp_path / "boxes", masks=False)), "image_size": 48}}
    (tmp_path / "mine.yaml").write_text(json.dumps(tree | {"model": {"init": str(finished_run)}}))
    words = [f"storage={tmp_path}", f"mlflow.uri=sqlite:///{finished_run.parent}/mlflow.db", "detection.channels=8"]
    words += ["train.batch_size=2", "train.max_steps=1", "train.lr=1e-9", "detection.proposals=16"]
    result = train_here(load_recipe(str(tmp_path / "mine.yaml"), [*words, "name=run"]))
    assert "box_ap" in result and "mask_ap" not in result and not (tmp_path / "run/init.safetensors").exists()
    source, model = couplformer.load(finished_run), couplformer.load(tmp_path / "run")
    torch.testing.assert_close(model.backbone.body.stages.state_dict(), source.stages.state_dict())
    assert model.config.preprocessing.mean == source.config.preprocessing.mean and model.config.category_ids == [
        0,
        7,
        90,
    ]
    with pytest.raises(UsageError, match="has boxes but no masks"):
        train_here(load_recipe(str(tmp_path / "mine.yaml"), [*words, "detection.masks=true"]))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train data.path={data}", "is data for detection, and this recipe is for classification"),
        ("train coco-small data.path={shards}", "is data for classification"),
        ("train coco-small augment.mixup=1", "augment.mixup does not apply to task=detection"),
        ("train detection.channels=8", "detection.channels does not apply"),
        ("train coco model.init={classifier}", "model.init is a couplformer_micro, not a couplformer_tiny"),
        ("train coco-small model.init={classifier}", "in the model to start from"),
        ("evaluate {classifier} --data {data}", "the model is for classification"),
        ("evaluate {detector} --data {data} --int8", "--int8 does not apply, since this model is a detector"),
        ("train task=detction", "no task 'detction'; it has classification, multilabel, detection"),
    ],
)
def test_mistakes(cli, arguments, cause, data, detector, shards, finished_run):
    places = {"data": data / "shards", "shards": shards, "detector": detector, "classifier": finished_run}
    status, _, error = cli(*arguments.format(**places).split())
    assert status == 2 and cause in error


@pytest.mark.slow
@pytest.mark.e2e
def test_two_workers_train_in_a_sweep_and_score_as_one_does(data, cli, detector, tmp_path):
    def command(*words):
        done = subprocess.run([BIN / "couplformer", *words, "--json"], capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    one = json.loads(cli("evaluate", detector, "--data", data / "shards", "--out", "one.json", "--json")[1])
    two = command(
        "evaluate", detector, "--data", data / "shards", "--out", "two.json", "--workers", "2", "--device", "cpu"
    )
    assert one.pop("class_counts") == two.pop("class_counts")
    assert one.pop("intervals") == {name: pytest.approx(ends) for name, ends in two.pop("intervals").items()}
    assert one["box_ap"] > 0 and one | {"out": 0} == pytest.approx(two | {"out": 0}, abs=1e-9) and two["count"] == 5

    (tmp_path / "mine.yaml").write_text("recipe: coco-small")
    words = [f"data.path={data / 'shards'}", *DETECTOR, "ray.workers=2", "ray.gpu=false", "train.batch_size=4"]
    assert list_trials(load_sweep(str(tmp_path / "mine.yaml"), words))[0].recipe.task == "detection"
    (trial,) = command("sweep", "mine.yaml", *words)["trials"]
    assert (trial["status"], trial["steps"]) == ("finished", 2) and "box_ap" in trial
