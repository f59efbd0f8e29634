"""Small objects in large images, through the ordinary commands."""

import json

import numpy as np
import pytest
from making import ROOT, train_here
from PIL import Image

from couplformer import Predictor, load
from couplformer.errors import CouplformerError
from couplformer.tasks.detection import tiles
from data_prep.dataset import PreparedSet
from data_prep.files import Location
from data_prep.preparation import prepare
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.errors import UsageError
from pipelines.runtime.storage.run_folder import RunFolder
from pipelines.runtime.tasks.detection_scale import ObjectSizes, scale_keys
from pipelines.runtime.training import init_model
from pipelines.runtime.training.plan import Plan, make_plan
from pipelines.runtime.training.stored_recipes import further_recipe

SMALL = ["model.init=null", "model.name=test_resnet", "train.layer_decay=1", "detection.channels=16"]
STORED = ROOT / "tests/fixtures/0.2.0/detection"


def write_squares(folder, count, width, height):
    """Write a YOLO set with a bright square of 16 to 28 pixels in each cell of 64. Return the last image's boxes."""
    folder.mkdir()
    (folder / "classes.txt").write_text("square\n")
    for number in range(count):
        random = np.random.default_rng([number, width])
        pixels, boxes = random.integers(120, size=(height, width, 3), dtype=np.uint8), []
        for row, column in np.ndindex(height // 64, width // 64):
            side = random.integers(16, 29)
            x, y = random.integers(60 - side, size=2) + np.array([64 * column, 64 * row])
            pixels[y : y + side, x : x + side] = 230
            boxes.append([x, y, side, side])
        Image.fromarray(pixels).save(folder / f"{number}.jpg")
        lines = (f"0 {(x + w / 2) / width} {(y + h / 2) / height} {w / width} {h / height}\n" for x, y, w, h in boxes)
        (folder / f"{number}.txt").write_text("".join(lines))
    return np.array(boxes)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("squares")
    write_squares(root / "crops", 20, 128, 128)
    np.save(root / "boxes.npy", write_squares(root / "large", 2, 960, 704))
    for name in ("crops", "large"):
        prepare(root / name, root / f"{name}-shards")
    return root


@pytest.fixture(scope="module")
def detector(root, finished_run):
    words = [f"data.path={root / 'crops-shards'}", f"storage={root}", "name=run", *SMALL, "train.max_steps=120"]
    train_here(
        load_recipe("detect", [*words, "train.lr=1e-2", f"mlflow.uri=sqlite:///{finished_run.parent}/mlflow.db"])
    )
    return root / "run"


def planned(root, storage, name, *words):
    recipe = load_recipe(name, ["name=run", *(SMALL if name == "detect" else ()), *words])
    return make_plan(recipe, Location.of(storage), PreparedSet(root / "large-shards"))


@pytest.mark.parametrize("words", [[], ["--tile", "96"], ["--tile", "2000"]])
def test_a_detector_of_small_crops_finds_each_object_of_a_large_image_once(detector, root, cli, words):
    status, out, error = cli("predict", detector, root / "large/1.jpg", "--json", *words)
    assert status == 0, error
    found, true = np.array([one["box"] for one in json.loads(out)[0]["objects"]]), np.load(root / "boxes.npy")
    is_close = np.abs(found[:, None] - true).max(2) < 8
    assert len(true) == 165 and is_close.any(0).mean() > 0.95 and is_close.sum(0).max() == 1 and len(found) <= 167


def test_evaluate_scores_a_large_image_on_tiles(detector, root, cli):
    scores = json.loads(cli("evaluate", detector, "--data", root / "large-shards", "--split", "all", "--json")[1])
    assert scores["box_ap50"] > 0.95


def test_any_min_score_has_its_effect(detector, root):
    model = load(detector)
    scores = [one.score for one in Predictor(model, min_score=0)(root / "crops/0.jpg").objects]
    assert min(scores) < model.min_score == 0.05


def test_an_image_past_the_limit_stops_no_other(detector, root, cli, monkeypatch):
    monkeypatch.setattr("couplformer.tasks.detection.tiles.MOST_PIXELS", 100_000)
    large, small = json.loads(cli("predict", detector, root / "large/1.jpg", root / "crops/0.jpg", "--json")[1])
    assert "past the limit" in large["error"] and len(small["objects"]) == 4


def test_further_training_follows_its_own_data(detector, root, tmp_path, caplog):
    large = PreparedSet(root / "large-shards")
    anew = init_model.inherited(load_recipe("detect", ["name=run", f"model.init={detector}"]))
    assert make_plan(anew, Location.of(tmp_path), large).config.preprocessing.size == (192, 192)
    scale_keys(load_recipe("detect", ["detection.scale=0.1"]), None, sizes_of([[3000, 4000]], [20] * 10))
    assert "loses the small objects; they need 1" in caplog.text
    more = make_plan(further_recipe(str(detector), 1), Location.of(tmp_path), large)
    assert more.recipe.data.repeats * large.counts["train"] == 160


@pytest.mark.parametrize(
    ("shrink", "words", "scale"),
    [(1, [], 1), (4, [], 3), (4, ["detection.scale=1"], 1), (1, ["detection.scale=fit"], None)],
)
def test_more_keeps_the_scale_unless_it_loses_the_new_objects(
    detector, cli, tmp_path, monkeypatch, shrink, words, scale
):
    def note(plan, *_):
        scales.append(plan.config.preprocessing.scale)
        raise UsageError("enough")

    write_squares(tmp_path / "new", 3, 512, 512)
    for file in (tmp_path / "new").glob("*.jpg"):
        Image.open(file).reduce(shrink).save(file)
    scales = []
    monkeypatch.setattr(Plan, "check_its_folder", note)
    error = cli("train", detector, "--more", 1, "data.path=new", f"storage={tmp_path}", *words)[2]
    assert scales == [pytest.approx(scale, abs=0.3)], error


def test_a_tile_that_cannot_work_is_refused(detector, finished_run, root, cli):
    for model, cause in (
        (detector, "tile must be at least 96"),
        (STORED / "model", "shrinks each image to fit 48 x 80"),
    ):
        status, _, error = cli("predict", model, root / "large/1.jpg", "--tile", "64")
        assert status == 2 and cause in error
    with pytest.raises(CouplformerError, match="tile does not apply"):
        Predictor(finished_run, tile=128)


def test_a_detector_without_a_scale_says_that_it_shrinks(root, cli):
    tiles._warn_once.cache_clear()  # an earlier test may have had this warning
    assert "loses small objects" in cli("predict", STORED / "model", root / "large/1.jpg")[2]


@pytest.mark.parametrize(("name", "size"), [("detect", (192, 192)), ("coco-small", (192, 256))])
def test_large_images_are_cropped_where_shrinking_would_lose_their_objects(root, tmp_path, name, size):
    plan = planned(root, tmp_path, name)
    preprocessing = plan.config.preprocessing
    assert (preprocessing.scale, preprocessing.size, preprocessing.overlap) == (1, size, 64) and plan.steps >= 400


def test_a_run_that_shrank_its_images_goes_on_so(root, tmp_path):
    old = planned(root, tmp_path, "coco-small", "detection.scale=fit", "data.repeats=1", "train.batch_size=1")
    RunFolder(old.run).start(old.recipe, old.fingerprint)
    again = planned(root, tmp_path, "coco-small", "train.batch_size=1")
    assert again.recipe == old.recipe and again.config.preprocessing.scale is None
    with pytest.raises(UsageError, match="detection.scale"):
        planned(root, tmp_path, "coco-small", "train.batch_size=1", "detection.scale=2").check_its_folder()


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("detection.masks=true", "needs detection.head=rcnn"),
        ("detection.proposals=5", "needs detection.head=rcnn"),
        ("detection.tile=64", "must be at least 96"),
        ("detection.scale=fit detection.tile=256", "neither cropped nor tiled"),
    ],
)
def test_mistakes(root, cli, word, cause):
    status, _, error = cli("train", "detect", f"data.path={root / 'large-shards'}", *SMALL, *word.split())
    assert status == 2 and cause in error


