"""Mask sets that are built at random from a known truth. Each is read right, or refused where it is ambiguous."""

import io
import random
from dataclasses import dataclass

import numpy as np
import pytest
from layouts import write
from making import encoded, picture
from PIL import Image, ImageFilter

from data_prep import sources
from data_prep.errors import UnclearMasksError
from data_prep.labels import MASK_LABELS

SEEDS_IN_A_TEST = 50
NAMES = ["background", "road", "car", "tree", "sign"]
COLOURS = [(0, 0, 0), (200, 0, 0), (0, 160, 0), (30, 60, 250), (250, 250, 0)]
PHOTO = encoded(picture(size=(60, 32)), "JPEG")
VOID = 9  # in the truth
MASKS = 6
PLACES = [
    ("images/{n}.jpg", "masks/{n}"),
    ("{split}/images/a{n}.jpg", "{split}/labels/a{n}"),
    ("{split}/{n}.jpg", "{split}/{n}_mask"),
    ("case{n}/scan/0.jpg", "case{n}/seg/0"),
    ("case{n}/scan.jpg", "case{n}/mask"),
    ("Bilder/{n}.jpg", "Umrisse/{n}"),
    ("shots/{n}.jpg", "shots/{n}"),
]


@dataclass
class Truth:
    """A set's classes, and how its masks are saved."""

    style: str
    count: int  # of classes
    absent: int | None
    codes: list  # each class's value or colour
    has_void: bool
    class_list: str | None

    @property
    def may_be_refused(self):
        """Without values, a list cannot say which of its shades is missing."""
        return self.style == "shades" and self.absent is not None and self.class_list == "plain"


def draw_truth(chance):
    style = chance.choice(["indexes", "shades", "colours", "palette", "own palettes", "two tones", "folders"])
    count = 2 if style == "two tones" else chance.randint(4 if style == "folders" else 3, 5)
    codes = list(range(count))
    lists = [None, "plain", "values"]
    if style in ("shades", "two tones"):
        codes = [0, *sorted(chance.sample(range(40, 220, 20), count - 2)), 255]
        lists.append("colours")
    elif style in ("colours", "own palettes"):
        codes = COLOURS[:count]
        lists = [None, "colours"]
    elif style == "folders":
        codes = [0, *[chance.choice([1, 255])] * (count - 1)]
        lists = [None]
    absent = chance.choice([None, chance.randrange(1, count)]) if count > 2 else None
    has_void = style in ("indexes", "palette") and chance.random() < 0.5
    return Truth(style, count, absent, codes, has_void, chance.choice(lists))


def draw_labels(truth, number, chance):
    """Give each class a place of its own. The first two masks have every class that the set has."""
    labels = np.zeros((32, 60), np.uint8)
    present = [label for label in range(1, truth.count) if label != truth.absent]
    if truth.style == "folders":
        present = [present[number % len(present)]]
    elif number > 1:
        present = present[-1:] + chance.sample(present, chance.randint(0, len(present)))
    for label in present:
        top = chance.randint(4, 10)
        labels[top : top + 14, 14 * label - 11 : 14 * label - 1] = label
    if truth.has_void:
        labels[-3:] = VOID
    return labels


