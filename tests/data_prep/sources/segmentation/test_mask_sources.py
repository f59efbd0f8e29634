"""Images beside masks, and COCO's polygons, as sets for segmentation."""

import io
import json
import shutil

import numpy as np
import pytest
from layouts import write
from making import encoded, picture
from PIL import ExifTags, Image

from data_prep import sources
from data_prep.dataset import PreparedSet
from data_prep.errors import DataError
from data_prep.labels import MASK_LABELS
from data_prep.preparation import PrepareOptions, prepare, preview
from data_prep.reader import ShardReader

PHOTO = encoded(picture(size=(12, 8)), "JPEG")
BLACK, RED, GREEN = (0, 0, 0), (200, 0, 0), (0, 200, 0)


def stripes(*values, dtype=np.uint8):
    """A 12 x 8 array of equally wide stripes."""
    return np.repeat(np.array([values] * 8, dtype), 12 // len(values), axis=1)


def png(*values, dtype=np.uint8, kind="PNG"):
    return encoded(Image.fromarray(stripes(*values, dtype=dtype)), kind)


def with_palette(indexes, colours):
    mask = Image.fromarray(stripes(*indexes))
    mask.putpalette([band for colour in colours for band in colour])
    return encoded(mask)


def beside(*masks):
    files = {f"images/{number}.jpg": PHOTO for number in range(len(masks))}
    return files | {f"masks/{number}.png": mask for number, mask in enumerate(masks) if mask}


def read(root, files, layout=None):
    return sources.read(str(write(root, files)), root, layout)


def stored(item):
    """The values of an item's stored mask, from left to right."""
    mask = Image.open(io.BytesIO(MASK_LABELS.encode(item)["mask.png"]))
    assert (mask.mode, mask.size) == ("L", (12, 8))
    return list(dict.fromkeys(np.asarray(mask)[0].tolist()))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{split}/{n}.jpg", "masks/{split}/{n}.png"),
        ("set/{split}/images/a{n}.JPG", "set/{split}/Masks/A{n}.PNG"),
        ("{split}/{n}.jpg", "{split}annot/{n}.png"),
        ("{split}/{n}.jpg", "{split}_labels/{n}_L.png"),
        ("{split}/{n}.jpg", "{split}/{n}_mask.png"),
        ("{split}/{n}_sat.jpg", "{split}/{n}_mask.png"),
        ("{split}/image_{n}.jpg", "{split}/mask_{n}.png"),
        ("{split}/images/{n}.jpg", "{split}/masks/{n}.jpg.png"),
        ("{split}/images/face_mask_{n}.jpg", "{split}/masks/face_mask_{n}.png"),
        ("seg_{split}/images/{n}.jpg", "seg_{split}/masks/{n}.png"),
        ("{split}_images/img/{n}.jpg", "{split}_masks/img/{n}.png"),
        ("road_segmentation/photos/{split}/{n}.jpg", "road_segmentation/gt/{split}/{n}.png"),
        ("img_dir/{split}/{n}.jpg", "ann_dir/{split}/{n}.png"),
        ("{split}/case{n}/images/0.jpg", "{split}/case{n}/masks/0.png"),
    ],
)
def test_each_image_gets_its_own_mask_and_split(tmp_path, image, mask):
    files = {}
    expected = {}
    for value, (split, n) in enumerate([("train", 0), ("train", 1), ("val", 0), ("val", 1)], 1):
        files |= {image.format(split=split, n=n): PHOTO, mask.format(split=split, n=n): png(0, value)}
        expected[image.format(split=split, n=n)] = (split, [0, value])
    listing = read(tmp_path, files)
    assert {item.name: (item.split, stored(item)) for item in listing.items} == expected
    assert (listing.layout, listing.classes) == ("masks", ["0", "1", "2", "3", "4"])
    assert listing.class_shares == [0.5, 0.25, 0.25, 0, 0]
    assert [line for line in listing.warnings if "--layout" not in line] == [
        "2 class(es) are in no training mask: '3', '4'"
    ]


