import json
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from making import class_folders, encoded, picture, read_back
from PIL import Image

import couplformer
from data_prep.images import UnreadableImageError, decode, open_image, upright_rgb
from data_prep.preparation import PrepareOptions, prepare

BLOCKS = np.array([[[255, 0, 0], [0, 255, 0], [0, 0, 255]], [[0, 0, 0], [128, 128, 128], [255, 255, 0]]], np.uint8)
COLOUR = BLOCKS.repeat(16, 0).repeat(16, 1)
GREY = COLOUR[..., [1, 1, 1]]
HALF_CLEAR = np.where(np.arange(48)[:, None] < 16, 255, COLOUR).astype(np.uint8)
UNDO = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}


def rotated(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(COLOUR).transpose(Image.Transpose[UNDO[orientation]])
    return (
        encoded(stored, kind, exif=exif, quality=100, subsampling=0, lossless=True)
        if kind != "TIFF"
        else encoded(stored, kind, exif=exif)
    )


def variants():
    colour, alpha = Image.fromarray(COLOUR), np.where(np.arange(48) < 16, 0, 255).astype(np.uint8)[None].repeat(32, 0)
    return {
        "cmyk.jpg": (encoded(colour.convert("CMYK"), "JPEG", quality=100), COLOUR),
        "grey.png": (encoded(Image.fromarray(GREY[..., 0])), GREY),
        "palette.gif": (encoded(colour.quantize(6), "GIF"), COLOUR),
        "alpha.png": (encoded(Image.fromarray(np.dstack([COLOUR, alpha]))), HALF_CLEAR),
        "deep.png": (encoded(Image.fromarray(GREY[..., 0].astype(np.uint16) * 257)), GREY),
        "deep.tiff": (encoded(Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), "TIFF"), GREY),
        "float.tif": (encoded(Image.fromarray(GREY[..., 0].astype(np.float32) / 255), "TIFF"), GREY),
        "really a png.JPEG": (encoded(colour), COLOUR),
        "v1.2.{a,b} #3 ?猫.BMP": (encoded(colour, "BMP"), COLOUR),
        "no-suffix": (encoded(colour, "WEBP", lossless=True), COLOUR),
        **{f"turned-{number}.jpg": (rotated(number, "JPEG"), COLOUR) for number in UNDO},
        **{f"turned.{kind.lower()}": (rotated(6, kind), COLOUR) for kind in ("PNG", "WEBP", "TIFF")},
    }


def test_every_kind_of_image_is_the_right_picture_in_shards_and_in_predict(tmp_path, cli, finished_run):
    source = class_folders(tmp_path / "pipe:touch x {1..2}#", 1)
    for name, (content, _) in variants().items():
        (source / "red" / name).write_bytes(content)
    prepare(source, tmp_path / "out {a,b}#?")
    stored, model = read_back(tmp_path / "out {a,b}#?"), couplformer.load(finished_run)
    rows = json.loads(cli("predict", finished_run, *(source / "red" / name for name in variants()), "--json")[1])
    for (name, (_, expected)), row in zip(variants().items(), rows, strict=True):
        pixels = stored[f"red/{name}"][1]
        assert pixels.shape == expected.shape and np.abs(np.int16(pixels) - expected).max() <= 3, name
        logits = model(torch.from_numpy(model.config.preprocessing(Image.fromarray(pixels)))[None])
        assert row["score"] == pytest.approx(logits.softmax(-1).max().item(), abs=1e-5), name


def test_resizing_applies_a_rotation_once(tmp_path):
    source = class_folders(tmp_path / "source", 1)
    (source / "red" / "turned.jpg").write_bytes(rotated(6, "JPEG"))
    prepare(source, tmp_path / "out", PrepareOptions(resize=16))
    assert read_back(tmp_path / "out")["red/turned.jpg"][1].shape == (16, 24, 3)


def test_clutter_is_ignored(tmp_path, caplog):
    source = class_folders(tmp_path / "source", 2)
    for name in (
        ".DS_Store",
        "red/._0.png",
        "red/Thumbs.db",
        ".ipynb_checkpoints/a.png",
        "red/.ipynb_checkpoints/a.png",
    ):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(b"clutter")
    (source / "red" / "loop").symlink_to(source / "red")
    assert prepare(source, tmp_path / "out").classes == ["blue", "green", "red"]
    assert len(read_back(tmp_path / "out")) == 6 and "Left out" not in caplog.text


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_an_image_beyond_the_limit_is_refused_from_its_header(side):
    png = bytearray(encoded(picture()))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    with pytest.raises(UnreadableImageError, match="limit of 80,000,000 pixels"):
        decode(bytes(png))


def test_postscript_is_never_handed_to_an_interpreter():
    with pytest.raises(UnreadableImageError, match="not an image in a known format"):
        decode(encoded(picture(), "EPS"))


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from(["RGB", "L", "RGBA", "P"]), st.booleans())
def test_the_short_cut_for_plain_pngs_equals_pillows_decoder(width, height, mode, keyed):
    image = picture(size=(width, height)).convert(mode)
    png = encoded(image, transparency=image.getpixel((0, 0))) if keyed and mode != "RGBA" else encoded(image)
    assert np.array_equal(decode(png), upright_rgb(open_image(png)))
