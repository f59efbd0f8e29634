"""The best model so far by one metric, and how long ago it was."""

import math
from dataclasses import dataclass, field

from torch import Tensor, nn

from couplformer.saved import plain_tensors


@dataclass
class Best:
    merit: float | None = None  # the metric, negated if lower is better
    step: int = 0
    scores_since: int = 0
    loss: float = math.inf
    weights: dict[str, Tensor] = field(default_factory=dict)

    def consider(self, model: nn.Module, step: int, merit: float, loss: float) -> None:
        """Keep a copy of the model's weights if it is the best so far.

        On few images scores often tie. The lower loss then wins, but only a better score restarts `scores_since`.
        """
        is_better = not math.isnan(merit) and (self.merit is None or merit > self.merit)
        self.scores_since = 0 if is_better else self.scores_since + 1
        if is_better or (merit == self.merit and loss < self.loss):
            self.merit = merit
            self.step = step
            self.loss = loss
            self.weights = plain_tensors(model.state_dict())
