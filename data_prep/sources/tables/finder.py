"""Finding the image that a table's cell names: by its path, or else by its file name."""

import os
import re
import unicodedata
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from data_prep.names import split_in_words
from data_prep.selection import EVERYTHING, Selection
from data_prep.sources.survey import Folder, Survey, folded

# Label Studio names an image by the address that serves it, and puts eight digits before an uploaded file's name.
_LABEL_STUDIO_URL = re.compile(r"/data/(?:local-files/\?d=|upload/(?:\d+/)?(?:[0-9a-f]{8}-)?)(.+)")


class ImageFinder:
    """Paths start from `base`. Other names are looked for in `scope`, which is surveyed only if one is met."""

    def __init__(self, base: str, scope: Folder | Path, selection: Selection = EVERYTHING) -> None:
        self.base = base
        self.selection = selection
        # An image that is left out must still be found, or its row would count as one whose image is missing.
        self._scope = Path(scope.path) if selection and isinstance(scope, Folder) else scope

    @cached_property
    def scope(self) -> Folder:
        return self._scope if isinstance(self._scope, Folder) else Survey(self._scope).root

    def path_of(self, name: str) -> str:
        """Take a name as a path. macOS spells accents in file names differently from a spreadsheet."""
        name = name.replace("\\", "/")
        if name.isascii():
            return os.path.normpath(os.path.join(self.base, name))
        spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
        paths = [os.path.normpath(os.path.join(self.base, spelling)) for spelling in spellings]
        return next(filter(os.path.exists, paths), paths[0])

    def at_path(self, name: str) -> list[str]:
        path = self.path_of(name)
        return [path] if os.path.isfile(path) else []

    def anywhere(self, name: str) -> list[str]:
        """List the images that a name may mean."""
        images = self.at_path(name) or self._by_file_name(name)
        if not images and (served := _LABEL_STUDIO_URL.search(name)):
            return self.anywhere(unquote(served[1]))
        return list(filter(self.selection.keeps, images)) or images

    def near_path(self, name: str) -> list[str]:
        """List the images that differ from a path only in their letter case or by a suffix."""
        folder = folded(os.path.dirname(self.path_of(name)))
        return [image for image in self.anywhere(name) if folded(os.path.dirname(image)) == folder]

    def _by_file_name(self, name: str) -> list[str]:
        *folders, file_name = name.replace("\\", "/").split("/")
        images = self.scope.images_named(file_name)
        if len(images) > 1:
            exact = [image for image in images if image.rpartition("/")[2].startswith(file_name)]
            images = exact or images
        # Folders that the source lacks come from another machine. Those that it has must be the image's.
        wanted = {folder for folder in map(folded, folders) if folder in self._folder_names}
        return [image for image in images if wanted <= set(folded(image).split("/"))] if wanted else images

    @cached_property
    def _folder_names(self) -> set[str]:
        return {folded(inner.name) for folder in self.scope.walk() for inner in folder.image_folders}

    def in_split(self, images: list[str], split: str | None) -> list[str]:
        """Of several images with one name, keep those in a folder of this split, if there are any."""
        if not split or len(images) < 2:
            return images
        folders = {image: image.removeprefix(f"{self.scope.path}/").split("/")[:-1] for image in images}
        return [image for image in images if split in map(split_in_words, folders[image])] or images
