"""What `prepare` takes masks to mean, and where it refuses to guess."""

import io
import json
import re

import numpy as np
import pytest
import tifffile
from layouts import write
from making import encoded, picture
from PIL import Image, ImageDraw, ImageFilter

from data_prep.dataset import PreparedSet
from data_prep.reader import ShardReader
from data_prep.sources import pairing
from data_prep.sources.survey import Survey

LEFT, RIGHT = (8, 8, 27, 27), (36, 20, 55, 39)
IN_LEFT, IN_RIGHT, OUTSIDE = (17, 17), (30, 45), (44, 4)


def squares(left, right=None, mode="L", ground=0):
    mask = Image.new(mode, (64, 48), ground)
    for place, fill in ((LEFT, left), (RIGHT, right)):
        if fill is not None:
            ImageDraw.Draw(mask).rectangle(place, fill=fill)
    if mode == "P":
        mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    return mask


def photo(seed):
    return encoded(picture(size=(64, 48), seed=seed), "JPEG")


def beside(*masks, suffix="png"):
    files = {f"images/{number}.jpg": photo(number) for number in range(len(masks))}
    as_bytes = [mask if isinstance(mask, bytes) else encoded(mask) for mask in masks]
    return files | {f"masks/{number}.{suffix}": mask for number, mask in enumerate(as_bytes)}


def with_pixel(mask, value):
    mask.putpixel((7, 9), value)
    return mask


def tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


@pytest.fixture
def prepared(cli, tmp_path):
    """Prepares files, and returns for each image the classes in the two squares and outside them, and the messages."""

    def run(files, *flags):
        status, _, messages = cli("prepare", write(tmp_path / "source", files), "--out", "out", "--overwrite", *flags)
        assert status == 0, messages
        samples = PreparedSet(tmp_path / "out").split("all")
        name_of = dict(zip(samples.manifest.category_ids, samples.manifest.classes, strict=True))
        masks = ShardReader(samples).labels(list(range(len(samples))))
        found = [tuple(name_of.get(mask[place]) for place in (IN_LEFT, IN_RIGHT, OUTSIDE)) for mask in masks]
        return dict(zip(samples.source.to_pylist(), found, strict=True)), messages

    return run


SOFT = squares(255).filter(ImageFilter.GaussianBlur(0.7))
RED = (200, 0, 0)


@pytest.mark.parametrize(
    ("files", "classes", "message"),
    [
        (beside(squares(255), with_pixel(squares(255), 127)), ("1", "0", "0"), "masks/1.png with 127"),
        (beside(*[with_pixel(squares(255), 1)] * 3), ("1", "0", "0"), "stray pixels"),
        (beside(SOFT, SOFT), ("1", "0", "0"), "2 mask(s) have soft edges"),
        (beside(SOFT) | {"classes.txt": "crack"}, ("crack", "background", "background"), "soft edges"),
        (beside(encoded(squares(255), "JPEG"), suffix="jpg"), ("1", "0", "0"), "soft edges"),
        (beside(encoded(squares(RED, mode="RGB"), "JPEG")) | {"classes.txt": "a\nb"}, ("b", "a", "a"), "soft edges"),
        (beside(squares(255, 128)), ("255", "128", "0"), "Each of the values 0, 128, 255 is a class"),
        (beside(squares(255, 1)), (None, "1", "0"), ""),
        (beside(squares(255, 1)) | {"classes.txt": "0 a\n1 b\n255 c"}, ("c", "b", "a"), ""),
        (beside(squares(255, 128)) | {"classes.csv": "value,name\n0,a\n128,b\n255,c"}, ("c", "b", "a"), ""),
        (beside(squares(255, 128)) | {"classes.txt": "0 a\n128 b\n255 void"}, (None, "b", "a"), ""),
        (beside(squares(255, 128)) | {"classes.txt": "b\nc"}, ("c", "b", "background"), "taken as the background"),
        (beside(squares(255)) | {"classes.txt": "a\nb\nc"}, ("c", "a", "a"), "255 was taken as 'c'"),
        (beside(squares(255)) | {"classes.txt": "0 a\n1 b"}, ("b", "a", "a"), ""),
        (beside(squares(255), squares(255).quantize(2)), ("1", "0", "0"), ""),
        (beside(squares(1, 2)) | {"classes.txt": "b\nc", "labels.txt": "0 background\n1 b\n2 c"}, None, ""),
        (beside(squares(255)) | {"classes.txt": "255 crack"}, ("crack", "background", "background"), ""),
    ],
    ids=range(17),
)
def test_what_the_values_mean(prepared, files, classes, message):
    found, messages = prepared(files)
    assert set(found.values()) == {classes or ("b", "c", "background")}
    assert message in messages


