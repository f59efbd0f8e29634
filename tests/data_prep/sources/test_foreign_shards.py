"""WebDataset shards that another program wrote."""

import io
import pickle
import tarfile

import numpy as np
import pytest
from layouts import write
from making import encoded, files_in, picture, read_back
from source_files import RunsCode, labels_of, tar_bytes

from data_prep.errors import DataError
from data_prep.preparation import PrepareOptions, prepare


def foreign_shard(labels, extra=b""):
    members = {}
    for number, label in enumerate(labels):
        members |= {f"a.b/{number}.cls": b"%d" % label, f"a.b/{number}.png": encoded(picture(seed=number))}
        members[f"a.b/{number}.pkl"] = extra
    return tar_bytes(members)


@pytest.mark.parametrize(("labels", "is_sorted"), [([0, 3] * 10, False), ([0] * 10 + [3] * 10, True)])
def test_foreign_shards_are_indexed_where_they_lie(tmp_path, caplog, labels, is_sorted):
    shard = foreign_shard(labels, pickle.dumps(RunsCode(tmp_path / "ran")))
    source = write(tmp_path / "theirs", {"set-train-0.tar": shard, "set-validation-0.tar": foreign_shard([3])})
    manifest = prepare(source, tmp_path / "out")
    assert manifest.splits == {"train": 20, "val": 1} and manifest.classes == ["0", "1", "2", "3"]
    assert set(files_in(tmp_path / "out")) == {"index.parquet", "manifest.json"}
    label, pixels = read_back(tmp_path / "out")["set-train-0.tar:a.b/19.png"]
    assert label == "3" and np.array_equal(pixels, picture(seed=19))
    assert ("sorted by class" in caplog.text) == is_sorted and not (tmp_path / "ran").exists()
    prepare(source, tmp_path / "out", PrepareOptions(overwrite=True))
    assert (source / "set-train-0.tar").read_bytes() == shard


def test_a_foreign_shard_cut_at_a_header_is_named(tmp_path):
    shard = foreign_shard([0, 1, 0, 1])
    with tarfile.open(fileobj=io.BytesIO(shard)) as tar:
        cut = tar.getmember("a.b/2.cls").offset
    with pytest.raises(DataError, match="0.tar is damaged or truncated"):
        prepare(write(tmp_path / "theirs", {"0.tar": shard[:cut]}), tmp_path / "out")


def test_a_mask_beside_a_foreign_image_is_not_taken_for_it(tmp_path):
    members = {"0.cls": b"1", "0.mask.png": encoded(picture(seed=1)), "0.png": encoded(picture())}
    source = write(tmp_path / "theirs", {"0.tar": tar_bytes(members), "classes.txt": b"cat\ndog\n"})
    prepare(source / "0.tar", tmp_path / "out")
    assert labels_of(tmp_path / "out") == {"0.tar:0.png": "dog"}
