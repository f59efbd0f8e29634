"""One folder per class, with or without `train`, `val` and `test` folders above or inside them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from data_prep.errors import DataError
from data_prep.listing import Listing, file_item
from data_prep.names import SPLIT_NAMES, is_image_name, printable, some_of, split_in_name, split_in_words
from data_prep.sources import structure
from data_prep.sources.survey import Folder, Survey

ANYWAY = "To take the folders as the classes, pass --layout folders to `couplformer prepare`."


class ClassFolder(NamedTuple):
    label: str
    split: str | None
    folder: Folder


@dataclass
class Arrangement:
    """Which folders would be the classes. `doubts` are the reasons to think that they are something else."""

    root: Folder
    parts: list[ClassFolder] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    loose: list[str] = field(default_factory=list)  # images outside any class folder
    left_out: list[Folder] = field(default_factory=list)  # each is named in a warning

    @property
    def classes(self) -> list[str]:
        return sorted({part.label for part in self.parts})

    def class_by_image(self) -> dict[str, str]:
        return {image: part.label for part in self.parts for image in part.folder.all_images}


def arrange(root: Folder) -> Arrangement:
    arrangement = Arrangement(root, loose=list(root.images))
    splits = _split_folders(root)
    # A class may be called `test`; a split has class folders inside it.
    if any(folder.image_folders and not _holds_only_splits(folder) for _, folder in splits):
        _splits_above_classes(arrangement, splits)
    elif splits and len(splits) == len(root.image_folders):
        arrangement.doubts.append("it has splits but no class folders in them")
    else:
        _classes_at_the_top(arrangement)
    if not arrangement.doubts:
        arrangement.doubts += _doubts_about_classes(arrangement)
    return arrangement


def read(survey: Survey, arrangement: Arrangement, masks: set[str]) -> Listing:
    """List the images in the class folders. Masks are left out, unless they are all that a class has."""
    if survey.denied:  # a class would go missing
        raise survey.denied[0]
    if not arrangement.parts:
        raise DataError(f"{survey.root.path} cannot be read as class folders: {arrangement.doubts[0]}")
    root = arrangement.root
    classes = arrangement.classes
    labels = {name: label for label, name in enumerate(classes)}
    prefix = len(root.path) + 1
    warnings = [*arrangement.warnings, *_warnings_about_classes(arrangement)]
    listing = Listing(classes, [], warnings=warnings, layout="folders")
    for part in arrangement.parts:
        images = [image for image in part.folder.all_images if image not in masks] or part.folder.all_images
        listing.items += [file_item(image, image[prefix:], labels[part.label], part.split) for image in images]

    others = [file for part in arrangement.parts for file in part.folder.all_others]
    for paths, why in ((others, "are not images"), (sorted(arrangement.loose), "are images outside any class folder")):
        if paths:
            listing.warnings.append(f"Left out {len(paths)} file(s) that {why}, such as {printable(paths[0][prefix:])}")
    listing.explained.update(arrangement.loose, *(folder.all_images for folder in arrangement.left_out))
    return listing


def read_unlabelled(root: Folder) -> Listing:
    """List all the images as one class. A teacher's answers then take the place of labels."""
    items = [file_item(path, path[len(root.path) + 1 :], 0, None) for path in root.all_images if is_image_name(path)]
    if not items:
        raise DataError(f"there are no images under {root.path}")
    return Listing(["unlabelled"], items, explained=set(root.all_others))


def _split_folders(root: Folder) -> list[tuple[str, Folder]]:
    """Find the folders named as splits.

    `seg_train` and the like count only if two splits are named so, since `goods train` is a class. Even then, they
    must be all the folders, or hold class folders.
    """
    loosely = [(split, folder) for folder in root.image_folders if (split := _split_named(folder))]
    exactly = [(split, folder) for split, folder in loosely if folder.name.lower() in SPLIT_NAMES]
    are_all = len(loosely) == len(root.image_folders)
    hold_classes = any(len(_unwrapped(folder).image_folders) > 1 for _, folder in loosely)
    has_two = len({split for split, _ in loosely}) > 1
    exact_are_enough = len({split for split, _ in exactly}) == len({split for split, _ in loosely})
    if has_two and (are_all or (hold_classes and not exact_are_enough)):
        return loosely
    return exactly


def _unwrapped(folder: Folder) -> Folder:
    """Step from `seg_train` into `seg_train/seg_train`, which unpacking an archive leaves."""
    inside = folder.image_folders
    return inside[0] if len(inside) == 1 and inside[0].name == folder.name else folder


def _is_divided(folder: Folder) -> bool:
    return len({split for split, _ in _split_folders(folder)}) > 1


def _holds_only_splits(folder: Folder) -> bool:
    return _is_divided(folder) and len(_split_folders(folder)) == len(folder.image_folders)


def _split_named(folder: Folder) -> str | None:
    return split_in_name(folder.name) or split_in_words(folder.name)


