"""Choosing between a source's masks and its files of boxes, once it is clear that its folders are not classes."""

from data_prep.listing import Listing
from data_prep.sources.detection import voc, yolo
from data_prep.sources.label_files import LabelFiles
from data_prep.sources.segmentation import pairs, reading
from data_prep.sources.survey import Survey

LAYOUTS = ("masks", "voc", "yolo")


def read_as(layout: str, survey: Survey) -> Listing:
    if layout == "masks":
        return reading.read(survey, pairs.find(survey.root, is_asked_for=True))
    return voc.read(survey) if layout == "voc" else yolo.read(survey)


def read(survey: Survey, paired: pairs.Pairs, annotations: list[LabelFiles]) -> Listing | None:
    """Read the masks or the boxes, and name what else could be read. Return None if no reader takes what is there."""
    # Where a tool has converted VOC's files to YOLO's, VOC's are the ones that have the names.
    found = {one.boxes.layout: one.files for one in annotations if one.boxes and one.boxes.layout}
    layouts = sorted(found, key=lambda layout: (-len(found[layout]), LAYOUTS.index(layout)))
    if paired.masks_of:
        found["masks"] = [mask for masks in paired.masks_of.values() for mask in masks] + paired.unused
        # VOC itself has masks for a sixth of its images. Elsewhere, so few are a by-product of the boxes.
        are_few = any(2 * len(paired.masks_of) < len(found[layout]) for layout in layouts)
        comes_first = not are_few or "/SegmentationClass" in found["masks"][0]
        layouts.insert(0 if comes_first else len(layouts), "masks")
    if not layouts:
        return None

    listing = reading.read(survey, paired) if layouts[0] == "masks" else read_as(layouts[0], survey)
    for other in layouts[1:]:
        what = "masks" if other == "masks" else "boxes"
        listing.warnings.append(
            f"The source is read for {listing.codec.task}, in the {listing.layout} layout. It also has {what}, such "
            f"as {survey.name_of(found[other][0])}; to read those, pass --layout {other} to `couplformer prepare`"
        )
        listing.explained.update(found[other])
    return listing