def sizes_of(images, sides, length=None):
    sides = np.array(sides, float)
    boxes = np.column_stack([sides, sides, sides, np.full_like(sides, length) if length else sides])
    image_of = np.arange(len(sides)) % len(images)
    return ObjectSizes(np.array(images), boxes, image_of, 0 * image_of, 1)


@pytest.mark.parametrize(
    ("objects", "scale"),
    [
        (sizes_of([[480, 640]], np.geomspace(10, 400, 50)), "fit"),  # as in COCO
        (sizes_of([[300, 400], [3000, 4000]], [30, 300] * 10), "fit"),  # one scene at two resolutions
        (sizes_of([[3000, 4000]], [200] * 10), 0.1),
        (sizes_of([[3000, 4000]], [16] * 9 + [1600]), 0.5),
        (sizes_of([[256, 256], [3000, 4000]], [20] * 10), 1),
        (sizes_of([[48, 48]], np.linspace(16, 28, 10)), 1),
        (sizes_of([[500, 500]], [6] * 10), 2),
        (sizes_of([[3000, 4000]], [4] * 10, length=400), 1),  # scratches
        (sizes_of([[640, 640]], [200] * 10), 0.3),
    ],
)
def test_the_scale_follows_the_objects(objects, scale):
    assert scale_keys(load_recipe("detect"), None, objects)["detection.scale"] == scale


@pytest.mark.parametrize("name", ["coco", "coco-3x"])
def test_the_published_recipes_resize_cocos_images_to_fit(name):
    keys = scale_keys(load_recipe(name), (800, 1333), sizes_of([[480, 640]], np.geomspace(10, 400, 50)))
    assert keys == {"detection.scale": "fit", "data.image_size": (800, 1333)}
