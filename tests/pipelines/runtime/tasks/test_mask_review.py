"""Regions and the review of a segmenter whose mistakes are known: it answers by each pixel's colour."""

import csv
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig, build, model_files
from couplformer.tasks.segmentation import masks, regions
from couplformer.tasks.segmentation.model import Segmenter
from couplformer.tasks.segmentation.pixel_map import PixelMap
from data_prep.dataset import PreparedSet
from data_prep.preparation import prepare
from pipelines.runtime.config.loading import load_recipe
from pipelines.runtime.tasks import mask_review, mistakes
from pipelines.runtime.tasks.close_ups import View, in_turn
from pipelines.runtime.training.plan import outline

CLASSES = ["good", "=stain", "$pit{0}$"]
PAINT = np.array([(200, 100, 100), (100, 200, 100), (100, 100, 200)], np.uint8)
SMALL = ["model.init=null", "model.name=couplformer_micro", "model.dim=8", "model.depths=[1]", "data.repeats=1"]


@pytest.fixture
def source(tmp_path):
    """Each of 20 images has a stain that is found and a large one that is not. The first has the only pits."""
    for part in ("images", "masks"):
        (tmp_path / "source" / part).mkdir(parents=True)
    (tmp_path / "source/classes.txt").write_text("\n".join(CLASSES))
    for number in range(20):
        truth = np.zeros((100, 700), np.uint8)
        truth[10:20, 10 : 20 + number] = 1
        looks = truth.copy()
        truth[40:80, 20 : 61 + number] = 1
        if not number:
            truth[90:93, 600:604] = 2
            looks[5:7, 300:305] = 2
        Image.fromarray(PAINT[looks]).save(tmp_path / f"source/images/{number}.png")
        Image.fromarray(truth).save(tmp_path / f"source/masks/{number}.png")
    return tmp_path / "source"


@pytest.fixture
def model(source, tmp_path, monkeypatch):
    prepare(source, tmp_path / "shards")
    recipe = load_recipe("segment", [*SMALL, "data.mean=[0,0,0]", "data.std=[1,1,1]"])
    config, _ = outline(recipe, PreparedSet(tmp_path / "shards").manifest)
    (tmp_path / "model").mkdir()
    for name, content in model_files(build(config), config).items():
        (tmp_path / "model" / name).write_bytes(content)
    monkeypatch.setattr(Segmenter, "forward", lambda _, images: 5 * images)
    return tmp_path / "model"


def test_regions_are_counted_and_the_rare_class_is_shown(model, source, cli, monkeypatch, tmp_path):
    sheets = {}
    write = mistakes.write_pictures

    def noted(file, pictures, legend=()):
        sheets[file.name] = [lines for _, lines in pictures], [text for text, _ in legend]
        write(file, pictures, legend)

    monkeypatch.setattr(mistakes, "write_pictures", noted)
    status, out, error = cli("evaluate", model, "--data", "shards", "--split", "all", "--review", "review", "--json")
    assert status == 0, error
    scores = json.loads(out)
    expected = {"regions_found": 20, "regions_missed": 21, "false_alarms": 1, "false_alarms_per_image": 1 / 20}
    assert {name: scores[name] for name in expected} == expected and scores["region_recall"] == 20 / 41
    assert scores["regions_missed/_pit_0__"] == 1 and "regions_found/good" not in scores

    with open("review/regions.csv") as table:
        rows = list(csv.DictReader(table))
    assert len(rows) == 22 and rows[0]["class"] == "'=stain"
    pits = [[row[key] for key in ("mistake", "x", "y", "width", "height")] for row in rows[-2:]]
    assert pits == [["missed", "600", "90", "4", "3"], ["false alarm", "300", "5", "5", "2"]]
    confidence = float((torch.tensor(PAINT[0]) / 255 * 5).softmax(0).max())
    assert float(rows[0]["confidence"]) == pytest.approx(confidence, abs=1e-3)

    captions, legend = sheets["mistakes.png"]
    assert [lines[0].split(",")[0] for lines in captions[:2]] == ["Missed: $pit{0}$", "False alarm: $pit{0}$"]
    assert legend[:3] == ["good (not painted)", *CLASSES[1:]] and (tmp_path / "review/worst-images.png").is_file()

    [row] = json.loads(cli("predict", model, source / "images/0.png", "--json")[1])
    change = np.abs(np.asarray(Image.open(row["drawn"]), int) - np.asarray(Image.open(row["image"]))).max(2)
    assert change[40, 400] < 4 and change[15, 15] > 30 and change[-3, 3] > 100  # background, stain and legend


