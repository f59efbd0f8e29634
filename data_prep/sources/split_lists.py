"""Text files that list each split's images, such as VOC's `ImageSets/Main/train.txt` or Darknet's `valid.txt`."""

import os
from dataclasses import dataclass, field

from data_prep.names import SPLIT_NAMES, is_image_name, printable, stem_of, suffix_of
from data_prep.sources import pairing
from data_prep.sources.survey import Folder, folded
from data_prep.text import filled_lines


@dataclass
class Splits:
    of_image: dict[str, str | None] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)  # the lists that were read
    unlisted: list[str] = field(default_factory=list)  # the images that they leave out
    warnings: list[str] = field(default_factory=list)


def find(root: Folder, voc_folder: str) -> dict[str, str]:
    """Map each list to its split. Of VOC's `ImageSets`, only those in `voc_folder` count."""
    lists = {}
    rest = {}
    for file in root.all_others:
        parent, folder = os.path.split(os.path.dirname(file).lower())
        is_of_another_task = os.path.basename(parent) == "imagesets" and folder != voc_folder
        if suffix_of(file) != ".txt" or is_of_another_task or not os.path.isfile(file):
            continue
        name = stem_of(file).lower()
        if root.images_named(name):
            continue
        if name in SPLIT_NAMES:
            lists[file] = SPLIT_NAMES[name]
        elif name == "trainval":
            rest[file] = "train"
    return lists | rest  # `trainval` comes last, and so takes only what the others leave


def read(lists: dict[str, str], images: list[str], root: Folder, given: dict[str, str] | None = None) -> Splits:
    """Give each image its split: the `given` one, a list's, or else its folder's.

    If there are lists, an image that is in none is left out, unless its folder is a split that has no list.
    """
    splits = _listed(lists, images, root)
    named = splits.of_image | (given or {})
    splits_named = {None, *named.values()} if named else set()
    splits.of_image = {}
    for image, split in pairing.splits_by_folder(images, root).items():
        if image in named or split not in splits_named:
            splits.of_image[image] = named.get(image, split)
        else:
            splits.unlisted.append(image)
    if splits.unlisted:
        example = printable(os.path.relpath(splits.unlisted[0], root.path))
        splits.warnings.append(f"Left out {len(splits.unlisted)} image(s) that no split lists, such as {example}")
    return splits


def _listed(lists: dict[str, str], images: list[str], root: Folder) -> Splits:
    """Read the lists. One that names none of the images is passed over."""
    by_stem: dict[str, list[str]] = {}
    for image in images if lists else []:
        by_stem.setdefault(folded(stem_of(image)), []).append(image)

    splits = Splits()
    for file, split in lists.items():
        found = {line: _image_in(line, file, by_stem) for line in filled_lines(file)}
        listed = [image for image in found.values() if image]
        if not listed:
            continue
        splits.files.append(file)
        name = printable(os.path.relpath(file, root.path))
        if absent := [line for line, image in found.items() if not image]:
            splits.warnings.append(f"{len(absent)} line(s) of {name} do not name one image, such as {absent[0]!r}")
        repeated = [image for image in listed if splits.of_image.setdefault(image, split) != split]
        if repeated and stem_of(file).lower() != "trainval":
            first = splits.of_image[repeated[0]]
            splits.warnings.append(f"{len(repeated)} image(s) of {name} are also listed as {first}, and stay there")
    return splits


def _image_in(line: str, file: str, by_stem: dict[str, list[str]]) -> str | None:
    """Find the image that a line names. Its mask or a number may follow it on the line."""
    for written in (line.strip('"'), line.split()[0]):
        name = folded(written.replace("\\", "/"))
        path = os.path.splitext(name)[0] if is_image_name(name) else name
        if namesakes := by_stem.get(os.path.basename(path)):
            return max(namesakes, key=lambda image: _likeness(image, path, file))
    return None


def _likeness(image: str, path: str, file: str) -> tuple[int, bool, int]:
    """Rank an image by the folders that it shares with a listed path, by the list's split, then by its folder."""
    folders = folded(os.path.dirname(image)).split("/")
    shared = os.path.commonprefix([folders[::-1], os.path.dirname(path).split("/")[::-1]])
    return len(shared), stem_of(file).lower() in folders[-2:], len(os.path.commonpath([image, file]))
