"""A classifier that also learns from a teacher's logits and features."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from couplformer.class_names import places_in
from couplformer.errors import CouplformerError
from couplformer.saved import config_of
from couplformer.tasks.classification.training import Classification
from couplformer.tasks.normalise import Normalise
from couplformer.training.loop import Batch
from couplformer.training.loss import Loss
from couplformer.training.world import World
from couplformer_settings.training import DistillSettings


class Distillation:
    """Adds a teacher to a classification. The teacher sees the student's images, at its own size and normalisation.

    Every term is a sum over single images and has no weights of its own, so that neither the number of workers nor a
    resume changes it. Without labels, the teacher's answers stand in for them in the scores.
    """

    def __init__(self, student: Classification, teacher: nn.Module, settings: DistillSettings) -> None:
        self.student = student
        self.model = student.model
        self.teacher = teacher.eval().requires_grad_(False)
        self.settings = settings
        config = config_of(teacher)
        self.size = config.preprocessing.size
        self.normalise = Normalise(config.preprocessing)
        classes = list(student.classes or config.classes)
        self.columns = teachers_columns(classes, config.classes) if settings.logits else None
        self.our_features = _Features(self.model)
        self.their_features = _Features(teacher)

    def loss_with_parts(self, model: nn.Module, batch: Batch) -> Loss:
        settings = self.settings
        with self.their_features.watched():
            their_logits = self._teachers_logits(batch["images"])
        with self.our_features.watched():
            logits = model(self.student.normalise(batch["images"])).float()

        parts = {}
        if settings.labels:
            parts["labels"] = settings.labels * self.student.loss_of(logits, batch)
        if settings.logits:
            parts["logits"] = settings.logits * logit_divergence(logits, their_logits, settings.temperature).sum()
        if settings.features:
            ours = self.our_features.grid(batch["images"].shape[1:3])
            theirs = self.their_features.grid(self.size)
            compare = feature_error if ours.shape == theirs.shape else likeness_error
            parts["features"] = settings.features * compare(ours, theirs).sum()
        return Loss(torch.stack(list(parts.values())).sum(), parts)

    def evaluate(self, batches: Iterable[Batch], world: World) -> dict[str, float]:
        if not self.settings.labels:
            decide = config_of(self.teacher).decide
            batches = (batch | {"labels": decide(self._teachers_logits(batch["images"]))} for batch in batches)
        return self.student.evaluate(batches, world)

    @torch.no_grad()
    def _teachers_logits(self, images: Tensor) -> Tensor:
        if next(self.teacher.parameters()).device != images.device:
            self.teacher.to(images.device)
            self.columns = None if self.columns is None else self.columns.to(images.device)
        if images.shape[1:3] != self.size:
            planes = images.permute(0, 3, 1, 2).float()
            images = F.interpolate(planes, self.size, mode="bicubic", antialias=True).permute(0, 2, 3, 1)
        logits = self.teacher(self.normalise(images))
        return logits if self.columns is None else logits[:, self.columns]


def logit_divergence(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Each image's Kullback-Leibler divergence, scaled so that its gradient keeps its size at any temperature."""
    ours, theirs = ((logits.float() / temperature).log_softmax(-1) for logits in (student, teacher))
    return temperature**2 * F.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)


def feature_error(student: Tensor, teacher: Tensor) -> Tensor:
    """Each image's squared error between two (B, H, W, C) grids, a cell's as a share of the teacher's size there.

    A few cells of a transformer hold huge values, and would otherwise be all that counts. So that the faintest cells
    do not take their place, none is taken as smaller than the image's median.
    """
    teacher = teacher.float()
    sizes = teacher.square().mean(-1)
    floor = sizes.flatten(1).quantile(0.5, dim=1)[:, None, None].clamp(min=1e-6)
    return ((student.float() - teacher).square().mean(-1) / sizes.maximum(floor)).mean((1, 2))


def likeness_error(student: Tensor, teacher: Tensor) -> Tensor:
    """For grids of different shapes: each image's squared error in how alike its cells are to each other."""
    size = min(student.shape[1], teacher.shape[1]), min(student.shape[2], teacher.shape[2])
    if size[0] * size[1] < 3:  # two cells are always opposite, once their mean is taken away
        raise CouplformerError("the last grid has too few cells to compare; use larger images, or distill.features=0")

    def cosines(grid: Tensor) -> Tensor:
        cells = F.adaptive_avg_pool2d(grid.float().permute(0, 3, 1, 2), size).flatten(2)
        cells = F.normalize(cells - cells.mean(2, keepdim=True), dim=1)
        return (cells.mT @ cells).float()

    return (cosines(student) - cosines(teacher)).square().mean((1, 2))


def teachers_columns(classes: list[str], teachers: list[str]) -> Tensor | None:
    """Find the student's classes among the teacher's. None if they are the same."""
    if classes == teachers:
        return None
    numbers = places_in(teachers, classes)
    if unknown := [name for name in classes if name not in numbers]:
        raise CouplformerError(
            f"the teacher does not know {len(unknown)} of the classes, such as {unknown[0]!r}; its own are named like "
            f"{teachers[0]!r}. Fine-tune it on this data first, or set distill.logits=0 distill.features=1."
        )
    return torch.tensor([numbers[name] for name in classes])


class _Features:
    """Catches what a timm model's `forward_features` returns, since DDP and `torch.compile` only wrap `forward`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.caught: Any = None

    def __call__(self, *arguments: Any, **named: Any) -> Tensor:
        self.caught = type(self.model).forward_features(self.model, *arguments, **named)
        return self.caught

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        self.model.forward_features = self
        try:
            yield
        finally:
            del self.model.forward_features

    def grid(self, image_size: tuple[int, ...]) -> Tensor:
        """Hand over the last call's features as (B, H, W, C)."""
        model = self.model
        features = self.caught
        self.caught = None
        rank = features.ndim if isinstance(features, Tensor) else 0
        if rank == 4:
            return features if getattr(model, "output_fmt", None) == "NHWC" else features.permute(0, 2, 3, 1)
        if rank == 3 and hasattr(model, "num_prefix_tokens") and hasattr(model.patch_embed, "dynamic_feat_size"):
            return features[:, model.num_prefix_tokens :].unflatten(1, model.patch_embed.dynamic_feat_size(image_size))
        raise CouplformerError(f"the features of a {type(model).__name__} are not a grid; set distill.features=0")
