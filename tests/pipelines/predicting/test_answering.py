"""Images and models that would get a wrong answer in silence."""

import dataclasses
import json

import imagecodecs
import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.torch
from making import class_folders, picture, small_recipe, train_here
from PIL import Image
from shapes import coco_layout
from small_models import CONFIGS, saved

import couplformer
from couplformer.preprocessing import Preprocessing
from data_prep.index import ORIGINAL_SIZE, upgraded_index


def answers_of(cli, *words):
    status, out, error = cli("predict", *words, "--json")
    assert status == 0, error
    return json.loads(out)


@pytest.mark.parametrize("form", ["grey.png", "grey.tif", "colour.png", "float.tif"])
def test_a_12_bit_copy_is_refused_until_its_range_is_given(cli, tmp_path, form):
    model = saved(CONFIGS["classification"], tmp_path / "model")
    original = picture((200, 90, 30)).convert("RGB" if form == "colour.png" else "L")
    original.save("original.png")

    def save(white):
        values = np.rint(np.asarray(original) * (white / 255)).astype(np.float32 if "float" in form else np.uint16)
        if form == "colour.png":
            (tmp_path / form).write_bytes(imagecodecs.png_encode(values))
        else:
            Image.fromarray(values).save(form)
        return values

    [expected] = answers_of(cli, model, "original.png")
    save(65535)
    assert answers_of(cli, model, form)[0]["top"] == expected["top"]
    values = save(4095)
    status, _, error = cli("predict", model, form)
    assert status == 2 and "--pixel-range 0 4095" in error
    assert answers_of(cli, model, form, "--pixel-range", 0, 4095)[0]["top"] == expected["top"]
    with pytest.raises(couplformer.CouplformerError, match="cannot be read"):
        couplformer.Predictor(model)(values)
    assert couplformer.Predictor(model, pixel_range=(0, 4095))(values).score == expected["score"]


def test_a_dark_image_of_8_bits_is_answered_and_a_range_must_apply(cli, tmp_path):
    picture((20, 20, 20)).save("dark.png")
    assert answers_of(cli, saved(CONFIGS["classification"], tmp_path / "a"), "dark.png")[0]["label"]
    status, _, error = cli("predict", saved(CONFIGS["five bands"], tmp_path / "b"), "dark.png", "--pixel-range", 0, 9)
    assert status == 2 and "does not apply" in error


@pytest.mark.parametrize("shape", [(1, 40, 3), (2, 40, 3), (40, 1, 3), (1, 40, 4), (1, 9, 3)])
def test_a_thin_array_is_not_transposed(cli, tmp_path, shape):
    model = saved(CONFIGS["segmentation"], tmp_path / "model")
    pixels = np.random.default_rng(0).integers(0, 255, shape, np.uint8)
    predictor = couplformer.Predictor(model)
    expected = predictor(Image.fromarray(pixels)).mask
    assert expected.shape == shape[:2] and np.array_equal(predictor(pixels).mask, expected)
    if shape[2] == 3:
        np.save("thin.npy", pixels)
        assert np.array_equal(Image.open(answers_of(cli, model, "thin.npy")[0]["mask"]), expected)


@pytest.mark.parametrize("task", ["classification", "multilabel", "detection", "segmentation"])
def test_outputs_that_are_not_finite_are_no_answer(cli, tmp_path, task):
    model = saved(CONFIGS[task], tmp_path / "model")
    weights = safetensors.torch.load_file(model / "model.safetensors")
    safetensors.torch.save_file({key: 1e30 * value for key, value in weights.items()}, model / "model.safetensors")
    source = class_folders(tmp_path / "new", 1, ["a", "b"])
    status, out, _ = cli("predict", model, source, "--json")
    assert status == 2 and "NaN" not in out and all("not finite" in row["error"] for row in json.loads(out))
    assert cli("predict", model, source, "--out", "out.parquet")[0] == 2
    with pytest.raises(couplformer.CouplformerError, match="not finite"):
        couplformer.Predictor(model)(picture())
    if task == "classification":
        status, out, error = cli("evaluate", model, "--data", source, "--json")
        assert status == 2 and "not finite" in error and "top1" not in out


