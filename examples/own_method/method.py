"""An idea: does coupled attention learn better if it looks only at near rows and columns, or with a focal loss?

In this folder, `couplformer sweep sweep.yaml` compares both with the baseline, over three seeds.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from couplformer.models.attention import GridAttention, coupled_maps, mix


class NearAttention(GridAttention):
    """Coupled attention whose weights halve with every `reach` rows or columns of distance."""

    def __init__(self, dim: int, heads: int, dropout: float, reach: float = 2.0) -> None:
        super().__init__(dim, heads, dropout)
        self.reach = reach

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
        rows, columns = (self.faded(weights) for weights in coupled_maps(q, k, "pool", "length", mask))
        return mix(F.dropout(rows, dropout), F.dropout(columns, dropout), v)

    def faded(self, weights: Tensor) -> Tensor:
        places = torch.arange(weights.shape[-1], device=weights.device)
        distances = (places[:, None] - places).abs()
        return F.normalize(weights * 0.5 ** (distances / self.reach), p=1, dim=-1)


def focal_loss(outputs: Tensor, targets: Tensor, gamma: float = 2.0) -> Tensor:
    """Cross-entropy in which the classes that the model is sure of count less. It gives one number for each image."""
    log_p = outputs.log_softmax(-1)
    return -(targets * (1 - log_p.exp()) ** gamma * log_p).sum(-1)
