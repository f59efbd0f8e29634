"""Finding a table's columns and images, and choosing among tables and folders."""

from pathlib import Path

import pytest
from layouts import write

from data_prep import sources
from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.sources.tables.lists import evident_list
from data_prep.sources.tables.options import TableOptions

LABELS = ["cat", "dog", "cat", "dog"]


def images(folder, first=0):
    """Four files that hold their own labels."""
    return {f"{folder}/{number}.jpg": label for number, label in enumerate(LABELS, first)}


def table(header, row, first=0):
    rows = (
        row.format(n=number, label=label, cat=int(label == "cat"), dog=int(label == "dog"), half=number // 2)
        for number, label in enumerate(LABELS, first)
    )
    return "\n".join([header, *rows]) + "\n"


@pytest.fixture
def read(tmp_path):
    def read(files, source=".", layout=None, **options):
        root = write(tmp_path / "set", files)
        return sources.read(str(root / source), tmp_path, layout, TableOptions(**options))

    return read


def assert_right(listing, splits=(None,) * 4):
    assert [listing.classes[item.label] for item in listing.items] == [Path(i.path).read_text() for i in listing.items]
    assert sorted((item.split for item in listing.items), key=str) == sorted(splits, key=str)


@pytest.mark.parametrize("source", [".", "labels.txt"])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("filename,label", "{n}.jpg,{label}"),
        ("ImageId,Class", "{n},{label}"),
        ("Tiere 2\n\nArt;Foto", "{label};{n}.JPG"),
        (",name,kind", "{n},{n}.jpg,{label}"),
        ("lesion_id,image_id,dx,dx_type,sex", "L{half},{n},{label},histo{half},{half}"),
        ("id,cat,dog", "{n},{cat},{dog}"),
        ("id,class_id,label_name", "{n},{dog},{label}"),
        ("", "pictures/{n}.jpg {label}"),
        ("image,label", "/home/ann/pictures/{n}.jpg,{label}"),
    ],
)
def test_columns_are_found_by_their_values(read, source, header, row):
    assert_right(read(images("pictures") | {"labels.txt": table(header, row)}, source))


def test_a_table_with_an_unknown_header_beside_folders_that_are_parts(read):
    rows = table("image_id,kind", "{n},{label}") + table("", "{n},{label}", 4)
    assert_right(read(images("images_part_1") | images("images_part_2", 4) | {"meta.csv": rows}), [None] * 8)


@pytest.mark.parametrize(
    "tables",
    [
        {"train.csv": ("train/{n}.jpg", 0), "val.csv": ("val/{n}.jpg", 1)},
        {"trainLabels.csv": ("{n}", 0), "valLabels.csv": ("{n}", 1)},
        {"train/metadata.csv": ("{n}.jpg", 0), "val/metadata.csv": ("{n}.jpg", 1)},
        {"meta/train.csv": ("{n}.jpg", 0), "meta/val.csv": ("{n}.jpg", 1), "meta/all.csv": ("train/{n}.jpg", 0)},
    ],
)
def test_one_table_for_each_split(read, tables):
    files = {name: table("file_name,label", f"{cell},{{label}}", first) for name, (cell, first) in tables.items()}
    assert_right(read(images("train") | images("val", 1) | files), ["train", "val"] * 4)


def test_the_images_folders_give_the_splits_that_a_table_lacks(read):
    rows = table("path,label", "train/{n}.jpg,{label}") + table("", "test/{n}.jpg,{label}")
    assert_right(read(images("train") | images("test") | {"labels.csv": rows}), ["train", "test"] * 4)