@pytest.mark.parametrize(
    ("mask", "classes", "values"),
    [
        (png(0, 3, 7, 255), ["0", "3", "7"], [0, 3, 7, 255]),
        (png(0, 3, dtype=np.uint16), ["0", "3"], [0, 3]),
        (png(-1, 0, 3, dtype=np.int32, kind="TIFF"), ["0", "3"], [255, 0, 3]),
        (png(0, 3, dtype=np.float32, kind="TIFF"), ["0", "3"], [0, 3]),
        (png(0, 1000, 500, dtype=np.uint16), ["0", "500", "1000"], [0, 2, 1]),
        (png(BLACK, (3, 3, 3)), ["0", "3"], [0, 3]),
        (with_palette([2, 0], [RED, BLACK, GREEN]), ["0", "2"], [2, 0]),
        (png(255, 0), ["0", "1"], [1, 0]),
        (png(65535, 0, dtype=np.uint16), ["0", "1"], [1, 0]),
        (png(True, False, dtype=bool), ["0", "1"], [1, 0]),
        (png((0, 0, 0, 255), (0, 0, 0, 0)), ["0", "1"], [1, 0]),
        (png(RED, BLACK, GREEN), ["#000000", "#00c800", "#c80000"], [2, 0, 1]),
        (png((*RED, 255), (*GREEN, 0)), ["#000000", "#c80000"], [1, 0]),
    ],
    ids=range(13),
)
def test_kinds_of_mask(tmp_path, mask, classes, values):
    listing = read(tmp_path, beside(mask))
    assert (listing.classes, stored(listing.items[0])) == (classes, values)
    assert listing.mask_values[:2] == (sorted(set(values) - {255}), 255 in values)


def test_colours_count_where_each_file_has_its_own_palette_or_none(tmp_path):
    palettes = [with_palette([0, 1], [BLACK, RED]), with_palette([0, 1], [RED, GREEN])]
    assert [stored(item) for item in read(tmp_path / "a", beside(*palettes)).items] == [[0, 2], [2, 1]]
    assert [stored(item) for item in read(tmp_path / "b", beside(png(BLACK), png(RED))).items] == [[0], [1]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("classes.txt", "sky\nbig road\ncar\n"),
        ("masks/Labels.TXT", "\ufeffClass names:\r\n\r\nsky\r\nbig road\r\n\r\ncar"),
        ("class_names.txt", "__ignore__\nsky\nbig road\ncar".encode("utf-16")),
        ("classes.txt", "sky, big road, car"),
        ("classes.txt", "My classes\n2 car\n0 sky\n1 big road\n255 void"),
        ("labels.txt", "sky=0\nbig road=1\ncar=2"),
        ("_classes.csv", "Pixel Value, Class\n0, sky\n1, big road\n2, car"),
        ("classes.csv", "Streets;;\n;;\nNAME;Notes;ID\ncar;;2\nsky;up;0\nbig road;;1"),
        ("class_dict.csv", "name,r,g,b\nsky,1,2,3\nbig road,4,5,6\ncar,7,8,9"),
        ("id2label.json", '{"0": "sky", "1": "big road", "2": "car"}'),
        ("classes.json", '{"car": 2, "sky": 0, "big road": 1}'),
    ],
)
def test_class_lists_name_the_values(tmp_path, name, content):
    listing = read(tmp_path, beside(png(0, 1, 2), png(0), png(1)) | {name: content})
    assert (listing.classes, listing.mask_values.values) == (["sky", "big road", "car"], [0, 1, 2])
    assert not listing.warnings


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("class_dict.csv", "name,r,g,b\nsky,200,0,0\nbig road,0,0,0\ncar,0,200,0"),
        ("class_dict.csv", "\ufeffColours\n\nB;G;R;Name\n0;0;200;sky\n0;0;0;big road\n0;200;0;car"),
        ("labelmap.txt", "# label:color_rgb:parts:actions\nsky:200,0,0::\nbig road:0,0,0::\ncar:0,200,0:wheel:"),
        ("label_colors.txt", "200 0 0\tsky\n0 0 0\t\tbig road\n0 200 0\tcar"),
        ("colormap.txt", "#C80000 sky\n#000000 big road\n#00c800 car"),
        ("classes.csv", 'id,name,color\n0,sky,"(200, 0, 0)"\n2,car,#00c800\n1,big road,000000'),
        ("palette.json", '{"sky": [200, 0, 0], "big road": [0, 0, 0], "car": "#00c800"}'),
    ],
)
def test_colour_maps_name_and_number_the_colours(tmp_path, name, content):
    listing = read(tmp_path, beside(png(GREEN, BLACK, RED)) | {name: content})
    assert (listing.classes, stored(listing.items[0]), listing.warnings) == (["sky", "big road", "car"], [2, 1, 0], [])


