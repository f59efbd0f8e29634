"""What labelling tools write besides the usual forms, and what a source says that is not used."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from layouts import write
from making import encoded, picture
from source_files import tar_bytes

from data_prep import sources

PHOTO = encoded(picture(size=(40, 20)), "JPEG")
BOX = "0 0.25 0.5 0.3 0.6"  # x 4, y 4, 12 wide and 12 high
IMAGES = {f"images/{number}.jpg": encoded(picture(seed=number), "JPEG") for number in range(4)}


def voc(name="dog", corners=(5, 5, 16, 16), more=""):
    box = "".join(f"<{tag}>{n}</{tag}>" for tag, n in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))
    return f"<annotation><object><name>{name}</name>{more}<bndbox>{box}</bndbox></object></annotation>"


def coco(**annotation):
    images, categories = [{"id": 1, "file_name": "a.jpg"}], [{"id": 1, "name": "dog"}]
    annotations = [{"image_id": 1, "category_id": 1, "bbox": [4, 4, 12, 12]} | annotation]
    return json.dumps({"images": images, "categories": categories, "annotations": annotations})


@pytest.fixture
def read(cli, tmp_path):
    """Returns the listing and the warnings that `prepare` shows, or None and its refusal."""

    def read(files, source=""):
        path = write(tmp_path / "set", files) / source
        status, out, error = cli("prepare", path, "--dry-run", "--json")
        if status:
            assert status == 2
            return None, error
        return sources.read(str(path), tmp_path), "\n".join(json.loads(out)["warnings"])

    return read


def label_sets(listing):
    return ["+".join(listing.classes[number] for number in json.loads(item.annotation)) for item in listing.items]


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        ({"a.txt": f"{BOX} .2 .3 2 .3 .3 2 .2 .7 2 0 0 0"}, "keypoints"),
        ({"a.txt": f"{BOX} .2 .3 1 .3 .3 1"}, "keypoints"),
        ({"a.txt": f"{BOX} .2 .3 .3 .3", "data.yaml": "kpt_shape: [2, 2]"}, "keypoints"),
        ({"a.txt": f"{BOX} 0.93"}, "confidence"),
        ({"a.txt": BOX.replace(".", ",")}, ""),
        ({"a.txt": BOX.replace(" ", ", ")}, ""),
        ({"a.txt": BOX.replace(" ", ",")}, ""),
        ({"a.txt": BOX.replace(" ", ";").replace(".", ",")}, ""),
        ({"a.txt": "0.0 2.5E-1 0.5 0.3 0.6"}, ""),
        ({"a.txt": "0 0.25 0.5 -0.3 0.6"}, "swapped corners of 1 box(es), such as {}/a.txt"),
        ({"a.txt": BOX, "lost.txt": BOX}, "1 file(s) of boxes that have no image, such as lost.txt"),
        ({"a.txt": BOX, "data.yaml": "names: [dog]\nval: gone/images"}, "'gone/images', not in the source"),
        ({"a.xml": voc(corners=(5, 16, 16, 5))}, "swapped corners of 1 box(es), such as {}/a.xml"),
        ({"a.xml": voc(corners=("16,0", 16, "5,0", 5))}, "swapped corners"),
        ({"a.xml": voc(more="<polygon><x1>1</x1></polygon>")}, "<polygon>"),
        ({"boxes.json": coco(bbox=[16, 16, -12, -12])}, "swapped corners"),
        ({"boxes.json": coco(keypoints=[5, 5, 2])}, "keypoints"),
    ],
)
def test_each_dialect_gives_the_same_box_and_names_what_it_does_not_use(read, tmp_path, files, warning):
    listing, warnings = read({"a.jpg": PHOTO} | files)
    [found] = json.loads(listing.items[0].annotation)["objects"]
    assert (found["box"], found["area"], listing.objects.masks) == ([4, 4, 12, 12], 144, False)
    assert warning.format(tmp_path / "set") in warnings


@pytest.mark.parametrize("points", [".2 .3 .3 .3 .2 .7", ".2 .3 .9 .3 .3 .8"])
def test_rows_that_may_be_keypoints_or_polygons_are_refused(read, points):
    assert "kpt_shape" in read({"a.jpg": PHOTO, "a.txt": f"{BOX} {points}"})[1]
    assert read({"data.yaml": "task: segment"})[0].objects.masks


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"classes.txt": "cat\ndog"}, "the class 0 is 'dog' in"),
        ({"old.yaml": "names: [cat, dog]"}, "the class 0 is 'dog' in"),
        ({"data.yaml": "nc: 3\nnames: [dog, cat]"}, "`nc: 3`, and 2 names"),
    ],
)
def test_class_names_that_contradict_each_other_are_refused(read, files, cause):
    listing, error = read({"a.jpg": PHOTO, "a.txt": BOX, "data.yaml": "names: [dog, cat]"} | files)
    assert listing is None and cause in error


@pytest.mark.parametrize("key", ["path", "train", "nc", "task"])
def test_nested_aliases_are_never_expanded(read, key):
    levels = "".join(f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]\n" for n in range(1, 40))
    settings = f"l0: &l0 [x]\n{levels}names: [dog]\nval: images\n{key}: *l39"
    assert read({"a.jpg": PHOTO, "a.txt": BOX, "data.yaml": settings})[0].classes == ["dog"]
    assert "`names`" in read({"data.yaml": settings.replace("[dog]", "*l39")})[1]


def test_an_encoding_that_a_file_states_is_used(read):
    stated = '<?xml version="1.0" encoding="GBK"?>' + voc("红色")
    listing, warnings = read({"a.jpg": PHOTO, "b.jpg": PHOTO, "a.xml": voc("红色"), "b.xml": stated.encode("gbk")})
    assert listing.classes == ["红色"] and "UTF-8" not in warnings


@pytest.mark.parametrize(
    ("encoding", "first", "second"),
    [
        ("shift_jis", "良品", "不良"),
        ("cp1251", "кот", "пёс"),
        ("gbk", "猫", "狗"),  # the first is also valid UTF-8
        ("cp1250", "kočka", "kůň"),
        ("cp1252", "Größe", "thé"),
    ],
)
@pytest.mark.parametrize("kind", ["table", "headings", "voc", "yolo", "shard", "paths"])
def test_names_in_an_encoding_that_is_not_stated_are_refused_with_the_cause(read, kind, encoding, first, second):
    images = {"a.jpg": PHOTO, "b.jpg": PHOTO}
    texts = {
        "table": {"labels.csv": f"path,label\na.jpg,{first}\nb.jpg,{second}\n"},
        "headings": {"labels.csv": f"path,{first},{second}\na.jpg,1,0\nb.jpg,0,1\n"},
        "voc": {"a.xml": voc(first), "b.xml": voc(second)},
        "yolo": {"a.txt": BOX, "b.txt": BOX, "classes.txt": f"{first}\n{second}\n"},
        "shard": {"a.txt": first, "b.txt": second},
        "paths": {"labels.csv": f"path,label\na.jpg,cat\nb.jpg,dog\n{first}{second}.jpg,dog\n"},
    }[kind]
    files = images | {name: text.encode(encoding) for name, text in texts.items()}
    if kind == "shard":
        files = {"0.tar": tar_bytes(dict(sorted(files.items())))}
    listing, message = read(files, "labels.csv" if kind == "paths" else "")
    assert listing is None and "Save it as UTF-8" in message


@pytest.mark.parametrize(
    "address", ["images/{}.jpg", "/data/upload/3/0a1b2c3d-{}.jpg", "/data/local-files/?d=set%2Fimages%2F{}.jpg"]
)
def test_label_studios_choices(read, address):
    cells = ["sea", '"{""choices"": [""sea"", ""sun, low""]}"', '"sun, low"', "\"{'choices': ['tree', 'sea']}\""]
    rows = [f"{n + 1},1,{cell},{n + 1},{address.format(n)},2.{n}\n" for n, cell in enumerate(cells)]
    listing, _ = read(IMAGES | {"export.csv": "annotation_id,annotator,choice,id,image,lead_time\n" + "".join(rows)})
    assert label_sets(listing) == ["sea", "sea+sun, low", "sun, low", "sea+tree"]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('image,label\n0.jpg,"[{""x"": 1, ""rectanglelabels"": [""a""]}]"\n', "'rectanglelabels'. Of Label Studio's"),
        ("image,annotator,choice\n" + "".join(f"{n}.jpg,1,a\n{n}.jpg,2,b\n" for n in range(4)), "another 'annotator'"),
    ],
)
def test_label_studios_boxes_and_second_opinions_are_refused(read, table, cause):
    listing, error = read(IMAGES | {"export.csv": table})
    assert listing is None and cause in error


@pytest.mark.parametrize("source", ["", "train_list.txt"])
@pytest.mark.parametrize(("first", "gap"), [(0, " "), (1, " "), (0, "\t")])
def test_numbers_after_the_path_are_labels_that_a_list_names(read, source, first, gap):
    lists = ([0], [1, 2], [2], [2, 0])
    rows = [f"images\\{n}.jpg{gap}{' '.join(str(first + one) for one in found)}\n" for n, found in enumerate(lists)]
    listing, warnings = read(IMAGES | {"train_list.txt": "".join(rows), "labels.txt": "sea\nsun\ntree"}, source)
    assert label_sets(listing) == ["sea", "sun+tree", "tree", "sea+tree"] and "Did not use" not in warnings


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        ({"t.csv": "id,label\n0,1\n1,2\n2,1\n3,2\n", "classes.txt": "a\nb\nc\nd"}, "Did not use classes.txt"),
        ({"t.csv": "id,label,new_label\n0,a,a\n1,b,a\n2,a,b\n3,b,b\n"}, "Did not take 'new_label'"),
        ({"t.csv": "id,label,study\n0,a,p\n1,b,p\n2,a,q\n3,b,q\n"}, "--group-column"),
        ({"0/a.jpg": PHOTO, "1/b.jpg": PHOTO + b"1", "classes.txt": "cat\ndog"}, "class names in classes.txt"),
    ],
)
def test_labels_that_are_not_used_are_named(read, files, warning):
    assert warning in read((IMAGES if "t.csv" in files else {}) | files)[1]


def test_parquets_splits_are_used_and_its_other_labels_are_named(read, tmp_path):
    images = list(IMAGES.values())
    columns = {"image": images, "mask": images, "label": [0, 1, 0, 1], "coarse_label": [0, 0, 0, 1]}
    (tmp_path / "set").mkdir()
    pq.write_table(pa.table(columns | {"split": ["train", "train", "Test", "test"]}), tmp_path / "set/all.parquet")
    listing, warnings = read({})
    assert [item.split for item in listing.items] == ["train", "train", "test", "test"]
    assert "Did not use the column(s) 'coarse_label', 'mask'" in warnings


def test_a_list_whose_rows_cannot_be_read_is_named_in_the_refusal(read):
    listing, error = read(IMAGES | {"list.txt": "images/0.jpg a\nimages/1.jpg b\nimages/2.jpg a b\n"})
    assert listing is None and "list.txt, line 3 has more cells" in error


def test_thousands_of_label_columns(read):
    header = ",".join(f"finding_with_a_long_name_of_its_own_{number}" for number in range(2000))
    rows = [f"{n}.jpg," + ",".join(str(int(column % 4 == n)) for column in range(2000)) for n in range(4)]
    listing, _ = read(IMAGES | {"t.csv": "\n".join([f"image,{header}", *rows])})
    assert len(listing.classes) == 2000 and [len(json.loads(item.annotation)) for item in listing.items] == [500] * 4