@pytest.mark.parametrize("test_table", [table("id,sex", "{n},{half}", 4), table("id,sex,target", "{n},0,-1", 4)])
def test_a_competitions_unlabelled_test_images_are_left_out(read, test_table):
    tables = {
        "train.csv": table("id,sex,target", "{n},{half},{label}"),
        "test.csv": test_table,
        "sample_submission.csv": table("id,target", "{n},cat", 4),
        "classes.csv": "id,label\n0,cat\n1,dog\n",
    }
    listing = read(images("train") | images("test", 4) | tables)
    assert_right(listing)
    assert "Left out 4 image(s) that have no label, such as test/4.jpg" in listing.warnings


@pytest.mark.parametrize("name", ["a/9.jpg", "9.jpg"])
def test_a_missing_image_is_not_replaced_by_its_namesake(read, name):
    files = images("a") | {"b/9.jpg": "dog", "t.csv": table("path,label", "a/{n}.jpg,{label}") + f"{name},cat\n"}
    assert [item.name for item in read(files, "t.csv").items if not item.size] == [name]


@pytest.mark.parametrize(
    ("files", "message", "options"),
    [
        ({"t.csv": table("id,kind,site", "{n},{label},s{half}")}, "'kind', 'site'", {"label_column": "Kind"}),
        ({"t.csv": table("", "{n}.jpg,s{half},{label}")}, "any of '2', '3'", {"label_column": "3"}),
        (
            {"t.csv": table("before,after,label", "old/{n}.jpg,images/{n}.jpg,{label}")} | images("old"),
            "several columns that name images",
            {"image_column": "after"},
        ),
        (
            {"t.csv": table("id,label", "{n},{label}"), "small/0.jpg": ""} | images("small"),
            "line 2: 0 may be any of 'images/0.jpg', 'small/0.jpg'",
            {"image_folder": "images"},
        ),
        ({"t.csv": table("id,kind,xmin", "{n},{label},5")}, "a table of boxes", {"label_column": "kind"}),
    ],
)
def test_an_unclear_table_names_the_option_that_settles_it(read, files, message, options):
    flag = "--" + next(iter(options)).replace("_", "-")
    with pytest.raises(DataError, match=f"{message}.*{flag}"):
        read(images("images") | files, "t.csv")
    assert_right(read({}, "t.csv", **options))


@pytest.mark.parametrize("top", ["Foto,Art\n77,fox", "id,kind\nlost,fox", "Foto,Art\nlost,cat"])
def test_a_first_row_whose_image_is_missing_is_not_taken_for_the_header(read, top):
    listing = read(images("images") | {"t.csv": table(top, "{n},{label}")})
    assert [bool(item.size) for item in listing.items].count(False) == 1


def test_the_options_for_splits_and_groups(read):
    files = images("images") | {"t.csv": table("id,label,use,patient", "{n},{label},val,p{half}")}
    listing = read(files, split_column="use", group_column="patient")
    assert [(item.split, item.group) for item in listing.items] == [("val", "p0")] * 2 + [("val", "p1")] * 2
    with pytest.raises(DataError, match="no column 'dx'; its columns are 'id', 'label', 'use', 'patient'"):
        read({}, label_column="dx")
    with pytest.raises(DataError, match="do not apply to folders"):
        read({}, layout="folders", label_column="label")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,mask\nimages/0.jpg,masks/0.png\n", "give their folder with --layout masks"),
        ("id,ClassId,EncodedPixels\n0,1,5 3\n1,1,7 2\n", "give their folder with --layout masks"),
        ("id,price\n0,1.25\n1,1.25\n2,7.5\n", "no column of classes among 'id', 'price'"),
    ],
)
def test_tables_for_other_tasks_are_refused_by_name(read, text, message):
    with pytest.raises(DataError, match=message):
        read(images("images") | {"t.csv": text})


def test_a_list_can_be_declared_one_class(read):
    files = images("images") | {"t.csv": "id,label\n0,a\n1,b\n2,a|b\n"}
    assert read(files, single_label=True).classes == ["a", "a|b", "b"]


