"""COCO files that contradict themselves or each other."""

import json

import pytest
from layouts import write

from data_prep import sources
from data_prep.errors import DataError

BOX = [40, 30, 30, 20]
SQUARE = [[40, 30, 70, 30, 70, 50, 40, 50]]


def split(folder, changes=({},) * 4, categories=((1, "red"), (2, "blue")), **about_categories):
    """Images of 128 x 96 with one object each, red and blue in turn."""
    ids = {name: number for number, name in categories}
    content = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 128, "height": 96} for n in range(len(changes))],
        "categories": [
            {"id": number, "name": name, "supercategory": about_categories.get(name)} for number, name in categories
        ],
        "annotations": [
            {"image_id": n, "category_id": list(ids.values())[n % 2 - 2], "bbox": BOX} | change
            for n, change in enumerate(changes)
        ],
    }
    return {f"{folder}/{n}.jpg": "x" for n in range(len(changes))} | {f"{folder}/coco.json": json.dumps(content)}


@pytest.fixture
def read(tmp_path):
    return lambda files: sources.read(str(write(tmp_path / "set", files)), tmp_path)


def first_objects(listing, name="train"):
    return [json.loads(item.annotation)["objects"][0] for item in listing.items if item.split == name]


@pytest.mark.parametrize(
    ("change", "cause", "is_refused"),
    [
        ({"bbox": [0.3, 0.3, 0.2, 0.2]}, "between 0 and 1", True),
        ({"bbox": [80, 60, 110, 80]}, "fit as corners", True),
        ({"bbox": [40, 30, 70, 50], "area": 600}, "fit as corners", True),
        ({"bbox": [40, 30, 70, 50], "segmentation": SQUARE}, "fit as corners", True),
        ({"bbox": [40, 66, 30, 20], "segmentation": SQUARE}, "apart from their own masks", False),
        ({"bbox": [110, 80, 60, 40]}, "well beyond their image", False),
        ({"attributes": {"rotation": 30}}, "have a rotation", False),
    ],
)
def test_odd_boxes_are_counted_with_their_likely_cause(read, change, cause, is_refused):
    sound = {"bbox": [10, 10, 60, 40], "area": 2400}
    warnings = read(split("train", [change, sound, sound, sound])).warnings
    assert warnings[0].startswith("1 of the 4 boxes") and cause in warnings[0]
    if is_refused:
        with pytest.raises(DataError, match=f"3 of the 4 boxes.*{cause}"):
            read(split("train", [change, change, change, sound]))
    else:
        assert read(split("train", [change] * 4)).warnings[0].startswith("4 of the 4 boxes")


def test_sound_boxes_get_no_warning(read):
    changes = [{"bbox": [0, 0, 130, 97]}, {"bbox": [1, 1, 60, 40], "area": 2301}, {"attributes": {"rotation": 0.0}}]
    assert read(split("train", changes)).warnings == []
    assert read(split("train", [{"segmentation": SQUARE, "area": 300}] * 3)).warnings == []


def test_a_rotated_box_becomes_the_upright_box_round_it(read):
    listing = read(split("train", [{"attributes": {"rotation": degrees}} for degrees in (90.0, 180, 45)]))
    assert [one["box"] for one in first_objects(listing)] == [[45, 25, 20, 30], BOX, [37.32, 22.32, 35.36, 35.36]]


@pytest.mark.parametrize("val", [((2, "red"), (1, "blue")), ((7, "red"), (8, "blue"))])
def test_splits_are_matched_by_category_name(read, val):
    listing = read(split("train") | split("dev", categories=val))
    assert (listing.classes, listing.objects.category_ids) == (["red", "blue"], [1, 2])
    assert [one["label"] for one in first_objects(listing, "val")] == [0, 1, 0, 1]


def test_a_category_that_only_one_split_has_gets_an_id_of_its_own(read):
    listing = read(split("train") | split("val", categories=((1, "blue"), (2, "teal"))))
    assert (listing.classes, listing.objects.category_ids) == (["red", "blue", "teal"], [1, 2, 3])
    assert [one["label"] for one in first_objects(listing, "val")] == [1, 2, 1, 2]
    with pytest.raises(DataError, match="'rot', 'blau'.*'red', 'blue'; splits are matched by name"):
        read(split("val", categories=((1, "rot"), (2, "blau"))))


def test_an_exports_parent_category_is_no_class_unless_it_has_objects(read):
    about = {"categories": ((0, "shapes"), (1, "red"), (2, "blue")), "shapes": "none", "red": "shapes"}
    listing = read(split("train", **about))
    assert (listing.classes, listing.objects.category_ids) == (["red", "blue"], [1, 2])
    assert read(split("valid", [{"category_id": 0}], **about)).classes == ["shapes", "red", "blue"]
