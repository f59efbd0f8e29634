"""Choosing between a source's masks and its files of boxes, once it is clear that its folders are not classes."""

from data_prep.listing import Listing
from data_prep.sources.label_files import LabelFiles
from data_prep.sources.segmentation import pairs, reading
from data_prep.sources.survey import Survey

LAYOUTS = ("masks",)


def read_as(layout: str, survey: Survey) -> Listing:
    return reading.read(survey, pairs.find(survey.root, is_asked_for=True))


def read(survey: Survey, paired: pairs.Pairs, annotations: list[LabelFiles]) -> Listing | None:
    """Read the masks or the boxes, or return None if no reader takes what is there."""
    return reading.read(survey, paired) if paired.masks_of else None
