"""Values that stand for no data, and images that would take too much memory."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from layouts import write

from data_prep.dataset import PreparedSet
from data_prep.files import Location
from data_prep.reader import ShardReader

LEAST = float(np.finfo(np.float32).min)


def tiff(values, tag=None, **options):
    buffer = io.BytesIO()
    tags = [(42113, "s", 0, str(tag), True)] if tag is not None else []
    planes = "contig" if values.ndim == 3 else None
    tifffile.imwrite(buffer, values, photometric="minisblack", planarconfig=planes, extratags=tags, **options)
    return buffer.getvalue()


def tiles(root, marker, dtype, tag, shape=(16, 16, 5)):
    """Write tiles with values from 100 to 200, of which the first has a corner without data. Return the real values."""
    values = np.random.default_rng(0).uniform(100, 200, (4, *shape)).astype(dtype)
    real = np.ones(values.shape, bool)
    real[0, :8, :8] = False
    values[~real] = marker
    write(root, {f"{number % 2}/{number}.tif": tiff(tile, tag) for number, tile in enumerate(values)})
    return np.ma.masked_array(values.clip(0, 1000).astype(np.float32), ~real)


def first_tile(data):
    samples = data.split("all")
    return np.asarray(next(ShardReader(samples).pictures([samples.source.to_pylist().index("0/0.tif")])))


@pytest.mark.parametrize(
    ("marker", "dtype", "tag"),
    [
        (np.nan, "f4", None),
        (-9999, "f4", None),
        (-9999, "f4", "-9999.0"),
        (LEAST, "f4", None),
        (LEAST, "f4", "-3.40282e+38"),
        (np.finfo(float).min, "f8", None),
        (-32768, "i2", None),
        (-32767, "i2", None),
        (-999, "f4", None),
        (1e20, "f4", None),
        (65535, "u2", "65535"),
        (-1.5, "f4", "-1,5"),
    ],
)
def test_no_data_is_read_as_zero_and_counts_in_no_statistic(tmp_path, cli, caplog, marker, dtype, tag):
    real = tiles(tmp_path / "source", marker, dtype, tag)
    status, _, messages = cli("prepare", "source", "--out", "out", "--holdout", 0)
    assert status == 0 and "GDAL" not in messages + caplog.text
    data = PreparedSet(tmp_path / "out")
    assert data.manifest.pixel_range == [0, 255]
    np.testing.assert_allclose(data.manifest.mean, real.mean((0, 1, 2)) / 255, rtol=1e-4)
    np.testing.assert_allclose(data.manifest.std, real.std((0, 1, 2)) / 255, rtol=1e-3)
    assert np.array_equal(first_tile(data), real[0].filled(0))


def test_no_data_sets_no_scale_for_pictures_or_resized_tiles(tmp_path, cli):
    real = tiles(tmp_path / "source", -500, "f4", "-500", shape=(16, 16))
    assert cli("prepare", "source", "--out", "pictures", "--depth", 8)[0] == 0
    assert np.array_equal(first_tile(PreparedSet(tmp_path / "pictures"))[..., 0], np.rint(real[0].filled(0)))
    for number, options in enumerate([["--resize", 8], ["--depth", 8], ["--depth", 8, "--resize", 8]]):
        assert cli("prepare", "source", "--out", number, "--holdout", 0, *options)[0] == 0
        assert PreparedSet(tmp_path / str(number)).manifest.mean[0] == pytest.approx(real.mean() / 255, rel=0.01)


def test_values_below_zero_keep_their_own_range_and_a_ct_scan_its_air(tmp_path, cli):
    scan = np.arange(-1024, -768, dtype="f4").reshape(16, 16)
    scan[-1] = -9999
    write(tmp_path / "source", {"0/0.tif": tiff(scan), "1/1.tif": tiff(scan[::-1])})
    assert cli("prepare", "source", "--out", "pictures", "--depth", 8, "--holdout", 0)[0] == 0
    assert PreparedSet(tmp_path / "pictures").manifest.pixel_range == [-1024, -785]
    assert cli("prepare", "source", "--out", "full", "--holdout", 0)[0] == 0
    assert np.array_equal(first_tile(PreparedSet(tmp_path / "full"))[:-1, :, 0], scan[:-1])


def test_a_set_whose_range_took_the_value_for_real_still_has_it(tmp_path, cli):
    tiles(tmp_path / "source", -9999, "f4", "-9999")
    assert cli("prepare", "source", "--out", "out")[0] == 0
    replace(PreparedSet(tmp_path / "out").manifest, pixel_range=[-9999, 200]).write(Location.of(tmp_path / "out"))
    assert first_tile(PreparedSet(tmp_path / "out")).min() == -9999


def test_a_small_file_that_would_decode_to_gigabytes_is_refused_by_name(tmp_path, cli):
    tiles(tmp_path / "source", 150, "f4", None)
    with open(tmp_path / "source/0/huge.tif", "w+b") as file:
        file.write(tiff(np.zeros((16, 16, 16), "f4"), compression="zlib", metadata=None))
        file.seek(0)
        with tifffile.TiffFile(file) as opened:
            for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
                opened.pages.first.tags[name].overwrite(8900)
    status, _, message = cli("prepare", "source", "--out", "out")
    assert status == 2 and "0/huge.tif: its 8900 x 8900 x 16 values need 4.7 GiB, past the limit of 1 GiB" in message
    assert json.loads(cli("prepare", "source", "--out", "out", "--skip-unreadable", "--json")[1])["skipped"] == 1
