"""Images of more than 8 bits get one scale for their whole set."""

import json
import re
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import encoded, read_back, small_recipe, train_here
from PIL import Image

import couplformer
from data_prep.errors import DataError
from data_prep.images import UnreadableImageError, decode
from data_prep.pixels import PixelFacts, range_of_set
from data_prep.preparation import PrepareOptions, prepare


def ramp(lowest, highest, dtype):
    return Image.fromarray(np.tile(np.linspace(lowest, highest, 16), (16, 1)).astype(dtype))


def ramps(root, dtype, peaks, lowest=0, count=2):
    for name, peak in zip(("dim", "bright"), peaks, strict=True):
        (root / name).mkdir(parents=True)
        for number in range(count):
            ramp(lowest + number, peak, dtype).save(root / name / f"{number}.{'png' if dtype == np.uint16 else 'tif'}")
    return root


@pytest.mark.parametrize(
    ("dtype", "lowest", "peaks", "asked", "pixel_range"),
    [
        (np.uint16, 0, (2000, 4095), None, [0, 4095]),
        (np.uint16, 0, (300, 900), None, [0, 1023]),
        (np.uint16, 0, (3000, 60000), None, [0, 65535]),
        (np.uint16, 0, (2000, 4095), (1000, 3000), [1000, 3000]),
        (np.float32, 0, (380, 400), None, [0, 400]),
        (np.float32, 0, (1.2, 200), None, [0, 255]),
        (np.float32, -30, (-20, -10), None, [-30, -10]),
        (np.int32, -1000, (0, 3000), None, [-1000, 3000]),
    ],
)
def test_a_set_has_one_scale(tmp_path, dtype, lowest, peaks, asked, pixel_range):
    source = ramps(tmp_path / "source", dtype, peaks, lowest)
    manifest = prepare(source, tmp_path / "out", PrepareOptions(shard_samples=1, pixel_range=asked, depth="8"))
    assert manifest.pixel_range == pixel_range
    for name, (label, pixels) in read_back(tmp_path / "out").items():
        assert abs(pixels.max() - np.interp(peaks[label == "bright"], pixel_range, (0, 255))) <= 0.5
        assert np.array_equal(pixels, decode((source / name).read_bytes(), tuple(pixel_range)))


def test_a_set_in_a_usual_range_keeps_its_bytes(tmp_path):
    source = ramps(tmp_path / "source", np.uint16, (3000, 60000))
    prepare(source, tmp_path / "out", PrepareOptions(holdout=0))
    assert (source / "dim/0.png").read_bytes() in (tmp_path / "out/train-000000.tar").read_bytes()


@given(st.lists(st.floats(1e-3, 1e9), min_size=1, max_size=5), st.floats(-1, 0.9))
def test_no_set_is_much_clipped_or_squeezed(peaks, lowest_share):
    all_facts = [PixelFacts() for _ in peaks]
    for facts, peak in zip(all_facts, peaks, strict=True):
        facts.add("", ramp(lowest_share * peak, peak, np.float32), None)
    black, white = range_of_set(all_facts)
    assert white / 16.1 <= max(peaks) <= 1.11 * white and black <= max(0, (lowest_share + 0.11) * max(peaks))


@pytest.mark.parametrize(
    ("image", "warning"),
    [
        (Image.new("RGBA", (8, 8), (200, 20, 20, 40)), "2 of the 2 images.* nowhere opaque"),
        (Image.new("RGB", (8, 8), (3, 1, 2)), "almost wholly black"),
        (Image.new("L", (8, 8), 254), "almost wholly white"),
    ],
)
def test_no_set_fades_in_silence(tmp_path, caplog, image, warning):
    for name in "ab":
        (tmp_path / "source" / name).mkdir(parents=True)
        image.resize((8, 8 + (name == "b"))).save(tmp_path / "source" / name / "0.png")
    prepare(tmp_path / "source", tmp_path / "out")
    assert re.search(warning, caplog.text)


def test_images_in_other_units_are_counted(tmp_path, caplog):
    prepare(ramps(tmp_path / "source", np.float32, (1, 4000)), tmp_path / "out")
    assert "2 of the 4 images are black on the set's scale from 0 to 4000" in caplog.text


def test_a_tiff_is_refused_for_its_bands():
    tiff = encoded(Image.new("RGB", (4, 4)), "TIFF")
    three_bands = struct.pack("<HHIH", 277, 3, 1, 3)
    with pytest.raises(UnreadableImageError, match=r"a TIFF with 13 band\(s\) of 8 bits"):
        decode(tiff.replace(three_bands, three_bands[:-2] + struct.pack("<H", 13)))


@pytest.mark.parametrize("asked", [(5, 5), (9, 1), (0, float("nan")), (0, float("inf"))])
def test_a_wrong_range_is_refused(asked):
    with pytest.raises(DataError, match="black's below white's"):
        PrepareOptions(pixel_range=asked)


def test_a_model_applies_its_datas_range_to_other_images(tmp_path, cli):
    prepare(ramps(tmp_path / "source", np.uint16, (900, 4095), count=16), tmp_path / "set", PrepareOptions(depth="8"))
    train_here(small_recipe(tmp_path / "set", tmp_path, "train.epochs=6"))
    assert couplformer.load(tmp_path / "run").config.preprocessing.pixel_range == (0, 4095)
    rows = json.loads(cli("predict", "run", "source/bright/0.png", "source/dim/0.png", "--json")[1])
    assert [row["label"] for row in rows] == ["bright", "dim"]

    ramps(tmp_path / "darker", np.uint16, (800, 1000))  # at a scale of their own, all of these would be bright
    assert json.loads(cli("evaluate", "run", "--data", "darker", "--json")[1])["recall/dim"] == 1
    cli("prepare", "darker", "--out", "own", "--depth", "8")
    status, _, error = cli("evaluate", "run", "--data", "own")
    assert status == 2 and "--pixel-range 0.0 4095.0" in error
    cli("prepare", "darker", "--out", "same", "--pixel-range", "0.0", "4095.0")
    assert json.loads(cli("evaluate", "run", "--data", "same", "--split", "all", "--json")[1])["recall/dim"] == 1
