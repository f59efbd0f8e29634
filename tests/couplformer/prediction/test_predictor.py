"""`couplformer.Predictor`, with its embeddings and heat maps."""

import dataclasses
import io
import json
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from making import picture
from PIL import ExifTags, Image, ImageOps
from small_models import CLASSES, CLASSIFIER, CONFIGS, saved

import couplformer
from couplformer.prediction import occlusion
from couplformer.prediction.pictures import picture_of
from couplformer.saved import attach_config


def image_and_its_forms(config, folder):
    if config.preprocessing.depth:
        bands = np.random.default_rng(0).integers(999, size=(40, 72, 5), dtype=np.uint16)
        np.save(file := folder / "image.npy", bands)
        return file, [bands, np.moveaxis(bands, 2, 0)]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture((200, 90, 30), (40, 72)).save(file := folder / "image.jpg", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(file))
    pixels = np.array(upright)
    return file, [Image.open(file), upright.convert("RGBA"), pixels, torch.from_numpy(pixels).permute(2, 0, 1)]


@pytest.mark.parametrize("kind", CONFIGS)
def test_it_gives_predicts_answer_for_each_kind_of_input(kind, tmp_path, cli):
    model = saved(CONFIGS[kind], tmp_path / "model")
    file, others = image_and_its_forms(CONFIGS[kind], tmp_path)
    words = ["--embeddings", "found.parquet", "--json", *(["--min-score", "0"] if CONFIGS[kind].detector else [])]
    [expected] = json.loads(cli("predict", model, file, *words)[1])
    [stored] = pq.read_table(tmp_path / "found.parquet").to_pylist()
    assert stored["image"] == str(file) and expected.get("objects") != []

    predictor = couplformer.Predictor(model, min_score=0, batch_size=1)
    assert predictor(io.BytesIO(file.read_bytes())) == predictor(np.array([str(file)]))[0] == predictor(file)
    forms = [file, str(file), file.read_bytes(), *others]
    for answer in [*predictor(iter(forms)), *map(predictor, forms)]:
        fields = dataclasses.asdict(answer)
        if kind == "segmentation":
            assert np.array_equal(fields.pop("mask"), Image.open(expected["mask"]))
            assert fields.pop("confidence").shape == answer.mask.shape
        assert fields == {key: expected[key] for key in fields}
    embeddings = predictor.embed(forms)
    assert embeddings.dtype == np.float32 and len(embeddings) == len(forms)
    np.testing.assert_allclose(embeddings, [stored["embedding"]] * len(forms), atol=1e-5)
    if hasattr(predictor.model, "get_classifier"):
        logits = predictor.model.get_classifier()(torch.from_numpy(embeddings))
        pixels = predictor.prepare(picture_of(file, predictor.config.preprocessing)).prepared
        torch.testing.assert_close(logits[:1], predictor.model(torch.from_numpy(pixels)[None]))


def test_it_needs_neither_ray_nor_mlflow(finished_run, photos):
    script = "import sys, couplformer; print(couplformer.Predictor(sys.argv[1])(sys.argv[2]).label);"
    script += "assert not {'ray', 'mlflow', 'pipelines'} & set(sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script, finished_run, photos / "test/red/0.png"])
    assert printed == b"red\n"


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        ("missing.png", "missing.png cannot be read"),
        (b"text", "given as bytes cannot be read: not an image"),
        (np.zeros((8, 8, 3), np.float32), "as uint8, from 0 to 255"),
        (np.zeros(8, np.uint8), r"its shape is \(8,\)"),
        (7, "must be a path"),
    ],
)
def test_what_is_no_image_is_refused_with_its_cause(finished_run, image, cause):
    with pytest.raises(couplformer.CouplformerError, match=cause):
        couplformer.Predictor(finished_run)(image)


class LooksAtOnePlace(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(1))

    def forward(self, images):
        seen = self.gain * images[:, :, 8:12, 20:24].mean((1, 2, 3))
        return torch.stack([-seen, seen, 0 * seen], 1)


def test_the_heat_map_is_hottest_where_the_model_looks():
    predictor = couplformer.Predictor(attach_config(LooksAtOnePlace(), CLASSIFIER))
    white = Image.new("RGB", (32, 32), "white")
    explanation = predictor.explain(white)
    assert (explanation.label, explanation.score) == (predictor(white).label, pytest.approx(predictor(white).score))
    assert divmod(explanation.heat.argmax(), occlusion.CELLS) == (2, 5) and not explanation.heat[4:].any()
    assert explanation.picture.getpixel((22, 10))[2] < 128 and explanation.picture.getpixel((2, 28)) == (255,) * 3
    assert predictor.explain(white, "a").heat.argmin() == explanation.heat.argmax()


def test_predict_draws_heat_maps_of_classifiers_only(tmp_path, photos, cli):
    file = photos / "test/red/0.png"
    [row] = json.loads(cli("predict", saved(CONFIGS["multilabel"], tmp_path / "a"), file, "--explain", "--json")[1])
    assert Image.open(row["heat_map"]).size == (32, 32) and row["explained"] == max(CLASSES, key=row["scores"].get)
    status, _, error = cli("predict", saved(CONFIGS["segmentation"], tmp_path / "b"), file, "--explain")
    assert status == 2 and "this model is for segmentation" in error
