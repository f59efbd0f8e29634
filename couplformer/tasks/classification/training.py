"""A classifier with its loss and its scores."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from couplformer.preprocessing import Preprocessing
from couplformer.tasks.classification import scores
from couplformer.tasks.normalise import Normalise
from couplformer.tasks.operating_point import Target, threshold_for
from couplformer.training.loop import Batch
from couplformer.training.loss import Loss
from couplformer.training.user_loss import UserLoss
from couplformer.training.world import World

FIXED_COLUMNS = 5  # of `_rows`, before the log-odds


class Classification:
    """A classifier with its loss and its scores.

    Args:
        classes: their names, for the scores; by default their numbers.
        class_weights: what each class's images count for in the loss.
        threshold: for two classes, the probability above which the second is the answer. With True, each evaluation
            chooses the best one for its own images, and with a target the one that meets it.
        negative: the class that is the answer below the threshold. With it, there may be any number of classes.
        user_loss: replaces the cross-entropy in training.
    """

    def __init__(
        self,
        model: nn.Module,
        preprocessing: Preprocessing,
        label_smoothing: float = 0.0,
        *,
        classes: Sequence[str] | None = None,
        class_weights: Sequence[float] | None = None,
        threshold: float | bool | Target | None = None,
        negative: int | None = None,
        user_loss: UserLoss | None = None,
    ) -> None:
        self.user_loss = user_loss
        self.model = model
        self.normalise = Normalise(preprocessing)
        self.label_smoothing = label_smoothing
        self.classes = classes
        self.threshold = threshold
        self.negative = negative
        self.class_weights = None if class_weights is None else torch.tensor(class_weights, dtype=torch.float32)
        self.answers: scores.Answers | None = None  # the last evaluation's, on the first rank

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the cross-entropy, summed over the batch's images."""
        return self.loss_of(model(self.normalise(batch["images"])).float(), batch)

    def loss_of(self, logits: Tensor, batch: Batch) -> Tensor:
        if self.user_loss:
            return self.user_loss.summed(logits, self._probabilities(logits, batch))
        against = functools.partial(self._losses, logits)
        losses = against(batch["labels"])
        if "weights" in batch:
            losses = torch.lerp(against(batch["other_labels"]), losses, batch["weights"])
        return losses.sum()

    def loss_with_parts(self, model: nn.Module, batch: Batch) -> Loss:
        return Loss(self.loss(model, batch))

    def _probabilities(self, logits: Tensor, batch: Batch) -> Tensor:
        classes = logits.shape[1]
        targets = F.one_hot(batch["labels"], classes).float()
        if "weights" in batch:
            targets = torch.lerp(F.one_hot(batch["other_labels"], classes).float(), targets, batch["weights"][:, None])
        return targets * (1 - self.label_smoothing) + self.label_smoothing / classes

    def _losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=self.label_smoothing)
        if self.class_weights is None:
            return losses
        # Not cross_entropy's own `weight`, which with smoothing would pull every image towards the rare classes.
        self.class_weights = self.class_weights.to(labels.device)
        return losses * self.class_weights[labels]

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        return self.model.eval()(self.normalise(images)).float()

    def evaluate(self, batches: Iterable[Batch], world: World) -> dict[str, float]:
        """Score all ranks' images. Only the first rank gets the scores."""
        return self.score(((self.logits(batch["images"]), batch["labels"]) for batch in batches), world)

    def score(self, answered: Iterable[tuple[Tensor, Tensor]], world: World) -> dict[str, float]:
        # One buffer, since a small array kept from each batch stops the allocator from reusing that batch's logits.
        mine = bytearray()
        outputs = 0
        for logits, labels in answered:
            mine += _rows(logits, labels).cpu().numpy().tobytes()
            outputs = logits.shape[1]
        parts = world.gather((outputs, mine))
        if world.rank:
            return {}
        outputs = max(count for count, _ in parts)
        answers = _answers(bytearray().join(rows for _, rows in parts), outputs)
        answers = replace(answers, negative=self.negative)
        if isinstance(self.threshold, Target):
            negative = self.negative or 0
            chosen = threshold_for(self.threshold, answers.labels != negative, answers.margins(negative))
            answers = answers.at_threshold(chosen)
        elif self.threshold:
            answers = answers.at_threshold(scores.best_threshold(answers) if self.threshold is True else self.threshold)
        self.answers = answers
        return scores.summary(answers, self.classes or [str(label) for label in range(outputs)])


def _rows(logits: Tensor, labels: Tensor) -> Tensor:
    """Put all that the scores need into a float32 row for each image."""
    in_top5 = (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).any(1)
    losses = F.cross_entropy(logits, labels, reduction="none")
    columns = [labels, logits.argmax(1), in_top5, losses, logits.softmax(1).amax(1)]
    if logits.shape[1] <= scores.RANKED_CLASSES:  # probabilities would tie at 1 for all that the model is sure of
        own = torch.eye(logits.shape[1], dtype=torch.bool, device=logits.device)
        columns.append(logits - logits[:, None].masked_fill(own, -torch.inf).logsumexp(2))
    return torch.column_stack([column.float() for column in columns])


def _answers(rows: bytearray, outputs: int) -> scores.Answers:
    """Read the rows back."""
    ranked = outputs if outputs <= scores.RANKED_CLASSES else 0
    table = np.frombuffer(rows, np.float32).reshape(-1, FIXED_COLUMNS + ranked)
    labels, predicted, in_top5, losses, top_scores = table[:, :FIXED_COLUMNS].T
    log_odds = table[:, FIXED_COLUMNS:]
    return scores.Answers(labels.astype(int), predicted.astype(int), in_top5 > 0, losses, log_odds, top_scores)
