"""The specification of detection: boxes, and masks where the data has them."""

import logging
import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as rle
from torch import nn

from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig, config_of
from couplformer.tasks.detection import DEFINITION, Detection
from couplformer.tasks.detection.average_precision import by_image, results_file
from couplformer.tasks.detection.batches import DetectionEvaluation, DetectionTraining
from couplformer.tasks.uncertainty import ByImage
from couplformer.tiling import GRID
from couplformer.training.loop import Batch, Task
from data_prep import order
from data_prep.cache import DEFAULT_LIMIT
from data_prep.dataset import PreparedSet, Samples
from data_prep.files import Location
from data_prep.labels import OBJECT_LABELS
from data_prep.manifest import Manifest
from data_prep.reader import ShardReader
from pipelines.runtime.config.metrics import metric_named
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.console import sheets
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tasks import box_review
from pipelines.runtime.tasks.detection_scale import USUAL_SIZE, ObjectSizes, scale_keys, suits
from pipelines.runtime.tasks.on_backbone import OnBackboneSpec
from pipelines.runtime.tasks.specification import (
    Row,
    Scores,
    Scoring,
    Size,
    Training,
    phrase,
    scored_on,
    unknown_classes,
    with_interval,
)

log = logging.getLogger(__name__)

TRAINED_FOR = {"head", "channels", "smallest_anchor"}  # the heads' arguments that their weights depend on
ARGUMENTS = {
    "rcnn": {*TRAINED_FOR, "proposals", "sampled_boxes", "max_objects"},
    "centres": {"head", "channels", "max_objects"},
}
# An epoch takes this many images for each root of their number, so that few images still give enough steps.
IMAGES_PER_ROOT = 40
LEAST_IMAGES = 160
MOST_OBJECTS = 100_000
MASK_OPACITY = 110
LONGEST_LABELS = 64  # how many are read to find the most objects in an image
LEAST_OBJECT_BYTES = 50  # of one object in a stored label


