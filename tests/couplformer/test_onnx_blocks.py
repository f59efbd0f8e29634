import copy

import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

from couplformer import onnx_blocks

ARGUMENTS = st.fixed_dictionaries(
    {
        "attention": st.sampled_from(["coupled", ["coupled", "full"]]),
        "merge": st.sampled_from(["pool", "concat", "mean"]),
        "scale": st.sampled_from(["length", "paper"]),
        "offset_bias": st.sampled_from([0, 2]),
        "value_conv": st.sampled_from([0, 3]),
        "local": st.booleans(),
        "heads": st.sampled_from([1, 3]),
    }
)


@given(ARGUMENTS, st.integers(1, 30), st.integers(1, 30))
def test_rearranged_blocks_compute_the_same_function(arguments, height, width):
    torch.manual_seed(height)
    model = timm.create_model("couplformer_micro", dim=12, depths=[1, 1], **arguments).double().eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    onnx_blocks.rearrange(rearranged := copy.deepcopy(model))
    assert all(type(stage.blocks[0]) is onnx_blocks.RuntimeBlock for stage in rearranged.stages)
    images = torch.randn(2, 3, height, width).double()
    torch.testing.assert_close(rearranged(images), model(images))


def test_a_block_with_a_hook_is_left_as_it_is():
    model = timm.create_model("couplformer_micro", depths=2)
    model.stages[0].blocks[0].mlp.register_forward_hook(lambda *_: None)
    onnx_blocks.rearrange(model)
    assert [type(block).__name__ for block in model.stages[0].blocks] == ["Block", "RuntimeBlock"]
