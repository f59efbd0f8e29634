"""Pascal VOC's and YOLO's files of boxes."""

import json

import pytest
from layouts import write
from making import encoded, picture
from PIL import ExifTags, Image

from data_prep import sources
from data_prep.errors import DataError
from data_prep.preparation import prepare

PHOTO = encoded(picture(size=(40, 20)), "JPEG")
ROW = "1 0.25 0.5 0.3 0.6"  # x 4, y 4, 12 wide and 12 high


def voc_object(name="dog", corners=(5, 5, 16, 16), more=""):
    box = "".join(f"<{tag}>{n}</{tag}>" for tag, n in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))
    return f"<object><name>{name}</name>{more}<bndbox>{box}</bndbox></object>"


def voc(*objects, size=(40, 20)):
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{''.join(objects)}</annotation>"


def read(root, files, layout=None):
    return sources.read(str(write(root, files)), root, layout)


def objects(listing):
    return [json.loads(item.annotation)["objects"] for item in listing.items]


def test_the_same_boxes_give_the_same_set_in_each_format(tmp_path):
    images = {"images/a.jpg": PHOTO, "images/b.jpg": PHOTO}
    coco = {
        "images": [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [
            {"image_id": 1, "category_id": 2, "bbox": [4, 4, 12, 12]},
            {"image_id": 1, "category_id": 1, "bbox": [0, 0, 40, 20]},
        ],
    }
    formats = {
        "coco": {"boxes.json": json.dumps(coco)},
        "voc": {"xml/a.xml": voc(voc_object(), voc_object("cat", (1, 1, 40, 20))), "xml/b.xml": voc()},
        "yolo": {"labels/a.txt": f"{ROW}\n0 .5 .5 1 1\n", "labels/b.txt": "", "labels/classes.txt": "cat\ndog\n"},
    }
    dog = {"label": 1, "box": [4, 4, 12, 12], "area": 144, "crowd": False}
    cat = {"label": 0, "box": [0, 0, 40, 20], "area": 800, "crowd": False}
    for layout, files in formats.items():
        listing = read(tmp_path / layout, images | files)
        assert (listing.layout, listing.classes, listing.warnings) == (layout, ["cat", "dog"], [])
        assert objects(listing) == [[dog, cat], []]
        manifest = prepare(tmp_path / layout, tmp_path / f"{layout}-shards")
        assert (manifest.task, manifest.masks, sum(manifest.splits.values())) == ("detection", False, 2)


@pytest.mark.parametrize(
    ("image", "label", "more"),
    [
        ("images/{}/0.jpg", "labels/{}/0.txt", {"data.yaml": "names:\n  1: yes\n  0: no"}),
        ("{}/images/0.jpg", "{}/labels/0.txt", {"data.yaml": "train: ../train/images\nnames: ['no', 'yes']"}),
        ("set/{}/0.jpg", "set/{}/0.txt", {"set/train/classes.txt": "no\nyes", "set/val/classes.txt": "no\nyes"}),
        ("obj_{}_data/0.jpg", "obj_{}_data/0.txt", {"obj.names": "no\nyes", "train.txt": "data/obj_train_data/0.jpg"}),
        (
            "images/x{}x/0.jpg",
            "labels/x{}x/0.txt",
            {"pets.yml": "path: /elsewhere\ntrain: [images/xtrainx]\nval: images/xvalx\nnames: [no, yes]"},
        ),
        (
            "images/{}1.jpg",
            "labels/{}1.txt",
            {
                "data.yaml": "train: a.txt\nval: b.txt\nnames: [no, yes]",
                "a.txt": "./images/train1.jpg",
                "b.txt": "val1",
            },
        ),
    ],
)
def test_yolo_layouts(tmp_path, image, label, more):
    files = {image.format(split): PHOTO for split in ("train", "val")}
    listing = read(tmp_path, files | more | {label.format("train"): ROW, label.format("val"): f"0 .5 .5 1 1\n{ROW}"})
    assert (listing.layout, listing.classes, listing.objects.category_ids) == ("yolo", ["no", "yes"], [0, 1])
    assert [item.split for item in listing.items] == ["train", "val"]
    assert not [line for line in listing.warnings if "--layout folders" not in line]
    assert [found[0]["label"] for found in objects(listing)] == [1, 0]


def test_yolo_takes_an_image_without_a_file_as_background_unless_its_split_has_none(tmp_path):
    files = dict.fromkeys(("train/a.jpg", "train/b.jpg", "test/c.jpg"), PHOTO)
    listing = read(tmp_path, files | {"train/a.txt": f"{ROW}\r\n\r\n{ROW}\r\n"})
    assert (listing.classes, list(map(len, objects(listing)))) == (["0", "1"], [1, 0])
    assert all(name in "".join(listing.warnings) for name in ("test/c.jpg", "train/b.jpg", "named by their numbers"))


def test_yolo_polygons_are_masks_and_keypoints_are_not(tmp_path):
    listing = read(tmp_path, {"a.jpg": PHOTO, "a.txt": "0 .1 .2 .4 .2 .4 .8 .1 .8"})
    [[found]] = objects(listing)
    assert (listing.objects.masks, found["box"], found["area"]) == (True, [4, 4, 12, 12], 144)
    listing = read(tmp_path, {"a.txt": f"{ROW} .1 .1 2 .2 .2 2", "data.yaml": "kpt_shape: [2, 3]\nnames: [a, b]"})
    assert (listing.objects.masks, objects(listing)[0][0]["box"]) == (False, [4, 4, 12, 12])


def test_yolo_measures_the_upright_image(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    listing = read(tmp_path, {"a.jpg": encoded(picture(size=(20, 40)), "JPEG", exif=exif), "a.txt": ROW})
    assert objects(listing)[0][0]["box"] == [4, 4, 12, 12]


def test_voc_takes_its_splits_from_the_lists_and_ignores_difficult_objects(tmp_path):
    hand = voc_object("hand", (1, 1, 2, 2)).replace("object>", "part>")
    files = {f"JPEGImages/{stem}.jpg": PHOTO for stem in "abcd"} | {
        "Annotations/a.xml": voc(voc_object(more=hand), voc_object(corners=(49, 9, 53, 13)), size=(0, 0)),
        "Annotations/b.xml": voc(voc_object("café", more="<difficult>1</difficult>")).encode("utf-16"),
        "Annotations/c.xml": voc(voc_object("unlisted")),
        "ImageSets/Main/trainval.txt": "a\nb",
        "ImageSets/Main/val.txt": "b",
        "ImageSets/Main/test.txt": "d",
        "ImageSets/Main/dog_train.txt": "a 1\nb -1\nc -1",
    }
    listing = read(tmp_path, files)
    assert (listing.classes, [item.split for item in listing.items]) == (["café", "dog"], ["train", "val"])
    assert [[(one["label"], one["crowd"]) for one in found] for found in objects(listing)] == [
        [(1, False)],
        [(0, True)],
    ]
    assert listing.objects.dropped == 1 and json.loads(listing.items[0].annotation)["width"] == 40
    assert all(name in "".join(listing.warnings) for name in ("c.jpg", "d.jpg"))


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"a.txt": "0 10 10 8 8"}, "a.txt has the numbers .* between 0 and 1"),
        ({"a.txt": f"{ROW}\ndog .5 .5 .1 .1"}, "a.txt has the line 'dog"),
        ({"a.txt": ROW, "classes.txt": "cat"}, "a.txt has the class 1, which .*classes.txt does not name"),
        ({"a.txt": ROW, "labels/a.txt": ROW}, "several YOLO files"),
        ({"a.txt": ROW, "data.yaml": "names: [cat"}, "not valid YAML"),
        ({"a.xml": voc(voc_object())[:-5]}, "a.xml cannot be read as Pascal VOC XML"),
        ({"a.xml": voc(voc_object(corners=(1, 1, "wide", 4)))}, "bndbox/xmax is 'wide'"),
        ({"a.xml": '<!DOCTYPE a [<!ENTITY e "dog">]>' + voc(voc_object("&e;"))}, "DOCTYPE"),
        ({"a.xml": voc(voc_object(corners=(0.1, 0.1, 0.5, 0.5)))}, "between 0 and 1.*VOC's boxes are corners"),
    ],
)
def test_a_malformed_file_is_refused_by_name(tmp_path, files, why):
    with pytest.raises(DataError, match=why):
        read(tmp_path, {"a.jpg": PHOTO} | files)
