"""A trained model with everything around it: images of any kind in, answers out."""

import copy
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from couplformer import saved
from couplformer.class_names import places_in
from couplformer.errors import CouplformerError, nearest
from couplformer.hardware import choose_device
from couplformer.precision import without_tf32
from couplformer.prediction import occlusion
from couplformer.prediction.answerer import EmbeddingAnswerer, Input, LabelAnswerer
from couplformer.prediction.fast_form import fast_form
from couplformer.prediction.pictures import ImageLike, is_one_image, picture_of
from couplformer.preprocessing import Picture, size_of
from couplformer.pretrained import check_has_classes, is_pretrained_name, load_pretrained
from couplformer.tasks.registry import definition_named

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
        tile: the side of a detector's or a segmenter's largest pass; by default the model's own.
        pixel_range: the values that are black and white in images of more than 8 bits; by default the model's own.
        trust_code: let the model run the code that it was trained with.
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
        pixel_range: tuple[float, float] | None = None,
        trust_code: bool = False,
    ) -> None:
        if batch_size < 1 or top < 1 or (tile is not None and tile < SMALLEST_TILE):
            raise CouplformerError(f"batch_size and top must be positive, and tile at least {SMALLEST_TILE}")
        if not 0 <= min_score <= 1:
            raise CouplformerError(f"min_score must be from 0 to 1, not {min_score:g}")
        self._is_shared = isinstance(model, nn.Module)
        if not isinstance(model, nn.Module):
            is_name = isinstance(model, str) and not os.path.exists(model) and is_pretrained_name(model)
            model = load_pretrained(str(model)) if is_name else saved.load(model, trust_code)
            device = device or "auto"
        self.config = saved.config_of(model)
        self._model = (model.to(choose_device(device)) if device else model).eval()
        self.device = next(self._model.parameters()).device
        self.answerer = definition_named(self.config.task).answerer if self.config.classes else EmbeddingAnswerer()
        self.batch_size = batch_size if self.answerer.takes_batches else 1
        self.top = top
        self.min_score = min_score
        self.tile = tile
        if tile is not None:
            self.answerer.check_tile(self.config, tile)
        self.pixel_range = pixel_range
        if pixel_range and self.config.preprocessing.depth:
            raise CouplformerError("a pixel range does not apply, since this model takes images at their full depth")
        if pixel_range and not -math.inf < pixel_range[0] < pixel_range[1] < math.inf:
            raise CouplformerError("a pixel range is two numbers: black, and then a higher one for white")

    @property
    def model(self) -> Any:
        """The model itself. Once someone else has it, each batch first checks that its optimised copy is current."""
        self._is_shared = True
        return self._model

    @model.setter
    def model(self, model: nn.Module) -> None:
        self._is_shared = True
        self._model = model

    def __call__(self, images: Images) -> Any:
        """Return one image's answer, or a list of answers for several images. A task's `answers.py` has the fields."""
        check_has_classes(self.config)
        found = [answer for inputs in self._batches(images) for answer in self.answers(inputs)]
        return found[0] if is_one_image(images) else found

    def embed(self, images: Images) -> np.ndarray:
        """Return a float32 row for each image: what a classifier's last layer sees, or a backbone's mean feature."""
        rows = list(map(self.embeddings, self._batches(images)))
        return np.concatenate(rows) if rows else np.zeros((0, 0), np.float32)

    @without_tf32()
    @torch.inference_mode()
    def explain(self, image: ImageLike, label: str | None = None) -> occlusion.Explanation:
        """Show which parts of one image speak for a label; by default for the answer. It costs 51 passes."""
        answerer = self.label_answerer()
        config = self.config
        places = places_in(config.classes, [label] if label else [])
        if label is not None and not places:
            raise CouplformerError(f"the model has no class {label!r}.{nearest(str(label), config.classes)}")
        framed = config.preprocessing.frame(picture_of(image, config.preprocessing, self.pixel_range))
        pixels = torch.from_numpy(config.preprocessing.normalised(framed)).permute(2, 0, 1).to(self.device)
        model = fast_form(self._model, self._is_shared)
        logits = model(pixels[None]).float()
        number = answerer.main_label(logits[0], config) if label is None else places[label]

        def log_odds(batch: Tensor) -> Tensor:  # a probability would stick at 1 where the model is sure
            return answerer.log_odds(model(batch).float(), number)

        heat = occlusion.heat_of(pixels, log_odds, self.batch_size)
        score = float(answerer.log_odds(logits, number).sigmoid())
        picture = occlusion.with_heat(config.preprocessing.visible(framed), heat)
        return occlusion.Explanation(config.classes[number], score, heat, picture)

    def label_answerer(self) -> LabelAnswerer:
        """Refuse a model whose answers no heat map can explain."""
        check_has_classes(self.config)
        if not isinstance(self.answerer, LabelAnswerer):
            raise CouplformerError(f"a heat map explains a whole image's label; this model is for {self.config.task}")
        return self.answerer

    # The steps of a call. The commands take them one by one, to prepare images in threads and pass over broken ones.

    def prepare(self, picture: Picture, size: tuple[int, int] | None = None) -> Input:
        """`size` is the width and height of the original, if the picture is a shrunken copy."""
        return Input(self.answerer.prepare(picture, self.config.preprocessing), size or size_of(picture))

    @without_tf32()
    @torch.inference_mode()
    def answers(self, inputs: list[Input]) -> list[Any]:
        """Answer for at most `batch_size` of what `prepare` returned."""
        return self.answerer.answers(self._with_fast_form(), inputs)

    @without_tf32()
    @torch.inference_mode()
    def embeddings(self, inputs: list[Input]) -> np.ndarray:
        return self.answerer.embeddings(self._with_fast_form(), inputs).float().cpu().numpy()

    def _with_fast_form(self) -> "Predictor":
        """Make the predictor that an answerer is given."""
        predictor = copy.copy(self)
        predictor.model = fast_form(self._model, self._is_shared)
        return predictor

    def _batches(self, images: Any) -> Iterator[list[Input]]:
        is_one = is_one_image(images) or not isinstance(images, Iterable)
        given = [images] if is_one else images
        pictures = (picture_of(image, self.config.preprocessing, self.pixel_range) for image in given)
        inputs = map(self.prepare, pictures)  # one at a time, so that large originals do not pile up
        while batch := list(itertools.islice(inputs, self.batch_size)):
            yield batch
