"""The best model so far by one metric, and how long ago it was."""

import math
from dataclasses import dataclass, field

from torch import Tensor, nn

from couplformer.saved import plain_tensors


def direction(metric: str, mode: str = "auto") -> int:
    """1 if more is better, and -1 if less is."""
    return -1 if mode == "min" or (mode == "auto" and metric.endswith("loss")) else 1


@dataclass
class Best:
    merit: float | None = None  # the metric times its direction
    step: int = 0
    scores_since: int = 0
    weights: dict[str, Tensor] = field(default_factory=dict)

    def is_beaten_by(self, merit: float) -> bool:
        return not math.isnan(merit) and (self.merit is None or merit > self.merit)

    def take(self, model: nn.Module, step: int, merit: float) -> None:
        self.merit, self.step, self.scores_since, self.weights = merit, step, 0, plain_tensors(model.state_dict())