def objects(count):
    return Image.fromarray(np.repeat(np.minimum(np.arange(8, dtype=np.uint8), count), 8)[None].repeat(48, 0))


COLOURED = squares(RED, (0, 0, 200), "RGB")
BANDS = np.stack([np.asarray(squares(1)), np.asarray(squares(None, 1))], 2)
OTHER_COLOURS = {"classes": [{"title": "Road", "color": "#DE597F"}, {"title": "Water", "color": "#50E3C2"}]}
UNCLEAR = [
    (beside(squares(1), squares(255)), "whether 255 is a class.*masks/1.png.*masks/0.png with 1"),
    (beside(COLOURED) | {"classes.json": json.dumps(OTHER_COLOURS)}, "classes.json does not fit.*#de597f.*#c80000"),
    (beside(squares(1, 2, "P")) | {"classes.json": json.dumps(OTHER_COLOURS)}, "classes.json does not fit"),
    (beside(COLOURED) | {"classes.txt": "a\nb\nc"}, "classes.txt gives no colours"),
    (beside(squares(50, 100)) | {"classes.txt": "0 a\n1 b\n2 c"}, "no mask has its values 1, 2"),
    (beside(squares(255, 100)) | {"classes.txt": "a\nb\nc\nd"}, "has 4 names, but the masks have the 3 values"),
    (beside(objects(1), objects(2), objects(4)), "number single objects.*masks/2.png"),
]


@pytest.mark.parametrize(("files", "cause"), UNCLEAR, ids=range(len(UNCLEAR)))
def test_what_is_unclear_is_refused_and_the_named_option_settles_it(cli, tmp_path, prepared, files, cause):
    status, _, message = cli("prepare", write(tmp_path / "source", files), "--out", "out")
    assert status == 2 and re.search(f"{cause}.*--layout mask-values", message)
    assert len(prepared(files, "--layout", "mask-values")[0]) == sum(name.startswith("images") for name in files)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (beside(tiff(BANDS, planarconfig="contig"), suffix="tif"), "masks/0.tif cannot be used: it has 2 bands"),
        (beside(tiff(np.moveaxis(BANDS, 2, 0)), suffix="tif"), "it has 2 bands or pages"),
        (beside(Image.fromarray(np.tile(BANDS, 2))), "it has 4 bands"),
        (beside(encoded(squares(255, 128), "JPEG"), suffix="jpg"), "JPEG.*Only masks of two values"),
        (beside(squares(255, 1).resize((64, 48), Image.BILINEAR, (0.3, 0.3, 64, 48))), "it is blurred"),
        (beside(squares(1, 2)) | {"classes.txt": "a\nb\nc", "labels.txt": "a\nc\nb"}, "classes.txt and .*labels.txt"),
    ],
    ids=range(6),
)
def test_what_cannot_be_used_is_refused_by_name(cli, tmp_path, files, cause):
    status, _, message = cli("prepare", write(tmp_path / "source", files), "--out", "out")
    assert status == 2 and re.search(cause, message)


def test_numbered_objects_take_the_one_name_in_the_list(prepared):
    found, _ = prepared(beside(objects(1), objects(2), objects(4)) | {"classes.txt": "cell"})
    assert set(found.values()) == {("cell", "cell", "background")}


def test_each_folder_of_labelme_has_its_own_list(prepared):
    files = {}
    for number, (mask, names) in enumerate([(squares(1, 2, "P"), "red\nblue"), (squares(None, 1, "P"), "blue")]):
        own = {"img.png": photo(number), "label_viz.png": photo(9), "label.png": encoded(mask)}
        own["label_names.txt"] = f"_background_\n{names}"
        files |= {f"p{number}_json/{name}": content for name, content in own.items()}
    assert prepared(files)[0] == {
        "p0_json/img.png": ("red", "blue", "_background_"),
        "p1_json/img.png": ("_background_", "blue", "_background_"),
    }


