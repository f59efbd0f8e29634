"""The control of the sweep `mean`."""

import torch

from couplformer.models.attention import CoupledAttention
from couplformer.models.grids import size_mask
from couplformer.models.uniform import UniformAttention


@torch.no_grad()
def test_it_is_coupled_attention_whose_scores_are_all_equal():
    torch.manual_seed(0)
    uniform = UniformAttention(8, 2)
    coupled = CoupledAttention(8, 2)
    coupled.qkv.weight.copy_(torch.cat([torch.zeros(16, 8), uniform.v.weight]))
    coupled.qkv.bias.copy_(torch.cat([torch.zeros(16), uniform.v.bias]))
    coupled.proj = uniform.proj
    grids = torch.randn(2, 3, 5, 8)
    for mask in (None, size_mask(torch.tensor([[3, 5], [2, 1]]), 3, 5)):
        torch.testing.assert_close(uniform(grids, mask), coupled(grids, mask))
