"""Parquet files that give an image any number of labels."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_prep.errors import DataError
from data_prep.sources import parquet
from data_prep.sources.tables.options import TableOptions

NAMES = {"names": ["tree", "sea", "sun"], "_type": "ClassLabel"}
FLAGS = {"tree": [1, 0, 0], "sea": [True, True, False], "width": [8, 9, 8]}


def save(file, columns, feature=None):
    metadata = {"huggingface": json.dumps({"info": {"features": {"labels": feature}}})}
    pq.write_table(pa.table({"image": [b"a", b"b", b"c"]} | columns, metadata=metadata), file)


@pytest.fixture
def read(tmp_path):
    def read(columns, feature=None, **options):
        save(tmp_path / "train.parquet", columns, feature)
        return parquet.read(tmp_path, tmp_path, TableOptions(**options))

    return read


@pytest.mark.parametrize("feature", [{"feature": NAMES, "_type": "Sequence"}, [NAMES]])
@pytest.mark.parametrize("lists", [[[1, 0], [1], []], [[1.0, 1.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 0.0]]])
def test_the_files_own_numbering_is_kept(read, feature, lists):
    listing = read({"labels": lists}, feature)
    assert (listing.codec.task, listing.classes) == ("multilabel", NAMES["names"])
    assert [(item.annotation, item.label) for item in listing.items] == [("[0, 1]", 0), ("[1]", 1), ("[]", 3)]
    assert listing.class_shares == [1 / 3, 2 / 3, 0]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"tags": [["tree", " sea"], ["sea", "sea"], []], "captions": [["a"], ["b"], ["c"]]}, {}),
        (FLAGS, {}),
        (FLAGS | {"label": [0, 1, 2]}, {"label_column": "tree,sea"}),
        ({"label": ["tree;sea", "sea", ""]}, {"multi_label": True}),
    ],
)
def test_names_are_sorted(read, columns, options):
    listing = read(columns, **options)
    assert listing.classes == ["sea", "tree"]
    assert [item.annotation for item in listing.items] == ["[0, 1]", "[0]", "[]"]


def test_unknown_labels_are_left_out(read, tmp_path):
    save(tmp_path / "test.parquet", {"labels": [[], [], []]})
    listing = read({"labels": [[0, 1], None, []]})
    assert [(item.split, item.annotation) for item in listing.items] == [("train", "[0, 1]"), ("train", "[]")]
    assert "Left out 4 image(s) without a label" in listing.warnings


def test_lists_of_one_are_classification(read):
    listing = read({"labels": [["b"], ["a"], ["b"]]})
    assert (listing.codec.task, [item.label for item in listing.items]) == ("classification", [1, 0, 1])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (FLAGS | {"tree": [1, -1, 0]}, "row 1: 'tree' is '-1', which marks an uncertain label"),
        ({"labels": [[0, 3], [1], []]}, "has the label 3; labels must lie between 0 and 2"),
        ({"labels": [[0.5], [1.0], []]}, "holds floats"),
        ({"labels": [[0], [1], []], "bboxes": [[[0, 0, 1, 1]]] * 3}, "has boxes"),
        ({"label": [{"path": "mask.png"}] * 3}, "Its labels are masks"),
    ],
)
def test_what_is_no_list_of_classes_is_refused(read, columns, message):
    with pytest.raises(DataError, match=message):
        read(columns, [NAMES])