@pytest.mark.parametrize(
    ("shares", "background"),
    [
        ({"road": 0.9, "_Background_": 0.1}, "_Background_"),
        ({"0": 0.2, "1": 0.8}, "0"),
        ({"0": 0.5, "1": 0.3, "2": 0.2}, "0"),
        ({"scratch": 0.1, "good": 0.9}, "good"),
        ({"#000000": 0.01, "#ff8000": 0.6, "#0000ff": 0.39}, None),
    ],
)
def test_only_the_background_is_left_unpainted(shares, background):
    assert masks.background_among(shares) == background
    plain = Preprocessing((8, 8), (0.5,), (0.5,))
    config = ModelConfig("", {}, plain, list(shares), "segmentation", segmenter={"background": background})
    labels = np.arange(len(shares), dtype=np.uint8)[None]
    painted = np.asarray(masks.overlay(Image.new("RGB", (len(shares), 1), "grey"), labels, config))
    assert (painted[0] == 128).all(1).tolist() == [name == background for name in shares]
    assert [colour is None for _, colour in mask_review.legend(config)] == [name == background for name in shares]


def test_of_a_long_thin_mistake_one_stretch_is_shown():
    truth = np.zeros((50, 2000), np.uint8)
    truth[20] = truth[40, :5] = 1
    answer = PixelMap(np.zeros_like(truth), np.ones(truth.shape, np.float16))
    assert regions.largest_wrong_part(truth, answer, 1, True).box == (872, 20, 257, 1)
    assert regions.largest_wrong_part(truth, answer, 1, False) is None


@settings(max_examples=40)
@given(st.integers(0, 10_000))
def test_the_counts_are_those_of_a_look_at_each_region(seed):
    random = np.random.default_rng(seed)
    truth = random.choice(np.array([0, 1, 2, masks.IGNORED], np.uint8), (12, 15), p=(0.5, 0.3, 0.1, 0.1))
    labels = random.choice(np.array([0, 1, 2], np.uint8), truth.shape, p=(0.7, 0.1, 0.2))
    found = regions.compared(truth, PixelMap(labels, np.ones(truth.shape, np.float16)), 3, 0)
    expected = np.zeros((3, 3), int)
    for label in (1, 2):
        for mask in (truth, labels):
            numbers, count = ndimage.label(mask == label, np.ones((3, 3)))
            for number in range(1, count + 1):
                agreeing = (truth == labels)[(numbers == number) & (truth != masks.IGNORED)]
                is_wrong = 10 * agreeing.sum() < len(agreeing)
                if mask is truth:
                    expected[int(is_wrong), label] += 1
                else:
                    expected[2, label] += is_wrong
    assert np.array_equal(found.counts, expected) and len(found.wrong) == expected[1:].sum()


@given(st.integers(1, 5000), st.integers(1, 5000), st.data())
def test_a_close_up_holds_its_subject_and_lies_in_the_image(width, height, data):
    x, y = data.draw(st.integers(0, width - 1)), data.draw(st.integers(0, height - 1))
    box = x, y, data.draw(st.integers(1, width - x)), data.draw(st.integers(1, height - y))
    view = View.around(box, (width, height), 100)
    assert 0 <= view.left <= x and x + box[2] <= view.left + view.width <= width
    assert 0 <= view.top <= y and y + box[3] <= view.top + view.height <= height
    assert max(view.of(Image.new("L", (37, 23))).size) == 100


def test_every_group_gets_a_turn():
    chosen = in_turn([[("common", number) for number in range(100)], [], [("rare", 0)]])
    assert chosen == [*(("common", number) for number in range(17)), ("rare", 0)]
