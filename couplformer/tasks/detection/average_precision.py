"""COCO's scores and its results file, from images' true and found objects."""

import contextlib
import io
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from couplformer.tasks.uncertainty import ByImage, mean_of_known

Truth = dict[str, Any]  # `image_id`, `source`, `width`, `height`, and `objects` with `label`, `box`, `area` and so on
Found = dict[str, Any]  # `label`, `score`, `box` and perhaps `mask`
Scored = Sequence[tuple[Truth, list[Found]]]

Matches = dict[str, list[dict[str, Any]]]  # for `box` and `mask`, pycocotools' record of each image and class

RECALLS = np.linspace(0, 1, 101)
SURE = 0.5  # the score from which a found object counts as an answer, where single images are compared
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


class _Judge(COCOeval):
    """pycocotools tries every pair of a found and a true object in Python, which takes minutes for a large image."""

    def evaluateImg(self, image: int, label: int, areas: list[float], most: int) -> Any:
        """Match as it does, among the pairs that overlap."""
        overlaps, self.ious[image, label] = self.ious[image, label], []
        record: Any = super().evaluateImg(image, label, areas, most)  # without overlaps, it matches nothing
        self.ious[image, label] = overlaps
        if not len(overlaps):
            return record
        places = {number: place for place, number in enumerate(record["gtIds"])}
        objects = [(places[one["id"]], one["iscrowd"]) for one in self._gts[image, label]]
        ignored = record["gtIgnore"].tolist()
        for found, row in enumerate(overlaps):
            # An object that counts is preferred, then the larger overlap, then the later object.
            near = np.flatnonzero(row >= self.params.iouThrs[0])
            ranked = sorted(((not ignored[objects[n][0]], row[n], *objects[n]) for n in near), reverse=True)
            for level, least in enumerate(self.params.iouThrs if ranked else ()):
                for counts, overlap, place, is_crowd in ranked:
                    if overlap >= least and (is_crowd or not record["gtMatches"][level, place]):
                        record["dtIgnore"][level, found] = not counts
                        record["dtMatches"][level, found] = record["gtIds"][place]
                        record["gtMatches"][level, place] = record["dtIds"][found]
                        break
        return record


def encoded_mask(one: Mapping[str, Any], width: int, height: int) -> dict[str, Any]:
    """Return an object's mask in pycocotools' form. An object without a mask fills its box."""
    if "mask" in one:
        return {"size": [height, width], "counts": one["mask"]}
    return rle.frPyObjects(np.array([one["box"]], float), height, width)[0]


def score(images: Scored, masks: bool, matches: Matches | None = None) -> dict[str, float]:
    """Compute AP for boxes, and for masks if asked. A size of object that the data lacks has no score.

    `matches` is filled in for `by_image`.
    """
    kinds = {"box": "bbox", "mask": "segm"} if masks else {"box": "bbox"}
    scores = {}
    for name, kind in kinds.items():
        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools narrates
            judge = _Judge(_dataset(images, kind, true=True), _dataset(images, kind, true=False), kind)
            judge.params.maxDets = [_limit(images)]
            judge.evaluate()
            judge.accumulate()
        if matches is not None:
            matches[name] = [one for one in judge.evalImgs if one and one["aRng"] == judge.params.areaRng[0]]
        # Its own summary knows only the limit of 100.
        for measure, (overlaps, size) in MEASURES.items():
            precision = judge.eval["precision"][overlaps, :, :, size]
            if (precision >= 0).any():
                scores[f"{name}_{measure}"] = float(precision[precision >= 0].mean())
            elif not size:
                scores[f"{name}_{measure}"] = 0.0
    return scores


def by_image(images: Scored, matches: Matches, classes: Sequence[str]) -> ByImage:
    """An image's errors are its missed objects and its false ones, at an overlap of 0.5."""
    rankings = {}
    for name, records in matches.items():
        by_class = defaultdict(list)
        for record in records:
            by_class[record["category_id"]].append(record)
        rankings[f"{name}_ap"] = list(map(_weighted_ap, by_class.values()))

    def weighted(weights: np.ndarray) -> dict[str, float]:
        return {name: mean_of_known([ranking(weights) for ranking in own]) for name, own in rankings.items()}

    errors = np.zeros(len(images))
    for record in matches["box"]:
        answers = (np.array(record["dtScores"]) >= SURE) & ~record["dtIgnore"][0].astype(bool)
        right = np.count_nonzero(record["dtMatches"][0][answers])
        errors[record["image_id"] - 1] += np.sum(record["gtIgnore"] == 0) + answers.sum() - 2 * right
    counts = Counter(one["label"] for truth, _ in images for one in truth["objects"])
    return ByImage(weighted, errors, {name: counts[label] for label, name in enumerate(classes)})


def _weighted_ap(records: list[dict[str, Any]]) -> Callable[[np.ndarray], float]:
    """Return one class's AP, as pycocotools accumulates it, as a function of the images' weights."""
    rows = np.array([record["image_id"] - 1 for record in records])
    objects = np.array([np.sum(record["gtIgnore"] == 0) for record in records])
    order = np.argsort(-np.concatenate([record["dtScores"] for record in records]), kind="stable")
    image = np.repeat(rows, [len(record["dtScores"]) for record in records])[order]
    counted = np.hstack([record["dtIgnore"] for record in records])[:, order] == 0
    hits = counted & (np.hstack([record["dtMatches"] for record in records])[:, order] > 0)

    def average_precision(weights: np.ndarray) -> float:
        if not (total := weights[rows] @ objects):
            return math.nan
        ranked = weights[image]
        at_overlaps = []
        for is_hit, so_far in zip(hits, (counted * ranked).cumsum(1), strict=True):
            right = ranked[is_hit].cumsum()
            precision = np.append(right / so_far[is_hit].clip(min=1), 0)
            envelope = np.maximum.accumulate(precision[::-1])[::-1]
            at_overlaps.append(envelope[np.searchsorted(right / total, RECALLS)])
        return float(np.mean(at_overlaps))

    return average_precision


def _limit(images: Scored) -> int:
    """Let every found object count. A model that is set up for COCO keeps to COCO's limit by itself."""
    return max([COCOS_LIMIT, *(len(found) for _, found in images)])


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
