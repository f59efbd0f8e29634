"""All the images under a folder, as one class. A teacher's answers then take the place of labels."""

from data_prep.errors import DataError
from data_prep.listing import Listing, file_item
from data_prep.names import is_image_name
from data_prep.sources.survey import Folder

CLASS = "unlabelled"


def read(root: Folder) -> Listing:
    prefix = len(root.path) + 1
    items = [file_item(path, path[prefix:], 0, None) for path in root.all_images if is_image_name(path)]
    if not items:
        raise DataError(f"there are no images under {root.path}")
    return Listing([CLASS], items, explained=set(root.all_others))
