"""Signs that a source's folders and tables do not give each image one class: its masks, or its files of boxes."""

from data_prep.names import is_image_name
from data_prep.sources import class_lists, label_files, masks
from data_prep.sources.folders import Arrangement
from data_prep.sources.label_files import LabelFiles
from data_prep.sources.segmentation import pairs
from data_prep.sources.tables.table import Table


def is_for_another_task(arrangement: Arrangement, annotations: list[LabelFiles], mask_files: list[str]) -> bool:
    boxes = [found for found in annotations if found.boxes]
    if not boxes and not mask_files:
        return False
    if arrangement.doubts:
        return True
    class_of = arrangement.class_by_image()
    if any(mask in class_of for mask in mask_files):
        return True
    return any(
        2 * len(found.files) > len(class_of) and not _boxes_agree(found, arrangement, class_of) for found in boxes
    )


def _boxes_agree(found: LabelFiles, arrangement: Arrangement, class_of: dict[str, str]) -> bool:
    """Tell whether the boxes only repeat each image's class, as those of ImageNet and Stanford Dogs do."""
    shared: dict[str, set[str]] = {}  # the objects that every image of a class has; some also show a bystander
    for file in label_files.spread(found.files):
        images = label_files.images_of(file, arrangement.root)
        if len(images) == 1 and images[0] in class_of and (labels := label_files.box_labels(file, found)):
            name = class_of[images[0]]
            shared[name] = shared.get(name, labels) & labels
    if all(name in labels for name, labels in shared.items()):
        return True
    pairs = {(name, label) for name, labels in shared.items() for label in labels}
    return all(shared.values()) and is_one_to_one(pairs)


def is_one_to_one(pairs: set[tuple[str, str]]) -> bool:
    return len(pairs) == len({first for first, _ in pairs}) == len({second for _, second in pairs})


def comes_with_masks(table: Table) -> bool:
    """Tell whether a table lists the masks or their classes, and so gives no image a label."""
    is_class_list = class_lists.is_class_list(str(table.file)) and table.file.stem.lower() not in ("label", "labels")
    files_in_a_row = sum(map(is_image_name, table.rows[0].cells)) if table.rows else 0
    return files_in_a_row > 1 or (is_class_list and not files_in_a_row)


def masks_would_be_a_class(arrangement: Arrangement, paired: pairs.Pairs) -> bool:
    found = [mask for of_image in paired.masks_of.values() for mask in of_image]
    if 2 * len(found) <= len(paired.images) or found[0] not in arrangement.class_by_image():
        return False
    return all(map(masks.is_lossless_with_few_colours, found[: masks.MASKS_OPENED]))
