"""Images with more channels or bits than a photograph, from their files to a model's answers."""

import io
import json

import imagecodecs
import numpy as np
import pytest
import tifffile
import timm
import torch
from making import answers_of_onnx, class_folders, encoded, served, small_recipe, train_here
from PIL import Image

import couplformer
from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig, attach_config
from couplformer.tasks.normalise import Normalise
from couplformer.training.augmentation import EvaluationTransform, TrainingTransform
from couplformer.transfer import starting_weights
from couplformer_settings.training import AugmentSettings
from data_prep.dataset import PreparedSet
from data_prep.errors import DataError
from data_prep.images import UnreadableImageError, read_bands
from data_prep.preparation import PrepareOptions, prepare
from data_prep.reader import ShardReader


def saved_by(write, *arguments, **options):
    buffer = io.BytesIO()
    write(buffer, *arguments, **options)
    return buffer.getvalue()


WRITERS = {
    "npy": lambda bands: saved_by(np.save, bands),
    "first.npy": lambda bands: saved_by(np.save, np.moveaxis(bands, 2, 0)),
    "png": lambda bands: imagecodecs.png_encode(bands),
    "tif": lambda bands: saved_by(tifffile.imwrite, bands),
    "pixels.tif": lambda bands: saved_by(
        tifffile.imwrite, bands, photometric="minisblack", planarconfig="contig", metadata=None, compression="lzw"
    ),
    "planes.tif": lambda bands: saved_by(
        tifffile.imwrite, np.moveaxis(bands, 2, 0), photometric="minisblack", planarconfig="separate", metadata=None
    ),
}


def folders(root, make, suffix, count=2):
    """Write two classes of the arrays that `make(label, random)` gives, and return them by name."""
    written = {}
    for label, name in enumerate(("no", "yes")):
        (root / name).mkdir(parents=True)
        for number in range(count):
            bands = written[f"{name}/{number}.{suffix}"] = make(label, np.random.default_rng([label, number]))
            (root / name / f"{number}.{suffix}").write_bytes(WRITERS[suffix](bands))
    return written


def noise(channels, dtype):
    return lambda _, random: random.uniform(1, 250 if dtype == "uint8" else 30000, (20, 24, channels)).astype(dtype)


@pytest.mark.parametrize(
    ("suffix", "channels", "dtype"),
    [
        *(("png", channels, "uint16") for channels in (1, 2, 3, 4)),
        ("npy", 16, "float32"),
        ("first.npy", 3, "int16"),
        ("tif", 5, "uint8"),
        ("tif", 4, "uint8"),
        ("tif", 1, "float32"),
        ("pixels.tif", 13, "uint16"),
        ("planes.tif", 6, "float32"),
    ],
)
def test_every_value_reaches_the_shards(tmp_path, suffix, channels, dtype):
    written = folders(tmp_path / "source", noise(channels, dtype), suffix)
    manifest = prepare(tmp_path / "source", tmp_path / "out", PrepareOptions(holdout=0, shard_samples=3))
    samples = PreparedSet(tmp_path / "out").split("all")
    for name, bands in zip(samples.source.to_pylist(), ShardReader(samples).pictures(range(4)), strict=True):
        assert np.array_equal(bands, written[name])
    black, white = manifest.pixel_range
    values = (np.stack(list(written.values())).astype(float) - black) / (white - black)
    assert manifest.mean == pytest.approx(values.mean((0, 1, 2))) and manifest.std == pytest.approx(
        values.std((0, 1, 2))
    )
    assert json.loads((tmp_path / "out/manifest.json").read_text())["format_version"] == 2


def test_photographs_stay_8_bit_and_nothing_is_cut_in_silence(tmp_path, caplog):
    folders(tmp_path / "source", noise(3, "uint16"), "png", count=30)
    (tmp_path / "source/no/1.png").write_bytes(encoded(Image.new("RGB", (9, 9))))  # between those that are tried
    assert prepare(tmp_path / "source", tmp_path / "out").depth is None
    assert "59 of the 60 images, such as" in caplog.text and "are cut to that" in caplog.text
    assert json.loads((tmp_path / "out/manifest.json").read_text())["depth"] is None
    with pytest.raises(DataError, match=r"no/1.png: it has another depth.*3 channel\(s\) of 8-bit values"):
        prepare(tmp_path / "source", tmp_path / "full", PrepareOptions(depth="full"))


@pytest.mark.parametrize("place", ["beside", "apart", "once"])
def test_arrays_among_photographs_are_not_images(tmp_path, place):
    source = class_folders(tmp_path / "source")
    (source / "features").mkdir()
    for number, file in enumerate(sorted(source.glob("*/*.png"))):
        name = {"beside": file.with_suffix(".npy"), "apart": source / f"features/{number}.npy"}.get(place)
        np.save(name or source / "all.npy", np.zeros(8 if place == "apart" else (8, 8)))
    manifest = prepare(source, tmp_path / "out", PrepareOptions(holdout=0))
    assert (manifest.classes, manifest.splits) == (["blue", "green", "red"], {"train": 12})


def test_an_alpha_band_is_a_channel_only_when_asked(tmp_path):
    folders(tmp_path / "source", noise(4, "uint8"), "png")
    assert len(prepare(tmp_path / "source", tmp_path / "auto").mean) == 3
    assert len(prepare(tmp_path / "source", tmp_path / "full", PrepareOptions(depth="full", resize=10)).mean) == 4
    assert next(ShardReader(PreparedSet(tmp_path / "full").split("all")).pictures([0])).shape == (10, 12, 4)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.zeros((20, 20, 17)), "limit of 16 channels"),
        (np.zeros(5), r"its shape is \(5,\)"),
        (np.zeros((4, 4), complex), "not of real numbers"),
        (np.array([[{}]]), "allow_pickle"),
    ],
)
def test_an_array_that_is_no_image_is_refused(values, cause):
    with pytest.raises(UnreadableImageError, match=cause):
        read_bands(saved_by(np.save, values))


