"""Fitting a model's last layer alone, on features that are computed once, by the task's own loss and an L2 penalty."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from couplformer.errors import NotFiniteError
from couplformer.training import pulse
from couplformer.training.loop import Batch, Task
from couplformer.training.world import World
from couplformer.transfer import class_layers

# Of the penalty, for features that are centred and scaled to a mean squared length of 1.
STRENGTHS = (3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6)
# A penalty that is good for the answers leaves their probabilities too low, so the logits are also multiplied.
GAINS = (1.0, 1.5, 2.0, 3.0, 4.0)
UNVALIDATED = (1e-3, 2.0)  # the strength and the gain where no image can be held out
MOST_ITERATIONS = 100


class Classifier(Task, Protocol):
    """A task whose loss and scores follow from one row of logits for each image."""

    def logits(self, images: Tensor) -> Tensor: ...

    def loss_of(self, logits: Tensor, batch: Batch) -> Tensor: ...

    def score(self, answered: Iterable[tuple[Tensor, Tensor]], world: World) -> dict[str, float]:
        """Score batches of logits against their labels."""


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor


class Trial(NamedTuple):
    strength: float
    gain: float
    logits: list[Tensor]  # of each fold's images, before the gain
    losses: list[float]  # of each fold


@dataclass(frozen=True)
class Fit:
    strength: float
    labels: Tensor
    held_out_logits: Tensor  # each image's, from a head that was fitted without its fold; 0 if it is in no fold


@torch.no_grad()
def last_layer(model: nn.Module, shape: tuple[int, ...]) -> nn.Linear | None:
    """Find the linear layer whose outputs are the model's, if there is one. `shape` is that of an image."""
    names = class_layers(model)
    layer = model.get_submodule(names[0].removesuffix(".")) if len(names) == 1 else None
    if not isinstance(layer, nn.Linear) or layer.bias is None:
        return None
    outputs = []
    with layer.register_forward_hook(lambda _, __, output: outputs.append(output.clone())):
        logits = model.eval()(layer.weight.new_ones(1, *shape))
    return layer if len(outputs) == 1 and torch.equal(outputs[0], logits) else None


def features_of(task: Classifier, layer: nn.Linear, batches: Iterable[Batch], world: World) -> tuple[Tensor, Tensor]:
    """Compute what the layer gets for all ranks' images, in the order of the ranks. Also return their labels."""
    features, labels = [], []
    # A copy, since a class token is a view that would keep every other token in memory.
    with layer.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].to("cpu", copy=True))):
        for batch in batches:
            task.logits(batch["images"])
            labels.append(batch["labels"].to("cpu", copy=True))
    shares = world.share((features, labels))
    all_features = torch.cat([batch for own, _ in shares for batch in own])
    if not all_features.isfinite().all():
        raise NotFiniteError
    return all_features.to(world.device), torch.cat([batch for _, own in shares for batch in own]).to(world.device)


def fit(task: Classifier, layer: nn.Linear, features: Tensor, labels: Tensor, folds: np.ndarray) -> Fit:
    """Fit the layer to all images, at the strength with the least cross-validated loss.

    `folds` has each image's fold, from 0, or -1 for an image that is never held out.
    """
    held = [torch.from_numpy(folds == fold).to(features.device) for fold in range(folds.max() + 1)]
    strength, gain = UNVALIDATED
    held_out_logits = features.new_zeros(len(features), layer.out_features)
    if held:
        trials = list(_cross_validate(task, layer, features, labels, held))
        strength, gain, _, _ = min(trials, key=lambda trial: sum(trial.losses))
        for fold, rows in enumerate(held):
            # The other folds choose this one's strength, so its score is not the best of several tries.
            chosen = trials[np.argmin([sum(trial.losses) - trial.losses[fold] for trial in trials])]
            held_out_logits[rows] = chosen.gain * chosen.logits[fold]
    head = next(itertools.islice(_path(task, layer, features, labels), STRENGTHS.index(strength), None))
    layer.load_state_dict({"weight": gain * head.weight, "bias": gain * head.bias})
    return Fit(strength, labels, held_out_logits)


def _cross_validate(
    task: Classifier, layer: nn.Linear, features: Tensor, labels: Tensor, held: list[Tensor]
) -> Iterator[Trial]:
    """Try each strength with each gain, for as long as a weaker penalty helps."""
    paths = [_path(task, layer, features[~rows], labels[~rows]) for rows in held]
    batches = [{"labels": labels[rows]} for rows in held]
    least_loss = math.inf
    for strength in STRENGTHS:
        logits = [F.linear(features[rows], *next(path)) for rows, path in zip(held, paths, strict=True)]
        before = least_loss
        for gain in GAINS:
            losses = [float(task.loss_of(gain * own, batch)) for own, batch in zip(logits, batches, strict=True)]
            least_loss = min(least_loss, sum(losses))
            yield Trial(strength, gain, logits, losses)
        if least_loss == before:
            return


def _path(task: Classifier, layer: nn.Linear, features: Tensor, labels: Tensor) -> Iterator[Head]:
    """Yield the head of each strength. Each fit starts from the one before."""
    mean = features.mean(0)
    scale = (features - mean).square().sum(1).mean().sqrt().clamp(min=1e-6)
    inputs = F.pad((features - mean) / scale, (0, 1), value=1)  # the last column is the bias's
    weight = features.new_zeros(layer.out_features, inputs.shape[1], requires_grad=True)
    for strength in STRENGTHS:
        _minimise(task, weight, inputs, labels, strength)
        unscaled = weight.detach()[:, :-1] / scale
        yield Head(unscaled, weight.detach()[:, -1] - unscaled @ mean)


def _minimise(task: Classifier, weight: Tensor, inputs: Tensor, labels: Tensor, strength: float) -> None:
    optimizer = torch.optim.LBFGS(
        [weight], max_iter=MOST_ITERATIONS, tolerance_change=1e-6, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        pulse.beat()
        optimizer.zero_grad()
        loss = task.loss_of(F.linear(inputs, weight), {"labels": labels}) / len(inputs)
        loss = loss + strength / 2 * weight.square().sum()
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
