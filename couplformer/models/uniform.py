"""The control for a study of attention: what a network reaches when its maps say nothing."""

from torch import Tensor, nn

from couplformer.models.grids import zero_padding


class UniformAttention(nn.Module):
    """Every cell attends equally to all cells. So there is no q or k, and the heads make no difference."""

    def __init__(self, dim: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.v = nn.Linear(dim, dim)
        self.proj = nn.Linear(dim, dim)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        cells = x.shape[1] * x.shape[2] if mask is None else mask.sum((1, 2))[:, None, None, None]
        mean = zero_padding(x, mask).sum((1, 2), keepdim=True) / cells
        return self.proj(self.v(mean)).expand_as(x)