@pytest.mark.parametrize("fit", ["crop", "squash", "pad"])
@pytest.mark.parametrize(("bands", "channels"), [(5, 5), (1, 3), (3, 1)])
def test_training_and_prediction_normalise_alike(fit, bands, channels):
    steps = Preprocessing((8, 12), (0.2,) * channels, (0.1,) * channels, 1, "bicubic", fit, (-9, 5e4), "integer", bands)
    picture = noise(bands, "uint16")(0, np.random.default_rng(0))
    images = EvaluationTransform(steps)([picture], np.zeros(1), np.zeros(1))["images"]
    torch.testing.assert_close(Normalise(steps)(images)[0], torch.from_numpy(steps(picture)))


@pytest.mark.parametrize("crop", ["pad", "resized"])
def test_augmentation_keeps_small_differences(crop):
    steps = Preprocessing((16, 16), (0.5,) * 2, (1e-6,) * 2, pixel_range=(0, 1000), depth="float", bands=2)
    transform = TrainingTransform(AugmentSettings(crop=crop, flip=True, erase=1, mixup=1, cutmix=1), steps, 0)
    pictures = [np.full((20, 20, 2), 500.25, np.float32)] * 8
    images = transform(pictures, np.zeros(8, int), np.arange(8))["images"]
    assert images.min() > 499.9 and images.max() < 500.3 and images.median() == pytest.approx(500.25, abs=1e-3)


def test_a_pretrained_stem_adapts_as_timms_does():
    source = timm.create_model("couplformer_micro")
    attach_config(source, ModelConfig("couplformer_micro", {}, Preprocessing((8, 8), (0,) * 3, (1,) * 3), []))
    target = timm.create_model("couplformer_micro", in_chans=7)
    stem = starting_weights(source, target, source.config)["stem.proj.weight"]
    torch.testing.assert_close(stem, source.stem.proj.weight[:, [0, 1, 2, 0, 1, 2, 0]] * 3 / 7)


def in_the_fifth_channel(label, random):
    bands = random.normal(1000, 300, (16, 16, 5)).astype(np.float32)
    bands[..., 4] = random.normal(0.01 * label, 0.01, (16, 16))
    return bands


def in_the_low_byte(label, random):
    return (0x8000 + 40 + 20 * label + random.integers(40, size=(16, 16, 1))).astype(np.uint16)


def test_an_answer_in_the_fifth_channel_is_learnt_and_deployed(finished_run, shards, tmp_path, cli):
    folders(tmp_path / "source", in_the_fifth_channel, "npy", count=40)
    recipe = small_recipe(tmp_path / "source", tmp_path, f"model.init={finished_run}", "train.epochs=4")
    assert train_here(recipe)["top1"] == 100
    steps = couplformer.load(tmp_path / "run").config.preprocessing
    assert (steps.depth, steps.bands, steps.channels) == ("float", 5, 5)

    files = [tmp_path / "source/no/0.npy", tmp_path / "source/yes/0.npy"]
    assert [row["label"] for row in json.loads(cli("predict", "run", *files, "--json")[1])] == ["no", "yes"]
    assert served(tmp_path / "run").predict([file.read_bytes() for file in files])["label"].tolist() == ["no", "yes"]
    assert cli("export", "run", "--out", "model.onnx")[0] == 0
    assert answers_of_onnx(tmp_path / "model.onnx", files) == [0, 1]
    assert cli("train", "run/recipe.yaml", "name=again", "--dry-run")[0] == 0

    Image.new("RGB", (16, 16)).save(tmp_path / "photo.png")
    for words, cause in [
        (["predict", "run", "photo.png"], "3 channel(s) of 8-bit values, and not 5 of float ones"),
        (["predict", finished_run, files[0]], "an array with 5 channels"),
        (["evaluate", "run", "--data", shards], "the model takes 5 channel(s) of float values"),
        (["evaluate", finished_run, "--data", "source"], "the model takes 8-bit RGB"),
        (["train", "run/recipe.yaml", "name=again", "augment.color_jitter=0.2", "--dry-run"], "changes colours"),
    ]:
        status, _, error = cli(*words)
        assert status == 2 and cause in error


@pytest.mark.parametrize(
    ("suffix", "channels", "dtype"), [("npy", 5, "float32"), ("planes.tif", 4, "int16"), ("png", 1, "uint16")]
)
def test_prepare_draws_samples_in_which_a_narrow_range_shows(tmp_path, cli, suffix, channels, dtype):
    def make(label, random):
        bands = np.full((16, 16, channels), 3000 + 20 * label, dtype)
        bands[..., 3:] = 7  # constant bands
        return bands

    folders(tmp_path / "source", make, suffix)
    status, _, error = cli("prepare", "source", "--out", "set")
    assert status == 0, error
    sheet = Image.open(tmp_path / "set/samples.png")
    centres = [sheet.getpixel((sheet.width * eighth // 8, 100)) for eighth in (1, 3, 5, 7)]
    assert centres == [(76,) * 3] * 2 + [(179,) * 3] * 2  # one standard deviation either side of the mean


def test_an_answer_in_the_low_byte_is_learnt(tmp_path):
    written = folders(tmp_path / "source", in_the_low_byte, "png", count=40)
    assert {int(value) >> 8 for bands in written.values() for value in bands.flat} == {0x80}
    assert train_here(small_recipe(tmp_path / "source", tmp_path, "train.epochs=4"))["top1"] == 100