def _splits_above_classes(arrangement: Arrangement, splits: list[tuple[str, Folder]]) -> None:
    parents: dict[str, Folder] = {}
    for split, folder in splits:
        if split in parents:
            both = f"{parents[split].name!r} and {folder.name!r}"
            arrangement.doubts.append(f"{both} would both be the {split} split; merge or rename them")
            return
        parents[split] = folder
    named = set(parents.values())
    if others := [folder for folder in arrangement.root.image_folders if folder not in named]:
        arrangement.left_out += others
        names = ", ".join(folder.name for folder in others)
        arrangement.warnings.append(f"Left out folders that are not named as a split: {names}")

    parents = _without_wrappers(parents)
    trained = {folder.name for folder in parents["train"].image_folders} if "train" in parents else None
    for split, parent in parents.items():
        arrangement.loose += parent.images
        for folder in parent.image_folders:
            # Loaders that need class folders lead people to put all unlabelled images in one, under any name.
            is_catch_all = len(parent.image_folders) == 1 and len(trained or ()) > 1
            if trained and folder.name not in trained and (is_catch_all or structure.is_unlabelled(folder.name)):
                arrangement.left_out.append(folder)
                where = f"{folder.name!r} of the {split} split"
                arrangement.warnings.append(f"Left out {folder.image_count} image(s) without a class, in {where}")
            else:
                arrangement.parts.append(ClassFolder(folder.name, split, folder))
    if trained is not None and not trained:
        arrangement.doubts.append("its train split has no class folders")


def _without_wrappers(parents: dict[str, Folder]) -> dict[str, Folder]:
    """Step into a split's only folder if the classes lie below it, as in `train/images/cat`."""
    # If no split shows two folders, an only folder is no class, whatever its name.
    shows_classes = any(len(parent.image_folders) > 1 for parent in parents.values())
    inner = {}
    for split, parent in parents.items():
        if len(parent.image_folders) == 1 and (only := parent.image_folders[0]).image_folders:
            is_named_so = structure.is_storage(only.name) or _split_named(only) == split
            if is_named_so or not (shows_classes or only.images):
                inner[split] = only
    return _without_wrappers(parents | inner) if inner else parents


def _classes_at_the_top(arrangement: Arrangement) -> None:
    folders = arrangement.root.image_folders
    inner_splits = {folder: _split_folders(folder) for folder in folders}
    divided = [folder for folder in folders if _is_divided(folder)]
    for folder in folders:
        if divided and inner_splits[folder]:
            arrangement.parts += [ClassFolder(folder.name, split, inner) for split, inner in inner_splits[folder]]
        else:
            arrangement.parts.append(ClassFolder(folder.name, None, folder))
    if not divided:
        return
    example = f"{divided[0].name!r} holds folders named as splits"
    if undivided := [folder.name for folder in folders if not inner_splits[folder]]:
        arrangement.doubts.append(f"{example}, but {some_of(undivided)} does not")
    elif any(part.split == "train" and len(part.folder.image_folders) > 1 for part in arrangement.parts):
        arrangement.doubts.append(f"{example}, with classes in them, so it may be a data set of its own")


def _doubts_about_classes(arrangement: Arrangement) -> Iterator[str]:
    classes = arrangement.classes
    extras = [name for name in classes if structure.is_extra(name)]
    if not classes:
        yield "it has no images in class folders"
    elif len(classes) == 1:
        yield f"there would be only one class, {classes[0]!r}"
    elif names := structure.structure_among(classes):
        yield f"the folder names {some_of(names)} do not look like classes"
    elif len(extras) == len(classes) - 1 and not _are_balanced_and_flat(arrangement.parts):
        yield f"beside {some_of(extras)} there would be only one class"


def _are_balanced_and_flat(parts: list[ClassFolder]) -> bool:
    """Tell the classes `figures` and `tables` from a data set beside the few figures of its manual."""
    counts = Counter[str]()
    for part in parts:
        counts[part.label] += part.folder.image_count
    return 10 * min(counts.values()) > max(counts.values()) and not any(part.folder.image_folders for part in parts)


def _warnings_about_classes(arrangement: Arrangement) -> Iterator[str]:
    classes = arrangement.classes
    if odd := [name for name in classes if structure.is_storage(name) or structure.is_extra(name)]:
        yield f"The folder(s) {some_of(odd)} were taken as classes; move any that is not a class out of the source"
    inner_names = {tuple(inner.name for inner in part.folder.image_folders) for part in arrangement.parts}
    inner = sorted(set().union(*inner_names))
    is_nested = all(names for names in inner_names) and 2 * len(inner) > 3 * len(classes)
    if len(classes) > 1 and len(inner) > 1 and (len(inner_names) == 1 or is_nested):
        yield f"The classes are {some_of(classes)}, and not the folders {some_of(inner)} inside them"
