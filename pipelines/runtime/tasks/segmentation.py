"""The specification of semantic segmentation: a class for each pixel."""

import io
from dataclasses import asdict, replace
from typing import Any

from PIL import Image
from torch import nn

from couplformer.prediction.answers import segmented
from couplformer.preprocessing import Preprocessing
from couplformer.saved import ModelConfig, config_of
from couplformer.tasks.scores import metric_names
from couplformer.tasks.segmentation import masks
from couplformer.tasks.segmentation.batches import SegmentationEvaluation, SegmentationTraining
from couplformer.tasks.segmentation.scores import SCORES
from couplformer.tasks.segmentation.task import Segmentation
from couplformer.training.loop import Batch, Task
from data_prep.dataset import PreparedSet, Samples
from data_prep.files import Location
from data_prep.labels import MASK_LABELS
from data_prep.manifest import Manifest
from pipelines.runtime.config.recipe import Recipe
from pipelines.runtime.errors import UsageError
from pipelines.runtime.locations import output_location
from pipelines.runtime.tasks import mask_classes, mask_review
from pipelines.runtime.tasks.on_backbone import OnBackboneSpec, output_names
from pipelines.runtime.tasks.prediction import read_pictures
from pipelines.runtime.tasks.specification import (
    Exporter,
    Predictions,
    Request,
    Row,
    Scores,
    Scoring,
    Size,
    Training,
    check_class_weights,
    class_score_table,
    scores_sentence,
)

USUAL_CROP = 512
TRAINED_FOR = {"head", "channels"}  # the arguments that the heads' weights depend on
LARGEST_JPEG_SIDE = 65_500


