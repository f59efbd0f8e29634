import io
import zlib

import numpy as np
from PIL import Image

from data_prep.dataset import PreparedSet
from data_prep.index import with_column
from data_prep.preparation import PrepareOptions, prepare
from pipelines.runtime.inputs.seen_images import is_seen, trained_on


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
    new, old = PreparedSet(tmp_path / "set"), PreparedSet(tmp_path / "set")

    def count_seen(scored, trained):
        return is_seen(scored.index, trained_on(trained, []))[scored.is_in("test")].sum()

    assert count_seen(new, new) == 1

    # A set of the first release has only the CRC. The copy is still found, whichever side that set is on.
    old.index = with_column(old.index, "adler32", np.zeros(4, dtype=int))
    assert count_seen(old, new) == count_seen(new, old) == 2
