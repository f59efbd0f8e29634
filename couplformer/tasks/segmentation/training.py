"""A segmenter with its loss and its scores."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from couplformer.saved import ModelConfig
from couplformer.tasks.normalise import Normalise
from couplformer.tasks.segmentation import regions, scores, tiles
from couplformer.tasks.segmentation.masks import IGNORED, background_of
from couplformer.tasks.segmentation.pixel_map import PixelMap
from couplformer.training.loop import Batch
from couplformer.training.loss import Loss
from couplformer.training.user_loss import UserLoss
from couplformer.training.world import World

AUXILIARY_WEIGHT = 0.4


class Segmentation:
    """`class_weights` says what each class's pixels count for in the loss."""

    def __init__(
        self,
        model: nn.Module,
        config: ModelConfig,
        class_weights: Sequence[float] | None = None,
        user_loss: UserLoss | None = None,
    ) -> None:
        assert config.segmenter is not None
        self.model = model
        self.config = config
        self.user_loss = user_loss
        self.tile = config.segmenter["tile"]
        self.background = background_of(config)
        self.normalise = Normalise(config.preprocessing)
        self.class_weights = None if class_weights is None else torch.tensor(class_weights, dtype=torch.float32)
        self.tally: scores.Tally | None = None  # the last evaluation's, on the first rank

    def loss_with_parts(self, model: nn.Module, batch: Batch) -> Loss:
        masks = batch["masks"].long()
        main, *auxiliary = (self._loss(logits, masks) for logits in model(self.normalise(batch["images"]), True))
        if not auxiliary:
            return Loss(main)
        return Loss(main + AUXILIARY_WEIGHT * auxiliary[0], {"main": main, "auxiliary": auxiliary[0]})

    def _loss(self, logits: Tensor, masks: Tensor) -> Tensor:
        """An image's loss is the mean over all of its pixels, so that it does not depend on the rest of its batch."""
        if self.user_loss:
            return self.user_loss.summed(logits.float(), masks)
        if self.class_weights is not None:
            self.class_weights = self.class_weights.to(masks.device)
        total = F.cross_entropy(logits.float(), masks, self.class_weights, ignore_index=IGNORED, reduction="sum")
        return total / masks[0].numel()

    def evaluate(self, batches: Iterable[Batch], world: World) -> dict[str, float]:
        """Score all ranks' images, each at the size of its mask. Only the first rank gets the scores."""
        self.model.eval()
        count = len(self.config.classes)
        mine = scores.Tally(np.zeros((count, count), dtype=np.int64), [], [], [], [], [])
        for batch in batches:
            for picture, mask in zip(batch["images"], batch["masks"], strict=True):
                self._add(mine, picture, mask)
        parts = world.gather(mine)
        if world.rank:
            return {}
        self.tally = scores.Tally.joined(parts)
        return scores.summary(self.tally, self.config)

    def _add(self, tally: scores.Tally, framed: tiles.Picture, mask: Tensor) -> None:
        count = len(self.config.classes)
        confusion = np.zeros_like(tally.confusion)
        loss = 0.0
        size = mask.shape[1], mask.shape[0]
        answer = PixelMap.empty(*size)
        for rows, columns, logits in tiles.pieces(self.model, self.config.preprocessing, framed, size, self.tile):
            truth = mask[rows, columns].long()
            loss += float(F.cross_entropy(logits[None], truth[None], ignore_index=IGNORED, reduction="sum"))
            pairs = (truth * count + logits.max(0).indices)[truth != IGNORED]
            confusion += pairs.bincount(minlength=count * count).reshape(count, count).cpu().numpy()
            if self.background is not None:
                answer.fill(rows, columns, logits)
        if self.background is not None:
            tally.regions.append(regions.compared(mask.cpu().numpy(), answer, count, self.background))
        tally.confusion[:] += confusion
        tally.losses.append(loss)
        tally.pixels.append(int(confusion.sum()))
        tally.wrong.append(int(confusion.sum() - confusion.trace()))
        tally.by_class.append(np.stack([confusion.sum(1), confusion.sum(0), confusion.diagonal()]))
