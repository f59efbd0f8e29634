"""Masks and files of boxes: whether they are a source's labels, and which of them to read."""

from data_prep.errors import DataError, UnclearMasksError
from data_prep.listing import Listing
from data_prep.names import is_image_name
from data_prep.sources import class_lists, folders, label_files
from data_prep.sources.detection import voc, yolo
from data_prep.sources.folders import Arrangement
from data_prep.sources.label_files import LabelFiles
from data_prep.sources.segmentation import classes, pairs, reading
from data_prep.sources.survey import Survey
from data_prep.sources.tables.table import Table

LAYOUTS = (*classes.LAYOUTS, "voc", "yolo")


def read_as(layout: str, survey: Survey) -> Listing:
    if layout in classes.LAYOUTS:
        return reading.read(survey, pairs.find(survey.root, is_asked_for=True), layout)
    return voc.read(survey) if layout == "voc" else yolo.read(survey)


def read(
    survey: Survey, arrangement: Arrangement, paired: pairs.Pairs, annotations: list[LabelFiles]
) -> Listing | None:
    """Read the masks or the boxes, and name what else could be read. Return None if no reader takes what is there."""
    # Where a tool has converted VOC's files to YOLO's, VOC's are the ones that have the names.
    found = {one.boxes.layout: one.files for one in annotations if one.boxes and one.boxes.layout}
    layouts = sorted(found, key=lambda layout: (-len(found[layout]), LAYOUTS.index(layout)))
    if paired.masks_of:
        found["masks"] = [mask for of_image in paired.masks_of.values() for mask in of_image] + paired.unused
        # VOC itself has masks for a sixth of its images. Elsewhere, so few are a by-product of the boxes.
        are_few = any(2 * len(paired.masks_of) < len(found[layout]) for layout in layouts)
        comes_first = not are_few or "/SegmentationClass" in found["masks"][0]
        layouts.insert(0 if comes_first else len(layouts), "masks")
    if not layouts:
        return None

    try:
        listing = reading.read(survey, paired) if layouts[0] == "masks" else read_as(layouts[0], survey)
    except DataError as error:
        if arrangement.doubts or isinstance(error, UnclearMasksError):
            raise
        raise DataError(f"{error}\n{folders.ANYWAY}") from None
    for other in layouts[1:]:
        what = "masks" if other == "masks" else "boxes"
        listing.warnings.append(
            f"The source is read for {listing.codec.task}, in the {listing.layout} layout. It also has {what}, such "
            f"as {survey.name_of(found[other][0])}; to read those, pass --layout {other} to `couplformer prepare`"
        )
        listing.explained.update(found[other])
    class_of = {} if arrangement.doubts else arrangement.class_by_image()
    with_items = {class_of[item.path] for item in listing.items if item.path in class_of}
    if 1 < len(with_items) < len(listing.items) or (with_items and not paired.are_named):
        listing.warnings.insert(0, f"This is read for {listing.codec.task}. {folders.ANYWAY}")
    return listing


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
