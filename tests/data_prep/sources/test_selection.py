"""--include and --exclude, in each kind of source."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from layouts import write
from making import encoded, picture
from source_files import tar_bytes

NAMES = ["cat/0.jpg", "cat/1.png", "dog/2.jpg", "dog/old/3.jpg", "fox/4.jpg"]
IMAGES = {name: encoded(picture(seed=number)) for number, name in enumerate(NAMES)}
COCO = {
    "images": [{"id": number, "file_name": name} for number, name in enumerate(NAMES)],
    "categories": [{"id": 1, "name": "pet"}],
    "annotations": [{"image_id": number, "category_id": 1, "bbox": [2, 2, 8, 8]} for number in range(5)],
}
LABELS = {
    "folders": {},
    "csv": {"labels.csv": "id,label\n" + "".join(f"{name[-5]},{name[:3]}\n" for name in NAMES)},
    "coco": {"boxes.json": json.dumps(COCO)},
    "yolo": {f"{name[:-4]}.txt": "0 .5 .5 .2 .2" for name in NAMES},
}


@pytest.fixture
def read(cli):
    def read(source, *flags):
        status, out, error = cli("prepare", source, "--dry-run", "--json", *flags)
        assert status == 0, error
        return json.loads(out)

    return read


def names(reading):
    return sorted(example["image"] for example in reading["examples"])


@pytest.mark.parametrize("layout", LABELS)
@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        (["--exclude", "*.PNG"], [0, 2, 3, 4]),
        (["--exclude", "fox", "--exclude", "./dog/old/"], [0, 1, 2]),
        (["--include", "**/*.jpg", "--exclude", "old"], [0, 2, 4]),
        (["--include", "cat", "--include", "dog/*.jpg"], [0, 1, 2, 3]),
    ],
)
def test_patterns_choose_the_images(read, tmp_path, layout, flags, kept):
    reading = read(write(tmp_path / "old", IMAGES | LABELS[layout]), "--layout", layout, *flags)
    assert names(reading) == [NAMES[number] for number in kept]
    assert not [line for line in reading["warnings"] if "Left out" in line or "missing" in line or "of boxes" in line]
    if layout in ("folders", "csv"):
        assert reading["classes"] == sorted({NAMES[number][:3] for number in kept})


def test_a_file_of_labels_can_be_left_out_also_in_an_archive(read, tmp_path):
    archive = shutil.make_archive(tmp_path / "set", "zip", write(tmp_path / "set", IMAGES | LABELS["coco"]))
    assert read(archive)["layout"] == "coco"
    assert read(archive, "--exclude", "*.json")["layout"] == "folders"


def test_patterns_settle_which_namesake_a_table_means(cli, read, tmp_path):
    files = {f"{folder}/{name[-5:]}": content for folder in ("large", "small") for name, content in IMAGES.items()}
    table = write(tmp_path / "set", files | LABELS["csv"]) / "labels.csv"
    assert cli("prepare", table, "--dry-run")[0] == 2
    assert names(read(table, "--exclude", "small")) == [f"large/{name[-5:]}" for name in NAMES]


def test_shards_and_parquet_files_are_chosen_whole(read, tmp_path):
    shard = tar_bytes({"0.jpg": IMAGES["cat/0.jpg"], "0.cls": b"1"})
    source = write(tmp_path / "shards", {"a.tar": shard, "b.tar": shard[:600]})
    assert names(read(source, "--exclude", "b.tar")) == ["a.tar:0.jpg"]
    write(tmp_path / "tables", {"b.parquet": "damaged"})
    pq.write_table(pa.table({"image": [IMAGES["cat/0.jpg"]], "label": [0]}), tmp_path / "tables/a.parquet")
    assert names(read(tmp_path / "tables", "--include", "a.*")) == ["a.parquet[0]"]


@pytest.mark.parametrize(
    ("source", "flags", "cause"),
    [
        ("set", ["--exclude", "cats"], "the exclude pattern 'cats' matches no file"),
        ("set", ["--include", "*.jpeg"], "the include pattern '*.jpeg' matches no image"),
        ("digits", ["--exclude", "7"], "do not apply to digits"),
    ],
)
def test_a_pattern_without_effect_is_refused(cli, tmp_path, source, flags, cause):
    write(tmp_path / "set", IMAGES)
    status, _, error = cli("prepare", source, "--out", "out", *flags)
    assert status == 2 and cause in error and not (tmp_path / "out").exists()
