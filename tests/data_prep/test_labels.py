"""Fingerprints depend on a label's exact bytes, so these are spelled out."""

import json

import pytest
from shapes import coco_layout

from data_prep.dataset import PreparedSet
from data_prep.errors import DataError
from data_prep.labels import CLASS_LABELS, OBJECT_LABELS
from data_prep.listing import Item
from data_prep.preparation import prepare

ITEM = Item("café/1.png", 7, "train", "-", 0, 0)


def test_a_class_is_stored_as_its_number_and_then_its_source():
    assert list(CLASS_LABELS.encode(ITEM).items()) == [("cls", b"7"), ("json", b'{"source": "caf\\u00e9/1.png"}')]


def test_objects_are_stored_after_their_source():
    item = ITEM._replace(annotation='{"width":4,"height":3,"objects":[]}')
    assert OBJECT_LABELS.encode(item) == {
        "json": b'{"source": "caf\\u00e9/1.png", "width": 4, "height": 3, "objects": []}'
    }
    assert OBJECT_LABELS.labelled_size(item) == (4, 3)


def test_a_kind_of_label_from_a_later_version_is_refused(tmp_path):
    prepare(coco_layout(tmp_path / "coco"), tmp_path / "shards")
    file = tmp_path / "shards/manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"task": "depth"}))
    with pytest.raises(DataError, match="cannot read data for depth"):
        PreparedSet(tmp_path / "shards").split("train")
