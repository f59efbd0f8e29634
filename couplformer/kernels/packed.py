"""Linear layers for inference, on weights that are laid out once in the order that the product reads them."""

import torch
from torch import Tensor, nn

from couplformer.kernels import call

PANEL = 16  # as in linear.cpp


class PackedLinear(nn.Module):
    """gelu(x @ weight.T + bias), or the same without GELU plus a residual. Both sides are multiples of `PANEL`."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.width, self.depth = linear.weight.shape
        self.bias = torch.zeros(self.width) if linear.bias is None else linear.bias.detach().clone()
        self.panels = linear.weight.detach().view(-1, PANEL, self.depth).transpose(1, 2).contiguous()

    def forward(self, x: Tensor, gelu: bool = False, residual: Tensor | None = None) -> Tensor:
        y = x.new_empty(*x.shape[:-1], self.width)
        residual = None if residual is None else residual.contiguous()
        call("linear", x.contiguous(), self.panels, self.bias, residual, y, x.numel() // self.depth, self.depth, self.width, gelu)
        return y