class DetectionSpec(OnBackboneSpec):
    definition = DEFINITION
    codec = OBJECT_LABELS
    main_metric = "box_ap"
    recipes = "detect"
    head_keys = tuple(f"detection.{key}" for key in TRAINED_FOR)
    takes_only_rgb = True
    has_review = True
    results_name = "detections"

    def image_size(self, recipe: Recipe) -> Size:
        """Return the short side, and the limit of the long one."""
        size = recipe.data.image_size or USUAL_SIZE
        if isinstance(size, int):
            return size, round(size * USUAL_SIZE[1] / USUAL_SIZE[0])
        return min(size), max(size)

    def model_config(self, recipe: Recipe, preprocessing: Preprocessing, manifest: Manifest) -> ModelConfig:
        settings = recipe.detection
        heads = settings.model_dump(include=ARGUMENTS[settings.head])
        if settings.head == "rcnn":
            heads["masks"] = manifest.masks and bool(settings.masks)
        elif settings.masks is True:
            raise UsageError("detection.masks=true needs detection.head=rcnn")
        if not isinstance(settings.scale, str):
            preprocessing = replace(preprocessing, scale=settings.scale, tile=settings.tile, overlap=settings.overlap)
        return ModelConfig(
            recipe.model.name,
            recipe.model.arguments,
            replace(preprocessing, fit="within", interpolation="bilinear"),
            manifest.classes,
            self.name,
            detector=heads,
            category_ids=manifest.category_ids,
        )

    def check_data(self, recipe: Recipe, data: PreparedSet) -> None:
        if recipe.detection.masks is True and not data.manifest.masks:
            raise UsageError(f"{recipe.data.path} has boxes but no masks; remove detection.masks")
        settings = recipe.detection
        if isinstance(settings.scale, str):
            if settings.crops or settings.tile or settings.overlap:
                raise UsageError(
                    "these images are resized to fit, and neither cropped nor tiled; "
                    "set detection.scale, or remove detection.crops, detection.tile and detection.overlap"
                )
        elif settings.tile and settings.tile < (least := (settings.overlap or 0) + GRID):
            raise UsageError(f"detection.tile must be at least {least}, or a seam could cut an object")

    def chosen_keys(self, recipe: Recipe, data: PreparedSet, teacher: ModelConfig | None) -> dict[str, Any]:
        if data.manifest.task != self.name:
            return {}
        settings = recipe.detection
        samples = data.split("train")
        objects = ObjectSizes.of(samples, recipe.data.cache_bytes)
        if not len(objects.boxes):
            return {}
        is_open = settings.head == "centres" and not recipe.data.image_size
        resolved = scale_keys(recipe, None if is_open else self.image_size(recipe), objects)
        given = recipe.flat()
        chosen = {key: value for key, value in resolved.items() if given[key] in (None, "auto")}
        if "max_objects" in settings.model_fields_set:
            return chosen
        side = _tile_side(resolved.get("detection.tile"), resolved["detection.scale"])
        in_image, in_pass = _most_objects(samples, settings.max_objects, recipe.data.cache_bytes, side)
        if side and side > (usual := np.median(objects.images, 0)).max():  # a tile has room for several such images
            in_pass = max(in_pass, round(len(objects.boxes) / len(objects.images) * side**2 / usual.prod()))
        if max(in_image, in_pass) > settings.max_objects:
            chosen["detection.max_objects"] = min(max(settings.max_objects, 2 * in_pass), MOST_OBJECTS)
            if settings.head == "rcnn":
                chosen["detection.proposals"] = min(max(settings.proposals, 4 * in_pass), MOST_OBJECTS)
        return chosen

    def outgrown_keys(self, recipe: Recipe, data: PreparedSet, start: ModelConfig) -> list[str]:
        settings = recipe.detection
        samples = data.split("train")
        objects = ObjectSizes.of(samples, recipe.data.cache_bytes)
        is_new_data = start.data_fingerprint != data.manifest.fingerprint and len(objects.boxes) > 0
        is_new_scale = settings.scale not in ("auto", start.preprocessing.scale or "fit")
        if is_new_scale or (is_new_data and not suits(recipe, self.image_size(recipe), objects)):
            keys = [f"detection.{key}" for key in ("scale", "crops", "tile", "overlap", "max_objects")]
            return [*keys, "data.image_size"] if settings.head == "centres" else keys
        side = _tile_side(settings.tile, settings.scale)
        most = _most_objects(samples, settings.max_objects, recipe.data.cache_bytes, side)[1]
        return ["detection.max_objects"] if is_new_data and most > settings.max_objects else []

    def repeats(self, recipe: Recipe, sizes: np.ndarray) -> int:
        """R-CNN on whole images has the usual epoch, as in the published recipes."""
        scale = recipe.detection.scale
        pixels = 0 if isinstance(scale, str) else np.median(sizes.prod(1, dtype=float)) * scale**2
        if recipe.detection.head == "rcnn" and pixels < 2 * math.prod(self.image_size(recipe)):
            return 1
        return max(1, round(max(LEAST_IMAGES, IMAGES_PER_ROOT * math.sqrt(len(sizes))) / len(sizes)))

    def inherited_keys(self, source: ModelConfig) -> dict[str, Any]:
        return {f"detection.{key}": value for key, value in (source.detector or {}).items() if key in TRAINED_FOR}

    def training(self, recipe: Recipe, config: ModelConfig, model: Any, samples: Samples) -> Training:
        self.prepare_backbone(recipe, model)
        preprocessing = config.preprocessing
        drawn = recipe.detection.model_dump(include={"min_scale", "max_scale", "crops"}, exclude_none=True)
        return Training(
            Detection(model, preprocessing),
            DetectionTraining(preprocessing, recipe.seed, flip=recipe.augment.flip, masks=model.has_masks, **drawn),
            DetectionEvaluation(preprocessing),
            order.GroupedSampler(samples.height > samples.width),
        )

    def score_names(self, config: ModelConfig | None) -> list[str]:
        kinds = ("box", "mask") if _may_have_masks(config) else ("box",)
        return [f"{kind}_{measure}" for kind in kinds for measure in ("ap", "ap50", "ap75")]

    def why_not_scored(self, name: str, config: ModelConfig | None) -> str | None:
        return "This model has no masks." if name.startswith("mask_") and not _may_have_masks(config) else None

    def scoring(self, model: nn.Module, manifest: Manifest, samples: Samples) -> Scoring:
        config = config_of(model)
        limit = (config.detector or {}).get("max_objects", 100)
        side = _tile_side(config.preprocessing.tile, config.preprocessing.scale)
        if (most := _most_objects(samples, limit, DEFAULT_LIMIT, side)[1]) > limit:
            place = "A tile" if side else "An image"
            log.warning(
                "%s has %d objects, and the model reports at most %d (detection.max_objects)", place, most, limit
            )
        task = Detection(model, config.preprocessing, _datas_labels(config, manifest.classes), manifest.masks)
        return Scoring(task, samples, DetectionEvaluation(config.preprocessing), batch_size=1)

    def by_image(self, scored: Task, manifest: Manifest) -> ByImage | None:
        assert isinstance(scored, Detection)
        return by_image(scored.scored, scored.matches, manifest.classes) if scored.matches else None

    def score_line(self, scores: Scores) -> str:
        line = f"{metric_named('box_ap').sentence(*with_interval(scores, 'box_ap'))} (AP50 {scores['box_ap50']:.3f})"
        if "mask_ap" in scores:
            line += f", {phrase(scores, 'mask_ap')} (AP50 {scores['mask_ap50']:.3f})"
        return f"{line} {scored_on(scores)}"

    def results(self, scored: Task, manifest: Manifest) -> list[Row]:
        """Return COCO's results file."""
        assert isinstance(scored, Detection)
        return results_file(scored.scored, manifest.category_ids or [])

    def annotated(
        self, picture: Image.Image, source: str, batch: Batch, number: int, config: ModelConfig
    ) -> tuple[Image.Image, str]:
        pairs = zip(batch["labels"][number].tolist(), batch["boxes"][number].tolist(), strict=True)
        boxes = [
            sheets.Box(config.classes[label - 1], (x, y, right - x, bottom - y), sheets.colour_of(label - 1))
            for label, (x, y, right, bottom) in pairs
        ]
        return sheets.with_boxes(picture, boxes), source

    def write_review(self, folder: Location, scored: Task, config: ModelConfig, samples: Samples, cache: int) -> None:
        assert isinstance(scored, Detection)
        if scored.matches:  # only the first rank has them
            box_review.write(folder, scored.scored, samples, cache)

    def drawings(self, picture: Image.Image, row: Row, config: ModelConfig) -> dict[str, tuple[str, bytes]]:
        canvas = picture.copy()
        objects = row["objects"][::-1]  # the surest comes last, and so lies on top
        colours = {name: sheets.colour_of(label) for label, name in enumerate(config.classes)}
        boxes = [sheets.Box(f"{one['label']} {one['score']:.0%}", one["box"], colours[one["label"]]) for one in objects]
        for name, colour in colours.items():  # a class at a time, since each mask is as large as the picture
            if masks := [one["mask"] for one in objects if one["label"] == name and "mask" in one]:
                canvas.paste(colour, mask=Image.fromarray(rle.decode(rle.merge(masks)) * MASK_OPACITY))
        return {"drawn": ("objects.jpg", sheets.as_jpeg(sheets.with_boxes(canvas, boxes)))}


