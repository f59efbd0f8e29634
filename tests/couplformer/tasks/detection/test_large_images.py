"""Crops, tiles and the head without anchors, without shards or runs."""

import contextlib
import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as rle
from pycocotools.cocoeval import COCOeval

from couplformer.errors import CouplformerError
from couplformer.preprocessing import Preprocessing
from couplformer.tasks.detection import Detection, average_precision, onnx_form, tiles
from couplformer.tasks.detection.batches import DetectionTraining
from couplformer.tasks.detection.centres import CentreDetector
from couplformer.tasks.detection.model import Detector
from couplformer.tasks.detection.training import encoded_patch

SMALL = {"dim": 16, "depths": [1, 1], "heads": 2}
SCALED = Preprocessing((48, 64), (0.5,) * 3, (0.25,) * 3, 1, "bilinear", "within", scale=1, tile=128, overlap=64)
SEEDS = st.integers(0, 999)


@given(SEEDS, st.integers(96, 300))
def test_each_object_is_found_once_and_whole_though_tiles_see_pieces_and_disagree(seed, tile):
    random = np.random.default_rng(seed)
    numbers, true = np.zeros((329, 423), np.uint8), []
    for left in range(0, 423, 47):
        for top in range(0, 329, 47):
            width, height = random.integers(24, 43, 2)
            x, y = random.integers(0, 5, 2) + np.array([left, top])
            true.append([x, y, x + width, y + height])
            numbers[y : y + height, x : x + width] = len(true)

    def detect(pixels):
        """Take any piece of an object for a whole one, and misplace it by up to two pixels."""
        plane = pixels[..., 0]
        places = [(plane == number).nonzero().flip(1) for number in plane.unique() if number]
        boxes = torch.stack([torch.cat([own.amin(0), own.amax(0) + 1]) for own in places]) if places else plane[:0, :1]
        boxes = boxes.expand(-1, 4) + torch.from_numpy(random.uniform(-2, 2, (len(places), 2))).repeat(1, 2)
        scores = torch.from_numpy(random.random(len(boxes))).float()
        return {"boxes": boxes, "scores": scores, "labels": torch.ones(len(boxes), dtype=torch.long)}

    picture = Image.fromarray(numbers).convert("RGB")
    found = tiles.find(detect, replace(SCALED, tile=tile), picture, picture.size)
    errors = (found["boxes"][:, None] - torch.tensor(true)).abs().amax(2)
    assert len(errors) == len(true) and errors.amin(0).max() <= 2.001
    assert found["scores"].tolist() == sorted(found["scores"].tolist(), reverse=True)


def test_an_image_that_would_be_enlarged_to_gigabytes_is_refused():
    model = CentreDetector("couplformer_micro", SMALL, 1, channels=8, max_objects=5)
    with pytest.raises(CouplformerError, match="100,000 x 100,000 pixels, past the limit"):
        Detection(model, replace(SCALED, scale=1000)).detect(Image.new("RGB", (100, 100)))


def test_masks_of_tiles_lie_in_their_boxes_and_the_limit_is_a_tiles():
    torch.manual_seed(0)
    model = Detector("couplformer_micro", SMALL, 1, channels=8, proposals=16, max_objects=5)
    model.roi_heads.mask_predictor.mask_fcn_logits.bias.data[:] = 50  # each mask fills its box
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(300, 500, 3), dtype=np.uint8))
    found = Detection(model, replace(SCALED, scale=0.5)).detect(picture)
    assert len(found) > 5 and max(one["box"][0] for one in found) > 128
    for one in found:
        box = rle.toBbox(average_precision.encoded_mask(one, 500, 300))
        assert min(one["box"][2:]) < 4 or box == pytest.approx(one["box"], abs=3)


@given(SEEDS, st.integers(0, 6), st.integers(0, 6), st.sampled_from([0.5, 1]))
def test_a_patch_is_encoded_as_its_whole_mask_is(seed, height, width, share):
    random = np.random.default_rng(seed)
    top, left = random.integers(7 - height), random.integers(7 - width)
    patch, whole = random.random((height, width)) < share, np.zeros((6, 6), np.uint8, order="F")
    whole[top : top + height, left : left + width] = patch
    assert encoded_patch(patch, left, top, 6, 6) == rle.encode(whole)["counts"].decode()


@given(SEEDS, st.sampled_from([0.5, 1]))
def test_boxes_and_masks_follow_the_image_into_its_crops(position, stored_share):
    mask = np.zeros((400, 600), np.uint8, order="F")
    mask[200:240, 540:590] = 1
    one = {"label": 0, "box": [540, 200, 50, 40], "crowd": False, "mask": rle.encode(mask)["counts"].decode()}
    picture = Image.fromarray(mask * 255).convert("RGB").reduce(round(1 / stored_share))
    transform = DetectionTraining(replace(SCALED, scale=0.5), 0, 0.8, True, True, 1.25, crops=12)
    batch = transform([picture], [{"width": 600, "height": 400, "objects": [one]}], np.array([position]))
    assert sum(map(len, batch["boxes"])) >= 2  # a crop anywhere would meet it once in twenty times
    for image, boxes, masks in zip(batch["images"], batch["boxes"], batch["masks"], strict=True):
        white = image[..., 0] >= 128
        assert white.shape == (48, 64) and (len(boxes) or white.sum() < 240)
        for box, own in zip(boxes, masks, strict=True):
            rows, columns = white.numpy().nonzero()
            assert box.tolist() == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1)
            assert (white != own).sum() <= 0.25 * white.sum()


@given(SEEDS)
def test_objects_are_matched_as_pycocotools_matches_them(seed):
    random = np.random.default_rng(seed)

    def objects(count):  # on a coarse grid, so that overlaps tie
        boxes = (np.hstack([random.integers(0, 3, (count, 2)), random.integers(5, 9, (count, 2))]) * 5).tolist()
        facts = zip(boxes, random.integers(2, size=count).tolist(), random.random((count, 2)), strict=True)
        return [
            {"label": label, "box": box, "area": box[2] * box[3], "crowd": crowd < 0.2, "score": round(score, 1)}
            for box, label, (crowd, score) in facts
        ]

    images = [({"width": 60, "height": 60, "objects": objects(count)}, objects(12 - count)) for count in (0, 6, 12)]
    records = []
    for kind in (COCOeval, average_precision._Judge):
        with contextlib.redirect_stdout(io.StringIO()):
            judge = kind(*(average_precision._dataset(images, "bbox", true) for true in (True, False)), "bbox")
            judge.evaluate()
        records.append(judge.evalImgs)
    np.testing.assert_equal(*records)


@pytest.mark.parametrize(("name", "arguments"), [("couplformer_micro", SMALL), ("test_convnext", {})])
def test_the_head_without_anchors_trains_every_parameter_and_is_exported(name, arguments):
    torch.manual_seed(0)
    model = CentreDetector(name, arguments, 2, channels=8, max_objects=10)
    model.freeze_unused()
    for boxes in (torch.tensor([[3.0, 5, 3.5, 40], [0, 0, 50, 45]]), torch.zeros(0, 4)):
        model.zero_grad()
        losses = model(torch.randn(1, 3, 45, 50), None, [{"boxes": boxes, "labels": torch.ones(len(boxes)).long()}])
        sum(losses.values()).backward()
        assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad)
    model.classifier.weight.data *= 30  # or every cell has nearly the same score
    assert max(onnx_form.differences(onnx_form.to_onnx(model.eval()), model, (48, 80)).values()) < 1e-4