@pytest.mark.parametrize(
    ("values", "names", "classes", "warning"),
    [
        ((0, 255), "crack", ["background", "crack"], ""),
        ((0, 255), "0 wall\n255 crack", ["wall", "crack"], ""),
        ((0, 128, 255), "a\nb\nc", ["a", "b", "c"], ""),
        ((1, 2), "a\nb", ["a", "b"], ""),
        ((0, 0, 0, 0, 1, 2), "a\nb", ["background", "a", "b"], "0 was taken as the background"),
        ((0, 1, 2), "a\nb", ["a", "b", "2"], "the names were counted from 0"),
        ((0, 1), "a\nb\nc", ["a", "b", "c"], "in no training mask: 'c'"),
        ((0, 1), "a\nVoid", ["a", "Void"], "data.ignore=1"),
        ((0, 1), "speed 30\nspeed 50", ["speed 30", "speed 50"], ""),
    ],
)
def test_a_list_is_fitted_to_the_values(tmp_path, values, names, classes, warning):
    listing = read(tmp_path, beside(png(*values)) | {"classes.txt": names})
    assert listing.classes == classes
    assert warning in "".join(listing.warnings) if warning else not listing.warnings


def test_voc_is_read_for_its_masks_unless_its_boxes_are_asked_for(tmp_path):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>4</xmax><ymax>4</ymax></bndbox>"
    files = {"ImageSets/Segmentation/train.txt": "a", "ImageSets/Segmentation/val.txt": "b"}
    files |= {"ImageSets/Segmentation/trainval.txt": "a\nb", "ImageSets/Main/train.txt": "b\nc"}
    for stem in "abcde":
        files[f"JPEGImages/{stem}.jpg"] = PHOTO
        files[f"Annotations/{stem}.xml"] = f"<annotation><object><name>cat</name>{box}</object></annotation>"
    for stem in "ab":
        files |= {f"SegmentationClass/{stem}.png": png(0, 8, 255), f"SegmentationObject/{stem}.png": png(0, 1)}
    listing = read(tmp_path, {f"VOCdevkit/VOC2012/{name}": content for name, content in files.items()})
    assert [(item.split, stored(item)) for item in listing.items] == [("train", [0, 8, 255]), ("val", [0, 8, 255])]
    assert (len(listing.classes), listing.classes[8]) == (21, "cat")
    assert "pass --layout voc" in "".join(listing.warnings)
    assert [item.name[-5:] for item in read(tmp_path, {}, "voc").items] == ["b.jpg", "c.jpg"]


def test_ade20k_keeps_its_values_and_says_which_to_ignore(tmp_path):
    files = {"objectInfo150.txt": "Idx\tRatio\tTrain\tVal\tName\n1\t0.15\t11\t1\twall\n2\t0.1\t6\t6\tbuilding, edifice"}
    files["sceneCategories.txt"] = "ADE_training_1 airport\nADE_validation_1 street"
    for split in ("training", "validation"):
        files |= {f"images/{split}/ADE_{split}_1.jpg": PHOTO, f"annotations/{split}/ADE_{split}_1.png": png(0, 1, 2)}
    listing = read(tmp_path, files)
    assert listing.classes == ["unlabelled", "wall", "building, edifice"]
    assert [item.split for item in listing.items] == ["train", "val"] and "data.ignore=0" in listing.warnings[0]