def saved(truth, labels, has_stray, edge, chance):
    """Return a mask's file, its suffix, and the pixels whose class is not certain."""
    unsure = np.zeros(labels.shape, bool)
    is_colour = truth.style in ("colours", "own palettes")
    table = np.full((VOID + 1, 3) if is_colour else VOID + 1, 255, np.uint8)
    table[: truth.count] = truth.codes
    values = table[labels]
    if has_stray:
        values[1, 1] = (90, 90, 10) if is_colour else 127
        unsure[1, 1] = True
    mask = Image.fromarray(values)
    if edge in ("soft", "jpeg"):
        outline = Image.fromarray(labels * 255).filter(ImageFilter.FIND_EDGES).filter(ImageFilter.MaxFilter(3))
        unsure |= np.asarray(outline) > 0
    if edge == "soft":
        mask = mask.filter(ImageFilter.GaussianBlur(chance.uniform(0.6, 1.5)))
    elif edge == "jpeg":
        return encoded(mask.convert(chance.choice(["L", "RGB"])), "JPEG", quality=chance.randint(40, 95)), "jpg", unsure
    elif truth.style == "palette":
        mask.putpalette([band for colour in COLOURS + [(n, 1, 2) for n in range(251)] for band in colour])
    elif truth.style == "own palettes":
        mask = mask.quantize(16)
    elif edge == "one bit" and not has_stray:
        mask = chance.choice([mask, mask.convert("1")])
    elif edge == "deep":
        mask = Image.fromarray(values.astype(np.uint16) * 257)
    elif not is_colour:
        mask = mask.convert(chance.choice(["L", "RGB", "RGBA"]))
    return encoded(mask), "png", unsure


def class_list(truth, chance):
    lines = list(zip(NAMES, truth.codes, strict=False))
    if truth.class_list == "plain":
        return {"classes.txt": "\n".join(name for name, _ in lines)}
    chance.shuffle(lines)
    if truth.class_list == "values":
        return {"classes.csv": "value,name\n" + "\n".join(f"{code},{name}" for name, code in lines)}
    rows = [",".join(map(str, [name, *np.broadcast_to(code, 3)])) for name, code in lines]
    return {"class_dict.csv": "\n".join(["name,r,g,b", *rows])} if truth.class_list else {}


def build(root, seed):
    chance = random.Random(seed)
    truth = draw_truth(chance)
    edge = chance.choice(["sharp", "soft", "jpeg", "one bit", "deep"]) if truth.codes[1] == 255 else "sharp"
    if edge == "deep" and truth.class_list == "colours":
        edge = "sharp"
    image_place, mask_place = chance.choice(PLACES[:-1] if edge == "jpeg" else PLACES)
    stray = chance.randrange(2 * MASKS)
    files = class_list(truth, chance)
    expected = {}
    for number in range(MASKS):
        labels = draw_labels(truth, number, chance)
        content, suffix, unsure = saved(truth, labels, number == stray, edge, chance)
        place = {"n": number, "split": "val" if number % 3 == 2 else "train"}
        folder = f"{NAMES[labels.max()]}/" if truth.style == "folders" else ""
        image = folder + image_place.format(**place)
        files |= {image: PHOTO, f"{folder}{mask_place.format(**place)}.{suffix}": content}
        expected[image] = labels, unsure
    write(root, files)
    return truth, expected


@pytest.mark.parametrize("first", range(0, 300, SEEDS_IN_A_TEST))
def test_no_mask_set_is_misread(tmp_path, first):
    for seed in range(first, first + SEEDS_IN_A_TEST):
        check(tmp_path / f"seed-{seed}", seed)


def check(root, seed):
    truth, expected = build(root, seed)
    try:
        listing = sources.read(str(root), root, "mask-folders" if truth.style == "folders" else None)
    except UnclearMasksError:
        assert truth.may_be_refused
        return
    assert {item.name for item in listing.items} == expected.keys()
    pairs = set()
    for item in listing.items:
        labels, unsure = expected[item.name]
        stored = np.asarray(Image.open(io.BytesIO(MASK_LABELS.encode(item)["mask.png"])))
        pairs.update(zip(labels[~unsure].tolist(), stored[~unsure].tolist(), strict=True))
    value_of = dict(pairs)
    assert len(pairs) == len(value_of) == len(set(value_of.values()))  # no class is split, and none are merged
    assert value_of.pop(VOID, 255) == 255
    name_of = dict(zip(listing.mask_values.values, listing.classes, strict=True))
    assert set(value_of.values()) <= name_of.keys()
    if truth.class_list or truth.style == "folders":
        assert all(name_of[value] == NAMES[label] for label, value in value_of.items())
    assert set(listing.classes) <= set(NAMES) if truth.class_list else len(listing.classes) == len(value_of)
