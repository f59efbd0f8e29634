import io
import zlib
from dataclasses import replace

import numpy as np
from PIL import Image

from data_prep.dataset import PreparedSet
from data_prep.preparation import PrepareOptions, prepare
from pipelines.runtime.inputs.seen_images import count_seen, trained_on


def two_pngs_with_one_length_and_crc():
    found, random = {}, np.random.default_rng(0)
    while True:
        Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8)).save(file := io.BytesIO(), "PNG")
        data = file.getvalue()
        if (other := found.setdefault((len(data), zlib.crc32(data)), data)) != data:
            return other, data


def test_a_png_is_not_taken_for_another_with_its_crc_and_a_copy_is_found(tmp_path):
    first, second = two_pngs_with_one_length_and_crc()
    for name, data in {"train/a/1": first, "test/a/1": second, "test/a/2": first}.items():
        (file := tmp_path / f"photos/{name}.png").parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
    (tmp_path / "photos/train/b").mkdir()
    Image.new("RGB", (4, 4)).save(tmp_path / "photos/train/b/1.png")
    prepare(tmp_path / "photos", tmp_path / "set", PrepareOptions())
    train, test = map(PreparedSet(tmp_path / "set").split, ("train", "test"))
    assert count_seen(test, trained_on(train, [])) == 1

    # A set of the first release has only the CRC. The copy is still found, whichever side that set is on.
    old_train, old_test = (replace(samples, adler32=0 * samples.adler32) for samples in (train, test))
    assert count_seen(old_test, trained_on(train, [])) == count_seen(test, trained_on(old_train, [])) == 2
