"""The classes of public sets whose downloads do not list them."""

import re
from pathlib import Path

# In the order of the train ids, with the value that each has in the `labelIds` files. Other values are not scored.
CITYSCAPES = {
    7: "road",
    8: "sidewalk",
    11: "building",
    12: "wall",
    13: "fence",
    17: "pole",
    19: "traffic light",
    20: "traffic sign",
    21: "vegetation",
    22: "terrain",
    23: "sky",
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}
VOC = (  # noqa: SIM905
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person "
    "pottedplant sheep sofa train tvmonitor"
).split()
VOC_OUTLINE = 0xE0E0C0  # the colour of index 255, which surrounds each object


def has_cityscapes_ids(mask: str) -> bool:
    return re.search(r"_gt(fine|coarse)_labelids\.png$", mask.lower()) is not None


def names_for(mask: str) -> list[str] | None:
    """Return the classes of the set that a mask is from, in the order of their values."""
    if mask.lower().endswith("_labeltrainids.png"):
        return list(CITYSCAPES.values())
    # Labelling tools export other classes in VOC's layout, so the folder's name alone proves nothing.
    path = Path(mask)
    is_voc = re.fullmatch(r"VOC20\d\d", path.parent.parent.name) or re.fullmatch(r"20(0[7-9]|1[0-2])_\d{6}", path.stem)
    return VOC if is_voc and path.parent.name.startswith("SegmentationClass") else None
