"""An attention of one's own: coupled attention with its column map replaced by the identity.

couplformer train model.attention=examples.row_attention:RowAttention
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from couplformer.models.attention import GridAttention, coupled_maps, mix


class RowAttention(GridAttention):
    """`GridAttention` supplies the projections; q, k and v arrive as (batch, heads, H, W, d)."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
        rows, columns = _row_maps(q, k, mask)
        return mix(F.dropout(rows, dropout), columns, v)

    def maps(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Only `analyze` needs this."""
        q, k, _ = self.split(self.qkv(x))
        return _row_maps(q, k, None)


def _row_maps(q: Tensor, k: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    rows, columns = coupled_maps(q, k, "pool", "length", mask)
    return rows, torch.eye(columns.shape[-1], dtype=columns.dtype, device=columns.device).expand_as(columns)
