"""Sources with known labels in random layouts. Each image's bytes state its true class and split."""

import csv
import io
import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

CLASS_SETS = (
    ["cat", "dog"],
    ["bus", "goods train", "bullet train"],
    ["0", "1", "2"],
    ["mask", "no_mask"],
    ["photos", "paintings"],
    ["café", "hot dog", "dog", "tench, Tinca tinca"],
    ["control", "test"],
)
SPLIT_FOLDERS = (
    {"train": "train", "val": "val", "test": "test"},
    {"train": "Training", "val": "Validation", "test": "Testing"},
    {"train": "seg_train", "val": "seg_valid", "test": "seg_test"},
    {"train": "train2017", "val": "val2017", "test": "test2017"},
)
WRAPPERS = ("data", "archive", "My Set v2", "images", "pets")
IMAGE_FOLDERS = ([""], ["images"], ["JPEGImages"], ["images_part_1", "images_part_2"], ["batch1", "batch2/raw"])
IMAGE_HEADINGS = ("path", "File Name", "ImageId", "image_id", "id", "Bild", "FILENAME")
LABEL_HEADINGS = ("label", "Class", "dx", "species", "Befund", "CATEGORY")
STRAYS = {
    "README.txt": "Photos taken in 2020\nSee the paper, table 1 and 2\n",
    "LICENSE": "MIT",
    "docs/notes.md": "# Notes",
    "info.json": '{"version": 1}',
    "stats.csv": "year,count\n2020,500\n2021,700\n",
    ".DS_Store": "x",
    "__MACOSX/._1.jpg": "x",
}


@dataclass
class Sample:
    label: str
    split: str | None
    stem: str

    @property
    def content(self):
        return json.dumps([self.label, self.split, self.stem])


@dataclass
class Built:
    source: Path
    samples: list[Sample]
    is_ambiguous: bool


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def build(root, seed):
    chance = random.Random(seed)
    layout = chance.choice([_folders, _folders, _class_first, _one_table, _one_table, _table_per_split, *_AMBIGUOUS])
    splits = chance.choice([[None], ["train", "val"], ["train", "test"], ["train", "val", "test"]])
    if layout in (_class_first, _table_per_split) and splits == [None]:
        splits = ["train", "val"]
    if layout in _AMBIGUOUS:
        splits = [None]
    classes = chance.choice(CLASS_SETS)
    stem = chance.choice(["{}", "IMG_{:04d}", "scan {}.v2"])
    pairs = [(label, split) for split in splits for label in classes for _ in range(chance.randint(3, 4))]
    chance.shuffle(pairs)
    samples = [Sample(label, split, stem.format(number)) for number, (label, split) in enumerate(pairs)]

    files = layout(samples, chance) | dict(chance.sample(sorted(STRAYS.items()), chance.randint(0, 3)))
    wrappers = chance.sample(WRAPPERS, chance.randint(0, 2))
    write(root.joinpath("source", *wrappers), files)
    source = root / "source"
    if chance.random() < 0.15:
        source = Path(shutil.make_archive(root / "packed", "zip", source))
    return Built(source, samples, layout in _AMBIGUOUS)


def _folders(samples, chance):
    names = chance.choice(SPLIT_FOLDERS)
    pattern = chance.choice(["{0}/{1}", "{0}/{0}/{1}", "{0}/images/{1}", "{0}/{1}/day 1"])
    files = {}
    for sample in samples:
        folder = pattern.format(names[sample.split], sample.label) if sample.split else sample.label
        files[f"{folder}/{sample.stem}.jpg"] = sample.content
    if {sample.split for sample in samples} == {"train", "val"} and chance.random() < 0.5:
        files[f"{names['test']}/{chance.choice(['', 'unknown/', 'images/'])}new.jpg"] = "no label"
    return files


def _class_first(samples, chance):
    names = chance.choice(SPLIT_FOLDERS)
    return {f"{sample.label}/{names[sample.split]}/{sample.stem}.jpg": sample.content for sample in samples}


def _one_table(samples, chance):
    folders = chance.choice(IMAGE_FOLDERS)
    paths = [str(Path(folders[number % len(folders)], f"{one.stem}.jpg")) for number, one in enumerate(samples)]
    name = chance.choice(["labels.csv", "metadata.csv", "annotations/list.csv"])
    files = {path: sample.content for path, sample in zip(paths, samples, strict=True)}
    return files | {name: _table(samples, paths, chance.random(), with_splits=samples[0].split is not None)}


def _table_per_split(samples, chance):
    names = chance.choice(SPLIT_FOLDERS)
    table, folder = chance.choice([("{}.csv", "images"), ("{}_labels.csv", "{}"), ("{}/metadata.csv", "{}")])
    style = chance.random()
    files = {}
    for split in sorted({sample.split for sample in samples}):
        own = [sample for sample in samples if sample.split == split]
        # Splits with folders of their own use the same file names again.
        stems = [sample.stem if folder == "images" else str(number) for number, sample in enumerate(own)]
        paths = [f"{folder.format(names[split])}/{stem}.jpg" for stem in stems]
        files |= {path: sample.content for path, sample in zip(paths, own, strict=True)}
        files[table.format(names[split])] = _table(own, paths, style)
    return files


def _table(samples, paths, style, with_splits=False, more_columns=None):
    """Write a table as some user might. The same `style` gives the same headings and format."""
    chance = random.Random(style)
    spell = chance.choice(
        [str, str.upper, lambda path: Path(path).name, lambda path: Path(path).stem, r"C:\old\{}".format]
    )
    columns = {chance.choice(IMAGE_HEADINGS): list(map(spell, paths))}
    columns |= more_columns or {chance.choice(LABEL_HEADINGS): [sample.label for sample in samples]}
    if with_splits:
        columns[chance.choice(["split", "Usage"])] = [sample.split.title() for sample in samples]
    if chance.random() < 0.4:
        columns["width"] = [str(100 + number % 2) for number in range(len(samples))]
    headings = chance.sample(list(columns), len(columns))
    rows = [headings, *zip(*(columns[heading] for heading in headings), strict=True)]
    if chance.random() < 0.3:
        rows.insert(3, [""] * len(headings))
    if chance.random() < 0.3:
        rows = [["Inspection", "week 3"], [], *rows]
    text = io.StringIO()
    csv.writer(text, delimiter=chance.choice(",;\t|")).writerows(rows)
    return text.getvalue().encode(chance.choice(["utf-8", "utf-8-sig", "utf-16"]))


def _two_label_columns(samples, chance):
    paths = [f"images/{sample.stem}.jpg" for sample in samples]
    lights = ["dusk", "dusk", "fog", "rain", *(["day", "night"] * len(samples))][: len(samples)]
    columns = {"kind": [sample.label for sample in samples], "light": lights}
    files = {path: sample.content for path, sample in zip(paths, samples, strict=True)}
    return files | {"list.csv": _table(samples, paths, chance.random(), more_columns=columns)}


def _folders_against_a_table(samples, chance):
    in_order = sorted(samples, key=lambda sample: sample.label)
    paths = [f"{['north', 'south'][number % 2]}/{sample.stem}.jpg" for number, sample in enumerate(in_order)]
    files = {path: sample.content for path, sample in zip(paths, in_order, strict=True)}
    return files | {"labels.csv": _table(in_order, paths, chance.random())}


_AMBIGUOUS = (_two_label_columns, _folders_against_a_table)