@pytest.mark.parametrize(
    ("labels", "found"),
    [
        (["a;b", "b;c", "a;c"], "a;b"),
        (["['a']", "['b', 'c']"], "['a']"),
        (["scab", "rust", "scab rust"], "scab rust"),
        (["a", "a b", "a c", "a b c"], "a b"),
        (["tench, Tinca tinca", "goldfish, Carassius auratus"], None),
        (["orange", "juice", "orange juice", "apple pie", "hot dog"], None),
        (["T-shirt/top", "Shirt"], None),
        (["3+3", "3+4", "4+3", "4+4"], None),
        (["apple, ripe", "apple, rotten", "pear, ripe", "pear, rotten"], None),
        (["a,b", "b,c", "a,c"], "a,b"),
        ([f"{plant} {state}" for plant in "ABC" for state in "xyz"], None),
    ],
)
def test_lists_of_labels_are_told_from_long_names(labels, found):
    assert (evident_list(set(labels)) or [None])[-1] == found


CLASS_FOLDERS = {f"{label}/{number}.jpg": label for number, label in enumerate(LABELS)}


@pytest.mark.parametrize(
    "text",
    [table("id,label", "{n},{dog}"), table("id,country", "{n},c{half}"), table("id,photographer", "{n},p{half}")],
)
def test_class_folders_win_over_a_table_that_does_not_contradict_them(read, text):
    listing = read(CLASS_FOLDERS | {"t.csv": text})
    assert_right(listing)
    assert listing.layout == "folders" and "not from 't.csv'" in listing.warnings[0]


def test_tables_win_over_class_folders_if_they_label_a_further_split(read):
    files = {f"train/{name}": label for name, label in CLASS_FOLDERS.items()} | images("test")
    files["Train.csv"] = table("ClassId,Path", "{label},train/{label}/{n}.jpg")
    files["Test.csv"] = table("ClassId,Path", "{label},test/{n}.jpg")
    assert_right(read(files), ["train", "test"] * 4)


def test_class_folders_and_a_table_that_disagree(read):
    with pytest.raises(DataError, match="by the folders 'cat', 'dog', and by 'label' in t.csv.*--layout csv"):
        read(CLASS_FOLDERS | {"t.csv": table("id,label", "{n},m{half}")})
    assert read({}, layout="csv").classes == ["m0", "m1"]


def test_two_versions_of_a_table_are_refused_unless_they_agree(read):
    text = table("id,label", "{n},{label}")
    with pytest.raises(DataError, match=r"several tables \(new.csv, old.csv\)"):
        read(images("images") | {"old.csv": text, "new.csv": text.replace("3,dog", "3,cat")})
    assert_right(read({"new.csv": text}))


def test_a_tables_signature_follows_the_images_that_it_names_by_their_stems(tmp_path):
    file = write(tmp_path, images("images") | {"t.csv": table("id,kind", "{n},{label}")}) / "t.csv"
    before = sources.signature(str(file), Location.of(tmp_path / "out"))
    (tmp_path / "images/2.jpg").write_text("changed")
    assert sources.signature(str(file), Location.of(tmp_path / "out")) != before


def test_class_folders_win_over_tables_that_only_divide_them_and_a_warning_says_so(read):
    listing = read(CLASS_FOLDERS | {"train.txt": "cat/0.jpg 0\ndog/1.jpg 1", "test.txt": "cat/2.jpg 0\ndog/3.jpg 1"})
    assert listing.classes == ["cat", "dog"] and "Labels and splits were taken from the folders" in listing.warnings[0]


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("id,label\n0,a\n1,b\n2,NA\n3,a\n", "'NA' is a class of its own"),
        ("id,target\n0,0.5\n1,1.25\n2,7.5\n3,2.75\n", "regression is not supported"),
        ("id,label,split\n0,0,train\n1,1,train\n2,0,test\n3,0,test\n", "placeholder"),
    ],
)
def test_labels_that_may_be_no_classes_get_a_warning(read, text, warning):
    assert warning in "".join(read(images("images") | {"t.csv": text}).warnings)