def test_cityscapes_gets_its_train_ids_and_loses_its_blank_test_split(tmp_path):
    files = {}
    for split, labels in (("train", png(7, 26, 33, 4)), ("val", png(8, 0)), ("test", png(0, 1, 3))):
        files[f"leftImg8bit/{split}/ulm/ulm_0_{len(split)}_leftImg8bit.png"] = PHOTO
        start = f"gtFine/{split}/ulm/ulm_0_{len(split)}_gtFine"
        files |= {f"{start}_labelIds.png": labels, f"{start}_color.png": png(RED), f"{start}_instanceIds.png": png(9)}
        files |= {f"{start}_labelTrainIds.png": png(0), f"{start}_polygons.json": "{}"}
    listing = read(tmp_path, files)
    assert [(item.split, stored(item)) for item in listing.items] == [("train", [0, 13, 18, 255]), ("val", [1, 255])]
    assert (len(listing.classes), listing.classes[13]) == (19, "car")
    assert "Left out the test split" in "".join(listing.warnings)


def test_only_a_test_split_may_have_no_masks(tmp_path):
    files = {f"train/{name}": content for name, content in beside(png(0, 1)).items()}
    listing = read(tmp_path, files | {"test/images/0.jpg": PHOTO, "val/images/0.jpg": PHOTO})
    assert [item.split for item in listing.items] == ["train", "val"]
    assert listing.warnings == [
        "Left out the test split, whose 1 image(s) have no masks",
        "1 image(s) have no usable mask, such as val/images/0.jpg: its mask is missing",
    ]


def disc():
    """A white disc, and below it a grey bar."""
    rows, columns = np.mgrid[:64, :48]
    return Image.fromarray(np.uint8(255) * (np.hypot(rows - 24, columns - 24) < 15) + np.uint8(128) * (rows > 50))


@pytest.mark.parametrize(
    ("mask", "why"),
    [
        (None, "its mask is missing"),
        (b"half a file", "masks/1.png cannot be used: not an image"),
        (encoded(Image.new("L", (6, 4))), "12 x 8 pixels, but .* 6 x 4"),
        (encoded(disc(), "JPEG"), "masks/1.png cannot be used: it is a JPEG"),
        (encoded(Image.open(io.BytesIO(encoded(disc(), "JPEG")))), "masks/1.png cannot be used: it is blurred"),
        (encoded(disc().resize((96, 128), Image.Resampling.BILINEAR)), "it is blurred"),
        (encoded(picture(size=(32, 32))), "more than 255 values"),
        (png(0, 0.5, dtype=np.float32, kind="TIFF"), "not whole numbers"),
    ],
    ids=range(8),
)
def test_a_bad_mask_is_refused_by_name_or_skipped(tmp_path, mask, why):
    source = write(tmp_path / "source", beside(png(0, 255), mask))
    with pytest.raises(DataError, match=f"images/1.jpg: .*{why}"):
        prepare(source, tmp_path / "out")
    manifest = prepare(source, tmp_path / "out", PrepareOptions(skip_unreadable=True))
    assert (manifest.skipped, manifest.classes) == (1, ["0", "1"])


