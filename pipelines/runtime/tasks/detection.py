"""The specification of detection: boxes, and masks where the data has them."""

import logging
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
from couplformer.training.loop import Batch, Task
from data_prep import order
from data_prep.cache import DEFAULT_LIMIT
from data_prep.dataset import PreparedSet, Samples
from data_prep.labels import OBJECT_LABELS
from data_prep.manifest import Manifest
from data_prep.reader import ShardReader
from pipelines.runtime.config.metrics import metric_named
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.console import sheets
from pipelines.runtime.errors import UsageError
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

USUAL_SIZE = (800, 1333)
TRAINED_FOR = {"channels", "smallest_anchor"}  # the heads' arguments that their weights depend on
MASK_OPACITY = 110
LONGEST_LABELS = 64  # how many are read to find the most objects in an image
LEAST_OBJECT_BYTES = 50  # of one object in a stored label


class DetectionSpec(OnBackboneSpec):
    definition = DEFINITION
    codec = OBJECT_LABELS
    main_metric = "box_ap"
    recipes = "coco or coco-small"
    head_keys = tuple(f"detection.{key}" for key in TRAINED_FOR)
    takes_only_rgb = True
    results_name = "detections"

    def image_size(self, recipe: Recipe) -> Size:
        """Return the short side, and the limit of the long one."""
        size = recipe.data.image_size or USUAL_SIZE
        if isinstance(size, int):
            return size, round(size * USUAL_SIZE[1] / USUAL_SIZE[0])
        return min(size), max(size)

    def model_config(self, recipe: Recipe, preprocessing: Preprocessing, manifest: Manifest) -> ModelConfig:
        heads = recipe.detection.model_dump(exclude={"min_scale"})
        heads["masks"] = manifest.masks and bool(recipe.detection.masks)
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

    def chosen_keys(self, recipe: Recipe, data: PreparedSet, teacher: ModelConfig | None) -> dict[str, Any]:
        heads = recipe.detection
        if "max_objects" in heads.model_fields_set or data.manifest.task != self.name:
            return {}
        most = _most_objects(data.split("train"), heads.max_objects, recipe.data.cache_bytes)
        if most <= heads.max_objects:
            return {}
        return {"detection.max_objects": 2 * most, "detection.proposals": max(heads.proposals, 4 * most)}

    def inherited_keys(self, source: ModelConfig) -> dict[str, Any]:
        return {f"detection.{key}": value for key, value in (source.detector or {}).items() if key in TRAINED_FOR}

    def training(self, recipe: Recipe, config: ModelConfig, model: Any, samples: Samples) -> Training:
        self.prepare_backbone(recipe, model)
        preprocessing = config.preprocessing
        min_scale = recipe.detection.min_scale
        return Training(
            Detection(model, preprocessing),
            DetectionTraining(preprocessing, recipe.seed, min_scale, recipe.augment.flip, bool(model.has_masks)),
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
        if (most := _most_objects(samples, limit, DEFAULT_LIMIT)) > limit:
            log.warning(
                "An image has %d objects, and the model reports at most %d (detection.max_objects)", most, limit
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

    def drawings(self, picture: Image.Image, row: Row, config: ModelConfig) -> dict[str, tuple[str, bytes]]:
        canvas = picture.copy()
        boxes = []
        for one in reversed(row["objects"]):  # the surest comes last, and so lies on top
            colour = sheets.colour_of(config.classes.index(one["label"]))
            boxes.append(sheets.Box(f"{one['label']} {one['score']:.0%}", one["box"], colour))
            if "mask" in one:
                canvas.paste(colour, mask=Image.fromarray(rle.decode(one["mask"]) * MASK_OPACITY))
        return {"drawn": ("objects.jpg", sheets.as_jpeg(sheets.with_boxes(canvas, boxes)))}


def _most_objects(samples: Samples, above: int, cache: int) -> int:
    """Count the objects of the most crowded image. Labels that are too short to have more than `above` are not read."""
    assert samples.label_places is not None
    sizes = samples.label_places[:, 1]
    longest = np.argsort(sizes)[-LONGEST_LABELS:]
    rows = np.sort(longest[sizes[longest] > above * LEAST_OBJECT_BYTES]).tolist()
    return max((len(label["objects"]) for label in ShardReader(samples, cache).labels(rows)), default=0)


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