def test_the_pictures_in_labelmes_export_are_passed_over(prepared):
    files = {"class_names.txt": "_background_\nred\nblue", "JPEGImages/0.jpg": photo(0)}
    files |= {"SegmentationClassVisualization/0.jpg": photo(1), "SegmentationClass/0.png": encoded(squares(1, 2, "P"))}
    assert prepared(files)[0] == {"JPEGImages/0.jpg": ("red", "blue", "_background_")}


def test_masks_beside_photographs_in_class_folders_serve_a_classifier_and_a_segmenter(cli, prepared, tmp_path):
    files = {}
    for number in range(12):
        name = ("crack", "free", "hole")[number % 3]
        mask = squares(None) if name == "free" else SOFT
        files |= {f"{name}/Imgs/{number}.jpg": photo(number), f"{name}/Imgs/{number}.png": encoded(mask)}
    found, messages = prepared(files)
    assert len(found) == 12 and "--layout folders" in messages and "--layout mask-folders" in messages

    found, _ = prepared(files, "--layout", "mask-folders")
    in_left = {(image.split("/")[0], classes[0]) for image, classes in found.items()}
    assert in_left == {("crack", "crack"), ("free", "background"), ("hole", "hole")}
    assert PreparedSet(tmp_path / "out").manifest.classes == ["background", "crack", "hole"]

    summary = json.loads(cli("prepare", tmp_path / "source", "--out", "classes", "--layout", "folders", "--json")[1])
    assert (summary["classes"], sum(summary["splits"].values())) == (["crack", "free", "hole"], 12)


@pytest.mark.parametrize("ending", ["", "_2", "-truth"])
def test_a_few_masks_among_photographs_never_become_photographs(cli, tmp_path, ending):
    files = {f"{name}/{name}{number}.jpg": photo([len(name), number]) for name in ("ok", "bad") for number in range(9)}
    source = write(tmp_path / "source", files | {f"bad/bad{number}{ending}.png": encoded(SOFT) for number in range(2)})
    status, _, message = cli("prepare", source, "--dry-run")
    assert status == 2 and f"2 image(s) are masks, such as bad/bad0{ending}.png" in message
    splits = json.loads(cli("prepare", source, "--dry-run", "--layout", "folders", "--json")[1])["splits"]
    assert sum(splits.values()) == 18


def test_an_image_may_have_a_mask_in_each_class_folder(cli, prepared, tmp_path):
    files = {"images/0.jpg": photo(0), "masks/disc/0.png": encoded(squares(255, 255))}
    files["masks/spot/0.png"] = encoded(squares(None, 255))
    status, _, message = cli("prepare", write(tmp_path / "source", files), "--out", "out")
    assert status == 2 and "--layout mask-folders" in message
    assert prepared(files, "--layout", "mask-folders")[0] == {"images/0.jpg": ("disc", "spot", "background")}


def test_drawings_of_another_size_than_their_namesakes_are_a_class(cli, tmp_path):
    files = {f"real/{number}.jpg": photo(number) for number in range(4)}
    files |= {f"drawn/{number}.png": encoded(squares(255).resize((32, 30 + number), 0)) for number in range(4)}
    assert json.loads(cli("prepare", write(tmp_path / "a", files), "--dry-run", "--json")[1])["layout"] == "folders"


def test_case_folders_are_paired_without_comparing_each_with_all(tmp_path, monkeypatch):
    compared = []
    nearest = pairing._nearest
    monkeypatch.setattr(pairing, "_nearest", lambda place, near: compared.append(len(near)) or nearest(place, near))
    masks_of = {f"{tmp_path}/case_{n}/ct/0.png": [f"{tmp_path}/case_{n}/seg/0.png"] for n in range(500)}
    assert pairing.pair([mask for (mask,) in masks_of.values()], masks_of, Survey(tmp_path).root) == masks_of
    assert sum(compared) == 500