def test_specks_are_no_blur_if_other_masks_have_their_values_and_else_get_a_warning(tmp_path):
    specks = stripes(0)
    specks[0, :3] = (80, 160, 240)
    assert not read(tmp_path / "a", beside(encoded(Image.fromarray(specks)), png(80, 160, 240))).warnings
    small_values = encoded(Image.fromarray(specks // 80))
    assert "may be blurred: 3 of their values" in read(tmp_path / "b", beside(small_values)).warnings[0]


def test_the_message_about_a_size_names_the_mask(tmp_path):
    item = read(tmp_path, beside(png(0, 1))).items[0]
    assert MASK_LABELS.wrong_size(item, (6, 4)) == "it is 6 x 4 pixels, but its mask masks/0.png is 12 x 8"


def test_a_source_with_only_bad_masks_or_too_many_classes_is_refused(tmp_path):
    with pytest.raises(DataError, match="(?s)none of the 1 image.*it is a JPEG"):
        read(tmp_path / "a", beside(encoded(disc(), "JPEG")))
    with pytest.raises(DataError, match="several masks, '0_mask.png', '0_mask_1.png'"):
        read(tmp_path / "b", {"0.jpg": PHOTO, "0_mask.png": png(0, 1), "0_mask_1.png": png(1, 0)})
    numbered = [np.arange(start, start + 96, dtype=np.uint16).reshape(8, 12) for start in (0, 96, 192, 288)]
    with pytest.raises(DataError, match="the masks have 383 different values"):
        read(tmp_path / "c", beside(*(encoded(Image.fromarray(values)) for values in numbered)))


def test_a_mask_is_stored_upright_and_at_full_size(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    turned = encoded(picture(size=(8, 12)), "JPEG", exif=exif)
    source = write(tmp_path / "source", beside(png(0, 5, 255)) | {"images/0.jpg": turned})
    manifest = prepare(source, tmp_path / "out", PrepareOptions(resize=4))
    assert (manifest.task, manifest.category_ids, manifest.has_255) == ("segmentation", [0, 5], True)
    samples = PreparedSet(tmp_path / "out").split("all")
    assert np.array_equal(ShardReader(samples).labels([0])[0], stripes(0, 5, 255))


def test_the_plan_follows_the_masks_and_not_their_place(tmp_path):
    source = write(tmp_path / "source", beside(png(0, 1), png(1, 0)))
    plan = preview(source).plan
    assert preview(shutil.make_archive(tmp_path / "packed", "zip", source)).plan == plan
    item = read(source, {}).items[0]
    write(source, {"masks/0.png": png(1, 0)})
    assert preview(source).plan != plan
    with pytest.raises(DataError, match="masks/0.png changed"):
        MASK_LABELS.encode(item)


def test_a_table_decides_the_task_only_if_it_labels_the_images(tmp_path):
    files = beside(png(0, 1), png(0, 1))
    paths = "image,mask\nimages/0.jpg,masks/0.png\nimages/1.jpg,masks/1.png"
    assert read(tmp_path / "a", files | {"metadata.csv": paths}).layout == "masks"
    labels = "image,label\nimages/0.jpg,cat\nimages/1.jpg,dog"
    assert read(tmp_path / "b", files | {"labels.csv": labels}).classes == ["cat", "dog"]
    assert read(tmp_path / "b", {}, "masks").classes == ["0", "1"]


def test_a_png_beside_a_jpeg_is_a_mask_on_request(tmp_path):
    assert stored(read(tmp_path, {"a.jpg": PHOTO, "a.png": png(2, 1)}, "masks").items[0]) == [2, 1]


def test_coco_is_painted_on_request_with_small_objects_in_front(tmp_path):
    def stripe(left, right, **fields):
        return {"image_id": 1, "segmentation": [[left, 0, right, 0, right, 8, left, 8]]} | fields

    crowd = {"image_id": 1, "category_id": 3, "iscrowd": 1, "segmentation": {"size": [8, 12], "counts": [48, 48]}}
    content = {
        "images": [{"id": number, "file_name": f"{number}.jpg", "width": 12, "height": 8} for number in (1, 2)],
        "categories": [{"id": 3, "name": "cat"}, {"id": 9, "name": "sofa"}],
        "annotations": [stripe(3, 6, category_id=3), stripe(3, 9, category_id=9), crowd],
    }
    files = {"1.jpg": PHOTO, "2.jpg": PHOTO, "coco.json": json.dumps(content)}
    assert read(tmp_path, files).codec.task == "detection"
    listing = read(tmp_path, {}, "coco-masks")
    assert (listing.classes, listing.mask_values[:2]) == (["background", "cat", "sofa"], ([0, 1, 2], True))
    assert [stored(item) for item in listing.items] == [[0, 1, 2, 255], [0]]
    assert (listing.class_shares, listing.warnings) == ([5 / 8, 1 / 8, 1 / 8], [])