@pytest.mark.parametrize("is_scored", [True, False])
def test_a_run_whose_last_step_makes_its_outputs_nan_saves_no_model(shards, tmp_path, is_scored):
    if not is_scored:
        from data_prep.preparation import PrepareOptions, prepare

        prepare(class_folders(tmp_path / "source"), shards := tmp_path / "set", PrepareOptions(holdout=0))
    words = ["train.epochs=1", "train.batch_size=48" if is_scored else "train.batch_size=12", "train.warmup_epochs=0"]
    with pytest.raises(Exception, match="the model's outputs stopped being finite"):
        train_here(small_recipe(shards, tmp_path / "runs", *words, "train.lr=1e30"))
    assert not (tmp_path / "runs/run/model").exists()


@pytest.mark.parametrize("layout", ["coco", "unlabelled", "coco, by an earlier version"])
def test_boxes_and_masks_of_a_resized_set_are_in_the_originals_pixels(cli, tmp_path, monkeypatch, layout):
    source = coco_layout(tmp_path / "source", 2, 1)
    assert cli("prepare", source, "--out", "set", "--resize", 16, "--layout", layout.split(",")[0])[0] == 0
    if "earlier" in layout:
        monkeypatch.setattr(
            "data_prep.dataset.upgraded_index", lambda index: upgraded_index(index.drop_columns(list(ORIGINAL_SIZE)))
        )
    sizes = {file.name: Image.open(file).size for file in source.rglob("*") if file.suffix in (".jpg", ".png")}
    detector = saved(CONFIGS["detection"], tmp_path / "detector")
    assert cli("predict", detector, "set", "--out", "boxes.parquet", "--min-score", 0)[0] == 0
    for row in pq.read_table("boxes.parquet").to_pylist():
        width, height = sizes[row["image"].rpartition("/")[2]]
        assert min(width, height) > 32 and all(one["mask"]["size"] == [height, width] for one in row["objects"])
        assert 16 < max(one["box"][0] + one["box"][2] for one in row["objects"]) <= width + 0.02
    for row in answers_of(cli, saved(CONFIGS["segmentation"], tmp_path / "segmenter"), "set"):
        assert Image.open(row["mask"]).size == Image.open(row["drawn"]).size == sizes[row["image"].rpartition("/")[2]]


@pytest.mark.parametrize("depth", ["integer", None])
def test_a_16_bit_copy_is_refused_by_a_model_of_12_bits(cli, tmp_path, depth):
    config = CONFIGS["classification"]
    taken = Preprocessing((32, 32), (0.5,), (0.25,), pixel_range=(0, 4095), depth=depth, bands=depth and 1)
    config = dataclasses.replace(config, arguments=config.arguments | {"in_chans": 1}, preprocessing=taken)
    model = saved(config, tmp_path / "model")
    values = np.asarray(picture().convert("L"), np.uint16) * 16
    Image.fromarray(values).save("12.png")
    Image.fromarray(values * 16).save("16.png")
    status, out, _ = cli("predict", model, "12.png", "16.png", "--json")
    answered, refused = json.loads(out)
    assert status == 2 and answered["label"] and "range, which is 0 to 4095" in refused["error"]


def test_a_dark_stack_of_pages_is_answered_by_its_first(cli, tmp_path):
    first = picture((20, 20, 20))
    first.save("first.png")
    first.save("stack.tif", save_all=True, append_images=[picture()] * 20)
    one, other = answers_of(cli, saved(CONFIGS["classification"], tmp_path / "model"), "first.png", "stack.tif")
    assert one["score"] == pytest.approx(other["score"])
