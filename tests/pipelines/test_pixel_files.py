"""`export --pixels`: the manual's programs give `predict`'s answers, at any size."""

import ast
import dataclasses
import json
import re

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from making import ROOT, shot, without_the_project
from PIL import Image
from pycocotools import mask as rle
from small_models import CONFIGS, SMALL, saved

import couplformer
from couplformer import onnx_pixels, onnx_preprocessing
from couplformer.saved import WEIGHTS, model_files

pytestmark = pytest.mark.slow
SIZES = [(1, 1), (2, 9), (61, 40), (333, 150)]


def changed(task, preprocessing, **fields):
    config = CONFIGS[task]
    return dataclasses.replace(
        config, preprocessing=dataclasses.replace(config.preprocessing, **preprocessing), **fields
    )


def photo(size):
    return shot(1, side=64).resize(size, Image.Resampling.BICUBIC)


def exported(cli, config, tmp_path, *flags):
    model = couplformer.load(saved(config, tmp_path / "model"))
    for parameter in model.parameters():  # a new model gives nearly the same answer everywhere
        parameter.data += 0.1 * torch.randn_like(parameter)
    if config.segmenter:  # and one class everywhere
        model.classifier.bias.data -= model(torch.randn(1, config.preprocessing.channels, 64, 64)).data.mean((0, 2, 3))
    (tmp_path / "model" / WEIGHTS).write_bytes(model_files(model, config)[WEIGHTS])
    status, out, error = cli("export", "model", "--out", "model.onnx", "--pixels", "--json", *flags)
    assert status == 0, error
    onnx.checker.check_model("model.onnx")
    return onnxruntime.InferenceSession("model.onnx"), json.loads(out)


def printed_and_predicted(cli, heading, tmp_path):
    """Runs the manual's program and `predict` on a photograph that is rotated and partly transparent."""
    manual = (ROOT / "docs/guides/deployment.md").read_text()
    program = re.search(rf"### {heading}\n\n```python\n(.*?)```", manual, re.DOTALL)[1]
    assert len(program.splitlines()) <= 10
    image, exif = photo((211, 140)), Image.Exif()
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    exif[0x0112] = 6
    image.save("photo.png", exif=exif)
    [row] = json.loads(cli("predict", "model", "photo.png", "--json")[1])
    return without_the_project(program, "model.onnx", "photo.png", cwd=tmp_path), row


def test_a_classifier_with_a_threshold(cli, tmp_path):
    config = changed(
        "classification", {"crop_pct": 0.875}, classes=["a", "ü", "猫"], threshold=0.999, negative_class="ü"
    )
    session, result = exported(cli, config, tmp_path)
    assert result["max_difference"] < 1e-5
    printed, row = printed_and_predicted(cli, "A classifier", tmp_path)
    label, score = printed.split()
    assert (label, float(score)) == ("ü", pytest.approx(row["score"], abs=1e-5)) and row["label"] == "ü"
    for size in [*SIZES, (4000, 3000)]:
        image = photo(size)
        scores = {one.label: one.score for one in couplformer.Predictor("model")(image).top}
        assert onnx_pixels.run(session, image)[2] == pytest.approx([scores[name] for name in config.classes], abs=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == config.classes


def test_a_multi_label_model(cli, tmp_path):
    exported(cli, changed("multilabel", {"fit": "pad"}, thresholds=[0.01, 0.01, 0.99]), tmp_path)
    printed, row = printed_and_predicted(cli, "A multi-label model", tmp_path)
    assert ast.literal_eval(printed) == row["labels"] and sorted(row["labels"]) == ["a", "b"]


def test_a_model_at_full_depth_in_int8(cli, tmp_path):
    deep = dataclasses.asdict(CONFIGS["five bands"].preprocessing) | {"fit": "whole"}
    config = changed("segmentation", deep, arguments=SMALL | {"in_chans": 5})
    session, _ = exported(cli, config, tmp_path, "--int8")
    assert b"MatMulInteger" in (tmp_path / "model.onnx").read_bytes()
    values = np.random.default_rng(0).integers(0, 999, (45, 70, 5), np.uint16)
    assert np.mean(onnx_pixels.run(session, values)[0] == couplformer.Predictor("model")(values).mask) > 0.95


@pytest.mark.parametrize("short_side", [None, 80])
def test_a_segmenter_in_tiles(cli, tmp_path, short_side):
    config = changed("segmentation", {"interpolation": "bilinear", "short_side": short_side})
    session, _ = exported(cli, config, tmp_path)
    _, row = printed_and_predicted(cli, "A segmenter", tmp_path)
    assert np.mean(np.asarray(Image.open("mask.png")) != np.asarray(Image.open(row["mask"]))) < 1e-3
    for size in SIZES:
        answer = couplformer.Predictor("model")(photo(size))
        mask, confidence = onnx_pixels.run(session, photo(size))
        assert mask.shape == size[::-1] and np.mean(mask != answer.mask) < 1e-3
        np.testing.assert_allclose(confidence, answer.confidence, atol=1e-3)
    assert len(answer.classes) > 1


@pytest.mark.parametrize(
    ("preprocessing", "heads"),
    [
        ({}, CONFIGS["detection"].detector),
        ({"scale": 0.7, "tile": 96, "overlap": 48}, {"head": "centres", "channels": 8, "max_objects": 5}),
    ],
)
def test_a_detector_in_one_pass_or_in_tiles(cli, tmp_path, monkeypatch, preprocessing, heads):
    monkeypatch.setattr("couplformer.tasks.detection.centres.FIRST_LOGIT", 0.0)
    config = changed("detection", {"interpolation": "bilinear"} | preprocessing, detector=heads)
    session, _ = exported(cli, config, tmp_path)
    printed, row = printed_and_predicted(cli, "A detector", tmp_path)
    lines = [line.split() for line in printed.splitlines()]
    assert lines and [line[0] for line in lines] == [one["label"] for one in row["objects"]]
    expected = [[one["score"], *one["box"]] for one in row["objects"]]
    np.testing.assert_allclose([list(map(float, line[1:])) for line in lines], expected, atol=0.01)

    for width, height in SIZES[2:]:
        objects = couplformer.Predictor("model", min_score=0.1)(image := photo((width, height))).objects
        _, scores, boxes, *masks = onnx_pixels.run(session, image, min_score=0.1)
        np.testing.assert_allclose(scores, [one.score for one in objects], atol=1e-5)
        np.testing.assert_allclose(boxes, [one.box for one in objects], atol=0.01)
        for one, box, mask in zip(objects, boxes, *masks, strict=True) if masks else ():
            rows, columns = mask.nonzero()
            whole = np.zeros((height, width), bool)
            whole[int(box[1]) + rows, int(box[0]) + columns] = True
            assert np.count_nonzero(whole != rle.decode(one.mask)) <= 1
    assert masks[0].any() if masks else len(objects) > heads["max_objects"]
    assert [len(part) for part in onnx_pixels.run(session, photo((1, 1)), min_score=1)] == [0] * (3 + len(masks))


def test_a_file_that_differs_from_the_predictor_is_not_written(cli, tmp_path, monkeypatch):
    spans = onnx_preprocessing.spans
    monkeypatch.setattr(onnx_preprocessing, "spans", lambda length, tile: spans(length, 10 * tile))
    with pytest.raises(AssertionError, match="disagrees with the model"):
        exported(cli, CONFIGS["segmentation"], tmp_path)
    assert not (tmp_path / "model.onnx").exists()
