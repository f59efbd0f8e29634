"""Parquet files in Hugging Face's style."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from making import encoded, picture, read_back

from data_prep.errors import DataError
from data_prep.preparation import prepare

LABELS = [2, 0, 1, 2]
NAMES = ["zebra", "ant", "moth"]


def test_hugging_face_parquet(tmp_path):
    features = {"info": {"features": {"label": {"names": NAMES, "_type": "ClassLabel"}}}}
    (tmp_path / "set/data").mkdir(parents=True)
    for split, labels in {"train": LABELS, "validation": [2, 2, 0, 0], "test": [-1] * 4}.items():
        images = [{"bytes": encoded(picture(seed=number)), "path": None} for number in range(4)]
        table = pa.table({"img": images, "label": labels}, metadata={"huggingface": json.dumps(features)})
        pq.write_table(table, tmp_path / f"set/data/{split}-00000-of-00001.parquet", row_group_size=3)
    manifest = prepare(tmp_path / "set", tmp_path / "out")
    assert manifest.classes == NAMES and manifest.splits == {"train": 4, "val": 4}
    label, pixels = read_back(tmp_path / "out")["data/train-00000-of-00001.parquet[3]"]
    assert label == "moth" and np.array_equal(pixels, picture(seed=3))
    pq.write_table(pa.table({"text": ["a"]}), tmp_path / "words.parquet")
    with pytest.raises(DataError, match="needs a column of image bytes.*it has text"):
        prepare(tmp_path / "words.parquet", tmp_path / "words")


@pytest.mark.parametrize(("labels", "classes"), [([True, False], ["False", "True"]), ([-1, 1], ["-1", "1"])])
def test_parquet_labels_that_are_not_class_numbers(tmp_path, labels, classes):
    pq.write_table(pa.table({"image": [encoded(picture())] * 2, "label": labels}), tmp_path / "set.parquet")
    assert prepare(tmp_path / "set.parquet", tmp_path / "out").classes == classes
