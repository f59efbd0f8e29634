"""One folder per class, with or without `train`, `val` and `test` folders above them."""

import os
from pathlib import Path

from PIL import Image

from data_prep.errors import DataError
from data_prep.files import Location
from data_prep.images import FORMATS
from data_prep.listing import Listing, file_item, files_under, subfolders
from data_prep.manifest import is_output
from data_prep.names import SPLIT_NAMES, is_image_name, printable, split_in_name
from data_prep.sources import table

_UNSUPPORTED_IMAGES = {".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw"}


def image_folders(parent: Path) -> list[Path]:
    """List the folders in `parent` with an image at some depth, except those that `prepare` wrote."""
    folders = (folder for folder in subfolders(parent) if not is_output(Location.of(folder)))
    return [folder for folder in folders if any(map(_is_image, files_under(folder)))]


def _split_folders(root: Path) -> dict[str, Path]:
    """Find the folders named as splits.

    `seg_train` and the like count only if all the folders are named so: `goods train` is a class.
    """
    folders = image_folders(root)
    loosely = [split_in_name(folder.name) for folder in folders]
    all_are_splits = all(loosely) and len(set(loosely)) > 1
    found: dict[str, Path] = {}
    for folder, loose in zip(folders, loosely, strict=True):
        split = loose if all_are_splits else SPLIT_NAMES.get(folder.name.lower())
        if split:
            if split in found:
                raise DataError(f"{found[split]} and {folder} would both be the {split} split; merge or rename them")
            inside = image_folders(folder)
            is_wrapper = len(inside) == 1 and (inside[0].name == "images" or split_in_name(inside[0].name) == split)
            found[split] = inside[0] if is_wrapper and image_folders(inside[0]) else folder
    return found


def matches(root: Path) -> bool:
    """Tell whether there is more than one class. A folder of images with a table beside it is left to the table."""
    if not root.is_dir():
        return False
    splits = _split_folders(root).values()
    classes = {folder.name for parent in splits for folder in image_folders(parent)}
    return len(classes) > 1 or len(image_folders(root)) > max(1, len(splits))


def read(root: Path, work: Path) -> Listing:
    splits = _split_folders(root)
    # A class may be called `test`; a split has class folders inside it.
    has_splits = any(map(image_folders, splits.values()))
    parents: dict[str | None, Path] = {**splits} if has_splits else {None: root}  # type: ignore[dict-item]
    if not has_splits and splits and len(splits) == len(image_folders(root)):
        raise DataError(f"{root} has splits but no class folders in them; give a CSV of paths and labels instead")
    found: dict[tuple[str | None, str], list[str]] = {}
    left_out: list[str] = []
    for split, parent in parents.items():
        for folder in image_folders(parent):
            images = []
            for path in files_under(folder):
                if _is_image(path):
                    images.append(path)
                else:
                    left_out.append(path)
            found[split, printable(folder.name)] = images
    if not found:
        raise DataError(f"no images found in class folders under {root}; expected {root / '<class>' / '<image>'}")

    classes = sorted({name for _, name in found})
    labels = {name: label for label, name in enumerate(classes)}
    prefix = len(str(root)) + 1
    items = [
        file_item(path, path[prefix:], labels[name], split) for (split, name), paths in found.items() for path in paths
    ]
    listing = Listing(classes, items)

    unlabelled = [str(path) for parent in {root, *parents.values()} for path in parent.iterdir() if _is_loose(path)]
    for paths, why in ((left_out, "are not images"), (sorted(unlabelled), "are images outside any class folder")):
        if paths:
            listing.warnings.append(f"Left out {len(paths)} file(s) that {why}, such as {printable(paths[0][prefix:])}")
    if tables := [file.name for file in table.tables_in(root)]:
        listing.warnings.append(f"Labels were taken from the folders; to use {tables[0]}, give that as the source")
    if len(classes) == 1:
        listing.warnings.append(f"There is only one class, {classes[0]!r}")
    used = {folder.relative_to(root).parts[0] for folder in splits.values()}
    if has_splits and (others := [folder.name for folder in image_folders(root) if folder.name not in used]):
        listing.warnings.append(f"Left out folders that are not named as a split: {printable(', '.join(others))}")
    if "train" in parents and (unseen := [name for name in classes if ("train", name) not in found]):
        listing.warnings.append(f"{len(unseen)} class(es) have no training images, such as {unseen[0]}")
    return listing


def _is_loose(path: Path) -> bool:
    return is_image_name(path.name) and not path.name.startswith(".") and path.is_file()


def _is_image(path: str) -> bool:
    """Recognise an image by its name, so that a damaged one is reported, or else by its content."""
    if is_image_name(path) or os.path.splitext(path)[1].lower() in _UNSUPPORTED_IMAGES:
        return True
    if not os.path.isfile(path):
        return False
    try:
        Image.open(path, formats=FORMATS).close()
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
    return True
