"""One label per image."""

import functools
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from couplformer.preprocessing import Preprocessing
from couplformer.training.loop import Batch
from couplformer.training.world import World


class Normalise:
    """uint8 (B, H, W, 3) to a model's float (B, 3, H, W), on whichever device the images are."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.width = preprocessing.size[1]
        # Repeated along a row, so that the inner loop is long and not three channels.
        self.mean = torch.tensor(preprocessing.mean).repeat(self.width) * 255
        self.scale = 1 / (torch.tensor(preprocessing.std).repeat(self.width) * 255)

    def __call__(self, images: Tensor) -> Tensor:
        self.mean, self.scale = self.mean.to(images.device), self.scale.to(images.device)
        rows = images.flatten(2).float().sub_(self.mean).mul_(self.scale)
        return rows.unflatten(2, (self.width, -1)).permute(0, 3, 1, 2)


class Classification:
    def __init__(self, model: nn.Module, preprocessing: Preprocessing, label_smoothing: float = 0.0) -> None:
        self.model, self.normalise, self.label_smoothing = model, Normalise(preprocessing), label_smoothing

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        logits = model(self.normalise(batch["images"])).float()
        against = functools.partial(F.cross_entropy, logits, reduction="none", label_smoothing=self.label_smoothing)
        losses = against(batch["labels"])
        if "weights" in batch:
            losses = torch.lerp(against(batch["other_labels"]), losses, batch["weights"])
        return losses.sum()

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        return self.model.eval()(self.normalise(images)).float()

    def evaluate(self, batches: Iterable[Batch], world: World) -> dict[str, float]:
        """Top-1 and top-5 in percent, and the mean cross-entropy."""
        sums = torch.zeros(4, dtype=torch.float64, device=world.device)
        for batch in batches:
            logits, labels = self.logits(batch["images"]), batch["labels"]
            hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
            loss = F.cross_entropy(logits, labels, reduction="sum")
            sums += torch.stack([hits[:, 0].sum(), hits.sum(), loss, torch.ones_like(labels).sum()])
        top1, top5, total_loss, count = world.sum(sums).tolist()
        return {
            "top1": 100 * top1 / count,
            "top5": 100 * top5 / count,
            "eval_loss": total_loss / count,
            "count": int(count),
        }
