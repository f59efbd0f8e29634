"""What a source folder holds: its images, and every other file. Readers explain this; they do not walk again."""

import os
import unicodedata
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from PIL import Image

from data_prep.files import Location
from data_prep.images import FORMATS, SUFFIXES
from data_prep.manifest import MANIFEST, WORK, is_output
from data_prep.names import arrays_are_images, printable, stem_of, suffix_of
from data_prep.selection import EVERYTHING, Selection
from data_prep.tree import Node, Tree, in_walking_order

# The formats that cannot be decoded count as images too, so that such files are reported.
IMAGE_SUFFIXES = (*SUFFIXES, ".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw")
MOST_FILES = 30  # more text files than this in a folder describe one image each
TEXT_SUFFIXES = (".txt", ".xml", ".json", ".csv")


class Folder:
    """A folder of the source. What `prepare` itself wrote is left out."""

    def __init__(self, node: Node, takes_arrays: bool, selection: Selection = EVERYTHING) -> None:
        self.path = node.path
        self.name = printable(os.path.basename(node.path))
        self.images: list[str] = []
        self.others: list[str] = []
        for file in node.files:
            is_image = _is_image(file) and (takes_arrays or not file.lower().endswith(".npy"))
            if selection.keeps(file, holds_images=is_image):
                (self.images if is_image else self.others).append(file)
        self.folders = [Folder(inner, takes_arrays, selection) for inner in node.folders if not _is_output(inner)]
        self.image_folders: list[Folder] = [folder for folder in self.folders if folder.image_count]
        self.image_count: int = len(self.images) + sum(folder.image_count for folder in self.folders)

    def walk(self) -> Iterator["Folder"]:
        """Yield this folder and every folder below it."""
        yield self
        for folder in self.folders:
            yield from folder.walk()

    @cached_property
    def all_images(self) -> list[str]:
        if not self.image_folders:
            return self.images
        return in_walking_order([image for folder in self.walk() for image in folder.images])

    @cached_property
    def all_others(self) -> list[str]:
        return [file for folder in self.walk() for file in folder.others]

    def images_named(self, name: str) -> list[str]:
        """Find the images at any depth with this file name, with or without its suffix and in any letter case."""
        name = folded(name)
        # Asking about a README should not cost an index of all the images.
        may_exist = name in self._stems or name.rpartition(".")[0] in self._stems
        return self._by_name.get(name, []) if may_exist else []

    def per_image_files(self, suffix: str) -> list[str]:
        """List the files with this suffix that have the stem of an image."""
        files = [file for file in self.all_others if suffix_of(file) == suffix and self.images_named(stem_of(file))]
        return list(filter(os.path.isfile, files))

    @cached_property
    def _file_names(self) -> list[str]:
        return folded("/".join([image.rpartition("/")[2] for image in self.all_images])).split("/")

    @cached_property
    def _stems(self) -> set[str]:
        return {name.rpartition(".")[0] or name for name in self._file_names} - {""}

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name, image in zip(self._file_names, self.all_images, strict=True):
            found.setdefault(name, []).append(image)
            if stem := name.rpartition(".")[0]:
                found.setdefault(stem, []).append(image)
        return found


class Survey:
    def __init__(self, path: Path, selection: Selection = EVERYTHING) -> None:
        tree = Tree(str(path))
        files = [file for file in tree.files() if selection.keeps(file, holds_images=False)]
        self.selection = selection
        self.root = Folder(tree.root, arrays_are_images(files), selection)
        self.unfollowed_links = [link for link in tree.unfollowed_links if selection.keeps(link, holds_images=False)]
        self.denied = [error for error in tree.denied if selection.keeps(error.filename, holds_images=False)]

    def counted(self, paths: list[str], what: str) -> str:
        """Count some files for a message, and name the first."""
        return f"{len(paths)} {what}, such as {self.name_of(paths[0])}"

    def name_of(self, path: str | Path) -> str:
        """Name a file for a message, from the top of the source."""
        return printable(os.path.relpath(path, self.root.path))


def folded(name: str) -> str:
    """Remove the differences that macOS and Windows ignore in a file name."""
    return unicodedata.normalize("NFC", name).casefold()


def _is_output(node: Node) -> bool:
    may_be = os.path.join(node.path, MANIFEST) in node.files or os.path.isdir(os.path.join(node.path, WORK))
    return may_be and is_output(Location(node.path))


def _is_image(path: str) -> bool:
    """Recognise an image by its name, so that a damaged one is reported, or else by its content."""
    if path.lower().endswith(IMAGE_SUFFIXES):
        return True
    if suffix_of(path) in TEXT_SUFFIXES or not os.path.isfile(path):
        return False
    try:
        Image.open(path, formats=FORMATS).close()
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
    return True
