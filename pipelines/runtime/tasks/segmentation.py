"""The specification of semantic segmentation: a class for each pixel."""

import io
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig, config_of
from couplformer.tasks.metric_names import metric_names
from couplformer.tasks.segmentation import DEFINITION, masks
from couplformer.tasks.segmentation.batches import SegmentationEvaluation, SegmentationTraining
from couplformer.tasks.segmentation.masks import IGNORED
from couplformer.tasks.segmentation.scores import REGION_COUNTS, REGION_SCORES, SCORES, by_image
from couplformer.tasks.segmentation.training import Segmentation
from couplformer.tasks.uncertainty import ByImage
from couplformer.training.loop import Batch, Task
from couplformer.training.user_loss import user_loss
from data_prep.dataset import PreparedSet, Samples
from data_prep.files import Location
from data_prep.labels import MASK_LABELS
from data_prep.manifest import Manifest
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.console import sheets
from pipelines.runtime.errors import UsageError
from pipelines.runtime.tasks import mask_classes, mask_review
from pipelines.runtime.tasks.on_backbone import OnBackboneSpec
from pipelines.runtime.tasks.specification import (
    Row,
    Scores,
    Scoring,
    Size,
    Training,
    check_class_weights,
    phrase,
)

USUAL_CROP = 512
LEAST_CROPS = 200  # in an epoch
SEEN_SHARE = 0.25  # of the training images' pixels, in an epoch
TRAINED_FOR = {"head", "channels"}  # the arguments that the heads' weights depend on


