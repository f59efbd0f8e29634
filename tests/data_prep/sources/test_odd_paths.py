"""Links, deep folders, and archive members whose names cannot be kept."""

import zipfile

import pytest
from layouts import write

from data_prep import sources
from data_prep.errors import DataError
from data_prep.listing import files_under
from data_prep.preparation import preview
from data_prep.tree import MAX_DEPTH

PETS = {"cat/1.jpg": "a", "dog/2.jpg": "b"}


def labels(source):
    listing = sources.read(str(source), source.parent)
    return sorted((item.name, listing.classes[item.label]) for item in listing.items)


def zipped(file, members):
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members:
            archive.writestr(name, content)
    return file


@pytest.mark.parametrize(
    ("link", "target"),
    [("cat/up", ".."), ("cat/far", "../.."), ("cat/pal", "../dog"), ("kitten", "cat"), ("cat/me", "me"), ("me", "me")],
)
def test_a_link_never_gives_an_image_a_second_label(tmp_path, link, target):
    source = write(tmp_path / "pets", PETS | {"../other/3.jpg": "c"})
    (source / link).symlink_to(target)
    assert labels(source) == [("cat/1.jpg", "cat"), ("dog/2.jpg", "dog")]


def test_classes_that_all_link_to_each_other(tmp_path):
    names = [f"kind {letter}" for letter in "abcdefghijkl"]
    source = write(tmp_path / "set", {f"{name}/1.jpg": name for name in names})
    for name in names:
        for other in names:
            (source / name / other).symlink_to(f"../{other}")
    assert labels(source) == [(f"{name}/1.jpg", name) for name in names]
    assert "Did not follow 144 link(s)" in "".join(preview(source).warnings)


def test_links_that_make_up_splits_are_followed(tmp_path):
    source = write(tmp_path / "set", {"all/cat/1.jpg": "a", "../disk/dog/2.jpg": "b", "test/cat/3.jpg": "c"})
    (source / "train").mkdir()
    for link, target in {"train/cat": "../all/cat", "train/dog": "../../disk/dog", "val": "test"}.items():
        (source / link).symlink_to(target)
    assert [name for name, _ in labels(source)] == [
        "test/cat/3.jpg",
        "train/cat/1.jpg",
        "train/dog/2.jpg",
        "val/cat/3.jpg",
    ]


def test_files_are_listed_folder_by_folder(tmp_path):
    names = ["a/b.jpg", "a b/a.jpg", "a.jpg", "b/a/z.jpg", "b/b.jpg"]
    assert files_under(write(tmp_path, dict.fromkeys(names, ""))) == [str(tmp_path / name) for name in names]


def test_nesting_beyond_the_limit_is_refused(tmp_path):
    assert len(labels(write(tmp_path / "deep", PETS | {"cat/" + "d/" * (MAX_DEPTH - 1) + "3.jpg": "c"}))) == 3
    too_deep = "cat/" + "d/" * MAX_DEPTH + "3.jpg"
    for source in (write(tmp_path / "deep", {too_deep: "c"}), zipped(tmp_path / "deep.zip", [("d/" * 1100 + "1", "")])):
        with pytest.raises(DataError, match=f"nested more than {MAX_DEPTH} deep"):
            preview(source)


def test_long_member_names(tmp_path):
    members = [*PETS.items(), *((f"cat/{'猫' * 90}{number}.jpg", str(number)) for number in range(2))]
    reading = preview(zipped(tmp_path / "files.zip", members))
    assert sum(reading.splits.values()) == 4 and "Shortened 2 file name(s)" in reading.warnings[0]
    with pytest.raises(DataError, match="path is too long for this file system: '猫"):
        preview(zipped(tmp_path / "folder.zip", [(f"{'猫' * 90}/1.jpg", "a")]))


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_members_with_one_name_are_counted_or_refused(tmp_path):
    archive = zipped(tmp_path / "few.zip", [*PETS.items(), ("dog/3.jpg", "c"), ("cat/1.jpg", "d")])
    for _ in ("unpacked", "reused after an interruption"):
        assert "1 name(s) belong to several members" in sources.read(str(archive), tmp_path).warnings[0]
    with pytest.raises(DataError, match="2 name.* belong to several members.*Pack it again"):
        preview(zipped(tmp_path / "most.zip", [*PETS.items(), *PETS.items()]))
