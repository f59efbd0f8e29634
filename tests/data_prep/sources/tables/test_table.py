import pytest
from making import picture, read_back

from data_prep.dataset import PreparedSet
from data_prep.errors import DataError
from data_prep.preparation import prepare

TABLE = "path,label,split\nimg/a.png,café,train\nimg/b é.png,dog,train\nimg/c.png,dog,val\n"
EXPECTED = {"img/a.png": "café", "img/b é.png": "dog", "img/c.png": "dog"}


@pytest.fixture
def prepared(tmp_path):
    (tmp_path / "set/img").mkdir(parents=True)
    for number, name in enumerate(["a", "b e\u0301", "c", *map(str, range(40))]):  # the accent as macOS spells it
        picture(seed=number).save(tmp_path / f"set/img/{name}.png")

    def run(text, encoding="utf-8", source="set/labels.csv"):
        (tmp_path / "set/labels.csv").write_bytes(text.encode(encoding))
        prepare(tmp_path / source, tmp_path / "out")
        return PreparedSet(tmp_path / "out")

    return run


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TABLE, "utf-8"),
        (TABLE.replace("\n", "\r\n"), "utf-8-sig"),
        (TABLE.replace(",", ";"), "utf-8"),
        (TABLE.replace(",", "\t"), "utf-16"),
        (TABLE.replace("\n", "\r").replace("/", "\\"), "utf-8"),
        ("sep=,\nInspection, week 3\n,,\n" + TABLE.replace("\n", ",,\n\n") + ",,,\n", "utf-8"),
        (
            TABLE.replace("path,label,split", " File Name ,CLASS,Split").replace(",dog,val", ', "dog" ,Validation'),
            "utf-8",
        ),
    ],
)
def test_tables_as_spreadsheets_save_them(prepared, text, encoding):
    data = prepared(text, encoding)
    assert {name: label for name, (label, _) in read_back(data.folder).items()} == EXPECTED
    assert data.counts == {"train": 2, "val": 1}


def test_another_encoding_does_no_harm_in_a_column_that_is_not_used(prepared):
    data = prepared("path,label,note\nimg/a.png,cat,kočka\nimg/c.png,dog,ušatý\n", "cp1250")
    assert data.manifest.classes == ["cat", "dog"]


def test_utf_16_without_its_mark_is_refused_with_the_cause(prepared):
    with pytest.raises(DataError, match="UTF-16 without a byte-order mark; save it as UTF-8"):
        prepared(TABLE, "utf-16-le")


def test_a_folder_with_a_table_and_one_folder_of_images(prepared):
    assert prepared(TABLE, source="set").manifest.classes == ["café", "dog"]


def test_numbers_sort_as_numbers_and_no_header_is_needed(prepared):
    assert prepared("img/a.png,1.0E+01\nimg/c.png,2.0\nimg/1.png,2\n").manifest.classes == ["2", "10"]


def test_a_group_never_straddles_the_holdout(prepared):
    rows = prepared(
        "path,label,group\n" + "".join(f"img/{n}.png,{n % 2},g{n // 4}\n" for n in range(40))
    ).index.to_pylist()
    groups = [{row["group"] for row in rows if row["split"] == split} for split in ("train", "val")]
    assert groups[1] and not groups[0] & groups[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE + "img/1.png,,train\n", "line 5: the label is empty"),
        (TABLE + "img/1.png,#N/A,train\n", "line 5: the label '#N/A' is a spreadsheet error"),
        (TABLE + "img/1.png,dog,later\n", "line 5: the split 'later'"),
        (TABLE + "img/a.png,dog,train\n", "line 5: img/a.png is also on line 2"),
        ("path,label\nimg/a.png,dog,small\n", "line 2: more cells than the header"),
        ("path,label,label\nimg/a.png,dog,cat\n", "more than one label column"),
        ('path,label\nimg/a.png,"dog\nimg/c.png,cat\n', "is a quote left open"),
        (TABLE + "pipe:touch ran,dog,train\n", "pipe:touch ran: no such file"),
        ("name,kind\n1,2\n", "needs a header row with `path` and `label`"),
        ("path,label\n", "lists no images"),
    ],
)
def test_an_unclear_table_is_refused_with_its_line(prepared, text, message):
    with pytest.raises(DataError, match=message):
        prepared(text)


@pytest.mark.parametrize(
    ("labels", "warning"), [(["cat", "CAT.", "dog"], "look alike"), (["1", "2", "n/a"], "'n/a' is not")]
)
def test_suspicious_labels_get_a_warning(prepared, caplog, labels, warning):
    data = prepared("path,label\n" + "".join(f"img/{number}.png,{label}\n" for number, label in enumerate(labels)))
    assert len(data.manifest.classes) == 3 and warning in caplog.text