class SegmentationSpec(OnBackboneSpec):
    codec = MASK_LABELS
    noun = "a segmenter"
    main_metric = "miou"
    by_class = ("iou/",)
    keys = (
        "segmentation.",
        "analysis.",
        "augment.flip",
        "augment.color_jitter",
        "data.ignore",
        "train.class_weights",
        "train.layer_decay",
    )
    recipes = "segment"
    has_review = True

    def image_size(self, recipe: Recipe) -> Size:
        """Return the size of training's crops."""
        size = recipe.data.image_size or USUAL_CROP
        return (size, size) if isinstance(size, int) else size

    def model_config(self, recipe: Recipe, preprocessing: Preprocessing, manifest: Manifest) -> ModelConfig:
        settings = recipe.segmentation
        classes = mask_classes.by_value(manifest)
        ignored_class = classes.pop(recipe.data.ignore, None) if recipe.data.ignore is not None else None
        segmenter = settings.model_dump(include={*TRAINED_FOR, "tile"})
        return ModelConfig(
            recipe.model.name,
            recipe.model.arguments,
            replace(preprocessing, fit="whole", interpolation="bilinear", short_side=settings.short_side),
            list(classes.values()),
            self.name,
            segmenter=segmenter | {"ignore": recipe.data.ignore, "ignored_class": ignored_class},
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

    def inherited_keys(self, source: ModelConfig) -> dict[str, Any]:
        if source.segmenter is None:
            return {}
        own = {key: source.segmenter[key] for key in (*TRAINED_FOR, "tile")}
        own["short_side"] = source.preprocessing.short_side
        return {f"segmentation.{key}": value for key, value in own.items()} | {
            "data.ignore": source.segmenter["ignore"]
        }

    def insisted_keys(self, recipe: Recipe) -> dict[str, Any]:
        given = recipe.segmentation.model_dump(include={*TRAINED_FOR, "tile", "short_side"}, exclude_unset=True)
        ignore = recipe.data.model_dump(include={"ignore"}, exclude_unset=True)
        return {f"segmentation.{key}": value for key, value in given.items()} | {
            f"data.{key}": value for key, value in ignore.items()
        }

    def renumbered_keys(self, recipe: Recipe, source: ModelConfig, manifest: Manifest) -> dict[str, Any]:
        """Colours are numbered in sorted order, so a new one can move the ignored one."""
        if source.segmenter is None or recipe.data.ignore != source.segmenter["ignore"]:
            return {}
        values = {name: value for value, name in mask_classes.by_value(manifest).items()}
        return {"data.ignore": values.get(source.segmenter["ignored_class"], recipe.data.ignore)}

    def training(self, recipe: Recipe, config: ModelConfig, model: Any, samples: Samples) -> Training:
        self.prepare_backbone(recipe, model)
        labels = mask_classes.label_by_value(config, samples.manifest)
        scales = recipe.segmentation.min_scale, recipe.segmentation.max_scale
        return Training(
            Segmentation(model, config, mask_classes.weights(recipe, config, samples.manifest)),
            SegmentationTraining(config.preprocessing, labels, recipe.augment, scales, recipe.seed),
            SegmentationEvaluation(config.preprocessing, labels),
        )

    def score_names(self, config: ModelConfig | None) -> list[str]:
        return [*SCORES, *(f"iou/{name}" for name in metric_names(config.classes if config else ["CLASS"]))]

    def scoring(self, model: nn.Module, manifest: Manifest, samples: Samples) -> Scoring:
        config = config_of(model)
        transform = SegmentationEvaluation(config.preprocessing, mask_classes.label_by_value(config, manifest))
        return Scoring(Segmentation(model, config), samples, transform, batch_size=1)

    def score_line(self, scores: Scores) -> str:
        return scores_sentence(scores, "miou", "pixel_accuracy")

    def score_table(self, scores: Scores, config: ModelConfig) -> str | None:
        return class_score_table(scores, config, ["iou"])

    def annotated(
        self, picture: Image.Image, source: str, batch: Batch, number: int, config: ModelConfig
    ) -> tuple[Image.Image, str]:
        return masks.overlay(picture, batch["masks"][number].numpy()), source

    def write_review(self, folder: Location, scored: Task, config: ModelConfig, samples: Samples, cache: int) -> None:
        assert isinstance(scored, Segmentation)
        mask_review.write(folder, scored, samples, cache)

    def predict(self, model: nn.Module, request: Request) -> Predictions:
        config = config_of(model)
        preprocessing = config.preprocessing
        predictor = request.predictor(model)
        folder = output_location(request.draw)
        names = output_names(request.files)
        rows: list[Row] = []
        for row, picture in read_pictures(request.files, rows, preprocessing):
            labels = predictor.class_numbers(picture)
            mask = folder / f"{names[row['image']]}.mask.png"
            mask.write(masks.mask_file(labels, config), durable=False)
            drawing = folder / f"{names[row['image']]}.overlay.jpg"
            drawing.write(_as_jpeg(masks.overlay(preprocessing.visible(picture), labels)), durable=False)
            areas = segmented(labels, config).classes
            row |= {"classes": list(map(asdict, areas)), "mask": mask.uri, "drawn": drawing.uri}
        return Predictions(rows, [f"Masks and overlays are in {folder}"])

    def answer_text(self, row: Row) -> str:
        return ", ".join(f"{one['label']} {one['share']:.1%}" for one in row["classes"])

    def table_rows(self, row: Row) -> list[Row]:
        """Give each class that an image shows a line."""
        line = {key: row.get(key) for key in ("image", "label", "value", "share", "mask", "error")}
        return [line | one for one in row.get("classes", ())] or [line]

    def exporter(self) -> Exporter:
        from couplformer import onnx_export, onnx_segmenter

        return Exporter(
            outputs="logits",
            tolerance=onnx_segmenter.TOLERANCE,
            trace=lambda model: onnx_segmenter.to_onnx(model, config_of(model).preprocessing.channels),
            differences=onnx_export.differences,
            describe=onnx_segmenter.describe,
            as_model=onnx_export.OnnxModel,
        )


def _as_jpeg(picture: Image.Image) -> bytes:
    picture.thumbnail((LARGEST_JPEG_SIDE, LARGEST_JPEG_SIDE))
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=92)
    return content.getvalue()
