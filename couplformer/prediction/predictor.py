"""A trained model with everything around it: images of any kind in, answers out."""

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from couplformer import saved
from couplformer.errors import CouplformerError, nearest
from couplformer.hardware import choose_device
from couplformer.models.backbone import STRIDES, OnBackbone
from couplformer.precision import without_tf32
from couplformer.prediction import answers, occlusion
from couplformer.prediction.pictures import ImageLike, is_one_image, picture_of
from couplformer.preprocessing import Picture, size_of
from couplformer.pretrained import is_pretrained_name, load_pretrained
from couplformer.tasks.average_precision import Found
from couplformer.tasks.detection import Detection
from couplformer.tasks.segmentation import tiles

Images = ImageLike | Iterable[ImageLike]
SMALLEST_TILE = 64


class Predictor:
    """Answers as `couplformer predict` does, with neither Ray nor MLflow.

    An image is a path, a file's bytes, a Pillow image, or an array. A folder is not: pass its files.

    Args:
        model: a run or model folder, a pretrained timm name, or what `couplformer.load` returned.
        device: `cpu`, `cuda` or `cuda:N`. By default a loaded model stays where it is, and any other goes to a GPU if
            there is one.
        top: how many of a classifier's likeliest classes to list.
        min_score: of a detector's objects.
        tile: the side of a segmenter's largest pass; by default the model's own.
        trust_code: let the model import the attention class that it names.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module,
        *,
        device: str | None = None,
        batch_size: int = 32,
        top: int = 5,
        min_score: float = 0.5,
        tile: int | None = None,
        trust_code: bool = False,
    ) -> None:
        if batch_size < 1 or top < 1 or (tile is not None and tile < SMALLEST_TILE):
            raise CouplformerError(f"batch_size and top must be positive, and tile at least {SMALLEST_TILE}")
        if not isinstance(model, nn.Module):
            is_name = isinstance(model, str) and not os.path.exists(model) and is_pretrained_name(model)
            model = load_pretrained(str(model)) if is_name else saved.load(model, trust_code)
            device = device or "auto"
        self.config = saved.config_of(model)
        self.model: Any = (model.to(choose_device(device)) if device else model).eval()
        self.device = next(self.model.parameters()).device
        self.batch_size = batch_size
        self.top = top
        self.min_score = min_score
        self.tile = tile

    def __call__(self, images: Images) -> Any:
        """Return one image's answer, or a list of answers for several images. `answers.py` has their fields."""
        pictures = self._pictures(images)
        config = self.config
        found: list[Any] = []
        if config.segmenter:
            found = [answers.segmented(self.class_numbers(picture), config) for picture in pictures]
        elif config.detector:
            found = [answers.detected(self.objects(picture), config, *size_of(picture)) for picture in pictures]
        elif config.task != saved.CLASSIFICATION and not config.thresholds:
            raise CouplformerError(f"Predictor has no answers for the task {config.task}; `embed` still works")
        else:
            for logits in self.outputs(pictures):
                found += (
                    answers.labelled(logits, config)
                    if config.thresholds
                    else answers.classified(logits, config, self.top)
                )
        return found[0] if is_one_image(images) else found

    def embed(self, images: Images) -> np.ndarray:
        """Return a float32 row for each image: what a classifier's last layer sees, or a backbone's mean feature."""
        return self.embeddings(self._pictures(images))

    @without_tf32()
    @torch.inference_mode()
    def explain(self, image: ImageLike, label: str | None = None) -> occlusion.Explanation:
        """Show which parts of one image speak for a label; by default for the answer. It costs 51 passes."""
        self.check_explainable()
        config = self.config
        if label is not None and label not in config.classes:
            raise CouplformerError(f"the model has no class {label!r}.{nearest(str(label), config.classes)}")
        framed = config.preprocessing.frame(picture_of(image, config.preprocessing))
        pixels = torch.from_numpy(config.preprocessing.normalised(framed)).permute(2, 0, 1).to(self.device)
        logits = self.model(pixels[None])[0]
        if label is not None:
            number = config.classes.index(label)
        else:
            number = int(logits.argmax() if config.thresholds else config.decide(logits))

        def log_odds(batch: Tensor) -> Tensor:  # a probability would stick at 1 where the model is sure
            found = self.model(batch).float()
            if config.thresholds:
                return found[:, number]
            return found[:, number] - torch.cat([found[:, :number], found[:, number + 1 :]], 1).logsumexp(1)

        heat = occlusion.heat_of(pixels, log_odds, self.batch_size)
        score = (logits.sigmoid() if config.thresholds else logits.softmax(0))[number]
        picture = occlusion.with_heat(config.preprocessing.visible(framed), heat)
        return occlusion.Explanation(config.classes[number], float(score), heat, picture)

    def check_explainable(self) -> None:
        if self.config.task != saved.CLASSIFICATION and not self.config.thresholds:
            raise CouplformerError(f"a heat map explains a whole image's label; this model is for {self.config.task}")

    # The steps below take pictures that are already decoded. The commands build their files from them.

    def embeddings(self, pictures: Iterable[Picture]) -> np.ndarray:
        if isinstance(self.model, OnBackbone):
            rows = list(map(self._backbones_mean, pictures))
        else:
            rows = list(map(self._before_the_head, self._batches(pictures)))
        return torch.cat(rows).numpy() if rows else np.zeros((0, 0), np.float32)

    def outputs(self, pictures: Iterable[Picture]) -> Iterator[Tensor]:
        """Yield, batch by batch, the outputs of a model that has one row of them for each image."""
        for batch in self._batches(pictures):
            with without_tf32(), torch.inference_mode():
                outputs = self.model(batch)
            yield outputs

    @without_tf32()
    def objects(self, picture: Any) -> list[Found]:
        found = Detection(self.model, self.config.preprocessing).detect(picture)
        return [one for one in found if one["score"] >= self.min_score]

    @without_tf32()
    def class_numbers(self, picture: Picture) -> np.ndarray:
        tile = self.tile or (self.config.segmenter or {})["tile"]
        return tiles.segment(self.model, self.config.preprocessing, picture, tile)

    def _pictures(self, images: Any) -> Iterator[Picture]:
        is_one = is_one_image(images) or not isinstance(images, Iterable)
        return (picture_of(image, self.config.preprocessing) for image in ([images] if is_one else images))

    def _batches(self, pictures: Iterable[Picture]) -> Iterator[Tensor]:
        inputs = map(self.config.preprocessing, pictures)  # one at a time, so that large originals do not pile up
        while batch := list(itertools.islice(inputs, self.batch_size)):
            yield torch.from_numpy(np.stack(batch)).to(self.device)

    @without_tf32()
    @torch.inference_mode()
    def _before_the_head(self, batch: Tensor) -> Tensor:
        return self.model.forward_head(self.model.forward_features(batch), pre_logits=True).float().cpu()

    @without_tf32()
    @torch.inference_mode()
    def _backbones_mean(self, picture: Picture) -> Tensor:
        """A segmenter would take a huge image whole, so each image is brought to the size that training saw."""
        preprocessing = replace(self.config.preprocessing, fit="within")
        image = torch.from_numpy(preprocessing(picture)).to(self.device)[None]
        image = F.pad(image, (0, -image.shape[3] % STRIDES[-1], 0, -image.shape[2] % STRIDES[-1]))
        return self.model.backbone.levels(image)[-1].mean((2, 3)).float().cpu()
