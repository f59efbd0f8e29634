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
    loss: float = math.inf
    weights: dict[str, Tensor] = field(default_factory=dict)

    def consider(self, model: nn.Module, step: int, merit: float, loss: float) -> None:
        """On few images scores often tie. The lower loss then wins, but only a better score restarts the count."""
        is_better = not math.isnan(merit) and (self.merit is None or merit > self.merit)
        self.scores_since = 0 if is_better else self.scores_since + 1
        if is_better or (merit == self.merit and loss < self.loss):
            self.merit, self.step, self.loss, self.weights = merit, step, loss, plain_tensors(model.state_dict())
