"""Models and data of different kinds together: each pair works, or is refused with its cause."""

import json
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import tifffile
import timm
import torch
from making import class_folders, small_recipe, train_here
from masks import label_table
from PIL import Image
from shapes import coco_layout

import couplformer
from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig, attach_config, build
from couplformer.transfer import starting_weights
from data_prep.dataset import PreparedSet
from data_prep.files import Location
from data_prep.preparation import PrepareOptions, prepare
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.errors import UsageError
from pipelines.runtime.scoring import locality
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.training.plan import check_model, make_plan, outline
from pipelines.sweeping.costs import measure_costs, stored_costs
from pipelines.sweeping.final_scores import lacks_test_scores, stored_test_scores

BRIEF = "train.max_steps=1"


def deep_set(root, channels, dtype="uint16"):
    """Write 12-bit TIFFs under `root/source`, and prepare them as `root/set`."""
    random = np.random.default_rng(0)
    for number in range(12):
        folder = root / "source" / ("train" if number < 8 else "val") / ("blue", "red")[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        bands = random.integers(4096, size=(16, 16, channels)).astype(dtype).squeeze()
        tifffile.imwrite(folder / f"{number}.tif", bands, photometric="rgb" if channels == 3 else "minisblack")
    prepare(root / "source", root / "set")
    return root / "set"


@pytest.fixture(scope="module")
def grey(tmp_path_factory):
    """A folder with a deep grey set, a run at `full` depth, and one on its images in `eight` bits."""
    root = tmp_path_factory.mktemp("grey")
    train_here(small_recipe(deep_set(root, 1), root, BRIEF, "name=full", "model.stem=whitened"))
    prepare(root / "source", root / "pictures", PrepareOptions(pixel_range=(0, 5000)))
    train_here(small_recipe(root / "pictures", root, BRIEF, "name=eight", "data.fit=pad"))
    return root


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_an_8_bit_model_refuses_a_set_of_deep_colours(finished_run, cli, tmp_path, dtype):
    data = deep_set(tmp_path, 3, dtype)
    for words in (["evaluate", finished_run, "--data", data], ["predict", finished_run, data, "--out", "a.parquet"]):
        status, _, error = cli(*words)
        assert status == 2 and "the model takes 8-bit RGB" in error and "--depth 8" in error


def test_an_8_bit_model_gives_a_deep_grey_set_the_answers_of_its_own(grey, cli):
    scores = []
    for name in ("set", "pictures"):
        status, _, error = cli("predict", grey / "eight", grey / name, "--out", f"{name}.parquet")
        assert status == 0, error
        scores.append({row["image"]: row["score"] for row in pq.read_table(f"{name}.parquet").to_pylist()})
    assert scores[0] == pytest.approx(scores[1], abs=1e-6)


def test_a_model_of_photographs_is_not_shown_a_12_bit_set_as_nearly_black(grey, finished_run, cli):
    status, _, error = cli("predict", finished_run, grey / "set", "--out", "a.parquet")
    assert status == 2 and "no pixel range" in error and "--depth 8" in error


def test_analyze_reads_the_picture_for_each_model(grey, cli, monkeypatch):
    given = []
    usual = locality.analyse
    monkeypatch.setattr(locality, "analyse", lambda *arguments: given.append(arguments[-1]) or usual(*arguments))
    picture = ["--picture", grey / "source/val/red/9.tif", "--no-mlflow"]
    status, _, error = cli("analyze", grey / "full", grey / "eight", "--data", grey / "set", "--out", "out", *picture)
    assert status == 0, error
    assert given[0].dtype == np.uint16 and isinstance(given[1], Image.Image)


def test_a_whitened_stem_starts_from_a_run_on_the_same_deep_data(grey, tmp_path):
    recipe = small_recipe(grey / "set", tmp_path, BRIEF, f"model.init={grey / 'full'}")
    check_model(recipe)
    assert train_here(recipe)["steps"] == 1


def test_a_teacher_of_five_bands_is_refused_before_its_features_are_tried(shards, tmp_path):
    train_here(small_recipe(deep_set(tmp_path, 5), tmp_path, BRIEF))
    with pytest.raises(UsageError, match="the teacher was trained at full depth"):
        check_model(small_recipe(shards, tmp_path, "name=b", f"distill.teacher={tmp_path}/run", "distill.features=1"))


def test_a_teacher_needs_images_that_were_scaled_as_its_own_were(grey, tmp_path):
    prepare(grey / "source", tmp_path / "brighter", PrepareOptions(pixel_range=(0, 2000)))
    teacher = f"distill.teacher={grey / 'eight'}"
    with pytest.raises(UsageError, match=r"from 0 to 2000, unlike the teacher's data.*--pixel-range 0(\.0)? 5000"):
        train_here(small_recipe(tmp_path / "brighter", tmp_path, BRIEF, teacher))
    with pytest.raises(UsageError, match=r"only 8-bit RGB images.*--pixel-range 0(\.0)? 5000"):
        train_here(small_recipe(grey / "set", tmp_path, BRIEF, teacher))
    assert train_here(small_recipe(grey / "pictures", tmp_path, BRIEF, teacher))["steps"] == 1


def test_agreement_with_a_teacher_is_no_score_on_test(tmp_path):
    for split, count in (("train", 8), ("test", 2)):
        class_folders(tmp_path / "source" / split, count, ["blue", "red"], seed=count)
    prepare(tmp_path / "source", data := tmp_path / "set")
    taught = [f"distill.teacher={tmp_path / 'teacher'}", "distill.labels=0"]
    results = [train_here(small_recipe(data, tmp_path, BRIEF, *words)) for words in (["name=teacher"], taught)]
    assert [result["split"] for result in results] == ["test", "test"]
    teacher, student = (stored_test_scores(RunFolder(Location.of(tmp_path / name))) for name in ("teacher", "run"))
    assert teacher["top1"] == results[0]["top1"] and student is None


def test_without_labels_the_teachers_threshold_decides_and_test_is_not_scored(tmp_path):
    for split, count in (("train", 8), ("val", 2), ("test", 2)):
        class_folders(tmp_path / "source" / split, count, ["blue", "red"], seed=count + len(split))
    prepare(tmp_path / "source", data := tmp_path / "set")
    train_here(small_recipe(data, tmp_path, "name=teacher", "train.epochs=8", "train.threshold=0.9999"))
    taught = [f"distill.teacher={tmp_path / 'teacher'}", "distill.labels=0", "train.epochs=8"]
    result = train_here(small_recipe(data, tmp_path, *taught))
    files = sorted((tmp_path / "source/val").rglob("*.png"))
    theirs, ours = (
        [answer.label for answer in couplformer.Predictor(tmp_path / name)(files)] for name in ("teacher", "run")
    )
    assert (theirs, ours) == (["blue"] * 4, ["blue", "blue", "red", "red"]) and result["top1"] == 50
    runs = [RunFolder(Location.of(tmp_path / name)) for name in ("teacher", "run")]
    assert [lacks_test_scores(run, Location.of(data)) for run in runs] == [True, False]


def test_several_labels_keep_a_classifiers_size_and_warn_of_a_missing_column(finished_run, cli, tmp_path):
    table = label_table(tmp_path)
    prepare(table, tmp_path / "set")
    recipe = load_recipe("quickstart", ["model.name=auto", f"model.init={finished_run}", f"data.path={table}"])
    assert outline(recipe, PreparedSet(tmp_path / "set").manifest)[0].preprocessing.size == (16, 16)

    train_here(small_recipe(tmp_path / "set", tmp_path, BRIEF))
    table.write_text("\n".join(line.rpartition(",")[0] for line in table.read_text().splitlines()))
    status, out, error = cli("evaluate", "run", "--data", table, "--json")
    assert status == 0 and json.loads(out)["count"] == 24 and "never names the labels ['blue']" in error


def test_small_images_go_with_a_teacher_five_bands_and_several_labels(shards, finished_run, tmp_path):
    prepare(label_table(tmp_path), tmp_path / "labels")
    cases = {
        "taught": (shards, f"distill.teacher={finished_run}", "augment.cutmix=1"),
        "bands": (deep_set(tmp_path, 5),),
        "several": (tmp_path / "labels",),
    }
    for name, (data, *words) in cases.items():
        small, whole = (
            train_here(small_recipe(data, tmp_path, BRIEF, *words, f"name={name}{s}", f"train.image_scales=[{s}]"))
            for s in (0.75, 1)
        )
        assert np.isfinite(small["eval_loss"]) and small["eval_loss"] != whole["eval_loss"]


@pytest.mark.parametrize(
    ("recipe", "words", "message"),
    [
        ("finetune", ["model.init=null", "model.name=vit_tiny_patch16_224"], "not take 0.5 of train.image_scales"),
        ("coco-small", [], "train.image_scales does not apply to task=detection"),
        ("segment", ["model.init=null"], "train.image_scales does not apply to task=segmentation"),
    ],
)
def test_small_images_are_refused_before_any_data_is_read(recipe, words, message):
    with pytest.raises(UsageError, match=message):
        check_model(load_recipe(recipe, [*words, "data.path=nowhere", "train.image_scales=[0.5, 1]"]))


def test_small_images_are_refused_with_a_teachers_features(shards, finished_run, tmp_path):
    words = [f"distill.teacher={finished_run}", "distill.features=1", "train.image_scales=[0.5, 1]"]
    with pytest.raises(UsageError, match="needs images of one size"):
        check_model(small_recipe(shards, tmp_path, *words))


def test_a_sweep_checks_its_model_at_every_trials_scales(shards, cli, tmp_path):
    fixed = {"model.name": "vit_tiny_patch16_224", "data.image_size": 32, "data.path": str(shards)}
    sweep = {"recipe": {}, "set": fixed, "grid": {"train.image_scales": [[1], [0.5, 1]]}}
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    status, _, error = cli("sweep", tmp_path / "sweep.yaml", "--dry-run")
    assert status == 2 and "does not take 0.5 of train.image_scales" in error


def test_a_vit_of_any_size_starts_a_segmenter():
    steps = Preprocessing((32, 32), (0.5,) * 3, (0.5,) * 3)
    config = ModelConfig("test_vit", {"img_size": 32}, steps, ["a", "b"])
    vit = attach_config(timm.create_model("test_vit", img_size=32, num_classes=2), config)
    torch.nn.init.constant_(vit.pos_embed, 0.25)
    config = replace(config, arguments={}, task="segmentation", segmenter={"head": "light", "channels": 16})
    segmenter = build(config)
    table = starting_weights(vit, segmenter, config)["backbone.body.pos_embed"]
    torch.testing.assert_close(table, torch.full_like(segmenter.backbone.body.pos_embed, 0.25))


def test_detectors_with_other_proposals_get_costs_of_their_own(tmp_path):
    prepare(coco_layout(tmp_path / "coco"), tmp_path / "set")
    words = [f"data.path={tmp_path / 'set'}", "data.image_size=48", "model.dim=8", "detection.channels=8", "name=a"]
    folder = Location.of(tmp_path)
    few, many = (
        make_plan(
            load_recipe("coco-small", [*words, f"detection.proposals={count}"]), folder, PreparedSet(folder / "set")
        )
        for count in (16, 100)
    )
    measure_costs({"few": few}, folder, 0, torch.device("cpu"))
    assert stored_costs({"few": few}, folder, 0) and not stored_costs({"many": many}, folder, 0)