class SegmentationSpec(OnBackboneSpec):
    definition = DEFINITION
    codec = MASK_LABELS
    main_metric = "miou"
    other_metrics = ("pixel_accuracy",)
    by_class = tuple(f"{measure}/" for measure in ("iou", *REGION_COUNTS))
    recipes = "segment"
    head_keys = ("data.ignore", *(f"segmentation.{key}" for key in (*TRAINED_FOR, "tile", "short_side")))
    has_review = True

    def image_size(self, recipe: Recipe) -> Size:
        """Return the size of training's crops."""
        size = recipe.data.image_size or USUAL_CROP
        return (size, size) if isinstance(size, int) else size

    def model_config(self, recipe: Recipe, preprocessing: Preprocessing, manifest: Manifest) -> ModelConfig:
        settings = recipe.segmentation
        classes = mask_classes.by_value(manifest)
        ignored = mask_classes.ignored_value(recipe.data.ignore, manifest)
        ignored_class = None if ignored is None else classes.pop(ignored, None)
        segmenter = settings.model_dump(include={*TRAINED_FOR, "tile"}) | mask_classes.reading_of(manifest)
        shares = dict(zip(manifest.classes, manifest.class_shares or (), strict=False))
        segmenter["background"] = masks.background_among({name: shares.get(name, 0) for name in classes.values()})
        return ModelConfig(
            recipe.model.name,
            recipe.model.arguments,
            replace(preprocessing, fit="whole", interpolation="bilinear", short_side=settings.short_side),
            list(classes.values()),
            self.name,
            segmenter=segmenter | {"ignore": ignored, "ignored_class": ignored_class},
            category_ids=list(classes),
        )

    def check_data(self, recipe: Recipe, data: PreparedSet) -> None:
        classes = data.manifest.classes
        if not 2 <= len(classes) <= mask_classes.MOST_CLASSES:
            raise UsageError(
                f"with data.ignore={recipe.data.ignore}, the masks of {recipe.data.path} have {len(classes)} "
                f"class(es); training needs from 2 to {mask_classes.MOST_CLASSES}"
            )
        check_class_weights(recipe, classes)

    def repeats(self, recipe: Recipe, sizes: np.ndarray) -> int:
        if short_side := recipe.segmentation.short_side:
            sizes = sizes * short_side / sizes.min(1, keepdims=True)
        crops = SEEN_SHARE * sizes.prod(1, dtype=float).sum() / math.prod(self.image_size(recipe))
        return math.ceil(max(crops, LEAST_CROPS) / len(sizes))

    def inherited_keys(self, source: ModelConfig) -> dict[str, Any]:
        if source.segmenter is None:
            return {}
        own = {key: source.segmenter[key] for key in (*TRAINED_FOR, "tile")}
        own["short_side"] = source.preprocessing.short_side
        return {f"segmentation.{key}": value for key, value in own.items()} | {
            "data.ignore": source.segmenter["ignore"]
        }

    def renumbered_keys(self, recipe: Recipe, source: ModelConfig, manifest: Manifest) -> dict[str, Any]:
        """Colours are numbered in sorted order, so a new one can move the ignored one."""
        if source.segmenter is None or recipe.data.ignore != source.segmenter["ignore"]:
            return {}
        values = {name: value for value, name in mask_classes.by_value(manifest).items()}
        return {"data.ignore": values.get(source.segmenter["ignored_class"], recipe.data.ignore)}

    def loss_inputs(self, config: ModelConfig, images: int) -> tuple[torch.Tensor, torch.Tensor]:
        masks = torch.zeros(images, 8, 8, dtype=torch.long)
        masks[:, 0] = IGNORED
        return torch.zeros(images, len(config.classes), 8, 8), masks

    def training(self, recipe: Recipe, config: ModelConfig, model: Any, samples: Samples) -> Training:
        self.prepare_backbone(recipe, model)
        labels = mask_classes.label_by_value(config, samples.manifest)
        weights = mask_classes.weights(recipe, config, samples.manifest)
        scales = recipe.segmentation.min_scale, recipe.segmentation.max_scale
        return Training(
            Segmentation(model, config, weights, user_loss(recipe.train.loss)),
            SegmentationTraining(config.preprocessing, labels, recipe.augment, scales, recipe.seed),
            SegmentationEvaluation(config.preprocessing, labels),
        )

    def score_names(self, config: ModelConfig | None) -> list[str]:
        names = metric_names(config.classes if config else ["CLASS"])
        scores = [*SCORES, *(f"iou/{name}" for name in names)]
        background = masks.background_of(config) if config else None
        if config and background is None:
            return scores
        names = [name for label, name in enumerate(names) if label != background]
        return [*scores, *REGION_SCORES, *(f"{count}/{name}" for count in REGION_COUNTS for name in names)]

    def why_not_scored(self, name: str, config: ModelConfig | None) -> str | None:
        if name.startswith(REGION_SCORES) and config and masks.background_of(config) is None:
            return "Regions are counted only where a class is the background."
        return None

    def score_line(self, scores: Scores) -> str:
        line = super().score_line(scores)
        if "regions_found" in scores:
            recall = f" ({phrase(scores, 'region_recall')})" if "region_recall" in scores else ""
            line += f"; {scores['regions_found']:.0f} regions found and {scores['regions_missed']:.0f} missed{recall}"
            line += f", {scores['false_alarms_per_image']:.2f} false alarms an image"
        return line

    def by_image(self, scored: Task, manifest: Manifest) -> ByImage | None:
        assert isinstance(scored, Segmentation)
        return by_image(scored.tally, scored.config.classes) if scored.tally else None

    def scoring(self, model: nn.Module, manifest: Manifest, samples: Samples) -> Scoring:
        config = config_of(model)
        transform = SegmentationEvaluation(config.preprocessing, mask_classes.label_by_value(config, manifest))
        return Scoring(Segmentation(model, config), samples, transform, batch_size=1)

    def annotated(
        self, picture: Image.Image, source: str, batch: Batch, number: int, config: ModelConfig
    ) -> tuple[Image.Image, str]:
        return masks.overlay(picture, batch["masks"][number].numpy(), config), source

    def legend(self, config: ModelConfig) -> sheets.Legend:
        return mask_review.legend(config)

    def write_review(self, folder: Location, scored: Task, config: ModelConfig, samples: Samples, cache: int) -> None:
        assert isinstance(scored, Segmentation)
        mask_review.write(folder, scored, samples, cache)

    def drawings(self, picture: Any, row: Row, config: ModelConfig) -> dict[str, tuple[str, bytes]]:
        labels = masks.labels_of(np.asarray(Image.open(io.BytesIO(row["mask"]))), config)
        overlay = masks.overlay(config.preprocessing.visible(picture), labels, config)
        shown = {area["label"] for area in row["classes"]}
        if painted := [(name, colour) for name, colour in mask_review.legend(config) if colour and name in shown]:
            sheets.put_legend_on(overlay, painted)
        return {"mask": ("mask.png", row["mask"]), "drawn": ("overlay.jpg", sheets.as_jpeg(overlay))}