def _tile_side(tile: int | None, scale: Any) -> float | None:
    """Return a tile's side in the pixels of the original image."""
    return tile / scale if tile else None


def _most_objects(samples: Samples, above: int, cache: int, side: float | None) -> tuple[int, int]:
    """Count the objects of the most crowded image, and of the most crowded square of this side.

    Labels that are too short to have more than `above` are not read.
    """
    assert samples.label_places is not None
    sizes = samples.label_places[:, 1]
    longest = np.argsort(sizes)[-LONGEST_LABELS:]
    rows = np.sort(longest[sizes[longest] > above * LEAST_OBJECT_BYTES]).tolist()
    in_image = in_square = 0
    for label in ShardReader(samples, cache).labels(rows):
        squares = Counter((one["box"][0] // side, one["box"][1] // side) if side else () for one in label["objects"])
        in_image = max(in_image, squares.total())
        in_square = max([in_square, *squares.values()])
    return in_image, in_square


def _may_have_masks(config: ModelConfig | None) -> bool:
    return config is None or bool((config.detector or {}).get("masks"))


def _datas_labels(config: ModelConfig, data_classes: list[str]) -> dict[int, int]:
    """Match the model's labels with the data's by name. Objects of a class that the model lacks count as missed."""
    numbers = {name: label for label, name in enumerate(data_classes)}
    labels = {label: numbers[name] for label, name in enumerate(config.classes) if name in numbers}
    if unknown := sorted(set(data_classes) - set(config.classes)):
        if not labels:
            raise UsageError(unknown_classes(unknown, config))
        log.warning(unknown_classes(unknown, config))
    return labels
