"""COCO's scores and its results file, from images' true and found objects."""

import contextlib
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

Truth = dict[str, Any]  # `image_id`, `source`, `width`, `height`, and `objects` with `label`, `box`, `area` and so on
Found = dict[str, Any]  # `label`, `score`, `box` and perhaps `mask`
Scored = Sequence[tuple[Truth, list[Found]]]

COCOS_LIMIT = 100  # of the found objects that count, for an image and a class
# Each measure's place among pycocotools' overlaps, from 0.5 to 0.95, and among its sizes
MEASURES = {
    "ap": (slice(None), 0),
    "ap50": (0, 0),
    "ap75": (5, 0),
    "ap_small": (slice(None), 1),
    "ap_medium": (slice(None), 2),
    "ap_large": (slice(None), 3),
}


def encoded_mask(one: Mapping[str, Any], width: int, height: int) -> dict[str, Any]:
    """Return an object's mask in pycocotools' form. An object without a mask fills its box."""
    if "mask" in one:
        return {"size": [height, width], "counts": one["mask"]}
    return rle.frPyObjects(np.array([one["box"]], float), height, width)[0]


def score(images: Scored, masks: bool) -> dict[str, float]:
    """Compute AP for boxes, and for masks if asked. A size of object that the data lacks has no score."""
    kinds = {"box": "bbox", "mask": "segm"} if masks else {"box": "bbox"}
    scores = {}
    for name, kind in kinds.items():
        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools narrates
            judge = COCOeval(_dataset(images, kind, true=True), _dataset(images, kind, true=False), kind)
            judge.params.maxDets = [_limit(images)]
            judge.evaluate()
            judge.accumulate()
        # Its own summary knows only the limit of 100.
        for measure, (overlaps, size) in MEASURES.items():
            precision = judge.eval["precision"][overlaps, :, :, size]
            if (precision >= 0).any():
                scores[f"{name}_{measure}"] = float(precision[precision >= 0].mean())
            elif not size:
                scores[f"{name}_{measure}"] = 0.0
    return scores


def _limit(images: Scored) -> int:
    """Keep COCO's limit unless some image has more objects than that. Then every found object counts."""
    if all(len(truth["objects"]) <= COCOS_LIMIT for truth, _ in images):
        return COCOS_LIMIT
    return max(COCOS_LIMIT, *(len(found) for _, found in images))


def results_file(images: Scored, category_ids: Sequence[int]) -> list[dict[str, Any]]:
    """List the found objects in the form that COCO's own tools and its evaluation server read."""
    entries = []
    for truth, found in images:
        for one in found:
            entry = {
                "image_id": truth["image_id"],
                "file_name": truth["source"],  # VOC and YOLO sets have no ids of their own
                "category_id": category_ids[one["label"]],
                "bbox": one["box"],
                "score": one["score"],
            }
            if "mask" in one:
                entry["segmentation"] = encoded_mask(one, truth["width"], truth["height"])
            entries.append(entry)
    return entries


def _dataset(images: Scored, kind: str, true: bool) -> COCO:
    """Build a data set by hand, since `loadRes` fails on no detections. Ids start at 1, since 0 means no match."""
    annotations: list[dict[str, Any]] = []
    for number, (truth, found) in enumerate(images, 1):
        for one in truth["objects"] if true else found:
            entry = {"id": len(annotations) + 1, "image_id": number, "category_id": one["label"], "bbox": one["box"]}
            area = one["box"][2] * one["box"][3]
            if kind == "segm":
                entry["segmentation"] = encoded_mask(one, truth["width"], truth["height"])
                area = float(rle.area(entry["segmentation"]))
            facts = (
                {"area": one["area"], "iscrowd": int(one["crowd"])} if true else {"area": area, "score": one["score"]}
            )
            annotations.append(entry | facts)
    labels = sorted({one["label"] for truth, _ in images for one in truth["objects"]} or {0})
    dataset = COCO()
    dataset.dataset = {
        "images": [{"id": n, "width": t["width"], "height": t["height"]} for n, (t, _) in enumerate(images, 1)],
        "annotations": annotations,
        "categories": [{"id": label} for label in labels],
    }
    dataset.createIndex()
    return dataset
