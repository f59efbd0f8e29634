"""All the images under a folder, as one class. A teacher's answers then take the place of labels."""

from pathlib import Path

from data_prep.errors import DataError
from data_prep.listing import Listing, file_item, files_under
from data_prep.names import is_image_name

CLASS = "unlabelled"


def matches(root: Path) -> bool:
    return root.is_dir()


def read(root: Path, work: Path) -> Listing:
    prefix = len(str(root)) + 1
    items = [file_item(path, path[prefix:], 0, None) for path in files_under(root) if is_image_name(path)]
    if not items:
        raise DataError(f"there are no images under {root}")
    return Listing([CLASS], items)
